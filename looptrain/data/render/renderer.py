"""From records to examples: write each record as text, tokenize it, and fit it to `max_length`."""

import os
from collections import deque
from collections.abc import Iterator, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np
from tokenizers import Encoding

from looptrain.config.schema import SourceSettings
from looptrain.data.example import Example
from looptrain.data.formats.records import (
    ChatRecord,
    DroppedRecord,
    ErrorRecord,
    PairRecord,
    PassageRecord,
    Record,
    TextRecord,
    TokensRecord,
)
from looptrain.data.read.row import Passage, RowError
from looptrain.data.render.chat import ChatRenderer
from looptrain.data.render.template import Template
from looptrain.data.render.tokenizer import MarkedText, SpanTokenizer, Tokens, added_bos
from looptrain.errors import InputError

TRUNCATED = "cut at max_length"
UNREADABLE = "could not be read or rendered"
_BATCH_CHARACTERS = 100_000
_THREADS = min(os.cpu_count() or 1, 8)

Style = Literal["chat", "completion", "text", "tokenized"]


@dataclass(frozen=True)
class RenderSettings:
    """What all sources of a run are rendered with."""

    tokenizer: Any
    template: Template
    added_tokens: list[str]
    max_length: int
    too_long: Literal["truncate", "drop", "error"] = "truncate"
    pairs_are_chats: bool = True  # False joins a prompt and its completion as plain text


class RenderedRow(NamedTuple):
    """One row's examples, with what happened to it. A dropped row has no examples and is only counted."""

    number: int
    examples: Sequence[Example] = ()
    style: Style | None = None  # how it was written out; None if it was dropped before that
    system: str | None = None
    uncut_length: int = 0  # in tokens
    changes: Set[str] = frozenset()
    dropped: str | None = None  # the reason
    error: str | None = None  # if it was skipped as a bad row: its place and its problem
    notice: str | None = None
    split_group: str | None = None
    held_out: bool = False


class _Draft(NamedTuple):
    """A record that has been written as text and is waiting to be tokenized."""

    record: Record
    style: Style | None
    texts: Sequence[MarkedText] = ()
    changes: Set[str] = frozenset()
    problem: str | None = None  # set if the row is broken and is being skipped


class Renderer:
    """Renders the records of one source."""

    def __init__(self, settings: RenderSettings, source: SourceSettings) -> None:
        tokenizer = settings.tokenizer
        self._settings, self._max_length = settings, settings.max_length
        self._train_on, self._separator, self._bad_rows = source.train_on, source.separator, source.bad_rows
        # Tokenizing needs about 100 times a text's size in memory, so text far past max_length is cut first.
        self._max_characters = max(32 * self._max_length, 200_000)
        self._chats = ChatRenderer(tokenizer, settings.template, settings.added_tokens, self._max_length)
        self._tokenizer = SpanTokenizer(tokenizer)
        self._bos, self._eos = added_bos(tokenizer), tokenizer.eos_token
        self._bos_ids = [tokenizer.bos_token_id] if self._bos else []
        self._leftover: list[int] = []  # the tokens of a text file that do not fill a block yet
        self._block_count = 0

    def rows(self, records: Iterator[Record]) -> Iterator[RenderedRow]:
        """Yield one row for each record, in order. A text file gives one row for each block."""
        for draft, encodings in self._tokenized(map(self._draft, records)):
            record = draft.record
            if isinstance(record, PassageRecord) and not draft.problem:
                yield from self._blocks(record.passage, encodings[0])
            elif isinstance(record, TokensRecord):
                train_all = self._train_on == "all"
                sequences = [
                    (np.array(ids, np.int32), np.array(is_target, bool) | train_all)
                    for ids, is_target in record.sequences
                ]
                yield self._finished(draft, sequences)
            else:
                pairs = zip(draft.texts, encodings, strict=True)
                yield self._finished(draft, [s for pair in pairs for s in self._tokenizer.tokens(*pair)])

    def _draft(self, record: Record) -> _Draft:
        style = self._style(record)
        try:
            texts, changes = self._texts(record, style)
            for text in texts:
                _check_unicode(text.text)
        except RowError as error:
            if self._bad_rows == "error":
                raise InputError(
                    f'{record.place}: {error}. To leave such rows out, set data.bad_rows = "skip".'
                ) from None
            return _Draft(record, style, problem=str(error))
        if not isinstance(record, PassageRecord):
            texts = [text.cut_to(self._max_characters) for text in texts]
        return _Draft(record, style, texts, record.changes | changes)

    def _style(self, record: Record) -> Style | None:
        match record:
            case PairRecord() if not self._settings.pairs_are_chats:
                return "completion"
            case ChatRecord():
                return "chat"
            case TextRecord():
                starts_with_target = record.segments[0][1]
                return "text" if starts_with_target else "completion"
            case PassageRecord():
                return "text"
            case TokensRecord():
                return "tokenized"
        return None

    def _texts(self, record: Record, style: Style | None) -> tuple[list[MarkedText], set[str]]:
        """Write a record as text. Also return the changes that were needed to fit the chat template."""
        match record:
            case PairRecord() if style == "completion":
                return self._pair_texts(record), set()
            case ChatRecord():
                return self._chats.render(record, self._train_on)
            case TextRecord():
                return [self._plain_text(record.segments, record.add_eos)], set()
            case PassageRecord():
                return [MarkedText(record.passage.previous_character + record.passage.text, [])], set()
            case ErrorRecord():
                raise RowError(record.problem)
        return [], set()

    def _pair_texts(self, pair: PairRecord) -> list[MarkedText]:
        """Join a prompt and its completion without a chat template. An empty completion gives no text."""
        prompt = "\n\n".join(filter(None, (pair.system, pair.messages[0]["content"])))
        completion = pair.messages[-1]["content"]
        if not completion.strip():
            return []
        separator = self._separator
        if separator is None:
            separator = "" if prompt[-1:].isspace() or completion[:1].isspace() else "\n"
        return [self._plain_text([(prompt + separator, False), (completion, True)], add_eos=True)]

    def _plain_text(self, segments: list[tuple[str, bool]], add_eos: bool) -> MarkedText:
        """Join segments into a text with one BOS and one EOS, even if the data already has them."""
        if add_eos:
            last, is_target = segments[-1]
            while last.rstrip().endswith(self._eos):
                last = last.rstrip().removesuffix(self._eos)
            segments = [*segments[:-1], (last + self._eos, is_target)]
        segments = [(segments[0][0].removeprefix(self._bos), segments[0][1]), *segments[1:]]
        ends = accumulate(len(text) for text, _ in segments)
        spans = [
            (end - len(text), end)
            for (text, is_target), end in zip(segments, ends, strict=True)
            if is_target or self._train_on == "all"
        ]
        return MarkedText("".join(text for text, _ in segments), spans, bos_ids=self._bos_ids)

    def _tokenized(self, drafts: Iterator[_Draft]) -> Iterator[tuple[_Draft, list[Encoding]]]:
        """Tokenize in background threads, which run beside this one since the tokenizer releases the GIL."""
        running: deque[tuple[list[_Draft], Future[list[Encoding]]]] = deque()
        with ThreadPoolExecutor(_THREADS) as pool:
            while (batch := _next_batch(drafts)) or running:
                if batch:
                    texts = [text.text for draft in batch for text in draft.texts]
                    running.append((batch, pool.submit(self._tokenizer.backend.encode_batch, texts)))
                if not batch or len(running) > _THREADS:
                    done, future = running.popleft()
                    encodings = iter(future.result())
                    for draft in done:
                        yield draft, [next(encodings) for _ in draft.texts]

    def _blocks(self, passage: Passage, encoding: Encoding) -> Iterator[RenderedRow]:
        """Add a passage's tokens to those left from earlier passages, and yield each block that is full."""
        bos, ids = self._bos_ids, encoding.ids
        if skipped := len(passage.previous_character):
            ids = [token for token, (_, end) in zip(ids, encoding.offsets, strict=True) if end > skipped]
        elif bos and ids[:1] == bos:
            ids = ids[1:]
        self._leftover += ids
        if passage.is_last and not passage.text.rstrip().endswith(self._eos):
            self._leftover.append(self._settings.tokenizer.eos_token_id)
        size = self._max_length - len(bos)
        end = len(self._leftover) if passage.is_last else len(self._leftover) // size * size
        for start in range(0, end, size):
            self._block_count += 1
            block = np.array(bos + self._leftover[start : start + size], np.int32)
            draft = _Draft(Record(number=self._block_count), "text")
            yield self._finished(draft, [(block, np.ones(len(block), bool))])
        del self._leftover[:end]

    def _finished(self, draft: _Draft, sequences: list[Tokens]) -> RenderedRow:
        """Make the row for a tokenized draft, cut or dropped as `data.too_long` says."""
        record = draft.record
        length = max((len(ids) for ids, _ in sequences), default=0)
        for text in draft.texts:
            if text.characters_cut:  # that part was never tokenized, so its length is estimated
                length = max(length + length * text.characters_cut // len(text.text), self._max_length + 1)
        too_long = length > self._max_length
        if too_long and self._settings.too_long == "error":
            raise InputError(
                f"{record.place}: it has {length:,} tokens, and data.max_length is {self._max_length:,}. "
                'Raise it, or set data.too_long to "truncate" or "drop".'
            )
        examples = []
        for ids, is_target in sequences:
            is_target[:1] = False  # no token comes before the first, so nothing predicts it
            if is_target[: self._max_length].any():
                examples.append(Example(ids[: self._max_length], is_target[: self._max_length]))
        row = RenderedRow(
            number=record.number,
            examples=examples,
            style=draft.style,
            system=record.system if isinstance(record, ChatRecord) else None,
            uncut_length=length,
            changes=draft.changes | {TRUNCATED} if too_long else draft.changes,
            split_group=record.split_group if isinstance(record, ChatRecord) else None,
            held_out=isinstance(record, TokensRecord) and record.held_out,
        )
        if draft.problem:
            notice = record.notice if isinstance(record, ErrorRecord) else None
            return row._replace(dropped=UNREADABLE, error=f"{record.place}: {draft.problem}.", notice=notice)
        if isinstance(record, DroppedRecord):
            return row._replace(dropped=record.reason)
        if too_long and self._settings.too_long == "drop":
            return row._replace(examples=(), dropped="longer than max_length")
        if not examples:
            return row._replace(dropped="no target within max_length" if too_long else "no answer to train")
        return row


def _next_batch(drafts: Iterator[_Draft]) -> list[_Draft]:
    batch, size = [], 0
    for draft in drafts:
        batch.append(draft)
        size += 100 + sum(len(text.text) for text in draft.texts)  # 100, so that empty rows fill a batch too
        if isinstance(draft.record, TokensRecord):
            size += sum(len(ids) for ids, _ in draft.record.sequences)
        if size >= _BATCH_CHARACTERS:
            break
    return batch


def _check_unicode(text: str) -> None:
    """Refuse lone surrogates, which come from undecodable bytes or from a broken JSON escape."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError(
            "its text holds bytes or an escape that are no character. "
            "Correct it, or set data.encoding to the file's encoding"
        ) from None
