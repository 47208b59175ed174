"""Checks of each precision and fast path on tiny models, using the same probes as training."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from looptrain.batching.collators import collate
from looptrain.batching.layout import Packing
from looptrain.compat import PEFT_FOR_EXPERTS, missing_library
from looptrain.config.schema import TrainConfig
from looptrain.doctor import tiny
from looptrain.doctor.check import Failed, Skipped, require
from looptrain.errors import InputError
from looptrain.kernels import loss
from looptrain.kernels.attention.probe import kernel_fault
from looptrain.kernels.attention.varlen import has_efficient_kernel, has_flash_kernel
from looptrain.kernels.compilation import missing_compiler
from looptrain.kernels.fused import FUSED_EXPERTS, possible_fusions
from looptrain.kernels.fused_experts import has_grouped_products
from looptrain.kernels.linear import dequantized, is_four_bit
from looptrain.kernels.recurrence import fla
from looptrain.kernels.tree_scope import swapped
from looptrain.model.comparison import probing, relative_error
from looptrain.model.policy import (
    CHUNKED_LOSS,
    COMPILED,
    COMPILED_LOSS,
    EFFICIENT,
    FLA,
    FLASH,
    ROTARY,
    Policy,
)
from looptrain.model.probes import compilation_fault
from looptrain.rollouts.probe import SamplerProbe, probe_sampler, probe_turns
from looptrain.runtime.device import DTYPES, Hardware, choose
from looptrain.training.optimizers import build_optimizers

# Relative errors of the losses and the gradient, against fp32 on the CPU. A broken kernel is off by about 1.
_TOLERANCE = {torch.float32: (1e-4, 1e-3), torch.float16: (2e-3, 0.02), torch.bfloat16: (0.01, 0.1)}
_WEIGHT_TOLERANCE = {"int8": 0.015, "nf4": 0.11}  # rounding normal values gives about 0.006 and 0.092
_LONG_WINDOW = 1100
_FUSED_MODELS = ["llama", "gemma2", "gpt2"]  # together they have every kind of fused layer


@dataclass
class FastPathChecks:
    """Each public method is a check. It returns what it found, or raises `Failed` or `Skipped`."""

    folder: Path
    hardware: Hardware
    device: torch.device
    dtype: torch.dtype  # the dtype that training would use

    def precision(self, name: str) -> str:
        try:
            choose(self.hardware, self.device.type, name)
        except InputError:
            raise Skipped("it needs a GPU of compute capability 8 or more") from None
        if name == "bf16" and self.device.type == "mps" and not self.hardware.mps_bf16:
            raise Skipped("it needs macOS 14 or later")
        return _compare(self._policy("llama", DTYPES[name]), self._reference())

    def tree_attention(self) -> str:
        return self._attention(["llama", "mistral", "gemma2", "gpt_oss"], [])

    def flash_attention(self) -> str:
        if not has_flash_kernel(self.device, self.dtype):
            raise Skipped("it needs an NVIDIA GPU of compute capability 8 or more, and PyTorch built with it")
        return self._attention(["llama", "mistral", "gpt_oss"], [FLASH])

    def efficient_attention(self) -> str:
        if not has_efficient_kernel(self.device):
            raise Skipped("it needs an NVIDIA GPU")
        return self._attention(["llama", "mistral", "gpt_oss"], [EFFICIENT])

    def hybrid(self) -> str:
        _probe(self._policy("qwen3_5_text"), [])
        return "Qwen3.5's convolution and delta rule follow the tree, and match the model's own"

    def flash_linear_attention(self) -> str:
        if not fla.suits_fla(self.device, self.dtype):
            raise Skipped("it needs a CUDA GPU and 16 bits")
        if not fla.has_fla():
            raise Skipped('it would make hybrid models faster: pip install "looptrain[fla]"')
        _probe(self._policy("qwen3_5_text"), [FLA])
        return "its delta rule follows the tree, and matches the model's own"

    def experts(self) -> str:
        _skip_without("peft", PEFT_FOR_EXPERTS)
        if not has_grouped_products(self.device):
            raise Skipped("grouped matrix products need a CPU or a CUDA GPU")
        for kind in tiny.quantizations():
            _probe(
                self._policy("qwen3_moe", quantization=kind), [FUSED_EXPERTS], f"with quantization {kind}, "
            )
        return f"adapted experts match PEFT's own, with quantization {' and '.join(tiny.quantizations())}"

    def chunked_loss(self) -> str:
        for architecture in "llama", "gemma2":
            policy = self._policy(architecture)
            policy.model.get_output_embeddings().requires_grad_()
            with swapped({(loss, "CHUNK"): {self.device.type: 20 * policy.vocabulary_size}}):
                _probe(policy, [CHUNKED_LOSS], f"on {architecture}, ", "padded")
        return "matches the model's own loss over several chunks, with a trained head and with a soft cap"

    def fused_layers(self) -> str:
        checked: dict[str, None] = {}
        for architecture in _FUSED_MODELS:
            policy = self._policy(architecture)
            for name in [*possible_fusions(policy.model), ROTARY]:
                _probe(policy, [name], f"{name}: ", "padded")
                checked[name] = None
        return f"{', '.join(checked)} match the layers that they replace"

    def sampler(self) -> str:
        for architecture, probe in self._sampler_probes.items():
            if probe.fault:
                raise Failed(f"on {architecture}, {probe.fault}")
        return "matches `generate`, with a sliding window, attention sinks, experts and a hybrid"

    def graphs(self) -> str:
        if self.device.type != "cuda":
            raise Skipped("it needs a CUDA GPU")
        for architecture, probe in self._sampler_probes.items():
            if probe.fault:
                raise Skipped("the sampler failed")
            if probe.graph_fault:
                raise Failed(f"on {architecture}, {probe.graph_fault}")
        return f"a replay matches the eager pass on {', '.join(self._sampler_probes)}"

    @cached_property
    def _sampler_probes(self) -> dict[str, SamplerProbe]:
        probes = {}
        for architecture, quantization in _sampled_models():
            policy = self._policy(architecture, quantization=quantization)
            policy.packing = "tree"
            policy.use_paths(policy.possible_paths())
            name = architecture if quantization == "none" else f"{architecture} in {quantization}"
            # With this prefix, the rows cross a window of 70.
            probe = probe_sampler(policy, self.device.type == "cuda", prefix_tokens=64)
            fault = probe.fault or probe_turns(policy, prefix_tokens=64)
            probes[name] = probe._replace(fault=fault)
        return probes

    def checkpointing(self) -> str:
        policy = self._policy("gpt2", dropout=0.2).train()
        policy.use_paths(policy.possible_paths())
        gradients = []
        for count, seed in (0, 0), (2, 0), (0, 1):
            policy.layers.checkpointed = count
            torch.manual_seed(seed)
            gradients.append(_losses_and_gradient(policy, "tree")[1])
        error, by_other_masks = (relative_error(each, gradients[0]) for each in gradients[1:])
        if not error < by_other_masks / 20:
            raise Failed(f"with dropout, gradient checkpointing changed the gradient by {error:.1%}")
        return "the gradient is the same with dropout on"

    def quantized(self, kind: str) -> str:
        _skip_without("bitsandbytes")
        policy = self._policy("llama", quantization=kind)
        with torch.no_grad():  # training evaluates first, and on some CPUs that has corrupted later gradients
            policy.cross_entropy(collate(tiny.examples(), "padded"))
        _probe(policy, possible_fusions(policy.model))
        # The reference gets the same rounded weights, or the quantization error could hide a kernel's error.
        reference = self._reference()
        for name, layer in policy.named_modules():
            if (rounded := _rounded_weight(layer)) is not None:
                weight = reference.get_parameter(f"{name}.weight").detach()
                if not (error := relative_error(rounded, weight)) <= _WEIGHT_TOLERANCE[kind]:
                    raise Failed(f"a quantized weight is {error:.1%} from the original")
                weight.copy_(rounded)
        return f"with the same rounded weights, {_compare(policy, reference, kind == 'int8')}"

    def optimizer_8bit(self) -> str:
        _skip_without("bitsandbytes")
        if self.device.type == "mps":
            raise Skipped("bitsandbytes has no kernel for it on MPS")
        gradients = torch.randn(3, 128, 128, generator=torch.Generator().manual_seed(0)).to(self.device)
        weights = []
        for settings in TrainConfig(optimizer="adamw_8bit"), TrainConfig(optimizer="adamw"):
            layer = nn.Linear(128, 128, bias=False, device=self.device)
            weights.append(nn.init.zeros_(layer.weight))
            (optimizer,) = build_optimizers(layer, settings)
            for gradient in gradients:
                layer.weight.grad = gradient.clone()
                optimizer.step()
        if not (error := relative_error(*weights)) < 0.1:
            raise Failed(f"three steps differed from AdamW's by {error:.1%}")
        return "three steps follow AdamW's"

    def compilation(self) -> str:
        if missing := missing_compiler(self.device):
            raise Skipped(missing)
        policy, (sample, *_) = self._policy("llama"), tiny.examples()
        torch.compiler.reset()
        if COMPILED_LOSS in policy.possible_paths():
            _probe(policy, [COMPILED_LOSS], "in the compiled loss, ", "padded")
        policy.use_paths(policy.possible_paths())
        require(compilation_fault(policy, sample, "tree", tiny.LONGEST))
        policy.train().use_paths([*policy.paths, COMPILED])
        with torch.compiler.set_stance("fail_on_recompile"):
            _losses_and_gradient(policy, "tree")
        return "a compiled layer matches the model's own, and takes another length without recompiling"

    def _attention(self, architectures: list[str], paths: list[str]) -> str:
        kernels = set()
        for architecture in architectures:
            policy = self._policy(architecture)
            _probe(policy, paths, f"on {architecture}, ")
            for kind in policy.tree_attention.kinds:
                kernels.add(kind.kernel)
                if kind.window:
                    longer = kind._replace(window=_LONG_WINDOW)
                    require(kernel_fault(longer, tiny.LONGEST, self.device, self.dtype))
        used = ", ".join(sorted(kernels))
        return f"matches the model's own, across tiles and sliding windows; kernels: {used}"

    def _policy(self, architecture: str, dtype: torch.dtype | None = None, **options: Any) -> Policy:
        folder = tiny.saved_model(self.folder, architecture)
        return tiny.policy(folder, self.device, dtype or self.dtype, **options)

    def _reference(self) -> Policy:
        return tiny.policy(tiny.saved_model(self.folder, "llama"), torch.device("cpu"), torch.float32)


def _probe(policy: Policy, paths: list[str], where: str = "", packing: Packing = "tree") -> None:
    with probing(policy, tiny.examples()[3], tiny.LONGEST) as probe:
        if fault := probe.fault(packing, paths):
            raise Failed(where + fault)


def _sampled_models() -> list[tuple[str, str]]:
    """The architecture and quantization of each model that the sampler is checked on."""
    mixtures = [] if missing_library("", "peft", PEFT_FOR_EXPERTS) else ["qwen3_moe"]
    quantized = [(each, kind) for each in ("llama", *mixtures) for kind in tiny.quantizations()]
    return [*quantized, *((each, "none") for each in ("mistral", "gpt_oss", "qwen3_5_text"))]


def _compare(policy: Policy, reference: Policy, is_int8: bool = False) -> str:
    policy.use_paths([])
    errors = list(
        map(relative_error, *(_losses_and_gradient(each, "padded") for each in (policy, reference)))
    )
    seen = f"the losses are {errors[0]:.2%} and the gradient {errors[1]:.2%} from fp32 on the CPU"
    allowed = _TOLERANCE[torch.bfloat16 if is_int8 else policy.dtype]  # int8 rounds the activations too
    if not (errors[0] <= allowed[0] and errors[1] <= allowed[1]):
        raise Failed(seen)
    return seen


def _rounded_weight(layer: Any) -> Tensor | None:
    """The values that a layer of bitsandbytes stands for, in fp32 on the CPU. None for any other layer."""
    if not type(layer).__module__.startswith("bitsandbytes"):
        return None
    if is_four_bit(layer):
        return dequantized(layer).float().cpu()
    values: Tensor = layer.weight.data * layer.state.SCB[:, None] / 127
    return values.cpu()


def _losses_and_gradient(policy: Policy, packing: Packing) -> tuple[Tensor, Tensor]:
    policy.zero_grad()
    result = policy.cross_entropy(collate(tiny.examples(), packing))
    result.total.backward()
    gradients = [weight.grad.flatten() for weight in policy.parameters() if weight.grad is not None]
    return result.losses.cpu(), torch.cat(gradients).cpu()


def _skip_without(library: str, version: str | None = None) -> None:
    if missing := missing_library("This check", library, version):
        raise Skipped(missing)
