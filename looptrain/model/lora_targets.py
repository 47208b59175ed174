"""Which weights `[lora]` trains, and how the adapter's config names them."""

import warnings
from dataclasses import dataclass
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from looptrain.compat import PEFT_FOR_EXPERTS, import_bitsandbytes, missing_library
from looptrain.config.schema import LoraConfig
from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError
from looptrain.model.architecture import fused_experts, is_multimodal, trainable_modules

AUTO, ALL_LINEAR, EXPERTS = "auto", "all-linear", "experts"
# Tokens that never occurred in pretraining got the same gradient, so their head rows are almost equal.
# Relative to its norm, <|im_end|>'s row is 0.014 from the nearest row in SmolLM2-135M, and 0.14 in Instruct.
_SAME_ROW_DISTANCE = 0.05
_ROWS_AT_ONCE = 4096
Modules = dict[str, nn.Module]  # by path


@dataclass(frozen=True)
class Targets:
    modules: Modules  # get an adapter
    experts: dict[str, nn.Parameter]  # fused experts that get one
    fully_trained: Modules


def target_names(model: Any, settings: LoraConfig) -> list[str]:
    """`lora.targets` as a list, with `auto` spelt out for this model."""
    if settings.targets == AUTO and fused_experts(model):
        return [ALL_LINEAR, EXPERTS]
    return [ALL_LINEAR] if isinstance(settings.targets, str) else settings.targets


def names_the_head(model: Any, settings: LoraConfig) -> bool:
    """Whether the settings adapt the head, or train it in full."""
    path = next(path for path, each in model.named_modules() if each is model.get_output_embeddings())
    return any(
        f".{path}".endswith(f".{name}") for name in target_names(model, settings) + settings.train_modules
    )


def as_in_checkpoint(settings: LoraConfig, adapts_experts: bool) -> tuple[LoraConfig, bool]:
    """The settings that rebuild a checkpoint's adapter, and `add_adapter`'s `as_first_release`.

    In checkpoints of format 1, `all-linear` also matched the fused experts of some models.
    """
    if settings.targets != AUTO:
        return settings, adapts_experts and EXPERTS not in settings.targets
    return settings if adapts_experts else settings.model_copy(update={"targets": ALL_LINEAR}), False


def choose_targets(model: Any, settings: LoraConfig) -> Targets:
    """Match the settings' names against the model's modules. Every name must match something."""
    modules = trainable_modules(model)
    fully_trained = _find(modules, settings.train_modules, "lora.train_modules", (nn.Module,))
    names = target_names(model, settings)
    named = [name for name in names if name not in (ALL_LINEAR, EXPERTS)]
    adapted = _find(modules, named, "lora.targets", (nn.Linear, Conv1D, nn.Embedding))
    linear = linear_layers(model)
    refused = unadaptable_layers(model)
    if asked := sorted(adapted.keys() & refused.keys()):
        name = short_name(asked[0])
        raise InputError(f"lora.targets: PEFT does not adapt {name} in {model.config.model_type}. Remove it.")
    if ALL_LINEAR in names:
        adapted |= {path: each for path, each in linear.items() if path not in refused}
    experts = fused_experts(model) if EXPERTS in names else {}
    if EXPERTS in names:  # some models keep each expert as a layer of its own
        separate = {path: each for path, each in linear.items() if f".{EXPERTS}." in path}
        if not experts and not separate:
            raise InputError(f'lora.targets: {model.config.model_type} has no experts. Remove "experts".')
        adapted |= separate

    def not_fully_trained(found: dict[str, Any]) -> dict[str, Any]:
        return {path: each for path, each in found.items() if not _inside(path, fully_trained)}

    adapted, experts = not_fully_trained(adapted), not_fully_trained(experts)
    if not adapted and not experts:
        raise InputError(
            "lora.targets leaves nothing to adapt outside lora.train_modules. Name another module."
        )
    if experts:
        _refuse_unadaptable_experts(settings)
    return Targets(adapted, experts, fully_trained)


def _refuse_unadaptable_experts(settings: LoraConfig) -> None:
    problem = missing_library("Training this model's experts", "peft", PEFT_FOR_EXPERTS)
    if settings.dropout or settings.dora:
        key = "lora.dora" if settings.dora else "lora.dropout"
        problem = f"{key}: PEFT lacks it for fused experts. Remove it."
    if problem:
        raise InputError(f'{problem} Or leave the experts untrained, with lora.targets = "all-linear".')


def module_names(model: Any, chosen: Modules, may_reach_experts: bool = False) -> list[str]:
    """Names for the adapter's config: a short one such as `q_proj`, unless it matches anything else too."""
    if is_multimodal(model.config):  # the towers may be absent here, and have layers of the same names
        return sorted(chosen)
    taken = {short_name(path) for path, _ in model.named_modules() if path not in chosen}
    experts = set() if may_reach_experts else set(map(short_name, fused_experts(model)))
    # PEFT would take the name of an experts' weight, or of its halves, to mean those experts too.
    taken |= experts | ({"gate_proj", "up_proj"} if "gate_up_proj" in experts else set())
    return sorted({path if short_name(path) in taken else short_name(path) for path in chosen})


def target_parameters(model: Any, chosen: dict[str, nn.Parameter]) -> list[str]:
    """Names such as `experts.down_proj` where all experts are chosen, and whole paths otherwise."""
    if len(chosen) < len(fused_experts(model)):
        return sorted(chosen)
    return sorted({".".join(path.split(".")[-2:]) for path in chosen})


def _find(modules: Modules, names: list[str], key: str, kinds: tuple[type, ...]) -> Modules:
    """The modules that the names match. Every name must match, though PEFT requires only one."""
    candidates = {path: module for path, module in modules.items() if isinstance(module, kinds)}
    found: Modules = {}
    for name in names:
        matches = {path: module for path, module in candidates.items() if f".{path}".endswith(f".{name}")}
        if not matches:
            known = {short_name(path) for path, module in candidates.items() if hasattr(module, "weight")}
            known |= {EXPERTS} & set(map(short_name, modules))
            raise InputError(f"{key}: the model has no {name!r}. It has: {', '.join(sorted(known))}.")
        found |= matches
    return found


def linear_layers(model: Any) -> dict[str, Any]:
    """The linear layers of the decoder and of any loaded towers. The head is left out."""
    head, modules = model.get_output_embeddings(), trainable_modules(model).items()
    return {path: each for path, each in modules if isinstance(each, nn.Linear | Conv1D) and each is not head}


def unadaptable_layers(model: Any) -> Modules:
    """The linear layers that cannot take an adapter, and that `all-linear` therefore skips."""
    linear = linear_layers(model)
    mixers = {path.rpartition(".")[0] for path, each in model.named_modules() if isinstance(each, nn.Conv1d)}
    names = {short_name(path) for path in linear if path.rpartition(".")[0] in mixers}
    refused = {name for name in names if _peft_refuses(model.config, name)}
    return {path: each for path, each in linear.items() if short_name(path) in refused or _is_unusual(each)}


def _peft_refuses(config: Any, name: str) -> bool:
    """PEFT refuses some layers of Mamba mixers by name. This asks it on a dummy module."""
    import_bitsandbytes()
    dummy: Any = nn.ModuleDict({name: nn.Linear(1, 1, device="meta")})
    dummy.config = config
    try:
        with warnings.catch_warnings(action="ignore"):
            peft.inject_adapter_in_model(peft.LoraConfig(target_modules=[name]), dummy, "a", True)
    except ValueError:
        return True
    return False


def _is_unusual(layer: Any) -> bool:
    """Whether a subclass of the linear layer returns something else, as Llama 4's router does."""
    if not type(layer).__module__.startswith("transformers.models."):
        return False
    try:
        with torch.no_grad():
            output = layer(layer.weight.new_zeros(1, 1, layer.in_features))
        return bool(output.shape != (1, 1, len(layer.weight)))
    except (AttributeError, RuntimeError, ValueError, TypeError):
        return True


def _inside(path: str, parents: Modules) -> bool:
    return any(f"{path}.".startswith(f"{parent}.") for parent in parents)


def short_name(path: str) -> str:
    return path.rpartition(".")[2]


def end_tokens(data: PreparedData) -> list[int]:
    """The tokens that end the trained answers, and any trained tool calls."""
    first, *others = data.prompting.stop_token_ids
    after_calls = [token for token in others if token != data.tokenizer.eos_token_id]
    return [first, *after_calls] if data.prompting.tools else [first]


@torch.no_grad()
def has_untrained_row(model: Any, token: int) -> bool:
    """Whether the head's row for this token is zero, or almost equal to another token's."""
    head: Tensor = model.get_output_embeddings().weight
    if not head.is_floating_point() or token >= len(head):
        return False
    row = head[token].float()
    distances = torch.cat([(rows.float() - row).norm(dim=1) for rows in head.split(_ROWS_AT_ONCE)])
    return int((distances <= _SAME_ROW_DISTANCE * row.norm()).sum()) > 1 or not row.any()


def trained_rows(model: Any) -> list[int]:
    """The tokens whose embedding and head rows the adapter trains in full."""
    rows = getattr(getattr(model, "active_peft_config", None), "trainable_token_indices", None) or []
    return list(next(iter(rows.values())) if isinstance(rows, dict) else rows)


def can_learn_to_predict(adapted: Any, token: int) -> bool:
    """Whether the adapter can change the head's row for this token."""
    head = adapted.get_output_embeddings()
    if isinstance(head, LoraLayer | ModulesToSaveWrapper):
        return True
    return token in trained_rows(adapted) and any(weight.requires_grad for weight in head.parameters())
