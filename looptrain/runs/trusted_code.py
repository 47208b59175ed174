"""Code that a run folder names runs only if this user has trained with it, or has trusted it.

The record is a set of hashes in the user's cache, so that no folder can vouch for itself. Nothing here
imports or runs the code that it hashes.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from looptrain.config.fields import Target
from looptrain.errors import InputError
from looptrain.runs.stored import StoredRun
from looptrain.storage.files import cache_folder, read_json, sha256
from looptrain.user_code import is_given_in_python, source_files


class _Code(NamedTuple):
    description: str
    records: list[Path]

    @property
    def is_trusted(self) -> bool:
        return any(map(os.path.exists, self.records))


def trust(run: StoredRun) -> None:
    """Record all the code that the run names, as it is now."""
    records = [record for code in _code_of(run) for record in code.records]
    try:
        for record in records:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    except OSError as error:
        raise InputError(
            f"Cannot write {error.filename}: {error.strerror}. Set LOOPTRAIN_CACHE to a folder of yours."
        ) from None


def require_trusted(run: StoredRun, *settings: str) -> None:
    """Refuse untrusted code under these settings, such as `data.transform`. Call it before loading any."""
    if not all(code.is_trusted for code in _code_of(run, settings)):
        unknown = [code for code in _code_of(run) if not code.is_trusted]  # --trust-code would allow them all
        listed = "".join(dict.fromkeys(f"\n  {code.description}" for code in unknown))
        raise InputError(
            f"{run.path} names code that you have not trained with on this machine, or that has changed "
            f"since. It was not run:{listed}\nRead it. To run it, now and from now on, add --trust-code "
            "(in Python: looptrain.load(run, trust_code=True))."
        )


def _code_of(run: StoredRun, settings: tuple[str, ...] = ("",)) -> Iterator[_Code]:
    """The code under the settings whose keys begin with one of these texts."""
    config = run.config
    # It would be sent this user's rows, and the value of any environment variable that the folder names.
    if config.judge and "judge".startswith(settings):
        url, variable = config.judge.url, config.judge.key_variable
        with_key = f", which gets the key in {variable}" if variable else ""
        yield _Code(f"judge.url: {url}{with_key}", [_record("judge", url, variable)])
    for key, target, name in config.pointers():
        if not key.startswith(settings):
            continue
        if target is Target.CODE and not is_given_in_python(name) and (records := _function_records(name)):
            yield _Code(f"{key}: {name}", records)
        elif key == "model.name" and config.model.trust_remote_code:
            yield from _model_code(name, config.model.revision)
            # A checkpoint's temporary final/ is made from the base and from the run's own final/.
            yield from _model_code(str(StoredRun(run.path).final.absolute()))
        elif key == "method.teacher" and config.model.trust_remote_code:
            yield from _model_code(name)


def _function_records(name: str) -> list[Path]:
    """The paths that record trust in `file.py:function` or `module:function`. Empty if its file is gone."""
    origin, _, function = name.rpartition(":")
    folders, files = source_files(name)
    if not files and origin.endswith(".py"):
        return []
    if not files and origin == Path(origin).name:  # an installed library's
        return [_record(name)]
    folder = folders[0]
    own = [Path(origin).name, function, _hashes(files, folder)]
    # Loading puts these folders on sys.path, where a library's optional import could find any module.
    # So the same code counts in another folder only if the modules beside it are the same too.
    patterns = "*.py", "*.pyc", "*.so", "*.pyd", "*/__init__.*"
    beside = [file for each in folders for pattern in patterns for file in each.glob(pattern)]
    return [_record(own, str(folder.resolve())), _record(own, _hashes(beside, folder))]


def _model_code(name: str, revision: str | None = None) -> Iterator[_Code]:
    """What `trust_remote_code` could run of this model. A local one may have none."""
    description, folder = f"model.trust_remote_code: the Python files of {name}", Path(name).expanduser()
    if not folder.is_dir():
        if not folder.is_absolute():
            yield _Code(description, [_record(name, revision)])
        return
    if run := StoredRun.at(folder):
        folder = run.final
    # A config can also lead to the code of another repository.
    named = {}
    for file in sorted(folder.glob("*config.json")):
        with suppress(OSError, ValueError, AttributeError):
            settings = read_json(file)
            is_redirect = file.name == "adapter_config.json" and (folder / "config.json").exists()
            if found := settings.get("base_model_name_or_path" if is_redirect else "auto_map"):
                named[file.name] = found
    if (hashes := _hashes(list(folder.rglob("*.py")), folder)) or named:
        yield _Code(description, [_record(hashes, named)])


def _hashes(files: list[Path], folder: Path) -> list[tuple[str, str]]:
    readable = (file for file in files if os.path.isfile(file) and os.access(file, os.R_OK))
    return sorted((os.path.relpath(file, folder), sha256(file)) for file in readable)


def _record(*content: Any) -> Path:
    # The home folder tells apart the users who share a cache.
    digest = hashlib.sha256(repr([os.path.expanduser("~"), content]).encode(errors="replace")).hexdigest()
    return cache_folder() / "trusted-code" / digest
