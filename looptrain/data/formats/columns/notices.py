"""What a reading of the columns may get wrong, where that is not certain enough to refuse it."""

from looptrain.config.load import toml_value
from looptrain.config.schema import SourceSettings
from looptrain.data.formats.columns.mappings import ColumnMapping, Sample
from looptrain.data.formats.columns.paths import root_of
from looptrain.data.formats.columns.proposals import CONTEXTS
from looptrain.data.formats.messages.turns import holds_messages
from looptrain.data.read.cells import as_text, excerpt, is_flat, parsed_if_json
from looptrain.data.read.known_columns import normalized
from looptrain.data.read.row import Notice

_ALSO_CONTEXTS = {"text", "code", "definition", "pre_text", "post_text"}


def unused_context(mapping: ColumnMapping, sample: Sample, settings: SourceSettings) -> Notice | None:
    """A warning if a column that is not used looks like the context that the prompt asks about."""
    if (
        settings.prompt
        or "context" in mapping.columns
        or mapping.columns.keys().isdisjoint(("prompt", "messages"))
    ):
        return None
    for name in _unused_columns(mapping, sample):
        if normalized(name) in CONTEXTS | _ALSO_CONTEXTS and not _repeats_the_answer(name, mapping, sample):
            is_enough = "context" in mapping.format.fields and all(map(is_flat, sample.at(name)))
            remedy = (
                f"add context = {toml_value(name)} to data.columns" if is_enough else "use data.transform"
            )
            return Notice(
                "context", f"the column {excerpt(name)} is not used. If the prompt needs it, {remedy}."
            )
    return None


def loses_context(mapping: ColumnMapping, sample: Sample) -> bool:
    """Whether a pair's prompt leaves out a column that is named as its context."""
    is_pair = "prompt" in mapping.columns.keys() | mapping.templates.keys()
    return is_pair and any(normalized(name) in CONTEXTS for name in _unused_columns(mapping, sample))


def structure_as_text(mapping: ColumnMapping, sample: Sample) -> Notice | None:
    """A warning if a table's column holds lists or objects, whose brackets would be trained as text."""
    for field in "prompt", "context", "completion", "text":
        cells = sample.at(column) if (column := mapping.columns.get(field)) else []
        # JSON may be the very thing to read or to write. Python's quotes are what pandas leaves.
        openings = ('["', "['", "{'", "[{'") if normalized(column or "") == "choices" else ("['", "{'", "[{'")
        if cells and all(_is_written_out(cell, openings) for cell in cells):
            return Notice(
                "structure",
                f"the column {excerpt(column)} holds lists or objects as text, and is trained as written. "
                f"A template such as {{{column}.0}} or {{{column}.key}} takes a value from it.",
            )
    return None


def _is_written_out(cell: object, openings: tuple[str, ...]) -> bool:
    if not isinstance(cell, str) or not cell.startswith(openings):
        return False
    return cell.endswith(("]", "}")) and not holds_messages(parsed_if_json(cell))


def _unused_columns(mapping: ColumnMapping, sample: Sample) -> list[str]:
    paths = [*mapping.columns.values(), *(path for each in mapping.templates.values() for path in each.paths)]
    used = {root[0] for path in paths if (root := root_of(path, sample.names))}
    return [name for name in sample.filled if name not in used]


def _repeats_the_answer(name: str, mapping: ColumnMapping, sample: Sample) -> bool:
    """Many data sets also have the prompt and the answer joined, in a column such as `text`."""
    answer = mapping.columns.get("completion")
    pairs = [(as_text(row.get(answer or "")).strip(), as_text(row.get(name))) for row in sample.values]
    return normalized(name) == "text" and all(answer in whole[-len(answer) - 40 :] for answer, whole in pairs)
