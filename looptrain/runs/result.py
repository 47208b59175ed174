"""Load a finished run's model, with the tokenizer and the prompt format that it was trained with."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from looptrain.config.schema import Config, ModelConfig
from looptrain.data.formats.columns.templates import ColumnTemplate
from looptrain.data.prompting import PROMPTING_FILE, Prompting
from looptrain.data.render.saved_template import saved_template
from looptrain.errors import NotFiniteError
from looptrain.model.base import Base, find_base
from looptrain.model.load import grow_vocabulary, load_model, usable_attention
from looptrain.model.lora import load_adapter
from looptrain.model.policy import CHUNKED_LOSS, FLA, Policy
from looptrain.rollouts.probe import SAMPLER, probed_sampler
from looptrain.rollouts.sampler import GRAPHS, Sampler
from looptrain.runs.base_identity import IDENTITY, trained_base
from looptrain.runs.folder import RunFolder
from looptrain.runs.predictions import log_probs_of
from looptrain.runs.trusted_code import require_trusted
from looptrain.runtime.device import FP32_AFTER_OVERFLOW, choose, detect
from looptrain.runtime.processes import Processes
from looptrain.storage.files import read_json
from looptrain.terminal import warn

_CHECKED_TOKENS = 512  # of a prompt, since the model's own attention may need much memory for a long one


@dataclass(frozen=True)
class TrainedFormat:
    """What a finished run's prompts are built from."""

    tokenizer: Any
    prompting: Prompting
    config: Config


@dataclass(frozen=True)
class Result(TrainedFormat):
    """A finished run, loaded for inference."""

    model: Any  # a PeftModel or a PreTrainedModel, in eval mode
    base: Base


def read_format(folder: RunFolder) -> TrainedFormat:
    folder.require_final()
    require_trusted(folder, "model")
    config = folder.read_config()
    tokenizer = AutoTokenizer.from_pretrained(folder.final, trust_remote_code=config.model.trust_remote_code)
    prompting = read_prompting(folder)
    is_of_first_release = IDENTITY not in folder.read_summary().learning  # which saved no adaptations
    lacks_form = prompting.form and "form" not in read_json(folder.final / PROMPTING_FILE)
    if (is_of_first_release or lacks_form) and prompting.style == "chat" and folder.preflight.exists():
        report = read_json(folder.preflight)
        rows = report["train_rows"] + report["eval_rows"]
        tokenizer.chat_template = saved_template(
            tokenizer, report["changed"], rows, prompting.template_kwargs, prompting.form
        )
    return TrainedFormat(tokenizer, prompting, config)


def read_prompting(folder: RunFolder) -> Prompting:
    stored = read_json(folder.final / PROMPTING_FILE)
    return Prompting(**stored) if "form" in stored else Prompting(**stored, form=_form_in_config(folder))


def _form_in_config(folder: RunFolder) -> list[str]:
    """Format 1 stored none. Without the rows, only a plain `{name}` is beyond doubt."""
    first, *others = {source.prompt for source in folder.read_config().data.all_sources()}
    if others or not first or not folder.preflight.exists():
        return []
    if any(
        each["columns"].keys() & {"history", "context"} for each in read_json(folder.preflight)["sources"]
    ):
        return []
    form = ColumnTemplate(first, "prompt", []).around_its_column()
    return [] if "{" in "".join(form) else form


def trained_prompts(folder: RunFolder) -> list[list[int]]:
    """A few of the run's prompts, as token ids."""
    return [row["prompt"] for row in read_json(folder.prompts)]


def final_as_model(settings: ModelConfig, final: Path) -> ModelConfig:
    """The settings that load a full fine-tune's own weights in place of its base model's."""
    return settings.model_copy(update={"name": str(final), "revision": None})


def load_result(
    folder: RunFolder, *, device: str | None = None, precision: str | None = None, base_only: bool = False
) -> Result:
    """Load the run's final/. With `base_only`, load the model before training, with the trained tokenizer."""
    trained = read_format(folder)
    config, tokenizer = trained.config, trained.tokenizer
    has_own_weights = config.lora is None and not base_only
    settings = config.model.model_copy(update={"attention": "auto"})
    base = find_base(final_as_model(settings, folder.final)) if has_own_weights else trained_base(folder)
    # This machine may lack the 16-bit type that the run was trained in, so only fp32 is carried over.
    precision = precision or ("fp32" if config.train.precision == "fp32" else "auto")
    # flash-attn is left off, since it may be built for another torch and gains little in generation.
    placement = choose(replace(detect(), flash_attention=False), device or "auto", precision)
    attention = usable_attention(base, settings, placement).value
    loaded_on, pack_experts = torch.device(placement.device.value), folder.read_summary().packs_experts
    model = load_model(base, settings, attention, placement.dtype, loaded_on, pack_experts=pack_experts)
    if settings.added_tokens:
        grow_vocabulary(model, len(tokenizer))
    model.generation_config = GenerationConfig.from_pretrained(folder.final)
    if config.lora and not base_only:
        model = load_adapter(model, str(folder.final))
    return Result(tokenizer, trained.prompting, config, model.eval(), base)


def load_checked_result(folder: RunFolder, processes: Processes, base_only: bool = False) -> Result:
    """`load_result` for this job's device. Call it in `with_fp32_fallback`. A collective.

    Raises NotFiniteError if the model overflows in fp16 on the run's own prompts.
    """
    reason = folder.read_summary().choices.get("precision", {}).get("reason")
    if reason == FP32_AFTER_OVERFLOW.reason or folder.read_config().train.precision == "fp32":
        processes.avoid_fp16()
    precision = "fp32" if processes.placement.dtype == torch.float32 else None
    result = load_result(folder, device=processes.device.type, precision=precision, base_only=base_only)
    if result.model.dtype == torch.float16:
        found = (log_probs_of(result.model, each[:_CHECKED_TOKENS], [0]) for each in trained_prompts(folder))
        if processes.any_rank(any(each.isnan().any() for each in found)):
            raise NotFiniteError("The model overflows in fp16.")
    return result


def inference_sampler(model: Any, processes: Processes, stop_ids: list[int], tree: bool = True) -> Sampler:
    """A sampler for a model that is not trained. Its probe alone checks the paths, with no backward pass."""
    policy = Policy(model, model.dtype, model.device).eval()
    wanted = [path for path in policy.possible_paths() if path != FLA]
    # Without the fast paths, the tree is still much faster than `generate`.
    for paths in wanted, [CHUNKED_LOSS]:
        if tree:
            with suppress(Exception):  # without the chunked loss, the head runs on every token
                policy.packing = "tree"
                policy.use_paths(paths)
        if not (sampler := probed_sampler(policy, processes, stop_ids)).fault:
            break
    if sampler.graph_fault:
        warn(f"{GRAPHS} is off, so answers may be slower: {sampler.graph_fault}.")
    if sampler.fault:
        policy.packing = "padded"
        policy.use_paths([])
        if tree:
            warn(f"{SAMPLER} is off, so answers may be slower: {sampler.fault}.")
    return sampler
