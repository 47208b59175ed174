"""`looptrain init DATA`: write a short config that fits this data and this machine."""

import itertools
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from looptrain.commands.init_settings import (
    fit_memory,
    in_all,
    settings_for_data,
    settings_for_rewards,
    share_read,
    with_grouped_split,
)
from looptrain.commands.init_toml import as_commented_toml
from looptrain.config.load import build_config, with_settings
from looptrain.config.schema import Config, SourceSettings, method_config_class
from looptrain.data.formats.detect import UnclearColumns
from looptrain.data.prepare import PreparedData, prepare_data
from looptrain.data.report import counted
from looptrain.errors import InputError
from looptrain.methods.build import load_method
from looptrain.reporting.preflight import lopsided
from looptrain.runs.outputs import protected_files
from looptrain.runtime.device import choose, detect
from looptrain.runtime.memory import free_bytes
from looptrain.storage.outputs import Output
from looptrain.terminal import printable, quoted, say, warn
from looptrain.training.resolve import resolve
from looptrain.training.tuning.estimates import estimate_seconds, in_words


def run(args: Namespace) -> int:
    name = re.sub(r"[^\w.-]+", "", Path(args.data).name.partition(".")[0]).lstrip("-") or "run"
    out = Path(args.out or f"{name}.toml")
    protected = protected_files(out, {}, args.data, args.model, (args.transform or "").rpartition(":")[0])
    output = Output(out, f"init {Path(args.data).resolve()}", protected, args.overwrite)
    with output.claimed():
        return _write_config(args, output)


def _write_config(args: Namespace, output: Output) -> int:
    out = output.path
    device = choose(detect()).device.value
    model = args.model or default_model(device, free_bytes(torch.device(device)))
    tables = {
        "model": {"name": model},
        "lora": {},
        "data": {"path": args.data},
        "method": _method_table(args, model),
        "train": {"output_dir": _unused_folder(out.stem)},
    }
    resolved = resolve(build_config(tables, args.settings))
    config, base = resolved.config, resolved.base

    def sample(config: Config) -> PreparedData:
        return prepare_data(config, base.location, base.max_positions, sampled=True)

    try:
        data = sample(config)
    except UnclearColumns as error:
        raise error.with_flags() from None
    except InputError as error:
        raise InputError(f"{error}{_as_flags_of_init(error)}") from None
    config = with_settings(config, settings_for_data(data) | args.settings)
    if "rewards" in type(config.method).model_fields:
        config = with_settings(config, settings_for_rewards(data, args.rewards))
    config, method = load_method(config)
    method.setup(config, data)
    method.refuse_unusable_rows()
    config, memory = fit_memory(config, base, len(data.train.longest()))
    config, data = with_grouped_split(config, sample)
    text = as_commented_toml(config, model, data, memory)
    with output.writing() as draft:
        draft.write_text(text, encoding="utf-8")
    if share_read(data) != 1:
        say(f"This comes from a sample: the first {counted(data.report.rows)}. `inspect` reads all.")
    for warning in [*data.report.warnings, *lopsided(data)]:
        warn(warning)
    tokens = in_all(data.report.tokens, data) * config.train.epochs
    tokens *= config.method.cost_per_token * config.method.answers_per_row
    duration = in_words(estimate_seconds(config, base, tokens))
    say(f"Training should take roughly {duration} on this {device.upper()}, plus its evaluations.")
    say(f"Wrote {out}. To see what it trains on: looptrain inspect --config {quoted(out)}")
    print(printable(f"accelerate launch -m looptrain --config {quoted(out)}"))
    return 0


def default_model(device: str, free: int) -> str:
    """The SmolLM2 that suits this device's free bytes. A CPU gets the smallest, since it is slow."""
    size = "135M" if device == "cpu" else "1.7B" if free >= 10 * 2**30 else "360M"
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def _method_table(args: Namespace, model: str) -> dict[str, Any]:
    table: dict[str, Any] = {"name": args.method, "teacher": args.teacher, "rewards": args.rewards}
    keys = method_config_class(args.method).model_fields
    if "rewards" in keys and not args.rewards:
        table["rewards"] = ["stops"]  # a placeholder, until the answers have been read
    if "teacher" in keys and not args.teacher:
        raise InputError(f"{args.method} needs --teacher NAME: a larger model with the tokenizer of {model}.")
    return table


def _as_flags_of_init(error: InputError) -> str:
    """A hint for a message that names a key: there is no config to put it in yet, so show its flag."""
    keys = [
        key for key in SourceSettings.model_fields if re.search(rf"data\.{key}\b|\b{key} (=|to)", str(error))
    ]
    return f"\ninit takes such a key as a flag: --data.{keys[-1]} VALUE" if keys else ""


def _unused_folder(name: str) -> str:
    folders = (f"runs/{name}" + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
    return next(folder for folder in folders if not Path(folder).exists())
