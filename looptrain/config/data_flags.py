"""The flags by which `init` and `predict` take keys of `[data]`: reading and writing them."""

import json
import re
import tomllib
from argparse import Namespace
from contextlib import suppress
from itertools import takewhile
from typing import Any

from looptrain.config.load import parse_overrides
from looptrain.errors import InputError
from looptrain.terminal import quoted

_TEMPLATES = ("prompt", "completion")
_BEFORE_NEXT_FIELD = re.compile(r"[,\s]\s*(?=\w+\s*=)")


def data_settings(args: Namespace, other_words: list[str]) -> dict[str, Any]:
    """The settings by dotted key. `other_words` has any more `--columns`, and then `--data.KEY VALUE`."""
    more_columns = (
        list(takewhile(lambda word: not word.startswith("--"), other_words)) if args.columns else []
    )
    settings = parse_overrides(other_words[len(more_columns) :])
    for key in settings:
        is_of_data = key.startswith("data.") and key.split(".")[1] not in ("path", "sources")
        # With on_policy = 1, `init --method distill` takes rows that have no answers.
        if not is_of_data and (args.command, key) != ("init", "method.on_policy"):
            raise InputError(
                f"{args.command} does not take --{key}. It takes keys of [data], as in --data.encoding gbk."
            )
    for text in [*(args.columns or ()), *more_columns]:
        settings["data.columns"] = settings.get("data.columns", {}) | _columns(text)
    for key in _TEMPLATES:
        if (template := getattr(args, key)) is not None:  # a shell passes \n as two characters
            settings[f"data.{key}"] = re.sub(r"\\(\\?)n", lambda found: "\\n" if found[1] else "\n", template)
    return settings | ({"data.transform": args.transform} if args.transform else {})


def as_flags(settings: dict[str, Any]) -> str:
    """Keys of `[data]`, as the flags that give them."""
    flags = []
    for key, value in settings.items():
        if key in _TEMPLATES:
            flags += [f"--{key}", value.replace("\\n", "\\\\n").replace("\n", "\\n")]
        elif key == "columns" and value:
            short = ",".join(f"{field}={column}" for field, column in value.items())
            is_exact = short.isprintable() and _columns(short) == value
            flags += ["--columns", short if is_exact else json.dumps(value, ensure_ascii=False)]
        elif key != "columns":
            flags += [f"--data.{key}", value]
    return " ".join(map(quoted, flags))


def _columns(text: str) -> dict[str, Any]:
    """Read `a=b,c=d`, or a table as TOML or JSON writes it."""
    table = re.sub(r"^\s*columns\s*=\s*(?=\{)", "", text).strip()
    with suppress(ValueError):
        if table.startswith("{"):
            return dict(json.loads(table))
    with suppress(ValueError):
        columns: dict[str, Any] = tomllib.loads("table = " + (table if table[:1] == "{" else f"{{{table}}}"))[
            "table"
        ]
        if all(isinstance(column, str) for column in columns.values()):
            return columns
    pairs = [part.partition("=") for part in _BEFORE_NEXT_FIELD.split(table.rstrip(","))]
    if not all(field.strip().isidentifier() and equals for field, equals, _ in pairs):
        raise InputError(f"--columns {text} cannot be read. Write it as prompt=Question,completion=Answer.")
    return {field.strip(): column.strip() for field, _, column in pairs}
