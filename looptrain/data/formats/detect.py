"""Detecting a file's format from its column names. Where they are ambiguous, the user is asked."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, product

from looptrain.config.schema import SourceSettings
from looptrain.data.formats.known_formats import ALIASES, ANSWERS, FORMATS, PROMPTS, TEXTS, Format
from looptrain.data.read.cells import as_bool, excerpt, is_blank
from looptrain.data.read.known_columns import KnownColumns, normalized
from looptrain.data.read.row import Row
from looptrain.errors import InputError

_ASKING_COLUMNS = {*PROMPTS, "instruction", "input"}
_ANSWERING_COLUMNS = {*ANSWERS, "label", "summary", "translation"}
_MAX_MAPPINGS = 6  # for one format; more would not help in an error message


@dataclass(frozen=True)
class ColumnMapping:
    """One way to read a file: a format, and the column for each of its fields."""

    format: Format
    columns: dict[str, str]  # "" turns a field off


def known_columns(settings: SourceSettings) -> KnownColumns:
    """List the headers that these settings accept, so that a reader can find one in a file."""
    given = {field: frozenset([normalized(column)]) for field, column in settings.columns.items() if column}
    taken = frozenset().union(*given.values())
    headers = [
        list(({field: frozenset(names) - taken for field, names in form.required.items()} | given).values())
        for form in _allowed_formats(settings)
    ]
    return KnownColumns(headers, generic_names=TEXTS)


def detect(sample: list[Row], settings: SourceSettings) -> ColumnMapping:
    """Return the only mapping that fits these rows. If none or several fit, raise an InputError."""
    _check_settings(settings)
    usual_names = Counter(tuple(row.value) for row in sample).most_common(1)[0][0]
    # Try without the columns that are always empty, so that they cannot make the choice ambiguous.
    filled = [name for name in usual_names if any(not is_blank(row.value.get(name)) for row in sample)]
    mappings = _mappings(filled, settings)
    if not mappings or (mappings[0].format.name == "text" and len(filled) < len(usual_names)):
        mappings = _mappings(list(usual_names), settings)
    options = [mapping.columns for mapping in mappings]
    if mappings and mappings[0].format.name == "text" and settings.format == "auto" and not settings.columns:
        # Beside a column such as `label`, `text` may be one half of a pair.
        text = options[0]["text"]
        for other in filled:
            if normalized(other) in _ASKING_COLUMNS:
                options.append({"prompt": other, "completion": text})
            elif normalized(other) in _ANSWERING_COLUMNS:
                options.append({"prompt": text, "completion": other})
    if len(options) != 1:
        usual_row = next(row for row in sample if tuple(row.value) == usual_names)
        raise InputError(_ask_for_columns(usual_row, options, settings))
    [mapping] = mappings
    labels = [row.value.get(mapping.columns.get("label")) for row in sample]
    if "label" not in settings.columns and any(as_bool(v) is None for v in labels if not is_blank(v)):
        # Labels other than true and false are classes, and do not say whether the answer is good.
        return ColumnMapping(mapping.format, mapping.columns | {"label": ""})
    return mapping


def matching_columns(column: str, names: Iterable[str]) -> list[str]:
    """The name that equals `column`, or else those that differ from it only in case and spacing."""
    if column in names:
        return [column]
    return [name for name in names if column and normalized(name) == normalized(column)]


def _named_formats(name: str) -> list[Format]:
    return [form for form in FORMATS if name == "auto" or form.name == ALIASES.get(name, name)]


def _allowed_formats(settings: SourceSettings) -> list[Format]:
    """The formats that `data.format` allows and that have every field in `data.columns`."""
    given = settings.columns.keys()
    allowed = [form for form in _named_formats(settings.format) if given <= form.fields.keys()]
    return [form for form in allowed if form.required.keys() & given] or allowed


def _check_settings(settings: SourceSettings) -> None:
    if not (named := _named_formats(settings.format)):
        raise InputError(
            f"There is no format {settings.format}. Choose from: {', '.join(f.name for f in FORMATS)}."
        )
    if not _allowed_formats(settings):
        fields = ", ".join(dict.fromkeys(field for form in named for field in form.fields))
        raise InputError(
            f"No format has the columns {', '.join(settings.columns)} together. "
            f"The keys of data.columns can be: {fields}."
        )


def _mappings(names: list[str], settings: SourceSettings) -> list[ColumnMapping]:
    """Every way to read these columns, among the formats of the first priority that fits at all."""
    given = {field: matching_columns(column, names) for field, column in settings.columns.items()}
    mappings: list[ColumnMapping] = []
    for form in sorted(_allowed_formats(settings), key=lambda form: form.priority):
        if mappings and form.priority > mappings[0].format.priority:
            break
        taken = {name for found in given.values() for name in found}
        candidates: dict[str, list[str]] = {}
        for field, accepted in form.fields.items():
            found = given.get(field, [n for n in names if normalized(n) in accepted and n not in taken])
            if field in form.required or settings.columns.get(field):
                taken.update(found)
                candidates[field] = found  # if this is empty, so is the product below
            elif found:
                candidates[field] = found
        for picked in islice(product(*candidates.values()), _MAX_MAPPINGS):
            columns = dict(zip(candidates, picked, strict=True))
            if all(columns != mapping.columns for mapping in mappings):
                mappings.append(ColumnMapping(form, columns))
    return mappings


def _ask_for_columns(row: Row, options: list[dict[str, str]], settings: SourceSettings) -> str:
    """The error message that shows a row's columns, and `columns = ...` lines to choose from."""
    absent = [name for name in settings.columns.values() if name and not matching_columns(name, row.value)]
    if absent:
        problem = f"there is no column {excerpt(absent[0])}"
    elif options:
        problem = "the columns could be read in more than one way"
    elif settings.format != "auto":
        problem = f"the rows are not {settings.format}"
    else:
        problem = "the columns fit no known format"
    texts = [name for name, value in row.value.items() if isinstance(value, str) and value]
    texts = texts or [*row.value, "..."]
    guess = {"prompt": texts[0], "completion": texts[1]} if len(texts) > 1 else {"text": texts[0]}
    lines = [f"{row.place}: {problem}. They are:"]
    lines += [f"  {excerpt(name)}: {excerpt(value)}" for name, value in islice(row.value.items(), 30)]
    lines.append(
        f"Say which is which under [data], with {'one of these lines' if options else 'a line such as'}:"
    )
    for columns in options or [guess]:
        pairs = (f"{field} = {json.dumps(name, ensure_ascii=False)}" for field, name in columns.items())
        lines.append(f"  columns = {{ {', '.join(pairs)} }}")
    return "\n".join(lines)
