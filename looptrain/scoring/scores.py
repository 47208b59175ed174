"""The built-in scores of one answer. Each gives None where the reference makes it meaningless."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from looptrain.scoring.json_answers import FENCED, is_equal, json_object, parsed, right_fields
from looptrain.scoring.maths import Value, final_value, is_judgeable, is_same
from looptrain.scoring.tool_calls import Call, attempts_a_call, tool_calls

_REASONING = re.compile(r"\A.*(?:</think>|<\|channel\|>final<\|message\|>)", re.DOTALL)
_SPECIAL_TOKEN = re.compile(r"<\|[^|<>\s]*\|>")
_UNSPACED = re.compile(r"([\u3040-\u30ff\u3400-\u9fff])")  # Chinese and Japanese count a character as a word
Parts = dict[str, float]  # a score's numbers for one answer, by name; its own value has the empty name


@dataclass(frozen=True)
class Answer:
    text: str
    reference: str
    stopped: bool  # ended with a stop token, and not at the token limit
    # A chat that uses tools mostly ends in prose. This is the answer at its last turn that calls one.
    at_call: "Answer | None" = None
    episode: str | None = None  # an agent's turns and results, of which `text` is the last
    # Only where it was chosen among classes: its probability, and the chance that a free answer is any class.
    probability: float | None = None
    class_mass: float | None = None


def conclusion(text: str) -> str:
    """What follows the reasoning, if there is any."""
    return _REASONING.sub("", text).strip()


def class_name(text: str) -> str:
    """An answer as the name of a class, in which case, spacing and a final full stop do not count."""
    return " ".join(conclusion(text).casefold().split()).removesuffix(".")


def _words(text: str, for_punctuation: str) -> list[str]:
    def is_punctuation(character: str) -> bool:
        return character in string.punctuation or unicodedata.category(character).startswith("P")

    plain = "".join(for_punctuation if is_punctuation(each) else each for each in conclusion(text).lower())
    return _UNSPACED.sub(r" \1 ", plain).split()


def _f1(common: int, answer: list[str], reference: list[str]) -> float:
    return 2 * common / (len(answer) + len(reference)) if answer or reference else 1.0


def _token_f1(answer: Answer) -> float:
    """SQuAD's F1: the words in common, without punctuation and English articles."""
    text, reference = (
        [word for word in _words(each, "") if word not in ("a", "an", "the")]
        for each in (answer.text, answer.reference)
    )
    return _f1((Counter(text) & Counter(reference)).total(), text, reference)


def _rouge_l(answer: Answer) -> float:
    from rapidfuzz.distance import LCSseq

    text, reference = _words(answer.text, " "), _words(answer.reference, " ")
    return _f1(LCSseq.similarity(text, reference), text, reference)


def _exact_match(answer: Answer) -> bool:
    text, reference = conclusion(answer.text), conclusion(answer.reference)
    if (wanted := json_object(reference) or parsed(reference)) is not None:
        return is_equal(json_object(text) or parsed(text), wanted)
    return text.split() == reference.split()


def value_in(text: str) -> Value | None:
    """What `final_number` reads in an answer or a reference."""
    return final_value(_SPECIAL_TOKEN.sub(" ", conclusion(text)))


def _final_number(answer: Answer) -> bool | None:
    wanted, given = value_in(answer.reference), value_in(answer.text)
    if wanted is None or not is_judgeable(wanted):
        return None
    return given is not None and is_same(given, wanted)


def _valid_json(answer: Answer) -> bool | None:
    text, reference = conclusion(answer.text), conclusion(answer.reference)
    if FENCED.fullmatch(reference):  # a code fence is allowed only if the reference has one
        text, reference = (FENCED.sub(r"\1", each) for each in (text, reference))
    return None if parsed(reference) is None else parsed(text) is not None


def field_scores(answer: Answer) -> Parts:
    """If the reference is a JSON object: the share of its fields that are right, and then each field."""
    if not (wanted := json_object(conclusion(answer.reference))):
        return {}
    right = right_fields(json_object(conclusion(answer.text), whole=False), wanted)
    return {**right, "": fmean(right.values())}


def wants_a_call(reference: str) -> bool:
    return bool(tool_calls(conclusion(reference)))


def _of_calls(judge: Callable[[list[Call], list[Call]], bool]) -> Callable[[Answer], bool | None]:
    """A score that compares the expected tool calls with those made. It skips turns that expect none."""

    def score(answer: Answer) -> bool | None:
        turn = answer.at_call or answer
        wanted, made = (tool_calls(conclusion(text)) for text in (turn.reference, turn.text))
        return judge(wanted, made) if wanted else None

    return score


def _are_valid(_wanted: list[Call], made: list[Call]) -> bool:
    return bool(made) and all(isinstance(arguments, dict) for _, arguments in made)


def _have_the_names(wanted: list[Call], made: list[Call]) -> bool:
    return sorted(name for name, _ in wanted) == sorted(name for name, _ in made)


def _are_the_same(wanted: list[Call], made: list[Call]) -> bool:
    return len(made) == len(wanted) and all(made.count(call) == wanted.count(call) for call in wanted)


def _tool_invented(answer: Answer) -> bool | None:
    return None if wants_a_call(answer.reference) else attempts_a_call(conclusion(answer.text))


def _tool_call(answer: Answer) -> bool | None:
    """Score the calls. A row that expects none counts only if one is made, so silence earns nothing."""
    return False if _tool_invented(answer) else _of_calls(_are_the_same)(answer)


SCORERS: dict[str, Callable[[Answer], float | None]] = {
    "exact_match": _exact_match,
    "accuracy": lambda answer: class_name(answer.text) == class_name(answer.reference),
    "token_f1": _token_f1,
    "rouge_l": _rouge_l,
    "final_number": _final_number,
    "valid_json": _valid_json,
    "fields": lambda answer: field_scores(answer).get(""),
    "tool_call": _tool_call,
    "tool_valid": _of_calls(_are_valid),
    "tool_name": _of_calls(_have_the_names),
    "tool_arguments": _of_calls(_are_the_same),
    "tool_invented": _tool_invented,
    "stops": lambda answer: answer.stopped,
}
TOOL_SCORES = [name for name in SCORERS if name.startswith("tool_")]
JSON_SCORES = ["fields", "exact_match", "valid_json"]  # the default where the answers are JSON objects
