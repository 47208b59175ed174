"""A user's own score: checking its signature, giving it what it asks for, and checking what it returns."""

import asyncio
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from looptrain.errors import InputError
from looptrain.scoring.scores import Answer, Parts
from looptrain.user_code import awaited, load_function, shown_name

_TEXTS = ("answer", "reference", "prompt")
_AT_ONCE = 16  # calls of an async score


class ScoredRow(NamedTuple):
    place: str
    answer: Answer
    prompt: str
    columns: Mapping[str, Any]


class UserScore:
    def __init__(self, name: str, column_names: Callable[[], Collection[str]]) -> None:
        """Refuses a function that could not be called. `column_names` gives those of the eval rows."""
        self.code = load_function(name, "eval.scores")
        signature = inspect.signature(self.code.function)
        parameters = signature.parameters.values()
        places = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][:2]
        # The first two may have any names, and then get the answer and the reference.
        is_by_name = bool(places) and ("answer" in signature.parameters and set(places) <= set(_TEXTS))
        self._first = places if is_by_name else ["answer", "reference"]
        self._taken = set(places)
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        by_keyword = (
            each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        )
        self._named = {each.name for each in by_keyword} - self._taken
        known = list(column_names()) if self._named - set(_TEXTS) else []
        try:
            if not is_by_name and not self._taken.isdisjoint({"prompt", "prompts", "completions"}):
                raise TypeError(f"it begins with ({', '.join(places)})")
            signature.bind(*self._first, **dict.fromkeys(self._named & {*known, *_TEXTS}))
        except TypeError as error:
            columns = f": {', '.join(known[:30])}" if known else ""
            raise InputError(
                f"eval.scores: {shown_name(name)} cannot be called: {error}. Write it as "
                f"(answer, reference), followed by `prompt` or by any of the eval rows' columns{columns}."
            ) from None

    @property
    def needs_columns(self) -> bool:
        return self._takes_all or bool(self._named)

    def __call__(self, rows: Sequence[ScoredRow]) -> list[Parts]:
        if not inspect.iscoroutinefunction(self.code.function):
            return [self._checked(row, self._outcome(row)) for row in rows]

        async def score_all() -> list[Any]:
            limit = asyncio.Semaphore(_AT_ONCE)

            async def score(row: ScoredRow) -> Any:
                async with limit:
                    first, named = self._arguments(row)
                    return await self.code.function(*first, **named)

            return await asyncio.gather(*map(score, rows), return_exceptions=True)

        with self.code.running():
            return list(map(self._checked, rows, awaited(score_all())))

    def _arguments(self, row: ScoredRow) -> tuple[list[str], dict[str, Any]]:
        texts = {"answer": row.answer.text, "reference": row.answer.reference, "prompt": row.prompt}
        named = {name: texts[name] for name in self._named & texts.keys()}
        for name, value in row.columns.items():
            if name in self._named or (self._takes_all and name not in self._taken):
                named[name] = value
        return [texts[name] for name in self._first], named

    def _outcome(self, row: ScoredRow) -> Any:
        first, named = self._arguments(row)
        try:
            return self.code(*first, **named)
        except (Exception, SystemExit) as error:
            return error

    def _checked(self, row: ScoredRow, value: Any) -> Parts:
        opening = f"eval.scores: on {row.place}, {shown_name(self.code.name)}"
        if isinstance(value, InputError):
            raise value
        if isinstance(value, BaseException):
            raise InputError(
                f"{opening} raised {self.code.explain(value)}. It is called with the answer, the reference, "
                "and the row's columns as keywords. Correct it, and run the same command again."
            )
        parts = value if isinstance(value, Mapping) else {"": value}
        numbers = {str(name): each for name, each in parts.items() if each is not None}
        if all(map(_is_finite, numbers.values())):
            return {name: float(each) for name, each in numbers.items()}
        raise InputError(
            f"{opening} returned {value!r:.60}. Return a finite number, a dict of such numbers by name, or "
            "None to leave the row out."
        )


def _is_finite(value: Any) -> bool:
    try:
        return not isinstance(value, str) and math.isfinite(value)
    except (TypeError, ValueError):
        return False
