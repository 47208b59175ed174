"""Tiny random models, synthetic rows and short runs on them. No check needs the network or user data."""

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from torch.nn.modules.module import register_module_forward_hook
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from looptrain.api import TrainResult, train
from looptrain.compat import missing_library
from looptrain.config.load import build_config
from looptrain.config.schema import LoraConfig, ModelConfig
from looptrain.data.example import Example
from looptrain.doctor.check import Failed, Skipped, require_several
from looptrain.model.base import find_base
from looptrain.model.comparison import relative_error
from looptrain.model.load import load_model
from looptrain.model.lora import add_adapter
from looptrain.model.policy import Policy
from looptrain.runs.folder import RunFolder
from looptrain.runs.history import read_lines
from looptrain.runtime.processes import Processes
from looptrain.runtime.sharding import train_in_fp32

LONGEST = 4096
_VOCABULARY = 256
_COMMON: dict[str, Any] = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": LONGEST,
    "initializer_range": 0.06,  # larger than usual, so that attention is sharp enough to show a wrong mask
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_GROUPED = _COMMON | {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 64}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
# Rounding must not change which experts a token gets. So each gets all, or `_fix_routes` assigns them.
_ALL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}
_SPARSE_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_ARCHITECTURES = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 70},
    "gemma2": _GROUPED
    | {"sliding_window": 70, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "qwen3": _GROUPED | {"num_hidden_layers": 5},  # enough for offloaded layers to take turns in a buffer
    "gpt2": _COMMON,  # with dropout in its attention and its residuals
    "gpt_oss": _GROUPED | _ALL_EXPERTS | {"sliding_window": 70, "rope_parameters": _ROPE},
    "qwen3_moe": _GROUPED | _SPARSE_EXPERTS,
    "qwen3_5_text": _GROUPED | _DELTA_RULE,
}


_RUN_SETTINGS = {
    "lora.rank": 8,
    "data.eval_size": 0,
    "train.max_steps": 3,
    "train.global_batch_size": 8,
    "train.learning_rate": 1e-2,
    "train.eps": 1e-4,  # or AdamW would scale the rounding errors of tiny gradients up to full steps
    "train.precision": "fp32",
    "train.tf32": False,
    "train.compile": False,
    "log.trackers": [],
}
_MORE_THAN_ANY_DEVICE_HAS = 2**56


def examples(count: int = 4) -> list[Example]:
    """Random examples of differing lengths, with a common prefix."""
    draw = np.random.default_rng(0)
    prefix = draw.integers(1, _VOCABULARY, 20)
    rows = [np.r_[prefix, draw.integers(1, _VOCABULARY, 10 + 37 * index % 61)] for index in range(count)]
    return [Example(row.astype(np.int32), np.arange(len(row)) >= 24) for row in rows]


def quantizations() -> list[str]:
    return ["none"] if missing_library("", "bitsandbytes") else ["none", "nf4"]


def saved_model(parent: Path, architecture: str) -> Path:
    folder = parent / architecture
    if not folder.exists():
        torch.manual_seed(0)
        config = AutoConfig.for_model(architecture, **_ARCHITECTURES[architecture])
        model = AutoModelForCausalLM.from_config(config)
        if architecture == "qwen3_moe":
            _fix_routes(model)
        # Under a launcher, the model's own `save_pretrained` writes on rank 0 alone.
        model.config.save_pretrained(folder)
        save_file(dict(model.named_parameters()), folder / "model.safetensors")
        words = Tokenizer(models.WordLevel({f"<{index}>": index for index in range(_VOCABULARY)}, "<1>"))
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<0>").save_pretrained(folder)
    return folder


@torch.no_grad()
def _fix_routes(model: Any) -> None:
    """Send each token to two experts by its id, with a wide margin. Every third expert gets no token.

    The first values of an embedding mark its experts. The routers read only those, and no layer adds to them.
    """
    count, ids = model.config.num_experts, torch.arange(_VOCABULARY)
    used = torch.tensor([expert for expert in range(count) if expert % 3])
    marks = model.get_input_embeddings().weight[:, :count].zero_()
    marks[ids, used[ids % len(used)]] = 1.0
    marks[ids, used[(ids + 1 + ids // len(used) % 3) % len(used)]] = 0.9
    for layer in model.model.layers:
        layer.mlp.gate.weight.copy_(0.5 * torch.eye(*layer.mlp.gate.weight.shape))
        layer.self_attn.o_proj.weight[:count] = 0
        layer.mlp.experts.down_proj[:, :count] = 0


def policy(
    folder: Path, device: torch.device, dtype: torch.dtype, quantization: Any = "none", dropout: float = 0.0
) -> Policy:
    """A policy loaded as training loads it, with an adapter that already changes the model."""
    settings = ModelConfig(name=str(folder), quantization=quantization)
    attention = "eager" if folder.name in ("gemma2", "gpt_oss") else "sdpa"  # SDPA lacks soft caps and sinks
    model = load_model(find_base(settings), settings, attention, dtype, device)
    # Attention's gradient is far larger than the experts', and would hide a fault in theirs.
    targets = ["experts" if folder.name == "qwen3_moe" else "all-linear"]
    model = add_adapter(model, LoraConfig(rank=8, alpha=8, dropout=dropout, targets=targets), [])
    built = Policy(model, dtype, device).eval()
    train_in_fp32(built)
    generator = torch.Generator().manual_seed(0)
    for weight in built.parameters():
        if weight.requires_grad:
            weight.detach().copy_(0.05 * torch.randn(weight.shape, generator=generator))
    return built


@dataclass
class TinyRuns:
    """Checks that train a tiny model for three steps, through the same code as any run."""

    folder: Path  # on rank 0
    processes: Processes

    def resume(self) -> str:
        _require_same_update(self._stopped_and_resumed("resumed", {}), self._uninterrupted)
        return "a run that was stopped and resumed ends as an uninterrupted one"

    def offload(self) -> str:
        """The side streams' copies must arrive in time, which only a real GPU can show."""
        plain = {"model.quantization": quantizations()[-1], "train.max_steps": 2}
        offloaded = self._train("offloaded", plain | {"train.offload": True, "train.offload_weights": True})
        if not self.processes.all_gather(offloaded.summary.get("choices", {}))[0]["tiling"]["value"]:
            raise Failed("tiles did not match the model's own forward pass")
        _require_same_update(offloaded, self._train("plain", plain))
        return "a run in tiles, with inputs and weights on the host, ends as a plain one"

    def out_of_memory(self) -> str:
        if self.processes.world_size > 1:
            raise Skipped("only a single process repeats a step; run doctor without a launcher for this")
        metrics = RunFolder(self.folder / "short").metrics
        failed: list[Policy] = []

        def exhaust_once(module: Any, *_: Any) -> None:
            if isinstance(module, Policy) and not failed and read_lines(metrics):  # in the second step
                failed.append(module)
                torch.empty(_MORE_THAN_ANY_DEVICE_HAS, dtype=torch.uint8, device=module.device)

        with register_module_forward_hook(exhaust_once):
            result = self._train("short", {})
        first, second, _ = (line["train/passes"] for line in result.metrics)
        if second <= first:
            raise Failed("the step was not repeated in smaller micro-batches")
        _require_same_update(result, self._uninterrupted)
        return "after a real out-of-memory error, smaller micro-batches gave the same update"

    def fsdp(self) -> str:
        require_several(self.processes.world_size)
        sharded = {"train.sharding": "fsdp"}
        _require_same_update(self._stopped_and_resumed("sharded", sharded), self._uninterrupted)
        auto = self._train("auto", sharded | {"train.precision": "auto", "train.max_steps": 1})
        loss, expected = auto.metrics[0]["train/loss"], self._uninterrupted.metrics[0]["train/loss"]
        if loss is None or not math.isclose(loss, expected, rel_tol=0.02):
            raise Failed(f"the first loss is {loss} in the device's precision, and {expected:.4g} in fp32")
        return "a sharded run that was stopped and resumed ends as an uninterrupted DDP run"

    def _stopped_and_resumed(self, name: str, settings: dict[str, Any]) -> TrainResult:
        stopped = self._train(name, settings | {"train.time_limit": "0s"})  # which allows one step
        if stopped.status != "stopped":
            raise Failed("the run did not stop at its time limit")
        return self._train(name, settings)

    @cached_property
    def _uninterrupted(self) -> TrainResult:
        return self._train("uninterrupted", {})

    @cached_property
    def _inputs(self) -> dict[str, str]:
        def write() -> dict[str, str]:
            rows = [
                {"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()}
                for each in examples(24)
            ]
            file = self.folder / "rows.jsonl"
            file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
            return {"model.name": str(saved_model(self.folder, "qwen3")), "data.path": str(file)}

        if not all(self.processes.all_gather(self.folder.is_dir())):
            raise Skipped("the machines share no temporary folder; set TMPDIR to one that they do")
        return self.processes.on_main(write)

    def _train(self, name: str, settings: dict[str, Any]) -> TrainResult:
        own = {"train.output_dir": str(self.folder / name), "train.device": self.processes.device.type}
        result = train(build_config({}, _RUN_SETTINGS | self._inputs | own | settings))
        # Only rank 0 is sure to have the last summary. Gathering it also waits for rank 0's files.
        if fallbacks := self.processes.all_gather(result.summary.get("fallbacks"))[0]:
            raise Failed("; ".join(f"{path} is off, as {cause}" for path, cause in fallbacks.items()))
        return replace(result, metrics=read_lines(RunFolder(result.output_dir).metrics))


def _require_same_update(result: TrainResult, plain: TrainResult) -> None:
    if not (error := relative_error(_updates(result), _updates(plain))) < 1e-3:
        raise Failed(f"the weights' update differs from a plain run's by {error:.1%}")


def _updates(result: TrainResult) -> torch.Tensor:
    """The run's update: its LoRA B matrices, which started at zero."""
    weights = load_file(result.output_dir / "final" / "adapter_model.safetensors")
    return torch.cat([weights[name].flatten() for name in sorted(weights) if "lora_B" in name])
