"""Builds samplers. The fast path must first match `generate`, and a CUDA graph must match the eager pass."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from looptrain.batching.collators import to_device
from looptrain.data.example import Example
from looptrain.errors import InputError
from looptrain.kernels.decode_cache import CacheShape, RowSize
from looptrain.model.comparison import AnyRank, ignored_attention_limit, relative_error
from looptrain.model.image_probes import differs_from_plain, fall_back_for_images
from looptrain.model.policy import CHUNKED_LOSS, FLA, Policy
from looptrain.model.probes import frozen_policy
from looptrain.rollouts.decode import Decoder, shared_length
from looptrain.rollouts.generate import generate
from looptrain.rollouts.sampler import GRAPHS, CacheBudget, Sampler
from looptrain.rollouts.sampling import Request, Rollout
from looptrain.runtime.processes import Processes
from looptrain.terminal import warn

SAMPLER = "the fast sampler"
# The relative error allowed in the logits. A row that reads another's cache is off by about 1.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
# Three prompts share two rows. When the first ends, the second moves to its row and the third is prefilled.
_ANSWER_LENGTHS, _ROWS, _STEPS_BETWEEN_SYNCS = (3, 5, 4), 2, 2


class SamplerProbe(NamedTuple):
    fault: str | None
    row_size: RowSize | None = None
    graph_fault: str | None = None


def inference_sampler(
    model: Any,
    processes: Processes,
    stop_ids: list[int],
    tree: bool = True,
    *,
    eval_example: Example | None = None,
    max_length: int = 0,
) -> Sampler:
    """A sampler for a model that is not being trained. Every rank must call it.

    If its `policy` will also compute losses, give an `eval_example` and the data's `max_length`: the fast
    paths are then probed as for training. Otherwise the sampler's probe checks them, with no backward pass.
    """
    if eval_example is not None:
        policy = frozen_policy(model, model.dtype, None, eval_example, max_length, processes.any_rank)
        return probed_sampler(policy, processes, stop_ids)
    policy = Policy(model, model.dtype, model.device).eval()
    wanted = [path for path in policy.possible_paths() if path != FLA]
    # Without the fast paths, the tree is still much faster than `generate`.
    for paths in wanted, [CHUNKED_LOSS]:
        if tree:
            with suppress(Exception):  # without the chunked loss, the head runs on every token
                policy.packing = "tree"
                policy.use_paths(paths)
        if not (sampler := probed_sampler(policy, processes, stop_ids)).fault:
            break
    if sampler.graph_fault:
        warn(f"{GRAPHS} is off, so answers may be slower: {sampler.graph_fault}.")
    if sampler.fault:
        policy.packing = "padded"
        policy.use_paths([])
        if tree:
            warn(f"{SAMPLER} is off, so answers may be slower: {sampler.fault}.")
    return sampler


def probed_sampler(
    policy: Policy, processes: Processes, stop_ids: list[int], budget: CacheBudget | None = None
) -> Sampler:
    """A sampler on the fast path if that passes, and on `generate` if not. Every rank must call it."""
    graphs = policy.device.type == "cuda" and policy.has_fixed_weights
    fault, row_size, graph_fault = probe_sampler(policy, graphs, processes.any_rank)
    budget = budget or CacheBudget.for_device(policy.device, processes.is_sharded)
    use_graphs = graphs and not (fault or graph_fault)
    turns = partial(probe_turns, policy)
    return Sampler(policy, processes, stop_ids, budget, fault, row_size, use_graphs, graph_fault, turns)


def probe_sampler(
    policy: Policy, graphs: bool, any_rank: AnyRank = bool, prefix_tokens: int = 5
) -> SamplerProbe:
    """Probe the fast sampler together with the policy's fast paths, and then its CUDA graphs."""
    if policy.packing != "tree":
        return SamplerProbe("it needs tree packing")
    was_training, paths, trial = policy.training, policy.paths, _Trial(policy.eval(), prefix_tokens)

    def against_generate() -> str | None:
        trial.eager = trial.decoded(use_graphs=False)
        if limit := ignored_attention_limit(policy, "tree"):
            return limit
        if policy.vision and (fault := _fault_with_an_image(policy, policy.vision.sample)):
            return fault
        policy.use_paths([])
        try:
            return _difference(trial.eager, trial.generated(), policy, "`generate`")
        except InputError:
            policy.recover_from_exception()
            return "the model's own `generate` fails"

    def against_the_eager_pass() -> str | None:
        replayed = trial.decoded(use_graphs=True)
        return trial.capture_fault or _difference(replayed, trial.eager, policy, "the eager pass")

    fault = policy.fault_of(against_generate)
    policy.use_paths(paths)
    if any_rank(fault is not None):
        found = SamplerProbe(fault or "it failed on another rank")
    else:
        graph_fault = policy.fault_of(against_the_eager_pass) if graphs else None
        found = SamplerProbe(None, trial.row_size, graph_fault)
    policy.train(was_training)
    return found


def probe_turns(policy: Policy, prefix_tokens: int = 20) -> str | None:
    """Probe that a turn which brings its cache along has the logits of one that is prefilled whole."""
    was_training, trial = policy.training, _Trial(policy.eval(), prefix_tokens)
    fault = policy.fault_of(
        lambda: _difference(
            trial.continued(), trial.decoded(False), policy, "a whole prefill in a second turn"
        )
    )
    policy.train(was_training)
    return fault


def _fault_with_an_image(policy: Policy, sample: Example) -> str | None:
    """Decode along the sample's own answer, and compare its log-probabilities with training's."""
    tokens = to_device(torch.from_numpy(sample.input_ids).long(), policy.device)

    def its_own(logits: Tensor, _: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        chosen = tokens[positions + 1]
        return chosen, logits.log_softmax(-1).gather(1, chosen[:, None])[:, 0]

    # With one row for two requests, the second finds the image in the cache.
    requests = [Request(sample.prompt.tolist(), length, 0, sample.images) for length in (1, sample.targets)]
    shared = shared_length(requests)
    decoder = Decoder(policy, CacheShape(1, len(sample) - shared, shared), use_graphs=False)
    _, answer = policy.call_model(lambda _: decoder.run(requests, 1, [], its_own))
    return differs_from_plain(policy, torch.tensor(answer.log_probs))


def sampler_that_sees(sampler: Sampler) -> Sampler:
    """The sampler of a policy that has just been given vision, probed again. Call it on every rank."""
    policy, processes = sampler.policy, sampler.processes
    fault = fall_back_for_images(policy, processes.any_rank)
    sampler.budget.release()
    seeing = probed_sampler(policy, processes, sampler.stop_ids, sampler.budget)
    if seeing.fault and not sampler.fault:
        warn(f"{SAMPLER} is off, so answers may be slower: {fault or seeing.fault}.")
    return seeing


class _Trial:
    """Three prompts, and the logits that one way of decoding gives along their answers."""

    eager: Tensor

    def __init__(self, policy: Policy, prefix_tokens: int) -> None:
        self._policy = policy
        self._tokens = min(policy.vocabulary_size, 1000)
        text = [(37 * index + 11) % self._tokens for index in range(prefix_tokens + 24)]
        prefix, rest = text[:prefix_tokens], text[prefix_tokens:]
        prompts = [prefix + rest[:3], prefix + rest[3:13], prefix + rest[3:6] + rest[13:]]
        # Each key is the prompt's number from 1. The rows that pad a graph have 0.
        self._requests = [Request(prompts[at], length, at + 1) for at, length in enumerate(_ANSWER_LENGTHS)]

    def decoded(self, use_graphs: bool) -> Tensor:
        shared = shared_length(self._requests)
        own = max(len(each.prompt) + each.max_tokens for each in self._requests) - shared
        decoder = Decoder(self._policy, CacheShape(_ROWS, own, shared), use_graphs)
        decoder.max_steps = _STEPS_BETWEEN_SYNCS
        logits = self._logits_of(lambda _: decoder.run(self._requests, _ROWS, [], self._record))
        self.row_size = decoder.cache.row_size
        self.capture_fault = decoder.graphs.fault if decoder.graphs else None
        return logits

    def continued(self) -> Tensor:
        """Each prompt comes in two turns: all but its last tokens, and then the whole."""
        firsts = [_TwoTurns(each).first for each in self._requests]
        shape = CacheShape(len(firsts), max(len(each.prompt) + each.max_tokens for each in firsts), 0)
        decoder = Decoder(self._policy, shape._replace(shared=shared_length(firsts)), use_graphs=False)
        return self._logits_of(lambda _: decoder.run(firsts, shape.rows, [0], self._record, None, 2**62))

    def generated(self) -> Tensor:
        return self._logits_of(lambda model: generate(model, self._requests, [], self._record))

    def _logits_of(self, answer: Callable[[Any], Any]) -> Tensor:
        self._table: Tensor | None = None
        self._policy.call_model(answer)
        assert self._table is not None
        # A row that has ended may run on at its last position, so that one is left out.
        places = [
            (key, (len(prompt) - 1 + step) % max(_ANSWER_LENGTHS))
            for prompt, length, key, *_ in self._requests
            for step in range(length - 1)
        ]
        return torch.stack([self._table[place] for place in places])

    def _record(self, logits: Tensor, keys: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Record the logits, and return fixed tokens, so that a near tie cannot make two decoders diverge."""
        if self._table is None:
            self._table = logits.new_zeros(len(_ANSWER_LENGTHS) + 1, max(_ANSWER_LENGTHS), logits.shape[1])
        self._table[keys, positions % max(_ANSWER_LENGTHS)] = logits
        tokens = (101 * keys + 37 * positions) % (self._tokens - 1) + 1
        return tokens * (keys > 0), logits.new_zeros(len(logits))


class _TwoTurns:
    """A dialogue that ends in the given request. Its first has the key 0, which gets a stop token at once."""

    def __init__(self, second: Request) -> None:
        self.answers: list[Rollout] = []
        self.first = Request(second.prompt[:-3], second.max_tokens + 3, dialogue=self)
        self._second = second

    def next_request(self) -> Request:
        return self._second

    def add(self, answer: Rollout) -> Future[None]:
        done = Future[None]()
        done.set_result(None)
        return done


def _difference(found: Tensor, expected: Tensor, policy: Policy, reference: str) -> str | None:
    error = relative_error(*(each - each.mean(-1, keepdim=True) for each in (found, expected)))
    may_be_tf32 = policy.dtype == torch.float32 and policy.device.type == "cuda"  # it rounds as fp16 does
    if error <= _TOLERANCE[torch.float16 if may_be_tf32 else policy.dtype]:
        return None
    return f"its logits differed from those of {reference} by {error:.1%}"
