"""Estimating a run's memory and time from the model's config, before any weights are loaded."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from looptrain.batching.layout import DEFAULT_MICRO_BATCH_TOKENS
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError
from looptrain.model.architecture import fused_experts, skeleton, towers_of
from looptrain.model.base import Base
from looptrain.model.vision.features import bytes_per_token, frozen_dtype
from looptrain.reporting.preflight import gigabytes
from looptrain.runtime.device import choose, detect, now
from looptrain.runtime.memory import reclaim_memory
from looptrain.runtime.processes import Processes
from looptrain.training.tuning.advice import advice
from looptrain.training.tuning.footprint import Footprint, count_weights, experts_per_token
from looptrain.training.tuning.machine import Machine
from looptrain.training.tuning.savings import OF_ACTIVATIONS, OF_WEIGHTS, Savings

_SHARE_OF_PEAK = 0.45  # about the share of a large matrix product's speed that training reaches
_TIMED_MATRIX_SIZE = {"cpu": 768, "mps": 2048, "cuda": 4096}


class MemoryEstimate(NamedTuple):
    footprint: Footprint
    savings: Savings  # the cheapest that fit. If none do, all that the config and the host's memory allow.
    tokens: int  # in a micro-batch
    longest: int  # the tokens that a micro-batch cannot go below
    feature_bytes: int  # the disk space for encoded images

    @property
    def fits(self) -> bool:
        return self.footprint.fits(self.tokens, self.savings)

    def shortage(self) -> str:
        """Which memory is too small, and what would help."""
        footprint, savings, tokens, longest, _ = self
        machine, on_host = footprint.machine, footprint.host_bytes(tokens, savings)
        if on_host > machine.host_bytes:
            keys = " and ".join(f"train.{name}" for name in savings.names if name.startswith("offload"))
            return (
                f"With {keys}, each process keeps {gigabytes(on_host)} in host memory, and has only "
                f'{gigabytes(machine.host_bytes)} free. Set {keys} to "auto", or get more host memory.'
            )
        return (
            f"The run needs about {gigabytes(footprint.needed_bytes(tokens, savings))}, and {machine.device} "
            f"has {gigabytes(machine.device_bytes)}. {advice(footprint, savings, tokens, longest)}"
        )

    def as_dict(self) -> dict[str, Any]:
        """As `inspect --json` and preflight.json have it."""
        footprint, savings, tokens, _, feature_bytes = self
        machine = footprint.machine
        found = {
            "needed_bytes": footprint.needed_bytes(tokens, savings),
            "available_bytes": machine.device_bytes,
            "device": machine.device,
            "offloaded_bytes": footprint.host_bytes(tokens, savings) * machine.processes,
            "savings": savings.names,
        }
        if not self.fits:
            found["shortage"] = self.shortage()
        return found | ({"feature_bytes": feature_bytes} if feature_bytes else {})


def estimate_memory(
    config: Config, base: Base, longest_tokens: int, machine: Machine, data: PreparedData | None = None
) -> MemoryEstimate:
    """The memory of each process, at the fastest settings that fit."""
    footprint, feature_bytes = Footprint(config, base, machine), 0
    given = footprint.given_savings
    if given.of_weights.names and not footprint.is_divisible:
        raise InputError(
            'train.sharding and train.offload_weights need weights that are plain, or in "nf4" or "fp4", and '
            f"those of {config.model.name} would be neither. Change model.quantization, or remove those keys."
        )
    if data and data.processor:
        weight_count, outputs, patches = _tower_size(base, data)
        if config.images.train_tower:  # backward holds the activations of one image
            footprint.tower_bytes = machine.dtype.itemsize * patches * outputs
        else:  # it is held beside the decoder until the images are encoded
            footprint.tower_bytes = frozen_dtype(machine.dtype).itemsize * weight_count
            feature_bytes = data.report.image_tokens * bytes_per_token(base.config, machine.dtype)

    longest = longest_tokens * (2 if config.method.row_kind == "pairs" else 1) + config.method.sampled_tokens
    footprint.longest_row = longest_tokens + config.method.sampled_tokens
    budget = config.train.micro_batch_tokens
    usual = DEFAULT_MICRO_BATCH_TOKENS[machine.device] if budget == "auto" else budget
    usual = max(longest, min(usual, config.train.global_batch_size * longest))
    fewest = longest if budget == "auto" else usual
    candidates = [
        MemoryEstimate(footprint, savings, tokens, longest, feature_bytes)
        for of_weights in footprint.more_savings(given, OF_WEIGHTS)
        for savings in footprint.more_savings(of_weights, OF_ACTIVATIONS)
        for tokens in (usual, fewest)
        if savings == given or footprint.host_bytes(tokens, savings) <= machine.host_bytes
    ]
    smallest = min(candidates, key=lambda each: footprint.needed_bytes(each.tokens, each.savings))
    return next((each for each in candidates if each.fits), smallest)


def place_weights(config: Config, base: Base, data: PreparedData, processes: Processes) -> MemoryEstimate:
    """Decide whether this job shards or offloads the weights, before they load. Call it on every rank."""
    if processes.device.type != "cpu":
        reclaim_memory(processes.device)  # in a notebook, an earlier run's model may still be there
    machines = processes.all_gather(Machine.here(processes.placement, processes.world_size))
    machine = replace(
        machines[0],
        device_bytes=min(each.device_bytes for each in machines),
        host_bytes=min(each.host_bytes for each in machines),
    )
    estimate = estimate_memory(config, base, len(data.train.longest()), machine, data)
    if estimate.footprint.host_bytes(estimate.tokens, estimate.savings) > machine.host_bytes:
        raise InputError(estimate.shortage())
    processes.is_sharded = estimate.savings.sharding
    processes.offloads_weights = estimate.savings.offload_weights
    return estimate


def _tower_size(base: Base, data: PreparedData) -> tuple[int, int, float]:
    """The towers' weights, the values that backward needs for a patch, and the largest image's patches."""
    assert data.processor
    model = skeleton(base, with_towers=True)
    weights = [weight for tower in towers_of(model).values() for weight in tower.parameters()]
    # The pixel values in a patch.
    patch = min((weight[0].numel() for weight in weights if weight.ndim > 3), default=768)
    side = max(side for each in data.loaded for side in [1, *each.store.summary.counts.image_sides])
    patches = data.processor.pixel_values_for((side, side)) / patch
    return sum(each.numel() for each in weights), sum(sum(w.shape) for w in weights if w.ndim == 2), patches


def estimate_seconds(
    config: Config, base: Base, tokens: float, data: PreparedData, share_read: float = 1
) -> float:
    """The time to train this many tokens in one process, with the images but without the evaluations."""
    model = skeleton(base)
    used = experts_per_token(model)
    experts = list(fused_experts(model).values())
    idle = sum(weight.numel() * (1 - used / len(weight)) for weight in experts)
    weights = count_weights(model) - idle
    # FLOPs for each weight: 2 in forward, 2 for the input's gradient, and 2 for its own if it is trained.
    operations = (4 if config.lora else 6) * weights * tokens
    if data.processor:
        weight_count, _, patches = _tower_size(base, data)
        # A trained tower runs forward twice and backward once, in every epoch.
        passes = 4 * config.train.epochs if config.images.train_tower else 1
        operations += 2 * weight_count * patches * passes * data.report.images / share_read
    return operations / (_SHARE_OF_PEAK * _measured_flops(config))


def _measured_flops(config: Config) -> float:
    placement = choose(detect(), config.train.device, config.train.precision)
    device = torch.device(placement.device.value)
    size, times = _TIMED_MATRIX_SIZE[device.type], []
    matrix = torch.rand(size, size, device=device).to(placement.dtype)
    for _ in range(5):
        started = now(device)
        matrix @ matrix
        times.append(now(device) - started)
    return 2 * size**3 / min(times)
