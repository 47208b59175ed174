"""A row's images: finding their column, and marking the place of each in the text of its message.

A mark holds the image's path or URL. Since it is text, every later step that joins, repeats or compares
messages carries the image along. data/render/images.py then opens the files.
"""

import base64
import binascii
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from looptrain.data.formats.records import Message
from looptrain.data.read.cells import excerpt, is_blank, parsed_if_json
from looptrain.data.read.row import RowError
from looptrain.storage.images import SUFFIXES, ImageError, cached_copy, is_image_data

TAG = "<image>"  # how LLaVA, LLaMA-Factory and ms-swift mark an image's place
MAX_IMAGES = 200  # in one row

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"  # Unicode sets these aside for a program's own use
MARK = re.compile(f"{_OPEN}([^{_CLOSE}]*){_CLOSE}")
_FROM_THE_COLUMN = re.compile(rf"{_OPEN}(?:#(\d+))?{_CLOSE}")  # its next image, or the one with this index
_TAG_IN_TEXT = re.compile(rf"\n{TAG}\Z|{TAG}\n?")  # the chat template adds any newline that the model needs
_URL = re.compile("https?://", re.IGNORECASE)
_BASE64 = re.compile(r"data:image/[^,]*;base64,|(?=/9j/|iVBORw0K|UklGR\S{40})")  # or a bare JPEG, PNG or WebP
# The keys under which a cell or a provider's part has its image, at any depth.
_BASE64_KEYS = ("bytes", "data", "base64")
_OTHER_KEYS: tuple[str, ...] = ("image", "image_url", "url", "source", "path")
_OTHER_KEYS += ("inline_data", "inlineData", "file_data", "fileData", "file_uri", "fileUri")
_PATH = re.compile(rf".{{1,500}}({'|'.join(map(re.escape, SUFFIXES))})(\?\S*)?", re.IGNORECASE)


def mark(reference: str) -> str:
    return f"{_OPEN}{reference}{_CLOSE}"


def is_url(reference: str) -> bool:
    return bool(_URL.match(reference))


def is_image(cell: Any, folder: Path, must_exist: bool = False) -> bool:
    """Whether a cell holds an image, its path or its URL, or a list of those. Paths start from `folder`."""
    cell = parsed_if_json(cell)
    if isinstance(cell, list | dict):
        parts = cell[:1] if isinstance(cell, list) else [cell.get("bytes"), cell.get("path")]
        return any(is_image(part, folder, must_exist) for part in parts)
    if not isinstance(cell, str) or not _PATH.fullmatch(cell.strip()):
        return is_image_data(cell) or (isinstance(cell, str) and bool(_BASE64.match(cell)))
    # A sentence may end in a file's name too.
    is_a_name = re.split(r"[/\\]", cell.strip())[-1].count(" ") < 2
    return (is_a_name and not must_exist) or os.path.isfile(_full_path(cell.strip(), folder))


def _full_path(path: str, folder: Path) -> str:
    path = os.path.expanduser(path.removeprefix("file://").replace("\\", "/"))  # Windows writes backslashes
    return os.path.abspath(folder / path)


def mark_of_part(part: dict[str, Any]) -> str:
    """The mark for a message's part that is an image. One that holds none takes it from the row's column."""
    index = part.get("index")
    return mark(_reference(part) or (f"#{index}" if isinstance(index, int) else ""))


def references_in(cell: Any) -> list[str]:
    """The path or URL of each image in a cell."""
    cell, references = parsed_if_json(cell), []
    for item in cell if isinstance(cell, list) else [cell]:
        if not is_blank(item):
            if not (reference := _reference(item)):
                raise RowError(f"its image is {excerpt(item)}. Write the path of an image file")
            references.append(reference)
    return references


def _reference(value: Any, is_base64: bool = False) -> str:
    """An image's path or URL, or "". An image that is inside the row gets a file in the cache."""
    if isinstance(value, dict):
        found = (_reference(value.get(key), key in _BASE64_KEYS) for key in (*_BASE64_KEYS, *_OTHER_KEYS))
        return next(filter(None, found), "")
    if isinstance(value, str):
        if not ((prefix := _BASE64.match(value)) or is_base64):
            return value.strip()
        try:
            value = base64.b64decode(value[prefix.end() if prefix else 0 :])
        except (binascii.Error, ValueError):
            raise RowError("an image in it is not valid Base64. Encode it again") from None
    try:
        return str(cached_copy(value)) if isinstance(value, bytes) or is_image_data(value) else ""
    except ImageError as error:
        raise RowError(f"an image inside it {error}") from None


def without_image_data(cell: Any) -> Any:
    """A cell with None in place of each image that is inside it."""
    if isinstance(cell, dict):
        return {key: without_image_data(item) for key, item in cell.items()}
    if isinstance(cell, list):
        return list(map(without_image_data, cell))
    return None if is_image_data(cell) or (isinstance(cell, str) and _BASE64.match(cell)) else cell


def has_images(messages: list[Message]) -> bool:
    return any(_OPEN in message["content"] and MARK.search(message["content"]) for message in messages)


def references_of(messages: list[Message]) -> list[str]:
    return [reference for message in messages for reference in MARK.findall(message["content"])]


def with_marks_replaced(messages: list[Message], replacement: Callable[[str], str]) -> list[Message]:
    """The messages with each mark replaced by the text that its reference gives."""
    return [m | {"content": MARK.sub(lambda found: replacement(found[1]), m["content"])} for m in messages]


def with_images_placed(messages: list[Message], column: list[str], folder: Path) -> list[Message]:
    """The messages with a mark for each image, and with paths that start from `folder`.

    The images of the `column` go to the parts that hold none, or else to the tags, or else before the first
    question.
    """
    if column == references_of(messages):  # both name the same images
        column = []
    if column and not has_images(messages):
        messages = list(map(dict, messages))
        questions = [message for message in messages if message["role"] == "user"]
        for question in questions:
            question["content"] = _TAG_IN_TEXT.sub(mark(""), question["content"])
        if questions and not has_images(questions):
            questions[0]["content"] = mark("") * len(column) + questions[0]["content"]
    if has_images([message for message in messages if message["role"] != "user"]):
        raise RowError("a message that is not the user's has an image. Move it to one that is")
    given = [index for message in messages for index in _FROM_THE_COLUMN.findall(message["content"])]
    indices = [int(index or at) for at, index in enumerate(given)]
    if set(indices) != set(range(len(column))):
        raise _count_error(len(indices), len(column))
    if len(references_of(messages)) > MAX_IMAGES:
        raise RowError(f"it has more than the limit of {MAX_IMAGES} images. Split it")
    from_column = (column[index] for index in indices)

    def whole(reference: str) -> str:
        reference = next(from_column) if _FROM_THE_COLUMN.fullmatch(mark(reference)) else reference
        return mark(reference if is_url(reference) else _full_path(reference, folder))

    return with_marks_replaced(messages, whole)


def refuse_tags(messages: list[Message], has_column: bool) -> None:
    """Refuse a row that has a tag and no image. Without a column for images, a tag in mid-text is a word."""
    for text in (message["content"] for message in messages if message["role"] == "user"):
        if text.startswith(TAG) or text.endswith(TAG) or (has_column and TAG in text):
            raise _count_error(text.count(TAG), 0)


def _count_error(places: int, images: int) -> RowError:
    return RowError(
        f"the number of its images ({images}) is not that of its {TAG} tags or empty image parts ({places}). "
        'Correct the row, or name the column of images, as in data.columns = { images = "photo" }'
    )
