"""The model's own processor for images, set to the number of tokens that `images.max_tokens` allows."""

import copy
import importlib.util
import inspect
import json
import math
import sys
from functools import lru_cache
from typing import Any, Literal

from looptrain.errors import InputError, cause_of
from looptrain.storage.hub import with_hub_retries
from looptrain.storage.images import ImageError, Picture, require_pillow

_AUTO_TOKENS = 1280  # for processors that follow a picture's size; Qwen's own limit is 16,384
_USUAL_TILES = 4  # along one side; a processor that an earlier run has saved may have fewer
_GEMMA_BUDGETS = (70, 140, 280, 560, 1120)  # the only ones that Gemma 4's processor takes
# A blank picture needs no careful resizing to tell how many tokens its size takes.
_CHEAPEST: dict[str, Any] = {"resample": 0, "do_rescale": False, "do_normalize": False}

Settings = dict[str, Any]  # keys of preprocessor_config.json
MaxTokens = int | Literal["auto"]


class ImageProcessor:
    """Gives the text that stands for an image in a prompt, and the pixels that the tower takes.

    Attributes:
        token: what a chat template writes for an image. The processor replaces it by the image's text.
        placeholder_id: the token in that text whose embeddings the image's features replace.
        settings: how it differs from the base's processor.
    """

    def __init__(self, own: Any, placeholder_id: int, settings: Settings, max_tokens: MaxTokens) -> None:
        self._base, self.own = own, copy.copy(own)
        self.own.image_processor = own.image_processor.from_dict(own.image_processor.to_dict() | settings)
        self.token: str = own.image_token
        self.placeholder_id, self.settings, self._max_tokens = placeholder_id, settings, max_tokens
        self.text_for = lru_cache(4096)(self._text_for)

    @property
    def key(self) -> str:
        """All that decides an image's text and pixels. Pillow and torchvision resize a little differently."""
        resizer, own = self.own.image_processor, vars(self.own)
        plain = {name: value for name, value in own.items() if isinstance(value, int | str)}
        parts = [
            type(resizer).__name__,
            resizer.to_json_string(),
            plain,
            self.placeholder_id,
            self._max_tokens,
        ]
        return json.dumps(parts, sort_keys=True)

    def with_settings(self, settings: Settings) -> "ImageProcessor":
        return ImageProcessor(self._base, self.placeholder_id, settings, self._max_tokens)

    def inputs(self, pictures: list[Picture], text: str = "", **options: Any) -> dict[str, Any]:
        """The model's inputs for one row, as tensors. By default its text has only the images."""
        options = {"add_special_tokens": False, "padding": False, "return_tensors": "pt"} | options
        return dict(self.own(text=[text or self.token * len(pictures)], images=[pictures], **options))

    def pixel_values_for(self, size: tuple[int, int]) -> int:
        """How many numbers the tower takes for an image of this width and height."""
        from PIL.Image import new

        return int(self.inputs([new("RGB", size)], **_CHEAPEST)["pixel_values"].numel())

    def _text_for(self, size: tuple[int, int]) -> tuple[str, int]:
        """The text that stands for an image of this width and height, and its number of placeholders."""
        from PIL.Image import new

        resizer = self.own.image_processor
        if self.settings.get("do_resize") is False and max(size) > (edge := resizer.size["longest_edge"]):
            raise ImageError(f"has over {edge:,} pixels a side, and this run scales no picture. Shrink it")
        try:
            found = self.inputs([new("RGB", size)], return_text_replacement_offsets=True, **_CHEAPEST)
        except (ValueError, ZeroDivisionError) as error:
            raise ImageError(f"is refused by the model's processor ({cause_of(error)}). Resize it") from None
        tokens = int((found["input_ids"] == self.placeholder_id).sum())
        if not tokens:
            raise InputError("model.name: its processor gives an image no tokens. Choose another model.")
        if self._max_tokens != "auto" and tokens > self._max_tokens:
            raise ImageError(f"takes {tokens:,} tokens at least in this model. Raise images.max_tokens")
        return found["text_replacement_offsets"][0][0]["replacement"], tokens

    def fitted_settings(self, smallest: int = 1, largest: int = 1) -> Settings:
        """The settings that keep to `max_tokens`, given the longer side of the smallest and largest image.

        Only what a saved processor can repeat is chosen, so that a server sees images as training did.
        """
        own, resizer = self._base, self._base.image_processor
        limit = None if self._max_tokens == "auto" else self._max_tokens
        if getattr(resizer, "do_image_splitting", False) and getattr(resizer, "max_image_size", None):
            # SmolVLM and Idefics3 scale every picture to one size, even upwards, and cut that into tiles.
            tile, edge = resizer.max_image_size["longest_edge"], resizer.size["longest_edge"]
            tiles, of_largest = (min(round(side / tile), edge // tile) for side in (smallest, largest))
            if limit:  # one more tile shows the whole picture
                tiles = min(
                    math.isqrt(max(limit // own.image_seq_len - 1, 0)), max(edge // tile, _USUAL_TILES)
                )
            elif max(tiles, 1) < of_largest and largest <= edge:
                return {"do_resize": False}  # each picture gets the tiles that its own pixels cover
            return {"do_resize": True, "size": {"longest_edge": max(tiles, 1) * tile}}
        if hasattr(resizer, "max_soft_tokens"):  # Gemma 4 scales every picture to fill its budget
            filled = (largest / (resizer.patch_size * resizer.pooling_kernel_size)) ** 2
            allowed = [each for each in _GEMMA_BUDGETS if each <= (limit or resizer.max_soft_tokens)]
            enough = [each for each in allowed if each >= filled and not limit]
            return {"max_soft_tokens": min(enough, default=max(allowed, default=_GEMMA_BUDGETS[0]))}
        if hasattr(resizer, "merge_size"):  # Qwen's two "edges" are numbers of pixels
            per_token = (resizer.patch_size * resizer.merge_size) ** 2
            most = limit * per_token if limit else min(_AUTO_TOKENS * per_token, resizer.size["longest_edge"])
            fewest = min(resizer.size["shortest_edge"], most // 4)
            size = {"shortest_edge": fewest, "longest_edge": most}
            return {"size": size, "min_pixels": fewest, "max_pixels": most}
        if hasattr(own, "image_break_token"):  # Mistral's tower has positions only up to its own size
            edge = math.isqrt(limit or _AUTO_TOKENS) * own.patch_size * own.spatial_merge_size
            return {"size": {"longest_edge": min(edge, resizer.size["longest_edge"])}}
        return {}  # LLaVA and Gemma 3 give every picture the same number of tokens

    def size_warnings(self, smallest: int, largest: int) -> list[str]:
        """A warning if the large images are shrunk, for the sake of small ones or of an earlier stage."""
        edge = self.settings["size"]["longest_edge"] if self.settings.get("do_resize") else None
        if not edge or edge >= self.fitted_settings(largest, largest)["size"]["longest_edge"]:
            return []
        return [
            f"The images range from {smallest:,} to {largest:,} pixels, and this model scales them all to "
            f"one size, here {edge:,}. For more detail, set images.max_tokens, as in 1100."
        ]


def load_processor(location: str, revision: str | None, max_tokens: MaxTokens) -> ImageProcessor | None:
    """The processor as the model comes with it, or None for a model that takes no images."""
    from transformers import AutoConfig, AutoTokenizer
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    def load() -> ImageProcessor | None:
        try:
            config = AutoConfig.from_pretrained(location, **options)
        except ValueError:  # an architecture that only its own code knows
            return None
        if getattr(config, "image_token_id", None) is None or config.get_text_config() is config:
            return None
        require_pillow()
        kind, arguments = _processor_class(config, location, options)
        arguments["image_processor"] = AutoImageProcessor.from_pretrained(location, **options)
        arguments["tokenizer"] = tokenizer = AutoTokenizer.from_pretrained(location, **options)
        tokenizer("a")  # its first call may change its state, which must not happen in several threads
        return ImageProcessor(kind(**arguments), config.image_token_id, {}, max_tokens)

    options = {"revision": revision, "trust_remote_code": False}
    try:
        return with_hub_retries(location, load)
    except (OSError, ValueError, TypeError, AttributeError, KeyError, ImportError) as error:
        raise InputError(
            f"model.name: the image processor of {location} does not load ({cause_of(error)}). If its files "
            'are there, run `pip install --upgrade transformers "looptrain[images]"`, or install torchvision.'
        ) from None


def _processor_class(config: Any, location: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's processor class, made to work on images alone, and its saved arguments.

    `AutoProcessor` would also load the parts for video and sound, and for those it requires torchvision.
    """
    from transformers import ProcessorMixin
    from transformers.models.auto import processing_auto

    saved, _ = ProcessorMixin.get_processor_dict(location, **options)
    name = saved.get("processor_class") or processing_auto.PROCESSOR_MAPPING_NAMES[config.model_type]
    if name == "PixtralProcessor" and importlib.util.find_spec("torchvision") is None:
        # It imports one function from its torchvision module, and the Pillow module has that function too.
        package = "transformers.models.pixtral"
        with_pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
        sys.modules.setdefault(f"{package}.image_processing_pixtral", with_pillow)
        own = importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    else:
        own = processing_auto.processor_class_from_name(name)
    kind = type(name, (own,), {"check_argument_for_proper_class": lambda *_: None})
    accepted = inspect.signature(own).parameters
    arguments = {key: value for key, value in saved.items() if key in accepted}
    return kind, arguments | dict.fromkeys(own.get_attributes())
