"""Comparing the settings of a resumed run with those that it started with.

schema.py marks those that may change, with `Free`, `SameTokens` or `SameWeights`.
"""

from typing import Any

from pydantic_core import to_jsonable_python

from looptrain.config.load import sections
from looptrain.config.schema import OnResume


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
