"""Probes: a fast path is used only after it has matched the model's own forward pass, on this device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from looptrain.batching.layout import Packing
from looptrain.data.example import Example
from looptrain.errors import InputError
from looptrain.kernels.tree_scope import swapped
from looptrain.model.architecture import decoder_of
from looptrain.model.comparison import AnyRank, Probe, probing
from looptrain.model.image_probes import fall_back_for_images
from looptrain.model.policy import ATTENTION_KERNELS, COMPILED, Policy
from looptrain.runtime.device import Choice, configured
from looptrain.runtime.frozen_shards import FrozenShards
from looptrain.terminal import warn

_PACKINGS: tuple[Packing, ...] = ("tree", "flat", "padded")  # the fastest first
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
    paths, faults = policy.possible_paths(), {}
    with probing(policy, sample, longest, any_rank) as probe:
        probe.refuse_non_causal()
        for packing in packings:
            # Everything is tried together first. Only if that fails is each part tried by itself.
            if not probe.fault(packing, paths):
                break
            if not (fault := probe.fault(packing, [])):
                faults = _faults_by_path(probe, packing, paths)
                break
            refused[packing] = fault
        untrained = probe.weights_without_gradient()
        # A kernel that no layer calls is reported neither as on nor as failed.
        unused = {path for path, name in ATTENTION_KERNELS.items() if refused or name not in probe.kernels}
        probe.paths_afterwards = [path for path in paths if path not in faults and path not in unused]
    reasons = "; ".join(f"not {packing}, as {found}" for packing, found in refused.items())
    if len(refused) == len(packings):
        remedy = "Choose another model" if policy.dtype == torch.float32 else 'Set train.precision = "fp32"'
        remedy = remedy if wanted == "auto" else 'Set it to "auto"'
        raise InputError(f"train.packing: no layout {MATCHES}: {reasons}. {remedy}.")
    policy.packing = packings[len(refused)]
    chosen = Choice(policy.packing, reasons or MATCHES) if wanted == "auto" else configured(policy.packing)
    fallbacks = {f"{packing} packing": fault for packing, fault in refused.items()} | faults
    if fault := fall_back_for_images(policy, any_rank):
        if wanted not in ("auto", "padded"):
            raise InputError(f'train.packing: {wanted} does not match the model: {fault}. Set it to "auto".')
        fallbacks[f"{chosen.value} packing"], chosen = fault, Choice(policy.packing, fault)
    return ProbeResult(chosen, fallbacks, probe.has_unused_weights or bool(untrained), untrained)


def _faults_by_path(probe: Probe, packing: Packing, paths: Sequence[str]) -> dict[str, str]:
    """Add one path after another, and leave out each that fails. Those that remain have passed together."""
    faults: dict[str, str] = {}
    for count, path in enumerate(paths, 1):
        if fault := probe.fault(packing, [each for each in paths[:count] if each not in faults]):
            faults[path] = fault
    return faults


def compilation_fault(
    policy: Policy, sample: Example, packing: Packing, longest: int, any_rank: AnyRank = bool
) -> str | None:
    """Probe the compiled form of the paths that are on, and leave them as they were."""
    paths = [*(path for path in policy.paths if path != COMPILED), COMPILED]
    with probing(policy, sample, longest, any_rank) as probe:
        # Training mode compiles the graph that training will use, but dropout would spoil the comparison.
        policy.train(not any_rank(probe.depends_on_training_mode()))
        return probe.fault(packing, paths, of_attention=False)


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
    paths = [path for path in policy.paths if path != COMPILED]
    with swapped(during), probing(policy, sample, _PROBED_TOKENS, any_rank) as probe:
        _ = probe.rounding  # measured now, or a fault of the saving would count as rounding
        turn_on()
        return probe.fault(policy.packing, paths, of_attention=False)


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
