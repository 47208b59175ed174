"""Pieces of Go's template language."""

import re
from collections.abc import Mapping


def quoted(text: str) -> str:
    """A Go string, in which nothing is read as template or Modelfile syntax."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n")
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped) + '"'


def literal(text: str, placeholders: Mapping[str, str] | None = None) -> str:
    """Go that prints the text, with the given Go in the place of each placeholder."""
    pieces = re.split(f"({'|'.join(placeholders)})", text) if placeholders else [text]
    return "".join(
        placeholders[piece] if placeholders and index % 2 else f"{{{{ {quoted(piece)} }}}}"
        for index, piece in enumerate(pieces)
        if piece
    )


def if_else(condition: str, then: str, otherwise: str = "") -> str:
    if then == otherwise:
        return then
    return f"{{{{ if {condition} }}}}{then}" + "{{ else }}" * bool(otherwise) + otherwise + "{{ end }}"


def switch(variable: str, cases: Mapping[str, str]) -> str:
    """Go that chooses by a variable's text. Equal cases are joined, and the last one is the default."""
    values: dict[str, list[str]] = {}
    for value, code in cases.items():
        values.setdefault(code, []).append(value)
    *others, chosen = values
    for code in reversed(others):
        chosen = if_else(f"eq {variable} {' '.join(map(quoted, values[code]))}", code, chosen)
    return chosen


def lines(*actions: str) -> str:
    """Join actions, each on a line of its own. The line ends are not printed."""
    return "\n".join(re.sub(r"^( *)\{\{ ", r"\1{{- ", action, flags=re.M) for action in actions if action)
