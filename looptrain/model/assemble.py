"""Building the policy from the config: load the weights, fit the vocabulary, add the adapter, shard."""

import re
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from looptrain.config.schema import LoraConfig, ModelConfig
from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError
from looptrain.model.architecture import decoder_of, fused_experts, is_multimodal, towers_of
from looptrain.model.base import Base
from looptrain.model.load import (
    grow_vocabulary,
    known_stop_ids,
    load_model,
    set_stop_tokens,
    usable_attention,
)
from looptrain.model.load_shards import frozen_shards, load_frozen, load_mapped
from looptrain.model.lora import add_adapter, refuse_other_towers
from looptrain.model.lora_targets import (
    as_in_checkpoint,
    can_learn_to_predict,
    end_tokens,
    has_untrained_row,
    names_the_head,
    short_name,
    trained_rows,
    unadaptable_layers,
)
from looptrain.model.policy import Policy
from looptrain.model.quantization import has_packed_experts, refuse_full_tuning, refuse_untrainable
from looptrain.model.vision.tower import attach_towers
from looptrain.runtime.device import Choice
from looptrain.runtime.processes import Processes
from looptrain.runtime.sharding import shard, train_in_fp32
from looptrain.terminal import say, warn


class CheckpointLayout(NamedTuple):
    """What the settings do not tell about the checkpoint that a run starts from."""

    is_resume: bool  # otherwise the checkpoint is another run's, named by `train.init_from`
    packs_experts: bool  # checkpoints of format 1 never had quantized fused experts
    adapts_experts: bool
    token_rows: list[int]


def assemble(
    settings: ModelConfig,
    lora: LoraConfig | None,
    seed: int,
    base: Base,
    data: PreparedData,
    processes: Processes,
    start: CheckpointLayout | None = None,
    train_tower: bool = False,
) -> tuple[Policy, dict[str, Choice[str]]]:
    """The policy on this rank's device, and the choices that were made in loading its model."""
    placement, device, sharded = processes.placement, processes.device, processes.is_sharded
    if not lora:
        refuse_full_tuning(base.config, settings.name)
    if is_multimodal(base.config) and settings.chat_template != "auto" and not data.processor:
        warn("model.chat_template replaces the base's in the result, which may then take no images.")
    attention = usable_attention(base, settings, placement)
    shards = frozen_shards(processes) if lora else None
    if lora:
        pack_experts = start is None or start.packs_experts
        model = load_frozen(base, settings, attention.value, placement.dtype, device, shards, pack_experts)
        if train_tower:
            attach_towers(model, base, placement.dtype, device)
    elif sharded:
        model = load_mapped(base, settings, attention.value, torch.float32, train_tower)
    else:
        model = load_model(base, settings, attention.value, torch.float32, device, with_towers=train_tower)
    refuse_untrainable(model, settings.name)
    if settings.added_tokens:
        grow_vocabulary(model, len(data.tokenizer))
    data.refuse_ids_beyond(model.get_input_embeddings().weight.shape[0], settings.name)

    choices = {"attention": attention}
    if lora:
        if skipped := ", ".join(sorted(set(map(short_name, unadaptable_layers(model))))):
            choices["layers_without_adapter"] = Choice(skipped, "PEFT cannot adapt them in this model")
        torch.manual_seed(seed)
        with shards.gathering_wrapped_layers() if shards else nullcontext():
            model = _with_adapter(model, settings, lora, data, start)
        if lora.adapter and (data.processor or train_tower):
            refuse_other_towers(model, lora.adapter, train_tower)
        if rows := data.tokenizer.convert_ids_to_tokens(trained_rows(model)):
            choices["trained_tokens"] = Choice(" ".join(rows), "the base model was not trained on them")
        _warn_of_experts(model, settings)
    else:
        _freeze_the_rest(model, device)
    inner = model.get_base_model() if lora else model
    set_stop_tokens(inner, data.prompting.stop_token_ids, data.tokenizer.pad_token_id)

    policy = Policy(model, placement.dtype, device, shards)
    if sharded:
        shard(policy, policy.layers.modules, policy.dtype, device)
    else:
        train_in_fp32(policy)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    say(f"Model: {settings.name}; {trained:,} of {model.num_parameters():,} weights are trained")
    if has_packed_experts(model):
        choices["experts"] = Choice(settings.quantization, "as model.quantization")
    return policy, choices


def _with_adapter(
    model: Any, settings: ModelConfig, lora: LoraConfig, data: PreparedData, start: CheckpointLayout | None
) -> Any:
    """Add the adapter. A new one also trains the rows of any end token that the base was not trained on."""
    tokenizer = data.tokenizer
    added = tokenizer.convert_tokens_to_ids(settings.added_tokens)
    ends = [token for token in end_tokens(data) if token not in added]
    untrained = [token for token in ends if has_untrained_row(model, token)]
    rows, as_first_release = added, False
    if start:
        lora, as_first_release = as_in_checkpoint(lora, start.adapts_experts)
        rows = start.token_rows or added
    elif not lora.adapter and not names_the_head(model, lora):
        # The row test finds only the clearest cases, so a token at which the base does not stop counts too.
        untrained = [token for token in ends if token in untrained or token not in known_stop_ids(model)]
        rows = added + untrained
    adapted = add_adapter(model, lora, rows, as_first_release)
    if start and start.is_resume:
        return adapted

    is_continued = bool(start or lora.adapter)
    left_out = [token for token in untrained if not can_learn_to_predict(adapted, token)]
    if is_continued and not adapted.active_peft_config.modules_to_save:
        left_out += [token for token in added if not can_learn_to_predict(adapted, token)]
    if left_out:
        remedy = "Add the head, usually lm_head, to lora.train_modules."
        if is_continued:
            remedy = "Export the adapter that this run starts from as merged, and set model.name to that."
        raise InputError(
            f"The base model never learnt {tokenizer.convert_ids_to_tokens(left_out[0])}, which this run "
            f"needs, and the adapter cannot train that token's weights. {remedy}"
        )
    return adapted


def _freeze_the_rest(model: Any, device: torch.device) -> None:
    """Freeze what remains of a multimodal model beside its decoder, its head and any loaded towers."""
    parts = [decoder_of(model), model.get_output_embeddings(), *towers_of(model).values()]
    for weight in set(model.parameters()) - {weight for part in parts for weight in part.parameters()}:
        weight.requires_grad_(False).data = weight.data.to(device)  # FSDP moves only the trained ones


def _warn_of_experts(model: Any, settings: ModelConfig) -> None:
    """Warn if a mixture's fused experts, most of its weights, are not trained or not quantized."""
    experts = fused_experts(model)
    frozen = [name for name, weight in experts.items() if not weight.requires_grad]
    # An adapter wraps its module as `base_layer`, and a fully trained copy leaves it as `original_module`.
    left_out = [experts[name] for name in frozen if not re.search("base_layer|original_module", name)]

    def share(weights: Iterable[torch.Tensor]) -> str:
        return f"{sum(weight.numel() for weight in weights) / model.num_parameters():.0%}"

    if left_out:
        warn(
            f"the experts hold {share(left_out)} of this model's weights, and the adapter leaves them out. "
            'To train them, set lora.targets = ["all-linear", "experts"].'
        )
    if experts and settings.quantization == "int8":
        warn(
            f"int8 does not quantize the experts, which hold {share(experts.values())} of this model's "
            'weights. model.quantization = "nf4" does.'
        )
