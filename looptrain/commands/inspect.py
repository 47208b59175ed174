"""`looptrain inspect`: prepare the data and show what will be trained, without loading weights."""

import json
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from looptrain.batching.plan import Plan
from looptrain.config.schema import ModelConfig
from looptrain.data.prepare import PreparedData
from looptrain.methods.method import Method
from looptrain.model.base import Base
from looptrain.reporting.preflight import preflight
from looptrain.reporting.preflight_page import page
from looptrain.runs.folder import RunFolder
from looptrain.runs.outputs import protected_files
from looptrain.storage.outputs import Output
from looptrain.terminal import show
from looptrain.training.resolve import resolve
from looptrain.training.tuning.estimates import estimate_memory
from looptrain.training.tuning.machine import Machine


def run(args: Namespace) -> int:
    if not args.dump:
        return _inspect(args, None)
    path, folder = Path(args.dump).expanduser(), RunFolder(Path(args.config.train.output_dir).expanduser())
    protected = protected_files(path, {folder: args.config}, args.config_file)
    dump = Output(path, f"inspect {folder.path.resolve()}", protected, args.overwrite, "--dump")
    with dump.claimed():
        return _inspect(args, dump)


def _inspect(args: Namespace, dump: Output | None) -> int:
    resolved = resolve(args.config)
    config, method, base, data = resolved.config, resolved.method, resolved.base, resolved.read_data()
    data.refuse_ids_beyond(_vocabulary_size(config.model, base, data), config.model.name)
    method.setup(config, data)
    method.refuse_unusable_rows()
    machine = Machine.from_flags(args, config.train)
    memory = estimate_memory(config, base, len(data.train.longest()), machine, data).as_dict()
    report, references = preflight(config, method, data, Plan(data, config.train), memory), []
    if dump:
        with dump.writing() as draft:
            _write_dump(data, method, draft)
    if method.describe_row(data.train.examples(0)[-1]):
        rows = (split.examples(at)[-1] for split in (data.train, data.eval) for at in range(len(split)))
        references = [{"source": data.sources[e.source], "row": e.row} | method.describe_row(e) for e in rows]
    if args.json:
        show(json.dumps(asdict(report) | ({"references": references} if references else {}), indent=2))
    else:
        Console(markup=False, emoji=False, highlight=False).print(page(report, references))
    return 0


def _vocabulary_size(settings: ModelConfig, base: Base, data: PreparedData) -> int:
    """The rows that the model's embedding will have, once it has grown for any added tokens."""
    own = getattr(base.config.get_text_config(), "vocab_size", None) or len(data.tokenizer)
    return max(own, len(data.tokenizer)) if settings.added_tokens else own


def _write_dump(data: PreparedData, method: Method, path: Path) -> None:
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
                    if example.images:
                        line["images"] = [each.image.path for each in example.images]
                    if example.side:
                        line["side"] = example.side
                    if example.weights is not None and example.targets:
                        line["weights"] = example.token_weights.tolist()
                    elif example.weights is not None:
                        line["row_weight"] = example.weight
                    file.write(json.dumps(line | method.describe_row(example)) + "\n")
