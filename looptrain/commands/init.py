"""`looptrain init DATA`: write a short config that fits this data and this machine."""

import itertools
import math
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import tomli_w
import torch

from looptrain.autotune.memory_estimate import estimate_memory
from looptrain.batching.plan import Plan
from looptrain.config.load import build_config
from looptrain.config.schema import Config, Score, SourceSettings
from looptrain.data.prepare import PreparedData, prepare_data
from looptrain.errors import InputError
from looptrain.evaluation.scores import Answer, score
from looptrain.model.base import Base, find_base
from looptrain.reporting.preflight import gigabytes
from looptrain.runtime.device import choose, detect
from looptrain.runtime.memory import free_bytes
from looptrain.terminal import printable, quoted, say, warn

_LENGTH_MULTIPLE = 256  # data.max_length is rounded up to a multiple of this
_ENOUGH_STEPS = 100  # with fewer, an adapter learns little


def run(args: Namespace) -> int:
    name = re.sub(r"[^\w.-]+", "", Path(args.data).name.partition(".")[0]).lstrip("-") or "run"
    out = Path(args.out or f"{name}.toml")
    if out.exists():
        raise InputError(f"{out} exists, and init overwrites nothing. Name another file with --out.")
    device = choose(detect()).device.value
    model = args.model or default_model(device, free_bytes(torch.device(device)))
    tables: dict[str, Any] = {"model": {"name": model}, "data": {"path": args.data}}
    config = build_config(tables | {"lora": {}})
    base = find_base(config.model)
    try:
        data = prepare_data(config, base.location, base.max_positions)
    except InputError as error:
        # An error that says to set a data key is no help without a config file, so show how to start one.
        remedies = ["[data]", *(f"data.{key}" for key in SourceSettings.model_fields)]
        if not any(remedy in str(error) for remedy in remedies):
            raise
        raise InputError(
            f"{error}\nTo set that, write {out} by hand, beginning with:\n\n{tomli_w.dumps(tables)}"
        ) from None

    settings = _settings_for_data(data, base)
    settings, memory = _fit_memory(tables | {"lora": {}}, settings, base, data.report.lengths["max"])
    config = build_config(tables | {"lora": {}}, settings)
    data = prepare_data(config, base.location, base.max_positions)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("x", encoding="utf-8") as file:
            file.write(_as_commented_toml(config, data, memory, _unused_folder(out.stem)))
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Name another file with --out.") from None
    for warning in data.report.warnings:
        warn(warning)
    say(f"Wrote {out}. To see what it trains on: looptrain inspect --config {quoted(out)}")
    print(printable(f"accelerate launch -m looptrain --config {quoted(out)}"))
    return 0


def default_model(device: str, free: int) -> str:
    """The SmolLM2 that suits this device's free bytes. A CPU gets the smallest, since it is slow."""
    size = "135M" if device == "cpu" else "1.7B" if free >= 10 * 2**30 else "360M"
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def _settings_for_data(data: PreparedData, base: Base) -> dict[str, Any]:
    """Choose the held-out rows, the length, the batch size and the epochs from the data's size."""
    rows, lengths = data.report.train_rows + data.report.eval_rows, data.report.lengths
    held_out = min(rows // 10, 200)
    batch = 16 if rows >= 1000 else 8 if rows >= 200 else 4
    # A few very long rows should not set the memory that the whole run needs.
    longest = math.ceil(min(lengths["max"], 2 * lengths["p99"]) / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
    return {
        "data.eval_size": held_out,
        "data.max_length": min(longest, base.max_positions or longest),
        "train.global_batch_size": batch,
        "train.epochs": min(math.ceil(_ENOUGH_STEPS * batch / (rows - held_out)), 5),
    }


def _fit_memory(
    tables: dict[str, Any], settings: dict[str, Any], base: Base, longest: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return settings with which the run fits in memory, and their memory estimate.

    Quantizing is tried before a shorter `data.max_length`, since it keeps all of the data.
    """
    settings = dict(settings)
    while True:
        length = min(settings["data.max_length"], longest)
        memory = estimate_memory(build_config(tables, settings), base, length)
        if memory["needed_bytes"] <= memory["available_bytes"]:
            return settings, memory
        if "model.quantization" not in settings:
            settings["model.quantization"] = "nf4"
        elif length > _LENGTH_MULTIPLE:
            settings["data.max_length"] = max(length // 2, _LENGTH_MULTIPLE)
        else:
            raise InputError(
                f"{tables['model']['name']} needs {gigabytes(memory['needed_bytes'])} even in 4 bits, and "
                f"{memory['device']} has {gigabytes(memory['available_bytes'])}. Name a smaller --model."
            )


def _unused_folder(name: str) -> str:
    folders = (f"runs/{name}" + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
    return next(folder for folder in folders if not Path(folder).exists())


def _suggested_scores(data: PreparedData) -> list[Score]:
    """The scores that suit over 80% of the held-out answers, and `stops`, which suits any."""
    examples = (data.eval.examples(row)[-1] for row in range(len(data.eval)))
    texts = [data.tokenizer.decode(each.input_ids[each.is_target][:-1]).strip() for each in examples]
    answers = [Answer(text, text, stopped=True) for text in texts]
    suitable_rows: dict[Score, float] = {
        # A fifth of the rows is enough here, since even in tool data most answers are plain text.
        "tool_call": 4 * score("tool_call", answers).count,
        "valid_json": score("valid_json", answers).count,
        "final_number": sum(text.rstrip(".")[-1:].isdigit() for text in texts),
        "exact_match": sum(len(text.split()) <= 5 for text in texts),
    }
    return [*(name for name, count in suitable_rows.items() if count > 0.8 * len(texts)), "stops"]


def _as_commented_toml(config: Config, data: PreparedData, memory: dict[str, Any], folder: str) -> str:
    report, train, steps = data.report, config.train, Plan(data, config.train).total_steps
    needs = f"needs about {gigabytes(memory['needed_bytes'])} of {gigabytes(memory['available_bytes'])}"
    lengths = f"the median row has {report.lengths['median']:,} tokens, the longest {report.lengths['max']:,}"
    lines = [
        "[model]",
        _line("name", config.model.name, "a Hub id, a folder, a .gguf file or ollama:NAME"),
        _line("quantization", config.model.quantization, f"{needs} on {memory['device']}"),
        "\n[lora]  # remove this table for a full fine-tune",
        _line("rank", 16, "higher learns more, and makes a larger adapter"),
        "\n[data]",
        _line("path", config.data.path, f"{report.rows:,} rows, read as {report.sources[0]['format']}"),
        _line("max_length", config.data.max_length, lengths),
        _line("eval_size", config.data.eval_size, "rows that are held out"),
        "\n[train]",
        _line("output_dir", folder, "the same command continues a run that was stopped"),
        _line("epochs", train.epochs, f"{steps:,} steps in all; an epoch has {report.tokens:,} tokens"),
        _line("global_batch_size", train.global_batch_size, "rows in a step, on any hardware"),
        _line("learning_rate", config.learning_rate, "about a tenth of this suits a full fine-tune"),
    ]
    if report.eval_rows:
        lines += ["\n[eval]", _line("every", max(math.ceil(steps / 4), 10), "steps")]
        if data.prompting.style != "text":
            names = ", ".join(f'"{name}"' for name in _suggested_scores(data))
            lines.append(f"# scores = [{names}]  # slower: each evaluation answers the held-out rows")
    lines += ["\n[log]", 'trackers = ["wandb"]  # offline until you log in; [] for none']
    return "\n".join(lines) + "\n"


def _line(key: str, value: Any, comment: str) -> str:
    return f"{tomli_w.dumps({key: value}).strip()}  # {comment}"
