"""The gate for code that a run folder names. It runs only if this user has trained with it, or trusts it.

The record is a set of hashes in the user's cache, so that no folder can vouch for itself. Nothing here
imports or runs the code that it hashes.
"""

import ast
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from looptrain.errors import InputError
from looptrain.runs.folder import RunFolder
from looptrain.storage.files import cache_folder, read_json, sha256
from looptrain.user_code import is_given_in_python

Use = Literal["data.transform", "eval.scores", "method.rewards", "model", "teacher"]


class _Code(NamedTuple):
    use: Use
    description: str
    records: list[Path]

    @property
    def is_trusted(self) -> bool:
        return any(map(os.path.exists, self.records))


def trust(folder: RunFolder) -> None:
    """Record all the code that the run names, as it is now."""
    records = [record for code in _code_of(folder) for record in code.records]
    try:
        for record in records:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    except OSError as error:
        raise InputError(
            f"Cannot write {error.filename}: {error.strerror}. Set LOOPTRAIN_CACHE to a folder of yours."
        ) from None


def require_trusted(folder: RunFolder, *uses: Use) -> None:
    """Call this before anything is loaded for these uses from the run's own config."""
    unknown = [code for code in _code_of(folder) if not code.is_trusted]
    if any(code.use in uses for code in unknown):
        listed = "".join(dict.fromkeys(f"\n  {code.description}" for code in unknown))
        raise InputError(
            f"{folder.path} names code that you have not trained with on this machine, or that has changed "
            f"since. It was not run:{listed}\nRead it. To run it, now and from now on, add --trust-code "
            "(in Python: looptrain.load(run, trust_code=True))."
        )


def _code_of(folder: RunFolder) -> Iterator[_Code]:
    config = folder.read_config()
    functions: dict[Use, list[str]] = {
        "data.transform": [source.transform or "" for source in config.data.all_sources()],
        "eval.scores": config.eval.scores,
        "method.rewards": config.method.rewards or [],
    }
    for use, names in functions.items():
        for name in names:
            if ":" in name and not is_given_in_python(name) and (records := _function_records(name)):
                yield _Code(use, f"{use}: {name}", records)
    if config.model.trust_remote_code:
        yield from _model_code("model", config.model.name, config.model.revision)
        # A checkpoint's temporary final/ is made from the base and from this one.
        yield from _model_code("model", str(RunFolder(folder.path).final.absolute()))
        if config.method.teacher:
            yield from _model_code("teacher", config.method.teacher)


def _function_records(name: str) -> list[Path]:
    """Where `file.py:function` or `module:function` is recorded. Nowhere if its file is gone."""
    origin, _, function = name.rpartition(":")
    path = Path(origin).expanduser()
    folder, is_file = path.absolute().parent.resolve(), origin.endswith(".py")
    files = [folder / path.name] if is_file else _files_of_module(folder, path.name)
    if is_file and not files[0].is_file():
        return []
    if not files and origin == path.name:  # an installed library's
        return [_record(name)]
    roots = _folders_around(files[0]) if is_file else [folder]
    files += [root / "__init__.py" for root in roots[:-1]]
    own = [path.name, function, _hashes(_with_imports(files, roots), folder)]
    # Loading puts these folders on sys.path, where a library's optional import could find any module.
    # So the same code counts in another folder only if the modules beside it are the same too.
    patterns = "*.py", "*.pyc", "*.so", "*.pyd", "*/__init__.*"
    beside = [file for root in roots for pattern in patterns for file in root.glob(pattern)]
    return [_record(own, str(folder)), _record(own, _hashes(beside, folder))]


def _folders_around(file: Path) -> list[Path]:
    """Its own folder. With relative imports, also each one above, up to that which holds its top package."""
    depth = max((level for level, _ in _imports_of(file)), default=0)
    while 0 < depth < len(file.parents) and os.path.isfile(file.parents[depth] / "__init__.py"):
        depth += 1
    return list(file.parents[: depth + 1])


def _files_of_module(folder: Path, name: str) -> list[Path]:
    """The files in `folder` that importing the dotted name would run."""
    parts = name.split(".")
    stems = [folder.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)]
    files = [file for stem in stems for file in (Path(f"{stem}.py"), stem / "__init__.py")]
    return list(filter(os.path.isfile, files))


def _with_imports(files: list[Path], roots: list[Path]) -> list[Path]:
    """The files, and the user's others that they import, directly or through another."""
    found, pending = set(), list(files)
    while pending:
        if (file := pending.pop()) in found:
            continue
        found.add(file)
        for level, name in _imports_of(file):
            for start in file.parents[level - 1 : level] if level else roots:
                pending += _files_of_module(start, name)
    return list(found)


def _imports_of(file: Path) -> Iterator[tuple[int, str]]:
    """Each import's leading dots, and the name that follows them."""
    with suppress(OSError, SyntaxError, ValueError):  # loading the file says what is wrong with it
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((0, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                package = f"{node.module}." if node.module else ""
                yield from ((node.level, package + alias.name) for alias in node.names)


def _model_code(use: Use, name: str, revision: str | None = None) -> Iterator[_Code]:
    """What `trust_remote_code` could run of this model. A local one may have none."""
    description, folder = f"model.trust_remote_code: the Python files of {name}", Path(name).expanduser()
    if not folder.is_dir():
        if not folder.is_absolute():
            yield _Code(use, description, [_record(name, revision)])
        return
    if RunFolder(folder).summary.read():
        folder = RunFolder(folder).final
    # A config can also lead to the code of another repository.
    named = {}
    for file in sorted(folder.glob("*config.json")):
        with suppress(OSError, ValueError, AttributeError):
            settings = read_json(file)
            is_redirect = file.name == "adapter_config.json" and (folder / "config.json").exists()
            if found := settings.get("base_model_name_or_path" if is_redirect else "auto_map"):
                named[file.name] = found
    if (hashes := _hashes(list(folder.rglob("*.py")), folder)) or named:
        yield _Code(use, description, [_record(hashes, named)])


def _hashes(files: list[Path], folder: Path) -> list[tuple[str, str]]:
    readable = (file for file in files if os.path.isfile(file) and os.access(file, os.R_OK))
    return sorted((os.path.relpath(file, folder), sha256(file)) for file in readable)


def _record(*content: Any) -> Path:
    # The home folder tells apart the users who share a cache.
    digest = hashlib.sha256(repr([os.path.expanduser("~"), content]).encode(errors="replace")).hexdigest()
    return cache_folder() / "trusted-code" / digest
