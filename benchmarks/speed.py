"""looptrain beside Trainer, TRL and an earlier commit of itself, on real data and in warm steps.

All get the same tokens, model, precision, batch, threads and allocator settings. Each peer first tries a
few settings. Then every contender has a new process, and they take their steps in turns.
"""

import argparse
import importlib.util
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout, whatever is installed

from transformers import AutoTokenizer

from benchmarks import machine, synthetic
from benchmarks.jobs import ALPHA, RANK, as_rows, length, make_job, prepared, tokens_in
from benchmarks.race import PEERS, ROOT, Contender, choose_peers, fastest, take_turns
from benchmarks.results import Table, header, lead, line, show
from benchmarks.settings import Setting, count, micro_batch_sizes
from looptrain import InputError
from looptrain.runtime.device import choose, detect

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, HELD_OUT = 16, 8
# A CPU's products are at full speed by this many tokens a micro-batch, and longer trials would take minutes.
TRIAL_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 16384}
PRODUCTS = [(1024,) * 3, (2048,) * 3, (1024, 576, 1536), (1024, 1536, 576), (256, 576, 1536)]


@dataclass(frozen=True)
class Workload:
    file: str
    model: dict = field(default_factory=dict)
    data: dict = field(default_factory=dict)
    template: str | None = None  # one of those that come with trl
    lora: bool = True
    shape: synthetic.ModelShape | None = None  # of a random model with SmolLM2's tokenizer, in its place


WORKLOADS = {
    "gsm8k": Workload("gsm8k_train.jsonl"),
    "alpaca": Workload("alpaca_en.json"),
    "tools": Workload("messages_tool_calls.jsonl", template="qwen2_5.jinja"),
    "hybrid-alpaca": Workload("alpaca_en.json", shape=synthetic.CPU_HYBRID),
    "hybrid-tools": Workload(
        "messages_tool_calls.jsonl", template="qwen2_5.jinja", shape=synthetic.CPU_HYBRID
    ),
    "gsm8k-nf4": Workload("gsm8k_train.jsonl", model={"model.quantization": "nf4"}),
    "distilgpt2": Workload("prompt_completion.jsonl", {"model.name": "distilbert/distilgpt2"}, lora=False),
    "shakespeare": Workload("tiny_shakespeare.txt", data={"data.max_length": 256}),
}


def job_for(workload, options, placement, folder):
    settings = (
        {"model.name": SMOL} | workload.model | ({"model.name": options.model} if options.model else {})
    )
    if workload.shape and not options.model:
        settings["model.name"] = str(folder.with_name(f"{folder.name}-model"))
        synthetic.save_model(
            workload.shape, settings["model.name"], "cpu", AutoTokenizer.from_pretrained(SMOL)
        )
    if workload.lora:
        settings |= {"lora.rank": RANK, "lora.alpha": ALPHA}
    reading = workload.data | {"data.path": str(options.data / workload.file), "data.eval_size": HELD_OUT}
    if workload.template:
        if not (trl := importlib.util.find_spec("trl")):
            raise SystemExit(f"This workload reads {workload.template} from the trl package. Install trl.")
        reading["model.chat_template"] = str(Path(trl.origin).parent / "chat_templates" / workload.template)
    _, data = prepared(settings | reading)
    rows, held_out = (
        as_rows(example for row in range(len(split)) for example in split.examples(row))
        for split in (data.train, data.eval)
    )
    steps = {"warm_up": options.warm_up, "timed": options.steps, "distinct": options.warm_up + options.steps}
    return make_job(folder, settings, placement, rows, held_out, batch=BATCH, **steps)


def try_settings(contender, job):
    """The tokens a second to expect of each setting, from one step on a few rows of the usual length."""
    device = job.config["train.device"]
    sizes = sorted({2, *micro_batch_sizes(job, TRIAL_TOKENS[device])})[-3:]
    settings = [Setting.least_padded(job, size) for size in reversed(sizes)]
    settings += [Setting("flat", sizes[1])] * (not job.is_recurrent)
    by_length = sorted(job.timed_rows, key=length)
    rows = by_length[(len(by_length) - sizes[-1]) // 2 :][: sizes[-1]]
    speeds = {}
    for setting in settings:
        # On a CPU, the first and largest setting grows the heap for all.
        warm_up = [rows] if device != "cpu" or not speeds else []
        result = contender.run(replace(job, warm_up=warm_up, timed=[rows], held_out=[]), setting)
        if result.error:
            show(f"- {contender.name} could not run {setting}: {result.error}")
            continue
        # These rows need less padding than the race's, which the estimate must pay for.
        here, in_race = (
            sum(map(setting.positions, setting.micro_batches(setting.arrange(steps))))
            for steps in ([rows], job.timed)
        )
        speeds[setting] = here / result.figures["seconds"][0] * tokens_in(job.timed_rows) / in_race
    return speeds


def best_setting(contender, job):
    if not (speeds := try_settings(contender, job)):
        raise SystemExit(f"{contender.name} ran in no setting. Leave it out of --peers.")
    tried = ", ".join(f"{setting} {speed:,.0f}" for setting, speed in speeds.items())
    show(f"- {contender.name}'s trials, in tokens/s: {tried}")
    return max(speeds, key=speeds.get)


def race(name, options, placement, peak, folder):
    """Print one workload's table, and return its results."""
    with ExitStack() as running:

        def start(name, source=ROOT):
            return running.enter_context(Contender(name, placement.device.value, folder, source))

        settings = {start("looptrain"): dict(options.set)}
        if options.commit:
            settings[start(f"commit {options.commit}", folder / "earlier")] = {}
        named = dict(options.setting)
        settings |= {start(peer): named.get(peer, named.get("")) for peer in options.peers}
        job = job_for(WORKLOADS[name], options, placement, folder / name)
        show(f"\n## {name}: {job.config['model.name']}\n")
        # Trials have processes of their own, or their memory would count towards the race's peak.
        trials = {each: start(each.name) for each, setting in settings.items() if setting is None}
        for contender in [*settings, *trials.values()]:
            contender.wait_until_ready()
        for contender, trial in trials.items():
            settings[contender] = best_setting(trial, job)
            trial.close()
        table = Table(job, peak)
        for result in take_turns(job, settings):
            table.add(result)
    table.close()
    return table.results


def leads(name, results, options, placement):
    """looptrain's ratios in one race, by the name of their column."""
    ours, peers, found = results[0], [each for each in results if each.name in PEERS], {}
    if peers:
        best = fastest(peers)
        found["Against the fastest peer"] = lead(ours, best) + (f", {best.name}" if best else "")
    if options.commit:
        found[f"Against {options.commit}"] = lead(ours, results[1])
    return found


def unpack(revision, folder):
    archive = folder.with_suffix(".zip")
    command = ["git", "-C", ROOT, "archive", "-o", archive, "--end-of-options", revision, "looptrain"]
    if (outcome := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise SystemExit(f"--commit {revision}: {outcome.stderr.strip()}")
    shutil.unpack_archive(archive, folder)


def peer_setting(text):
    peer, _, name = text.rpartition("=")
    setting = Setting.named(name)
    if peer and peer not in PEERS:
        raise argparse.ArgumentTypeError(f"{peer} is none of {', '.join(PEERS)}")
    if BATCH % setting.rows:
        raise argparse.ArgumentTypeError(
            f"micro-batches of {setting.rows} rows do not divide a step of {BATCH}"
        )
    return peer, setting


def config_change(text):
    key, _, value = text.partition("=")
    with suppress(tomllib.TOMLDecodeError):
        return key, tomllib.loads(f"value = {value}")["value"]
    return key, value


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder of data files")
    add("--only", nargs="+", choices=WORKLOADS, default=["gsm8k", "alpaca", "tools"], help="the workloads")
    add("--commit", metavar="REV", help="race this commit of looptrain too")
    add("--peers", nargs="*", choices=PEERS, help="default: all that are installed; no names for none")
    add(
        "--setting",
        nargs="+",
        type=peer_setting,
        default=[],
        metavar="[PEER=]NAME",
        help="skip the trials and use this: padded-N, grouped-N (by length) or flat-N (padding-free), with N "
        "rows a micro-batch; +compiled and +checkpointing may follow",
    )
    add(
        "--set",
        nargs="+",
        type=config_change,
        default=[],
        metavar="KEY=VALUE",
        help="settings for this checkout's looptrain alone, as in train.micro_batch_tokens=1024",
    )
    add("--precision", choices=["auto", "bf16", "fp16", "fp32"], default="auto")
    add("--model", help="another model for every workload")
    add("--steps", type=count, default=3, help="timed steps (default: 3)")
    add("--warm-up", type=count, default=1, help="untimed steps before them (default: 1)")
    return parser.parse_args()


def main():
    options = parse()
    placement = choose(detect(), precision=options.precision)
    options.peers = choose_peers(options.peers, placement.device.value)
    summary, failed = {}, False
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if options.commit:
            unpack(options.commit, folder / "earlier")
        peak, product = machine.matrix_peak(
            placement, PRODUCTS + [(8192,) * 3] * (placement.device.value == "cuda")
        )
        show(machine.describe(placement, peak, product))
        for name in dict.fromkeys(options.only):
            results = race(name, options, placement, peak, folder)
            failed |= any(each.error for each in results)
            summary[name] = leads(name, results, options, placement)
            show(*(f"- {column}: {ratio}" for column, ratio in summary[name].items()))
    if summary[name]:
        show("\n## Summary", header(["Workload", *summary[name]]))
        show(*(line([name, *ratios.values()]) for name, ratios in summary.items()))
    return failed


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InputError as error:
        sys.exit(str(error))
