"""Use llama.cpp: convert a model and its vision tower with its script, and check them in its server."""

import base64
import io
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.utils import cached_file

from looptrain.config.schema import ModelConfig
from looptrain.data.example import Image, PlacedImages
from looptrain.data.render.processor import ImageProcessor, Settings
from looptrain.errors import InputError, LooptrainError
from looptrain.export.check import TOP_TOKENS, Checks, check_failed
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.programs import free_port, request, run_program, running_server
from looptrain.model.base import Base
from looptrain.model.stored.write import save_processor
from looptrain.model.vision.tower import picture_of

SCRIPT = "convert_hf_to_gguf.py"
MMPROJ_FILE = "mmproj.gguf"  # the vision tower
# Both save memory: repacking copies the weights out of the mapped file, and the cache keeps old prompts.
_SAVINGS = {"LLAMA_ARG_REPACK": "0", "LLAMA_ARG_CACHE_RAM": "0"}


def find_converter() -> Path | None:
    """The script, if it is on PATH."""
    # shutil.which would miss a script that is not marked as executable.
    return next((path for folder in os.get_exec_path() if os.path.isfile(path := Path(folder, SCRIPT))), None)


def run_converter(*arguments: object) -> str:
    if (script := find_converter()) is None:
        raise LooptrainError(f"{SCRIPT} is not on PATH")
    return run_program([sys.executable, script, *arguments])


def refuse_unknown(config: PreTrainedConfig, with_tower: bool) -> None:
    """Raise LooptrainError unless the script is there and lists this architecture, or its tower."""
    known = run_converter("--print-supported-models")
    if with_tower:
        known = known.partition("MMPROJ models:")[2]
    if not set(config.architectures or []) & set(known.split()):
        raise LooptrainError("it does not know this architecture" + ("'s tower" if with_tower else ""))


def convert(merged: Path, gguf_type: str, file: Path, base: ModelConfig) -> None:
    """Write the model in the folder `merged` to `file`, as F16 or Q8_0."""
    with suppress(OSError, ValueError):  # the script needs this file, and Transformers does not save it
        if found := cached_file(os.path.expanduser(base.name), "tokenizer.model", revision=base.revision):
            shutil.copyfile(found, merged / "tokenizer.model")
    run_converter(merged, "--outfile", file, "--outtype", gguf_type.lower())


def convert_tower(merged: Path, base: Base, processor: ImageProcessor, file: Path) -> None:
    """Write the tower of the model in `merged` to `file`. It is F16, whatever the decoder's type."""
    if _has_one_tile(processor):
        # llama.cpp would show the picture twice, as a tile and as a whole. At this size it cuts no tiles.
        save_processor(base, {"size": {"longest_edge": 0}}, merged)
    run_converter(merged, "--mmproj", "--outfile", file, "--outtype", "f16")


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
    """What llama-server needs besides `--model`. `processor` is None unless the run has images."""
    if not processor:
        return []
    options, pixels = ["--mmproj", str(model.with_name(MMPROJ_FILE))], processor.own.image_processor
    if hasattr(pixels, "merge_size"):  # llama.cpp does not read Qwen's limits from the file
        area = (pixels.patch_size * pixels.merge_size) ** 2
        options += ["--image-min-tokens", str(pixels.size["shortest_edge"] // area)]
        options += ["--image-max-tokens", str(pixels.size["longest_edge"] // area)]
    return options


def check_in_llama_cpp(file: Path, tokenizer: LlamaCppTokenizer, gguf_type: str, checks: Checks) -> None:
    """Check the file's next-token probabilities and its tokenization against the trained model's."""

    def tokenizes_to(ids: list[int]) -> bool:
        reply = request(f"{url}/tokenize", {"content": tokenizer.decode(ids), "add_special": True})
        return bool(reply["tokens"] == ids)

    longest, processor = max(len(case.prompt + case.answer) for case in checks.cases), checks.processor
    context = 2 * longest + 512 if processor else longest + 64
    with serving(file, context, server_options(file, processor)) as url:
        checks.compare_server("llama.cpp", partial(_predict, url, tokenizer, processor), gguf_type)
        matches = [tokenizes_to(ids) for ids in tokenizer.test_texts(checks.prompts)]
    checks.compare_tokenization("llama.cpp gives the trained tokens", matches)
    if processor:
        line_break = ", after a line break of its own" if _has_one_tile(processor) else ""
        checks.passed(f"llama.cpp gives images as many tokens as training{line_break}")
        checks.skipped(
            "llama-server's chat API, which may put other white space around an image than training"
        )


def _predict(
    url: str, tokenizer: LlamaCppTokenizer, processor: Any, ids: list[int], images: PlacedImages
) -> dict[int, float]:
    """The server's log-probabilities of the likeliest next tokens. Raises if images get another length."""
    prompt: Any = ids
    if images:
        text = tokenizer.decode(ids)
        if tokenizer.encode(text) != ids:  # beside images the server takes only text, and no text gives these
            return {}
        marker = request(f"{url}/props", method="GET").get("media_marker", "<__media__>")
        for each in images:
            own = re.escape(processor.text_for((each.image.width, each.image.height))[0].strip())
            # llama.cpp also writes the two tokens that Qwen's template puts around an image.
            text = re.sub(rf"(<\|vision_start\|>)?{own}(<\|vision_end\|>)?", marker, text, count=1)
        prompt = {"prompt_string": text, "multimodal_data": [_as_png(each.image) for each in images]}
    # The server reports no probabilities if it samples part of a character, so it is made to sample "a".
    letter = tokenizer.encode("a")[-1]
    options = {"n_predict": 1, "n_probs": TOP_TOKENS, "temperature": 0, "logit_bias": [[letter, 1e4]]}
    reply = request(f"{url}/completion", {"prompt": prompt} | options)
    length = reply["tokens_evaluated"]
    # llama.cpp puts a line break after an image's tiles, even if there are none.
    if images and length != len(ids) + (len(images) if _has_one_tile(processor) else 0):
        raise check_failed(f"llama.cpp makes {length} tokens of a prompt with images that had {len(ids)}")
    # JSON has no NaN, so the server sends null for it.
    tops = reply["completion_probabilities"][0]["top_logprobs"]
    return {top["id"]: float("nan") if top["logprob"] is None else top["logprob"] for top in tops}


@contextmanager
def serving(file: Path, context: int, more: Sequence[str] = ()) -> Iterator[str]:
    """Run a private llama-server on loopback for the length of the block. Yields its address."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    options = f"--host 127.0.0.1 --port {port} --ctx-size {context} --parallel 1 --offline --no-warmup"
    threads = str(torch.get_num_threads())
    command = ["llama-server", "--model", str(file), "--threads", threads, *options.split(), *more]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    failure = "llama.cpp did not load the export, so it was not kept"
    with running_server(command, environment | _SAVINGS, f"{url}/health", failure):
        yield url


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
