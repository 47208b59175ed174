"""Rows from a data set on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from huggingface_hub import HfApi

from looptrain.config.schema import SourceConfig
from looptrain.data.read.arrow_rows import arrow_rows
from looptrain.data.read.row import Row
from looptrain.errors import InputError
from looptrain.storage.files import cache_folder, write_text
from looptrain.storage.hub import fetch_ahead, with_hub_retries


def hub_rows(source: SourceConfig, commit: str) -> Iterator[Row]:
    """Yield the data set's rows at this commit. With `limit` they are streamed, to download less."""
    from datasets import load_dataset

    # Download the README first: if the Hub refuses it, `load_dataset` hides the reason.
    fetch_ahead(source.path, commit, lambda get: get("README.md"), "dataset")
    options = {"split": source.split, "revision": commit, "streaming": source.limit is not None}
    rows = with_hub_retries(source.path, partial(load_dataset, source.path, source.subset, **options))
    yield from arrow_rows(source.path, rows)


def hub_commit(name: str) -> str:
    """Ask for the data set's newest commit. It is saved, so that the cached rows are found offline too."""
    remembered = cache_folder() / "data" / f"{name.replace('/', '--')}.commit"

    def newest() -> str:
        try:
            return str(HfApi().dataset_info(name, timeout=20).sha)
        except Exception:  # the Hub library and its HTTP client share no base class for errors
            if remembered.is_file() and (commit := remembered.read_text(encoding="utf-8")):
                return commit
            raise

    try:
        commit = with_hub_retries(name, newest)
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
