"""Models with random weights and rows of random tokens, in the shapes of real ones."""

import gc
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from tests.tiny import make_tokenizer


@dataclass(frozen=True)
class ModelShape:
    width: int
    inner: int
    layers: int
    heads: int
    key_heads: int
    vocabulary: int
    tied: bool = False
    family: str = "llama"
    more: dict = field(default_factory=dict)  # the family's own settings
    positions: int = 8192


def _hybrid(head_width, linear_heads, linear_width):
    """Qwen3.5: three layers of the gated delta rule for each layer of attention."""
    heads = {"linear_num_key_heads": linear_heads, "linear_num_value_heads": linear_heads}
    widths = {"linear_key_head_dim": linear_width, "linear_value_head_dim": linear_width}
    return {"family": "qwen3_5_text", "more": heads | widths | {"head_dim": head_width}}


def _mixture(head_width, experts, used, inner):
    more = {"num_experts": experts, "num_experts_per_tok": used, "moe_intermediate_size": inner}
    return {"family": "qwen3_moe", "more": more | {"head_dim": head_width}}


@dataclass(frozen=True)
class RowShape:
    """A row is a prefix that all rows share, a prompt of its own and an answer, whose tokens are targets."""

    shared: int
    prompt: tuple[float, float]  # the length's mean and standard deviation
    answer: tuple[float, float]

    def shrunk(self, factor):
        prompt, answer = ([each / factor for each in pair] for pair in (self.prompt, self.answer))
        return replace(self, shared=self.shared // factor, prompt=tuple(prompt), answer=tuple(answer))


# Llama 3 8B, Llama 3.2 1B, Qwen3.5 2B, and 8 of the 48 layers of Qwen3-30B-A3B.
MODELS = {
    "8b": ModelShape(4096, 14336, 32, 32, 8, 128256),
    "1b": ModelShape(2048, 8192, 16, 32, 8, 128256, tied=True),
    "hybrid": ModelShape(2048, 6144, 24, 8, 2, 248320, tied=True, **_hybrid(256, 16, 128)),
    "moe": ModelShape(2048, 6144, 8, 32, 4, 151936, **_mixture(128, 128, 8, 768)),
}
# As their published config.json files have them.
_QWEN3 = {"family": "qwen3", "more": {"head_dim": 128}, "positions": 40960}
REAL_MODELS = {
    "Llama 3.2 1B": replace(MODELS["1b"], positions=131072),
    "Qwen3 4B": ModelShape(2560, 9728, 36, 32, 8, 151936, tied=True, **_QWEN3),
    "Llama 3.1 8B": replace(MODELS["8b"], positions=131072),
    "Qwen3 14B": ModelShape(5120, 17408, 40, 40, 8, 151936, **_QWEN3),
    "Qwen3 32B": ModelShape(5120, 25600, 64, 64, 8, 151936, **_QWEN3),
    "Llama 3.1 70B": ModelShape(8192, 28672, 80, 64, 8, 128256, positions=131072),
}
SMALL_MODELS = {
    "8b": ModelShape(64, 224, 3, 4, 1, 1024),
    "1b": ModelShape(32, 128, 2, 4, 1, 1024, tied=True),
    "hybrid": ModelShape(32, 96, 4, 2, 1, 1024, tied=True, **_hybrid(32, 2, 16)),
    "moe": ModelShape(32, 96, 2, 4, 1, 1024, **_mixture(8, 8, 2, 16)),
}
# Qwen3.5 0.8B at half its width, with SmolLM2's vocabulary: 153M weights.
CPU_HYBRID = ModelShape(512, 1792, 24, 4, 1, 49152, tied=True, **_hybrid(256, 8, 128))
# The last three are statistics of the workloads in speed.py, under SmolLM2's tokenizer.
ROWS = {
    "long": RowShape(0, (0, 0), (4096, 0)),
    "gsm8k": RowShape(24, (66, 22), (124, 55)),
    "alpaca": RowShape(24, (19, 5.4), (13.5, 6.9)),
    "tools": RowShape(341, (19, 2.1), (38, 10)),
}


def model_config(shape, eos_token_id=None):
    return AutoConfig.for_model(
        shape.family,
        **shape.more,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=shape.positions,
        rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
        bos_token_id=None,
        eos_token_id=eos_token_id,
    )


def save_model(shape, folder, device, tokenizer=None):
    """Draw the weights on the device, which for billions is far quicker, and save them in bf16."""
    tokenizer = tokenizer or make_tokenizer()
    config = model_config(shape, tokenizer.eos_token_id)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, max_shard_size="4GB")
    tokenizer.save_pretrained(folder)
    del model
    gc.collect()
    torch.cuda.empty_cache()


def make_rows(shape, count, vocabulary):
    """Some tokens are far more common than others, as in text, so that training lowers the loss."""
    draw, first = np.random.default_rng(0), len(make_tokenizer())

    def tokens(number):
        return (first + draw.zipf(1.3, number) % (vocabulary - first)).tolist()

    def some(mean, deviation):
        """Real lengths have a long tail to the right, as a gamma distribution does."""
        return round(draw.gamma((mean / deviation) ** 2, deviation**2 / mean) if deviation else mean)

    prefix, rows = tokens(shape.shared), []
    for index in range(count):
        prompt, answer = some(*shape.prompt), max(1, some(*shape.answer))
        own = tokens(prompt + answer)
        own[0] = first + index % (vocabulary - first)  # so that rows share the prefix and no more
        ids, context = prefix + own, max(1, shape.shared + prompt)
        rows.append({"input_ids": ids, "labels": [-100] * context + ids[context:]})
    return rows
