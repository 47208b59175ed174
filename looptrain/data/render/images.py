"""Opening the images that records name: each is hashed and decoded, and gets the text that stands for it."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from looptrain.data.example import Image
from looptrain.data.formats.images import has_images, is_url, mark, references_of, with_marks_replaced
from looptrain.data.formats.records import ChatRecord, ErrorRecord, PreferenceRecord, Record
from looptrain.data.render.processor import ImageProcessor
from looptrain.errors import InputError
from looptrain.storage.files import cache_folder, file_state
from looptrain.storage.images import (
    ImageError,
    cached_copy,
    decode,
    digest_of,
    read_content,
    refuse_oversized,
)

_THREADS = min(os.cpu_count() or 1, 8)  # Pillow decodes without holding Python's lock
_REMEMBERED = 4096  # images that are not opened again when another row names them
_SECONDS_TO_ANSWER = 30


class HasImages(InputError):
    """A row has images, and the rows are being read without a processor."""


def chats_of(record: Record) -> list[ChatRecord]:
    sides = [record.chosen, record.rejected] if isinstance(record, PreferenceRecord) else [record]
    return [side for side in sides if isinstance(side, ChatRecord)]


def names_images(record: Record) -> bool:
    return any(has_images(chat.messages) for chat in chats_of(record))


def without_images(records: Iterable[Record], is_blind: bool) -> Iterator[Record]:
    """Records for text. An image is a bad row if the model `is_blind`, and else raises HasImages."""
    for record in records:
        if not names_images(record):
            yield record
        elif is_blind:
            problem = (
                "it has an image, and this model takes only text. Choose one that sees, such as "
                'HuggingFaceTB/SmolVLM-256M-Instruct. To ignore a column of images, add images = "" to '
                "data.columns"
            )
            yield ErrorRecord(problem, number=record.number, place=record.place)
        else:
            raise HasImages


class ImageOpener:
    """Replaces the path in each mark by the image's hash, and attaches the images to their record."""

    def __init__(self, processor: ImageProcessor, fetches_urls: bool) -> None:
        self._processor, self._fetches_urls = processor, fetches_urls
        self._open = lru_cache(_REMEMBERED)(self._open_anew)
        self.files: dict[str, list[int]] = {}  # the state of each file that was asked for, even a missing one

    def opened(self, records: Iterable[Record]) -> Iterator[Record]:
        """The records in their order. One whose image cannot be used becomes an ErrorRecord."""
        pending: deque[Future[Record]] = deque()
        with ThreadPoolExecutor(_THREADS) as pool:
            for record in records:
                pending.append(pool.submit(self._record, record))
                if len(pending) > 2 * _THREADS:
                    yield pending.popleft().result()
            yield from (each.result() for each in pending)

    def _record(self, record: Record) -> Record:
        try:
            if isinstance(record, PreferenceRecord):
                return replace(record, chosen=self._chat(record.chosen), rejected=self._chat(record.rejected))
            return self._chat(record)
        except ImageError as error:
            return ErrorRecord(str(error), number=record.number, place=record.place)

    def _chat(self, chat: Record) -> Record:
        if not (isinstance(chat, ChatRecord) and has_images(chat.messages)):
            return chat
        found = {reference: self._open(reference) for reference in references_of(chat.messages)}
        messages = with_marks_replaced(chat.messages, lambda reference: mark(found[reference][0].digest))
        return replace(chat, messages=messages, images={each[0].digest: each for each in found.values()})

    def _open_anew(self, reference: str) -> tuple[Image, str]:
        try:
            path = self._fetched(reference) if is_url(reference) else Path(reference)
            self.files[str(path)] = file_state(path)
            content = read_content(path)
            width, height = decode(content).size
            text, tokens = self._processor.text_for((width, height))
        except ImageError as error:
            raise ImageError(f"{_name(reference)} {error}") from None
        return Image(digest_of(content), str(path), width, height, tokens), text

    def _fetched(self, url: str) -> Path:
        if not self._fetches_urls:
            raise ImageError("is on the web. Download it, or allow that with data.fetch_urls = true")
        import requests

        content = bytearray()
        try:
            with requests.get(url, stream=True, timeout=_SECONDS_TO_ANSWER) as reply:
                if not reply.ok:
                    raise ImageError(f"was not fetched (HTTP {reply.status_code}). Check its address")
                for chunk in reply.iter_content(1 << 20):
                    content += chunk
                    refuse_oversized(len(content))
        except requests.RequestException as error:  # its message would repeat any token in the address
            raise ImageError(f"was not fetched ({type(error).__name__}). Check the network") from None
        return cached_copy(bytes(content))


def _name(reference: str) -> str:
    """An image's name for a message. A URL loses its password and its query, which may hold a token."""
    if is_url(reference):
        url = urlsplit(reference)
        return f"its image {url.netloc.rpartition('@')[2]}{url.path[:200]}"
    is_copy = Path(reference).parent == (cache_folder() / "images").absolute()
    return "an image inside it" if is_copy else f"its image {reference[:300]}"
