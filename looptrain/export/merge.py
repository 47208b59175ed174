"""Fold an adapter into its base, and write the result as an ordinary 16-bit model."""

import shutil
import warnings
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from looptrain.export.check import Checks, dtype_name, log_probs_of
from looptrain.terminal import say


def merge(model: PreTrainedModel | PeftModel, final: Path) -> PreTrainedModel:
    """Add the adapter, if any, to the weights. Returns a float16 model on the CPU, and destroys `model`.

    The type is float16 because bfloat16 has three bits fewer, and would round much of a small update away.
    """
    if not isinstance(model, PeftModel):
        return model.to("cpu", torch.float16)
    base = model.unload()
    _dequantize(base)
    base.to("cpu", torch.float32 if base.dtype == torch.float32 else torch.float16)
    head = base.get_output_embeddings()
    was_tied = head.weight is base.get_input_embeddings().weight
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")  # PEFT warns of tied weights, which are handled here
        adapted = PeftModel.from_pretrained(base, str(final), torch_device="cpu")
        if was_tied:  # untie them, or the head's update would change the embeddings too
            head.weight = torch.nn.Parameter(head.weight.detach().clone())
        merged = adapted.merge_and_unload().to(torch.float16).eval()
    head, embeddings = merged.get_output_embeddings(), merged.get_input_embeddings()
    tied = was_tied and torch.equal(head.weight, embeddings.weight)
    merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = tied
    if tied:
        head.weight = embeddings.weight
    return merged


def _dequantize(model: PreTrainedModel) -> None:
    """Replace each bitsandbytes layer with a plain one that holds the same rounded weights.

    The adapter was trained on top of those weights, so it must be added to them and not to the originals.
    """
    from peft.utils.integrations import dequantize_module_weight, get_bnb_param_type

    for name in [name for name, _ in model.named_modules()]:
        layer = model.get_submodule(name)
        if not get_bnb_param_type(getattr(layer, "weight", None)):
            continue
        weight = dequantize_module_weight(layer).to("cpu", model.dtype)
        transposed = getattr(layer, "source_cls", None) is Conv1D  # GPT-2 stores its weights transposed
        with torch.device("meta"):
            plain = (
                Conv1D(*weight.shape)
                if transposed
                else torch.nn.Linear(layer.in_features, layer.out_features)
            )
        plain.weight = torch.nn.Parameter(weight.T.contiguous() if transposed else weight)
        plain.bias = layer.bias
        model.set_submodule(name, plain)
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.remove_quantization_config(model)


def save_merged(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, final: Path, out: Path) -> None:
    """Save a standalone Transformers folder, with the stop tokens and prompt settings from `final`."""
    model.config.use_cache = True
    model.generation_config = GenerationConfig()  # a placeholder, since the base's may fail to save
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    for name in ("generation_config.json", "prompting.json"):
        shutil.copyfile(final / name, out / name)


def widen_if_overflowing(model: PreTrainedModel, checks: Checks) -> None:
    """Convert the model to bfloat16 if its activations overflow float16, as Gemma's do."""
    for case in checks.cases[:1]:
        if log_probs_of(model, case.prompt, case.answer).isnan().any():
            say("This model overflows in float16, so it is written in bfloat16.")
            model.to(torch.bfloat16)


def check_merged(out: Path, checks: Checks, trust_remote_code: bool) -> None:
    """Load the saved model again, and compare it with the trained one."""
    device_map = "auto" if torch.cuda.is_available() else None
    model = AutoModelForCausalLM.from_pretrained(
        out, device_map=device_map, trust_remote_code=trust_remote_code
    )
    checks.compare_model(model, dtype_name(model.dtype))
