"""The settings that `init` chooses, from a sample of the data and the machine's memory."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from looptrain.config.load import with_settings
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.data.read.known_columns import is_group_id
from looptrain.errors import InputError
from looptrain.evaluation.classes import are_classes
from looptrain.evaluation.task import trained_classes
from looptrain.methods.rewards import row_of
from looptrain.model.base import Base
from looptrain.model.quantization import stored_format
from looptrain.reporting.preflight import gigabytes
from looptrain.scoring.json_answers import json_object
from looptrain.scoring.scores import SCORERS, Answer, value_in, wants_a_call
from looptrain.training.tuning.estimates import MemoryEstimate, estimate_memory
from looptrain.training.tuning.machine import Machine

_SHORTEST_ADVISED = 128  # tokens
_ENOUGH_STEPS = 100  # with fewer, an adapter learns little
_CLASS_TOKENS, _REASONING_TOKENS = 32, 512  # the lowest values of method.max_new_tokens
CLASS_SCORES = ["accuracy", "macro_f1"]


def settings_for_data(data: PreparedData) -> dict[str, Any]:
    """Choose the held-out rows, the batch size and the epochs from the data's size."""
    read = len(data.loaded[0].store)
    # Where there are many classes, each should have an eval row.
    rows, held_out = in_all(read, data), max(min(read // 10, 200), min(read // 5, len(trained_classes(data))))
    batch = 16 if rows >= 1000 else 8 if rows >= 200 else 4
    return {
        "data.eval_size": held_out,
        "train.global_batch_size": batch,
        "train.epochs": min(math.ceil(_ENOUGH_STEPS * batch / (rows - held_out)), 5),
    }


def settings_for_rewards(data: PreparedData, given: list[str] | None) -> dict[str, Any]:
    """A reward that suits the rows' answers, and a token limit that lets the model reason first."""
    rows = [data.train.examples(row)[-1] for row in data.train.spread(200).tolist()]
    texts = [answer for each in rows if (answer := row_of(each).get("answer"))]
    if not (given or texts):
        raise InputError(
            "The rows have no answers to reward. Add --rewards mine.py:reward, or --columns completion=NAME."
        )
    suited = [*_suited_scores(texts), "token_f1"][0]
    rewards = given or ["accuracy" if suited != "final_number" and are_classes(texts) else suited]
    usual = int(np.percentile([len(data.tokenizer.encode(text)) for text in texts] or [0], 90))
    limit = max(2 * usual, _CLASS_TOKENS if rewards == ["accuracy"] else _REASONING_TOKENS)
    return {"method.rewards": rewards, "method.max_new_tokens": limit, "train.epochs": 1}


def fit_memory(config: Config, base: Base, data: PreparedData, machine: Machine) -> MemoryEstimate:
    """The estimate for the config. The model is quantized if it would not fit on the device otherwise."""
    longest = len(data.train.longest())
    plain = estimate_memory(config, base, longest, machine, data)
    if plain.fits and not plain.savings.offload_weights:  # which costs far more time than 4 bits do
        return plain
    is_given = "quantization" in config.model.model_fields_set or stored_format(base.config) == "fp8"
    quantized = config if is_given else with_settings(config, {"model.quantization": "nf4"})
    smaller = estimate_memory(quantized, base, longest, machine, data)
    if smaller.fits:
        return smaller
    unlimited = estimate_memory(quantized, base, longest, replace(machine, host_bytes=math.inf), data)
    on_host = gigabytes(unlimited.as_dict()["offloaded_bytes"])
    offloaded = f"It would fit with {on_host} of free host memory. Or name" if unlimited.fits else "Name"
    length = longest // 2
    while length >= _SHORTEST_ADVISED and not estimate_memory(quantized, base, length, machine, data).fits:
        length //= 2
    remedy = f", or leave the long rows out with --data.max_length {length} --data.too_long drop"
    raise InputError(
        f"With rows of up to {longest:,} tokens, {config.model.name} needs "
        f"{gigabytes(smaller.as_dict()['needed_bytes'])} even in 4 bits, and {machine.device} has "
        f"{gigabytes(machine.device_bytes)}. "
        f"{offloaded} a smaller --model{remedy if length >= _SHORTEST_ADVISED else ''}."
    )


def with_grouped_split(
    config: Config, sample: Callable[[Config], PreparedData]
) -> tuple[Config, PreparedData]:
    """Split by a column such as `conversation_id`, if fewer eval rows then also appear in training."""
    data = sample(config)
    ids = [name for name in data.report.sources[0]["unused_columns"] if is_group_id(name)]
    if not (ids and data.report.eval_overlap) or config.data.split_by or config.data.eval_path:
        return config, data
    with suppress(InputError):  # some rows may lack the column
        tried = sample(by_id := with_settings(config, {"data.split_by": ids[0]}))
        # With only a few large groups, too many rows would be held out.
        is_small = 0 < tried.report.eval_rows <= 2 * data.report.eval_rows + 2
        if is_small and tried.report.eval_overlap < data.report.eval_overlap:
            return by_id, tried
    return config, data


def suggested_scores(data: PreparedData) -> list[str]:
    """The scores that suit over 80% of the held-out answers, and `stops`, which suits any."""
    examples = (data.eval.examples(row)[-1] for row in range(len(data.eval)))
    texts = [data.tokenizer.decode(each.input_ids[each.is_target][:-1]).strip() for each in examples]
    if are_classes(texts):
        return CLASS_SCORES
    return [*(_suited_scores(texts) or ["f1"]), "stops"]


def _suited_scores(texts: list[str]) -> list[str]:
    suitable_rows = {
        # A fifth of the rows is enough here, since even in tool data most answers are plain text.
        "tool_call": 4 * sum(map(wants_a_call, texts)),
        "fields": sum(bool(json_object(text)) for text in texts),
        "valid_json": sum(SCORERS["valid_json"](Answer(text, text, True)) is not None for text in texts),
        "final_number": sum(map(_ends_in_a_value, texts)),
        "exact_match": sum(len(text.split()) <= 5 for text in texts),
    }
    return [name for name, count in suitable_rows.items() if count > 0.8 * len(texts)]


def _ends_in_a_value(text: str) -> bool:
    """Whether an answer has a marked result, is a short value such as 12 cm, or ends in a number."""
    is_marked = re.search(r"\\boxed|####|<answer>", text)
    is_short_value = len(text.split()) <= 3 and re.match(r"[-$(]*[\d\\]", text)
    is_code = re.search(r"\b[A-Z]{4,}\b|[_;<>\[\]\"]|==|\b(?:def|return|select)\b", text)
    ends_in_number = text.rstrip(".")[-1:].isdigit() and not is_code
    return bool((is_marked or is_short_value or ends_in_number) and value_in(text))


def share_read(data: PreparedData) -> float | None:
    return data.loaded[0].store.summary.share_read


def in_all(count: int, data: PreparedData) -> int:
    """Scale a count from the sample up to an estimate for all of the data."""
    return round(count / (share_read(data) or 1))
