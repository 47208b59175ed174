"""Which format a file's rows have and which column plays which part; then the rows as Records."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice, product
from typing import Any

from looptrain.config.schema import SourceConfig, SystemByColumn
from looptrain.data.formats.known_formats import ALIASES, ANSWERS, FORMATS, PROMPTS, Format
from looptrain.data.formats.messages import link_calls, refuse_media
from looptrain.data.formats.openassistant import threads
from looptrain.data.records import (
    Passage,
    Record,
    Row,
    RowError,
    as_switch,
    as_text,
    excerpt,
    is_blank,
    is_missing,
)
from looptrain.data.store.cache import Facts
from looptrain.errors import InputError

SAMPLE_ROWS = 100
_FIELD = re.compile(r"\{\{(\w[\w -]*)\}\}|\{(\w[\w -]*)\}")
_LOOKS_PAIRED = {*PROMPTS, *ANSWERS, "instruction", "input", "label", "summary", "translation"}


@dataclass(frozen=True)
class Reading:
    format: Format
    columns: dict[str, str]  # the column that plays each part


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().strip("\ufeff\u200b").casefold())


def is_known(names: Iterable[str], source: SourceConfig) -> bool:
    return bool(_readings([name for name in names if len(name) < 200], source))


def _formats(source: SourceConfig) -> list[Format]:
    """Those that `format` and `columns` allow."""
    named = [
        f for f in FORMATS if source.format == "auto" or f.name == ALIASES.get(source.format, source.format)
    ]
    if not named:
        raise InputError(
            f"There is no format {source.format}. Choose from: {', '.join(f.name for f in FORMATS)}."
        )
    able = [f for f in named if source.columns.keys() <= f.required.keys() | f.optional.keys()]
    if not able:
        parts = ", ".join(dict.fromkeys(part for f in named for part in f.required | f.optional))
        raise InputError(
            f"No format has the columns {', '.join(source.columns)} together. The parts are: {parts}."
        )
    return [f for f in able if f.required.keys() & source.columns.keys()] or able


def _readings(names: list[str], source: SourceConfig) -> list[Reading]:
    """Every way in which the formats of the best rank that fits could read these columns."""
    given = {part: _named(column, names) for part, column in source.columns.items()}
    readings: list[Reading] = []
    for form in sorted(_formats(source), key=lambda form: form.rank):
        if readings and form.rank > readings[0].format.rank:
            break
        taken = {name for found in given.values() for name in found}
        choices: dict[str, list[Any]] = {}
        for part, spellings in (form.required | form.optional).items():
            found = given.get(part, [n for n in names if _plain(n) in spellings and n not in taken])
            if part in form.required or source.columns.get(part):
                taken.update(found)
                choices[part] = found
            elif found:
                choices[part] = found
        for picked in islice(product(*choices.values()), 6):
            columns = dict(zip(choices, picked, strict=True))
            if all(columns != reading.columns for reading in readings):
                readings.append(Reading(form, columns))
    return readings


def _named(column: str, names: Iterable[str]) -> list[str]:
    return (
        [column] if column in names else [name for name in names if column and _plain(name) == _plain(column)]
    )


def detect(sample: list[Row], source: SourceConfig) -> Reading:
    shapes = Counter(tuple(row.value) for row in sample)
    common = shapes.most_common(1)[0][0]
    # A column that is always empty cannot be a rival to one that is filled.
    filled = [name for name in common if any(not is_blank(row.value.get(name)) for row in sample)]
    readings = _readings(filled, source)
    if not readings or (readings[0].format.name == "text" and len(filled) < len(common)):
        readings = _readings(list(common), source)
    options = [reading.columns for reading in readings]
    if readings and readings[0].format.name == "text" and source.format == "auto" and not source.columns:
        text = options[0]["text"]
        for other in (name for name in filled if _plain(name) in _LOOKS_PAIRED):
            asks = _plain(other) in (*PROMPTS, "instruction", "input")
            options.append({"prompt": other if asks else text, "completion": text if asks else other})
    if len(options) != 1:
        raise InputError(
            _question(next(row for row in sample if tuple(row.value) == common), options, source)
        )
    [reading] = readings
    labels = [row.value.get(reading.columns.get("label")) for row in sample]
    if "label" not in source.columns and any(as_switch(v) is None for v in labels if not is_blank(v)):
        reading.columns["label"] = ""  # a class, and no verdict on the answer
    return reading


def _question(row: Row, options: list[dict[str, str]], source: SourceConfig) -> str:
    absent = [column for column in source.columns.values() if column and not _named(column, row.value)]
    problem = (
        "the columns could be read in more than one way" if options else "the columns fit no known format"
    )
    if absent or (source.format != "auto" and not options):
        problem = (
            f"there is no column {excerpt(absent[0])}" if absent else f"the rows are not {source.format}"
        )
    texts = [name for name, value in row.value.items() if isinstance(value, str) and value] or [
        *row.value,
        "...",
    ]
    guess = {"prompt": texts[0], "completion": texts[1]} if len(texts) > 1 else {"text": texts[0]}
    lines = [f"{row.place}: {problem}. They are:"]
    lines += [f"  {excerpt(name)}: {excerpt(value)}" for name, value in islice(row.value.items(), 30)]
    lines.append(
        f"Say which is which under [data], with {'one of these lines' if options else 'a line such as'}:"
    )
    for columns in options or [guess]:
        pairs = ", ".join(
            f"{part} = {json.dumps(name, ensure_ascii=False)}" for part, name in columns.items()
        )
        lines.append(f"  columns = {{ {pairs} }}")
    return "\n".join(lines)


def read_records(rows: Iterator[tuple[int, Row]], source: SourceConfig, facts: Facts) -> Iterator[Record]:
    """One file's numbered rows as records. The format that was found is noted in `facts`."""
    shaped = ((number, _shaped(row)) for number, row in rows)
    head, sample = [], []
    for number, row in shaped:
        head.append((number, row))
        sample += [row] if isinstance(row.value, dict) else []
        is_fault = isinstance(row.value, RowError) and source.bad_rows == "error"
        if is_fault or isinstance(row.value, Passage) or len(sample) == SAMPLE_ROWS:
            break
    reading = detect(sample, source) if sample else Reading(FORMATS[-1], {})
    if head:
        name = reading.format.name if sample else "document"
        facts.format = ", ".join(dict.fromkeys([*filter(None, facts.format.split(", ")), name]))
        facts.columns |= {part: column for part, column in reading.columns.items() if column}
        others = dict.fromkeys(name for row in sample for name in row.value if name.strip())
        facts.unused_columns = [name for name in others if name not in facts.columns.values()][:30]
        facts.notices += filter(None, [reading.format.notice])
    filler = _Filler(reading, source)
    return reading.format.regroup(filler.record(number, row) for number, row in chain(head, shaped))


def _shaped(row: Row) -> Row:
    if isinstance(row.value, dict | Passage | RowError):
        return row
    if isinstance(row.value, list | str):
        return Row(row.place, {"messages" if isinstance(row.value, list) else "text": row.value})
    return Row(
        row.place, RowError(f"{excerpt(json.dumps(row.value))} is no row. Write an object, or remove it")
    )


class _Filler:
    def __init__(self, reading: Reading, source: SourceConfig) -> None:
        self._reading, self._source = reading, source
        self._columns = lru_cache(maxsize=256)(self._columns_among)

    def record(self, number: int, row: Row) -> Record:
        record = Record(number, row.place)
        try:
            if isinstance(row.value, RowError):
                raise row.value
            if isinstance(row.value, Passage):
                record.passage = row.value
            else:
                self._fill(row.value, record)
        except RowError as error:
            return Record(number, row.place, error=str(error))
        return record

    def _columns_among(self, names: tuple[str, ...]) -> dict[str, str]:
        """A row may spell its keys in another case, and may have optional ones that the sample lacked."""
        chosen = self._source.columns | self._reading.columns
        columns = {part: found[0] for part, column in chosen.items() if (found := _named(column, names))}
        for part, spellings in self._reading.format.optional.items():
            found = [name for name in names if _plain(name) in spellings and name not in columns.values()]
            if found and part not in chosen:
                columns[part] = found[0]
        return columns

    def _fill(self, row: dict[str, Any], record: Record) -> None:
        form = self._reading.format
        parts = {part: row[name] for part, name in self._columns(tuple(row)).items()}
        for part in form.required:
            if is_missing(parts.get(part)):
                column = excerpt(self._reading.columns[part])
                raise RowError(f"it has no {column}, which the file's format ({form.name}) needs. Add it")
        for part in ("images", "audio", "video"):
            if part in parts and not is_blank(parts[part]):
                raise refuse_media(part)
        form.fill(parts, record)
        if "label" in parts and as_switch(parts["label"]) is False:
            record.dropped = "labelled as a bad answer"
        link_calls(record.messages)
        if record.messages and record.messages[0]["role"] == "system":
            parts["system"] = record.messages.pop(0)["content"]
        if record.messages or form.regroup is threads:
            record.system = self._system(row, parts, record)
        elif not (record.segments or record.tokens):
            record.dropped = record.dropped or "no answer to train"

    def _system(self, row: dict[str, Any], parts: dict[str, Any], record: Record) -> str | None:
        def cell(column: str) -> str:
            if not (found := _named(column, row)):
                raise RowError(
                    f"data.system names the column {excerpt(column)}, which the row lacks. Correct it"
                )
            return as_text(row[found[0]])

        setting = self._source.system
        if not is_blank(parts.get("system")):
            if setting is not None:
                record.changes.add("the row's own system prompt was kept in place of data.system")
            return as_text(parts["system"])
        if isinstance(setting, SystemByColumn):
            setting = setting.values.get(cell(setting.column).strip(), setting.default)
            if setting is None:
                record.changes.add("data.system has no prompt for the row's value")
        return setting and _FIELD.sub(
            lambda match: f"{{{match[1]}}}" if match[1] else cell(match[2]), setting
        )
