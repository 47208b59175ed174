"""Building the policy from the config: load the weights, fit the vocabulary, add the adapter, shard."""

from typing import Any

import torch

from looptrain.config.schema import LoraConfig, ModelConfig
from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError
from looptrain.model.base import Base
from looptrain.model.load import (
    grow_vocabulary,
    known_stop_ids,
    load_model,
    set_stop_tokens,
    usable_attention,
)
from looptrain.model.lora import add_adapter
from looptrain.model.policy import Policy
from looptrain.model.quantization import refuse_untrainable
from looptrain.runtime.device import Choice
from looptrain.runtime.processes import Processes
from looptrain.runtime.sharding import set_dtypes, shard
from looptrain.terminal import say, warn


def assemble(
    settings: ModelConfig,
    lora: LoraConfig | None,
    seed: int,
    base: Base,
    data: PreparedData,
    processes: Processes,
) -> tuple[Policy, Choice[str]]:
    """The policy on this rank's device, and the attention that its model was loaded with."""
    placement, device, sharded = processes.placement, processes.device, processes.is_sharded
    attention = usable_attention(base, settings, placement)
    # Under FSDP, weights stay memory-mapped in their file's dtype until they are sharded. DoRA rules that
    # out, since it would take its initial norms in that dtype.
    stays_mapped = sharded and not (lora and lora.dora)
    dtype = None if stays_mapped else placement.dtype if lora else torch.float32
    model = load_model(base, settings, attention.value, dtype, torch.device("cpu") if sharded else device)
    refuse_untrainable(model, settings.name)
    _fit_vocabulary(model, settings, data)

    added_ids = data.tokenizer.convert_tokens_to_ids(settings.added_tokens)
    stop_id = data.prompting.stop_token_ids[0]
    stop_is_new = stop_id not in [*known_stop_ids(model), *added_ids]
    set_stop_tokens(model, data.prompting.stop_token_ids, data.tokenizer.pad_token_id)
    if lora:
        torch.manual_seed(seed)
        model = add_adapter(model, lora, added_ids)
        if stop_is_new and not any(each.requires_grad for each in model.get_output_embeddings().parameters()):
            token = data.tokenizer.convert_ids_to_tokens(stop_id)
            warn(
                f"answers end with {token}, which is not a stop token of the base model. If the base never "
                f"learnt it, LoRA may not either, and the model will not stop: "
                f'set model.added_tokens = ["{token}"].'
            )

    policy = Policy(model, placement.dtype, device)
    if sharded:
        shard(policy, policy.layers.modules, policy.dtype, device)
    else:
        set_dtypes(policy)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    say(f"Model: {settings.name}; {trained:,} of {model.num_parameters():,} weights are trained")
    return policy, attention


def _fit_vocabulary(model: Any, settings: ModelConfig, data: PreparedData) -> None:
    """Make room for added tokens, and refuse data with a token id that the model lacks."""
    if settings.added_tokens:
        grow_vocabulary(model, len(data.tokenizer))
    if data.max_token_id >= (size := model.get_input_embeddings().weight.shape[0]):
        raise InputError(
            f"The data holds token id {data.max_token_id}, and {settings.name} has {size} tokens. "
            "Tokenize it with this model's tokenizer, or list the new tokens in model.added_tokens."
        )
