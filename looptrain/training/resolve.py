"""Resolving a config: filling in all that follows from an earlier start, an earlier stage or the base model.

Every command that takes a config does this once, and nothing changes the config afterwards.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import cached_file

from looptrain.config.load import toml_value, with_settings
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError
from looptrain.methods.build import load_method
from looptrain.methods.method import Method
from looptrain.model.base import Base, find_base
from looptrain.runs import migrations
from looptrain.runs.base_identity import refuse_changed_base
from looptrain.runs.checkpoints.load import checkpoint_path, saved_steps
from looptrain.runs.folder import MANIFEST_FILE, RunFolder
from looptrain.runs.result import prepare_as_begun
from looptrain.runs.signature import Signature
from looptrain.runs.stored import StoredRun, checkpoint_signature, is_checkpoint
from looptrain.storage.files import read_json
from looptrain.storage.hub import with_hub_retries
from looptrain.storage.tables import save_rows
from looptrain.terminal import quoted, say
from looptrain.training.resume_checks import how_to_go_on, other_reader

_INHERITED = ("quantization", "double_quant", "chat_template", "template_kwargs")  # from an earlier stage
# PEFT's other ways to start an adapter, such as PiSSA and OLoRA, take it out of the base's weights.
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")
_TASKS_IN_AN_EPOCH = 1000
_ROUND_RATES = 1, 1.5, 2, 3, 5, 7, 10


@dataclass(frozen=True)
class EarlierStart:
    """What earlier starts have left in the run's folder."""

    signature: Signature | None = None
    checkpoint: Path | None = None  # the newest; it is verified only when it is loaded
    has_weights: bool = False  # a checkpoint or final/


@dataclass(frozen=True)
class Resolved:
    config: Config
    method: Method
    base: Base
    earlier_start: EarlierStart
    has_auto_rate: bool

    def read_data(self) -> PreparedData:
        """The data, read as when the run began."""
        signature, checkpoint = self.earlier_start.signature, self.earlier_start.checkpoint
        tools = self.method.tool_schemas()
        try:
            images = _learnt_image_settings(self.config)
            return prepare_as_begun(self.config, self.base, signature, image_settings=images, tools=tools)
        except InputError as error:
            if not (signature and checkpoint and (cause := other_reader(signature))):
                raise
            remedy = how_to_go_on(checkpoint, bool(self.config.checkpoint.dir))
            raise InputError(
                f"{error}\n{cause.strip()} Nothing was deleted. If you change the data, {remedy}"
            ) from None


def resolve(
    config: Config, on_main: Callable[[Callable[[], EarlierStart]], EarlierStart] = lambda read: read()
) -> Resolved:
    """Resolve the config. On several machines, `on_main` gives each rank 0's view of the run folder."""
    earlier_start = on_main(lambda: _earlier_start(config))
    asked_revision, has_auto_rate = config.model.revision, config.learning_rate == "auto"
    config = with_settings(config, _earlier_stage(config))
    if not config.data.all_sources():  # the environment makes the tasks, and each empty row stands for one
        rows = save_rows([{"prompt": [{"role": "user", "content": ""}]}] * _TASKS_IN_AN_EPOCH)
        config = with_settings(config, {"data.path": str(rows)})
        say("The environment makes the tasks, so the rows below are empty, and only count an epoch's tasks.")
    if commit := _base_commit(config, asked_revision, earlier_start.signature):
        config = with_settings(config, {"model.revision": commit})
    config, method = load_method(with_settings(config, _kept_defaults(config, earlier_start)))
    base = find_base(config.model)
    config = with_settings(config, _adapters_tokens(config, base))
    if has_auto_rate:
        config = with_settings(config, {"train.learning_rate": _auto_rate(config, base, earlier_start)})
    return Resolved(config, method, base, earlier_start, has_auto_rate)


def rule_of_thumb(config: Config, hidden_size: int) -> float:
    """A rate that falls with the model's width. LoRA's is ten times a full fine-tune's, at an alpha of 32."""
    rate, lora = 5e-5 * math.sqrt(2048 / hidden_size), config.lora
    if lora:
        rate *= 10 * math.sqrt(32 / (lora.alpha * (math.sqrt(lora.rank) if lora.rslora else 1)))
    return _rounded(_rounded(rate) * config.method.learning_rate_share)


def refuse_unfit_start(config: Config, base: Base) -> None:
    """Refuse an adapter or a checkpoint to start from, if it was trained on other weights than the base's."""
    if config.lora and (adapter := config.lora.adapter):
        start = _adapter_json(adapter, "adapter_config.json").get("init_lora_weights", True)
        if start not in _STARTS_THAT_KEEP_THE_BASE:
            raise InputError(
                f"lora.adapter: {adapter} was started by {start}, which changes the base's own weights, so "
                "no export of it would be right. Merge it with PEFT's `merge_and_unload`, and name the "
                "result as model.name."
            )
    if config.starting_point and (signature := signature_of_start(config)):
        if config.train.init_from and signature.settings["images.train_tower"] != config.images.train_tower:
            raise InputError(
                f"train.init_from: {config.starting_point} needs images.train_tower = "
                f"{toml_value(not config.images.train_tower)}, as its own run had."
            )
        where = "this run's config, or in that of the run which its model.name names"
        refuse_changed_base(signature, base, Path(config.starting_point), where)


def signature_of_start(config: Config) -> Signature | None:
    """The signature of the run whose checkpoint or final/ this one starts from, if it starts from one."""
    if not config.starting_point:
        return None
    start = Path(config.starting_point).expanduser().resolve()
    run = StoredRun.at(start.parent) if start.name == "final" else None
    return run.summary.signature if run else checkpoint_signature(start)


def _learnt_image_settings(config: Config) -> dict[str, Any] | None:
    """How the starting weights learnt to see images, unless `images.max_tokens` asks for another way."""
    start = signature_of_start(config)
    return (
        start.image_settings
        if start and start.settings["images.max_tokens"] == config.images.max_tokens
        else None
    )


def _earlier_start(config: Config) -> EarlierStart:
    folder = RunFolder(Path(config.train.output_dir).expanduser())
    checkpoints = folder.checkpoints(config.checkpoint)
    for step in reversed(saved_steps(checkpoints)):
        if signature := checkpoint_signature(path := checkpoint_path(checkpoints, step)):
            return EarlierStart(signature, path, has_weights=True)
    run = StoredRun.at(folder.path)
    if not (run and run.summary.signature):
        return EarlierStart()
    if run.final.exists():
        return EarlierStart(run.signature, has_weights=True)
    # With no weights to keep, the run starts over in today's format.
    anew = {"format": migrations.FORMAT_VERSION, "image_settings": None}
    return EarlierStart(run.signature.model_copy(update=anew))


def _earlier_stage(config: Config) -> dict[str, Any]:
    """The settings that `model.name` stands for, if it names a finished run."""
    path = Path(config.model.name).expanduser()
    if is_checkpoint(path) and (path / MANIFEST_FILE).exists():
        raise InputError(
            f"model.name: {path} is a checkpoint. Name it as train.init_from, and its base here."
        )
    if not (run := StoredRun.at(path)):
        return {}
    run.require_final()
    if path.resolve() == Path(config.train.output_dir).expanduser().resolve():
        raise InputError(f"model.name: {path} is this run's own folder. Choose another train.output_dir.")
    earlier = run.config.model
    inherited = {
        f"model.{key}": getattr(earlier, key)
        for key in (_INHERITED if run.config.lora else ("template_kwargs",))
        if key not in config.model.model_fields_set
    }
    # The model goes on seeing images as it learnt to. Only an adapter needs its tower loaded for that.
    for key in ("max_tokens", "train_tower") if run.config.lora else ("max_tokens",):
        if key not in config.images.model_fields_set:
            inherited[f"images.{key}"] = getattr(run.config.images, key)
    if not run.config.lora:
        return inherited | {"model.name": str(run.final), "model.revision": None}
    if not config.lora or config.lora.adapter:
        raise InputError(
            f"model.name: {path} trained an adapter. To train that further, have a [lora] table without "
            f"`adapter`. Or run `looptrain export {quoted(path)} --format merged`, "
            f"and name {path / 'merged'}."
        )
    say(f"Starting from the adapter of {path}, with its own rank, alpha and targets.")
    return inherited | {
        "model.name": earlier.name,
        "model.revision": earlier.revision,
        "lora.adapter": str(run.final),
    }


def _base_commit(config: Config, asked_revision: str | None, own: Signature | None) -> str | None:
    """A Hub base's commit: the one that this run began on, or else that of its starting weights."""
    model = config.model
    if own:
        return own.base_commit(model.name, asked_revision)
    if of_start := signature_of_start(config):
        return of_start.base_commit(model.name, model.revision)
    if config.lora and config.lora.adapter and not model.revision:
        adapter = _adapter_json(config.lora.adapter, "adapter_config.json")
        return adapter.get("revision") if adapter.get("base_model_name_or_path") == model.name else None
    return None


def _kept_defaults(config: Config, earlier_start: EarlierStart) -> dict[str, Any]:
    """The defaults that the run began with, where a later release has changed them."""
    signature = earlier_start.signature
    kept = migrations.old_defaults(signature.format, signature.settings, config) if signature else {}
    for key, value in kept.items():
        say(f"This run keeps {key} = {toml_value(value)}, which it began with.")
    return kept


def _auto_rate(config: Config, base: Base, earlier_start: EarlierStart) -> float:
    """The rate for "auto". A run that has begun keeps its own, which an earlier release may have chosen."""
    rate = rule_of_thumb(config, base.config.get_text_config().hidden_size)
    if not (earlier_start.signature and earlier_start.signature.has_auto_rate and earlier_start.has_weights):
        return rate
    if (own := float(earlier_start.signature.settings["train.learning_rate"])) != rate:
        say(f"This run keeps train.learning_rate = {own:g}, which it began with.")
    return own


def _rounded(rate: float) -> float:
    exponent = math.floor(math.log10(rate))
    digits = min(_ROUND_RATES, key=lambda each: abs(math.log(each * 10.0**exponent / rate)))
    return float(f"{digits}e{exponent}")


def _adapters_tokens(config: Config, base: Base) -> dict[str, Any]:
    """`model.added_tokens`, beginning with the tokens that `lora.adapter` was trained with."""
    adapter = config.lora and config.lora.adapter
    if not adapter or not (added := _adapter_json(adapter, "tokenizer.json").get("added_tokens")):
        return {}
    own = AutoTokenizer.from_pretrained(base.location, **base.options).get_vocab()
    new = [
        token["content"]
        for token in sorted(added, key=lambda token: token["id"])
        if token["content"] not in own
    ]
    listed = config.model.added_tokens
    if [token for token in listed if token not in own][: len(new)] == new:
        return {}
    return {"model.added_tokens": list(dict.fromkeys([*new, *listed]))}


def _adapter_json(location: str, name: str) -> dict[str, Any]:
    """One of the adapter's JSON files. Empty where it cannot be read, which loading the adapter reports."""
    try:
        file = with_hub_retries(location, lambda: cached_file(os.path.expanduser(location), name))
        found: dict[str, Any] = read_json(Path(file))
    except (OSError, ValueError, TypeError):
        return {}
    return found
