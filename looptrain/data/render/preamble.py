"""The Jinja that goes before a saved chat template, so that it adapts a request as training adapted the rows.

Each step in preamble.jinja repeats an adaptation of adaptations.py. Training never runs them: it takes the
preamble off, so that a result that is trained again is adapted once, and its adaptations are counted again.
"""

import json
import re
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import jinja2

_END = "{#- The model's own template follows. #}\n"  # Jinja drops this newline, and no more than that
_STEP = re.compile(r"^\{#- step: (\w+) -#\}", re.MULTILINE)
_HEAD, *_SECTIONS = re.split(
    r"(?=\{#- step: )", Path(__file__).with_name("preamble.jinja").read_text(encoding="utf-8")
)
_PREAMBLE = re.compile(f"{re.escape(_HEAD.splitlines()[0])}.*?{re.escape(_END)}", re.DOTALL)
# By these texts llama.cpp recognizes LFM2 and DeepSeek, and then parses only those models' own calls.
_FAMILY_MARKS = re.compile(r"(?<=tool)(?=_list_|▁call|s: \[)")


def with_preamble(
    source: str, steps: Set[str], variables: Mapping[str, Any] | None = None, form: Sequence[str] = ()
) -> str:
    """The template after a preamble of these steps, defaults and form, which replaces any that it has."""
    sections = {_STEP.findall(section)[0]: section for section in _SECTIONS}
    for name, value in (variables or {}).items():
        sections["variables"] += (
            f"{{%- if {name} is not defined -%}}{{%- set {name} = {_literal(value)} -%}}{{%- endif -%}}\n"
        )
    sections["form"] = sections["form"].replace("FORM", " + text + ".join(map(_literal, form)))
    given = {"variables": variables, "form": any(form)}
    chosen = [section for name, section in sections.items() if given.get(name, name in steps)]
    return _after("".join([_HEAD, *chosen, _END]) if chosen else "", source)


def with_preamble_of(source: str, adapted: str) -> str:
    """The template after the preamble that another one has, if it has one."""
    return _after(found[0], source) if (found := _PREAMBLE.search(adapted)) else source


def _after(preamble: str, source: str) -> str:
    own = without_preamble(source)
    return preamble + (_without_family_marks(own) if "tool_calls" in preamble_steps(preamble) else own)


def _literal(value: Any) -> str:
    """A JSON value as Jinja writes it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, str):  # the other escapes of JSON are not known to every server's Jinja
        return '"' + re.sub(r'["\\\n\r]', lambda found: json.dumps(found[0])[1:-1], value) + '"'
    return "none" if value is None else json.dumps(value)


def without_preamble(source: str) -> str:
    return _PREAMBLE.sub("", source, count=1)


def preamble_steps(source: str) -> set[str]:
    """The names of the steps in a template's preamble."""
    found = _PREAMBLE.search(source)
    return set(_STEP.findall(found[0])) if found else set()


def _without_family_marks(source: str) -> str:
    """Split each string that has a mark into two adjacent ones, which Jinja joins again."""
    for _, kind, text in jinja2.Environment().lex(source):
        if kind == "string":
            source = source.replace(text, _FAMILY_MARKS.sub(f"{text[0]} {text[0]}", text))
    return source
