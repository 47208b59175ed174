"""Synthetic runs, written through the real Reporter."""

import math

from looptrain.config.load import as_toml, build_config
from looptrain.reporting.reporter import Reporter
from looptrain.runs.signature import Signature
from looptrain.runs.stored import StoredRun
from looptrain.storage.files import write_json, write_text

PREFLIGHT = {
    "rows": 40,
    "train_rows": 36,
    "eval_rows": 3,
    "dropped": {"no target": 1},
    "warnings": ["1 row has no target."],
    "examples": [{"source": "rows", "row": 1, "pieces": [{"text": "CONFIDENTIAL example", "target": True}]}],
}
CHOICES = {"precision": {"value": "fp32", "reason": "this CPU has no bf16"}}


def open_reporter(path, *, step=0, evaluated_step=-1, total_steps=6, **overrides):
    tables = {"model": {"name": "tiny"}, "data": {"path": "rows.jsonl"}, "log": {"trackers": []}}
    config = build_config(overrides.pop("tables", tables), overrides)
    folder = StoredRun(path)
    path.mkdir(parents=True, exist_ok=True)
    write_text(folder.config_file, as_toml(config))
    write_json(folder.preflight_file, PREFLIGHT)
    folder.summary_file.record_setup(total_steps, CHOICES, {}, Signature(settings={}, format=2), None)
    folder.summary_file.record_status("running", None)
    return Reporter(
        config,
        folder,
        run_id="abc123",
        step=step,
        evaluated_step=evaluated_step,
        total_steps=total_steps,
        preflight=PREFLIGHT,
        choices=CHOICES,
    )


def step_line(step, loss=None):
    loss = 1 / step if loss is None else loss
    return {
        "step": step,
        "epoch": step / 6,
        "train/loss": loss,
        "train/loss/a (b)": loss,
        "train/perplexity": math.exp(loss),
        "train/lr": 1e-4,
        "train/grad_norm": 0.5,
        "train/tokens": 100,
        "train/tokens_per_second": 1234.5,
        "memory/peak_gb": 0.25,
    }


def evaluate(reporter, step, loss, text="CONFIDENTIAL"):
    reporter.evaluation(
        {"step": step, "eval/loss": loss, "eval/perplexity": math.exp(loss), "eval/exact_match": 0.25},
        [{"prompt": f"{text} prompt", "reference": f"{text} reference", "answer": f"{text} answer {step}"}],
        [{"source": "rows", "row": 7, "loss": 9.5, "text": f"{text} row"}],
    )


def crash_and_resume(path, **overrides):
    """A run that fails at step 6 and goes on from its checkpoint at step 4, with other losses."""
    first = open_reporter(path, **overrides)
    evaluate(first, 0, 3.0)
    for step in range(1, 7):
        first.step(step_line(step))
        if step in (3, 5):
            evaluate(first, step, 3 / step)
    first.close("failed")
    second = open_reporter(path, step=4, evaluated_step=3, **overrides)
    second.step(step_line(5, 0.5))
    second.step(step_line(6, 0.25))
    evaluate(second, 6, 2.0)
    second.close("finished")
    return StoredRun(path)
