"""Settings and synthetic rows for each method."""

import json
from pathlib import Path

import numpy as np

from tests.reference import example
from tests.runs import ROOT, planned
from tests.tiny import sums

RATE, EPSILON = 1e-2, 1e-2  # with a large epsilon, AdamW's update keeps the size of the gradient in it
EXACT = {
    "train.global_batch_size": 6,
    "train.max_steps": 2,
    "train.schedule": "constant",
    "train.warmup": 0,
    "train.learning_rate": RATE,
    "train.eps": EPSILON,
    "train.max_grad_norm": 0,
}
GRPO = {
    "name": "grpo",
    "rewards": [f"{ROOT}/tests/methods/rewards.py:low_ids"],
    "group_size": 3,
    "max_new_tokens": 5,
}
CASES = {
    **{name: {"name": name} for name in ("dpo", "ipo", "simpo", "orpo", "kto", "distill")},
    "distill reverse": {"name": "distill", "divergence": "reverse_kl", "temperature": 2.0},
    "distill jensen-shannon": {"name": "distill", "divergence": "jensen_shannon"},
    "distill on policy": {"name": "distill", "on_policy": 0.5, "max_new_tokens": 4},
    "grpo": GRPO,
    "grpo with kl": GRPO | {"beta": 0.5, "temperature": 0.7},
    "grpo by rejection": GRPO | {"weighting": "rejection"},
}


def rows_for(method, journal=""):
    rows = sums(17)
    if method == "grpo":
        return [{"prompt": row["prompt"], "number": at, "journal": journal} for at, row in enumerate(rows)]
    if method == "kto":
        return [row | {"label": at % 3 > 0} for at, row in enumerate(rows)]
    if method == "distill":
        return rows
    # The two answers begin alike.
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "It is hard" + "?" * (at % 5)}
        for at, row in enumerate(rows)
    ]


def sampled(config):
    """For each step of a GRPO run, the examples that it sampled, and their rewards."""
    lines = map(json.loads, Path(f"{config.train.output_dir}.journal").read_text().splitlines())
    by_step = {step: (answers, rewards) for step, answers, rewards in lines}
    for number, rows in enumerate(planned(config)[0]):
        answers, rewards = by_step[number]
        prompts = [row.input_ids[: row.first_target] for row in rows for _ in range(config.method.group_size)]
        yield [example(np.r_[a, b], len(a)) for a, b in zip(prompts, answers, strict=True)], rewards
