"""An example: one tokenized sequence, and which of its tokens are trained."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

IGNORED = -100  # the label of a token that is not a target, as in Transformers
Side = Literal["chosen", "rejected"]  # which answer of a pair; a KTO answer labelled good is chosen
Tokens = Sequence[int] | NDArray[np.integer]


@dataclass(frozen=True)
class Image:
    """An image file that has been read and checked."""

    digest: str  # a hash of the file's content
    path: str
    width: int
    height: int
    tokens: int  # its placeholders: the tokens whose embeddings its features replace

    @property
    def key(self) -> int:
        """Its hash as a negative number, which no token id equals."""
        return -1 - int(self.digest[:15], 16)

    @property
    def longer_side(self) -> int:
        return max(self.width, self.height)


@dataclass(frozen=True)
class PlacedImage:
    """An image in a sequence. Other tokens may lie between its placeholders, such as the names of tiles."""

    image: Image
    start: int  # its first placeholder
    end: int  # one past its last

    def placeholders(self, input_ids: Tokens) -> NDArray[np.int64]:
        return self.start + np.flatnonzero(np.equal(input_ids[self.start : self.end], input_ids[self.start]))


PlacedImages = tuple[PlacedImage, ...]


@dataclass(frozen=True, eq=False)
class Example:
    """One sequence. Its first token is never a target.

    An example with no target at all is a prompt, whose answer the model will sample: see `with_answer`.
    """

    input_ids: NDArray[np.int32]
    is_target: NDArray[np.bool_]
    source: int = 0  # an index into the run's source names
    row: int = 0  # the row's number in its source, from 1
    extras: Mapping[str, Any] = field(default_factory=dict)  # a method's own numbers, such as an advantage
    side: Side | None = None
    continues: bool = False  # it belongs to the same row as the example before it
    # Each target's weight in the loss, above 0, or None if all are 1. A prompt has one, for its whole answer.
    weights: NDArray[np.float32] | None = None
    row_json: str = ""  # the row's columns, prompt and reference answer, for reward functions
    images: PlacedImages = ()  # in the order of their places; no token of an image is a target

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.is_target))

    @property
    def first_target(self) -> int:
        """The position of the first target, or the length if there is none."""
        return int(self.is_target.argmax()) or len(self)

    @property
    def labels(self) -> NDArray[np.int64]:
        return np.where(self.is_target, self.input_ids, IGNORED).astype(np.int64)

    @property
    def token_weights(self) -> NDArray[np.float32]:
        """Each token's weight in the loss, which is 0 where it is not a target."""
        weights = np.zeros(len(self), np.float32)
        weights[self.is_target] = 1 if self.weights is None else self.weights
        return weights

    @property
    def weight(self) -> float:
        """The example's weight as one number: the mean over its targets."""
        return 1.0 if self.weights is None else float(self.weights.mean(dtype=np.float64))

    @property
    def total_weight(self) -> float:
        """The sum of its targets' weights."""
        return self.weight * self.targets

    @property
    def answer_spans(self) -> list[tuple[int, int]]:
        """The start and end of each answer. A prompt has an empty one at its end.

        In plain text every token is a target, so there the second half counts as the answer.
        """
        edges = np.flatnonzero(np.diff(np.r_[False, self.is_target, False])).reshape(-1, 2).tolist()
        spans = [(start if start > 1 else max(1, end // 2), end) for start, end in edges]
        return spans or [(len(self), len(self))]

    @property
    def prompt(self) -> NDArray[np.int32]:
        """The tokens before the last answer."""
        return self.input_ids[: self.answer_spans[-1][0]]

    def with_answer(self, answer: Sequence[int] | NDArray[np.int32]) -> "Example":
        """The prompt followed by these tokens, which are the only targets and get the answer's weight."""
        prompt = self.prompt
        return replace(
            self,
            input_ids=np.concatenate([prompt, np.array(answer, np.int32)]),
            is_target=np.arange(len(prompt) + len(answer)) >= len(prompt),
            weights=None if self.weights is None else np.full(len(answer), self.weights[-1]),
            images=images_within(self.images, len(prompt)),
        )

    @property
    def content_ids(self) -> NDArray[np.integer]:
        return content_ids(self.input_ids, self.images)

    @property
    def key(self) -> int:
        """`content_hash` of this example, as the signed number that reference.safetensors stores."""
        return int(np.uint64(content_hash([self])).astype(np.int64))


def content_ids(input_ids: Tokens, images: PlacedImages) -> NDArray[np.integer]:
    """One number per token that identifies the model's input there: the token's id, or its image's key.

    Whatever compares sequences compares these. Two sequences then share all of an image, or none of it.
    """
    ids = np.array(input_ids, "<i8") if images else np.asarray(input_ids, "<i4")
    for each in images:
        ids[each.start : each.end] = each.image.key
    return ids


def images_within(images: PlacedImages, length: int) -> PlacedImages:
    return tuple(each for each in images if each.end <= length)


def images_from_json(stored: Iterable[Mapping[str, Any]]) -> PlacedImages:
    return tuple(PlacedImage(Image(**each["image"]), each["start"], each["end"]) for each in stored)


def without_targets(input_ids: Tokens, images: PlacedImages) -> Example:
    """An example that is only read, as a prompt is."""
    return Example(np.array(input_ids, np.int32), np.zeros(len(input_ids), bool), images=images)


def abridged(input_ids: Tokens, images: PlacedImages) -> list[int]:
    """The tokens with only one placeholder for each image, for showing them as text."""
    ids = np.asarray(input_ids).tolist()
    for each in reversed(images):
        del ids[each.start + 1 : each.end]
    return list(ids)


def common_length(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
    """The length of the prefix that two sequences share."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def content_hash(examples: Iterable[Example]) -> int:
    """A hash of the examples' tokens, images and targets. It ignores their weights."""
    return short_hash(b"".join(each.content_ids.tobytes() + each.is_target.tobytes() for each in examples))


def short_hash(data: bytes) -> int:
    """A 64-bit hash. It must never change, since stored runs hold its values and the split depends on it."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")
