"""The message for a file that cannot be read without asking: its columns, and the shape of the setting."""

import re
from collections.abc import Iterator
from typing import Any

from looptrain.config.data_flags import as_flags
from looptrain.config.load import toml_value
from looptrain.config.schema import RowKind, SourceSettings
from looptrain.data.formats.columns.mappings import Sample
from looptrain.data.formats.known_formats import ANSWERS, PROMPTS, TEXTS
from looptrain.data.formats.messages.turns import holds_messages
from looptrain.data.read.cells import excerpt
from looptrain.data.read.known_columns import normalized
from looptrain.errors import InputError

Shape = tuple[str, dict[str, Any]]  # what it is for, and keys of `[data]` with capitals for the columns

_COLUMNS_SHOWN = 30
_CLOSING = """\
Put your columns in place of the capitals. A path such as answers.0 or reply.text names a part of one.
For any other reading, data.transform names a function of yours: see docs/data.md."""


class UnclearColumns(InputError):
    """A file's columns could mean several things, or nothing that is known."""

    def __init__(self, description: str, shapes: list[Shape], table: str = "[data]") -> None:
        self._description, self._shapes = description, shapes
        lines = [description, f"Name the columns under {table}, in one of these ways:"]
        for purpose, settings in shapes:
            lines += [f"  # {purpose}", *(f"  {key} = {toml_value(each)}" for key, each in settings.items())]
        super().__init__("\n".join([*lines, _CLOSING]))

    def in_a_mixture(self) -> InputError:
        return UnclearColumns(self._description, self._shapes, "this source's [[data.sources]]")

    def in_eval_path(self) -> InputError:
        """A line that reads this file would also apply to the training data."""
        return InputError(
            f"{self._description}\nRows for evaluation are read with the settings of the training data. Give "
            "them its columns, or write a data.transform that reads both."
        )

    def with_flags(self) -> InputError:
        """For `init`, which takes flags since there is no config yet."""
        lines = [self._description, "Name the columns with flags, in one of these ways:"]
        for purpose, settings in self._shapes:
            lines += [f"  # {purpose}", f"  {as_flags(settings)}"]
        return InputError("\n".join([*lines, _CLOSING.replace("data.transform", "--transform")]))


def ask(problem: str, sample: Sample, settings: SourceSettings, kind: RowKind) -> UnclearColumns:
    """The error that shows each column with a value, and how to name the columns for this kind of row."""
    made_by = f" {settings.transform} returns these columns:" if settings.transform else " The columns are:"
    lines = [f"{sample.usual.place}: {problem}.{made_by}"]
    lines += [f"  {excerpt(name)}: {excerpt(sample.example[name])}" for name in sample.names[:_COLUMNS_SHOWN]]
    if len(sample.names) > _COLUMNS_SHOWN:
        lines.append(f"  and {len(sample.names) - _COLUMNS_SHOWN:,} more")
    if re.search(r"(?i)\.(csv|tsv|xls.)\b", sample.usual.place) and settings.header == "auto":
        lines.append('If those names are data or a title, set data.header to "none" or to its line.')
    names = set(map(normalized, sample.names))
    if kind == "answers" and names & {*PROMPTS, "instruction"} and names.isdisjoint(ANSWERS):
        lines.append("If the rows have no answers, they serve grpo, or distill with --method.on_policy 1.")
    return UnclearColumns("\n".join(lines), list(_shapes(sample, kind)))


def _shapes(sample: Sample, kind: RowKind) -> Iterator[Shape]:
    answer, purpose = {"completion": "ANSWER"}, "a prompt and its answer"
    if kind == "pairs":
        answer, purpose = {"chosen": "BETTER", "rejected": "WORSE"}, "a better and a worse answer"
    elif kind == "labelled":
        answer, purpose = answer | {"label": "IS_GOOD"}, "an answer, and whether it is good"
    elif kind == "prompts":
        yield "prompts alone", {"columns": {"prompt": "INPUT"}}
    yield purpose, {"columns": {"prompt": "INPUT"} | answer}
    yield "a prompt of several columns", {"prompt": "{CONTEXT}\n\n{INPUT}", "columns": answer}
    if sample.options and sample.options.list_column:
        purpose = "multiple choice; for answers that count from 0 or from 1, write :0 or :1 in place of :A"
        yield purpose, {"prompt": "{INPUT}\n{OPTIONS:A}", "columns": answer}
    elif sample.options:
        yield "multiple choice", {"prompt": "{INPUT}\nA. {FIRST}\nB. {SECOND}", "columns": answer}
    if kind in ("pairs", "labelled"):
        sides = {"prompt": "INPUT", "answer_a": "FIRST", "answer_b": "SECOND", "winner": "WINNER"}
        yield "two answers, and a column that says which is better", {"columns": sides}
    elif any(map(holds_messages, sample.example.values())):
        yield "a whole chat", {"columns": {"messages": "CHAT"}}
    if kind == "answers" and any(normalized(name) in TEXTS for name in sample.names):
        yield "plain text, without the other columns", {"format": "text"}
