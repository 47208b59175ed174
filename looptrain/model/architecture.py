"""Which class a checkpoint is loaded as, and where its decoder, embeddings and experts are.

A multimodal checkpoint keeps its own class: the text-only class renames the weights, so an adapter trained on
that would not apply to the checkpoint. Its towers (the image and audio encoders) are left out unless trained.
"""

import copy
from typing import TYPE_CHECKING, Any, Literal

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from looptrain.errors import InputError

if TYPE_CHECKING:
    from looptrain.model.base import Base


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Whether this is an image-text model, and was not saved as its text-only class."""
    own = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    saved_as_causal = causal != own and causal in (config.architectures or ())
    return own is not None and not saved_as_causal and not _has_remote_code(config)


def is_decoder_only(config: PreTrainedConfig) -> bool:
    """Whether the model predicts each token of a text from the tokens before it."""
    text = config.get_text_config()
    if any(getattr(each, "is_encoder_decoder", False) for each in (config, text)):
        return False
    if text.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(text, "is_decoder", False):
        return False  # encoders have a causal class too, but their weights were not trained for it
    return model_class(config) is not None or "AutoModelForCausalLM" in getattr(config, "auto_map", {})


def model_class(config: PreTrainedConfig) -> Any:
    """The checkpoint's model class. None if it has none, or if the class is in the checkpoint's own code."""
    if _has_remote_code(config):
        return None
    if is_multimodal(config):
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


def auto_class(config: PreTrainedConfig) -> Any:
    """The auto class that builds this checkpoint, also if it comes with its own code."""
    return transformers.AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def _has_remote_code(config: PreTrainedConfig) -> bool:
    return not type(config).__module__.startswith("transformers.")


def skeleton(base: "Base", with_towers: bool = False) -> PreTrainedModel:
    """The model that training loads, on the meta device: every module and shape, and no values."""
    config, trusts_code = copy.deepcopy(base.config), base.options["trust_remote_code"]
    try:
        with torch.device("meta"):
            model = auto_class(config).from_config(config, trust_remote_code=trusts_code)
    except ImportError as error:  # for example, Gemma 3n's tower needs timm, though it is removed at once
        why = " ".join(str(error).split())
        raise InputError(f"model.name: {config.model_type} needs another library. {why}") from None
    remove_towers(model, keep_images=with_towers)
    return model


def without_towers(own: Any) -> Any:
    """A subclass that removes the towers as it is built, so that `from_pretrained` never reads them."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        own.__init__(self, *args, **kwargs)
        removed = "|".join(name.rpartition(".")[2] for name in remove_towers(self))
        if removed:  # or Transformers would list each of their weights in a warning
            ignored = self._keys_to_ignore_on_load_unexpected or ()
            self._keys_to_ignore_on_load_unexpected = {*ignored, rf"(^|\.)({removed})\."}

    # Transformers finds a class's weight conversions by its name and its module.
    return type(own.__name__, (own,), {"__init__": __init__, "__module__": own.__module__})


def towers_of(model: Any) -> dict[str, nn.Module]:
    """The modules outside the decoder that text never passes through, by their paths."""
    if not is_multimodal(model.config):
        return {}
    decoder, head = decoder_of(model), model.get_output_embeddings()
    towers = {}

    def search(parent: nn.Module, prefix: str) -> None:
        for name, child in parent.named_children():
            inside = list(child.modules())
            if child is decoder or child is head:
                continue
            if decoder in inside or head in inside:
                search(child, f"{prefix}{name}.")
            elif any(True for _ in child.parameters()) and not _is_token_embedding(inside):
                towers[prefix + name] = child

    if decoder is not model and head is not None:
        search(model, "")
    return towers


def place_of(model: Any, path: str) -> tuple[nn.Module, str]:
    """A module's parent, and its name there."""
    parent, _, name = path.rpartition(".")
    return model.get_submodule(parent), name


def remove_towers(model: PreTrainedModel, keep_images: bool = False) -> list[str]:
    """Remove the towers, or with `keep_images` only those for sound. Returns their paths."""
    removed = [path for path in towers_of(model) if "audio" in path or not keep_images]
    for path in removed:
        setattr(*place_of(model, path), None)
    return removed


def both_ways_layers(config: PreTrainedConfig) -> Literal["all", "sliding"] | None:
    """The layers in which an image's tokens see each other both ways, as in Gemma 3 and in Gemma 4."""
    if getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision":
        return "sliding"
    return "all" if config.model_type == "gemma3" else None


def unwrapped(model: Any) -> Any:
    """The model inside PEFT's wrapper, if it has one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _is_token_embedding(modules: list[nn.Module]) -> bool:
    """Whether these modules are a second token embedding, as in Gemma 3n, and not a tower."""
    is_tower = any(isinstance(each, PreTrainedModel) for each in modules)
    return not is_tower and any(isinstance(each, nn.Embedding) for each in modules)


def decoder_of(model: Any) -> nn.Module:
    """The part of a multimodal model that holds the embedding and the layers; else the whole model."""
    if not is_multimodal(model.config):
        return model
    embedding = model.get_input_embeddings()
    holders = [
        each for each in model.modules() if isinstance(each, PreTrainedModel) and embedding in each.modules()
    ]
    return holders[-1]


def trainable_modules(model: Any) -> dict[str, nn.Module]:
    """The modules of the decoder, the head and any towers that are loaded, by their paths."""
    parts = [decoder_of(model), *towers_of(model).values()]
    inside = {model.get_output_embeddings(), *(module for part in parts for module in part.modules())}
    return {path: module for path, module in model.named_modules() if path and module in inside}


def causal_names(model: Any) -> dict[str, str]:
    """A pattern that renames the weights of a multimodal model's text-only class to the model's own."""
    decoder = decoder_of(model)
    path = next(path for path, each in model.named_modules() if each is decoder)
    children = "|".join(name for name, _ in decoder.named_children())
    return {rf"^model\.(?=({children})\b)": f"{path}."} if path else {}


def token_embeddings(model: Any) -> list[Any]:
    """Each table with a row for every token. Gemma 4 has a second one, which feeds all of its layers."""
    per_layer = getattr(model.config.get_text_config(), "hidden_size_per_layer_input", None)
    return [model.get_input_embeddings(), *([model.get_per_layer_input_embeddings()] if per_layer else [])]


def is_fused_expert(module: nn.Module, weight: Tensor | None) -> bool:
    """Whether this weight is a stack of matrices as [experts, outputs, inputs], and not a linear layer."""
    return weight is not None and weight.ndim == 3 and "Expert" in type(module).__name__


def fused_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """The fused experts' weights, by their paths in the model."""
    return {
        f"{path}.{name}": weight
        for path, module in model.named_modules()
        for name, weight in module.named_parameters(recurse=False)
        if is_fused_expert(module, weight)
    }


def max_positions(config: PreTrainedConfig) -> int | None:
    """The longest sequence that the model takes, if its config says."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)
