"""A run's signature: its settings, base weights and tokens. A resume may not change what they would train."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from looptrain.config.load import dotted, sections
from looptrain.config.schema import Config, OnResume
from looptrain.data.cache_key import code_digest
from looptrain.data.prepare import PreparedData, prepare_data
from looptrain.errors import InputError
from looptrain.methods.teacher import find_teacher
from looptrain.model.base import Base, fetch_weights
from looptrain.runs.base_identity import (
    IDENTITY,
    UNIDENTIFIED,
    WEIGHTS,
    identify,
    identity_changes,
    weights_digest,
)
from looptrain.runs.summary import FORMAT, FORMAT_VERSION, first_format
from looptrain.storage.files import sha256
from looptrain.terminal import quoted, warn

# `settings` by dotted key, `content` with the hashes below, the base's identity, and the keys below.
# It is stored as "learning".
Signature = dict[str, Any]
COMMITS = "data_commits"  # of the Hub data sets
READER = "data_reader"  # a hash of the code that made the tokens
RATE_SEARCH = "rate_search"  # what `learning_rate = "auto"` became, with its reason and its trials
SCORE_CODE = "scores"  # a hash of each of the user's own
REWARDS = "rewards"  # the weight of each, and a hash of its code
_START = "start"  # a hash of the adapter or checkpoint that is a method's reference
_TEACHER = "teacher"  # a hash of its weights
_TOKENS = "the data's tokens"
# For each hash: the settings that may change only while it stays the same, and the one to name in a message.
_CONTENT = {WEIGHTS: (OnResume.SAME_WEIGHTS, "model.name"), _TOKENS: (OnResume.SAME_TOKENS, "data.path")}


def run_signature(config: Config, base: Base, data: PreparedData) -> Signature:
    tokens = hashlib.sha256(json.dumps([data.fingerprint, data.source_weights]).encode()).hexdigest()
    content = {WEIGHTS: weights_digest(base), _TOKENS: tokens}
    origin: Signature = {IDENTITY: identify(base), COMMITS: data.commits, READER: code_digest()}
    origin[FORMAT] = data.stored_format or FORMAT_VERSION
    if digest := _start_digest(config):
        origin[_START] = digest
    if config.method.teacher:
        origin[_TEACHER] = _teacher_digest(config, data.tokenizer)
    return {"settings": dotted(config), "content": content, **origin}


def prepare_as_begun(
    config: Config, base: Base, signature: Signature, eval_only: bool = False
) -> PreparedData:
    """The data as the run with this signature read it: at its Hub commits, and by its format's rules."""
    return prepare_data(
        config,
        base.location,
        base.max_positions,
        commits=signature.get(COMMITS),
        stored_format=first_format(signature),
        eval_only=eval_only,
    )


def _start_digest(config: Config) -> str | None:
    """None in supervised tuning, which never looks back, and where there are no such files."""
    start = Path(config.starting_point or "").expanduser()
    files = [
        start / name for name in ("manifest.json", "adapter_model.safetensors") if (start / name).is_file()
    ]
    return sha256(files[0]) if files and config.starting_point and config.method.name != "sft" else None


def refuse_other_start(saved: Signature, config: Config) -> None:
    if _START in saved and saved[_START] != _start_digest(config):
        raise InputError(
            f"{config.starting_point} is gone or has changed, and this run is measured against it. Put it "
            "back, or compare with another run: looptrain eval OTHER RUN"
        )


def refuse_other_teacher(saved: Signature, config: Config, tokenizer: Any) -> None:
    if _TEACHER in saved and saved[_TEACHER] != _teacher_digest(config, tokenizer):
        raise InputError(
            f"method.teacher: the weights of {config.method.teacher} have changed, and this run is measured "
            "against them. Put them back, or name a copy of them in the run's config.toml."
        )


def _teacher_digest(config: Config, tokenizer: Any) -> str | None:
    teacher = find_teacher(config, tokenizer)
    fetch_weights(teacher)
    return weights_digest(teacher)


def changed_rewards(saved: Signature, now: Signature) -> list[str]:
    before, after = saved.get(REWARDS) or {}, now.get(REWARDS) or saved.get(REWARDS) or {}
    return [name for name in before | after if before.get(name) != after.get(name)]


def with_chosen_rate(signature: Signature, search: dict[str, Any] | None) -> Signature:
    """The signature with an earlier search's rate in place of "auto". Another number in the config stays."""
    if not search or signature["settings"]["train.learning_rate"] not in ("auto", search["value"]):
        return signature
    settings = signature["settings"] | {"train.learning_rate": search["value"]}
    return signature | {"settings": settings, RATE_SEARCH: search}


def other_reader(saved: Signature) -> str:
    """A sentence for a run whose data no longer gives its tokens, if the cause may be an upgrade."""
    if saved.get(READER) == code_digest():
        return ""
    return (
        " The run began with other versions of looptrain or its libraries. If the files are as they were, "
        "the way they are read has been corrected since."
    )


def how_to_go_on(checkpoint: Path, has_own_folder: bool) -> str:
    folders = "train.output_dir" + " and checkpoint.dir" * has_own_folder
    return (
        f"choose another {folders}; to start a new run from these weights, "
        f"also add --train.init_from {quoted(checkpoint)}"
    )


def differences(first: Signature, second: Signature, for_values: str, for_content: str) -> list[str]:
    """A phrase for each difference that would change the training.

    `for_values` is a format string for a setting's two values. `for_content` ends the phrase where a hash
    differs and no setting explains it.
    """

    def changed(rule: OnResume) -> list[str]:
        found = changed_settings(first["settings"], second["settings"], rule)
        return [f"{key} {for_values.format(*values)}" for key, values in found.items()]

    phrases = changed(OnResume.FIXED)
    if first.get(_START) != second.get(_START):
        phrases.append(f"the weights under lora.adapter or train.init_from {for_content}")
    if first.get(_TEACHER) != second.get(_TEACHER):
        phrases.append(f"the weights under method.teacher {for_content}")
    in_base = identity_changes(first[IDENTITY], second[IDENTITY]) if IDENTITY in first.keys() & second else []
    for content, (rule, key) in _CONTENT.items():
        old, new = first["content"][content], second["content"][content]
        if content == WEIGHTS and in_base:
            phrases += changed(rule)
            phrases.append(
                f"the base model's config or weights under {key} {for_content} ({', '.join(in_base)})"
            )
        elif old and new and old != new:
            phrases += changed(rule) or [f"{content} under {key} {for_content}"]
    return phrases


def refuse_changes(saved: Signature, now: Signature, checkpoint: Path) -> None:
    now = with_chosen_rate(now, saved.get(RATE_SEARCH))
    if changes := differences(saved, now, "was {} and is {}", "have changed"):
        has_own_folder = bool(now["settings"].get("checkpoint.dir"))
        cause = other_reader(saved) if any(change.startswith(_TOKENS) for change in changes) else ""
        raise InputError(
            f"This run cannot continue with different settings or data: {'; '.join(changes)}.{cause} "
            f"Nothing was deleted. Put that back, or {how_to_go_on(checkpoint, has_own_folder)}"
        )
    for name, digest in now.get(SCORE_CODE, {}).items():
        if saved.get(SCORE_CODE, {}).get(name, digest) != digest:
            warn(f"the code of the score {name} has changed. Its earlier figures stay as they were logged.")
    if IDENTITY in now and IDENTITY not in saved:
        warn(f"not checked: {UNIDENTIFIED}.")


def rule_for(key: str) -> OnResume:
    """Whether a setting such as `train.seed` may change. It may not, unless the schema says so."""
    section, _, name = key.partition(".")
    field = sections()[section].model_fields.get(name) if section in sections() else None
    marks = [mark for mark in (field.metadata if field else ()) if isinstance(mark, OnResume)]
    return marks[0] if marks else OnResume.FIXED


def changed_settings(old: dict[str, Any], new: dict[str, Any], rule: OnResume) -> dict[str, tuple[Any, Any]]:
    """The two values of each setting under this rule that differs. Both dicts have dotted keys."""
    old, new = _with_defaults(old), _with_defaults(new)
    keys = [key for key in old | new if rule_for(key) is rule and old.get(key) != new.get(key)]
    return {key: (old.get(key, "unset"), new.get(key, "unset")) for key in keys}


def _with_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Add the settings that did not exist yet in the release that stored these."""
    # A full fine-tune has no [lora] table to fill. A supervised run stores no [method], though it has one.
    present = {key.partition(".")[0] for key in settings} | {"method"}
    defaults = {
        f"{section}.{name}": to_jsonable_python(field.default)
        for section, schema in sections().items()
        for name, field in schema.model_fields.items()
        if section in present and not field.is_required() and field.default is not None
    }
    return settings | {key: value for key, value in defaults.items() if key not in settings}
