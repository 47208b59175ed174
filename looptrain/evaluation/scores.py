"""Task scores: the share of generated answers that are right, with its interval."""

import json
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal

from looptrain.config.schema import Score
from looptrain.evaluation.tool_calls import tool_calls

_Z = 1.959964  # 95% of a normal distribution lies within this many deviations
_REASONING = re.compile(r"\A.*(?:</think>|<\|channel\|>final<\|message\|>)", re.DOTALL)
_SPECIAL_TOKEN = re.compile(r"<\|[^|<>\s]*\|>")
# A dash after a digit or a letter is a subtraction or a hyphen, and not a minus sign.
_NUMBER = re.compile(r"(?:(?<![\w)])[-−][$€£]?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d*\.\d+|\d+)")
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


@dataclass(frozen=True)
class Answer:
    text: str
    reference: str
    stopped: bool  # ended with a stop token, and not at the token limit


@dataclass(frozen=True)
class Rate:
    hits: int
    count: int  # the rows that the score applies to

    @property
    def value(self) -> float | None:
        return self.hits / self.count if self.count else None

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval, which is reliable near 0 and 1 and on few rows."""
        if not self.count:
            return 0.0, 1.0
        middle = self.hits + _Z**2 / 2
        spread = _Z * math.sqrt(self.hits * (self.count - self.hits) / self.count + _Z**2 / 4)
        low, high = ((middle + sign * spread) / (self.count + _Z**2) for sign in (-1, 1))
        return (low if self.hits else 0.0), (high if self.hits < self.count else 1.0)


def score(name: Score, answers: Iterable[Answer]) -> Rate:
    verdicts = [verdict for answer in answers if (verdict := _JUDGES[name](answer)) is not None]
    return Rate(sum(verdicts), len(verdicts))


def _conclusion(text: str) -> str:
    """What follows the reasoning, if there is any."""
    return _REASONING.sub("", text).strip()


def _exact_match(answer: Answer) -> bool:
    return _conclusion(answer.text).split() == _conclusion(answer.reference).split()


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(_SPECIAL_TOKEN.sub(" ", _conclusion(text)))
    return Decimal(re.sub("[,$€£]", "", numbers[-1]).replace("−", "-")) if numbers else None


def _final_number(answer: Answer) -> bool | None:
    wanted = _last_number(answer.reference)
    return None if wanted is None else _last_number(answer.text) == wanted


def _is_json(text: str) -> bool:
    try:
        # `int` refuses NaN and Infinity, which Python's reader would let through.
        return isinstance(json.loads(text, parse_constant=int), dict | list)
    except (ValueError, RecursionError):
        return False


def _valid_json(answer: Answer) -> bool | None:
    text, reference = _conclusion(answer.text), _conclusion(answer.reference)
    if _FENCED.fullmatch(reference):  # a code fence is allowed only if the reference has one
        text, reference = (_FENCED.sub(r"\1", each) for each in (text, reference))
    return _is_json(text) if _is_json(reference) else None


def _tool_call(answer: Answer) -> bool | None:
    wanted, made = (tool_calls(_conclusion(text)) for text in (answer.reference, answer.text))
    if not wanted:
        return None
    return len(made) == len(wanted) and all(made.count(call) == wanted.count(call) for call in wanted)


# Each says whether an answer is right, or None where its reference makes the score meaningless.
_JUDGES: dict[Score, Callable[[Answer], bool | None]] = {
    "exact_match": _exact_match,
    "final_number": _final_number,
    "valid_json": _valid_json,
    "tool_call": _tool_call,
    "stops": lambda answer: answer.stopped,
}
