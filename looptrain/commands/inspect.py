"""`looptrain inspect`: prepare the data and show what will be trained, without loading weights."""

import json
from argparse import Namespace
from pathlib import Path

from rich.console import Console

from looptrain.batching.plan import Plan
from looptrain.config.schema import ModelConfig
from looptrain.data.prepare import PreparedData, prepare_data
from looptrain.methods.rewards import Rewards, reference_of
from looptrain.methods.teacher import find_teacher
from looptrain.model.base import Base, find_base
from looptrain.reporting.preflight import preflight
from looptrain.reporting.preflight_page import page
from looptrain.runs.folder import RunFolder
from looptrain.runs.outputs import protected_files
from looptrain.storage.outputs import Output
from looptrain.terminal import show
from looptrain.training.resolve import with_adapters_tokens, with_earlier_stage
from looptrain.training.tuning.estimates import estimate_memory


def run(args: Namespace) -> int:
    if not args.dump:
        return _inspect(args, None)
    path, folder = Path(args.dump).expanduser(), RunFolder(Path(args.config.train.output_dir).expanduser())
    protected = protected_files(path, {folder: args.config}, args.config_file)
    dump = Output(path, f"inspect {folder.path.resolve()}", protected, args.overwrite, "--dump")
    with dump.claimed():
        return _inspect(args, dump)


def _inspect(args: Namespace, dump: Output | None) -> int:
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
    if dump:
        with dump.writing() as draft:
            write_dump(data, draft, config.method.rewards)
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


def write_dump(data: PreparedData, path: Path, rewards: list[str] | None = None) -> None:
    """Write one JSON line for each example, with its tokens and labels."""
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
