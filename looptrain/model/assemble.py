"""Building the policy from the config: load the weights, fit the vocabulary, add the adapter, shard."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from looptrain.config.schema import LoraConfig, ModelConfig
from looptrain.data.prepare import PreparedData
from looptrain.model.architecture import decoder_of, is_multimodal
from looptrain.model.base import Base
from looptrain.model.experts import fused_experts, has_packed_experts
from looptrain.model.load import (
    grow_vocabulary,
    known_stop_ids,
    load_model,
    set_stop_tokens,
    usable_attention,
)
from looptrain.model.lora import add_adapter
from looptrain.model.policy import Policy
from looptrain.model.quantization import refuse_full_tuning, refuse_untrainable
from looptrain.runtime.device import Choice
from looptrain.runtime.processes import Processes
from looptrain.runtime.sharding import set_dtypes, shard
from looptrain.terminal import say, warn


class ExpertsSoFar(NamedTuple):
    """How the checkpoint that a run goes on from had its fused experts, where the settings do not tell.

    The first release never quantized them, and its `all-linear` adapted them in some models.
    """

    are_packed: bool
    are_adapted: bool


def assemble(
    settings: ModelConfig,
    lora: LoraConfig | None,
    seed: int,
    base: Base,
    data: PreparedData,
    processes: Processes,
    experts: ExpertsSoFar | None = None,
) -> tuple[Policy, dict[str, Choice[str]]]:
    """The policy on this rank's device, and the choices that were made in loading its model."""
    placement, device, sharded = processes.placement, processes.device, processes.is_sharded
    if not lora:
        refuse_full_tuning(base.config, settings.name)
    if is_multimodal(base.config) and settings.chat_template != "auto":
        warn("model.chat_template replaces the base's in the result, which may then take no images.")
    attention = usable_attention(base, settings, placement)
    # Under FSDP, weights stay memory-mapped in their file's dtype until they are sharded. DoRA rules that
    # out, since it would take its initial norms in that dtype.
    stays_mapped = sharded and not (lora and lora.dora)
    dtype = None if stays_mapped else placement.dtype if lora else torch.float32
    loaded_on = torch.device("cpu") if sharded else device
    pack_experts = experts is None or experts.are_packed
    model = load_model(base, settings, attention.value, dtype, loaded_on, pack_experts=pack_experts)
    refuse_untrainable(model, settings.name)
    _fit_vocabulary(model, settings, data)

    added_ids = data.tokenizer.convert_tokens_to_ids(settings.added_tokens)
    stop_id = data.prompting.stop_token_ids[0]
    stop_is_new = stop_id not in [*known_stop_ids(model), *added_ids]
    set_stop_tokens(model, data.prompting.stop_token_ids, data.tokenizer.pad_token_id)
    if lora:
        torch.manual_seed(seed)
        as_first_release = experts is not None and experts.are_adapted and "experts" not in lora.targets
        model = add_adapter(model, lora, added_ids, as_first_release)
        if stop_is_new and not any(each.requires_grad for each in model.get_output_embeddings().parameters()):
            token = data.tokenizer.convert_ids_to_tokens(stop_id)
            warn(
                f"answers end with {token}, which is not a stop token of the base model. If the base never "
                f"learnt it, LoRA may not either, and the model will not stop: "
                f'set model.added_tokens = ["{token}"].'
            )
        _warn_of_experts(model, settings)
    else:
        _freeze_all_but_text(model)

    policy = Policy(model, placement.dtype, device)
    if sharded:
        shard(policy, policy.layers.modules, policy.dtype, device)
    else:
        set_dtypes(policy)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    say(f"Model: {settings.name}; {trained:,} of {model.num_parameters():,} weights are trained")
    choices = {"attention": attention}
    if has_packed_experts(model):
        choices["experts"] = Choice(settings.quantization, "as model.quantization")
    return policy, choices


def _freeze_all_but_text(model: Any) -> None:
    """Freeze what remains of a multimodal model beside its decoder and its head."""
    text = {*decoder_of(model).parameters(), *model.get_output_embeddings().parameters()}
    for weight in set(model.parameters()) - text:
        weight.requires_grad_(False)


def _warn_of_experts(model: Any, settings: ModelConfig) -> None:
    """Say what share of the model is in fused experts that are not trained, or not quantized."""
    experts = fused_experts(model)
    frozen = {name: weight for name, weight in experts.items() if not weight.requires_grad}
    # An adapter wraps its module as `base_layer`, and a fully trained copy leaves it as `original_module`.
    left_out = [
        weight for name, weight in frozen.items() if not re.search("base_layer|original_module", name)
    ]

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


def _fit_vocabulary(model: Any, settings: ModelConfig, data: PreparedData) -> None:
    """Make room for added tokens, and refuse data with a token id that the model lacks."""
    if settings.added_tokens:
        grow_vocabulary(model, len(data.tokenizer))
    data.refuse_ids_beyond(model.get_input_embeddings().weight.shape[0], settings.name)
