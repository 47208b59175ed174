"""Rewards for sampled answers: the built-in scores, and the user's functions with TRL's signature."""

import asyncio
import inspect
import json
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from looptrain.batching.step import Step
from looptrain.config.schema import MethodConfig, score_name
from looptrain.data.example import Example
from looptrain.data.prepare import PreparedData
from looptrain.data.read.cells import excerpt
from looptrain.errors import InputError
from looptrain.evaluation.scores import JUDGES, Answer
from looptrain.methods.context import Rewarded
from looptrain.user_code import UserFunction, load_function, shown_name

_WITHOUT_REFERENCE = ("stops", "valid_json")
_ROWS_CHECKED = 200


class Rewards:
    def __init__(self, settings: MethodConfig, data: PreparedData, total_steps: int = 0) -> None:
        self._data, self._total_steps, listed = data, total_steps, settings.rewards or []
        self._weights = dict(
            zip(map(score_name, listed), settings.reward_weights or [1.0] * len(listed), strict=True)
        )
        self._functions = {
            score_name(each): load_function(each, "method.rewards") for each in listed if ":" in each
        }

    @property
    def digests(self) -> dict[str, str]:
        """What each reward is, so that a resume can report a change."""
        code = {name: function.digest for name, function in self._functions.items()}
        return {name: f"{weight} {code.get(name, 'built in')}" for name, weight in self._weights.items()}

    def refuse_unusable(self) -> None:
        """Refuse a built-in reward that applies to none of a sample of the rows."""
        split = self._data.train
        for name in self._weights.keys() - self._functions.keys():
            rows = [row_of(split.examples(index)[-1]) for index in split.spread(_ROWS_CHECKED).tolist()]
            if all(_built_in(name, row.get("answer") or "", row.get("answer"), True) is None for row in rows):
                columns = ", ".join(excerpt(column, 30) for column in list(rows[0].get("columns", ()))[:30])
                raise InputError(
                    f"method.rewards: {name} needs an answer of its kind to compare with, and found none. "
                    f'Name its column with data.columns = {{ completion = "NAME" }}, from: {columns}.'
                )

    def __call__(self, samples: Sequence[Example], step: Step) -> Rewarded:
        rows, metrics = list(map(row_of, samples)), {}
        ids = [sample.input_ids[sample.is_target].tolist() for sample in samples]
        parts: dict[str, list[float | None]] = {}
        for name in self._weights:
            if function := self._functions.get(name):
                state = SimpleNamespace(
                    global_step=max(step.number - 1, 0), max_steps=self._total_steps, epoch=step.epoch
                )
                extras = {
                    "trainer_state": state,
                    "log_metric": lambda key, value: metrics.update({str(key): float(value)}),
                    "log_extra": lambda *_, **__: None,
                }
                parts[name] = self._of_the_user(
                    function, self._arguments(samples, rows, ids) | extras, samples
                )
                continue
            parts[name] = [
                _built_in(name, self._answer_text(sample), row.get("answer"), sample.extras["stopped"])
                for sample, row in zip(samples, rows, strict=True)
            ]
        weighted = [
            [self._weights[name] * (value or 0) for value in values] for name, values in parts.items()
        ]
        totals = list(map(math.fsum, zip(*weighted, strict=True)))
        return Rewarded(totals, parts, [row.get("answer") for row in rows], metrics)

    def _answer_text(self, sample: Example) -> str:
        """Without its stop token, and with the <think> that some templates put at the prompt's end."""
        decode, start = self._data.tokenizer.decode, sample.prompt_length
        is_thinking = (
            decode(sample.input_ids[max(start - 10, 0) : start].tolist()).rstrip().endswith("<think>")
        )
        answer = sample.input_ids[start : len(sample) - sample.extras["stopped"]]
        return "<think>" * is_thinking + str(decode(answer.tolist()))

    def _arguments(self, samples: Sequence[Example], rows: list[dict[str, Any]], ids: list[list[int]]) -> Any:
        """A list for each keyword. An answer has the form of its prompt: text, or a list of messages."""
        decode = self._data.tokenizer.decode
        prompts = [
            row.get("prompt") or decode(sample.input_ids[: sample.prompt_length].tolist())
            for row, sample in zip(rows, samples, strict=True)
        ]
        texts = (decode(own, skip_special_tokens=True) for own in ids)
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        names = dict.fromkeys(name for row in rows for name in row.get("columns", ()))
        columns = {name: [row["columns"].get(name) for row in rows] for name in names}
        return columns | {"prompts": prompts, "completions": completions, "completion_ids": ids}

    def _of_the_user(
        self, function: UserFunction, arguments: dict[str, Any], samples: Sequence[Example]
    ) -> list[float | None]:
        def refusal(problem: str, at: Sequence[int]) -> InputError:
            places = dict.fromkeys(
                f"{self._data.sources[samples[each].source]}, row {samples[each].row}" for each in at
            )
            return InputError(
                f"method.rewards: on {'; '.join(list(places)[:3])}{' and others' * (len(places) > 3)}, "
                f"{shown_name(function.name)} {problem}. Correct it, and run the same command again."
            )

        everywhere = range(len(samples))
        try:
            values = _call(function, arguments)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise refusal(
                f"raised {function.explain(error)}", _failing(function, arguments) or everywhere
            ) from None
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            found = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.60}"
            raise refusal(
                f"returned {found}, and not a list with one for each of {len(samples)} answers", everywhere
            )
        for at, value in enumerate(values):
            if value is not None and not _is_finite_number(value):
                raise refusal(f"returned {value!r:.60}, and not a finite number or None", [at])
        return [None if value is None else float(value) for value in values]


def row_of(example: Example) -> dict[str, Any]:
    """Its `prompt`, `answer` and `columns`, as far as the row has them."""
    return dict(json.loads(example.row_json or "{}"))


def _built_in(name: str, text: str, reference: str | None, stopped: bool) -> float | None:
    if name in _WITHOUT_REFERENCE:
        reference = "{}"
    elif reference is None:
        return None
    if name != "stops" and text.rfind("<think>") > text.rfind("</think>"):
        text = ""  # what is said in unfinished reasoning is no answer
    value = JUDGES[name](Answer(text, reference, stopped))
    if value is None and name == "tool_call":  # no call is wanted and none is made, which must beat a call
        return float(stopped and bool(text.strip()))
    return None if value is None else float(value)


def _call(function: UserFunction, arguments: dict[str, Any]) -> Any:
    """It gets only the keywords that it takes, and may be a coroutine."""
    parameters = inspect.signature(function.function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    values = function(**{name: value for name, value in arguments.items() if takes_any or name in parameters})
    values = asyncio.run(values) if inspect.iscoroutine(values) else values
    return values.tolist() if hasattr(values, "tolist") else values


def _failing(function: UserFunction, arguments: dict[str, Any]) -> list[int]:
    """The first answer on which the function raises by itself, if there is one."""
    for at in range(len(arguments["completions"])):
        try:
            _call(function, {k: v[at : at + 1] if isinstance(v, list) else v for k, v in arguments.items()})
        except (Exception, SystemExit):
            return [at]
    return []


def _is_finite_number(value: Any) -> bool:
    try:
        return not isinstance(value, str) and math.isfinite(value)
    except (TypeError, ValueError):
        return False
