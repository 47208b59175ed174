"""Making answers obey a JSON schema. llguidance says which tokens may come next."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import llguidance.hf
import numpy as np
import torch
import torch.nn.functional as F
from llguidance import LLMatcher
from numpy.typing import NDArray
from torch import Tensor

from looptrain.errors import InputError, cause_of

Schema = dict[str, Any]
# Enough to indent, and limited, since a model that is unsure can write white space for ever.
_OPTIONS = {"whitespace_pattern": r"[ \n\t]{1,24}"}


def read_schema(given: Mapping[str, Any] | str | os.PathLike[str]) -> Schema:
    """A checked schema, from a dict or a JSON file. It may be wrapped as in OpenAI's `response_format`."""
    name = "the schema" if isinstance(given, Mapping) else f"--schema {given}"
    try:
        schema = given if isinstance(given, Mapping) else json.loads(Path(given).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{name}: {cause_of(error)}. Name a file that holds a JSON schema.") from None
    for wrapper in "json_schema", "schema":
        if isinstance(schema, Mapping) and isinstance(schema.get(wrapper), Mapping):
            schema = schema[wrapper]
    kinds = {"type", "properties", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
    if not isinstance(schema, Mapping) or kinds.isdisjoint(schema):
        raise InputError(f'{name} is no JSON schema. Write it as {{"type": "object", "properties": ...}}.')
    if problem := LLMatcher.validate_grammar(_grammar(dict(schema))):
        cause = problem.splitlines()[0].rpartition("JSON schema: ")[2]
        raise InputError(f"{name} cannot be enforced: {cause}. Change or remove that.")
    return dict(schema)


def _grammar(schema: Schema) -> str:
    # Many templates and tokenizers put white space before an answer.
    return f"start: /[ \\n]{{0,2}}/ value\nvalue: %json {json.dumps({'x-guidance': _OPTIONS} | schema)}"


class Guide:
    """Follows one answer through the schema. `copy` gives the guide for another answer."""

    def __init__(self, matcher: LLMatcher, stop_ids: Sequence[int]) -> None:
        self._start, self._stop_ids = matcher, stop_ids
        self._matcher: LLMatcher | None = None
        self._seen = 0

    @classmethod
    def of(cls, schema: Schema, tokenizer: Any, vocabulary_size: int, stop_ids: list[int]) -> "Guide":
        try:
            tokens = llguidance.hf.from_tokenizer(tokenizer, max(vocabulary_size, len(tokenizer)), stop_ids)
        except ValueError as error:
            raise InputError(f"This model's tokenizer cannot follow a schema: {error}.") from None
        return cls(LLMatcher(tokens, _grammar(schema), log_level=0), stop_ids)

    def copy(self) -> "Guide":
        return Guide(self._start, self._stop_ids)

    def allowed(self, answer: Sequence[int]) -> NDArray[np.uint8]:
        """A bit for each token of the vocabulary: whether it may follow the answer so far."""
        if not (answer and self._matcher):  # an answer begins again after memory ran out
            self._matcher, self._seen = self._start.deep_copy(), 0
        self._matcher.consume_tokens([each for each in answer[self._seen :] if each not in self._stop_ids])
        self._seen = len(answer)
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():  # it would now allow a stop token, and the answer would look whole
            cause = self._matcher.get_error().splitlines()[0]
            raise InputError(f"The schema could not be followed: {cause}. Simplify it.")
        return np.frombuffer(bits, np.uint8)


def masked(logits: Tensor, bits: Tensor) -> Tensor:
    """The logits, without the tokens that each row's bits forbid. It can run inside a CUDA graph."""
    places = torch.arange(8, dtype=torch.uint8, device=bits.device)
    allowed = (bits[..., None] >> places & 1).flatten(1)
    return logits.masked_fill(F.pad(allowed, (0, logits.shape[1] - allowed.shape[1])) == 0, -torch.inf)
