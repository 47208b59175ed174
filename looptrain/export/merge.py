"""Write a run's result as an ordinary 16-bit model, in the files and under the names of its base."""

import math
import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from looptrain.data.render.processor import load_processor
from looptrain.export.check import KL_LIMITS, Checks, dtype_name, likeliest, predict_case, with_pixels
from looptrain.kernels.recurrence.tree_recurrence import without_gpu_kernels
from looptrain.model.architecture import fused_experts
from looptrain.model.base import Base
from looptrain.model.stored.adapter import adapt, grow_streamed
from looptrain.model.stored.conversion import empty_model
from looptrain.model.stored.lazy import LazyTensor, loaded, placeholder
from looptrain.model.stored.model import StoredModel, loaded_types, streamed_model
from looptrain.model.stored.write import save_processor, save_tokenizer, write_model
from looptrain.runs.base_identity import UNIDENTIFIED
from looptrain.runs.predictions import CheckCase, predict_cases, read_predictions, read_prompts
from looptrain.runs.result import final_as_model
from looptrain.runs.stored import StoredRun
from looptrain.runtime.device import DTYPES
from looptrain.terminal import progress, say

_ROUNDING_MARGIN = 3  # other kernels round about as much, but not at the same positions


def write_merged(run: StoredRun, base: Base, tokenizer: Any, out: Path) -> Checks:
    """Write and check a standalone Transformers folder. Returns the checks, for what is made from it.

    `base` is an adapter's base model, or a full fine-tune's own final/.
    """
    config = run.config
    settings = config.model if config.lora else final_as_model(config.model, run.final)
    trained_in = DTYPES[run.summary.choices.get("precision", {}).get("value", "fp32")]
    stored = StoredModel(base, settings, trained_in, run.summary.packs_experts)

    image_settings = run.prompting.image_settings
    with_towers = image_settings is not None or config.images.train_tower

    def trained_model(dtype: torch.dtype) -> tuple[Any, Mapping[str, Tensor]]:
        """The model with its adapter unmerged, and its weights, which are merged as they are read."""
        model = stored.streamed(dtype, with_towers)
        if config.lora is None:
            return model, model.state_dict(keep_vars=True)
        if settings.added_tokens:
            grow_streamed(model, len(tokenizer))
        return adapt(model, run.final)

    model, weights = trained_model(torch.float32)  # so each weight is rounded only once, when it is written
    checks = _checks_for(run, base, model, trained_in)
    if run.predictions.exists() and trained_in != torch.float32:
        checks.unrounded = cache(lambda: _unrounded(checks, model, trained_model(trained_in)[0]))

    def write_and_predict(
        stored_as: torch.dtype, run_in: torch.dtype | None = None
    ) -> list[dict[int, float]]:
        _write_weights(stored, model, weights, stored_as, out)
        save_tokenizer(tokenizer, out)
        save_processor(base, image_settings, out)
        if checks.processor:  # from now on the saved one, so that it is checked too
            checks.processor = load_processor(str(out), None, "auto")
        return checks.predictions_of(streamed_model(out, settings.trust_remote_code, run_in, with_towers))

    out.mkdir(exist_ok=True)
    stored_as = torch.float16  # bfloat16 has three bits fewer, and would round much of a small update away
    tops = write_and_predict(stored_as)
    if any(math.isnan(value) for top in tops for value in top.values()):
        say("This model overflows in float16, so it is written in bfloat16.")
        stored_as = torch.bfloat16
        # Run in float32, or the rounding of its activations would hide a fault in its weights.
        tops = write_and_predict(stored_as, torch.float32)
    checks.compare("Transformers", dtype_name(stored_as), tops)
    shutil.copyfile(run.final / "generation_config.json", out / "generation_config.json")
    return checks


def _write_weights(
    stored: StoredModel, model: Any, weights: Mapping[str, Tensor], dtype: torch.dtype, out: Path
) -> None:
    types = loaded_types(empty_model(stored.base, dtype), dtype)
    cast: dict[int, Tensor] = {}  # so that tied weights stay one object
    for name, weight in weights.items():
        cast.setdefault(id(weight), LazyTensor(placeholder(weight, types[name]), partial(loaded, weight)))
    write_model(stored, {name: cast[id(each)] for name, each in weights.items()}, model.config, dtype, out)


def _checks_for(run: StoredRun, base: Base, model: Any, trained_in: torch.dtype) -> Checks:
    """Checks against the predictions that training stored, or else against `model`."""
    quantized = getattr(base.config, "quantization_config", None) or {}
    is_int8 = run.config.model.quantization == "int8" or quantized.get("load_in_8bit")
    rounding = KL_LIMITS["int8" if is_int8 else dtype_name(trained_in)]
    checks = Checks([], rounding, has_experts=bool(fused_experts(model)))
    rows, image_settings = read_prompts(run), run.prompting.image_settings
    checks.prompts = [row["prompt"] for row in rows]
    if image_settings is not None and (
        own := load_processor(base.location, base.options["revision"], "auto")
    ):
        checks.processor = own.with_settings(image_settings)
    if run.predictions.exists():
        checks.cases = read_predictions(run.predictions, rows)
    else:
        with without_gpu_kernels(model):
            checks.cases = predict_cases(model, rows, with_pixels(model, checks.processor))
        checks.skipped(
            f"what the model predicted in training, since {run.name} has no {run.predictions.name}. The "
            "export is compared with the weights as they load now"
        )
    if run.config.lora and run.signature.base is None:
        checks.skipped(UNIDENTIFIED)
    return checks


def _unrounded(checks: Checks, in_float32: Any, in_16_bits: Any) -> list[CheckCase] | None:
    """The model's predictions in float32. None unless 16-bit rounding explains how the stored ones differ.

    Some models are moved by 16 bits several times as far as the usual allowance, so it is measured here.
    """
    exact, rounded = [], []
    with progress("Measuring the rounding of 16 bits", len(checks.cases), "prompt") as advance:
        for case in checks.cases:
            exact.append(replace(case, log_probs=predict_case(in_float32, case, checks.processor)))
            rounded.append(replace(case, log_probs=predict_case(in_16_bits, case, checks.processor)))
            advance(1)
    tops = [top for case in exact for top in likeliest(case.log_probs)]
    allowed = _ROUNDING_MARGIN * checks.measure(rounded, tops).difference + checks.trained_rounding
    return exact if checks.measure(checks.cases, tops).difference <= allowed else None
