"""Two ways to answer a batch of prompts: our own decoding loop, and Transformers' `generate`.

The loop prefills the prompts as a prefix tree, so it needs no padding and caches a shared prefix once. When
an answer ends, a waiting prompt takes its row. `generate` is the probe's reference, and the fallback.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList

from looptrain.batching.tree import build_tree
from looptrain.data.example import without_targets
from looptrain.errors import InputError, cause_of
from looptrain.kernels.decode_cache import CacheShape, DecodeCache
from looptrain.kernels.graphs import Graphs
from looptrain.kernels.tree_scope import on_device, swapped
from looptrain.model.architecture import unwrapped
from looptrain.model.policy import Policy
from looptrain.model.vision.tower import Tower, pixel_inputs
from looptrain.rollouts.sampling import Choose, OnToken, Request, Rollout
from looptrain.runtime.memory import is_out_of_memory
from looptrain.runtime.torch_settings import without_cudnn_attention

MAX_PREFILL_TOKENS = 8192  # in one pass, unless a single prompt has more
# On other devices, a sync costs less than the tokens wasted on finished rows.
_STEPS_BETWEEN_SYNCS = {"cuda": 16}
_GRAPH_ROWS = 1, 16, 64, 128  # a step is padded to the next of these, or else to all of the cache's rows
_REFILL_SHARE = 0.25  # a prefill holds up every row, so it waits until this share of the rows is free
Drawn = list[list[list[float]]]  # for each row and step: the token, and its log-probability


class Decoder:
    """A cache and the CUDA graphs that run on it. They can be reused, even after the weights change."""

    def __init__(self, policy: Policy, shape: CacheShape, use_graphs: bool) -> None:
        self._policy, device = policy, policy.device
        self.cache = DecodeCache(shape, device)
        self.graphs = Graphs(device) if use_graphs else None
        self.max_steps = _STEPS_BETWEEN_SYNCS.get(device.type, 1)
        # For each row: its last token, that token's position, the limit on that position, its noise key, and
        # the offset that its images give to the positions in the rotary embedding.
        self._rows = torch.zeros(5, shape.rows, dtype=torch.long, device=device)
        self._offsets: dict[int, int] = {}  # by each request's identity
        self._step_number = torch.zeros(1, dtype=torch.long, device=device)
        # Tokens are floats here, so that one copy fetches them and their log-probabilities.
        self._drawn = torch.zeros(shape.rows, max(self.max_steps, 2), 2, device=device)

    def run(
        self,
        requests: Sequence[Request],
        rows: int,
        stop_ids: Sequence[int],
        choose: Choose,
        on_token: OnToken = None,
    ) -> list[Rollout]:
        """Answer the requests in their order, `rows` at once. Call it in `Policy.call_model`."""
        answers, stops = [Rollout([], []) for _ in requests], set(stop_ids)
        waiting = deque(zip(requests, answers, strict=True))
        active: list[tuple[Request, Rollout]] = []  # in the order of the cache's rows

        def has_ended(request: Request, answer: Rollout) -> bool:
            tokens, log_probs = answer
            return len(tokens) == request.max_tokens or tokens[-1] in stops or math.isnan(log_probs[-1])

        self._offsets.clear()
        self.cache.begin_prompts(shared_length(requests))
        while waiting or active:
            free = rows - len(active)
            if waiting and free >= min(len(waiting), rows * _REFILL_SHARE):
                advanced = _next_to_prefill(waiting, free)
                drawn = self._prefill([request for request, _ in advanced], len(active), choose)
                active += advanced
            else:
                advanced, drawn = active, self._steps(active, choose)
            for (request, answer), row_tokens in zip(advanced, drawn, strict=True):
                for token, log_prob in row_tokens:
                    answer.tokens.append(int(token))
                    answer.log_probs.append(log_prob)
                    if on_token and not math.isnan(log_prob):
                        on_token(int(token))
                    if has_ended(request, answer):
                        break
            order = _filling_gaps([not has_ended(*each) for each in active])
            self.cache.move([(place, row) for place, row in enumerate(order) if place != row])
            active = [active[row] for row in order]
        return answers

    def _prefill(self, requests: list[Request], first_row: int, choose: Choose) -> Drawn:
        """Put the prompts into the cache, and choose the first token of each answer."""
        prompts = [without_targets(each.prompt, each.images) for each in requests]
        tree = build_tree(prompts)
        self.cache.begin_prefill(tree.paths, first_row)
        skipped, ends = self.cache.skipped, self.cache.prompt_ends
        tokens, positions = self._on_device([tree.tokens[skipped:], tree.positions[skipped:]])
        by_row = [ends - skipped, [each.key for each in requests], tree.positions[ends]]
        wanted, keys, last_positions = self._on_device(by_row)
        with self._policy.showing(prompts, tree.paths, (1, len(tree.tokens)), tree, skipped) as shown:
            assert shown.tree is not None
            self._tree, inputs = shown.tree, {"input_ids": tokens[None], "position_ids": positions[None]}
            logits = self._policy.next_logits(inputs | shown.inputs, wanted, self._tree, self.cache)
        self._offsets |= zip(map(id, requests), shown.offsets, strict=True)
        return torch.stack(choose(logits, keys, last_positions), 1)[:, None].tolist()

    def _steps(self, active: list[tuple[Request, Rollout]], choose: Choose) -> Drawn:
        """Take several steps without a sync. A row that ends meanwhile runs on, and is cut afterwards."""
        rows, shared = len(active), self.cache.shared
        if self.graphs:
            rows = min(size for size in (*_GRAPH_ROWS, self.cache.shape.rows) if size >= rows)
        # A row that only pads a graph keeps these values.
        table = np.tile([0, shared, shared, 0, 0], (self.cache.shape.rows, 1))
        for row, (request, answer) in enumerate(active):
            prompt, budget, key, _ = request
            position, limit = len(prompt) + len(answer.tokens) - 1, len(prompt) + budget - 2
            table[row] = answer.tokens[-1], position, limit, key, self._offsets[id(request)]
        self._rows.copy_(self._on_device(table.T))
        self._step_number.zero_()
        _, positions, limits, *_ = table.T
        steps = min(self.max_steps, int((limits - positions).max()) + 1)
        for number in range(steps):
            if self.graphs:
                self.graphs.run((rows, bool(shared), choose), partial(self._step, rows, choose, None))
            else:
                self._step(rows, choose, int(np.minimum(positions + number, limits).max()))
        return self._drawn[: len(active), :steps].tolist()

    def _step(self, rows: int, choose: Choose, highest: int | None) -> None:
        """One token for each of the first rows. It reads and writes only tensors that stay in place."""
        tokens, positions, limits, keys, offsets = self._rows[:, :rows]
        self.cache.begin_step(positions, highest)
        wanted = torch.arange(rows, device=tokens.device)
        rotated_by = positions + offsets if self._policy.vision else positions
        inputs = {"input_ids": tokens[None], "position_ids": rotated_by[None]}
        logits = self._policy.next_logits(inputs, wanted, self._tree, self.cache)
        chosen, log_probs = choose(logits, keys, positions)
        self._drawn[:rows].index_copy_(1, self._step_number, torch.stack([chosen, log_probs], 1)[:, None])
        self._step_number += 1
        tokens.copy_(chosen)
        positions.copy_(torch.minimum(positions + 1, limits))

    def _on_device(self, table: Any) -> Tensor:
        return on_device(np.array(table, np.int64, order="C"), self._policy.device)


def shared_length(requests: Sequence[Request]) -> int:
    """How many first tokens the prompts share. Each keeps its last one, whose logits begin its answer."""
    return len(commonprefix([each.content[:-1] for each in requests])) if len(requests) > 1 else 0


def _next_to_prefill(waiting: deque[tuple[Request, Rollout]], max_rows: int) -> list[tuple[Request, Rollout]]:
    """Take as many requests from the queue as fit into one prefill."""
    taken, tokens = [waiting.popleft()], 0
    while waiting and len(taken) < max_rows:
        prompt = waiting[0][0].content
        tokens += len(prompt) - len(commonprefix([prompt, taken[-1][0].content]))
        if len(taken[0][0].prompt) + tokens > MAX_PREFILL_TOKENS and tokens:
            break
        taken.append(waiting.popleft())
    return taken


def _filling_gaps(is_active: list[bool]) -> list[int]:
    """The new order of the active rows. The last ones fill the gaps, so that few have to be moved."""
    count = sum(is_active)
    late = (place for place in range(count, len(is_active)) if is_active[place])
    return [place if is_active[place] else next(late) for place in range(count)]


@torch.no_grad()
def generate(
    model: Any, requests: Sequence[Request], stop_ids: list[int], choose: Choose, on_token: OnToken = None
) -> list[Rollout]:
    """Answer with the model's own `generate`, in one call for each distinct `max_tokens`."""
    answers: dict[int, Rollout] = {}
    for budget in sorted({each.max_tokens for each in requests}):
        rows = [row for row, each in enumerate(requests) if each.max_tokens == budget]
        batch = [requests[row] for row in rows]
        answers |= zip(rows, _generate(model, batch, stop_ids, choose, on_token), strict=True)
    return [answers[row] for row in range(len(requests))]


@torch.no_grad()
def generate_with_pixels(
    model: Any, tower: Tower, request: Request, stop_ids: list[int], choose: Choose, on_token: OnToken = None
) -> Rollout:
    """Answer one prompt that has images with the model's own `generate`."""
    pixels = pixel_inputs(model, tower.processor, request.prompt, request.images)
    with tower.lent_to(model):
        return _generate(model, [request], stop_ids, choose, on_token, **pixels)[0]


def _generate(
    model: Any, requests: list[Request], stop_ids: list[int], choose: Choose, on_token: OnToken, **inputs: Any
) -> list[Rollout]:
    prompts, budgets, keys, _ = zip(*requests, strict=True)
    width = max(map(len, prompts))
    padded = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    attention_mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    ends = [len(prompt) - 1 for prompt in prompts]
    noise_keys, last_positions = torch.tensor([keys, ends], device=model.device)
    log_probs: list[Tensor] = []

    def leave_only_the_chosen(_: Tensor, logits: Tensor) -> Tensor:
        chosen, chosen_log_probs = choose(logits, noise_keys, last_positions + len(log_probs))
        log_probs.append(chosen_log_probs)
        if on_token and not chosen_log_probs[0].isnan():
            on_token(int(chosen[0]))
        return torch.full_like(logits, -math.inf).scatter_(1, chosen[:, None], 0)

    inner = unwrapped(model)
    # The model's generation config is set aside, since its penalties or beams would change the answers.
    plain_config = swapped({(inner, "generation_config"): GenerationConfig()})
    with without_cudnn_attention(), plain_config, _explaining_failure(inner):
        output = GenerationMixin.generate(  # a class's own version may drop the logits processor
            inner,
            input_ids=torch.tensor(padded, device=model.device),
            attention_mask=torch.tensor(attention_mask, device=model.device),
            max_new_tokens=budgets[0],
            do_sample=False,
            logits_processor=LogitsProcessorList([leave_only_the_chosen]),
            eos_token_id=stop_ids or None,
            pad_token_id=stop_ids[0] if stop_ids else 0,
            use_cache=True,
            synced_gpus=False,  # ranks make different numbers of calls, and the sampler keeps them in step
            **inputs,
        )
    rows = zip(output[:, width:].tolist(), torch.stack(log_probs, 1).tolist(), strict=True)
    return [_until_stop(*row, stop_ids) for row in rows]


@contextmanager
def _explaining_failure(model: Any) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, KeyError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"model.name: {model.config.model_type} cannot generate here, since its own `generate` fails "
            f"({cause_of(error)}). To train it without answers, set eval.samples = 0 and no eval.scores."
        ) from None


def _until_stop(tokens: list[int], log_probs: list[float], stop_ids: list[int]) -> Rollout:
    end = next((index + 1 for index, token in enumerate(tokens) if token in stop_ids), len(tokens))
    return Rollout(tokens[:end], log_probs[:end])
