"""The methods after supervised tuning, beside TRL's trainers.

    python -m benchmarks.methods DATA_FOLDER
    python -m benchmarks.methods --synthetic 1b   # random weights and text, with no network

Each contender has a process of its own, and they take their steps in turns. TRL has looptrain's allocator
settings, no gradient checkpointing and a precomputed reference. It takes its first step at several
micro-batch sizes, and goes on with the fastest.
"""

import argparse
import importlib
import importlib.util
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch

from benchmarks import synthetic
from looptrain.runtime.device import choose, detect, now
from looptrain.runtime.torch_settings import tune_cpu

STUDENT, TEACHER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
SHAPES = synthetic.MODELS | {"tiny": synthetic.SMALL_MODELS["1b"]}
STEPS = 3  # in each of two epochs
TRIED_STEPS = 1  # at each of TRL's sizes
GROUP, NEW_TOKENS, RATE = 8, 24, 2e-5
PRECOMPUTED = {"precompute_ref_log_probs": True}
TRL = {
    "dpo": ("trl", "DPO", PRECOMPUTED),
    "ipo": ("trl", "DPO", PRECOMPUTED | {"loss_type": ["ipo"]}),
    "simpo": (
        "trl.experimental.cpo",
        "CPO",
        {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2.0, "simpo_gamma": 1.0},
    ),
    "orpo": ("trl.experimental.orpo", "ORPO", {}),
    "kto": ("trl", "KTO", PRECOMPUTED),
    "distill": ("trl.experimental.gkd", "GKD", {"lmbda": 0.0, "beta": 0.0, "temperature": 1.0}),
    "grpo": ("trl", "GRPO", {"num_generations": GROUP, "max_completion_length": NEW_TOKENS}),
}


def reward(completion_ids, **_):
    """It differs within nearly every group, so that no contender can skip one."""
    return [sum(ids) % 97 / 97 for ids in completion_ids]


def batch_size(method):
    return 4 if method == "grpo" else 16


def rows_for(method, source):
    def row(at, own):
        prompt = [{"role": "user", "content": "\n\n".join(filter(None, (own["instruction"], own["input"])))}]
        said = {
            key: [{"role": "assistant", "content": own[key]}]
            for key in ("output", "chosen", "rejected")
            if key in own
        }
        if method in ("distill", "grpo"):
            return {"messages": prompt + said["output"]} if method == "distill" else {"prompt": prompt}
        if method == "kto":
            return {
                "prompt": prompt,
                "completion": said["chosen" if at % 2 else "rejected"],
                "label": bool(at % 2),
            }
        return {"prompt": prompt, "chosen": said["chosen"], "rejected": said["rejected"]}

    usable = [own for own in source if own.get("chosen", 0) != own.get("rejected", 1)]
    return [row(*each) for each in enumerate(usable[: STEPS * batch_size(method)])]


def synthetic_source():
    draw = random.Random(0)
    keys = "instruction", "output", "chosen", "rejected"
    return [
        {key: draw.randbytes(draw.randint(5, 15)).hex() for key in keys} | {"input": ""} for _ in range(64)
    ]


class Turns:
    """The worker's side: wait for a turn, and report how long its work took."""

    def __init__(self, device):
        self.device, self.out = device, os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # the libraries print too

    @contextmanager
    def timed(self):
        if not sys.stdin.readline():
            os._exit(0)
        started = now(self.device)
        yield
        is_cuda = self.device.type == "cuda"
        peak = (
            torch.cuda.max_memory_allocated()
            if is_cuda
            else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        )
        print(json.dumps([now(self.device) - started, peak / 1e9]), file=self.out)


def in_turns(turns):
    """A callback that makes a Trainer take each step in its turn."""
    from transformers import TrainerCallback

    class InTurns(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.turn = ExitStack()
            self.turn.enter_context(turns.timed())

        def on_step_end(self, *_, **__):
            self.turn.close()

    return InTurns()


def run_ours(job, turns):
    import looptrain
    from looptrain import loop
    from looptrain.training import start

    name = job["method"]
    own = {
        "distill": {"teacher": job["teacher"]},
        "grpo": {"rewards": [reward], "max_new_tokens": NEW_TOKENS},
    }
    train = {
        "output_dir": job["out"],
        "epochs": 2,
        "global_batch_size": batch_size(name),
        "learning_rate": RATE,
    }
    tables = {
        "model": {"name": job["model"]},
        "lora": {},
        "method": {"name": name, **own.get(name, {})},
        "data": {"eval_size": 0},
        "train": train | {"compile": False},
        "log": {"trackers": []},
    }

    with (
        patch.object(loop, "take_step", turns.timed()(loop.take_step)),
        patch.object(start, "begin_method", turns.timed()(start.begin_method)),
    ):
        looptrain.train(looptrain.build_config(tables, data=job["rows"]))


def run_trl(job, turns, placement):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, (module, prefix, settings) = job["method"], TRL[job["method"]]
    trainer, arguments = (
        getattr(importlib.import_module(module), prefix + part) for part in ("Trainer", "Config")
    )

    def load(location):
        return AutoModelForCausalLM.from_pretrained(location, dtype=placement.dtype, device_map=turns.device)

    model, tokenizer = load(job["model"]), AutoTokenizer.from_pretrained(job["model"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    own = {"teacher_model": load(job["teacher"])} if name == "distill" else {}
    own |= {"reward_funcs": reward} if name == "grpo" else {}
    settings = settings | {
        "per_device_train_batch_size": job["size"],
        "gradient_accumulation_steps": batch_size(name) * (GROUP if name == "grpo" else 1) // job["size"],
        "max_steps": 2 * STEPS,
        "learning_rate": RATE,
        "gradient_checkpointing": False,
        "bf16": placement.dtype == torch.bfloat16,
        "use_cpu": turns.device.type == "cpu",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    given = {
        "train_dataset": Dataset.from_list(job["rows"]),
        "processing_class": tokenizer,
        "peft_config": adapter,
    }
    with turns.timed():  # this is where it computes the reference
        built = trainer(
            model=model, args=arguments(job["out"], **settings), callbacks=[in_turns(turns)], **given | own
        )
    built.train()


def work(file, ours=run_ours, theirs=run_trl):
    job, placement = json.loads(Path(file).read_text(encoding="utf-8")), choose(detect())
    turns = Turns(torch.device(placement.device.value))
    if turns.device.type == "cpu":
        tune_cpu()
    theirs(job, turns, placement) if job["size"] else ours(job, turns)


class Contender:
    def __init__(self, job, folder, size=0, module="benchmarks.methods"):
        self.name, self.seconds, self.peak = f"TRL, {size} at once" if size else "looptrain", [], 0
        file, self.log = (folder / f"{job['method']}-{size}.{suffix}" for suffix in ("json", "log"))
        file.write_text(json.dumps(job | {"size": size, "out": str(file.with_suffix(""))}), encoding="utf-8")
        with self.log.open("w", encoding="utf-8") as log:
            command = [sys.executable, "-m", module, "--work", file]
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )

    def take_turn(self):
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        if not (answer := self.process.stdout.readline()):
            raise SystemExit(f"{self.name} failed:\n{self.log.read_text(encoding='utf-8')[-3000:]}")
        seconds, self.peak = json.loads(answer)
        self.seconds.append(seconds)

    @property
    def figures(self):
        """The seconds of the first epoch with its reference pass, and of a step in the second."""
        return sum(self.seconds[: STEPS + 1]), fmean(self.seconds[STEPS + 1 :])

    def close(self):
        if self.process.returncode is not None:
            return
        print(f"{self.name}: {[round(each, 1) for each in self.seconds]}", file=sys.stderr)
        self.process.kill()
        self.process.wait()


def race(job, folder, sizes):
    """Yield a table row for each contender. The first turn of each is its reference pass, if it has one."""
    with ExitStack() as running:
        contenders = []
        for size in 0, *sizes:  # one after another, since all at once may not fit in memory
            contenders.append(Contender(job, folder, size))
            running.callback(contenders[-1].close)
            for _ in range(1 + TRIED_STEPS):
                contenders[-1].take_turn()
            if len(contenders) > 2:
                contenders[1:] = sorted(contenders[1:], key=lambda each: sum(each.seconds[1:]))
                contenders.pop().close()
        # The last step is not taken: whoever ends first would write its result during the other's turn.
        for _ in range(2 * STEPS - TRIED_STEPS - 1):
            for contender in contenders:
                contender.take_turn()
    ours = contenders[0].figures
    for each in contenders:
        cells = [
            f"{own:.1f} s ({own / fastest:.1f}×)" for own, fastest in zip(each.figures, ours, strict=True)
        ]
        yield f"| {job['method']} | {each.name} | {' | '.join(cells)} | {each.peak:.2f} GB |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument("data", nargs="?", type=Path, help="has preference_pairs.json and alpaca_en.json")
    data.add_argument("--synthetic", choices=SHAPES)
    data.add_argument("--work", help=argparse.SUPPRESS)
    parser.add_argument("--only", nargs="+", choices=TRL, default=["dpo", "grpo", "distill"])
    parser.add_argument(
        "--sizes", nargs="*", type=int, default=[2, 4, 8], help="TRL's; four times these for GRPO"
    )
    args = parser.parse_args()
    if args.work:
        return work(args.work)
    sizes = args.sizes if importlib.util.find_spec("trl") else []
    print("| Method | Contender | First epoch | A step of the second | Peak memory |\n|" + " --- |" * 5)
    with tempfile.TemporaryDirectory() as temporary:
        folder, models = Path(temporary), {"model": STUDENT, "teacher": TEACHER}
        if args.synthetic:
            synthetic.save_model(SHAPES[args.synthetic], folder / "model", choose(detect()).device.value)
            models = dict.fromkeys(models, str(folder / "model"))
        for method in args.only:
            name = "alpaca_en.json" if method in ("distill", "grpo") else "preference_pairs.json"
            source = (
                json.loads((args.data / name).read_text(encoding="utf-8"))
                if args.data
                else synthetic_source()
            )
            job = {"method": method, "rows": rows_for(method, source), **models}
            for line in race(job, folder, [size * (4 if method == "grpo" else 1) for size in sizes]):
                print(line, flush=True)


if __name__ == "__main__":
    main()
