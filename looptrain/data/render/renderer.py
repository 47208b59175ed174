"""From records to examples: write each record as text, tokenize it, and fit it to `max_length`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from looptrain.config.schema import SourceSettings
from looptrain.data.example import Example, PlacedImage, PlacedImages, Side, common_length, images_within
from looptrain.data.formats.images import references_of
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
from looptrain.data.read.row import Passage, RowError
from looptrain.data.render.chat import ChatRenderer
from looptrain.data.render.rows import Change, Dropped, RenderedRow, Style, digests_of
from looptrain.data.render.spans import MarkedText, Span, Tokens
from looptrain.data.render.tokenizer import ENDS_OF_TEXT, RenderSettings, added_bos, without_end_tokens
from looptrain.errors import InputError
from looptrain.storage.tables import as_json

_MOST_PROMPT_TOKENS_TRAINED = 8  # in a preference pair; more might reach into the user's text


class PassageTokens(NamedTuple):
    """The tokens of a piece of a text file, which `Renderer.blocks` cuts into rows."""

    ids: NDArray[np.int32]
    is_last: bool


@dataclass
class Blocks:
    """How far `Renderer.blocks` has come."""

    count: int = 0
    left: list[int] = field(default_factory=list)  # the tokens that do not fill a block yet


class Renderer:
    """Renders the records of one source. It is sent to the workers, so it keeps nothing of Transformers.

    A prompt's last tokens can depend on how its answer starts. So a record without an answer is rendered as
    if `answer_start` followed, and its example ends before that. Stored GRPO runs need the default.
    """

    def __init__(self, settings: RenderSettings, source: SourceSettings, answer_start: str = "...") -> None:
        tokenizer = settings.tokenizer
        self._max_length, self._too_long = settings.max_length, settings.too_long
        self._is_models_limit = settings.block_length is not None
        self._block_length = settings.block_length or settings.max_length
        self._pairs_are_chats, self._by_prompt = settings.pairs_are_chats, source.split_by == "prompt"
        self._train_on, self._separator, self._bad_rows = source.train_on, source.separator, source.bad_rows
        self._tokenizer, self._template = settings.span_tokenizer, settings.template
        self._chats, self._answer_start = ChatRenderer(settings, source.train_on), answer_start
        self._bos, self._eos, self._eos_id = added_bos(tokenizer), tokenizer.eos_token, tokenizer.eos_token_id
        self._placeholder_id = settings.processor.placeholder_id if settings.processor else None
        self._tools = settings.tools
        self._bos_ids = [tokenizer.bos_token_id] if self._bos else []
        self._foreign_endings = tuple(end for end in ENDS_OF_TEXT if end not in settings.added_tokens)

    def render(self, record: Record) -> RenderedRow | PassageTokens:
        """Render one record, independently of all others. A broken one follows `data.bad_rows`."""
        try:
            return self._passage(record.passage) if isinstance(record, PassageRecord) else self.row(record)
        except RowError as error:
            problem = f"{record.place}: {error}."
            if self._bad_rows == "error":
                raise InputError(f'{problem} To leave such rows out, set data.bad_rows = "skip".') from None
            return self._empty_row(record)._replace(
                dropped=Dropped.UNREADABLE, error=problem, notice=error.notice
            )

    def row(self, record: Record) -> RenderedRow:
        """Render any record but a passage. Raises RowError if it is broken."""
        match record:
            case ErrorRecord():
                raise RowError(record.problem, record.notice)
            case DroppedRecord():
                return RenderedRow(record.number, dropped=record.reason)
            case Record(weight=0):
                return RenderedRow(record.number, dropped=Dropped.NO_WEIGHT)
            case PreferenceRecord():
                return self._pair(record)
            case TextRecord() | TokensRecord() if self._tools is not None:
                raise RowError("an episode needs a prompt or messages, and not plain text or tokens")
            case ChatRecord(is_prompt=True):
                record = record if self._tools is None else _for_episodes(record, self._tools)
                asked = [message | {"train": False} for message in record.messages]
                answer = {"role": "assistant", "content": self._answer_start}
                return _without_answer(self._single(replace(record, messages=[*asked, answer])))
            case TokensRecord(is_prompt=True, sequences=[(ids, weights)]) if ids and not any(weights):
                answered = replace(record, sequences=[([*ids, self._eos_id], [*weights, 1])])
                return _without_answer(self._single(answered))
        return self._single(record)

    def blocks(
        self, rendered: Iterable[RenderedRow | PassageTokens], limit: int | None, done: Blocks
    ) -> Iterator[RenderedRow]:
        """Cut text files into at most `limit` rows of one length. Other rows pass through."""
        size = self._block_length - len(self._bos_ids)
        for item in rendered:
            if isinstance(item, RenderedRow):
                yield item
                continue
            left = np.concatenate([np.array(done.left, np.int32), item.ids])
            end = len(left) if item.is_last else len(left) // size * size
            for start in range(0, end, size):
                block = np.insert(left[start : start + size], 0, self._bos_ids)
                done.count += 1
                row = RenderedRow(done.count, "text", uncut_length=len(block))
                yield self._fitted(row, Record(), [(block, np.ones(len(block), np.float32))])
                if row.number == limit:
                    return
            done.left = left[end:].tolist()

    def _empty_row(self, record: Record) -> RenderedRow:
        """A RenderedRow with only the fields that are known before rendering."""
        style: Style
        match record:
            case PreferenceRecord():
                return self._empty_row(record.chosen)._replace(number=record.number)
            case ChatRecord():
                style = (
                    "completion" if isinstance(record, PairRecord) and not self._pairs_are_chats else "chat"
                )
                variables = self._template.variables_with(record.template_kwargs)
                return RenderedRow(record.number, style, (), record.system, record.tools, variables)
            case TextRecord():
                starts_with_target = record.segments[0][1]
                return RenderedRow(record.number, "text" if starts_with_target else "completion")
            case TokensRecord():
                return RenderedRow(record.number, "tokenized", held_out=record.held_out)
        return RenderedRow(record.number)

    def _single(self, record: Record) -> RenderedRow:
        """Render a record that is not a preference pair."""
        row, changes = self._empty_row(record), set(record.changes)
        texts = self._texts(record, row.style, changes)
        for text in texts:
            _check_unicode(text.text)
        # Plain text that the model cannot take at once is trained in blocks, as a text file is.
        takes_blocks = row.style == "text" and self._is_models_limit and self._too_long == "error"
        if not takes_blocks:  # tokenizing needs about 100 times a text's size in memory
            texts = [text.cut_to(max(32 * self._max_length, 200_000)) for text in texts]
        if record.side or record.row_json:  # every answer to this prompt must follow the same tokens
            texts = [replace(text, follows_prompt=True) for text in texts]
        sequences = [tokens for text in texts for tokens in self._tokenizer.tokens(text)]
        for ids, own in record.sequences if isinstance(record, TokensRecord) else ():
            weights = np.array(own, np.float32)
            if self._train_on == "all":
                weights[weights == 0] = 1
            sequences.append((np.array(ids, np.int32), weights))
        if takes_blocks and len(sequences[0][0]) > self._max_length:
            sequences = self._in_blocks(*sequences[0])
            changes.add(Change.IN_BLOCKS)
        length = max((len(ids) for ids, _ in sequences), default=0)
        for text in texts:
            if text.characters_cut:  # that part was never tokenized, so its length is estimated
                length = max(length + length * text.characters_cut // len(text.text), self._max_length + 1)
        return self._fitted(row._replace(changes=changes, uncut_length=length), record, sequences)

    def _fitted(self, row: RenderedRow, record: Record, sequences: list[Tokens]) -> RenderedRow:
        """Give the row its examples, cut or dropped as `data.too_long` says."""
        is_too_long = row.uncut_length > self._max_length
        if is_too_long and self._too_long == "error":
            limit, remedy = "data.max_length is", "Raise it"
            if self._is_models_limit:
                limit, remedy = "the model takes at most", "Choose a model that takes more"
            raise InputError(
                f"{record.place}: it has {row.uncut_length:,} tokens, and {limit} {self._max_length:,}. "
                f'{remedy}, or set data.too_long = "drop" to leave such rows out. '
                '"truncate" cuts their ends off.'
            )
        if is_too_long and self._too_long == "drop":
            return row._replace(dropped=Dropped.TOO_LONG)
        if is_too_long:
            row = row._replace(changes=row.changes | {Change.TRUNCATED})
        examples = []
        for ids, weights in sequences:
            placed = self._placed_images(record, ids)
            # A row is never cut inside an image, but before it.
            end = min([self._max_length, *(each.start for each in placed if each.end > self._max_length)])
            weights = weights[:end]
            for each in placed:  # the token after an image closes it, and is the processor's too
                weights[each.start : each.end + 1] = 0
            if record.weight != 1:
                weights *= record.weight
            weights[:1] = 0  # no token comes before the first, so nothing predicts it
            if np.count_nonzero(weights):
                examples.append(_example(ids[:end], weights, record.side, images_within(placed, end)))
        if not examples:
            return row._replace(dropped=Dropped.ANSWER_CUT_OFF if is_too_long else Dropped.NO_ANSWER)
        digests = digests_of(record, examples, self._by_prompt)
        return row._replace(examples=examples, digests=digests, row_json=record.row_json)

    def _placed_images(self, record: Record, ids: NDArray[np.int32]) -> PlacedImages:
        """Where the record's images are in one of its sequences, which may have only the first ones."""
        if not isinstance(record, ChatRecord) or not record.images:
            return ()
        placed, left = [], np.flatnonzero(ids == self._placeholder_id).tolist()
        for image, _ in map(record.images.__getitem__, references_of(record.messages)):
            own, left = left[: image.tokens], left[image.tokens :]
            if len(own) == image.tokens:
                placed.append(PlacedImage(image, own[0], own[-1] + 1))
            elif own and len(ids) <= self._max_length:  # a longer text was cut before it was tokenized
                raise RowError("the tokenizer and the processor disagree on its image. Fetch the model again")
        return tuple(placed)

    def _pair(self, record: PreferenceRecord) -> RenderedRow:
        """Render both sides, and make sure that they differ in their answers and in nothing else."""
        chosen, rejected = (
            self.row(replace(side, number=record.number, place=record.place, weight=record.weight))
            for side in (record.chosen, record.rejected)
        )
        changes = {*record.changes, *chosen.changes, *rejected.changes}
        row = chosen._replace(changes=changes, uncut_length=max(chosen.uncut_length, rejected.uncut_length))
        if reason := chosen.dropped or rejected.dropped:
            return row._replace(dropped=reason)
        if _contents(chosen.examples) == _contents(rejected.examples):
            was_cut = Change.TRUNCATED in changes
            return row._replace(dropped=Dropped.SAME_ANSWERS_ONCE_CUT if was_cut else Dropped.SAME_ANSWERS)
        examples, firsts = [*chosen.examples, *rejected.examples], (0, len(chosen.examples))
        prompts = [examples[at].content_ids[: examples[at].first_target] for at in firsts]
        shared = common_length(*prompts)
        unshared = max(map(len, prompts)) - shared
        if not shared or unshared > _MOST_PROMPT_TOKENS_TRAINED:
            return row._replace(dropped=Dropped.DIFFERENT_PROMPTS)
        if unshared:  # as when only one side has reasoning, and the other's prompt has an empty <think> block
            changes.add(Change.PROMPT_END_TRAINED)
            for at in firsts:
                weights, start = examples[at].token_weights, examples[at].first_target
                weights[shared:start] = weights[start]
                examples[at] = _example(
                    examples[at].input_ids, weights, examples[at].side, examples[at].images
                )
        digests = digests_of(
            replace(record.chosen, split_group=record.split_group), examples, self._by_prompt
        )
        return row._replace(examples=examples, digests=digests)

    def _texts(self, record: Record, style: Style | None, changes: set[str]) -> list[MarkedText]:
        """Write a record as text. A tokenized one has none."""
        match record:
            case PairRecord(messages=[question, *_, answer]) if style == "completion":
                prompt, completion = (
                    "\n\n".join(filter(None, (record.system, question["content"]))),
                    answer["content"],
                )
                if not completion.strip():
                    return []
                if (separator := self._separator) is None:
                    separator = "" if prompt[-1:].isspace() or completion[:1].isspace() else "\n"
                segments = [(prompt + separator, 0), (completion, answer.get("weight", 1))]
                return [self._plain_text(segments, True, changes)]
            case ChatRecord():
                texts, made = self._chats.render(record)
                changes |= made
                return [_prefilled(text, record.prefill) for text in texts] if record.prefill else texts
            case TextRecord():
                return [self._plain_text(record.segments, record.add_eos, changes)]
        return []

    def _plain_text(
        self, segments: Sequence[tuple[str, float]], add_eos: bool, changes: set[str]
    ) -> MarkedText:
        """Join weighted segments into a text with one BOS and one EOS, even if the data already has them."""
        pieces = [text for text, _ in segments]
        if add_eos:
            last = without_end_tokens(pieces[-1], (self._eos,), self._foreign_endings, len(pieces) > 1)
            if pieces[-1][len(last) :].strip() not in ("", self._eos):
                changes.add(Change.END_TOKEN_REMOVED)
            pieces[-1] = last + self._eos
        pieces[0] = pieces[0].removeprefix(self._bos)
        spans, start = [], 0
        for piece, (_, weight) in zip(pieces, segments, strict=True):
            if weight or self._train_on == "all":
                spans.append(Span(start, start + len(piece), weight or 1))
            start += len(piece)
        return MarkedText("".join(pieces), spans, bos_ids=self._bos_ids)

    def _passage(self, passage: Passage) -> PassageTokens:
        _check_unicode(text := passage.previous_character + passage.text)
        ids, _, ends = self._tokenizer.encode(text)
        if skipped := len(passage.previous_character):
            ids = ids[ends > skipped]
        elif self._bos_ids and ids[:1].tolist() == self._bos_ids:
            ids = ids[1:]
        if passage.is_last and not passage.text.rstrip().endswith(self._eos):
            ids = np.insert(ids, len(ids), self._eos_id)
        return PassageTokens(ids, passage.is_last)

    def _in_blocks(self, ids: NDArray[np.int32], weights: NDArray[np.float32]) -> list[Tokens]:
        bos, blocks = len(self._bos_ids), []
        for start in range(bos, len(ids), self._block_length - bos):
            places = np.r_[:bos, start : min(start + self._block_length - bos, len(ids))]
            blocks.append((ids[places], weights[places]))
        return blocks


def _for_episodes(chat: ChatRecord, tools: list[dict[str, Any]]) -> ChatRecord:
    """The chat with the method's tools. Its row keeps all that is needed to render it again."""
    kept = {
        name: getattr(chat, name)
        for name in ("messages", "system", "documents", "template_kwargs", "prefill")
    }
    kept["images"] = {digest: text for digest, (_, text) in chat.images.items()}
    changes = {*chat.changes, Change.TOOLS_REPLACED} if chat.tools and chat.tools != tools else chat.changes
    return replace(
        chat, tools=tools, changes=changes, row_json=as_json(json.loads(chat.row_json) | {"chat": kept})
    )


def chat_of(row: Example) -> ChatRecord:
    """The chat that an agent's row was rendered from, without its tools."""
    kept = json.loads(row.row_json)["chat"]
    images = {each.image.digest: (each.image, kept["images"][each.image.digest]) for each in row.images}
    return ChatRecord(**kept | {"images": images})


def _example(
    ids: NDArray[np.int32], token_weights: NDArray[np.float32], side: Side | None, images: PlacedImages
) -> Example:
    is_target = token_weights > 0
    weights = token_weights[is_target]
    own_weights = weights if np.count_nonzero(weights != 1) else None
    return Example(ids, is_target, side=side, weights=own_weights, images=images)


def _without_answer(row: RenderedRow) -> RenderedRow:
    """The row with only its prompt. Its hashes stay the same, since stored runs' fingerprints use them."""
    prompts = []
    for each in row.examples:
        ids, weights = each.input_ids[: each.first_target], None if each.weights is None else each.weights[:1]
        prompts.append(replace(each, input_ids=ids, is_target=np.zeros(len(ids), bool), weights=weights))
    return row._replace(examples=prompts)


def _contents(examples: Sequence[Example]) -> list[bytes]:
    return [each.content_ids.tobytes() for each in examples]


def _prefilled(text: MarkedText, prefill: str) -> MarkedText:
    """Insert the start of the text's only answer, as a part of its prompt."""
    [(start, end, weight)] = text.spans
    if text.text[:start].rstrip().endswith("<think>") and prefill.startswith("<think>"):
        prefill = prefill.removeprefix("<think>").lstrip("\n")  # the template has opened the reasoning
    whole = text.text[:start] + prefill + text.text[start:]
    return replace(text, text=whole, spans=[Span(start + len(prefill), end + len(prefill), weight)])


def _check_unicode(text: str) -> None:
    """Refuse lone surrogates, which come from undecodable bytes or from a broken JSON escape."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError(
            "its text has bytes or an escape that stand for no character. "
            "Correct it, or set data.encoding to the file's encoding"
        ) from None
