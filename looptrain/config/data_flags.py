"""The flags by which `init` and `predict` take keys of `[data]`."""

import re
from argparse import Namespace
from typing import Any

from looptrain.config.load import parse_overrides
from looptrain.errors import InputError


def data_settings(args: Namespace, other_words: list[str]) -> dict[str, Any]:
    """The settings by dotted key. `other_words` has any `--data.KEY VALUE`."""
    settings = parse_overrides(other_words)
    for key in settings:
        is_of_data = key.startswith("data.") and key.split(".")[1] not in ("path", "sources")
        # With on_policy = 1, `init --method distill` takes rows that have no answers.
        if not is_of_data and (args.command, key) != ("init", "method.on_policy"):
            raise InputError(
                f"{args.command} does not take --{key}. It takes keys of [data], as in --data.encoding gbk."
            )
    for text in args.columns or ():
        settings["data.columns"] = settings.get("data.columns", {}) | _columns(text)
    for key in "prompt", "completion":
        if (template := getattr(args, key)) is not None:  # a shell passes \n as two characters
            settings[f"data.{key}"] = re.sub(r"\\(\\?)n", lambda found: "\\n" if found[1] else "\n", template)
    return settings | ({"data.transform": args.transform} if args.transform else {})


def _columns(text: str) -> dict[str, str]:
    """Read `a=b,c=d`. A column's name may hold commas and spaces."""
    pairs = [part.partition("=") for part in re.split(r"[,\s]\s*(?=\w+\s*=)", text.strip().rstrip(","))]
    if not all(field.strip().isidentifier() and equals for field, equals, _ in pairs):
        raise InputError(f"--columns {text} cannot be read. Write it as prompt=Question,completion=Answer.")
    return {field.strip(): column.strip() for field, _, column in pairs}
