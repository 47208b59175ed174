"""Loading a function of the user's, which a setting names as `file.py:function` or `module:function`."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import secrets
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from looptrain.errors import InputError, cause_of

_added_folders: set[str] = set()  # to sys.path
_callables: dict[str, Callable[..., Any]] = {}  # those that a config was built with, by `name_for`
_IN_PYTHON = "<python"


@dataclass(frozen=True)
class UserFunction:
    """A loaded function, with what messages and cache keys need to know about it."""

    name: str  # as the setting gives it
    function: Callable[..., Any]
    file: Path
    digest: str  # of its file, and of the files beside it that it imports

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with redirect_stdout(sys.stderr):  # stdout is for the command's result, which may be JSON
            return self.function(*args, **kwargs)

    def explain(self, error: BaseException) -> str:
        """What the function raised, and the line of the user's file where it did."""
        return _explained(error, self.file)


def name_for(function: Callable[..., Any]) -> str:
    """A name under which this process loads a callable, so that a config holds only text.

    Each call gives a new one. Nothing shows what a callable depends on, so its cached rows are never reused.
    """
    own = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    source = ""
    with suppress(OSError, TypeError):
        source = inspect.getsource(function)
    digest = hashlib.sha256(source.encode()).hexdigest()[:8]
    name = f"{_IN_PYTHON} {secrets.token_hex(6)} {digest}>:{own if own.isidentifier() else 'custom'}"
    _callables[name] = function
    return name


def is_given_in_python(name: str) -> bool:
    return name.startswith(_IN_PYTHON)


def shown_name(name: str) -> str:
    """The name for a message, without what `name_for` adds."""
    return name.rpartition(":")[2] if is_given_in_python(name) else name


def is_loadable(name: str) -> bool:
    """False for a callable that another process was given."""
    return name in _callables or not is_given_in_python(name)


def _given_callable(name: str, setting: str) -> UserFunction:
    """One of another process fails only when it is called, since its rows may still be in the cache."""

    def absent(*_: Any, **__: Any) -> None:
        raise InputError(
            f"{setting}: {shown_name(name)} was given as a Python function, which only that process "
            'had. Put it in a file, and name it as "file.py:function" in the run\'s config.toml.'
        )

    function = _callables.get(name, absent)
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    return UserFunction(name, function, Path(file), digest=name.partition(">")[0].rpartition(" ")[2])


def load_function(name: str, setting: str) -> UserFunction:
    """Run the function's file afresh, so that an edit counts at once, in a notebook too.

    A module's name may follow the folder that it is imported from, as in `/project/tools.rows:clean`.
    """
    if is_given_in_python(name):
        return _given_callable(name, setting)
    origin, _, attribute = name.rpartition(":")
    file = Path(origin).expanduser().absolute()
    folder, module_name = file.parent, "" if origin.endswith(".py") else file.name
    _import_from(folder)
    try:
        file = _file_of_module(module_name) if module_name else file
        if not file.is_file():
            raise InputError(
                f"{setting}: there is no {origin}. Check the path, which starts from {Path.cwd()}."
            )
        helpers = _helpers_of(file, folder, module_name)
        for stale in [each for each in sys.modules if each.partition(".")[0] in helpers]:
            del sys.modules[stale]
        module = _run(file, module_name.rpartition(".")[0])
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{setting}: loading {origin} raised {_explained(error, file)}. Correct it."
        ) from None
    function = getattr(module, attribute, None)
    if not callable(function):
        raise InputError(f"{setting}: {origin} has no function {attribute}. Correct the name.")
    sources = [each.read_bytes() for files in ([file], *helpers.values()) for each in files]
    return UserFunction(name, function, file, hashlib.sha256(b"\0".join(sources)).hexdigest())


def _import_from(folder: Path) -> None:
    """Put the folder after the libraries, so that a tokenize.py hides none, and before our earlier ones."""
    ours = [at for at, entry in enumerate(sys.path) if entry in _added_folders]
    if str(folder) not in sys.path[: min(ours, default=len(sys.path))]:
        sys.path.insert(min(ours, default=len(sys.path)), str(folder))
        _added_folders.add(str(folder))
    importlib.invalidate_caches()


def _file_of_module(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin or "") if spec else Path()


def _run(file: Path, package: str) -> ModuleType:
    """Compile the source itself. Cached bytecode misses an edit that is made within the same second."""
    module = ModuleType(f"_looptrain_user_{file.stem}")
    module.__file__, module.__package__ = str(file), package
    sys.modules[module.__name__] = module  # dataclasses look their module up
    with redirect_stdout(sys.stderr):
        exec(compile(file.read_bytes(), file, "exec"), module.__dict__)
    return module


def _helpers_of(file: Path, folder: Path, module_name: str) -> dict[str, list[Path]]:
    """The files of each module or package in `folder` that `file` imports, directly or through another."""
    helpers: dict[str, list[Path]] = {}
    pending = [module_name, *_imports_of(file)]
    while pending:
        top = pending.pop().partition(".")[0]
        if top and top != "looptrain" and top not in helpers and not _is_library(top):
            files = [*folder.glob(f"{top}.py"), *sorted(folder.glob(f"{top}/**/*.py"))]
            helpers |= {top: files} if files else {}
            pending += [name for each in files for name in _imports_of(each)]
    return helpers


def _is_library(name: str) -> bool:
    """Whether Python takes this name from its own or an installed library, whatever the folder holds."""
    places = [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    return name in sys.stdlib_module_names or PathFinder.find_spec(name, places) is not None


def _imports_of(file: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # running the file says what is wrong with it
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module


def _explained(error: BaseException, file: Path) -> str:
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
    ]
    return cause_of(error) + (f" (at line {lines[-1]} of {file.name})" if lines else "")
