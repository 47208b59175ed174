"""The Jinja sandbox that chat templates run in. A template comes with a model, so it is untrusted code.

It offers what `apply_chat_template` offers, and must stay as strict. That method always prints the real date
and copies the whole chat on every call, and Transformers exposes its sandbox only under a private name.
"""

import json
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

# Templates get this as today's date, so that a run that is resumed on another day has the same tokens.
FIXED_DATE = datetime(2025, 1, 1)
_DICT_ATTRIBUTES = frozenset(dir(dict))


@lru_cache(maxsize=8)
def compile_template(source: str) -> Callable[[dict[str, Any]], str]:
    """A function from the template's variables to its text."""
    template = Sandbox().from_string(source)
    defaults = dict(template.globals)
    # `Template.render` does the same, but copies the variables three times.
    return lambda given: "".join(
        template.root_render_func(template.new_context(defaults | given, shared=True))
    )


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with its check of each attribute cached, which makes rendering faster."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self._is_safe: dict[tuple[type, str], bool] = {}
        self.filters["tojson"] = _to_json
        self.globals.update(
            raise_exception=_raise_exception,
            strftime_now=lambda format: FIXED_DATE.strftime(format),
            dict=_DictFactory(),
            namespace=_PublicNamespace,
        )

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Answer `message.role` and `loop.last` at once. Jinja gives the same, after several checks."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr
        if key not in self._is_safe:
            self._is_safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._is_safe[key]


class _GenerationTag(Extension):
    """Prints the body of `{% generation %}`. The tag marks targets, which we find without it."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


class _DictFactory:
    """Stands in for the `dict` class, through which a template could call methods such as `dict.clear`."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


class _PublicNamespace(Namespace):
    """A namespace without names such as `__html__`, which Python or Jinja would call outside the sandbox."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name}")
        Namespace.__setitem__(self, name, value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's `tojson`, which escapes characters for HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
