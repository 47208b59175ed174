"""From records to examples: lay each out as text, tokenize it, and fit it to max_length."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from tokenizers import Encoding

from looptrain.config.schema import Config, SourceConfig
from looptrain.data.example import Example
from looptrain.data.records import Record, RowError
from looptrain.data.render.chat import ChatRenderer, Text
from looptrain.data.render.template import Template
from looptrain.data.render.tokenizer import SpanTokenizer, Tokens, added_bos
from looptrain.data.report import TRUNCATED, UNREADABLE
from looptrain.data.store.cache import Facts, Tokenized
from looptrain.errors import InputError

_BATCH_CHARACTERS = 100_000
_THREADS = min(os.cpu_count() or 1, 8)

Draft = tuple[Record, list[Text]]


@dataclass(frozen=True)
class Rendering:
    """What all sources are rendered with."""

    config: Config
    tokenizer: Any
    template: Template
    pairs_are_chats: bool
    max_length: int


class Renderer:
    def __init__(self, rendering: Rendering, source: SourceConfig, facts: Facts) -> None:
        tokenizer = rendering.tokenizer
        self._rendering, self._source, self._facts = rendering, source, facts
        self._max_length, self._too_long = rendering.max_length, rendering.config.data.too_long
        # Tokenizing takes a hundred times a text's size in memory, so what lies far past the cut is left out.
        self._max_characters = max(32 * self._max_length, 200_000)
        self._chats = ChatRenderer(
            tokenizer, rendering.template, rendering.config.model.added_tokens, self._max_length
        )
        self._tokenizer = SpanTokenizer(tokenizer)
        self._bos, self._eos = added_bos(tokenizer), tokenizer.eos_token
        self._bos_ids = [tokenizer.bos_token_id] if self._bos else []
        self._document: list[int] = []  # the tokens of a text file that do not fill a block yet
        self._blocks = 0

    def rows(self, records: Iterator[Record]) -> Iterator[Tokenized]:
        for (record, texts), encodings in self._encoded(map(self._draft, records)):
            if record.passage and texts:
                yield from self._cut_blocks(record, next(encodings))
                continue
            sequences = [part for text in texts for part in self._tokenizer.tokens(text, next(encodings))]
            for ids, is_target in record.tokens:
                sequences.append(
                    (np.array(ids, np.int32), np.array(is_target, bool) | (self._source.train_on == "all"))
                )
            yield self._fitted(record, sequences, texts)

    def _encoded(self, drafts: Iterator[Draft]) -> Iterator[tuple[Draft, Iterator[Encoding]]]:
        """The tokenizer works without Python's lock, so threads tokenize while this one reads and renders."""
        running: deque[tuple[list[Draft], Future[list[Encoding]]]] = deque()
        with ThreadPoolExecutor(_THREADS) as pool:
            while (batch := _next_batch(drafts)) or running:
                if batch:
                    texts = [text.text for _, texts in batch for text in texts]
                    running.append((batch, pool.submit(self._tokenizer.backend.encode_batch, texts)))
                if not batch or len(running) > _THREADS:
                    done, future = running.popleft()
                    encodings = iter(future.result())
                    yield from ((draft, encodings) for draft in done)

    def _draft(self, record: Record) -> Draft:
        try:
            if record.error:
                raise RowError(record.error)
            texts = [] if record.dropped else self._texts(record)
            for text in texts:
                _check_unicode(text.text)
                if not record.passage:
                    text.characters_cut = max(len(text.text) - self._max_characters, 0)
                    text.text = text.text[: self._max_characters]
            return record, texts
        except RowError as error:
            if self._source.bad_rows == "error":
                raise InputError(
                    f'{record.place}: {error}. To leave such rows out, set data.bad_rows = "skip".'
                ) from None
            self._facts.first_error = self._facts.first_error or f"{record.place}: {error}."
            return Record(record.number, dropped=UNREADABLE), []

    def _texts(self, record: Record) -> list[Text]:
        if record.tokens:
            self._note("tokenized")
            return []
        if record.passage:
            self._note("text")
            return [Text(record.passage.lead + record.passage.text, [])]
        if not record.messages:
            self._note("text" if record.segments[0][1] else "completion")
            return [self._joined(record.segments, record.add_eos)]
        prompt, answer = record.messages[0], record.messages[-1]
        is_plain = record.is_pair and answer.keys().isdisjoint(("reasoning", "tool_calls"))
        if self._rendering.pairs_are_chats or not is_plain:
            self._note("chat", record.system)
            return self._chats.render(record, self._source.train_on)
        self._note("completion", record.system)
        head, tail = "\n\n".join(filter(None, (record.system, prompt["content"]))), answer["content"]
        separator = self._source.separator
        if separator is None:
            separator = "" if head[-1:].isspace() or tail[:1].isspace() else "\n"
        return [self._joined([(head + separator, False), (tail, True)], True)] if tail.strip() else []

    def _note(self, style: str, system: str | None = None) -> None:
        facts = self._facts
        if style not in facts.styles:
            facts.styles.append(style)
        if style in ("chat", "completion") and system not in facts.systems and len(facts.systems) < 2:
            facts.systems.append(system)

    def _joined(self, segments: list[tuple[str, bool]], add_eos: bool) -> Text:
        """Plain text with one BOS and one EOS, whether or not the data brought its own."""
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
            if is_target or self._source.train_on == "all"
        ]
        return Text("".join(text for text, _ in segments), spans, bos=self._bos_ids)

    def _cut_blocks(self, record: Record, encoding: Encoding) -> Iterator[Tokenized]:
        assert record.passage
        bos, lead = self._bos_ids, len(record.passage.lead)
        ids = [
            token
            for token, (_, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if end > lead or not lead
        ]
        self._document += ids[1:] if not lead and ids[:1] == bos and bos else ids
        if record.passage.is_last and not record.passage.text.rstrip().endswith(self._eos):
            self._document.append(self._rendering.tokenizer.eos_token_id)
        size = self._max_length - len(bos)
        end = len(self._document) if record.passage.is_last else len(self._document) // size * size
        for start in range(0, end, size):
            self._blocks += 1
            block = np.array(bos + self._document[start : start + size], np.int32)
            yield self._fitted(Record(self._blocks), [(block, np.ones(len(block), bool))], [])
        del self._document[:end]

    def _fitted(self, record: Record, sequences: list[Tokens], texts: list[Text]) -> Tokenized:
        length = max((len(ids) for ids, _ in sequences), default=0)
        for text in (text for text in texts if text.characters_cut):  # its length is an estimate
            length = max(length + length * text.characters_cut // len(text.text), self._max_length + 1)
        row = Tokenized(
            record.number, [], length, record.dropped, record.changes, record.group, record.held_out
        )
        too_long = length > self._max_length
        if too_long and self._too_long == "error":
            raise InputError(
                f"{record.place}: it has {length:,} tokens, and data.max_length is {self._max_length:,}. "
                'Raise it, or set data.too_long to "truncate" or "drop".'
            )
        if too_long and self._too_long == "drop":
            row.dropped = "longer than max_length"
            return row
        for ids, is_target in sequences:
            is_target[:1] = False
            if is_target[: self._max_length].any():
                row.examples.append(Example(ids[: self._max_length], is_target[: self._max_length]))
        if too_long:
            record.changes.add(TRUNCATED)
        if not row.examples and not row.dropped:
            row.dropped = "no target within max_length" if too_long else "no answer to train"
        return row


def _next_batch(drafts: Iterator[Draft]) -> list[Draft]:
    batch, size = [], 0
    for record, texts in drafts:
        batch.append((record, texts))
        size += 100 + sum(len(text.text) for text in texts) + sum(len(ids) for ids, _ in record.tokens)
        if size >= _BATCH_CHARACTERS:
            break
    return batch


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError("its text holds bytes or an escape that are no character. Save it as UTF-8") from None
