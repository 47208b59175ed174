"""From the config to the module that is trained: weights, vocabulary, adapter, dtypes and shards."""

import torch

from looptrain.config.schema import Config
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
from looptrain.runtime.device import Choice, Placement
from looptrain.runtime.sharding import set_dtypes, shard
from looptrain.terminal import say, warn


def assemble(
    config: Config, base: Base, data: PreparedData, placement: Placement, device: torch.device, sharded: bool
) -> tuple[Policy, Choice[str]]:
    attention = usable_attention(base, config.model, placement)
    # Mapped weights keep their file's dtype until they are sharded, and DoRA would measure them in it.
    mapped = sharded and not (config.lora and config.lora.dora)
    dtype = None if mapped else placement.dtype if config.lora else torch.float32
    model = load_model(base, config.model, attention.value, dtype, torch.device("cpu") if sharded else device)
    refuse_untrainable(model, config.model.name)
    tokenizer, added = data.tokenizer, config.model.added_tokens
    if added:
        grow_vocabulary(model, len(tokenizer))
    if data.max_token_id >= (rows := model.get_input_embeddings().weight.shape[0]):
        raise InputError(
            f"The data holds token id {data.max_token_id}, and {config.model.name} has {rows} tokens. "
            "Tokenize it with this model's tokenizer, or list the new tokens in model.added_tokens."
        )
    token_rows = tokenizer.convert_tokens_to_ids(added)
    stops = data.prompting.stop_token_ids
    unfamiliar_stops = [token for token in stops[:1] if token not in [*known_stop_ids(model), *token_rows]]
    set_stop_tokens(model, stops, tokenizer.pad_token_id)
    if config.lora:
        torch.manual_seed(config.train.seed)
        model = add_adapter(model, config.lora, token_rows)
        if unfamiliar_stops and not any(
            weight.requires_grad for weight in model.get_output_embeddings().parameters()
        ):
            token = tokenizer.convert_ids_to_tokens(unfamiliar_stops[0])
            warn(
                f"answers end with {token}, which is not a stop token of the base model. If the base never "
                f"learnt it, LoRA may not either, and the model will not stop: "
                f'set model.added_tokens = ["{token}"].'
            )
    policy = Policy(model, placement.dtype, device)
    shard(policy) if sharded else set_dtypes(policy)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    say(f"Model: {config.model.name}; {trained:,} of {model.num_parameters():,} weights are trained")
    return policy, attention
