"""The mmproj file, with which a GGUF file reads images: write it, and check the pair in llama-server."""

import base64
import io
import re
import shutil
from pathlib import Path

from looptrain.data.example import Image
from looptrain.data.render.processor import ImageProcessor, Settings
from looptrain.errors import InputError
from looptrain.export.check import Checks, check_failed
from looptrain.export.gguf import llama_cpp
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.programs import request
from looptrain.model.base import Base
from looptrain.model.stored.write import save_processor
from looptrain.model.vision.tower import picture_of
from looptrain.terminal import progress

FILE = "mmproj.gguf"


def refuse_blind(key: str, format: str, settings: Settings) -> None:
    """Raise InputError if the export could not see images as training did, or if that cannot be checked."""
    if format == "ollama":
        problem = "looptrain's Ollama export would be blind. Export it as gguf or merged"
    elif settings.get("do_resize") is False:
        problem = (
            "llama.cpp would scale them all to one size, which training did not. Export it as merged, or "
            "train with a number for images.max_tokens"
        )
    elif not shutil.which("llama-server"):
        problem = "only llama-server can check that it sees them. Put that on PATH, or export it as merged"
    else:
        return
    raise InputError(f"{key}: this run has images, and {problem}.")


def server_options(model: Path, processor: ImageProcessor | None) -> list[str]:
    """What llama-server needs besides `--model`."""
    options, pixels = ["--mmproj", str(model.with_name(FILE))], processor and processor.own.image_processor
    if pixels and hasattr(pixels, "merge_size"):  # llama.cpp does not read Qwen's limits from the file
        area = (pixels.patch_size * pixels.merge_size) ** 2
        options += ["--image-min-tokens", str(pixels.size["shortest_edge"] // area)]
        options += ["--image-max-tokens", str(pixels.size["longest_edge"] // area)]
    return options


def write(merged: Path, base: Base, processor: ImageProcessor, file: Path) -> None:
    """Write the tower of the model in `merged` to `file`. It is F16, whatever the decoder's type."""
    if _has_one_tile(processor):
        # llama.cpp would show the picture twice, as a tile and as a whole. At this size it cuts no tiles.
        save_processor(base, {"size": {"longest_edge": 0}}, merged)
    llama_cpp.run_converter(merged, "--mmproj", "--outfile", file, "--outtype", "f16")


def check(file: Path, tokenizer: LlamaCppTokenizer, gguf_type: str, checks: Checks) -> None:
    """Check the length of each prompt with its images, and the next-token probabilities after it."""
    processor = checks.processor
    assert processor
    added = int(_has_one_tile(processor))  # the line break that llama.cpp puts after the tiles, even if none

    def predict(ids: list[int], images: list[Image]) -> dict[int, float]:
        if not images:
            return llama_cpp.predict(url, ids, tokenizer)[0]
        text = tokenizer.decode(ids)
        if tokenizer.encode(text) != ids:  # beside images the server takes only text, and no text gives these
            return {}
        for image in images:
            own = re.escape(processor.text_for((image.width, image.height))[0].strip())
            # llama.cpp also writes the two tokens that Qwen's template puts around an image.
            text = re.sub(rf"(<\|vision_start\|>)?{own}(<\|vision_end\|>)?", marker, text, count=1)
        prompt = {"prompt_string": text, "multimodal_data": [_as_png(image) for image in images]}
        top, length = llama_cpp.predict(url, prompt, tokenizer)
        if length != len(ids) + added * len(images):
            raise check_failed(f"llama.cpp makes {length} tokens of a prompt with images that had {len(ids)}")
        return top

    longest = max(len(case.prompt + case.answer) for case in checks.cases)
    tops, saw_an_image = [], False
    with (
        llama_cpp.serving(file, 2 * longest + 512, server_options(file, processor)) as url,
        progress("Checking the export", len(checks.cases), "prompt") as advance,
    ):
        marker = request(f"{url}/props", method="GET").get("media_marker", "<__media__>")
        for case in checks.cases:
            for position in range(len(case.log_probs)):
                tops.append(
                    predict(case.prompt + case.answer[:position], [each.image for each in case.images])
                )
                saw_an_image |= bool(case.images and tops[-1])
            advance(1)
        llama_cpp.check_tokenization(url, tokenizer, checks)
    if not saw_an_image:
        raise check_failed("none of the run's prompts with images could be sent to llama.cpp")
    checks.compare("llama.cpp", gguf_type, tops)
    checks.passed(
        "llama.cpp gives images as many tokens as training" + added * ", after a line break of its own"
    )
    checks.skipped(
        "llama-server's chat API, which may put other white space around an image than training did"
    )


def _has_one_tile(processor: ImageProcessor) -> bool:
    """Whether this is SmolVLM's or Idefics3's processor, and it never cuts a picture."""
    pixels = processor.own.image_processor
    if not (tile := getattr(pixels, "max_image_size", None)):
        return False
    return not pixels.do_image_splitting or bool(pixels.size["longest_edge"] <= tile["longest_edge"])


def _as_png(image: Image) -> str:
    """The picture as training decoded it, in Base64. llama.cpp reads fewer formats, and rotates none."""
    picture_of(image).save(stream := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(stream.getvalue()).decode()
