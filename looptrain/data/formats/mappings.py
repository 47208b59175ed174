"""The ways in which a file's columns fit the known formats: by their names, and then by their values."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import Any

from looptrain.config.schema import SourceSettings
from looptrain.data.formats.chats import is_chat
from looptrain.data.formats.images import TAG, is_image
from looptrain.data.formats.known_formats import FORMATS, LIKELY_ANSWERS, Format
from looptrain.data.formats.options import Options, option_columns
from looptrain.data.formats.templates import ColumnTemplate, FieldsTemplate
from looptrain.data.read.cells import as_text, excerpt, is_blank, listed, mostly, parsed_if_json
from looptrain.data.read.known_columns import (
    ANSWERS,
    CAPTIONS,
    PROMPTS,
    is_in,
    lookup,
    matching_columns,
    named_paths,
    normalized,
    root_of,
    values_at,
)
from looptrain.data.read.row import Row
from looptrain.errors import InputError

_MAX_MAPPINGS = 6  # per format; two already show that the columns are ambiguous
# A column of this name has pictures about its row. It is an input only if the pictures are at hand.
DECORATION = re.compile("(?<![a-z])(avatar|thumbnail|icon|logo)|^(?!.*(image|img|photo)).*source")


class NoMapping(Exception):
    """Why the columns cannot be read without asking. `UnclearColumns` makes the user's message of it."""


@dataclass(frozen=True)
class ColumnMapping:
    """One way to read a file: a format, and the column or the template for each of its fields."""

    format: Format
    columns: dict[str, str]  # a name or a dotted path
    templates: dict[str, ColumnTemplate] = field(default_factory=dict)
    off: Set[str] = frozenset()  # fields that are turned off; without `completion`, rows are prompts
    first_number: int | None = None  # the first option's number, 0 or 1, if answers pick one by number


class Sample:
    """The first rows of a file, which its format is detected from."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self.values: list[dict[str, Any]] = [row.value for row in rows]
        self.names = list(Counter(map(tuple, self.values)).most_common(1)[0][0])  # the most common columns
        self.usual = next(row for row in rows if list(row.value) == self.names)
        # Each column with its first value, since a table's first row may have some blank.
        cells = ((name, (row.get(name) for row in self.values)) for name in self.names)
        self.example = {name: next((c for c in column if not is_blank(c)), "") for name, column in cells}
        self.filled = [name for name, cell in self.example.items() if not is_blank(cell)]
        self.options = Options(found, self.values) if (found := option_columns(self.example)) else None

    def at(self, path: str) -> list[Any]:
        return values_at(path, self.values)


def fitting_mappings(sample: Sample, settings: SourceSettings) -> list[ColumnMapping]:
    """Every way to read the sample. Formats are tried by priority, and the first level that fits wins."""
    texts = {"prompt": settings.prompt, "completion": settings.completion}
    templates = {field: ColumnTemplate(text, field, sample.values) for field, text in texts.items() if text}
    if settings.fields:
        templates["completion"] = FieldsTemplate(settings.fields)
    allowed = _allowed_formats(settings, templates)
    for template in templates.values():
        template.refuse_mistakes(sample.values, sample.usual.place)
    # If data.columns names a field, prefer the formats that require it to those where it is optional.
    likelier = [form for form in allowed if form.required.keys() & settings.columns.keys()]
    for forms in filter(None, (likelier, allowed)):
        # Try without the columns that are always empty, so that they cannot make the choice ambiguous.
        mappings = _mappings(sample, sample.filled, forms, settings.columns, templates)
        if not mappings or mappings[0].format.name == "text":
            mappings = _mappings(sample, sample.names, forms, settings.columns, templates)
        if mappings:
            return mappings
    return []


def with_column_names(settings: SourceSettings, columns: dict[str, str]) -> SourceSettings:
    """The settings with these in place of `data.columns`."""
    return settings.model_copy(update={"columns": columns})


def with_images_named(settings: SourceSettings, sample: Sample) -> SourceSettings:
    """The settings with the column that holds images, whatever it is called. Raises NoMapping if unclear."""
    taken = [column for key, column in settings.columns.items() if key != "images"]
    columns = image_columns(sample, taken + settings.fields)
    if not columns or settings.columns.get("images") == "" or "input_ids" in sample.names:
        return settings
    for path in named_paths(settings.prompt):
        if path in columns:
            raise NoMapping(
                f"data.prompt names {{{path}}}, which holds images. Leave it out, or write {TAG} in their "
                'place. To train the paths as text, add images = "" to data.columns'
            )
    if "images" in settings.columns:
        return settings
    if len(columns) > 1:
        raise NoMapping(
            f"{listed(columns)} all hold images. Join them into one list with data.transform, or name the "
            "only one to train on as `images` in data.columns"
        )
    return with_column_names(settings, settings.columns | {"images": columns[0]})


def image_columns(sample: Sample, taken: Iterable[str] = ()) -> list[str]:
    """The columns that mostly hold images, apart from those that are known to mean something else."""
    others = {*PROMPTS, *ANSWERS, *CAPTIONS, *map(normalized, taken)}
    names = dict.fromkeys(name for row in sample.values for name in row)
    folder = sample.usual.folder
    return [
        name
        for name in names
        if normalized(name) not in others
        and mostly(is_image(cell, folder, bool(DECORATION.search(name.lower()))) for cell in sample.at(name))
    ]


def _allowed_formats(settings: SourceSettings, templated: dict[str, ColumnTemplate]) -> list[Format]:
    """The formats that `data.format` allows and that have every field that the settings give."""
    if not (named := [form for form in FORMATS if settings.format in ("auto", form.name)]):
        names = ", ".join(dict.fromkeys(form.name for form in FORMATS))
        raise InputError(f"There is no format {settings.format}. Set data.format to one of: {names}.")
    allowed = [form for form in named if {*settings.columns, *templated} <= form.fields.keys()]
    if not allowed and templated:
        key = next(iter(templated.values())).field
        raise InputError(
            f"data.{key} is for rows with a prompt and an answer, which does not go with "
            "data.format or data.columns as they are. Remove one or the other."
        )
    if not allowed:
        fields = ", ".join(dict.fromkeys(field for form in named for field in form.fields))
        raise InputError(
            f"No format has the columns {', '.join(settings.columns)} together. "
            f"The keys of data.columns can be: {fields}."
        )
    # These formats differ from prompt_completion only in their prompt's column.
    if settings.prompt or settings.columns.get("prompt", "instruction") != "instruction":
        return [form for form in allowed if form.name not in ("alpaca", "oasst_trees")] or allowed
    return allowed


def _mappings(
    sample: Sample,
    names: list[str],
    forms: list[Format],
    columns: dict[str, str],
    templates: dict[str, ColumnTemplate],
) -> list[ColumnMapping]:
    """Give each field a column out of `names`: the one in `columns`, or else each that has a known name."""
    given = {field: _found(path, names, sample) for field, path in columns.items() if field not in templates}
    if columns.get("images") and is_in(columns["images"], sample.values):  # most rows may have only text
        given["images"] = given["images"] or [columns["images"]]
    off = {field for field in given if not columns[field]}
    in_columns = {root[0] for found in given.values() for path in found if (root := root_of(path, names))}
    in_templates = {root[0] for each in templates.values() for p in each.paths if (root := root_of(p, names))}
    mappings: list[ColumnMapping] = []
    for form in sorted(forms, key=lambda form: form.priority):
        if mappings and form.priority > mappings[0].format.priority:
            break
        taken = set(in_columns)
        candidates: dict[str, list[str]] = {}
        for name, accepted in form.fields.items():
            if name in templates or (name == "context" and "prompt" in templates and name not in given):
                continue  # a template is the whole prompt
            if name == "completion" and name in off:
                continue
            free = [column for column in names if column not in taken]
            found = given.get(name, [n for n in free if normalized(n) in accepted and n not in in_templates])
            if name == "completion" and name not in given and "prompt" in templates:
                found = _answers_beside_template(sample, free, accepted, in_templates)
            if name in form.required or columns.get(name):
                taken.update(found)
                candidates[name] = found  # if this is empty, so is the product below
            elif found:
                candidates[name] = found
        for picked in islice(product(*candidates.values()), _MAX_MAPPINGS):
            chosen = dict(zip(candidates, picked, strict=True))
            if all(chosen != mapping.columns for mapping in mappings) and _fits(form, chosen, sample):
                mappings.append(ColumnMapping(form, chosen, templates, off))
    return mappings


def _found(path: str, names: list[str], sample: Sample) -> list[str]:
    """The columns that a setting names, or the path itself if it names a value inside a column."""
    is_path = root_of(path, names) and is_in(path, sample.values)
    return matching_columns(path, names) or ([path] if is_path else [])


def _answers_beside_template(
    sample: Sample, names: list[str], accepted: tuple[str, ...], in_templates: set[str]
) -> list[str]:
    """Candidates for the answer's column when `data.prompt` is set. Names such as `label` then count too.

    A column that the template uses comes last. If it is chosen, detect.py refuses to give the answer away.
    """
    names = [name for name in names if not sample.options or name not in sample.options.columns]
    for likely in accepted, LIKELY_ANSWERS:
        if found := [name for name in names if normalized(name) in likely]:
            return [name for name in found if name not in in_templates] or found
    return []


def _fits(form: Format, columns: dict[str, str], sample: Sample) -> bool:
    """Whether the values are of this format, where its column names alone do not show that."""
    if form.fits is None:
        return True
    rows = ({field: lookup(row, path) for field, path in columns.items()} for row in sample.values)
    return any(form.fits(fields, columns) for fields in rows)


def likeliest_mappings(sample: Sample, settings: SourceSettings) -> list[ColumnMapping]:
    """The mappings that fit the columns' names, narrowed down by their values."""
    mappings = fitting_mappings(sample, settings)
    return _multiple_choice(sample, settings) or _whole_chats(mappings, sample) or mappings


def _whole_chats(mappings: list[ColumnMapping], sample: Sample) -> list[ColumnMapping]:
    """The mapping of a chat column, if the prompt and answer columns beside it only repeat the chat."""
    parts = {m.columns.get(field, "") for m in mappings for field in ("prompt", "context", "completion")}

    def holds_all(column: str, row: dict[str, Any]) -> bool:
        text = as_text(parsed_if_json(row.get(column)))  # JSON, so each part is escaped alike
        escaped = (as_text([as_text(row.get(part)).strip()])[2:-2] for part in parts)
        return is_chat(text) and all(part in text for part in escaped)

    chats = [mapping for mapping in mappings if "messages" in mapping.columns and len(mappings) > 1]
    return [m for m in chats if all(holds_all(m.columns["messages"], row) for row in sample.values)]


def _multiple_choice(sample: Sample, settings: SourceSettings) -> list[ColumnMapping]:
    """The mapping with lettered options, if one column lists options and the answers pick from them."""
    options, named = sample.options, settings.columns
    if not options or not (column := options.list_column) or settings.prompt or settings.fields:
        return []
    is_named_otherwise = named.get("options", column) != column or named.get("context") == column
    if is_named_otherwise or named.get("completion") == "":
        return []
    likely = [n for names in (ANSWERS, LIKELY_ANSWERS) for n in sample.filled if normalized(n) in names]
    # If the likeliest column, such as `solution`, does not pick an option, it may be the real answer.
    likely = [named["completion"]] if named.get("completion") else likely[:1]
    if settings.completion:
        likely = ColumnTemplate(settings.completion, "completion", sample.values).paths
    if not (answer := next(filter(options.are_picked_by, likely), None)):
        return []
    lettered = with_column_names(settings, named | {"options": column, "completion": answer})
    if len(mappings := fitting_mappings(sample, lettered)) != 1 or "prompt" not in mappings[0].columns:
        return []
    is_context = normalized(column) == "choices"  # without letters, this column is read as a context
    if not (is_context or options.are_missing_from(mappings[0].columns["prompt"])):
        return []
    if all(as_text(lookup(row, answer)).strip() in options.texts(row) for row in options.rows):
        return [] if is_context and isinstance(options.rows[0][column], list) else mappings
    if (firsts := options.first_numbers(answer)) is None:
        return mappings
    if len(firsts) != 1 or settings.completion:
        raise NoMapping(
            f"{excerpt(answer)} picks an option by a number, which may count from 0 or from 1. Number the "
            f"options the same way in the prompt's template, with {{{column}:0}} or {{{column}:1}}"
        )
    return [replace(mappings[0], first_number=firsts[0])]


def leaves_options_out(mapping: ColumnMapping, options: Options) -> bool:
    """Whether the answer is one of the options' columns, or picks an option that the prompt does not show."""
    columns, template = mapping.columns, mapping.templates.get("completion")
    if columns.get("completion") in options.columns:
        return True
    if set(options.columns) <= set(columns.values()):
        return False
    answers = template.paths if template else [columns["completion"]]
    return options.are_picked_by(*answers) and options.are_missing_from(columns["prompt"])
