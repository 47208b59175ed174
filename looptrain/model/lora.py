"""Put a PEFT adapter on a model: a new one, or a saved one."""

import copy
import os
import re
import warnings
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from looptrain.compat import PEFT_FOR_EXPERTS, import_bitsandbytes, require
from looptrain.config.schema import LoraConfig
from looptrain.errors import InputError, cause_of
from looptrain.model.architecture import causal_names, token_embeddings, towers_of
from looptrain.model.lora_targets import Targets, choose_targets, module_names, target_parameters
from looptrain.storage.hub import fetch_ahead
from looptrain.terminal import warn

# None of these applies: PEFT sets fan_in_fan_out for each layer, and export unties a trained head.
_HARMLESS_WARNINGS = ".*(fan_in_fan_out|tie_word_embeddings|Unsupported layer type)"


def add_adapter(
    model: PreTrainedModel, settings: LoraConfig, token_rows: list[int], as_first_release: bool = False
) -> peft.PeftModel:
    """Add a trainable adapter: the saved one that `lora.adapter` names, or else a new one.

    `token_rows` are the tokens whose embedding and head rows a new adapter trains in full. `as_first_release`
    is for checkpoints of format 1, in which a layer's name also matched fused experts of the same name.
    """
    import_bitsandbytes()
    if settings.adapter:
        return load_adapter(model, os.path.expanduser(settings.adapter), trainable=True)
    targets = choose_targets(model, settings)
    target_modules = module_names(model, targets.modules, as_first_release)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=target_modules,
        target_parameters=target_parameters(model, targets.experts) or None,
        modules_to_save=module_names(model, targets.fully_trained) or None,
        trainable_token_indices=_token_rows_by_layer(model, token_rows, targets) or None,
        use_dora=settings.dora,
        use_rslora=settings.rslora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.modules.values()),
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=_HARMLESS_WARNINGS)
            adapted = peft.get_peft_model(model, config)
    except ValueError as error:
        raise InputError(
            f"lora.targets: PEFT could not adapt this model ({cause_of(error)}). Name other modules."
        ) from None
    if not as_first_release:
        _pin_targets(adapted, targets, target_modules)
    # PEFT rounds the random A to the base's dtype. Redraw it, so that every precision starts from the same A.
    for name, weight in adapted.named_parameters():
        if ".lora_A." in name:
            weight.data = nn.init.kaiming_uniform_(torch.empty(weight.shape), a=5**0.5).to(weight.device)
    return adapted


def load_adapter(model: PreTrainedModel, location: str, trainable: bool = False) -> peft.PeftModel:
    """Load a saved adapter from a folder or the Hub. One that lacks any weight is refused."""
    import_bitsandbytes()
    fetch_ahead(location, None, lambda get: [get("adapter_config.json"), get("adapter_model.safetensors")])
    renaming = causal_names(model)
    config: Any = None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=_HARMLESS_WARNINGS)
        # PEFT only warns of missing weights, and leaves them untrained.
        warnings.filterwarnings("error", message=".*missing adapter keys")
        if renaming:  # these belong to the towers, and `_warn_of_towers` reports them
            warnings.filterwarnings("ignore", message=".*Found unexpected adapter keys")
        try:
            config = _renamed(peft.PeftConfig.from_pretrained(location), renaming)
            if getattr(config, "megatron_config", None):  # PEFT would import the module that the file names
                raise ValueError("it is for Megatron.")
            target_modules = copy.copy(getattr(config, "target_modules", None))
            adapted = peft.PeftModel.from_pretrained(
                model,
                location,
                config=config,
                is_trainable=trainable,
                torch_device=str(model.device),
                key_mapping=renaming or None,
            )
        except (OSError, ValueError, RuntimeError, KeyError, TypeError, UserWarning) as error:
            if getattr(config, "target_parameters", None):
                require(f"The adapter {location}, which is on experts,", "peft", PEFT_FOR_EXPERTS)
            raise InputError(
                f"The adapter {location} did not load on {model.name_or_path}: {str(error)[:300]} "
                "Name a complete adapter that was trained on this model."
            ) from None
    if renaming:
        _warn_of_towers(adapted, location)
    if target_modules:  # undo PEFT's shortening, as for a new adapter
        config.target_modules = target_modules
    return adapted


def _warn_of_towers(adapted: peft.PeftModel, location: str) -> None:
    if lost := _lost_tower_layers(adapted, location):
        warn(
            f"{location} adapts {len(lost)} layers outside the decoder, such as {lost[0]}. They are dropped."
        )


def refuse_other_towers(adapted: peft.PeftModel, location: str, train_tower: bool) -> None:
    """Refuse to show images to an adapter without its layers in the tower, or to train a tower it lacks."""
    towers = towers_of(adapted).values()
    if not train_tower and _lost_tower_layers(adapted, os.path.expanduser(location)):
        raise InputError(f"lora.adapter: {location} changes the tower too. Set images.train_tower = true.")
    if train_tower and not any(weight.requires_grad for tower in towers for weight in tower.parameters()):
        raise InputError(
            f"images.train_tower: the adapter {location} has no layers in the tower. Export it as merged, "
            "and name that as model.name."
        )


def _lost_tower_layers(adapted: peft.PeftModel, location: str) -> list[str]:
    """The layers that the saved adapter changes in towers that are not loaded."""
    loaded = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    stored = peft.load_peft_weights(location, "cpu", key_mapping=causal_names(adapted.get_base_model()))
    return [name for name in stored if name not in loaded and "lora_B" in name and stored[name].any()]


def _renamed(config: Any, renaming: dict[str, str]) -> Any:
    """The adapter's config, with the whole paths in it renamed."""

    def rename(name: str) -> str:
        for pattern, replacement in renaming.items():
            name = re.sub(pattern, replacement, name)
        return name

    for key in "target_modules", "modules_to_save", "trainable_token_indices":
        names = getattr(config, key, None)
        if isinstance(names, dict):
            setattr(config, key, {rename(name): rows for name, rows in names.items()})
        elif isinstance(names, list | set) and key != "trainable_token_indices":
            setattr(config, key, type(names)(map(rename, names)))
    return config


def _pin_targets(adapted: peft.PeftModel, targets: Targets, names: list[str]) -> None:
    """Make sure that the adapter is on the chosen layers, now and whenever it is loaded."""
    model, config = adapted.get_base_model(), adapted.active_peft_config
    _refuse_other_layers(model, targets)
    # PEFT shortens a long list to suffixes, which could also match the removed towers or fused experts.
    config.target_modules = set(names)
    if lost := _lost_on_loading(adapted):
        if not lost < targets.modules.keys():
            raise InputError(
                f"lora: this PEFT cannot load an adapter for {model.config.model_type} again. "
                "Upgrade peft, or remove [lora] for a full fine-tune."
            )
        for path in lost:
            model.set_submodule(path, targets.modules[path])
        config.target_modules = targets.modules.keys() - lost
        warn(f"{len(lost)} layers such as {min(lost)} get no adapter, since PEFT could not load it again.")


def _lost_on_loading(adapted: peft.PeftModel) -> set[str]:
    """The layers whose adapter PEFT would drop, by renaming it as if it came from an older Transformers."""
    with warnings.catch_warnings(action="ignore"):
        saved = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        try:
            missing = peft.set_peft_model_state_dict(adapted, saved).missing_keys
        except (TypeError, RuntimeError, AttributeError):  # this PEFT does not fit this Transformers
            missing = [name for name, _ in adapted.named_parameters()]
    return {
        name.removeprefix("base_model.model.").partition(".lora_")[0] for name in missing if ".lora_" in name
    }


def _refuse_other_layers(model: nn.Module, targets: Targets) -> None:
    """Refuse an adapter that is not on the chosen layers. Some versions of PEFT reinterpret their names."""
    adapted = {
        path.replace(".base_layer", "") for path, each in model.named_modules() if isinstance(each, LoraLayer)
    }
    chosen = {*targets.modules, *(path.rpartition(".")[0] for path in targets.experts)}
    if differing := sorted(adapted ^ chosen):
        raise InputError(
            f"lora.targets: this PEFT adapts other layers than those named, such as {differing[0]}. "
            "Run `pip install --upgrade peft`."
        )


def _token_rows_by_layer(model: PreTrainedModel, rows: list[int], targets: Targets) -> dict[str, Any]:
    """The rows to train in each embedding and in an untied head, unless that layer is already trained."""
    if not rows:
        return {}
    already_trained = targets.modules | targets.fully_trained
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = head.weight is embedding.weight
    if tied and head in already_trained.values() and embedding not in already_trained.values():
        raise InputError(
            "model.added_tokens cannot be trained row by row under an adapted head that is tied to the "
            "embedding. Add the embedding to lora.train_modules, or leave the head out of [lora]."
        )
    tables = token_embeddings(model) + ([] if tied else [head])
    layers = [layer for layer in tables if layer not in already_trained.values()]
    return {path: rows for path, module in model.named_modules() if module in layers}
