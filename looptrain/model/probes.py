"""Probes: a fast path is used only after it has matched the model's own forward pass, on this device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from looptrain.batching.layout import Packing
from looptrain.data.example import Example
from looptrain.errors import InputError
from looptrain.kernels.tree_scope import swapped
from looptrain.model.architecture import decoder_of
from looptrain.model.comparison import AnyRank, Probe, trial_weights
from looptrain.model.image_probes import fall_back_for_images
from looptrain.model.policy import ATTENTION_KERNELS, COMPILED, FLA, Policy
from looptrain.runtime.device import Choice, configured
from looptrain.runtime.frozen_shards import FrozenShards
from looptrain.terminal import warn

_PACKINGS: tuple[Packing, ...] = ("tree", "flat", "padded")  # the fastest first
_TREE_KERNELS = *ATTENTION_KERNELS, FLA  # if one of these fails, the tree is still used, with a slower kernel
MATCHES = "matches the model's own forward pass"
_PROBED_TOKENS, _PROBED_WIDTH = 144, 96  # which gives tiles of 48 tokens


class ProbeResult(NamedTuple):
    packing: Choice[Packing]
    fallbacks: dict[str, str]  # each packing and fast path that was tried and is off, with the cause
    has_unused_weights: bool
    untrained: list[str]  # trainable weights that the model's own forward pass does not use


def choose_paths(
    policy: Policy, sample: Example, wanted: str, longest: int, any_rank: AnyRank = bool
) -> ProbeResult:
    """Give the policy the fastest packing and every fast path that passes. Every rank must call it.

    `wanted` is `train.packing`, and `longest` is the most tokens that a row can have.
    """
    packings = [name for name in _PACKINGS if wanted in ("auto", name)]
    refused: dict[Packing, str] = {}
    faults: dict[str, str | None] = dict.fromkeys(policy.possible_paths())

    def working() -> list[str]:
        return [path for path, fault in faults.items() if not fault]

    with trial_weights(policy):
        probe = Probe(policy, sample, longest, any_rank)
        probe.refuse_non_causal()
        # Everything is tried together first. Only if that fails is each part tried alone.
        if probe.fault(packings[0], working()):
            faults |= {
                path: probe.fault("padded", [path]) for path in faults if path not in ATTENTION_KERNELS
            }
            others = [path for path in working() if path not in _TREE_KERNELS]
            for packing in packings:
                if not (found := probe.fault(packing, others)):
                    break
                refused[packing] = found
            if packings[0] == "tree" and not refused:
                faults |= {
                    path: probe.fault("tree", [*others, path]) for path in _TREE_KERNELS if path in working()
                }
        for path, kernel in ATTENTION_KERNELS.items():
            if path in working() and (refused or kernel not in probe.kernels):
                del faults[path]  # no layer called it, so it is reported neither as on nor as failed
        untrained = probe.weights_without_gradient()
        policy.use_paths(working())
    reasons = "; ".join(f"not {packing}, as {found}" for packing, found in refused.items())
    if len(refused) == len(packings):
        remedy = "Choose another model" if policy.dtype == torch.float32 else 'Set train.precision = "fp32"'
        remedy = remedy if wanted == "auto" else 'Set it to "auto"'
        raise InputError(f"train.packing: no layout {MATCHES}: {reasons}. {remedy}.")
    policy.packing = packings[len(refused)]
    chosen = Choice(policy.packing, reasons or MATCHES) if wanted == "auto" else configured(policy.packing)
    fallbacks = {f"{packing} packing": fault for packing, fault in refused.items()}
    fallbacks |= {path: fault for path, fault in faults.items() if fault}
    if fault := fall_back_for_images(policy, any_rank):
        if wanted not in ("auto", "padded"):
            raise InputError(f'train.packing: {wanted} does not match the model: {fault}. Set it to "auto".')
        fallbacks[f"{chosen.value} packing"], chosen = fault, Choice(policy.packing, fault)
    return ProbeResult(chosen, fallbacks, probe.has_unused_weights or bool(untrained), untrained)


def path_fault(
    policy: Policy, sample: Example, packing: Packing, paths: Sequence[str], longest: int
) -> str | None:
    """Probe one packing with these paths. Returns what is wrong, if anything."""
    with trial_weights(policy):
        return Probe(policy, sample, longest, bool).fault(packing, paths)


def compilation_fault(
    policy: Policy, sample: Example, packing: Packing, longest: int, any_rank: AnyRank = bool
) -> str | None:
    """Probe the compiled form of the paths that are on, and leave them as they were."""
    before = policy.paths
    with trial_weights(policy):
        probe = Probe(policy, sample, longest, any_rank)
        # Training mode compiles the graph that training will use, but dropout would spoil the comparison.
        policy.train(not any_rank(probe.depends_on_training_mode()))
        fault = probe.fault(
            packing, [*(path for path in before if path != COMPILED), COMPILED], of_attention=False
        )
        policy.use_paths(before)
    return fault


def use_savings(
    policy: Policy, tiling: bool, offload: bool, embedding: bool, sample: Example, any_rank: AnyRank = bool
) -> None:
    """Turn these ways to save memory on or off. A new one must first match the model's own forward pass."""
    layers = policy.layers

    def offloading() -> None:
        layers.offloads = offload
        policy.host_embedding.use(embedding)

    is_untried = tiling and not (layers.tiles.is_on or layers.tiles.has_failed)
    if is_untried and (fault := _fault_of_saving(policy, lambda: layers.tiles.use(True), sample, any_rank)):
        layers.tiles.has_failed = True
        warn(f"tiling is off, so long rows take more memory: {fault}.")
    layers.tiles.use(tiling)
    if offload and not layers.offloads and (fault := _fault_of_saving(policy, offloading, sample, any_rank)):
        raise InputError(f"train.offload changes this model's result: {fault}. Set it to false.")
    offloading()


def _fault_of_saving(
    policy: Policy, turn_on: Callable[[], None], sample: Example, any_rank: AnyRank
) -> str | None:
    # The probe's rows are short, so its tiles are too. The attention kernels that it uses are not recorded.
    during = {(policy.layers.tiles, "width"): _PROBED_WIDTH, (policy.tree_attention, "kinds"): set()}
    paths = policy.paths
    with trial_weights(policy), swapped(during):
        probe = Probe(policy, sample, _PROBED_TOKENS, any_rank)
        _ = probe.rounding  # measured now, or a fault of the saving would count as rounding
        turn_on()
        fault = probe.fault(policy.packing, [path for path in paths if path != COMPILED], of_attention=False)
        policy.use_paths(paths)
    return fault


def frozen_policy(
    model: Any,
    dtype: torch.dtype,
    shards: FrozenShards | None,
    sample: Example,
    longest: int,
    any_rank: AnyRank,
) -> Policy:
    """A policy that is not trained, with every fast path that passes. Every rank must call it."""
    policy = Policy(model, dtype, model.device, shards).eval()
    if shards:  # memory is short, and the probes might not fit otherwise
        policy.layers.checkpointed = len(policy.layers)
    # The probes compare gradients, so one small weight near the input is left trainable.
    model.requires_grad_(False)
    vectors = (weight for weight in decoder_of(model).parameters() if weight.ndim == 1)
    next(vectors, model.get_input_embeddings().weight).requires_grad_()
    choose_paths(policy, sample, "auto", longest, any_rank)
    return policy.eval()
