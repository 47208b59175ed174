"""The sampler: answers to any number of prompts, which the ranks share."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch

from looptrain.errors import InputError, NotFiniteError
from looptrain.kernels.decode_cache import CacheShape, RowSize
from looptrain.model.load import known_stop_ids
from looptrain.model.policy import Policy
from looptrain.rollouts.cache_budget import MAX_ROWS, CacheBudget, estimated_row_size
from looptrain.rollouts.decode import MAX_READ_TOKENS
from looptrain.rollouts.generate import generate
from looptrain.rollouts.sampling import GREEDY, Answer, Request, Sampling, Seed, noise_key
from looptrain.runtime.memory import is_out_of_memory
from looptrain.runtime.processes import Processes, retry_smaller
from looptrain.runtime.sharding import staying_gathered
from looptrain.terminal import warn

GRAPHS = "decoding by CUDA graphs"
_QUEUED_BATCHES = 4  # a rank's queue is this many times its rows; a stop is looked for between queues
_SHORT, _LONG, _CROSSING = range(3)  # where an answer lies beside the length at which `longrope` switches
OnToken = Callable[[int], None] | None


@dataclass
class Sampler:
    """Build it with `probed_sampler`."""

    policy: Policy
    processes: Processes
    stop_ids: list[int]  # the model's own are added; with none, every answer runs to its limit
    budget: CacheBudget
    fault: str | None = None  # why the model's own `generate` answers in place of the fast path
    row_size: RowSize | None = None  # as the probe measured it
    use_graphs: bool = False
    graph_fault: str | None = None  # why graphs are off, where they were tried

    def __post_init__(self) -> None:
        if self.stop_ids:
            self.stop_ids = list(dict.fromkeys([*self.stop_ids, *known_stop_ids(self.policy.model)]))

    @property
    def prompts_at_once(self) -> int:
        """How many prompts keep every rank's rows filled."""
        return _QUEUED_BATCHES * MAX_ROWS[self.policy.device.type] * self.processes.world_size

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

    def answer(self, *arguments: Any, **options: Any) -> list[list[int]]:
        """As `sample`, with the tokens alone."""
        return [each.tokens for each in self.sample(*arguments, **options)]

    def sample(
        self,
        prompts: Sequence[list[int]],
        max_new_tokens: int,
        sampling: Sampling = GREEDY,
        seeds: Sequence[Seed] = (),
        *,
        remedy: str = "Lower --max-new-tokens.",
        on_token: OnToken = None,
        before_batch: Callable[[], None] = lambda: None,
    ) -> list[Answer]:
        """Every prompt's answer, on every rank. A collective.

        `remedy` is the advice if memory runs out. `on_token` sees a single prompt's answer as it grows.
        """
        if not prompts:
            return []
        policy, processes = self.policy, self.processes
        keys = map(noise_key, seeds) if sampling.temperature else [0] * len(prompts)
        rooms = [self.room(prompt, max_new_tokens) for prompt in prompts]
        requests = [Request(*each) for each in zip(prompts, rooms, keys, strict=True)]
        answers: dict[int, Answer] = {}

        def answer_queue(indices: Sequence[int], is_alone: bool, model: Any) -> None:
            answer_batch = partial(self._answer, model, sampling, on_token)
            with nullcontext() if is_alone else self._in_step_with_other_ranks(model):
                for batch in self._batches({index: requests[index] for index in indices}):
                    found = retry_smaller(answer_batch, [requests[at] for at in batch], processes, remedy)
                    answers.update(zip(batch, found, strict=True))

        model_bytes = sum(weight.numel() for weight in policy.parameters()) * policy.dtype.itemsize
        with staying_gathered(policy.layers.modules, model_bytes, policy.device, processes.any_rank) as alone:
            for queue in self._own_queues(requests):
                before_batch()
                policy.call_model(partial(answer_queue, queue, alone))
        for of_rank in processes.all_gather(answers):
            answers |= of_rank
        if any(math.isnan(value) for each in answers.values() for value in each.log_probs):
            raise _not_finite(policy.dtype)
        return [answers[index] for index in range(len(prompts))]

    @cached_property
    def positions(self) -> int:
        return getattr(self.policy.model.config.get_text_config(), "max_position_embeddings", None) or 2**31

    def _own_queues(self, requests: list[Request]) -> list[list[int]]:
        """This rank's share of the requests. They are sorted by prefix, or for `generate` by length."""
        ranks, total = self.processes.world_size, len(requests)
        prompts = [each.prompt for each in requests]
        order = sorted(range(total), key=lambda at: (len(prompts[at]) if self.fault else 0, prompts[at]))
        count = math.ceil(total / self.prompts_at_once) * ranks
        starts = [math.ceil(total * number / count) for number in range(count + 1)]
        return [order[starts[at] : starts[at + 1]] for at in range(self.processes.rank, count, ranks)]

    def _batches(self, requests: dict[int, Request]) -> Iterator[list[int]]:
        """The indices of the requests that can share a cache."""
        sides = {index: self._rope_side(request) for index, request in requests.items()}
        for side, of_side in groupby(sorted(requests, key=sides.__getitem__), sides.__getitem__):
            left = list(of_side)
            while left:
                batch = left[:1] if side == _CROSSING else self._next_batch({at: requests[at] for at in left})
                yield batch
                left = sorted(set(left) - set(batch), key=left.index)

    def _next_batch(self, requests: dict[int, Request]) -> list[int]:
        """Every row is as wide as the longest. Where that costs rows, the long requests go by themselves."""
        lengths = {index: len(each.prompt) + each.room for index, each in requests.items()}
        rows, longest = self._shape([*requests.values()]).rows, max(lengths.values())
        is_short_of_memory = 2 * rows <= min(len(requests), MAX_ROWS[self.policy.device.type])
        batch = [index for index in requests if 2 * lengths[index] > longest or not is_short_of_memory]
        if not self.fault:
            return batch
        # `generate` has no queue, and reads its padded prompts in one pass.
        return batch[: min(rows, max(1, MAX_READ_TOKENS // max(len(requests[at].prompt) for at in batch)))]

    def _shape(self, requests: Sequence[Request]) -> CacheShape:
        return self.budget.shape_for(requests, self._size, MAX_ROWS[self.policy.device.type], not self.fault)

    @property
    def _size(self) -> RowSize:
        return self.row_size or estimated_row_size(self.policy)

    def _answer(
        self, model: Any, sampling: Sampling, on_token: OnToken, requests: Sequence[Request]
    ) -> list[Answer]:
        shape = self._shape(requests)
        try:
            if self.fault or self._rope_side(requests[0]) == _CROSSING:
                return generate(model, requests, self.stop_ids, sampling, on_token)
            decoder = self.budget.decoder(self.policy, shape, self._size, self.use_graphs)
            answers = decoder.run(requests, shape.rows, self.stop_ids, sampling, on_token)
        except BaseException as error:
            self.budget.release()
            if is_out_of_memory(error) and shape.rows > 1:
                self.budget.shrink(self._size.bytes_for(shape))
            raise
        if decoder.graphs and decoder.graphs.fault:
            self.use_graphs, self.graph_fault = False, decoder.graphs.fault
            self.budget.release()
            warn(f"{GRAPHS} is off, so answers may be slower: {self.graph_fault}.")
        elif any(math.isnan(each.log_probs[-1]) for each in answers):
            self.budget.release()  # or the NaN in its cache would reach later answers
        return answers

    def _rope_side(self, request: Request) -> int:
        """`longrope` rotates a whole pass by its highest position, so the two sides never share a batch.

        Where an answer crosses the switch, its cached keys go stale, which only `generate` mends.
        """
        rope = getattr(self.policy.model.config.get_text_config(), "rope_parameters", None) or {}
        switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf
        length = len(request.prompt)
        return _LONG if length > switch else _CROSSING if length + request.room - 1 > switch else _SHORT

    @contextmanager
    def _in_step_with_other_ranks(self, model: Any) -> Iterator[None]:
        """Sharded layers need every rank in each pass, so a rank that is done goes on with a dummy token."""
        any_rank = self.processes.any_rank

        def announce_a_pass(*_: Any) -> None:
            any_rank(True)

        with self.policy.layers.modules[0].register_forward_pre_hook(announce_a_pass, prepend=True):
            yield
        while any_rank(False):
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.policy.device), use_cache=False)


def _not_finite(dtype: torch.dtype) -> NotFiniteError:
    cause = (
        'It overflows in fp16: set train.precision = "fp32".'
        if dtype == torch.float16
        else "Its weights may be damaged, or training diverged: try a lower train.learning_rate."
    )
    error = NotFiniteError(f"The model's logits are NaN or infinite, so it has no answer. {cause}")
    error.on_every_rank = True
    return error
