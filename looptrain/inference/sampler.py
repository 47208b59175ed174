"""The sampler: answers to any number of prompts, in batches that the ranks share."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from looptrain.errors import InputError
from looptrain.inference.decode import decode
from looptrain.inference.generate import generate
from looptrain.inference.sampling import GREEDY, Sampling, Seed
from looptrain.kernels.attention.block_kernels import KERNELS
from looptrain.model.policy import Policy
from looptrain.runtime.processes import Processes
from looptrain.runtime.retry_smaller import retry_smaller
from looptrain.runtime.sharding import staying_gathered

# For one batch. They do not follow the free memory, so that a run's batches are the same at every start.
_MAX_ROWS, _MAX_CACHE_BYTES, _MAX_READ_TOKENS = 64, 3 * 2**29, 8192
_TIMES_ON_CUDA = 4
_SHORT, _LONG, _CROSSING = range(3)  # where an answer lies beside the length at which `longrope` switches


@dataclass(frozen=True)
class Sampler:
    """Build it with `probed_sampler`."""

    policy: Policy
    processes: Processes
    stop_ids: list[int]
    fault: str | None = None  # why the model's own `generate` answers in place of the fast path

    @property
    def max_rows(self) -> int:
        """The most prompts that one rank answers at once."""
        return _MAX_ROWS * self._scale

    def fits(self, prompt: Sequence[int]) -> bool:
        """Whether the prompt leaves room for an answer."""
        return len(prompt) < self.positions

    def room(self, prompt: Sequence[int], max_new_tokens: int) -> int:
        """How many tokens its answer may have. Refuses a prompt that leaves none."""
        if not self.fits(prompt):
            raise InputError(
                f"The prompt has {len(prompt)} tokens, and the model takes {self.positions}. Shorten it."
            )
        return min(max_new_tokens, self.positions - len(prompt))

    def answer(
        self,
        prompts: Sequence[list[int]],
        max_new_tokens: int,
        sampling: Sampling = GREEDY,
        seeds: Sequence[Seed] = (),
        *,
        remedy: str = "Lower --max-new-tokens.",
        on_token: Callable[[int], None] | None = None,
        before_batch: Callable[[], None] = lambda: None,
        on_choice: Callable[[Tensor, Tensor, list[int], int], None] | None = None,
    ) -> list[list[int]]:
        """Every prompt's answer on every rank, with its stop token if it reached one. A collective.

        `remedy` is the advice if memory runs out. `on_token` sees a single prompt's answer as it grows.
        `on_choice` sees this rank's logits and tokens, with their prompts' indices and their position.
        """
        if not prompts:
            return []
        policy, processes = self.policy, self.processes
        rooms = [self.room(prompt, max_new_tokens) for prompt in prompts]
        choose = sampling.chooser(seeds)

        def answer_batch(batch: Sequence[int]) -> list[list[int]]:
            def choose_in_batch(logits: Tensor, rows: list[int], position: int) -> Tensor:
                tokens = choose(logits, indices := [batch[row] for row in rows], position)
                if on_choice:
                    on_choice(logits, tokens, indices, position)
                if on_token:
                    on_token(int(tokens[0]))
                return tokens

            def work(model: Any) -> list[list[int]]:
                own = [prompts[index] for index in batch], [rooms[index] for index in batch]
                with self._in_step_with_other_ranks(model):
                    if self.fault or _CROSSING in map(self._rope_side, *own):
                        return generate(model, *own, self.stop_ids, choose_in_batch)
                    return decode(policy, *own, self.stop_ids, choose_in_batch) if batch else []

            return policy.call_model(work)

        batches = self._batches(prompts, rooms)
        model_bytes = sum(weight.numel() for weight in policy.parameters()) * policy.dtype.itemsize
        answers: dict[int, list[int]] = {}
        with staying_gathered(policy.layers.modules, model_bytes, policy.device, processes.any_rank):
            for start in range(0, len(batches), processes.world_size):
                before_batch()
                batch = batches[start + processes.rank] if start + processes.rank < len(batches) else []
                answers |= zip(batch, retry_smaller(answer_batch, batch, processes, remedy), strict=True)
        for of_rank in processes.all_gather(answers):
            answers |= of_rank
        return [answers[index] for index in range(len(prompts))]

    @cached_property
    def positions(self) -> int:
        return getattr(self.policy.model.config.get_text_config(), "max_position_embeddings", None) or 2**31

    @property
    def _scale(self) -> int:
        """A GPU takes larger batches, except under FSDP, where one that is too large cannot be repeated."""
        return _TIMES_ON_CUDA if self.policy.device.type == "cuda" and not self.processes.is_sharded else 1

    @cached_property
    def _cache_bytes_a_token(self) -> int:
        """From the config, and too high for a model in which not every layer has full attention."""
        text = self.policy.model.config.get_text_config()
        heads = getattr(text, "num_attention_heads", None) or 1
        width = self.policy.model.get_input_embeddings().weight.shape[1]
        shares = getattr(text, "num_key_value_heads", None)
        kept = width * shares // heads if isinstance(shares, int) and isinstance(heads, int) else width
        itemsize = KERNELS["matmul"].dtype(self.policy.dtype).itemsize
        return int(2 * max(len(self.policy.layers.modules), 1) * kept * itemsize)

    def _rope_side(self, prompt: list[int], room: int) -> int:
        """`longrope` rotates a whole pass by its highest position, so the two sides never share a batch.

        Where an answer crosses the switch, its cached keys go stale, which only `generate` mends.
        """
        rope = getattr(self.policy.model.config.get_text_config(), "rope_parameters", None) or {}
        switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf
        return _LONG if len(prompt) > switch else _CROSSING if len(prompt) + room - 1 > switch else _SHORT

    def _batches(self, prompts: Sequence[list[int]], rooms: list[int]) -> list[list[int]]:
        """The prompts' indices in batches: by common prefixes, or by length for `generate`, which pads."""
        sides, room = list(map(self._rope_side, prompts, rooms)), max(rooms)
        order = sorted(
            range(len(prompts)),
            key=lambda at: (sides[at], len(prompts[at]) if self.fault else 0, prompts[at]),
        )
        count = (
            math.ceil(len(prompts) / self.max_rows / self.processes.world_size) * self.processes.world_size
        )
        batches: list[list[int]] = []
        read = longest = 0
        for index in order:
            prompt, batch = prompts[index], batches[-1] if batches else []
            with_first, with_last = (
                _common_length(prompt, prompts[batch[at]]) if batch and not self.fault else 0
                for at in (0, -1)
            )
            read, longest = read + len(prompt) - with_last, max(longest, len(prompt))
            cached = (len(batch) + 1) * (longest - with_first + room) * self._cache_bytes_a_token
            is_full = read > _MAX_READ_TOKENS * self._scale or cached > _MAX_CACHE_BYTES * self._scale
            may_join = batch and sides[batch[0]] == sides[index] != _CROSSING
            if not may_join or is_full or len(batch) >= len(prompts) / count:
                batches.append([])
                read = longest = len(prompt)
            batches[-1].append(index)
        return batches

    @contextmanager
    def _in_step_with_other_ranks(self, model: Any) -> Iterator[None]:
        """FSDP needs every rank in each forward pass, so one that is done goes on with a dummy token."""
        any_rank, layers = self.processes.any_rank, self.policy.layers.modules
        if not (self.processes.is_sharded and layers):
            yield
            return

        def announce_a_pass(*_: Any) -> None:
            any_rank(True)

        with layers[0].register_forward_pre_hook(announce_a_pass, prepend=True):
            yield
        while any_rank(False):
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.policy.device), use_cache=False)


def _common_length(first: list[int], second: list[int]) -> int:
    return len(commonprefix([first, second]))
