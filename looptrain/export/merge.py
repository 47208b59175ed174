"""A run's result as an ordinary 16-bit model, in the files and under the names of its base."""

import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from looptrain.data.prompting import PROMPTING_FILE
from looptrain.export.check import Checks, dtype_name
from looptrain.model.stored.adapter import adapt, grow_streamed
from looptrain.model.stored.empty import empty_model
from looptrain.model.stored.lazy import LazyTensor, loaded
from looptrain.model.stored.model import StoredModel, loaded_types, streamed_model
from looptrain.model.stored.processor import save_tokenizer
from looptrain.model.stored.write import write_model
from looptrain.runs.result import TrainedFormat
from looptrain.terminal import say


@dataclass(frozen=True)
class Merge:
    """A finished run whose weights are still in their files."""

    stored: StoredModel  # the base, or a full fine-tune's final/
    model: Any  # streamed, with the adapter unmerged
    weights: Mapping[str, Tensor]  # merged as they are read


def plan_merge(
    stored: StoredModel, trained: TrainedFormat, final: Path, dtype: torch.dtype = torch.float32
) -> Merge:
    """In float32, each weight is rounded only once, when it is written."""
    model = stored.streamed(dtype)
    if trained.config.lora is None:
        return Merge(stored, model, model.state_dict(keep_vars=True))
    if trained.config.model.added_tokens:
        grow_streamed(model, len(trained.tokenizer))
    return Merge(stored, *adapt(model, final))


def write_merged(merge: Merge, trained: TrainedFormat, final: Path, out: Path, checks: Checks) -> None:
    """Write and check a standalone Transformers folder, with the stop tokens and prompt settings of `final`.

    The type is float16 because bfloat16 has three bits fewer, and would round much of a small update away.
    """
    out.mkdir(exist_ok=True)
    trust, stored_as = trained.config.model.trust_remote_code, torch.float16
    _write_weights(merge, stored_as, out)
    tops = checks.predictions_of(streamed_model(out, trust))
    if any(math.isnan(value) for top in tops for value in top.values()):  # as Gemma's activations do
        say("This model overflows in float16, so it is written in bfloat16.")
        _write_weights(merge, stored_as := torch.bfloat16, out)
        # Run in float32, or the rounding of its activations would hide a fault in its weights.
        tops = checks.predictions_of(streamed_model(out, trust, torch.float32))
    checks.compare("Transformers", dtype_name(stored_as), tops)
    save_tokenizer(trained.tokenizer, out)
    for name in ("generation_config.json", PROMPTING_FILE):
        shutil.copyfile(final / name, out / name)


def _write_weights(merge: Merge, dtype: torch.dtype, out: Path) -> None:
    types = loaded_types(empty_model(merge.stored.base, dtype), dtype)
    cast: dict[int, Tensor] = {}  # so that tied weights stay one object
    for name, weight in merge.weights.items():
        like = torch.empty(weight.shape, dtype=types[name], device="meta")
        cast.setdefault(id(weight), LazyTensor(like, partial(loaded, weight)))
    weights = {name: cast[id(weight)] for name, weight in merge.weights.items()}
    write_model(merge.stored, weights, merge.model.config, dtype, out)
