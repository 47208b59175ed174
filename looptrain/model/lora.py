"""Put a PEFT adapter on a model: a new one, or a saved one."""

import warnings
from typing import Any

import peft
import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from looptrain.compat import import_bitsandbytes
from looptrain.config.schema import LoraConfig
from looptrain.errors import InputError
from looptrain.storage.hub import fetch_ahead


def add_adapter(model: PreTrainedModel, settings: LoraConfig, token_rows: list[int]) -> peft.PeftModel:
    """Add a trainable adapter: the saved one that `lora.adapter` names, or else a new one.

    `token_rows` are the ids of added tokens, whose embedding rows are trained in full.
    """
    import_bitsandbytes()
    if settings.adapter:
        adapted = load_adapter(model, settings.adapter, trainable=True)
        trained = adapted.active_peft_config
        if token_rows and not (trained.trainable_token_indices or trained.modules_to_save):
            raise InputError(
                f"lora.adapter: {settings.adapter} trains no embedding rows, so model.added_tokens would "
                "not be learnt. Export it as a merged model, and name that as model.name."
            )
        return adapted
    fully_trained = _find_modules(model, settings.train_modules, "lora.train_modules", (nn.Module,))
    names = ["all-linear"] if settings.targets == "all-linear" else settings.targets
    named = [name for name in names if name != "all-linear"]
    targets = _find_modules(model, named, "lora.targets", (nn.Linear, Conv1D, nn.Embedding))
    if "all-linear" in names:
        head = model.get_output_embeddings()
        linear = {
            name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)
        }
        targets |= {name: module for name, module in linear.items() if module is not head}
    targets = {name: module for name, module in targets.items() if not _inside(name, fully_trained)}
    if not targets:
        raise InputError(
            "lora.targets leaves nothing to adapt outside lora.train_modules. Name another module."
        )
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=_shortest_names(model, targets),
        modules_to_save=_shortest_names(model, fully_trained) or None,
        trainable_token_indices=_token_rows_by_layer(model, token_rows, targets | fully_trained) or None,
        use_dora=settings.dora,
        use_rslora=settings.rslora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
    )
    with warnings.catch_warnings():
        # Neither warning applies: PEFT sets fan_in_fan_out for each layer, and export unties a trained head.
        warnings.filterwarnings("ignore", message=".*(fan_in_fan_out|tie_word_embeddings)")
        adapted = peft.get_peft_model(model, config)
    # PEFT rounds the random A to the base's dtype. Redraw it, so that every precision starts from the same A.
    for name, weight in adapted.named_parameters():
        if ".lora_A." in name:
            weight.data = nn.init.kaiming_uniform_(torch.empty(weight.shape), a=5**0.5).to(weight.device)
    return adapted


def load_adapter(model: PreTrainedModel, location: str, trainable: bool = False) -> peft.PeftModel:
    """Load a saved adapter from a folder or the Hub. One that lacks any weight is refused."""
    import_bitsandbytes()
    fetch_ahead(location, None, lambda get: [get("adapter_config.json"), get("adapter_model.safetensors")])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(fan_in_fan_out|tie_word_embeddings)")
        # PEFT only warns of missing weights, and leaves them untrained.
        warnings.filterwarnings("error", message=".*missing adapter keys")
        try:
            device = str(model.device)
            return peft.PeftModel.from_pretrained(
                model, location, is_trainable=trainable, torch_device=device
            )
        except (OSError, ValueError, RuntimeError, KeyError, UserWarning) as error:
            raise InputError(
                f"The adapter {location} did not load on {model.name_or_path}: {str(error)[:300]} "
                "Name a complete adapter that was trained on this model."
            ) from None


def _find_modules(
    model: nn.Module, names: list[str], key: str, kinds: tuple[type, ...]
) -> dict[str, nn.Module]:
    """The modules that the names match, by path. Every name must match, though PEFT requires only one."""
    modules = {path: module for path, module in model.named_modules() if path and isinstance(module, kinds)}
    found: dict[str, nn.Module] = {}
    for name in names:
        matches = {path: module for path, module in modules.items() if f".{path}".endswith(f".{name}")}
        if not matches:
            weighted = {
                path.rpartition(".")[2] for path, module in modules.items() if hasattr(module, "weight")
            }
            raise InputError(f"{key}: the model has no {name!r}. It has: {', '.join(sorted(weighted))}.")
        found |= matches
    return found


def _inside(path: str, parents: dict[str, nn.Module]) -> bool:
    return any(f"{path}.".startswith(f"{parent}.") for parent in parents)


def _shortest_names(model: nn.Module, chosen: dict[str, nn.Module]) -> list[str]:
    """Names for the adapter's config: a short one such as `q_proj`, unless it matches other modules too."""
    others = [path for path, _ in model.named_modules() if path not in chosen]
    short = {path.rpartition(".")[2] for path in chosen}
    exact = {name for name in short if not any(f".{path}".endswith(f".{name}") for path in others)}
    return sorted(exact | {path for path in chosen if path.rpartition(".")[2] not in exact})


def _token_rows_by_layer(
    model: PreTrainedModel, rows: list[int], already_trained: dict[str, nn.Module]
) -> dict[str, Any]:
    """The rows to train in the embedding and in an untied head, unless that layer is already trained."""
    if not rows:
        return {}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = head.weight is embedding.weight
    if tied and head in already_trained.values() and embedding not in already_trained.values():
        raise InputError(
            "model.added_tokens cannot be trained row by row under an adapted head that is tied to the "
            "embedding. Add the embedding to lora.train_modules, or leave the head out of [lora]."
        )
    layers = [
        layer
        for layer in ([embedding] if tied else [embedding, head])
        if layer not in already_trained.values()
    ]
    return {path: rows for path, module in model.named_modules() if module in layers}
