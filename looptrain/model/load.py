"""Load a model's weights, and fit its vocabulary and stop tokens to the tokenizer."""

from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from looptrain.compat import import_bitsandbytes
from looptrain.config.schema import ModelConfig
from looptrain.errors import InputError
from looptrain.model.base import Base, fetch_weights
from looptrain.model.quantization import dequantizing_options, keep_trainable_layout, loading_options
from looptrain.runtime.device import Choice, Placement


def load_model(
    base: Base, settings: ModelConfig, attention: str, dtype: torch.dtype | None, device: torch.device
) -> PreTrainedModel:
    """Load the base model onto `device`, quantized if the settings say so.

    Without a `dtype`, weights on the CPU stay memory-mapped, and take no memory until they are used.
    """
    if settings.quantization != "none" or getattr(base.config, "quantization_config", None):
        import_bitsandbytes()
    fetch_weights(base)
    options = base.options | loading_options(settings, dtype or torch.float32, device)
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            base.location,
            dtype=dtype or "auto",
            attn_implementation=attention,
            output_loading_info=True,
            **options,
            **dequantizing_options(base.config, settings),
        )
    except OSError as error:
        raise InputError(f"model.name: the weights of {settings.name} did not load: {error}") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model.name: {settings.name} lacks {len(missing)} weights, such as {missing[0]}, which would "
            "start at random. Name a complete causal language model."
        )
    keep_trainable_layout(model)
    return model


def usable_attention(base: Base, settings: ModelConfig, placement: Placement) -> Choice[str]:
    """The attention implementation chosen for this machine, or the next best that the model supports."""
    architecture = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(base.config), None)
    soft_cap = getattr(base.config.get_text_config(), "attn_logit_softcapping", None)
    usable = {
        "flash_attention_2": getattr(architecture, "_supports_flash_attn", False)
        and not getattr(base.config, "alibi", False),
        "sdpa": getattr(architecture, "_supports_sdpa", False) and not soft_cap,
        "eager": True,
    }
    wanted = placement.attention.value
    if usable[wanted] or (architecture is None and settings.attention != "auto"):
        return placement.attention
    if settings.attention != "auto":
        raise InputError(f'model.attention: {base.config.model_type} cannot use {wanted}. Set it to "auto".')
    return Choice("sdpa" if usable["sdpa"] else "eager", f"{base.config.model_type} cannot use {wanted}")


def grow_vocabulary(model: PreTrainedModel, size: int) -> bool:
    """Enlarge the embeddings and the head to `size` tokens. Returns whether they were smaller.

    New rows start at the mean of the old ones, so they are the same on every rank and at every load.
    """
    old_size = model.get_input_embeddings().weight.shape[0]
    if size <= old_size:
        return False
    model.resize_token_embeddings(size, mean_resizing=False)
    with torch.no_grad():
        for layer in model.get_input_embeddings(), model.get_output_embeddings():
            layer.weight[old_size:] = layer.weight[:old_size].mean(0)
    return True


def known_stop_ids(model: PreTrainedModel) -> list[int]:
    """The tokens at which the model's generation config stops."""
    ids = model.generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def set_stop_tokens(model: PreTrainedModel, stop_token_ids: list[int], pad_token_id: int) -> None:
    """Give the model a generation config with these stop tokens, followed by its own.

    The config is built anew, because some base models come with one that Transformers refuses to save.
    """
    old = model.generation_config
    sampling: dict[str, Any] = {}
    if old.do_sample:
        sampling = {key: getattr(old, key) for key in ("do_sample", "temperature", "top_p", "top_k")}
    model.generation_config = GenerationConfig(
        bos_token_id=old.bos_token_id,
        eos_token_id=list(dict.fromkeys([*stop_token_ids, *known_stop_ids(model)])) or None,
        pad_token_id=pad_token_id,
        **sampling,
    )
