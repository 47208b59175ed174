"""Tiny random models, a byte-level tokenizer and synthetic rows: everything that a test can train on."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 272
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
_GROUPED = _SIZES | {"intermediate_size": 128, "num_key_value_heads": 2}
_LOCAL = {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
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
    settings = tokens | {"initializer_range": 0.1} | ARCHITECTURES[architecture] | changes
    torch.manual_seed(0)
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
