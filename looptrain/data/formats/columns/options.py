"""Recognising the options of a multiple-choice row."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from looptrain.data.formats.columns.paths import ABSENT, lookup
from looptrain.data.read.cells import as_text, is_blank, is_flat, parsed_if_json
from looptrain.data.read.known_columns import normalized

# A, option_a, opa, choice 1, ending0, answer_b
_OPTION = re.compile(
    r"((?:mc_)?(?:option|opt|op|choice|answer|ans|ending|sol|alternative|candidate)_?|)\(?([a-j]|\d)[.)]?"
)
_LISTS = ("options", "choices", "endings", "candidates", "alternatives", "answer_choices", "answer_options")
_KEY = re.compile(r"\(?([a-j]|\d)(\.0|[.)])?", re.IGNORECASE)
_NAMED_KEY = re.compile(r"(?i:option|choice)[ _]?([A-Ja-j]|\d)\b|\b[A-J](\W*$|[.):\"'])")


@dataclass(frozen=True)
class Options:
    """Where a file keeps its options."""

    columns: list[str]
    paths: dict[str, str]  # the path of each option by its letter or number; "" stands for a list of them

    def texts(self, row: dict[str, Any]) -> list[str]:
        values = [parsed_if_json(lookup(row, path)) for path in self.paths.values()]
        items = [item for value in values for item in (value if isinstance(value, list) else [value])]
        return [as_text(item).strip() for item in items if item is not ABSENT and not is_blank(item)]

    def picks_one(self, answer: Any, row: dict[str, Any]) -> bool:
        """Whether an answer is the letter, the number or the text of an option."""
        text = as_text(answer).strip()
        return bool(_KEY.fullmatch(text)) or text in self.texts(row)

    def names_one(self, answer: Any, row: dict[str, Any]) -> bool:
        """The same, or a short answer that names one, as `Option 2` and `The answer is B.` do."""
        text = as_text(answer)
        return self.picks_one(answer, row) or bool(_NAMED_KEY.search(text if len(text) < 60 else text[-20:]))

    def as_template(self, answers: Sequence[Any]) -> str:
        """The options, one a line, labelled in the way that the answers refer to them."""
        keys = (_KEY.fullmatch(as_text(answer).strip()) for answer in answers)
        labels, given = list(self.paths), {key[1].upper() for key in keys if key}
        if "" in self.paths:
            # Numbers that do not include 0 could count from 0 or from 1.
            first = ":A" if any(map(str.isalpha, given)) else ":0" if "0" in given else ""
            return f"{{{self.paths['']}{first}}}"
        if given and not given <= set(labels):
            count = len(labels)
            numberings = (
                list(ascii_uppercase[:count]),
                *(list(map(str, range(n, n + count))) for n in (0, 1)),
            )
            fitting = [numbering for numbering in numberings if given <= set(numbering)]
            labels = fitting[0] if len(fitting) == 1 else [""] * count  # a wrong number is worse than none
        lines = zip(labels, self.paths.values(), strict=True)
        return "\n".join(f"{label}. {{{path}}}" if label else f"{{{path}}}" for label, path in lines)


def find_options(row: dict[str, Any]) -> Options | None:
    """The options of a row: a column for each, or one column that lists them."""
    if paths := _numbered(list(row)):
        return Options(list(paths.values()), paths)
    for name, cell in row.items():
        is_list = normalized(name) in _LISTS or (normalized(name) == "answers" and "label" in row)
        if not is_list or is_blank(cell):
            continue
        value = parsed_if_json(cell)
        if isinstance(value, dict) and (paths := _numbered(list(value))):
            return Options([name], {label: f"{name}.{key}" for label, key in paths.items()})
        for path in name, f"{name}.text", f"{name}.value":
            if (listed := lookup(row, path)) is not ABSENT and is_flat(parsed_if_json(listed)):
                return Options([name], {"": path})
    return None


def _numbered(names: list[str]) -> dict[str, str]:
    """The names that run A, B, C or 1, 2, 3 after the same word, by their letter or number."""
    series: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if found := _OPTION.fullmatch(normalized(name)):
            series[found[1]][found[2]] = name
    for members in series.values():
        labels = "".join(sorted(members))
        if len(labels) > 1 and any(
            run.startswith(labels) for run in (ascii_lowercase, "0123456789", "123456789")
        ):
            return {label.upper(): members[label] for label in labels}
    return {}
