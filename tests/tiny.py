"""Tiny random models, a byte-level tokenizer and synthetic rows: everything that a test can train on."""

import copy
import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 272
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
_GROUPED = _SIZES | {"intermediate_size": 128, "num_key_value_heads": 2}
_LOCAL = {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA = _GROUPED | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA = {
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 8,
    "mamba_n_groups": 2,
    "mamba_chunk_size": 16,
}
_NEMOTRON = {
    "layers_block_type": ["mamba", "attention", "mlp"],
    "num_hidden_layers": 3,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 128,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 8,
    "n_groups": 2,
    "chunk_size": 16,
}
_GEMMA4 = _GROUPED | _LOCAL
_GEMMA4 |= {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": 2 * _LOCAL["layer_types"],
    "global_head_dim": 32,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
    "pad_token_id": 0,
}
ARCHITECTURES = {
    "llama": _GROUPED,
    "gpt2": _SIZES | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "phi": _SIZES | {"intermediate_size": 128},
    "falcon": _SIZES,
    "gpt_neox": _SIZES | {"intermediate_size": 128},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 16},
    "mistral": _GROUPED | {"sliding_window": 4},
    "gemma2": _GROUPED | _LOCAL | {"attn_logit_softcapping": 0.05, "final_logit_softcapping": 2.0},
    "gemma3_text": _GROUPED | _LOCAL,
    "cohere": _GROUPED,
    "granite": _GROUPED | {"logits_scaling": 4.0, "attention_multiplier": 0.5},
    "mixtral": _GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": _GROUPED | _LOCAL | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "qwen3_moe": _GROUPED | _EXPERTS | {"head_dim": 16},
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "gemma4_text": _GEMMA4,
    "falcon_h1": _GROUPED | _MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": _GROUPED | _MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 4},
    "nemotron_h": _SIZES | _NEMOTRON,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = _TOWER | {"image_size": 28, "patch_size": 14}
# Each has the settings of its decoder, and those of its towers.
MULTIMODAL = {
    "gemma3": (ARCHITECTURES["gemma3_text"], {"vision_config": _VISION, "mm_tokens_per_image": 4}),
    "gemma4": (
        _GEMMA4,
        {
            "vision_config": _TOWER
            | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8},
            "audio_config": _TOWER | {"output_proj_dims": 32},
        },
    ),
    "qwen3_5": (_DELTA, {"vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}}),
    "mistral3": (
        _GROUPED | {"model_type": "mistral", "head_dim": 16},
        {"vision_config": _VISION | {"model_type": "pixtral", "head_dim": 16}},
    ),
}


def make_tokenizer(template=TEMPLATE):
    symbols = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(symbols[:3])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template)


def make_model(architecture="llama", **changes):
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    # Weights above the usual size make attention sharp, so that a wrong mask shows.
    text, towers = MULTIMODAL.get(architecture) or (ARCHITECTURES[architecture], None)
    settings = tokens | {"initializer_range": 0.1} | text | changes
    torch.manual_seed(0)
    if towers:
        config = AutoConfig.for_model(architecture, text_config=settings, **copy.deepcopy(towers))
        return AutoModelForImageTextToText.from_config(config)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings))


def save_model(folder, architecture="llama", template=TEMPLATE, **changes):
    make_model(architecture, **changes).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def sums(count, seed=0):
    """Prompt and completion rows whose answers differ in length."""
    draw = random.Random(seed)
    return [
        {
            "prompt": f"What is {n} plus {n % 7}?",
            "completion": f"It is {n + n % 7}" + "!" * draw.randrange(12),
        }
        for n in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
