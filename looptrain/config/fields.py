"""What settings are made of: the types of their values, and marks that say how each one is treated."""

import re
from collections.abc import Callable
from enum import Enum
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from looptrain.user_code import name_for

_DURATION = re.compile(r"(?:(\d+)d)?(?:(\d+)h)?(?:(\d+)m)?(?:(\d+(?:\.\d+)?)s)?")


class OnResume(Enum):
    """Whether a setting may differ when a run is resumed. It is FIXED unless its type says otherwise."""

    FIXED = "fixed"
    FREE = "free"
    SAME_WEIGHTS = "free if the base's weights stay the same"
    SAME_TOKENS = "free if the tokens stay the same"


class Target(Enum):
    """What a setting's text points to."""

    PATH = "a file or a folder, unless it is a Hub id or a keyword"
    CODE = "a user's function or class, unless it is a built-in name"


class Pointer(NamedTuple):
    """A setting's value that points outside the config."""

    key: str  # such as `data.transform`
    target: Target
    value: str


class Section(BaseModel):
    """One table of the config file."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def with_pointers(self, change: Callable[[Pointer], str], table: str = "") -> Self:
        """A copy with `change` applied to each path, and to each name of a user's code."""

        def changed(value: Any, name: str, target: Target | None) -> Any:
            if isinstance(value, list):
                return [changed(item, name, target) for item in value]
            if isinstance(value, Section):
                return value.with_pointers(change, table or name)
            if target and isinstance(value, str) and (target is Target.PATH or ":" in value):
                return change(Pointer(f"{table}.{name}", target, value))
            return value

        updates = {}
        for name, field in type(self).model_fields.items():
            target = next((mark for mark in field.metadata if isinstance(mark, Target)), None)
            if (new := changed(getattr(self, name), name, target)) != getattr(self, name):
                updates[name] = new
        return self.model_copy(update=updates)

    def pointers(self) -> list[Pointer]:
        """Every path, and every name of a user's code."""
        found = []

        def note(pointer: Pointer) -> str:
            found.append(pointer)
            return pointer.value

        self.with_pointers(note)
        return found


def seconds(duration: str) -> float:
    match = _DURATION.fullmatch(duration)
    if not match or not duration:
        raise ValueError('write a duration such as "90s", "10m" or "3h50m"')
    return sum(float(n or 0) * unit for n, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def _duration(text: str) -> str:
    seconds(text)
    return text


def _share_or_count(value: float) -> float:
    if value >= 1 and value != int(value):
        raise ValueError("write a share below 1, or a whole count")
    return int(value) if value >= 1 else value


def _callable_by_name(value: Any) -> Any:
    # An instance of looptrain.Method is known by its `loss`, since that class cannot be imported here.
    return name_for(value) if callable(value) or hasattr(value, "loss") else value


def check_function_name(name: str) -> str:
    origin, _, function = name.rpartition(":")
    if not origin or not function.isidentifier():
        raise ValueError('name a function as "file.py:function" or "module:function"')
    return name


def short_name(name: str) -> str:
    """What a user's function is logged as: `short` for `mine.py:short`."""
    return name.rpartition(":")[2]


Value = TypeVar("Value")
Free = Annotated[Value, OnResume.FREE]
SameWeights = Annotated[Value, OnResume.SAME_WEIGHTS]
SameTokens = Annotated[Value, OnResume.SAME_TOKENS]
MayBePath = Annotated[Value, Target.PATH]
MayBeCode = Annotated[Value, Target.CODE]

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Duration = Annotated[str, AfterValidator(_duration)]
NameOrCallable = Annotated[str, BeforeValidator(_callable_by_name)]
FunctionName = Annotated[NameOrCallable, AfterValidator(check_function_name)]
ShareOrCount = Annotated[int | float, Field(ge=0), AfterValidator(_share_or_count)]
