"""GRPO with a tool, beside TRL's GRPOTrainer with the same tool, template, starting weights and limits.

    python -m benchmarks.agents runs/calculator-sft   # the supervised stage of docs/agents.md

The contenders take their steps in turns, as in methods.py. TRL takes its first step at several micro-batch
sizes, and goes on with the fastest. looptrain runs twice: as it is, and with a tool that sleeps.
"""

import argparse
import json
import random
import tempfile
import time
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch

from benchmarks.methods import Contender, in_turns, work
from examples import calculator

PROMPTS, GROUP, TURNS, NEW_TOKENS, RATE, SLEEP = 4, 8, 4, 150, 1e-6, 0.2


def tool_for(job):
    @wraps(calculator.calculate)
    def calculate(*arguments, **keywords):
        time.sleep(job["sleep"])
        return calculator.calculate(*arguments, **keywords)

    return calculate


def reward_for(job, waits=()):
    def reward(completions, completion_ids, **_):
        """Every episode gets an advantage, so that no contender can skip one. It also counts the work."""
        turns = [sum(message["role"] == "assistant" for message in each) for each in completions]
        with Path(f"{job['out']}.work").open("a", encoding="utf-8") as file:
            print(json.dumps([fmean(turns), fmean(map(len, completion_ids)), sum(waits)]), file=file)
        return [float(at % 2) for at in range(len(completions))]

    return reward


def run_ours(job, turns):
    import looptrain
    from looptrain import loop
    from looptrain.rollouts import pauses

    waits, wait = [], pauses.wait

    def timed_wait(*arguments, **keywords):
        """A step's time drifts by more than a sleeping tool adds, so the sampler's waiting is timed too."""
        started = time.perf_counter()
        wait(*arguments, **keywords)
        waits.append(time.perf_counter() - started)

    method = {
        "name": "grpo",
        "tools": [tool_for(job)],
        "rewards": [reward_for(job, waits)],
        "group_size": GROUP,
    }
    train = {"output_dir": job["out"], "global_batch_size": PROMPTS, "learning_rate": RATE, "compile": False}
    tables = {
        "model": {"name": job["start"]},
        "lora": {},
        "method": method | {"max_turns": TURNS, "max_new_tokens": NEW_TOKENS},
        "data": {"eval_size": 0},
        "train": train,
        "log": {"trackers": []},
    }
    with (
        patch.object(loop, "take_step", turns.timed()(loop.take_step)),
        patch.object(pauses, "wait", timed_wait),
    ):
        looptrain.train(looptrain.build_config(tables, data=job["rows"]))


def run_trl(job, turns, placement):
    from datasets import Dataset
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import qwen3_template

    final = Path(job["start"], "final")
    model = AutoPeftModelForCausalLM.from_pretrained(
        final, is_trainable=True, dtype=placement.dtype, device_map=turns.device
    )
    tokenizer = AutoTokenizer.from_pretrained(final, padding_side="left")
    tokenizer.response_template = qwen3_template  # the saved template writes calls as Qwen's does
    arguments = GRPOConfig(
        job["out"],
        per_device_train_batch_size=job["size"],
        gradient_accumulation_steps=PROMPTS * GROUP // job["size"],
        num_generations=GROUP,
        max_tool_calling_iterations=TURNS - 1,
        max_completion_length=NEW_TOKENS,
        learning_rate=RATE,
        gradient_checkpointing=False,
        bf16=placement.dtype == torch.bfloat16,
        use_cpu=turns.device.type == "cpu",
        save_strategy="no",
        disable_tqdm=True,
    )
    rows, options = Dataset.from_list(job["rows"]), {"tools": [tool_for(job)], "callbacks": [in_turns(turns)]}
    GRPOTrainer(model, reward_for(job), arguments, rows, processing_class=tokenizer, **options).train()


def race(start, folder, sizes, steps):
    """Yield a table row for each contender."""
    draw = random.Random(1)
    rows = [calculator.problem(draw)[0] for _ in range(PROMPTS * (steps + 1))]
    jobs = [("agent", 0, 0), ("sleeping", SLEEP, 0), *(("agent", 0, size) for size in sizes)]
    with ExitStack() as running:
        contenders = []
        for name, sleep, size in jobs:
            job = {"method": name, "start": str(start), "rows": rows, "sleep": sleep}
            contenders.append(Contender(job, folder, size, "benchmarks.agents"))
            contenders[-1].name += f", tool sleeps {1000 * sleep:.0f} ms" if sleep else ""
            running.callback(contenders[-1].close)
            contenders[-1].take_turn()
            if len(contenders) > 3:
                contenders[2:] = sorted(contenders[2:], key=lambda each: each.seconds)
                contenders.pop().close()
        for _ in range(steps - 1):
            for contender in contenders:
                contender.take_turn()
    ours = fmean(contenders[0].seconds)
    for each in contenders:
        lines = each.log.with_suffix(".work").read_text(encoding="utf-8").splitlines()
        turns, tokens, waited = zip(*map(json.loads, lines), strict=True)
        waiting = f"{waited[-1] / steps:.2f} s" if waited[-1] else ""
        step = f"{fmean(each.seconds):.1f} s ({fmean(each.seconds) / ours:.2f}×)"
        episode = f"{fmean(turns):.1f} | {fmean(tokens):.0f}"
        yield f"| {each.name} | {step} | {waiting} | {episode} | {each.peak:.2f} GB |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("start", nargs="?", type=Path, help="a finished LoRA run that can call the calculator")
    what.add_argument("--work", help=argparse.SUPPRESS)
    parser.add_argument("--sizes", nargs="*", type=int, default=[2, 4, 8], help="TRL's micro-batches")
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    if args.work:
        return work(args.work, run_ours, run_trl)
    print("| Contender | A step | Of that, waiting | Turns | Tokens | Peak memory |\n|" + " --- |" * 6)
    with tempfile.TemporaryDirectory() as folder:
        for line in race(args.start, Path(folder), args.sizes, args.steps):
            print(line, flush=True)


if __name__ == "__main__":
    main()
