"""From records to examples: write each record as text, tokenize it, and fit it to `max_length`."""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, count
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from looptrain.config.schema import SourceSettings
from looptrain.data.example import Example
from looptrain.data.formats.records import (
    ChatRecord,
    DroppedRecord,
    ErrorRecord,
    PairRecord,
    PassageRecord,
    PreferenceRecord,
    Record,
    TextRecord,
    TokensRecord,
)
from looptrain.data.read.row import Notice, Passage, RowError
from looptrain.data.render.chat import ChatRenderer
from looptrain.data.render.digests import Digests, digests_of
from looptrain.data.render.offsets import Encoded
from looptrain.data.render.pairs import with_one_prompt
from looptrain.data.render.spans import MarkedText, SpanTokenizer, Tokens, added_bos
from looptrain.data.render.template import Template
from looptrain.data.render.terminators import ENDS_OF_TEXT, REMOVED_TERMINATOR, without_terminators
from looptrain.errors import InputError

TRUNCATED = "cut at max_length"
UNREADABLE = "could not be read or rendered"
_IN_BLOCKS = "longer than the model takes, so trained in blocks"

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
    block_length: int | None = None  # of plain text, where `max_length` is the model's limit and no setting
    stored_format: int | None = None  # of the run that needs the same tokens again

    @cached_property
    def span_tokenizer(self) -> SpanTokenizer:
        return SpanTokenizer(self.tokenizer, self.max_length)


class RenderedRow(NamedTuple):
    """One row's examples, with what happened to it. A dropped row has no examples and is only counted."""

    number: int
    examples: Sequence[Example] = ()
    style: Style | None = None  # how it was written out; None if it was dropped before that
    system: str | None = None
    tools: Sequence[dict[str, Any]] = ()
    variables: dict[str, Any] | None = None  # those that the chat template read
    uncut_length: int = 0  # in tokens
    changes: Set[str] = frozenset()
    dropped: str | None = None  # the reason
    error: str | None = None  # if it was skipped as a bad row: its place and its problem
    notice: Notice | None = None
    digests: Digests = Digests()
    held_out: bool = False
    row_json: str = ""


class PassageTokens(NamedTuple):
    """The tokens of a piece of a text file, which `Renderer.blocks` cuts into rows."""

    ids: NDArray[np.int32]
    is_last: bool


class _Draft(NamedTuple):
    """A record that has been written as text and is waiting to be tokenized."""

    record: Record
    style: Style | None
    texts: Sequence[MarkedText] = ()
    changes: Set[str] = frozenset()
    problem: str | None = None  # set if the row is broken and is being skipped


class Renderer:
    """Renders the records of one source. It is sent to the workers, so it keeps nothing of Transformers."""

    def __init__(self, settings: RenderSettings, source: SourceSettings) -> None:
        tokenizer = settings.tokenizer
        self._max_length, self._too_long = settings.max_length, settings.too_long
        self._is_models_limit = settings.block_length is not None
        self._block_length = settings.block_length or settings.max_length
        self._pairs_are_chats, self._by_prompt = settings.pairs_are_chats, source.split_by == "prompt"
        self._train_on, self._separator, self._bad_rows = source.train_on, source.separator, source.bad_rows
        # Tokenizing needs about 100 times a text's size in memory, so text far past max_length is cut first.
        self._max_characters = max(32 * self._max_length, 200_000)
        self._tokenizer = settings.span_tokenizer
        self._chats = ChatRenderer(
            tokenizer,
            settings.template,
            settings.added_tokens,
            self._tokenizer,
            self._max_length,
            settings.stored_format,
        )
        self._bos, self._eos, self._eos_id = added_bos(tokenizer), tokenizer.eos_token, tokenizer.eos_token_id
        self._bos_ids = [tokenizer.bos_token_id] if self._bos else []
        self._foreign_endings = tuple(end for end in ENDS_OF_TEXT if end not in settings.added_tokens)

    def render(self, records: Sequence[Record]) -> list[RenderedRow | PassageTokens]:
        """One result for each record, which depends on no other record."""
        return [
            self._pair(record)
            if isinstance(record, PreferenceRecord)
            else self._rendered(self._draft(record))
            for record in records
        ]

    def row(self, record: Record) -> RenderedRow:
        [row] = self.blocks(self.render([record]), limit=1)
        return row

    def blocks(
        self, rendered: Iterable[RenderedRow | PassageTokens], limit: int | None
    ) -> Iterator[RenderedRow]:
        """Cut text files into at most `limit` rows of one length. Other rows pass through."""
        size, numbers = self._block_length - len(self._bos_ids), count(1)
        left = np.empty(0, np.int32)  # the tokens that do not fill a block yet
        for item in rendered:
            if isinstance(item, RenderedRow):
                yield item
                continue
            left = np.concatenate([left, item.ids])
            end = len(left) if item.is_last else len(left) // size * size
            for start in range(0, end, size):
                block = np.insert(left[start : start + size], 0, self._bos_ids)
                draft = _Draft(Record(number=next(numbers)), "text")
                yield self._finished(draft, [(block, np.ones(len(block), bool))])
                if draft.record.number == limit:
                    return
            left = left[end:]

    def _pair(self, record: PreferenceRecord) -> RenderedRow:
        shared: dict[str, Any] = {"number": record.number, "place": record.place}
        chosen, rejected = (
            self.row(replace(side, changes=side.changes | record.changes, **shared))
            for side in (record.chosen, record.rejected)
        )
        row = chosen._replace(
            changes=chosen.changes | rejected.changes,
            uncut_length=max(chosen.uncut_length, rejected.uncut_length),
        )
        if failed := [side for side in (chosen, rejected) if side.dropped]:
            return row._replace(examples=(), dropped=failed[0].dropped, error=failed[0].error)
        examples, changes, dropped = with_one_prompt(
            chosen.examples, rejected.examples, TRUNCATED in row.changes
        )
        digests = digests_of(
            replace(record.chosen, split_group=record.split_group), examples, self._by_prompt
        )
        return row._replace(
            examples=examples, changes=row.changes | changes, dropped=dropped, digests=digests
        )

    def _rendered(self, draft: _Draft) -> RenderedRow | PassageTokens:
        record = draft.record
        if isinstance(record, TokensRecord):
            train_all = self._train_on == "all"
            sequences = [
                (np.array(ids, np.int32), np.array(is_target, bool) | train_all)
                for ids, is_target in record.sequences
            ]
            return self._finished(draft, sequences)
        encoded = [self._tokenizer.encode(text.text) for text in draft.texts]
        if isinstance(record, PassageRecord) and not draft.problem:
            return self._passage_tokens(record.passage, encoded[0])
        pairs = zip(draft.texts, encoded, strict=True)
        return self._finished(draft, [tokens for pair in pairs for tokens in self._tokenizer.tokens(*pair)])

    def _draft(self, record: Record) -> _Draft:
        if record.is_prompt and isinstance(record, ChatRecord):
            asked = [message | {"train": False} for message in record.messages]
            record = replace(record, messages=[*asked, {"role": "assistant", "content": "..."}])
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
        if not (isinstance(record, PassageRecord) or self._takes_blocks(style)):
            texts = [text.cut_to(self._max_characters) for text in texts]
        if record.side or record.row_json:  # any answer must find the same tokens before it
            texts = [replace(text, follows_prompt=True) for text in texts]
        return _Draft(record, style, texts, record.changes | changes)

    def _takes_blocks(self, style: Style | None) -> bool:
        """Whether a row that the model cannot take at once is trained in blocks, as a text file is."""
        return style == "text" and self._is_models_limit and self._too_long == "error"

    def _in_blocks(self, ids: NDArray[np.int32], is_target: NDArray[np.bool_]) -> list[Tokens]:
        bos, blocks = len(self._bos_ids), []
        for start in range(bos, len(ids), self._block_length - bos):
            places = np.r_[:bos, start : min(start + self._block_length - bos, len(ids))]
            blocks.append((ids[places], is_target[places]))
        return blocks

    def _style(self, record: Record) -> Style | None:
        match record:
            case PairRecord() if not self._pairs_are_chats:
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
        changes: set[str] = set()
        match record:
            case PairRecord() if style == "completion":
                return self._pair_texts(record, changes), changes
            case ChatRecord():
                texts, changes = self._chats.render(record, self._train_on)
                return [
                    _prefilled(text, record.prefill) for text in texts
                ] if record.prefill else texts, changes
            case TextRecord():
                return [self._plain_text(record.segments, record.add_eos, changes)], changes
            case PassageRecord():
                return [MarkedText(record.passage.previous_character + record.passage.text, [])], set()
            case ErrorRecord():
                raise RowError(record.problem)
        return [], set()

    def _pair_texts(self, pair: PairRecord, changes: set[str]) -> list[MarkedText]:
        """Join a prompt and its completion without a chat template. An empty completion gives no text."""
        prompt = "\n\n".join(filter(None, (pair.system, pair.messages[0]["content"])))
        completion = pair.messages[-1]["content"]
        if not completion.strip():
            return []
        separator = self._separator
        if separator is None:
            separator = "" if prompt[-1:].isspace() or completion[:1].isspace() else "\n"
        return [self._plain_text([(prompt + separator, False), (completion, True)], True, changes)]

    def _plain_text(self, segments: list[tuple[str, bool]], add_eos: bool, changes: set[str]) -> MarkedText:
        """Join segments into a text with one BOS and one EOS, even if the data already has them."""
        if add_eos:
            written, is_target = segments[-1]
            last = without_terminators(written, (self._eos,), self._foreign_endings, len(segments) > 1)
            if written[len(last) :].strip() not in ("", self._eos):
                changes.add(REMOVED_TERMINATOR)
            segments = [*segments[:-1], (last + self._eos, is_target)]
        segments = [(segments[0][0].removeprefix(self._bos), segments[0][1]), *segments[1:]]
        ends = accumulate(len(text) for text, _ in segments)
        spans = [
            (end - len(text), end)
            for (text, is_target), end in zip(segments, ends, strict=True)
            if is_target or self._train_on == "all"
        ]
        return MarkedText("".join(text for text, _ in segments), spans, bos_ids=self._bos_ids)

    def _passage_tokens(self, passage: Passage, encoded: Encoded) -> PassageTokens:
        ids = encoded.ids
        if skipped := len(passage.previous_character):
            ids = ids[encoded.ends > skipped]
        elif self._bos_ids and ids[:1].tolist() == self._bos_ids:
            ids = ids[1:]
        if passage.is_last and not passage.text.rstrip().endswith(self._eos):
            ids = np.insert(ids, len(ids), self._eos_id)
        return PassageTokens(ids, passage.is_last)

    def _finished(self, draft: _Draft, sequences: list[Tokens]) -> RenderedRow:
        """Make the row for a tokenized draft, cut or dropped as `data.too_long` says."""
        record = draft.record
        if self._takes_blocks(draft.style) and sequences and len(sequences[0][0]) > self._max_length:
            sequences = self._in_blocks(*sequences[0])
            draft = draft._replace(changes=draft.changes | {_IN_BLOCKS})
        length = max((len(ids) for ids, _ in sequences), default=0)
        for text in draft.texts:
            if text.characters_cut:  # that part was never tokenized, so its length is estimated
                length = max(length + length * text.characters_cut // len(text.text), self._max_length + 1)
        too_long = length > self._max_length
        if too_long and self._too_long == "error":
            limit, remedy = "data.max_length is", "Raise it"
            if self._is_models_limit:
                limit, remedy = "the model takes at most", "Choose a model that takes more"
            raise InputError(
                f"{record.place}: it has {length:,} tokens, and {limit} {self._max_length:,}. {remedy}, or "
                'set data.too_long = "drop" to leave such rows out. "truncate" cuts their ends off.'
            )
        examples = []
        for ids, is_target in sequences:
            is_target[:1] = False  # no token comes before the first, so nothing predicts it
            if is_target[: self._max_length].any():
                examples.append(
                    Example(ids[: self._max_length], is_target[: self._max_length], side=record.side)
                )
        row = RenderedRow(
            number=record.number,
            examples=examples,
            style=draft.style,
            system=record.system if isinstance(record, ChatRecord) else None,
            tools=record.tools if isinstance(record, ChatRecord) else (),
            uncut_length=length,
            changes=draft.changes | {TRUNCATED} if too_long else draft.changes,
            variables=self._chats.variables_of(record) if isinstance(record, ChatRecord) else None,
            digests=digests_of(record, examples, self._by_prompt) if examples else Digests(),
            held_out=isinstance(record, TokensRecord) and record.held_out,
            row_json=record.row_json,
        )
        if draft.problem:
            notice = record.notice if isinstance(record, ErrorRecord) else None
            return row._replace(dropped=UNREADABLE, error=f"{record.place}: {draft.problem}.", notice=notice)
        if isinstance(record, DroppedRecord):
            return row._replace(dropped=record.reason)
        if too_long and self._too_long == "drop":
            return row._replace(examples=(), dropped="longer than max_length")
        if not examples:
            return row._replace(dropped="no target within max_length" if too_long else "no answer to train")
        return row


def _prefilled(text: MarkedText, prefill: str) -> MarkedText:
    """The text with the start of its only answer put before that answer's span."""
    [(start, end)] = text.spans
    if text.text[:start].rstrip().endswith("<think>") and prefill.startswith("<think>"):
        prefill = prefill.removeprefix("<think>").lstrip("\n")  # the template has opened the reasoning
    whole = text.text[:start] + prefill + text.text[start:]
    return replace(text, text=whole, spans=[(start + len(prefill), end + len(prefill))])


def _check_unicode(text: str) -> None:
    """Refuse lone surrogates, which come from undecodable bytes or from a broken JSON escape."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError(
            "its text holds bytes or an escape that are no character. "
            "Correct it, or set data.encoding to the file's encoding"
        ) from None
