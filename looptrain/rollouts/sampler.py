"""The sampler: generates answers to any number of prompts, shared among the ranks, within a memory budget."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch

from looptrain.data.example import PlacedImages
from looptrain.errors import InputError, NotFiniteError
from looptrain.kernels.decode_cache import CacheShape, RowSize
from looptrain.model.load import known_stop_ids
from looptrain.model.policy import Policy
from looptrain.rollouts.decode import MAX_PREFILL_TOKENS, Decoder, shared_length
from looptrain.rollouts.generate import generate, generate_with_pixels
from looptrain.rollouts.json_schema import Guide
from looptrain.rollouts.sampling import GREEDY, Dialogue, OnToken, Request, Rollout, Sampling, Seed, noise_key
from looptrain.runtime.memory import free_bytes, is_out_of_memory
from looptrain.runtime.processes import Processes, retry_smaller
from looptrain.runtime.sharding import staying_gathered
from looptrain.terminal import warn

GRAPHS, KEPT_CACHE = "decoding by CUDA graphs", "keeping the cache between turns"
_QUEUED_BATCHES = 4  # a rank takes this many batches at once; a request to stop is seen between queues
_SHORT, _LONG, _CROSSING = range(3)  # whether a request is below, above or across `longrope`'s switch
MAX_ROWS = {"cpu": 64, "mps": 64, "cuda": 256}
# Without CUDA the limit is a constant. Free host memory keeps changing, and batches that followed it would
# make a run round differently at each start.
_HOST_CACHE_BYTES = 3 * 2**29
_GRAPH_BYTES_PER_LOGIT = 24  # a CUDA graph keeps its working memory, most of which is copies of the logits
_LENGTH_STEP = 128  # a kept cache's lengths are rounded up to this, so that it serves the next prompts too


@dataclass
class CacheBudget:
    limit: int  # the most bytes that the cache may take while generating
    spare: int  # bytes that may stay in use between calls, so that the CUDA graphs last
    on_shrink: Callable[[], None] = lambda: None
    _kept: Decoder | None = None
    _kept_for: Any = None

    @classmethod
    def for_device(cls, device: torch.device, is_sharded: bool, reserved: int = 0) -> "CacheBudget":
        """Half of a GPU's free memory after `reserved`, or a quarter if gathered layers may take half."""
        if device.type != "cuda":
            return cls(_HOST_CACHE_BYTES, 0)
        limit = max(0, free_bytes(device) - reserved) // (4 if is_sharded else 2)
        return cls(limit, limit * 3 // 2)

    def shape_for(self, requests: Sequence[Request], size: RowSize, max_rows: int, share: bool) -> CacheShape:
        """The cache shape that answers these requests in the fewest batches, all of about one size."""
        shared = shared_length(requests) if share else 0
        empty = CacheShape(
            0, max(len(each.prompt) + each.max_tokens - 1 for each in requests) - shared, shared
        )
        row_bytes = size.bytes_for(empty._replace(rows=1)) - size.bytes_for(empty)
        fitting = max(1, min(max_rows, (self.limit - size.bytes_for(empty)) // max(row_bytes, 1)))
        return empty._replace(rows=math.ceil(len(requests) / math.ceil(len(requests) / fitting)))

    def decoder(self, policy: Policy, shape: CacheShape, size: RowSize, use_graphs: bool) -> Decoder:
        """A decoder whose cache has at least this shape: the kept one if possible, or else a new one."""
        # A CUDA graph is valid only for the weights' addresses and the fast paths that it was captured with.
        addresses = [each.data_ptr() for each in policy.parameters() if use_graphs and each.requires_grad]
        conditions = policy.paths_version, policy.training, addresses
        kept = self._kept.cache.shape if self._kept and self._kept_for == conditions else CacheShape(0, 0, 0)
        if self._kept and all(have >= need for have, need in zip(kept, shape, strict=True)):
            return self._kept
        self.release()
        rounded = shape.rows, *(length + -length % _LENGTH_STEP for length in shape[1:])
        for candidate in CacheShape(*map(max, kept, rounded)), shape:
            needed = size.bytes_for(candidate)
            graph_bytes = candidate.rows * policy.vocabulary_size * _GRAPH_BYTES_PER_LOGIT
            if use_graphs and needed <= self.limit and needed + graph_bytes <= self.spare:
                self._kept, self._kept_for = Decoder(policy, candidate, use_graphs), conditions
                return self._kept
        return Decoder(policy, shape, use_graphs)

    def release(self) -> None:
        self._kept = None

    def shrink(self, failed_bytes: int) -> None:
        """Lower the limit after memory ran out, but not below a quarter: the cause may lie elsewhere."""
        self.limit = max(min(self.limit, failed_bytes) // 2, self.limit // 4)
        self.on_shrink()


@dataclass
class Sampler:
    """Generates from a policy. Build it with `probed_sampler` or `inference_sampler` from probe.py."""

    policy: Policy
    processes: Processes
    stop_ids: list[int]  # the model's own are added; with none, every answer runs to its limit
    budget: CacheBudget
    fault: str | None = None  # why the fast path is off; the model's own `generate` is then used
    row_size: RowSize | None = None  # as the probe measured it
    use_graphs: bool = False
    graph_fault: str | None = None  # why graphs are off, where they were tried
    probe_turns: Callable[[], str | None] = lambda: "it was not probed"  # runs before the first dialogue
    _was_slow: bool = False

    def __post_init__(self) -> None:
        if self.stop_ids:
            self.stop_ids = list(dict.fromkeys([*self.stop_ids, *known_stop_ids(self.policy.model)]))

    @property
    def prompts_at_once(self) -> int:
        """How many prompts it takes to keep every rank busy."""
        return _QUEUED_BATCHES * MAX_ROWS[self.policy.device.type] * self.processes.world_size

    def fits(self, prompt: Sequence[int]) -> bool:
        """Whether the model's context has space for the prompt and at least one more token."""
        return len(prompt) < self.positions

    def has_memory_for(self, tokens: int) -> bool:
        """Whether the cache holds a row of this length on every rank. Call it on every rank."""
        return not self.processes.any_rank(
            self._row_size.bytes_for(CacheShape(1, tokens, 0)) > self.budget.limit
        )

    def token_budget(self, prompt: Sequence[int], max_new_tokens: int) -> int:
        """How many tokens the prompt's answer may have. Raises if the prompt fills the context."""
        if not self.fits(prompt):
            raise InputError(
                f"The prompt has {len(prompt)} tokens, and the model takes {self.positions}. Shorten it."
            )
        return min(max_new_tokens, self.positions - len(prompt))

    def answer(self, *arguments: Any, **options: Any) -> list[list[int]]:
        """Like `sample`, but returns only the tokens."""
        return [each.tokens for each in self.sample(*arguments, **options)]

    def sample(
        self,
        prompts: Sequence[list[int]],
        max_new_tokens: int,
        sampling: Sampling = GREEDY,
        seeds: Sequence[Seed] = (),
        *,
        images: Sequence[PlacedImages] = (),
        remedy: str = "Lower --max-new-tokens.",
        on_token: OnToken = None,
        before_batch: Callable[[], None] = lambda: None,
        guide: Guide | None = None,
    ) -> list[Rollout]:
        """Every prompt's answer. Every rank must call it, and all get all answers.

        `images` has those of each prompt, if any has some. With a `guide`, every answer follows its schema.
        `remedy` is the advice if memory runs out. `on_token` streams the answer, if there is a single prompt.
        """
        if not prompts:
            return []
        policy, processes = self.policy, self.processes
        keys = map(noise_key, seeds) if sampling.temperature else [0] * len(prompts)
        budgets = [self.token_budget(prompt, max_new_tokens) for prompt in prompts]
        requests = [
            Request(*each, guide=guide and guide.copy())
            for each in zip(prompts, budgets, keys, images or [()] * len(prompts), strict=True)
        ]
        answers: dict[int, Rollout] = {}

        def answer_queue(indices: Sequence[int], model: Any) -> None:
            answer_batch = partial(self._answer, model, sampling, on_token)
            for batch in self._batches({index: requests[index] for index in indices}):
                found = retry_smaller(answer_batch, [requests[at] for at in batch], processes, remedy)
                answers.update(zip(batch, found, strict=True))

        with self._lending_the_model() as call_model:
            for queue in self._own_queues(requests):
                before_batch()
                call_model(partial(answer_queue, queue))
        for rank_answers in processes.all_gather(answers):
            answers |= rank_answers
        if _has_nan(answers.values()):
            raise _not_finite(policy.dtype)
        return [answers[index] for index in range(len(prompts))]

    def converse(
        self, dialogues: Sequence[Dialogue], sampling: Sampling, *, remedy: str, on_token: OnToken = None
    ) -> None:
        """Answer this rank's own dialogues until all have ended. Call it on every rank."""
        paused_bytes = self.budget.limit // 2 if self._keeps_cache else 0

        def take_turns(model: Any, batch: Sequence[Dialogue]) -> list[None]:
            # If memory ran out, each goes on from the turn that it had reached.
            if requests := [request for each in batch if (request := each.next_request())]:
                self._answer(model, sampling, on_token, requests, paused_bytes)
            return []

        def take_all_turns(model: Any) -> None:
            while requests := {
                at: found for at, each in enumerate(dialogues) if (found := each.next_request())
            }:
                for batch in self._batches(requests):
                    own = [dialogues[at] for at in batch]
                    retry_smaller(partial(take_turns, model), own, self.processes, remedy)

        with self._lending_the_model() as call_model:
            call_model(take_all_turns)
        if self.processes.any_rank(any(_has_nan(each.answers) for each in dialogues)):
            raise _not_finite(self.policy.dtype)

    @cached_property
    def _keeps_cache(self) -> bool:
        fault = (
            None if self.fault else next(filter(None, self.processes.all_gather(self.probe_turns())), None)
        )
        if fault:
            warn(f"{KEPT_CACHE} is off, so episodes may be slower: {fault}.")
        return not fault

    @contextmanager
    def _lending_the_model(self) -> Iterator[Callable[[Callable[[Any], None]], None]]:
        """Yields a `Policy.call_model` in which the ranks need not make equally many passes."""
        policy = self.policy

        def call(work: Callable[[Any], None], model: Any) -> None:
            with nullcontext() if is_gathered else self._in_step_with_other_ranks(model):
                work(model)

        trained = (
            sum(each.numel() for each in policy.parameters() if each.requires_grad) * policy.dtype.itemsize
        )
        layers, any_rank = policy.layers.modules, self.processes.any_rank
        with staying_gathered(layers, policy.shards, trained, policy.device, any_rank) as is_gathered:
            if not is_gathered and not self._was_slow:
                self._was_slow = True
                warn("generating is slow, since the model does not fit whole: each token fetches all layers.")
            yield lambda work: policy.call_model(partial(call, work))

    @property
    def positions(self) -> int:
        return self.policy.max_positions

    def _own_queues(self, requests: list[Request]) -> list[list[int]]:
        """This rank's share of the requests. They are sorted by prefix, or for `generate` by length."""
        ranks, total = self.processes.world_size, len(requests)
        prompts = [each.content for each in requests]
        order = sorted(range(total), key=lambda at: (len(prompts[at]) if self.fault else 0, prompts[at]))
        count = math.ceil(total / self.prompts_at_once) * ranks
        starts = [math.ceil(total * number / count) for number in range(count + 1)]
        return [order[starts[at] : starts[at + 1]] for at in range(self.processes.rank, count, ranks)]

    def _batches(self, requests: dict[int, Request]) -> Iterator[list[int]]:
        """The indices of the requests that can share a cache."""
        ranges = {index: self._rope_range(request) for index, request in requests.items()}
        for rope_range, indices in groupby(sorted(requests, key=ranges.__getitem__), ranges.__getitem__):
            left = {index: requests[index] for index in indices}
            while left:
                batch = [*left][:1] if rope_range == _CROSSING else self._next_batch(left)
                yield batch
                for index in batch:
                    del left[index]

    def _next_batch(self, requests: dict[int, Request]) -> list[int]:
        """All cache rows have one length, so if memory is short, the long requests get their own batch."""
        lengths = {index: len(each.prompt) + each.max_tokens for index, each in requests.items()}
        rows, longest = self._shape([*requests.values()]).rows, max(lengths.values())
        is_short_of_memory = 2 * rows <= min(len(requests), MAX_ROWS[self.policy.device.type])
        batch = [index for index in requests if 2 * lengths[index] > longest or not is_short_of_memory]
        if not self.fault:
            return batch
        # `generate` cannot refill rows, and prefills all of its padded prompts in one pass.
        return batch[: min(rows, max(1, MAX_PREFILL_TOKENS // max(len(requests[at].prompt) for at in batch)))]

    def _shape(self, requests: Sequence[Request]) -> CacheShape:
        return self.budget.shape_for(
            requests, self._row_size, MAX_ROWS[self.policy.device.type], not self.fault
        )

    @property
    def _row_size(self) -> RowSize:
        return self.row_size or _estimated_row_size(self.policy)

    def _answer(
        self,
        model: Any,
        sampling: Sampling,
        on_token: OnToken,
        requests: Sequence[Request],
        paused_bytes: int = 0,
    ) -> list[Rollout]:
        shape = self._shape(requests)
        try:
            if self.fault or self._rope_range(requests[0]) == _CROSSING:
                return self._generate(model, requests, sampling, on_token)
            decoder = self.budget.decoder(
                self.policy, shape, self._row_size, self.use_graphs and self.policy.has_fixed_weights
            )
            answers = decoder.run(requests, shape.rows, self.stop_ids, sampling, on_token, paused_bytes)
        except BaseException as error:
            self.budget.release()
            if is_out_of_memory(error) and shape.rows > 1:
                self.budget.shrink(self._row_size.bytes_for(shape))
            raise
        if decoder.graphs and decoder.graphs.fault:
            self.use_graphs, self.graph_fault = False, decoder.graphs.fault
            self.budget.release()
            warn(f"{GRAPHS} is off, so answers may be slower: {self.graph_fault}.")
        elif _has_nan(answers) or any(each.dialogue and _has_nan(each.dialogue.answers) for each in requests):
            self.budget.release()  # or the NaN in its cache would reach later answers
        return answers

    def _generate(
        self, model: Any, requests: Sequence[Request], sampling: Sampling, on_token: OnToken
    ) -> list[Rollout]:
        vision, options = self.policy.vision, (self.stop_ids, sampling, on_token)
        of_texts = iter(generate(model, [each for each in requests if not each.images], *options))
        answers = [
            generate_with_pixels(model, vision.features.tower, each, *options)
            if vision and each.images
            else next(of_texts)
            for each in requests
        ]
        for request, answer in zip(requests, answers, strict=True):
            if request.dialogue:
                request.dialogue.add(answer)
        return answers

    def _rope_range(self, request: Request) -> int:
        """Which side of `longrope`'s switch a request is on. The two sides must not share a batch.

        `longrope` picks its frequencies by the highest position in a pass. If an answer crosses the switch,
        its cached keys go stale, and only `generate` computes them again.
        """
        rope = getattr(self.policy.model.config.get_text_config(), "rope_parameters", None) or {}
        switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf
        length = len(request.prompt)
        return _LONG if length > switch else _CROSSING if length + request.max_tokens - 1 > switch else _SHORT

    @contextmanager
    def _in_step_with_other_ranks(self, model: Any) -> Iterator[None]:
        """Sharded layers need every rank in each pass, so a rank that is done keeps running a dummy token."""
        any_rank = self.processes.any_rank

        def announce_a_pass(*_: Any) -> None:
            any_rank(True)

        with self.policy.layers.modules[0].register_forward_pre_hook(announce_a_pass, prepend=True):
            yield
        while any_rank(False):
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.policy.device), use_cache=False)


def _has_nan(answers: Iterable[Rollout]) -> bool:
    return any(math.isnan(value) for each in answers for value in each.log_probs)


def _not_finite(dtype: torch.dtype) -> NotFiniteError:
    cause = "Its weights may be damaged, or training diverged: try a lower train.learning_rate."
    if dtype == torch.float16:
        cause = 'It overflows in fp16: set train.precision = "fp32".'
    error = NotFiniteError(f"The model's logits are NaN or infinite, so it has no answer. {cause}")
    error.on_every_rank = True
    return error


def _estimated_row_size(policy: Policy) -> RowSize:
    """The size of Transformers' cache, from the config. Too high if some layers lack full attention."""
    text = policy.model.config.get_text_config()

    def count(name: str, default: int) -> int:
        value = getattr(text, name, None)
        return value if isinstance(value, int) and value else default

    heads, width = count("num_attention_heads", 1), policy.model.get_input_embeddings().weight.shape[1]
    values = 2 * count("num_key_value_heads", heads) * count("head_dim", width // heads)  # for a token
    return RowSize([(values * policy.dtype.itemsize, 0)] * max(len(policy.layers), 1))
