"""A job: the model, the rows and the steps that every contender in a race gets."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoConfig

import looptrain

RANK, ALPHA, SEED = 16, 32, 42


@dataclass(frozen=True)
class Job:
    config: dict  # looptrain's settings, as dotted keys
    learning_rate: float
    attention: str
    warm_up: list  # the untimed steps, each a list of rows of `input_ids` and `labels`
    timed: list
    held_out: list

    @property
    def folder(self):
        return Path(self.config["data.path"]).parent

    @property
    def lora(self):
        return "lora.rank" in self.config

    @property
    def adapts_experts(self):
        return "experts" in self.config.get("lora.targets", ())

    @property
    def is_recurrent(self):
        """Whether a peer's padding-free rows would leak into each other, which is not the same update."""
        config = AutoConfig.from_pretrained(self.config["model.name"]).get_text_config()
        return "linear_attention" in (getattr(config, "layer_types", None) or ())

    @property
    def batch(self):
        return len(self.timed[0])

    @property
    def timed_rows(self):
        return [row for step in self.timed for row in step]

    @property
    def mean_length(self):
        return tokens_in(self.timed_rows) / len(self.timed_rows)

    @property
    def lengths_differ(self):
        return len({length(row) for step in self.warm_up + self.timed for row in step}) > 1


def length(row):
    return len(row["input_ids"])


def tokens_in(rows):
    return sum(map(length, rows))


def targets_in(rows):
    return sum(label != -100 for row in rows for label in row["labels"][1:])


def as_rows(examples):
    return [{"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()} for each in examples]


def prepared(settings):
    """The config that these settings make, and its tokenized data."""
    # Not at the top, since an earlier commit's process imports this file and may lack these names.
    from looptrain.data.prepare import prepare_data
    from looptrain.model.base import find_base

    config = looptrain.build_config({}, settings)
    base = find_base(config.model)
    return config, prepare_data(config, base.location, base.max_positions)


def make_job(folder, settings, placement, rows, held_out, *, batch, warm_up, timed, distinct):
    """Write a sample of `rows` for looptrain to train on, and read back its steps for the peers.

    The sample fills `distinct` steps, or as many as the rows can. Later steps repeat its rows.
    """
    from looptrain.batching.plan import Plan

    if len(rows) < batch:
        raise SystemExit(f"A step takes {batch} rows, and the data has {len(rows)} to train on.")
    sample = random.Random(SEED).sample(rows, min(distinct, len(rows) // batch) * batch)
    folder.mkdir(parents=True)
    for name, part in ("train", sample), ("held_out", held_out):
        lines = "".join(json.dumps(row) + "\n" for row in part)
        (folder / f"{name}.jsonl").write_text(lines, encoding="utf-8")
    settings = settings | {
        "data.path": str(folder / "train.jsonl"),
        "data.eval_path": str(folder / "held_out.jsonl"),
        "data.max_length": max(map(length, sample + held_out)),
        "train.device": placement.device.value,
        "train.precision": placement.precision.value,
        "train.global_batch_size": batch,
        "train.max_steps": warm_up + timed,
        "train.schedule": "constant",
        "train.warmup": 0,
        "train.seed": SEED,
        "eval.samples": 0,
        "eval.every": warm_up + timed,
        "log.trackers": [],
    }
    config, data = prepared(settings)
    plan = Plan(data, config.train)
    steps = [as_rows(plan.step(number).examples) for number in range(1, warm_up + timed + 1)]
    return Job(
        settings, config.learning_rate, placement.attention.value, steps[:warm_up], steps[warm_up:], held_out
    )
