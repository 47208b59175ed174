"""What the trained model predicts on a few fixed examples. Every export is compared with that."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from looptrain.data.example import PlacedImages, images_from_json
from looptrain.errors import InputError, LooptrainError
from looptrain.model.architecture import unwrapped
from looptrain.runs.folder import RunFolder
from looptrain.storage.files import read_json, remedy_for, write_bytes, write_json
from looptrain.storage.images import read_content

_ANSWER_TOKENS = 16  # how much of each reference answer is used
# A longer prompt loses its middle. A model's own forward pass may need memory for each pair of tokens.
_PROMPT_TOKENS = 512
_STORED_TOKENS = 512  # at each position; eight times as many as an export is compared on

# Shows a row's images to the forward pass inside its block, and gives that pass's further inputs.
Show = Callable[[list[int], PlacedImages], AbstractContextManager[dict[str, Any]]]


def no_images(input_ids: list[int], images: PlacedImages) -> AbstractContextManager[dict[str, Any]]:
    assert not images
    return nullcontext({})


@dataclass(frozen=True)
class CheckCase:
    """A held-out prompt, and what the trained model predicts along the start of its reference answer."""

    prompt: list[int]
    answer: list[int]
    log_probs: Tensor  # one row for each token of the answer
    images: PlacedImages = ()  # those in the prompt


def write_prompts(folder: RunFolder, rows: list[dict[str, Any]]) -> None:
    """Write prompts.json, and copy its images, so that an export needs nothing but the run's folder."""
    for image in (each["image"] for row in rows for each in row["images"]):
        folder.images.mkdir(exist_ok=True)
        write_bytes(folder.images / image["digest"], read_content(Path(image["path"])))
        image["path"] = image["digest"]
    write_json(folder.prompts, rows)


def read_prompts(folder: RunFolder) -> list[dict[str, Any]]:
    """The rows of prompts.json, each with its `images` as those of an Example."""
    rows: list[dict[str, Any]] = read_json(folder.prompts)
    for row in rows:
        for each in row.setdefault("images", []):
            each["image"]["path"] = str(folder.images / Path(each["image"]["path"]).name)
        row["images"] = images_from_json(row["images"])
    return rows


def predict_cases(model: Any, rows: Sequence[dict[str, Any]], show: Show = no_images) -> list[CheckCase]:
    """The model's predictions on the rows of prompts.json."""
    cases = []
    for row in rows:
        # A row without an answer is checked at one position, after its prompt.
        prompt, answer, images = (
            row["prompt"],
            row["reference"][:_ANSWER_TOKENS] or [0],
            row.get("images", ()),
        )
        if not images:
            prompt = shortened(prompt)
        cases.append(CheckCase(prompt, answer, log_probs_of(model, prompt, answer, images, show), images))
    if any(case.log_probs.isnan().any() for case in cases):
        raise LooptrainError("The model's logits are not finite on the run's own prompts")
    return cases


def shortened(prompt: list[int]) -> list[int]:
    """The prompt's start and end, joined at two tokens that both have, so that its text tokenizes alike."""
    half = _PROMPT_TOKENS // 2
    if len(prompt) <= _PROMPT_TOKENS:
        return prompt
    start, end = prompt[:half], prompt[-half:]
    places = {pair: at for at, pair in enumerate(pairwise(start))}
    joints = ((places[pair], at) for at, pair in enumerate(pairwise(end[: half // 2])) if pair in places)
    stop, resume = max(joints, key=lambda joint: joint[0] - joint[1], default=(half, 0))
    return start[:stop] + end[resume:]


@torch.no_grad()
def log_probs_of(
    model: Any, prompt: list[int], answer: list[int], images: PlacedImages = (), show: Show = no_images
) -> Tensor:
    """The log-probabilities of the whole vocabulary at each token of the answer."""
    can_skip = "logits_to_keep" in inspect.signature(unwrapped(model).forward).parameters
    options = {"logits_to_keep": len(answer)} if can_skip else {}
    ids = torch.tensor([prompt + answer[:-1]], device=model.device)
    with show(prompt + answer[:-1], images) as inputs:
        logits: Tensor = model(input_ids=ids, use_cache=False, **options, **inputs).logits
    return logits[0, -len(answer) :].float().log_softmax(-1).cpu()


def write_predictions(file: Path, cases: Sequence[CheckCase]) -> None:
    """Store the likeliest tokens at each position, since a whole vocabulary would take tens of megabytes."""
    tensors: dict[str, Tensor] = {}
    for number, case in enumerate(cases):
        vocabulary = case.log_probs.shape[-1]
        top = case.log_probs.topk(min(_STORED_TOKENS, vocabulary))
        tensors |= {
            f"{number}.prompt": torch.tensor(case.prompt, dtype=torch.int32),
            f"{number}.answer": torch.tensor(case.answer, dtype=torch.int32),
            f"{number}.vocabulary": torch.tensor(vocabulary),
            f"{number}.ids": top.indices.int(),
            f"{number}.log_probs": top.values,
        }
    try:
        write_bytes(file, save(tensors))
    except OSError as error:
        raise LooptrainError(
            f"Could not write {file}: {error}. {remedy_for(error)}, and run the same command again."
        ) from None


def read_predictions(file: Path, rows: Sequence[dict[str, Any]] = ()) -> list[CheckCase]:
    """The stored cases, with the images of `rows`. Tokens that were not stored share the rest equally."""

    def case(number: int) -> CheckCase:
        ids, top = tensors[f"{number}.ids"], tensors[f"{number}.log_probs"]
        vocabulary = int(tensors[f"{number}.vocabulary"])
        rest = (1 - top.double().exp().sum(-1, keepdim=True)).clamp(min=0)
        each = rest / max(1, vocabulary - top.shape[-1])
        log_probs = each.log().float().repeat(1, vocabulary).scatter(1, ids.long(), top)
        prompt, answer = (tensors[f"{number}.{name}"].tolist() for name in ("prompt", "answer"))
        return CheckCase(prompt, answer, log_probs, rows[number]["images"] if number < len(rows) else ())

    try:
        tensors = load(file.read_bytes())
        return [case(number) for number in range(sum(key.endswith(".prompt") for key in tensors))]
    except (SafetensorError, KeyError, RuntimeError):
        raise InputError(
            f"{file} is damaged. Put back a copy, or delete it to export without comparing with it."
        ) from None
