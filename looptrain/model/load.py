"""Load a model's weights, and fit its vocabulary and stop tokens to the tokenizer."""

import copy
import re
from contextlib import nullcontext, suppress
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    modeling_utils,
)

from looptrain.compat import import_bitsandbytes
from looptrain.config.schema import ModelConfig
from looptrain.errors import InputError, LooptrainError, cause_of
from looptrain.kernels.attention.varlen import MAX_FLASH_HEAD_WIDTH
from looptrain.kernels.tree_scope import swapped
from looptrain.model.architecture import (
    both_ways_layers,
    fused_experts,
    is_multimodal,
    model_class,
    skeleton,
    token_embeddings,
    without_towers,
)
from looptrain.model.base import Base, fetch_weights
from looptrain.model.quantization import (
    FOUR_BIT,
    dequantizing_options,
    keep_trainable_layout,
    loading_options,
    packing_experts,
)
from looptrain.model.vision.tower import attach_towers
from looptrain.runtime.device import Choice, Placement
from looptrain.runtime.memory import free_bytes, is_out_of_memory


def load_model(
    base: Base,
    settings: ModelConfig,
    attention: str,
    dtype: torch.dtype | None,
    device: torch.device,
    *,
    pack_experts: bool = True,
    with_towers: bool = False,
) -> PreTrainedModel:
    """Load the base model onto `device`, quantized if the settings say so.

    Without a `dtype`, weights on the CPU stay memory-mapped, and take no memory until they are used.
    Without `pack_experts`, fused experts stay unquantized.
    """
    if settings.quantization != "none" or getattr(base.config, "quantization_config", None):
        import_bitsandbytes()
    fetch_weights(base)
    options = base.options | loading_options(settings, dtype or torch.float32, device)
    options |= dequantizing_options(base.config, settings)
    own = model_class(base.config) if is_multimodal(base.config) else None
    packs = pack_experts and settings.quantization in FOUR_BIT and bool(fused_experts(skeleton(base)))
    # Transformers first reserves GPU memory: too much for packed experts, and wrongly if it is short.
    skips_warmup = packs or (device.type == "cuda" and free_bytes(device) < 2**31)
    warmup = {(modeling_utils, "caching_allocator_warmup"): lambda *_: None} if skips_warmup else {}
    try:
        with swapped(warmup), packing_experts(settings, dtype) if packs else nullcontext():
            model, report = (without_towers(own) if own else AutoModelForCausalLM).from_pretrained(
                base.location,
                dtype=dtype or "auto",
                attn_implementation=_decoder_attention(attention, base.config),
                use_kernels=False,  # or Transformers may download and run kernels from the Hub
                ignore_mismatched_sizes=True,  # list them without raising; the error below names them
                output_loading_info=True,
                **options,
            )
    except Exception as error:  # each format and architecture fails in a way of its own
        if is_out_of_memory(error) or isinstance(error, LooptrainError):
            raise
        raise InputError(
            f"model.name: the weights of {settings.name} did not load ({cause_of(error)}). If a file is "
            "damaged, fetch it again. Otherwise install what it asks for, or choose another model."
        ) from None
    _refuse_incomplete(report, settings.name)
    if model.get_output_embeddings() is None:
        raise InputError(f"model.name: {settings.name} has no head that predicts text. Choose another model.")
    if own:
        model.__class__ = own
    if with_towers:
        attach_towers(model, base, dtype or torch.float32, device)
    keep_trainable_layout(model)
    return model


def _decoder_attention(attention: str, config: PreTrainedConfig) -> str | dict[str, str]:
    """Request this attention for the decoder only. A tower is built first, and may not support it."""
    if not is_multimodal(config):
        return attention
    text = config.get_text_config()
    parts = {key: attention if getattr(config, key, None) is text else "eager" for key in config.sub_configs}
    return parts | {"": attention}


def _refuse_incomplete(report: dict[str, Any], name: str) -> None:
    if mismatched := sorted(report["mismatched_keys"]):
        key, stored, wanted = mismatched[0]
        raise InputError(
            f"model.name: the config.json of {name} does not fit its weights: {key} is {list(stored)} in the "
            f"file, and {list(wanted)} by the config. Correct config.json, or fetch the model again."
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model.name: {name} lacks {len(missing)} weights, such as {missing[0]}, which would "
            "start at random. Name a complete causal language model."
        )


def usable_attention(base: Base, settings: ModelConfig, placement: Placement) -> Choice[str]:
    """The attention implementation chosen for this machine, or the next best that the model supports."""
    architecture = model_class(base.config)
    soft_cap = getattr(base.config.get_text_config(), "attn_logit_softcapping", None)
    usable = {
        "flash_attention_2": getattr(architecture, "_supports_flash_attn", False)
        and _supports_flash_attn(architecture, base.config),
        "sdpa": getattr(architecture, "_supports_sdpa", False) and not soft_cap,
        "eager": True,
    }
    wanted = placement.attention.value
    if usable[wanted] or (architecture is None and settings.attention != "auto"):
        return placement.attention
    if settings.attention != "auto":
        raise InputError(f'model.attention: {base.config.model_type} cannot use {wanted}. Set it to "auto".')
    return Choice("sdpa" if usable["sdpa"] else "eager", f"{base.config.model_type} cannot use {wanted}")


def _supports_flash_attn(architecture: Any, config: PreTrainedConfig) -> bool:
    """Whether flash-attn has all that the model needs. For attention sinks it does not."""
    text = config.get_text_config()
    widths = map(int, re.findall(r'head_dim": (\d+)', text.to_json_string(use_diff=False)))  # of any layer
    kernels = getattr(architecture, "_compatible_flash_implementations", None) or ["flash_attention_2"]
    needs_a_mask = getattr(config, "alibi", False) or getattr(text, "use_bidirectional_attention", False)
    needs_a_mask = needs_a_mask or both_ways_layers(config)
    return (
        "flash_attention_2" in kernels and max(widths, default=0) <= MAX_FLASH_HEAD_WIDTH and not needs_a_mask
    )


def grow_vocabulary(model: PreTrainedModel, size: int) -> None:
    """Enlarge the embeddings and the head to `size` tokens.

    New rows start at the mean of the old ones, so they are the same on every rank and at every load.
    """
    if size <= model.get_input_embeddings().weight.shape[0]:
        return
    old_sizes = [len(layer.weight) for layer in (*token_embeddings(model), model.get_output_embeddings())]
    model.resize_token_embeddings(size, mean_resizing=False)
    layers = *token_embeddings(model), model.get_output_embeddings()
    with torch.no_grad():
        for layer, rows in zip(layers, old_sizes, strict=True):
            layer.weight[rows:] = layer.weight[:rows].mean(0)


def known_stop_ids(model: PreTrainedModel) -> list[int]:
    """The tokens at which the model's generation config stops."""
    ids = model.generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def set_stop_tokens(model: PreTrainedModel, stop_token_ids: list[int], pad_token_id: int) -> None:
    """Put these stop tokens before the generation config's own. Its other settings stay.

    Some bases come with settings that Transformers refuses to save, such as a temperature without sampling.
    Those have no effect, and are dropped.
    """
    kept = GenerationConfig(
        do_sample=model.generation_config.do_sample,
        eos_token_id=list(dict.fromkeys([*stop_token_ids, *known_stop_ids(model)])) or None,
        pad_token_id=pad_token_id,
    )
    for key, value in model.generation_config.to_diff_dict().items():
        if key.startswith("_") or getattr(kept, key, None) is not None or key.startswith("output_"):
            continue
        trial = copy.copy(kept)
        setattr(trial, key, value)
        with suppress(ValueError):
            trial.validate(strict=True)
            kept = trial
    model.generation_config = kept
