"""looptrain beside its peers on one GPU, with random-weight models of real shapes and with no network.

Each contender has the card to itself. It trains on the rows once untimed, and is timed on its second epoch.
The most important races come first, and what does not fit in the time is named at the end.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout, whatever is installed

from benchmarks import machine, synthetic
from benchmarks.jobs import ALPHA, RANK, make_job
from benchmarks.methods import TRL
from benchmarks.race import OUT_OF_MEMORY, OUT_OF_TIME, PEERS, Contender, choose_peers, fastest
from benchmarks.results import Table, header, lead, line, setting_of, show, show_profile
from benchmarks.settings import Setting, count, micro_batch_sizes
from looptrain import InputError
from looptrain.runtime.device import choose, detect

# What looptrain must reach on an H100, as a multiple of the fastest peer. The first is for 8B alone.
FLOORS = {"long": 1.1, "gsm8k": 1.2, "alpaca": 2, "tools": 4}
MICRO_BATCH_TOKENS = (
    8192  # a peer's largest micro-batch; an 8B model's activations fill 80 GB at about this many
)
PRODUCTS = [(8192,) * 3, (4096, 4096, 14336), (4096, 14336, 4096), (16384, 4096, 4096)]
SAMPLER_SECONDS = 75
SMALL_PRODUCTS, SMALL_FACTOR = [(256,) * 3, (256, 64, 224)], 16


def read_dump(path, vocabulary):
    """Each line is a row. Ids beyond the vocabulary wrap round, which random weights do not mind."""
    try:
        lines = [json.loads(each) for each in path.read_text(encoding="utf-8").splitlines()]
        return [
            {key: [n % vocabulary if n >= 0 else n for n in each[key]] for key in ("input_ids", "labels")}
            for each in lines
        ]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"--dump: {path} is not a file of `looptrain inspect --dump` ({error!r}).") from None


def peer_settings(job, most_tokens):
    """The two largest micro-batches likely to fit, unless the smaller would leave the GPU half idle."""
    *smaller, largest = micro_batch_sizes(job, most_tokens)
    sizes = [size for size in smaller[-1:] if size * job.mean_length >= most_tokens / 8] + [largest]
    settings = [Setting.least_padded(job, size) for size in sizes]
    # Without flash attention, padding-free rows get a mask that grows with the square of the micro-batch.
    flat = job.attention == "flash_attention_2" and job.lengths_differ and not job.is_recurrent
    return settings + [Setting("flat", largest)] * flat


def race_peer(run, settings, compiled):
    """Yield the result of each setting, and then of the fastest one compiled."""

    def attempt(setting):
        yield (result := run(setting))
        if result.error == OUT_OF_MEMORY and not setting.checkpointing:
            yield run(replace(setting, checkpointing=True))

    results = []
    for setting in settings:
        for result in attempt(setting):
            results.append(result)
            yield result
    if compiled and (best := fastest(results)):
        yield from attempt(replace(best.setting, compiled=True))


class Benchmark:
    def __init__(self, options, placement, folder, contenders):
        self.options, self.placement, self.folder = options, placement, folder
        self.ours, *self.peers = contenders
        self.shapes = synthetic.SMALL_MODELS if options.small else synthetic.MODELS
        self.factor = SMALL_FACTOR if options.small else 1
        self.compiles = {"both": [False, True], "true": [True], "false": [False]}[options.compile]
        vocabulary = self.shapes["8b"].vocabulary
        self.dumps = {name: read_dump(path, vocabulary) for name, path in options.dump}

    def job(self, model, workload, shape):
        batch, held_out, steps = (4, 2, 3) if workload == "long" else (16, 8, 6)
        steps = self.options.steps or steps
        rows = self.dumps.get(workload) or synthetic.make_rows(
            synthetic.ROWS[workload].shrunk(self.factor), batch * steps + held_out, shape.vocabulary
        )
        settings = {"model.name": str(self.folder / model), "lora.rank": RANK, "lora.alpha": ALPHA}
        if "num_experts" in shape.more:
            settings["lora.targets"] = ["all-linear", "experts"]
        counts = {"batch": batch, "warm_up": steps, "timed": steps, "distinct": steps}
        folder = self.folder / f"{model}-{workload}"
        return make_job(folder, settings, self.placement, rows[:-held_out], rows[-held_out:], **counts)

    def changes(self, compiled):
        tokens = self.options.micro_batch_tokens
        return {"train.compile": compiled} | ({"train.micro_batch_tokens": tokens} if tokens else {})

    def run(self, contender, job, setting, **more):
        return contender.run(job, setting, trace_only=self.options.small, **more)

    def build(self, model, workloads):
        """Save the model. Meanwhile all compile its blocks at once, on a few layers, to fill their caches."""
        shape, device = self.shapes[model], self.placement.device.value

        def prime(contender, jobs):
            for job in jobs:
                if contender is self.ours:
                    self.run(contender, job, self.changes(True))
                else:
                    setting = peer_settings(job, MICRO_BATCH_TOKENS // self.factor)[0]
                    self.run(contender, job, replace(setting, compiled=True))
            contender.release()

        with ThreadPoolExecutor() as pool:
            primings = []
            if True in self.compiles:
                synthetic.save_model(
                    replace(shape, layers=min(shape.layers, 4)), self.folder / f"{model}-shallow", device
                )
                jobs = [self.job(f"{model}-shallow", workload, shape) for workload in workloads[:2]]
                primings.append(pool.submit(prime, self.ours, jobs[:1]))
                primings += [pool.submit(prime, peer, jobs) for peer in self.peers if peer.name == "trainer"]
            synthetic.save_model(shape, self.folder / model, device)
            for priming in primings:
                priming.result()

    def race(self, model, workload, peak, profile):
        """Print one race as it goes, and return its results."""
        shape, origin = self.shapes[model], "dumped" if workload in self.dumps else "synthetic"
        show(f"\n## {model}, {workload}: {shape.layers} layers of width {shape.width}, {origin} tokens")
        job = self.job(model, workload, shape)
        table = Table(job, peak)
        for compiled in self.compiles:
            watched = profile and compiled == self.compiles[-1]
            result = table.add(self.run(self.ours, job, self.changes(compiled), profile=watched))
            self.ours.release()
        if profile and self.placement.device.value == "cuda":
            self.ours.restart()  # the profiler can leave every later kernel launch slower
        settings = peer_settings(job, MICRO_BATCH_TOKENS // self.factor)
        for peer in self.peers:
            compiled = True in self.compiles and peer.name in ("trainer", "trl")  # the others bring kernels
            for each in race_peer(partial(self.run, peer, job), settings, compiled):
                table.add(each)
            peer.release()
        table.close()
        if "profile" in result.figures:
            show_profile(result)
        return table.results


def verdict(model, workload, results):
    """A row of the summary."""
    ours = fastest(each for each in results if each.name not in PEERS)
    peer = fastest(each for each in results if each.name in PEERS)
    has_floor = model == "8b" or (model == "1b" and workload != "long")
    floor = FLOORS.get(workload) if has_floor else None
    cut = any(each.error == OUT_OF_TIME for each in results)
    return [
        f"{model}, {workload}",
        f"{ours.speed:,.0f} ({setting_of(ours)})" if ours else "",
        f"{peer.speed:,.0f} ({peer.name}, {peer.setting})" if peer else "",
        "cut short for time" if cut else lead(ours, peer),
        f"{floor}×" if floor else "",
    ]


def run_races(benchmark, peak, deadline):
    """Print the races and their summary. Returns whether a contender failed with an error."""
    options, rows, skipped, durations, failed = benchmark.options, [], [], [], False
    for model in options.models:
        for workload in options.only:
            if time.monotonic() + min(durations, default=0) > deadline:
                skipped.append(f"{model}, {workload}")
                continue
            if not (benchmark.folder / model).exists():
                benchmark.build(model, options.only)
            began = time.monotonic()
            results = benchmark.race(model, workload, peak, profile=not rows)
            durations.append(time.monotonic() - began)
            failed |= any(each.error not in (None, OUT_OF_MEMORY, OUT_OF_TIME) for each in results)
            rows.append(verdict(model, workload, results))
            show(f"\nAgainst the fastest peer: {rows[-1][3]}. This race took {durations[-1]:.0f} s.")
    columns = ["Race", "looptrain, tokens/s", "Fastest peer", "Ratio (range)", "Floor on an H100"]
    show("\n## Summary", header(columns), *map(line, rows))
    if skipped:
        show(f"\nSkipped for time: {'; '.join(skipped)}. Choose them with --models and --only.")
    return failed


def race_sampler(small):
    """Print the sampler's race. Returns whether it failed. It has a process of its own, to free the card."""
    show("\n## Sampler: synthetic prompts")
    options = ["tiny", "--rounds", "1", "--precision", "fp32"] if small else ["1b"]
    command = [sys.executable, "-m", "benchmarks.sampler", "--sizes", "64", "--no-continuous"]
    command += ["--synthetic", *options]
    try:
        return subprocess.run(command, cwd=Path(__file__).parents[1], timeout=SAMPLER_SECONDS).returncode != 0
    except subprocess.TimeoutExpired:
        show("Cut short for time.")
        return False


def named_dump(text):
    name, _, path = text.partition("=")
    if not (name.replace("-", "_").isidentifier() and path):
        raise argparse.ArgumentTypeError("write a workload's name and a file, as in gsm8k=dump.jsonl")
    return name, Path(path)


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--small", action="store_true", help="one race of tiny shapes on a CPU, to check this program")
    add("--models", nargs="+", choices=synthetic.MODELS, default=list(synthetic.MODELS))
    add("--only", nargs="+", metavar="WORKLOAD", help=f"of {', '.join(synthetic.ROWS)} and those of --dump")
    add(
        "--dump",
        nargs="+",
        type=named_dump,
        default=[],
        metavar="WORKLOAD=FILE",
        help="tokens from `looptrain inspect --dump`, in place of a synthetic workload or as a new one",
    )
    add("--peers", nargs="*", choices=PEERS, help="default: all that are installed; no names for none")
    add("--compile", choices=["both", "true", "false"], default="both", help="false: no peer compiles either")
    add("--micro-batch-tokens", type=count, help="looptrain's train.micro_batch_tokens (default: auto)")
    add("--steps", type=count, help="timed steps, after as many untimed (default: 3 for long, else 6)")
    add("--methods", action="store_true", help="race DPO, GRPO and the other methods with TRL instead")
    add("--no-sampler", action="store_true", help="leave out the race of generating answers")
    add("--minutes", type=float, default=7.5, help="stop this long after the start (default: 7.5)")
    if parser.parse_known_args()[0].small:  # one race runs every part, and each further one takes long
        parser.set_defaults(models=["1b"], only=["gsm8k"], steps=2)
    options = parser.parse_args()
    known = list(dict.fromkeys([*synthetic.ROWS, *dict(options.dump)]))
    if unknown := [name for name in options.only or [] if name not in known]:
        parser.error(f"--only: {', '.join(unknown)} is none of {', '.join(known)}")
    options.only = list(dict.fromkeys(options.only or known))
    options.models = list(dict.fromkeys(options.models))
    return options


def main():
    started = time.monotonic() - (time.time() - psutil.Process().create_time())  # the imports count too
    options, hardware = parse(), detect()
    deadline = started + 60 * options.minutes
    if not options.small and hardware.cuda_capability is None:
        raise SystemExit("PyTorch finds no CUDA device. --small checks this program on a CPU.")
    if options.methods:
        command = [
            sys.executable,
            "-m",
            "benchmarks.methods",
            "--synthetic",
            "tiny" if options.small else "1b",
        ]
        return subprocess.run(
            [*command, "--sizes", "8", "--only", *TRL], cwd=Path(__file__).parents[1]
        ).returncode
    placement = choose(hardware, "cpu" if options.small else "cuda")
    device = placement.device.value
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as running:
        folder = Path(temporary)
        os.environ.update(HF_HUB_OFFLINE="1", LOOPTRAIN_CACHE=str(folder / "cache"))  # for the contenders
        contenders = [
            running.enter_context(Contender(name, device, folder, deadline=deadline))
            for name in ["looptrain", *choose_peers(options.peers, device)]
        ]
        benchmark = Benchmark(options, placement, folder, contenders)
        peak, product = machine.matrix_peak(placement, SMALL_PRODUCTS if options.small else PRODUCTS)
        show(machine.describe(placement, peak, product))
        if options.small:
            show("- Small form: tiny shapes, and graphs are traced but not built. Its speeds mean nothing.")
        failed = not options.no_sampler and race_sampler(options.small)
        failed |= run_races(benchmark, peak, deadline)
    show(f"\nIn all, {time.monotonic() - started:.0f} s.")
    return failed


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InputError as error:
        sys.exit(str(error))
