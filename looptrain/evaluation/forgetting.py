"""Forgetting: how far a model has moved from its base on general text that it was not trained on.

The base's predictions are taken first and kept, so the two models are never in memory together.
"""

import copy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from looptrain.config.schema import Config, DataConfig, MethodConfig
from looptrain.data.prepare import prepare_data
from looptrain.errors import InputError
from looptrain.evaluation import intervals
from looptrain.evaluation.answers import Question, questions
from looptrain.inference.prompter import Prompter
from looptrain.model.base import Base
from looptrain.model.policy import Policy
from looptrain.reporting.comparison import Forgetting
from looptrain.rollouts.sampler import Sampler
from looptrain.runs.predictions import log_probs_of
from looptrain.runs.result import TrainedFormat
from looptrain.storage.files import write_bytes

_ANSWER_TOKENS = 32  # the length of the base model's answers
_FILE_ROWS, _FILE_TOKENS = 32, 384  # how many rows of the user's file are used
_KEPT_TOKENS = 256  # the likeliest at each position; all the others count as one outcome


@dataclass(frozen=True)
class BaseOnText:
    """A text, and what the base predicts at each token of its answer."""

    prompt: Tensor
    answer: Tensor
    losses: Tensor
    top_ids: Tensor
    top_log_probs: Tensor


def texts_of_file(path: str, config: Config, base: Base) -> list[Question]:
    """The start of the first rows of a file in any known format."""
    length = min(_FILE_TOKENS, base.max_positions or _FILE_TOKENS)
    data = DataConfig(path=path, limit=_FILE_ROWS, eval_size=0, max_length=length)
    supervised = config.model_copy(update={"data": data, "method": MethodConfig()})  # read it as SFT rows
    try:
        prepared = prepare_data(supervised, base.location, base.max_positions)
    except InputError as error:
        raise InputError(
            f"The general text, which is read without the run's [data] settings: {error}"
        ) from None
    if prepared.report.images:
        raise InputError(f"The general text {path} has images. Name a file that has only text.")
    return questions(prepared.train, _FILE_ROWS)


def own_answers(sampler: Sampler, trained: TrainedFormat, trained_prompts: list[list[int]]) -> list[Question]:
    """Greedy answers to synthetic prompts, without the run's system prompt. Call it on every rank."""
    # Use a copy, since a Prompter adds a plain template to a tokenizer that has none.
    prompter = Prompter(replace(trained, tokenizer=copy.copy(trained.tokenizer)), trained_prompts)
    lines = Path(__file__).with_name("general_prompts.txt").read_text(encoding="utf-8").splitlines()
    prompts = [tokens for line in lines if sampler.fits(tokens := prompter.tokens([line], system=""))]
    return list(map(Question, prompts, sampler.answer(prompts, _ANSWER_TOKENS)))


def predict_as_base(policy: Policy, texts: list[Question]) -> list[BaseOnText]:
    def predict(text: Question) -> BaseOnText:
        log_probs, answer = _log_probs(policy, text.prompt, text.reference), torch.tensor(text.reference)
        top = log_probs.topk(min(_KEPT_TOKENS, log_probs.shape[1]))
        losses = -log_probs.gather(1, answer[:, None])[:, 0]
        return BaseOnText(torch.tensor(text.prompt), answer, losses, top.indices.int(), top.values)

    return list(map(predict, texts))


def measure_forgetting(policy: Policy, of_base: list[BaseOnText]) -> Forgetting:
    """The change in loss, and the KL divergence from the base. Both are in nats per token."""
    changes, divergences = [], []
    for text in of_base:
        log_probs = _log_probs(policy, text.prompt.tolist(), text.answer.tolist())
        changes.append(float((-log_probs.gather(1, text.answer[:, None])[:, 0] - text.losses).sum()))
        old, new = map(_with_the_rest, (text.top_log_probs, log_probs.gather(1, text.top_ids.long())))
        divergences.append(float((old.exp() * (old - new)).sum()))
    tokens = [len(text.answer) for text in of_base]
    return {
        "base_loss": intervals.ratio([float(text.losses.sum()) for text in of_base], tokens).value,
        "loss": intervals.ratio(changes, tokens).as_dict(),
        "divergence": intervals.ratio(divergences, tokens).within(0, np.inf).as_dict(),
    }


def write_base_predictions(file: Path, of_base: list[BaseOnText]) -> None:
    tensors = {f"{at}.{name}": value for at, text in enumerate(of_base) for name, value in vars(text).items()}
    write_bytes(file, save(tensors))


def read_base_predictions(file: Path) -> list[BaseOnText]:
    tensors, names = load(file.read_bytes()), BaseOnText.__dataclass_fields__
    return [
        BaseOnText(*(tensors[f"{at}.{name}"] for name in names)) for at in range(len(tensors) // len(names))
    ]


def _log_probs(policy: Policy, prompt: list[int], answer: list[int]) -> Tensor:
    return policy.call_model(lambda model: log_probs_of(model, prompt, answer))


def _with_the_rest(log_probs: Tensor) -> Tensor:
    """Add the log-probability of all other tokens together. Below 1e-6 it is only rounding."""
    rest = (1 - log_probs.double().exp().sum(1, keepdim=True)).clamp(min=1e-6)
    return torch.cat([log_probs.double(), rest.log()], 1)
