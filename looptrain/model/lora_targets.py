"""Which weights `[lora]` reaches, and how the adapter's config names them."""

import warnings
from dataclasses import dataclass
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from looptrain.compat import PEFT_FOR_EXPERTS, lack
from looptrain.config.schema import LoraConfig
from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError
from looptrain.model.architecture import is_multimodal, text_modules
from looptrain.model.experts import fused_experts

AUTO, ALL_LINEAR, EXPERTS = "auto", "all-linear", "experts"
Modules = dict[str, nn.Module]  # by path


@dataclass(frozen=True)
class Targets:
    modules: Modules  # get an adapter
    experts: dict[str, nn.Parameter]  # fused experts that get one
    fully_trained: Modules
    refused: Modules  # linear layers that `all-linear` skips, since PEFT does not adapt them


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
    """The settings that give a checkpoint's adapter, and whether the first release chose its experts.

    That release's `all-linear` reached the fused experts of some models.
    """
    if settings.targets != AUTO:
        return settings, adapts_experts and EXPERTS not in settings.targets
    return settings if adapts_experts else settings.model_copy(update={"targets": ALL_LINEAR}), False


def choose_targets(model: Any, settings: LoraConfig) -> Targets:
    """Match the settings' names against the decoder and the head. Every name must match something."""
    modules = text_modules(model)
    fully_trained = _find(modules, settings.train_modules, "lora.train_modules", (nn.Module,))
    names = target_names(model, settings)
    named = [name for name in names if name not in (ALL_LINEAR, EXPERTS)]
    adapted = _find(modules, named, "lora.targets", (nn.Linear, Conv1D, nn.Embedding))
    head = model.get_output_embeddings()
    linear = {
        path: each
        for path, each in modules.items()
        if isinstance(each, nn.Linear | Conv1D) and each is not head
    }
    refused = _refused_by_peft(model, linear) | {path: each for path, each in linear.items() if _is_odd(each)}
    if asked := sorted(adapted.keys() & refused.keys()):
        raise InputError(
            f"lora.targets: PEFT does not adapt {_last(asked[0])} in {model.config.model_type}. Remove it."
        )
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
    return Targets(adapted, experts, fully_trained, not_fully_trained(refused) if ALL_LINEAR in names else {})


def _refuse_unadaptable_experts(settings: LoraConfig) -> None:
    problem = lack("Training this model's experts", "peft", PEFT_FOR_EXPERTS)
    if settings.dropout or settings.dora:
        key = "lora.dora" if settings.dora else "lora.dropout"
        problem = f"{key}: PEFT lacks it for fused experts. Remove it."
    if problem:
        raise InputError(f'{problem} Or leave the experts untrained, with lora.targets = "all-linear".')


def module_names(model: Any, chosen: Modules, may_reach_experts: bool = False) -> list[str]:
    """Names for the adapter's config: a short one such as `q_proj`, unless it matches anything else too."""
    if is_multimodal(model.config):  # the towers are absent here, and have layers of the same names
        return sorted(chosen)
    taken = {_last(path) for path, _ in model.named_modules() if path not in chosen}
    experts = set() if may_reach_experts else set(map(_last, fused_experts(model)))
    # PEFT would take the name of an experts' weight, or of its halves, to mean those experts too.
    taken |= experts | ({"gate_proj", "up_proj"} if "gate_up_proj" in experts else set())
    return sorted({path if _last(path) in taken else _last(path) for path in chosen})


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
            known = {_last(path) for path, module in candidates.items() if hasattr(module, "weight")}
            known |= {EXPERTS} & set(map(_last, modules))
            raise InputError(f"{key}: the model has no {name!r}. It has: {', '.join(sorted(known))}.")
        found |= matches
    return found


def _refused_by_peft(model: Any, linear: Modules) -> Modules:
    """The layers of Mamba mixers that PEFT refuses to adapt. It is asked about each name, on a stand-in."""
    mixers = {path.rpartition(".")[0] for path, each in model.named_modules() if isinstance(each, nn.Conv1d)}
    beside = {path: each for path, each in linear.items() if path.rpartition(".")[0] in mixers}
    refused = set()
    for name in set(map(_last, beside)):
        stand_in: Any = nn.ModuleDict({name: nn.Linear(1, 1, device="meta")})
        stand_in.config = model.config
        try:
            with warnings.catch_warnings(action="ignore"):
                peft.inject_adapter_in_model(peft.LoraConfig(target_modules=[name]), stand_in, "a", True)
        except ValueError:
            refused.add(name)
    return {path: each for path, each in linear.items() if _last(path) in refused}


def _is_odd(layer: Any) -> bool:
    """Whether a model's own subclass of the linear layer gives something else, as Llama 4's router does."""
    if not type(layer).__module__.startswith("transformers.models."):
        return False
    try:
        with torch.no_grad():
            return bool(
                layer(layer.weight.new_zeros(1, 1, layer.in_features)).shape != (1, 1, len(layer.weight))
            )
    except (AttributeError, RuntimeError, ValueError, TypeError):
        return True


def _inside(path: str, parents: Modules) -> bool:
    return any(f"{path}.".startswith(f"{parent}.") for parent in parents)


def _last(path: str) -> str:
    return path.rpartition(".")[2]


TOKEN_ROWS = "token_rows"  # the key of their ids in a run's signature
# Tokens that never occur get the same gradient, so their rows end up almost equal. As a share of its length,
# <|im_end|>'s row is 0.014 from the nearest other row in SmolLM2-135M, and 0.14 in the Instruct model.
_SAME_ROW = 0.05
_ROWS_AT_ONCE = 4096


def end_tokens(data: PreparedData) -> list[int]:
    """The tokens that end the trained answers, and any trained tool calls."""
    first, *others = data.prompting.stop_token_ids
    after_calls = [token for token in others if token != data.tokenizer.eos_token_id]
    return [first, *after_calls] if data.prompting.tools else [first]


@torch.no_grad()
def has_unlearnt_row(model: Any, token: int) -> bool:
    """Whether the head's row for this token is zero, or cannot be told from another token's."""
    head: Tensor = model.get_output_embeddings().weight
    if not head.is_floating_point() or token >= len(head):
        return False
    row = head[token].float()
    distances = torch.cat([(rows.float() - row).norm(dim=1) for rows in head.split(_ROWS_AT_ONCE)])
    return int((distances <= _SAME_ROW * row.norm()).sum()) > 1 or not row.any()


def trained_rows(model: Any) -> list[int]:
    """The tokens whose rows the model's adapter trains one by one."""
    rows = getattr(getattr(model, "active_peft_config", None), "trainable_token_indices", None) or []
    return list(next(iter(rows.values())) if isinstance(rows, dict) else rows)


def can_learn_to_predict(adapted: Any, token: int) -> bool:
    """Whether the adapter can change the head's row for this token."""
    head = adapted.get_output_embeddings()
    if isinstance(head, LoraLayer | ModulesToSaveWrapper):
        return True
    return token in trained_rows(adapted) and any(weight.requires_grad for weight in head.parameters())
