"""Put a PEFT adapter on a model: a new one, or a saved one."""

import warnings
from typing import Any

import peft
import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from looptrain.config.schema import LoraConfig
from looptrain.errors import InputError
from looptrain.storage.hub import fetch_ahead


def add_adapter(model: PreTrainedModel, settings: LoraConfig, token_rows: list[int]) -> peft.PeftModel:
    """`token_rows` are tokens whose embeddings are trained in full."""
    if settings.adapter:
        adapted = load_adapter(model, settings.adapter, trainable=True)
        trained = adapted.active_peft_config
        if token_rows and not (trained.trainable_token_indices or trained.modules_to_save):
            raise InputError(
                f"lora.adapter: {settings.adapter} trains no embedding rows, so model.added_tokens would "
                "not be learnt. Export it as a merged model, and name that as model.name."
            )
        return adapted
    whole = _resolve(model, settings.train_modules, "lora.train_modules", (nn.Module,))
    names = ["all-linear"] if settings.targets == "all-linear" else settings.targets
    named = [name for name in names if name != "all-linear"]
    targets = _resolve(model, named, "lora.targets", (nn.Linear, Conv1D, nn.Embedding))
    if "all-linear" in names:
        head = model.get_output_embeddings()
        linear = {
            name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)
        }
        targets |= {name: module for name, module in linear.items() if module is not head}
    targets = {name: module for name, module in targets.items() if not _inside(name, whole)}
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
        modules_to_save=_shortest_names(model, whole) or None,
        trainable_token_indices=_token_layers(model, token_rows, targets | whole) or None,
        use_dora=settings.dora,
        use_rslora=settings.rslora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
    )
    with warnings.catch_warnings():
        # Both are handled: PEFT sets the layout for each layer, and the export unties a trained head.
        warnings.filterwarnings("ignore", message=".*(fan_in_fan_out|tie_word_embeddings)")
        adapted = peft.get_peft_model(model, config)
    # PEFT rounds its draw to the base's dtype. Drawn again, the start is the same in every precision.
    for name, weight in adapted.named_parameters():
        if ".lora_A." in name:
            weight.data = nn.init.kaiming_uniform_(torch.empty(weight.shape), a=5**0.5).to(weight.device)
    return adapted


def load_adapter(model: PreTrainedModel, location: str, trainable: bool = False) -> peft.PeftModel:
    fetch_ahead(location, None, lambda get: [get("adapter_config.json"), get("adapter_model.safetensors")])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(fan_in_fan_out|tie_word_embeddings)")
        # PEFT would carry on with untrained weights in their place.
        warnings.filterwarnings("error", message=".*missing adapter keys")
        try:
            device = str(model.device)
            return peft.PeftModel.from_pretrained(
                model, location, is_trainable=trainable, torch_device=device
            )
        except (OSError, ValueError, RuntimeError, KeyError, UserWarning) as error:
            raise InputError(
                f"The adapter {location} did not load on {model.name_or_path}: {str(error)[:300]} "
                "Name a whole adapter that was trained on this model."
            ) from None


def _resolve(model: nn.Module, names: list[str], key: str, kinds: tuple[type, ...]) -> dict[str, nn.Module]:
    """The modules that the names stand for. PEFT is content when any one name matches; here each must."""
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
    """`q_proj` where that means the same modules, so that the adapter's config reads as people expect."""
    others = [path for path, _ in model.named_modules() if path not in chosen]
    short = {path.rpartition(".")[2] for path in chosen}
    exact = {name for name in short if not any(f".{path}".endswith(f".{name}") for path in others)}
    return sorted(exact | {path for path in chosen if path.rpartition(".")[2] not in exact})


def _token_layers(model: PreTrainedModel, rows: list[int], taken: dict[str, nn.Module]) -> dict[str, Any]:
    """The embedding, and a head of its own, unless they are trained in another way already."""
    if not rows:
        return {}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = head.weight is embedding.weight
    if tied and head in taken.values() and embedding not in taken.values():
        raise InputError(
            "model.added_tokens cannot be trained row by row under an adapted head that is tied to the "
            "embedding. Add the embedding to lora.train_modules, or leave the head out of [lora]."
        )
    layers = [layer for layer in ([embedding] if tied else [embedding, head]) if layer not in taken.values()]
    return {path: rows for path, module in model.named_modules() if module in layers}
