"""Loading a user's function or class, which a setting names as `file.py:function` or `module:function`."""

import ast
import asyncio
import hashlib
import importlib
import importlib.util
import inspect
import secrets
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from looptrain.errors import InputError, cause_of

_added_folders: set[str] = set()  # folders that were added to sys.path
_callables: dict[str, Callable[..., Any]] = {}  # functions passed from Python, keyed by `name_for`
_IN_PYTHON = "<python"


@dataclass(frozen=True)
class UserFunction:
    """A loaded function, with what messages and cache keys need to know about it."""

    name: str  # as the setting gives it
    function: Callable[..., Any]
    file: Path
    digest: str  # a hash of its file, and of the files beside it that it imports
    module: ModuleType | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call it, and wait for its result if it is `async`."""
        with self.running():
            return awaited(self.function(*args, **kwargs))

    def running(self) -> AbstractContextManager[Any]:
        """The context in which to call it."""
        if self.module:  # its file may have been loaded again since, and pickle looks functions up by name
            sys.modules[self.module.__name__] = self.module
        return redirect_stdout(sys.stderr)  # stdout is for the command's result, which may be JSON

    def explain(self, error: BaseException) -> str:
        """What the function raised, and the line of the user's file where it did."""
        return _explained(error, self.file)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the process, since clients stay bound to it. It has its own thread, for notebooks."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="looptrain-async", daemon=True).start()
    return loop


def awaited(result: Any, timeout: float | None = None) -> Any:
    """What a function returned, or if it is `async`, what that comes to."""
    if not inspect.isawaitable(result):
        return result

    async def wait() -> Any:
        try:
            return await result
        except (SystemExit, KeyboardInterrupt) as error:  # these would end the loop's thread
            raise RuntimeError(repr(error)) from None

    future = asyncio.run_coroutine_threadsafe(wait(), _event_loop())
    try:
        return future.result(timeout)
    finally:
        future.cancel()  # if the run was stopped meanwhile


def accepted(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the keywords that the function takes."""
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in keywords.items() if takes_any or name in parameters}


def name_for(function: Callable[..., Any]) -> str:
    """A name under which this process loads a callable, so that a config holds only text.

    Each call gives a new name. What a callable depends on is unknown, so rows that it made are never reused.
    """
    own = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    source, defined = "", function
    if not isinstance(function, type) and (hasattr(function, "loss") or hasattr(function, "forward")):
        # A method or a torch.nn.Module: its loss depends on its class, and on what it was built with.
        plain = [item for item in vars(function).items() if isinstance(item[1], int | float | str)]
        source, defined = repr(plain), type(function)
    with suppress(OSError, TypeError):
        source += inspect.getsource(defined)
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
    """Whether this process can load the name. It cannot if the callable was given to another process."""
    return name in _callables or not is_given_in_python(name)


def _given_callable(name: str, setting: str) -> UserFunction:
    """The callable with this name, or a stand-in that fails if called, since cached rows need no call."""

    def absent(*_: Any, **__: Any) -> None:
        raise InputError(
            f"{setting}: {shown_name(name)} was given as a Python function, which only that process "
            'had. Put it in a file, and name it as "file.py:function" in the run\'s config.toml.'
        )

    function = _callables.get(name, absent)
    # For a class or an object, find the source file through one of its methods.
    members = vars(function if isinstance(function, type) else type(function)).values()
    files = (each.__code__.co_filename for each in (function, *members) if hasattr(each, "__code__"))
    return UserFunction(
        name, function, Path(next(files, "")), digest=name.partition(">")[0].rpartition(" ")[2]
    )


def load_function(
    name: str, setting: str, loaded: dict[str, ModuleType] | None = None, also: type = type
) -> UserFunction:
    """Import the function's file afresh, so that an edit counts at once, in a notebook too.

    A module's name may follow the folder that it is imported from, as in `/project/tools.rows:clean`.
    Calls that share `loaded` import each file once. An instance of `also` need not be callable.
    """
    if is_given_in_python(name):
        return _given_callable(name, setting)
    origin, _, attribute = name.rpartition(":")
    file, loaded = Path(origin).expanduser().absolute(), {} if loaded is None else loaded
    folders, module_name, helpers = _locate(origin)
    try:
        for folder in folders:
            _import_from(folder)
        if origin not in loaded:
            for stale in [each for each in sys.modules if each.partition(".")[0] in helpers]:
                del sys.modules[stale]
            if module_name and not _is_library(module_name.partition(".")[0]):
                sys.modules.pop(module_name, None)  # it may be installed from another folder
        with _importing():
            file = _file_of_module(module_name) if module_name else file
            if not file.is_file():
                raise InputError(
                    f"{setting}: there is no {origin}. Check the path, which starts from {Path.cwd()}."
                )
            if origin not in loaded:
                loaded[origin] = importlib.import_module(module_name) if module_name else _run(file)
            function: Any = getattr(loaded[origin], attribute, None)  # a library may import it only now
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{setting}: loading {origin} raised {_explained(error, file)}. Correct it."
        ) from None
    if not (callable(function) or issubclass(type(function), also)):
        raise InputError(f"{setting}: {origin} has no function {attribute}. Correct the name.")
    sources = [each.read_bytes() for files in ([file], *helpers.values()) for each in files]
    return UserFunction(name, function, file, hashlib.sha256(b"\0".join(sources)).hexdigest(), loaded[origin])


def load_for_use(
    name: str, setting: str, loaded: dict[str, ModuleType] | None = None, also: type = type
) -> UserFunction:
    """Like `load_function`, but a callable that only another process had is refused at once."""
    code = load_function(name, setting, loaded, also)
    if not is_loadable(name):
        code()  # raises the error that says how to name it
    return code


def source_files(name: str) -> tuple[list[Path], list[Path]]:
    """The folders that loading this name puts on `sys.path`, and the user's files in them that it may run.

    Nothing is imported. A function of an installed library has no such files.
    """
    origin = name.rpartition(":")[0]
    folders, _, helpers = _locate(origin)
    file = Path(origin).expanduser().absolute()
    own = [file] if origin.endswith(".py") and file.is_file() else []
    return folders, [*own, *(each for files in helpers.values() for each in files)]


def _locate(origin: str) -> tuple[list[Path], str, dict[str, list[Path]]]:
    """The folders to import from, the module's name (empty for a plain script), and its helper modules."""
    file = Path(origin).expanduser().absolute()
    folders, module_name = [file.parent], "" if origin.endswith(".py") else file.name
    if not module_name and (package := _package_of(file)):
        folders, module_name = [file.parent, package[0]], package[1]
    return folders, module_name, _helpers_of(folders[-1], [module_name] if module_name else _imports_of(file))


@contextmanager
def _importing() -> Iterator[None]:
    """Write no bytecode, which would hide an edit that is made within the same second."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.dont_write_bytecode = before


def _package_of(file: Path) -> tuple[Path, str] | None:
    """For a file with relative imports: the folder that holds its top package, and its dotted name."""
    levels = [node.level for node in _nodes_of(file) if isinstance(node, ast.ImportFrom) and node.level]
    if not levels:
        return None
    folder = file.parents[min(max(levels), len(file.parents) - 1)]
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        folder = folder.parent
    return folder, ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")


def _import_from(folder: Path) -> None:
    """Add a folder to `sys.path`: after the libraries, so that it hides none, and before earlier ones."""
    ours = [at for at, entry in enumerate(sys.path) if entry in _added_folders]
    if str(folder) not in sys.path[: min(ours, default=len(sys.path))]:
        sys.path.insert(min(ours, default=len(sys.path)), str(folder))
        _added_folders.add(str(folder))
    importlib.invalidate_caches()


def _file_of_module(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin or "") if spec else Path()


def _run(file: Path) -> ModuleType:
    """Run a script as a module. It keeps its name where it can, so that a child process can import it."""
    found = None if _is_library(file.stem) else PathFinder.find_spec(file.stem)
    module = ModuleType(file.stem if found and found.origin == str(file) else f"_looptrain_user_{file.stem}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    exec(compile(file.read_bytes(), file, "exec"), module.__dict__)
    return module


def _helpers_of(folder: Path, names: Iterable[str]) -> dict[str, list[Path]]:
    """The files of each module or package in `folder` that these names import, also through another."""
    helpers: dict[str, list[Path]] = {}
    pending = list(names)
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


def _nodes_of(file: Path) -> Iterator[ast.AST]:
    with suppress(OSError, SyntaxError, ValueError):  # loading the file says what is wrong with it
        yield from ast.walk(ast.parse(file.read_bytes()))


def _imports_of(file: Path) -> Iterator[str]:
    for node in _nodes_of(file):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _explained(error: BaseException, file: Path) -> str:
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
    ]
    return cause_of(error) + (f" (at line {lines[-1]} of {file.name})" if lines else "")
