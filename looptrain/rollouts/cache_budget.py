"""How much memory the sampler's cache may take, and how many answers grow at once within that."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from looptrain.kernels.decode_cache import CacheShape, RowSize
from looptrain.model.policy import Policy
from looptrain.rollouts.decode import Decoder, shared_length
from looptrain.rollouts.sampling import Request
from looptrain.runtime.memory import free_bytes

MAX_ROWS = {"cpu": 64, "mps": 64, "cuda": 256}
# Without a GPU of its own the cache shares the host's memory, where what is free changes by the minute.
_BYTES_ON_THE_HOST = 3 * 2**29
_BYTES_FOR_A_LOGIT = 24  # a graph keeps its working memory, most of which is copies of the logits
_LENGTH_STEP = 128  # a kept cache's lengths are rounded up to this, so that it serves the next prompts too


@dataclass
class CacheBudget:
    limit: int  # bytes, while answers are generated
    spare: int  # bytes that may stay in use between calls, so that the CUDA graphs last
    on_shrink: Callable[[], None] = lambda: None
    _kept: Decoder | None = None
    _kept_for: Any = None

    @classmethod
    def for_device(cls, device: torch.device, is_sharded: bool, reserved: int = 0) -> "CacheBudget":
        """Half of a GPU's free memory, less what is `reserved`. FSDP's gathered layers take a half first."""
        if device.type != "cuda":
            return cls(_BYTES_ON_THE_HOST, 0)
        limit = max(0, free_bytes(device) - reserved) // (4 if is_sharded else 2)
        return cls(limit, limit * 3 // 2)

    def shape_for(
        self, requests: Sequence[Request], size: RowSize, most_rows: int, share: bool
    ) -> CacheShape:
        """The shape that answers these requests in the fewest batches, all equally large."""
        shared = shared_length(requests) if share else 0
        empty = CacheShape(0, max(len(each.prompt) + each.room - 1 for each in requests) - shared, shared)
        a_row = size.bytes_for(empty._replace(rows=1)) - size.bytes_for(empty)
        fitting = max(1, min(most_rows, (self.limit - size.bytes_for(empty)) // max(a_row, 1)))
        return empty._replace(rows=math.ceil(len(requests) / math.ceil(len(requests) / fitting)))

    def decoder(self, policy: Policy, shape: CacheShape, size: RowSize, use_graphs: bool) -> Decoder:
        """A decoder that holds this shape: the kept one if it does, or else a new one."""
        # A graph holds addresses, and the kernels of the fast paths that were on.
        addresses = [
            weight.data_ptr() for weight in policy.parameters() if use_graphs and weight.requires_grad
        ]
        conditions = policy.paths_version, policy.training, addresses
        kept = self._kept.cache.shape if self._kept and self._kept_for == conditions else CacheShape(0, 0, 0)
        if self._kept and all(have >= need for have, need in zip(kept, shape, strict=True)):
            return self._kept
        self.release()
        rounded = shape.rows, *(length + -length % _LENGTH_STEP for length in shape[1:])
        vocabulary = policy.model.get_input_embeddings().weight.shape[0]
        for candidate in CacheShape(*map(max, kept, rounded)), shape:
            needed, of_graphs = size.bytes_for(candidate), candidate.rows * vocabulary * _BYTES_FOR_A_LOGIT
            if use_graphs and needed <= self.limit and needed + of_graphs <= self.spare:
                self._kept, self._kept_for = Decoder(policy, candidate, use_graphs), conditions
                return self._kept
        return Decoder(policy, shape, use_graphs)

    def release(self) -> None:
        self._kept = None

    def shrink(self, failed_bytes: int) -> None:
        """Remember that memory ran out beside a cache of this size. A small one was hardly the cause."""
        self.limit = max(min(self.limit, failed_bytes) // 2, self.limit // 4)
        self.on_shrink()


def estimated_row_size(policy: Policy) -> RowSize:
    """For the model's own cache, from its config. Too high where not every layer has full attention."""
    text = policy.model.config.get_text_config()

    def count(name: str, default: int) -> int:
        value = getattr(text, name, None)
        return value if isinstance(value, int) and value else default

    heads, width = count("num_attention_heads", 1), policy.model.get_input_embeddings().weight.shape[1]
    a_token = (
        2 * count("num_key_value_heads", heads) * count("head_dim", width // heads) * policy.dtype.itemsize
    )
    return RowSize([(a_token, 0)] * max(len(policy.layers), 1))
