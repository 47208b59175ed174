"""Try a GGUF converter before training, on a miniature: a small random model of the base's architecture.

No table of architectures could do this. Whether a converter works depends on its version and on the model's
settings, and Ollama imports several models that it then cannot run.
"""

import hashlib
import io
import math
import os
import shutil
import tempfile
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from looptrain.data.prompting import Prompting
from looptrain.errors import LooptrainError
from looptrain.export.check import KL_LIMITS, Checks
from looptrain.export.converters import Converter, GgufExport
from looptrain.export.gguf.llama_cpp import find_converter
from looptrain.model.architecture import fused_experts
from looptrain.model.base import Base
from looptrain.model.stored.conversion import empty_model
from looptrain.runs.predictions import predict_cases
from looptrain.storage.files import cache_folder
from looptrain.terminal import say, warn

_PROMPTS = "The harbour opens at dawn, and the first boat leaves at", "Seven and five make twelve, nine and"
_ANSWER = " six make fifteen"
_SMALL_ENOUGH = 30_000_000  # parameters
_WIDTH = 256  # the block size of K-quants
_EXPERTS = 4
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def try_converter(export: GgufExport, converter: Converter) -> None:
    """Export a miniature and check it. Raises LooptrainError if that fails.

    A pass is remembered until the model or a program changes, so that a resume does not wait for it again.
    """
    base, tokenizer = export.base, export.tokenizer
    programs = [find_converter(), *map(shutil.which, ("ollama", "llama-server", "llama-quantize"))]
    versions = [path and (path, os.stat(path).st_mtime_ns) for path in programs]
    model_key = base.location, base.config.to_json_string(), tokenizer.chat_template
    key = repr((converter, export.format, export.gguf_type, model_key, versions))
    passed = cache_folder() / "trials" / hashlib.sha256(key.encode()).hexdigest()[:24]
    if passed.exists():
        return
    say(f"Trying {converter.name} on a miniature of this model, since export.formats has {export.format}.")
    answer = tokenizer.encode(_ANSWER, add_special_tokens=False)[:4]
    rows = [{"prompt": tokenizer.encode(text), "reference": answer} for text in _PROMPTS]
    with tempfile.TemporaryDirectory() as scratch:
        merged = Path(scratch, "merged")
        try:
            model = miniature(base)
            checks = Checks(predict_cases(model, rows), KL_LIMITS["float16"])
            checks.prompts = [row["prompt"] for row in rows]
            checks.has_experts = bool(fused_experts(model))
            model.half().save_pretrained(merged)
        except Exception as error:  # an architecture may raise anything, and the converter is not at fault
            warn(f"The {export.format} export was not tried, since no miniature could be built: {error!r}")
            return
        del model
        tokenizer.save_pretrained(merged)
        prompting = Prompting("text", [tokenizer.eos_token_id])
        try:
            with redirect_stderr(io.StringIO()):  # its checks would read as if they were the trained model's
                export.write_with(converter, merged, prompting, Path(scratch, "miniature.gguf"), checks)
        except LooptrainError as error:
            raise LooptrainError(f"it failed on a miniature of this model. {error}") from None
    with suppress(OSError):
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def miniature(base: Base) -> PreTrainedModel:
    """The base's class with random float32 weights, made narrower if it is large.

    It keeps the vocabulary, the layers and the size of a head, by which other programs recognize a model.
    """
    settings = base.config.to_dict()
    settings.pop("quantization_config", None)
    text = settings.get("text_config", settings)
    for key in text:
        if "mtp_num" in key or "nextn" in key:  # layers for drafting, which Transformers does not build
            text[key] = 0

    def config() -> PreTrainedConfig:
        return type(base.config).from_dict(settings)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        empty = empty_model(replace(base, config=config()), torch.float32)
        if empty.num_parameters() > _SMALL_ENOUGH:
            _narrow(text)
            for name in set(base.config.sub_configs) - {"text_config"}:
                tower = settings.get(name) or {}
                tower |= {key: 1 for key in ("depth", "num_hidden_layers") if key in tower}
        model: PreTrainedModel = type(empty)._from_config(
            config(), dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    return model.eval()


def _narrow(text: dict[str, Any]) -> None:
    """Cut the hidden size, the feed-forward sizes and the number of experts in a decoder's settings."""
    counts = {key: value for key, value in text.items() if type(value) is int and value > 0}
    width, heads = counts["hidden_size"], counts["num_attention_heads"]
    if counts.get("head_dim", width // heads) * heads != width and not any("mamba" in key for key in counts):
        text["hidden_size"] = min(width, _WIDTH)
    else:  # the heads fill the hidden size, so all kinds of them are cut by the same factor
        factor = max(n for n in range(1, heads + 1) if heads % n == 0 and (n == 1 or width // n >= _WIDTH))
        scaled = ("hidden_size", "_heads", "n_groups", "d_ssm")
        text |= {key: math.ceil(value / factor) for key, value in counts.items() if key.endswith(scaled)}
        if "num_key_value_heads" in counts:
            text["num_key_value_heads"] = math.gcd(text["num_key_value_heads"], text["num_attention_heads"])
    if counts.get("query_pre_attn_scalar") == width // heads != counts.get("head_dim"):
        text["query_pre_attn_scalar"] = text["hidden_size"] // text["num_attention_heads"]
    text |= {key: min(value, _WIDTH) for key, value in counts.items() if key.endswith("intermediate_size")}
    text |= {key: 32 for key in counts if key == "hidden_size_per_layer_input"}  # a table for every layer
    if "topk_group" not in counts:  # experts in groups must keep their number
        text |= {
            key: min(counts[key], _EXPERTS)
            for key in (*_EXPERT_COUNTS, "num_experts_per_tok", "top_k_experts")
            if key in counts
        }
    text["initializer_range"] = text["hidden_size"] ** -0.5  # or a narrow model predicts all tokens alike
