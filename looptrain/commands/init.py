"""`looptrain init DATA`: write a short config that fits this data and this machine."""

import itertools
import math
import re
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from looptrain.batching.plan import Plan
from looptrain.commands.init_settings import (
    CLASS_SCORES,
    fit_memory,
    in_all,
    settings_for_data,
    settings_for_rewards,
    share_read,
    suggested_scores,
    with_grouped_split,
)
from looptrain.config.load import as_tables, build_config, toml_value, with_settings
from looptrain.config.schema import Config, MethodConfig, SourceSettings, TrainConfig, method_config_class
from looptrain.data.formats.detect import UnclearColumns
from looptrain.data.prepare import PreparedData, prepare_data
from looptrain.data.render.images import names_images
from looptrain.data.report import counted
from looptrain.data.source_records import DETECTION_ROWS, records_of, run_sources
from looptrain.errors import InputError
from looptrain.methods.build import load_method
from looptrain.reporting.preflight import describe_memory, lopsided
from looptrain.runs.outputs import protected_files
from looptrain.scoring.scores import JSON_SCORES
from looptrain.storage.outputs import Output
from looptrain.terminal import printable, quoted, rough_duration, say, warn
from looptrain.training.resolve import resolve
from looptrain.training.tuning.estimates import estimate_seconds
from looptrain.training.tuning.machine import Machine

_START_SECONDS = 60  # no run takes less, with its loading and its probes


def run(args: Namespace) -> int:
    name = re.sub(r"[^\w.-]+", "", Path(args.data).name.partition(".")[0]).lstrip("-") or "run"
    out = Path(args.out or f"{name}.toml")
    protected = protected_files(out, {}, args.data, args.model, (args.transform or "").rpartition(":")[0])
    output = Output(out, f"init {Path(args.data).resolve()}", protected, args.overwrite)
    with output.claimed():
        return _write_config(args, output)


def _write_config(args: Namespace, output: Output) -> int:
    out = output.path
    machine = Machine.from_flags(args, TrainConfig())
    model = args.model or default_model(machine.device, machine.device_bytes, _has_images(args))
    tables = {
        "model": {"name": model},
        "lora": {},
        "data": {"path": args.data},
        "method": _method_table(args, model),
        "train": {"output_dir": _unused_folder(out.stem), "learning_rate": "auto"},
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
    estimate = fit_memory(config, base, data, machine)
    config, data = with_grouped_split(estimate.footprint.config, sample)
    text = as_commented_toml(config, model, data, estimate.as_dict())
    with output.writing() as draft:
        draft.write_text(text, encoding="utf-8")
    if share_read(data) != 1:
        say(f"This comes from a sample: the first {counted(data.report.rows)}. `inspect` reads all.")
    for warning in [*data.report.warnings, *lopsided(data)]:
        warn(warning)
    if args.gpu:
        say(f"Each card needs {describe_memory(estimate.as_dict())}.")
    else:
        tokens = in_all(data.report.tokens, data) * config.train.epochs
        tokens *= config.method.cost_per_token * config.method.answers_per_row
        duration = rough_duration(
            max(_START_SECONDS, estimate_seconds(config, base, tokens, data, share_read(data) or 1))
        )
        say(
            f"Training should take roughly {duration} on this {machine.device.upper()}, plus its evaluations."
        )
    say(f"Wrote {out}. To see what it trains on: looptrain inspect --config {quoted(out)}")
    several = f"--multi_gpu --num_processes {args.gpus} " if args.gpus > 1 else ""
    print(printable(f"accelerate launch {several}-m looptrain --config {quoted(out)}"))
    return 0


def _has_images(args: Namespace) -> bool:
    """Whether the first rows have images. Any fault in them is reported later, when they are prepared."""
    with suppress(InputError):
        data = build_config({"model": {"name": "any"}, "data": {"path": args.data}}, _data_keys(args)).data
        kind = method_config_class(args.method).model_construct().row_kind
        [source], _ = run_sources(data, kind, {}, sampled=True, stored_format=None)
        return any(map(names_images, itertools.islice(records_of(source), DETECTION_ROWS)))
    return False


def _data_keys(args: Namespace) -> dict[str, Any]:
    return {key: value for key, value in args.settings.items() if key.startswith("data.")}


def default_model(device: str, free: int, has_images: bool = False) -> str:
    """The SmolLM2 or SmolVLM that suits this device's free bytes. A CPU is slow, and gets the smallest."""
    if has_images:
        size = "256M" if device == "cpu" else "500M"
        return f"HuggingFaceTB/SmolVLM-{size}-Instruct"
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
    """If an error names a `[data]` key, show the flag for it, since there is no config file yet."""
    keys = [
        key for key in SourceSettings.model_fields if re.search(rf"data\.{key}\b|\b{key} (=|to)", str(error))
    ]
    return f"\nWith init, give that key as a flag: --data.{keys[-1]} VALUE" if keys else ""


def _unused_folder(name: str) -> str:
    folders = (f"runs/{name}" + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
    return next(folder for folder in folders if not Path(folder).exists())


_COMMENTS = {
    "split_by": "rows that share this are all trained on, or all held out",
    "rewards": "built-in ones, or yours as file.py:function",
    "group_size": "answers that are sampled for each prompt",
    "on_policy": "the share of rows that the student answers itself",
}


def as_commented_toml(config: Config, model: str, data: PreparedData, memory: dict[str, Any]) -> str:
    report, train, steps = data.report, config.train, in_all(Plan(data, config.train).total_steps, data)
    about = {1.0: "", None: "over "}.get(share_read(data), "about ")
    given = config.data.model_dump(exclude_unset=True, exclude={"path", "max_length", "eval_size"})
    lengths = f"the median row has {report.lengths['median']:,} tokens, the longest {report.lengths['max']:,}"
    lines = [
        "[model]",
        _line("name", model, "a Hub id, a folder, a finished run, a .gguf file or ollama:NAME"),
        _line("quantization", config.model.quantization, f"needs {describe_memory(memory)}"),
        "\n[lora]  # remove this table for a full fine-tune",
        _line("rank", 16, "higher learns more, and makes a larger adapter"),
        *_method_lines(config),
        *_image_lines(config, data),
        "\n[data]",
        _line(
            "path",
            config.data.path,
            f"{about}{in_all(report.rows, data):,} rows, read as {report.sources[0]['format']}",
        ),
        *(_line(key, value, _COMMENTS.get(key)) for key, value in given.items()),
        _line("max_length", config.data.max_length, lengths),
        _line("eval_size", config.data.eval_size, "rows that are held out"),
        "\n[train]",
        _line("output_dir", train.output_dir, "the same command continues a run that was stopped"),
        _line(
            "epochs",
            train.epochs,
            f"{about}{steps:,} steps in all; one epoch has {about}{in_all(report.tokens, data):,} tokens",
        ),
        _line("global_batch_size", train.global_batch_size, "rows in a step, on any hardware"),
        _line("learning_rate", "auto", f"{config.learning_rate:g} for this model; or write a number"),
    ]
    if report.eval_rows:
        lines += ["\n[eval]", _line("every", max(math.ceil(steps / 4), 10), "steps")]
        lines += _answer_lines(config, data, memory)
    lines += ["\n[log]", 'trackers = ["wandb"]  # offline until you log in; [] for none']
    return "\n".join(lines) + "\n"


def _answer_lines(config: Config, data: PreparedData, memory: dict[str, Any]) -> list[str]:
    """The keys of `[eval]` that generate answers."""
    if "offload_weights" in memory["savings"]:
        return [_line("samples", 0, "each token of an answer would fetch all layers from the host")]
    lines = [_line("forgetting", True, "also measure the change on general text")]
    if data.prompting.style == "text" or not config.method.learns_answers:
        return lines
    if (scores := suggested_scores(data)) == CLASS_SCORES:  # these are cheap, since the answers are short
        return [*lines, _line("scores", scores, "the answers are classes")]
    if "fields" in scores:
        return [*lines, _line("scores", JSON_SCORES, "the answers are JSON objects")]
    return [*lines, f"# {_line('scores', scores, 'slower: each evaluation answers the held-out rows')}"]


def _image_lines(config: Config, data: PreparedData) -> list[str]:
    if not data.report.images:
        return []
    mean = round(data.report.image_tokens / data.report.images)
    return [
        "\n[images]",
        _line(
            "max_tokens", config.images.max_tokens, f"{mean:,} for an image; a number may allow more detail"
        ),
        _line("train_tower", config.images.train_tower, "true trains the image encoder too, far more slowly"),
    ]


def _method_lines(config: Config) -> list[str]:
    table = as_tables(config)["method"]
    if table == MethodConfig().model_dump():
        return []
    return ["\n[method]", *(_line(key, value, _COMMENTS.get(key)) for key, value in table.items())]


def _line(key: str, value: Any, comment: str | None) -> str:
    return f"{key} = {toml_value(value)}" + (f"  # {comment}" if comment else "")
