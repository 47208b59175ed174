"""The predictions that a run's exports are compared with."""

from dataclasses import replace
from functools import cache, partial

import torch

from looptrain.export.check import KL_LIMITS, Checks, dtype_name, likeliest, predict_case
from looptrain.export.merge import Merge, plan_merge
from looptrain.kernels.recurrence.swapping import without_gpu_kernels
from looptrain.model.experts import fused_experts
from looptrain.runs.base_identity import UNIDENTIFIED
from looptrain.runs.predictions import CheckCase, predict_cases, read_predictions
from looptrain.runs.result import TrainedFormat
from looptrain.runs.stored import StoredRun
from looptrain.runs.summary import Summary
from looptrain.runtime.device import DTYPES
from looptrain.storage.files import read_json
from looptrain.terminal import progress

_ROUNDING_MARGIN = 3  # other kernels round about as much, but not at the same positions


def trained_dtype(summary: Summary) -> torch.dtype:
    return DTYPES[summary.choices.get("precision", {}).get("value", "fp32")]


def make_checks(folder: StoredRun, trained: TrainedFormat, merge: Merge) -> Checks:
    """Checks against the predictions that training stored, or else against final/ as it loads now."""
    summary, config = folder.summary, trained.config
    dtype, stored_in = trained_dtype(summary), getattr(merge.stored.base.config, "quantization_config", None)
    is_int8 = config.model.quantization == "int8" or (stored_in or {}).get("load_in_8bit")
    rounding = KL_LIMITS["int8" if is_int8 else dtype_name(dtype)]
    checks = Checks([], rounding, has_experts=bool(fused_experts(merge.model)))
    if not folder.predictions.exists():
        with without_gpu_kernels(merge.model):
            checks.cases = predict_cases(merge.model, read_json(folder.prompts))
        checks.skipped(
            "what the model predicted in training. The export is compared with the checkpoint as it loads now"
            if folder.suffix
            else "what the model predicted at the end of training, since the run has no "
            f"{folder.predictions.name}. The export is compared with final/ as it loads now"
        )
    else:
        checks.cases = read_predictions(folder.predictions)
        if dtype != torch.float32:
            checks.unrounded = cache(partial(_unrounded, replace(checks), folder, trained, merge, dtype))
    if config.lora and folder.signature.base is None:
        checks.skipped(UNIDENTIFIED)
    return checks


def _unrounded(
    checks: Checks, folder: StoredRun, trained: TrainedFormat, merge: Merge, dtype: torch.dtype
) -> list[CheckCase] | None:
    """What final/ predicts in float32. None unless rounding to `dtype` explains how the stored ones differ.

    Some models are moved by 16 bits several times as far as the usual allowance, so it is measured here.
    """
    in_16_bits = plan_merge(merge.stored, trained, folder.final, dtype).model
    exact, rounded = [], []
    with progress(f"Measuring the rounding of {dtype_name(dtype)}", len(checks.cases), "prompt") as advance:
        for case in checks.cases:
            exact.append(replace(case, log_probs=predict_case(merge.model, case)))
            rounded.append(replace(case, log_probs=predict_case(in_16_bits, case)))
            advance(1)
    tops = [top for case in exact for top in likeliest(case.log_probs)]
    allowed = _ROUNDING_MARGIN * checks.measure(rounded, tops).difference + checks.trained_rounding
    return exact if checks.measure(checks.cases, tops).difference <= allowed else None
