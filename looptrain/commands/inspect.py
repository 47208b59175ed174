"""`looptrain inspect`: prepare the data and show what will be trained, without loading weights."""

import json
from argparse import Namespace
from pathlib import Path

from rich.console import Console

from looptrain.autotune.memory_estimate import estimate_memory
from looptrain.batching.plan import Plan
from looptrain.config.schema import DataConfig, ModelConfig
from looptrain.data.prepare import PreparedData, prepare_data
from looptrain.data.read.files import named_files
from looptrain.errors import InputError
from looptrain.evaluation.rewards import Rewards, reference_of
from looptrain.model.base import Base, find_base
from looptrain.model.earlier_stage import with_earlier_stage
from looptrain.model.saved_adapter import with_adapters_tokens
from looptrain.model.teacher import find_teacher
from looptrain.reporting.preflight import preflight
from looptrain.reporting.preflight_page import page
from looptrain.terminal import show


def run(args: Namespace) -> int:
    config = with_earlier_stage(args.config)
    base = find_base(config.model)
    config = with_adapters_tokens(config, base)
    data = prepare_data(config, base.location, base.max_positions)
    data.refuse_ids_beyond(_vocabulary_size(config.model, base, data), config.model.name)
    if config.method.teacher:
        find_teacher(config, data.tokenizer)
    Rewards(config.method, data).refuse_unusable()
    memory = estimate_memory(config, base, len(data.train.longest()))
    report = preflight(config, data, Plan(data, config.train), memory)
    if args.dump:
        if Path(args.dump).exists() and any(map(Path(args.dump).samefile, _data_files(config.data))):
            raise InputError(f"--dump {args.dump} would overwrite the data. Name another file.")
        write_dump(data, Path(args.dump), config.method.rewards)
    if rewards := config.method.rewards:
        rows = (split.examples(at)[-1] for split in (data.train, data.eval) for at in range(len(split)))
        report["references"] = [
            {"source": data.sources[each.source], "row": each.row} | reference_of(each, rewards)
            for each in rows
        ]
    if args.json:
        show(json.dumps(report, indent=2))
    else:
        Console(markup=False, emoji=False, highlight=False).print(page(report))
    return 0


def _vocabulary_size(settings: ModelConfig, base: Base, data: PreparedData) -> int:
    """The rows that the model's embedding will have, once it has grown for any added tokens."""
    own = getattr(base.config.get_text_config(), "vocab_size", None) or len(data.tokenizer)
    return max(own, len(data.tokenizer)) if settings.added_tokens else own


def _data_files(data: DataConfig) -> list[Path]:
    patterns = [*(source.path for source in data.all_sources()), data.eval_path]
    return [file for pattern in patterns if pattern for file in named_files(pattern)]


def write_dump(data: PreparedData, path: Path, rewards: list[str] | None = None) -> None:
    """Write one JSON line for each example, with its tokens and labels."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", newline="\n") as file:
            for name, split in (("train", data.train), ("eval", data.eval)):
                for index in range(len(split)):
                    for turn, example in enumerate(split.examples(index)):
                        line = {
                            "split": name,
                            "source": data.sources[example.source],
                            "row": example.row,
                            "continues": turn > 0,
                            "input_ids": example.input_ids.tolist(),
                            "labels": example.labels.tolist(),
                        }
                        line |= {"side": example.side} if example.side else {}
                        line |= reference_of(example, rewards) if rewards else {}
                        file.write(json.dumps(line) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write --dump {path}: {error.strerror}. Name another file.") from None
