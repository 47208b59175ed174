"""The sampler's probe: its fast path is used only after it has matched the model's own `generate`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from looptrain.errors import InputError, cause_of
from looptrain.inference.decode import decode
from looptrain.inference.generate import generate
from looptrain.inference.sampler import Sampler
from looptrain.model.comparison import AnyRank, hidden_limit
from looptrain.model.policy import Policy
from looptrain.runtime.memory import is_out_of_memory
from looptrain.runtime.processes import Processes

SAMPLER = "the fast sampler"
# Relative errors of the logits. A row that reads another's cache is off by about 1.
_ALLOWED = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
_ROOMS = 2, 4, 3  # the first row ends first, so another one is moved into its place


def probed_sampler(policy: Policy, processes: Processes, stop_ids: list[int]) -> Sampler:
    """A sampler that takes the fast path if that passes, and `generate` if not. A collective."""
    return Sampler(policy, processes, stop_ids, sampler_fault(policy, processes.any_rank))


def sampler_fault(policy: Policy, any_rank: AnyRank = bool, prefix_tokens: int = 5) -> str | None:
    """What is wrong with the fast path, and with the policy's other paths as it uses them, if anything."""
    if policy.packing != "tree":
        return "it needs tree packing"
    vocabulary = policy.model.get_input_embeddings().weight.shape[0]
    text = [(37 * index + 11) % min(vocabulary, 1000) for index in range(prefix_tokens + 24)]
    prefix, rest = text[:prefix_tokens], text[prefix_tokens:]
    prompts = [prefix + rest[:3], prefix + rest[3:13], prefix + rest[3:6] + rest[13:]]
    was_training, paths = policy.training, policy.paths
    found: dict[tuple[int, int], Tensor] = {}
    right: dict[tuple[int, int], Tensor] = {}

    def record(into: dict[Any, Tensor], first: int, logits: Tensor, rows: list[int], position: int) -> Tensor:
        """Both sides get the same next tokens, so that a near tie cannot send them different ways."""
        into |= {(first + row, position): each.float() for row, each in zip(rows, logits, strict=True)}
        return torch.tensor([rest[first + row + 3 * position] for row in rows], device=logits.device)

    def run_own(model: Any) -> None:
        for row, (prompt, room) in enumerate(zip(prompts, _ROOMS, strict=True)):
            generate(model, [prompt], [room], [], partial(record, right, row))

    try:
        policy.eval().call_model(lambda _: decode(policy, prompts, _ROOMS, [], partial(record, found, 0)))
        policy.use_paths([])
        policy.call_model(run_own)
        fault = hidden_limit(policy, "tree") or _difference(found, right, policy)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        policy.recover_from_exception()
        is_of_generate = isinstance(error, InputError)
        fault = "the model's own `generate` fails" if is_of_generate else f"it raised {cause_of(error)}"
    policy.train(was_training).use_paths(paths)
    return (fault or "it failed on another rank") if any_rank(fault is not None) else None


def _difference(found: dict[Any, Tensor], right: dict[Any, Tensor], policy: Policy) -> str | None:
    ours, theirs = (torch.stack([logits[key] for key in right]) for logits in (found, right))
    ours, theirs = (each - each.mean(-1, keepdim=True) for each in (ours, theirs))
    error = float((ours - theirs).norm() / theirs.norm())
    may_be_tf32 = policy.dtype == torch.float32 and policy.device.type == "cuda"  # it rounds as fp16 does
    if error <= _ALLOWED[torch.float16 if may_be_tf32 else policy.dtype]:
        return None
    return f"its logits differed from those of `generate` by {error:.1%}"
