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
    with_honest_split,
)
from looptrain.commands.init_toml import as_commented_toml
from looptrain.config.load import build_config, dotted
from looptrain.config.schema import Config, SourceSettings
from looptrain.data.formats.columns.ask import UnclearColumns
from looptrain.data.prepare import PreparedData, prepare_data
from looptrain.data.report import counted
from looptrain.errors import InputError
from looptrain.methods.rewards import Rewards
from looptrain.methods.teacher import find_teacher
from looptrain.model.base import find_base
from looptrain.reporting.preflight import lopsided
from looptrain.runs.outputs import protected_files
from looptrain.runtime.device import choose, detect
from looptrain.runtime.memory import free_bytes
from looptrain.storage.outputs import Output
from looptrain.terminal import printable, quoted, say, warn
from looptrain.training.rate_search import MAX_COST
from looptrain.training.resolve import with_earlier_stage
from looptrain.training.tuning.estimates import estimate_seconds, in_words

_WORK = {"dpo": 1.4, "ipo": 1.4, "kto": 2.2, "distill": 2.5, "grpo": 2}  # for a token, where sft has 1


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
    given = args.settings
    tables: dict[str, Any] = {"model": {"name": model}, "data": {"path": args.data}, "lora": {}}
    tables["method"] = _method_table(args, model)
    given = given | _of_earlier_stage(build_config(tables, given))
    base = find_base(build_config(tables, given).model)

    def sample(settings: dict[str, Any]) -> PreparedData:
        return prepare_data(build_config(tables, settings), base.location, base.max_positions, sampled=True)

    try:
        data = sample(given)
    except UnclearColumns as error:
        raise error.with_flags() from None
    except InputError as error:
        raise InputError(f"{error}{_as_flags_of_init(error)}") from None
    settings = settings_for_data(data) | given
    if args.method == "grpo":
        settings |= settings_for_rewards(data, args.rewards)
        Rewards(build_config(tables, settings).method, data).refuse_unusable()
    if args.method == "distill":
        find_teacher(build_config(tables, settings), data.tokenizer)
    settings, memory = fit_memory(tables, settings, base, len(data.train.longest()))
    settings, data = with_honest_split(settings, sample)
    config = build_config(tables, settings)
    text = as_commented_toml(config, model, data, memory, _unused_folder(out.stem))
    with output.writing() as draft:
        draft.write_text(text, encoding="utf-8")
    if share_read(data) != 1:
        say(f"This comes from a sample: the first {counted(data.report.rows)}. `inspect` reads all.")
    for warning in [*data.report.warnings, *lopsided(data)]:
        warn(warning)
    tokens = in_all(data.report.tokens, data) * config.train.epochs * (1 + MAX_COST)
    tokens *= _WORK.get(args.method, 1) * (config.method.group_size or 1)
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
    if args.method == "grpo" and not args.rewards:
        table["rewards"] = ["stops"]  # until the answers have been read
    if args.method == "distill" and not args.teacher:
        raise InputError(f"distill needs --teacher NAME: a larger model with the tokenizer of {model}.")
    return table


def _of_earlier_stage(config: Config) -> dict[str, Any]:
    """The settings that a finished run stands for, where `--model` names one."""
    before, after = dotted(config), dotted(with_earlier_stage(config))
    return {key: value for key, value in after.items() if before.get(key) != value}


def _as_flags_of_init(error: InputError) -> str:
    """A key of the config is no remedy before there is a config, so show the flags that give it."""
    keys = [
        key for key in SourceSettings.model_fields if re.search(rf"data\.{key}\b|\b{key} (=|to)", str(error))
    ]
    return f"\ninit takes such a key as a flag: --data.{keys[-1]} VALUE" if keys else ""


def _unused_folder(name: str) -> str:
    folders = (f"runs/{name}" + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
    return next(folder for folder in folders if not Path(folder).exists())
