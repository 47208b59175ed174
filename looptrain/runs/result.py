"""Load a finished run's model, with the tokenizer and the prompt format that it was trained with."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from looptrain.config.schema import Config, ModelConfig
from looptrain.data.prepare import PreparedData, prepare_data
from looptrain.data.prompting import Prompting
from looptrain.data.render.preamble import saved_template
from looptrain.errors import InputError, NotFiniteError
from looptrain.model.base import Base, find_base
from looptrain.model.load import grow_vocabulary, load_model, usable_attention
from looptrain.model.lora import load_adapter
from looptrain.runs.base_identity import trained_base
from looptrain.runs.predictions import log_probs_of, shortened
from looptrain.runs.signature import Signature
from looptrain.runs.stored import StoredRun
from looptrain.runs.trusted_code import require_trusted
from looptrain.runtime.device import FP32_AFTER_OVERFLOW, choose, detect
from looptrain.runtime.memory import is_out_of_memory
from looptrain.runtime.processes import Processes
from looptrain.storage.files import read_json
from looptrain.terminal import quoted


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


def read_format(run: StoredRun) -> TrainedFormat:
    run.require_final()
    require_trusted(run, "model")
    config, prompting, report = run.config, run.prompting, run.preflight
    tokenizer = AutoTokenizer.from_pretrained(run.final, trust_remote_code=config.model.trust_remote_code)
    # The first release saved the template without its adaptations, and the second without the form.
    is_outdated = run.signature.base is None or (prompting.form and run.has_final_of_format_1)
    if is_outdated and prompting.style == "chat" and report:
        rows = report["train_rows"] + report["eval_rows"]
        tokenizer.chat_template = saved_template(
            tokenizer, report["changed"], rows, prompting.template_kwargs, prompting.form
        )
    return TrainedFormat(tokenizer, prompting, config)


def prepare_as_begun(
    config: Config,
    base: Base,
    signature: Signature | None,
    eval_only: bool = False,
    image_settings: dict[str, Any] | None = None,
    tools: list[dict[str, Any]] | None = None,
) -> PreparedData:
    """The data as the run with this signature read it: at its Hub commits, and by its format's rules."""
    if tools is None and signature and signature.tools and config.method.is_agent:
        tools = json.loads(signature.tools)
    if signature and signature.image_settings is not None:
        image_settings = signature.image_settings
    return prepare_data(
        config,
        base.location,
        base.max_positions,
        commits=signature.data_commits if signature else None,
        stored_format=signature.format if signature else None,
        image_settings=image_settings,
        tools=tools,
        eval_only=eval_only,
    )


def trained_prompts(run: StoredRun) -> list[list[int]]:
    """A few of the run's prompts, as token ids."""
    return [row["prompt"] for row in read_json(run.prompts)]


def final_as_model(settings: ModelConfig, final: Path) -> ModelConfig:
    """The settings that load a full fine-tune's own weights in place of its base model's."""
    return settings.model_copy(update={"name": str(final), "revision": None})


def load_for_inference(
    base: Base, settings: ModelConfig, device: str, precision: str, remedy: str, **options: bool
) -> Any:
    """Load a whole model. `remedy` is the advice if it does not fit."""
    # flash-attn is left off, since it may be built for another torch and gains little in generation.
    placement = choose(replace(detect(), flash_attention=False), device, precision)
    attention, loaded_on = (
        usable_attention(base, settings, placement).value,
        torch.device(placement.device.value),
    )
    try:
        return load_model(base, settings, attention, placement.dtype, loaded_on, **options)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"The model {settings.name} does not fit whole on {loaded_on}, unless other programs are using "
            f"that memory. {remedy}"
        ) from None


def load_result(
    run: StoredRun, *, device: str | None = None, precision: str | None = None, base_only: bool = False
) -> Result:
    """Load the run's final/. With `base_only`, load the model before training, with the trained tokenizer."""
    trained = read_format(run)
    config, tokenizer = trained.config, trained.tokenizer
    has_own_weights = config.lora is None and not base_only
    settings = config.model.model_copy(update={"attention": "auto"})
    base = find_base(final_as_model(settings, run.final)) if has_own_weights else trained_base(run)
    # This machine may lack the 16-bit type that the run was trained in, so only fp32 is carried over.
    precision = precision or ("fp32" if config.train.precision == "fp32" else "auto")
    options = {"pack_experts": run.summary.packs_experts, "with_towers": config.images.train_tower}
    remedy = (
        f"`looptrain export {quoted(run.path)} --format gguf` needs little, and llama.cpp can divide the "
        "result between devices."
    )
    model = load_for_inference(base, settings, device or "auto", precision, remedy, **options)
    if settings.added_tokens:
        grow_vocabulary(model, len(tokenizer))
    model.generation_config = GenerationConfig.from_pretrained(run.final)
    if config.lora and not base_only:
        model = load_adapter(model, str(run.final))
    model.requires_grad_(False)
    return Result(tokenizer, trained.prompting, config, model.eval(), base)


def load_checked_result(run: StoredRun, processes: Processes, base_only: bool = False) -> Result:
    """`load_result` for this job's device. Call it in `with_fp32_fallback`. Call it on every rank.

    Raises NotFiniteError if the model overflows in fp16 on the run's own prompts.
    """
    reason = run.summary.choices.get("precision", {}).get("reason")
    if reason == FP32_AFTER_OVERFLOW.reason or run.config.train.precision == "fp32":
        processes.avoid_fp16()
    precision = "fp32" if processes.placement.dtype == torch.float32 else None
    result = load_result(run, device=processes.device.type, precision=precision, base_only=base_only)
    if result.model.dtype == torch.float16:
        found = (log_probs_of(result.model, shortened(each), [0]) for each in trained_prompts(run))
        if processes.any_rank(any(each.isnan().any() for each in found)):
            raise NotFiniteError("The model overflows in fp16.")
    return result
