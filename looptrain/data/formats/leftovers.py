"""Checking the columns that a mapping does not use. If one may be the input or the answer, the run stops.

A column is judged by its name and its values. Ids, scores, tags and copies of trained text may be left out.
"""

import re
from collections.abc import Collection
from typing import Any

from looptrain.config.schema import RowKind, SourceSettings
from looptrain.data.formats.known_formats import MEDIA
from looptrain.data.formats.mappings import DECORATION, ColumnMapping, Sample, image_columns
from looptrain.data.read.cells import as_text, excerpt, is_blank, listed, mostly
from looptrain.data.read.known_columns import ANSWERS, PROMPTS, ROLE_KEYS, normalized

# A column is known by the last word of its name, in the singular: `answer_id` is an id.
_LINKS = {"url", "uri", "link", "path", "file", "filename"}
_METADATA = _LINKS | {"id", "uid", "uuid", "guid", "idx", "index", "hash", "sha", "split"}
_METADATA |= {"time", "timestamp", "date", "year", "at", "created", "added", "update", "updated", "version"}
_METADATA |= {"source", "origin", "dataset", "subset", "license", "author", "lang", "language"}
_METADATA |= {"meta", "metadata", "info", "title", "count", "length", "len", "size", "token", "page", "html"}
# Beside a prompt and an answer, these are metadata. Beside plain text, they may be the classes to learn.
_TAGS = {"category", "categorie", "topic", "subject", "domain", "type", "tag", "keyword", "name", "model"}
_TAGS |= {"note", "section", "country", "score", "rating", "label"}
_INPUTS = {*PROMPTS, "instruction", "input", "message", "msg", "text", "content", "body", "sentence", "code"}
_INPUTS |= {"context", "ctx", "passage", "article", "paragraph", "story", "document", "premise", "hypothesi"}
_INPUTS |= {"background", "evidence", "table", "schema", "definition", "dialogue", "transcript", "option"}
_INPUTS -= {"user", "human"}  # beside another prompt, these hold people's names
_ANSWERS = {*ANSWERS, "label", "summary", "translation", "sentiment", "class"}
_COPIES = {"original", "orig", "raw", "num", "n"}  # prefixes, as in `original_question` or `num_words`
_MEDIA_NAMES = {"image", "img", "photo", "picture", "screenshot", "audio", "video"}
_IDS = {"id", "uid", "uuid", "guid", "idx", "index", "hash", "sha", "split", "unnamed", "column"}
_IDS |= {"timestamp", "at", "created", "updated"}  # these differ in every row, whatever it asks

_MEDIA_PATH = re.compile(
    r"data:(image|audio|video)/.*|.{1,300}\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|mp4|webm)(\?\S*)?",
    re.IGNORECASE,
)
_NOT_PROSE = re.compile(r"true|false|\S*\d\S*|\S+[./]\w+|\d{4}-\d\d-\d\d .*", re.IGNORECASE | re.ASCII)
# In scripts without spaces, such as Chinese and Thai, two characters count as a word.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u9fff]+")
_SENTENCE, _PARAGRAPH = 5, 20  # the fewest words that count as a sentence
_INPUT_FIELDS = {"prompt", "context", "messages", "text"}
_ANSWER_FIELDS = {"completion", "chosen", "answers", "tool_calls", "winner"}


def why_not_left_out(
    names: Collection[str],
    used: Collection[str],
    mapping: ColumnMapping,
    sample: Sample,
    settings: SourceSettings,
    kind: RowKind,
) -> str | None:
    """Why a column in `names` but not in `used` may be needed, or None if all can be ignored."""
    form, named = mapping.format, settings.columns.keys()
    if "images" not in named and form.priority:  # a column of images that begins late
        unused = [name for name in names if name not in used]
        if unused and (pictures := set(unused).intersection(image_columns(sample))):
            return f"{listed(sorted(pictures))} holds images. Name it as `images` in data.columns"
    if settings.format != "auto" or settings.prompt or named & _INPUT_FIELDS:
        return None
    if form.priority == 0:  # token ids and OpenAssistant's rows, whose columns are unambiguous
        return None
    # A setting such as `reasoning = ""` leaves its column out on purpose.
    turned_off = {name for field in mapping.off for name in form.optional.get(field, ())}
    left = [name for name in names if name not in used and normalized(name) not in turned_off]
    left = [name for name in left if sample.at(name)]
    inputs = [column for field, column in mapping.columns.items() if field in _INPUT_FIELDS]
    if named.isdisjoint(MEDIA) and (problem := media_among(left + inputs, sample)):
        return problem
    if form.name == "text" and kind != "prompts":
        is_corpus = any(_words(name)[-1] in _LINKS for name in sample.names)
        needed = [name for name in left if _may_label_text(name, sample, is_corpus)]
    else:
        # If the answer is known, or reward functions get every column, only an input can be missing.
        inputs_only = kind == "prompts" or bool(settings.completion or named & _ANSWER_FIELDS)
        inputs_only |= "messages" in mapping.columns
        needed = [
            name
            for name in left
            if _may_be_input_or_answer(name, mapping, sample, inputs_only)
            and not _is_copy(name, mapping, used, sample)
        ]
    if not needed:
        return None
    return (
        f"read as {form.name}, the rows would lose {listed(needed[:5])}, which may be the input or the answer"
    )


def media_among(names: Collection[str], sample: Sample) -> str | None:
    """A message if one of these columns holds images, audio or video, or their paths. Otherwise None."""
    for name in names:
        words = set(_words(name))
        is_named = bool(words & _MEDIA_NAMES) and words <= _MEDIA_NAMES | _LINKS | {"source", "input"}
        cells = [] if DECORATION.search(name.lower()) and not is_named else sample.at(name)
        if mostly(_is_media(cell) or (is_named and "/" in as_text(cell)) for cell in cells):
            return (
                f"{excerpt(name)} holds media or their paths. If those are images, name it as `images` in "
                "data.columns. Sound and video cannot be trained"
            )
    return None


def _is_media(cell: Any) -> bool:
    cell = cell[0] if isinstance(cell, list) else cell
    if isinstance(cell, dict):  # as `datasets` saves an image
        return "bytes" in cell or _is_media(cell.get("path"))
    if isinstance(cell, str):  # a sentence may end in a file's name too
        return bool(_MEDIA_PATH.fullmatch(cell)) and re.split(r"[/\\]", cell)[-1].count(" ") < 2
    return isinstance(cell, bytes) or hasattr(cell, "getpixel")


def _may_label_text(name: str, sample: Sample, is_corpus: bool) -> bool:
    """Whether a column beside plain text may be its label. In a corpus with URLs, tags are not labels."""
    words = _words(name)
    if is_metadata(name, sample):
        return False
    if not is_corpus or name.lower() in _INPUTS or words[-1] in _ANSWERS:
        return True
    return words[-1] not in _TAGS and _mean_words(sample.at(name)) >= _SENTENCE


def _may_be_input_or_answer(name: str, mapping: ColumnMapping, sample: Sample, inputs_only: bool) -> bool:
    """Judge a column by its name first, and otherwise by whether it holds sentences that vary."""
    words, cells = _words(name), sample.at(name)
    if sample.options and name in sample.options.columns:
        return True
    asking = [mapping.columns[field] for field in ("prompt", "context", "images") if field in mapping.columns]
    prompts = [[row.get(column) for column in asking] for row in sample.values]
    length, distinct = _mean_words(cells), len(set(map(as_text, cells)))
    if asking and words[-1] not in _IDS and _distinguishes_rows(cells, len(set(map(as_text, prompts)))):
        return True
    if asking == [mapping.columns.get("images")] and words[-1] not in _IDS:  # this may be the question
        is_asking = mostly(as_text(cell).rstrip().endswith(("?", "\uff1f")) for cell in cells)
        with_images = {
            as_text([prompt, row.get(name)]) for prompt, row in zip(prompts, sample.values, strict=True)
        }
        if is_asking or (not inputs_only and len(with_images) > len(set(map(as_text, prompts)))):
            return True
    is_tag = words[-1] in _TAGS or words[-1] == "title"
    if is_metadata(name, sample) and not is_tag:
        return False
    is_text = not all(_NOT_PROSE.fullmatch(text[:200]) for cell in cells for text in _texts(cell))
    is_text &= words[-1] != "code" or len(words) == 1 or length > 1  # unlike `country_code`
    if is_text and words[-1] in _INPUTS and (len(words) == 1 or not inputs_only):
        return True
    if inputs_only or (words[-1] in _ANSWERS and "chosen" in mapping.columns):
        return False
    if is_tag or distinct == 1 < len(cells):
        return not is_tag and length >= _PARAGRAPH
    varies = 4 * distinct > len(cells)
    return length >= _SENTENCE or (is_text and varies and 0 < 2 * _mean_words(prompts) < length)


def _distinguishes_rows(cells: list[Any], prompts: int) -> bool:
    """Whether this column varies much more than the prompts do, so that it must be part of the input."""
    distinct = len(set(map(as_text, cells)))
    if prompts == 1:
        return distinct > 1
    is_text = all(isinstance(cell, str) for cell in cells) and _mean_words(cells) >= _SENTENCE
    return is_text and distinct >= 4 * prompts


def is_metadata(name: str, sample: Sample) -> bool:
    """Whether a column only describes its row, as an id, a date or a link does."""
    words = _words(name)
    if words in (["unnamed"], ["column"]):  # as pandas saves its index
        return all(as_text(cell).isdigit() for cell in sample.at(name))
    if words in (["source"], ["html"], ["page"], ["file"]) or (words[-1] == "info" and words[0] != "extra"):
        return _mean_words(sample.at(name)) < _PARAGRAPH  # if longer, it is a text to work on
    if len(words) > 1 and words[0] in _COPIES:  # `raw_text` is a copy only where there is a `text`
        is_text_to_work_on = words[-1] in _INPUTS - {*PROMPTS, "instruction"}
        return not is_text_to_work_on or words[1:] in map(_words, sample.names)
    return words[-1] in _METADATA


def _is_copy(name: str, mapping: ColumnMapping, used: Collection[str], sample: Sample) -> bool:
    """Whether, in most rows, the column repeats what is trained, or is all of that joined into one text."""
    fields = [field for field in mapping.columns if field in _INPUT_FIELDS or field in _ANSWER_FIELDS]

    def repeats(row: dict[str, Any]) -> bool:
        own, trained = _texts(row[name]), _texts([row.get(mapping.columns[field]) for field in fields])
        whole, all_used = "\n".join(own), "\n".join(_texts([row.get(column) for column in used]))
        asked = "\n".join(_texts(row.get(mapping.columns.get("prompt", ""))))
        # Look for a text only in the prompt: an answer may quote a short input, or be one of the options.
        holder = asked if "completion" in mapping.columns and isinstance(row[name], str) else all_used
        return all(text in holder for text in own) or all(text in whole for text in trained)

    return mostly(repeats(row) for row in sample.values if not is_blank(row.get(name)))


def _words(name: str) -> list[str]:
    """The words of a name without a final s, such as `chat` and `id` for `chatIds`."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [re.sub(r"(?<=[^s])s$", "", word) for word in words] or ["unnamed"]


def _texts(value: Any) -> list[str]:
    """Each text and number in a cell, apart from the roles of messages."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ROLE_KEYS]
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [] if is_blank(value) else [as_text(value).strip()]


def _mean_words(cells: list[Any]) -> float:
    return sum(len(_WORD.findall(text[:500])) for text in _texts(cells)) / len(cells)
