"""A tiny random model of any architecture in Transformers, made by shrinking its default config."""

import dataclasses
import inspect
import itertools
import re
import sys
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

VOCABULARY = 320
_MOST_WEIGHTS = 20_000_000
# A whole-number setting takes the value of the first pattern that its name matches.
_SIZES = {
    r".*vocab_size(_per_layer_input)?|codebook_size|num_embeddings": VOCABULARY,
    r"n_groups?|topk_group|mamba_n_groups|num_expert_groups?|first_k_dense_replace|num_dense_layers": 1,
    r"num_nextn_predict_layers|num_kv_shared_layers|mtp_num_hidden_layers": 0,
    r"index_?topk|.*index.*top_?k.*": 2048,  # sparse attention then keeps every key, and no tie decides which
    r"attn_layer_period": 2,
    r"attn_layer_offset": 1,
    r".*(experts_per_tok(en)?|top_?k(_experts)?|moe_k)": 2,
    r".*shared_experts?|index.*(kv|num)_heads": 1,
    r".*experts?(_num)?": 4,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim|.*d_state|.*state_size": 8,
    r".*(head_dim|head_size|d_head|kv_channels|d_kv|headdim|_rank|_size_per_layer_input)": 16,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 8,
    r".*(key_value_heads|kv_heads|key_heads|kv_n_heads)": 2,
    r".*(heads?|head_num)": 4,
    r"sliding_window|attention_chunk_size|window_size": 24,
    r"mamba_d_ssm": 128,
    r".*hidden_size.*|d_model|n_embd|dim|.*embed(ding)?_(dim|size)|emb_dim|.*projection_dim|lru_width": 64,
    r".*(intermediate|ffn|mlp|inner|dff|d_ff).*|codebook_dim|base_channels|latent_channels": 64,
}
_LAYERS = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth"
_UNSET_SIZES = r"head_dim|num_key_value_heads|.*experts.*|moe_intermediate_size|sliding_window"
_OWN_SETTINGS = {  # what these need, and their default configs do not suggest
    "mamba2": {"num_heads": 8},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 4},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "longcat_flash": {"head_dim": 8},
    "xmod": {"default_language": "en_XX"},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 300},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 300},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}
_NEEDS_MORE_THAN_TEXT = r"pixel_values|required positional argument"


class _Recipe(NamedTuple):
    """One way to shrink. No single way obeys every architecture's rules."""

    layers: int
    keeps_layer_kinds: bool
    fills_unset_sizes: bool
    has_grouped_heads: bool


def tiny_model(model_type: str) -> Any:
    """The first shrunken form that runs on a text, or says that it needs more. Raises if there is none."""
    is_image_text = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto = transformers.AutoModelForImageTextToText if is_image_text else transformers.AutoModelForCausalLM
    default, errors = transformers.CONFIG_MAPPING[model_type](), []
    for recipe in itertools.starmap(
        _Recipe, itertools.product((4, 8), (True, False), (False, True), (True, False))
    ):
        model = None
        try:
            config = type(default)(**_shrunken(default, recipe))
            with torch.device("meta"):
                weights = auto.from_config(config).num_parameters()
            if weights > _MOST_WEIGHTS:
                raise ValueError(f"it still has {weights:,} weights")
            torch.manual_seed(0)
            model = auto.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
            if not config.is_encoder_decoder:
                logits = model(input_ids=torch.arange(3, 43)[None], use_cache=False).logits
                if not logits.isfinite().all():
                    raise ValueError("its logits are not finite")
            return model
        except Exception as error:
            if model is not None and re.search(_NEEDS_MORE_THAN_TEXT, str(error)):
                return model
            errors.append(error)
    raise errors[0]


def _shrunken(config: PreTrainedConfig, recipe: _Recipe) -> dict[str, Any]:
    """Keywords for the config's class that make it small."""
    settings: dict[str, Any] = {}
    fields = {field.name for field in dataclasses.fields(config)}
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            settings[key] = _shrunken(value, recipe) | {"model_type": value.model_type}
        elif key in fields and (small := _setting(config, key, value, recipe)) is not None:
            settings[key] = small
    if "qk_rope_head_dim" in settings:  # latent attention derives its own
        settings.pop("head_dim", None)
    return settings | _OWN_SETTINGS.get(config.model_type, {})


def _setting(config: Any, key: str, value: Any, recipe: _Recipe) -> Any:
    """The setting's small value, or None to leave it to the config."""
    if key == "is_decoder":
        return True if not config.is_encoder_decoder else None
    if key == "initializer_range":
        return 0.05  # larger than usual, so that attention is sharp and a wrong mask shows
    if re.fullmatch(r"(bos|eos|pad)_token_id", key):
        return ("pad", "bos", "eos").index(key[:3])
    if key == "rope_parameters" and value:
        return _with_small_sections(config, value)
    if isinstance(value, list | tuple) and value and len(value) == getattr(config, "num_hidden_layers", None):
        kinds = list({repr(each): each for each in value}.values())
        chosen = [kinds[index % len(kinds)] for index in range(recipe.layers)]
        return [_size(key, each, recipe) or each for each in chosen] if recipe.keeps_layer_kinds else None
    if value is None and recipe.fills_unset_sizes and re.fullmatch(_UNSET_SIZES, key):
        return _size(key, 99, recipe)
    if type(value) is int and re.search(r"token_(id|index)$", key) and value >= VOCABULARY:
        return VOCABULARY - 1 - value % 40
    return _size(key, value, recipe)


def _size(key: str, value: Any, recipe: _Recipe) -> int | None:
    if type(value) is not int or value <= 0:
        return None
    if re.fullmatch(_LAYERS, key):
        return recipe.layers
    if "key_value_heads" in key and not recipe.has_grouped_heads:
        return 4
    size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
    return size if size is None or "head" in key else min(size, value)


def _with_small_sections(config: Any, rope: dict[str, Any]) -> dict[str, Any]:
    """Multimodal rotary embeddings divide a head into three sections, which must add up to its half."""
    module = sys.modules[type(config).__module__]
    if "rope_type" not in rope or "mrope_section" not in inspect.getsource(module):
        return rope
    half = int(getattr(config, "qk_rope_head_dim", 0) and 4 or 8 * rope.get("partial_rotary_factor", 1))
    return rope | {"mrope_section": [half - 2 * (half // 3), half // 3, half // 3]}
