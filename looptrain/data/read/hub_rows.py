"""Rows from a data set on the Hugging Face Hub."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import HfApi
from huggingface_hub.errors import RevisionNotFoundError

from looptrain.config.schema import SourceConfig
from looptrain.data.read.arrow_rows import arrow_rows
from looptrain.data.read.files import file_type
from looptrain.data.read.row import FileRows
from looptrain.errors import InputError
from looptrain.storage.files import cache_folder, write_text
from looptrain.storage.hub import fetch_ahead, with_hub_retries


def hub_rows(source: SourceConfig, commit: str, streaming: bool) -> FileRows:
    """Read the data set at this commit. `streaming` downloads only the rows that are asked for."""
    from datasets import load_dataset

    # Download the README first: if the Hub refuses it, `load_dataset` hides the reason.
    fetch_ahead(source.path, commit, lambda get: get("README.md"), "dataset")
    options = {"split": source.split, "revision": commit, "streaming": streaming}
    table = with_hub_retries(source.path, partial(load_dataset, source.path, source.subset, **options))
    stated = dict(table.info.splits or {}).get(source.split)
    total = (stated and stated.num_examples) if streaming else len(table)
    return FileRows(arrow_rows(source.path, table), share_read=lambda rows: rows / total if total else None)


def hub_commit(name: str, revision: str | None) -> str:
    """Ask which commit a revision is, or the newest. It is saved, so that the cache is found offline too."""
    pinned = f"@{quote(revision, safe='')}" if revision else ""
    remembered = cache_folder() / "data" / f"{name.replace('/', '--')}{pinned}.commit"

    def ask() -> str:
        try:
            return str(HfApi().dataset_info(name, revision=revision, timeout=20).sha)
        except RevisionNotFoundError:
            raise InputError(
                f"data.revision: {name} has no revision {revision}. Name a branch, a tag or a commit of it."
            ) from None
        except Exception:  # the Hub library and its HTTP client share no base class for errors
            if remembered.is_file() and (commit := remembered.read_text(encoding="utf-8")):
                return commit
            raise

    try:
        commit = with_hub_retries(name, ask)
    except InputError:
        raise
    except Exception:
        raise InputError(
            f"{name} is not a file or folder here, and the Hub did not supply it: check the spelling and the "
            "network, and run `hf auth login` if it is private or gated."
        ) from None
    with suppress(OSError):  # a cache that is read-only may still hold the rows
        remembered.parent.mkdir(parents=True, exist_ok=True)
        write_text(remembered, commit)
    return commit


def is_hub_name(name: str) -> bool:
    """Whether a path can only be the id of a data set on the Hub."""
    path = Path(name)
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not path.exists() and not file_type(path)
