"""Downloads from the Hugging Face Hub: one process at a time, with retries while the Hub is busy."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError
from huggingface_hub.utils import parse_ratelimit_headers

from looptrain.errors import InputError
from looptrain.storage.locks import lock_if_possible
from looptrain.terminal import warn

Value = TypeVar("Value")
Download = Callable[[str], Path | None]  # from a file's name to its place in the cache, if it exists
_PAUSES = 1, 2, 4, 8, 8  # seconds, as in the client's own retries


def with_hub_retries(name: str, fetch: Callable[[], Value]) -> Value:
    """Call `fetch`, which reads the repository `name`. Raises InputError where the Hub stays busy."""
    if Path(name).is_dir():
        return fetch()
    # One process downloads at a time, so that the others find the files in the shared cache.
    with lock_if_possible(Path(constants.HF_HUB_CACHE, ".locks", f"looptrain-{quote(name, safe='')}.lock")):
        pauses = iter(_PAUSES)
        while True:
            try:
                return fetch()
            except Exception as error:
                answer, pause = busy_answer(error), next(pauses, None)
                if answer is None:
                    raise
                # The client has already retried a HEAD request. It tries most others only once.
                if answer.request.method == "HEAD" or pause is None:
                    raise still_busy(name, answer) from None
            limit = parse_ratelimit_headers(answer.headers)
            pause += limit.reset_in_seconds if limit and limit.remaining == 0 else 0
            warn(f"the Hub answered {answer.status_code} for {name}. It is asked again in {pause} s.")
            time.sleep(pause)


def fetch_ahead(
    name: str, revision: str | None, fetch: Callable[[Download], object], repo_type: str = "model"
) -> None:
    """Fill the cache with the files that `fetch` asks for, before a library loads them.

    If the Hub is busy, Transformers concludes that a file does not exist, and would go on without a model's
    chat template. Here a busy Hub is an InputError.
    """

    def download(file: str) -> Path | None:
        found = try_to_load_from_cache(name, file, revision=revision, repo_type=repo_type)
        if found is None:  # the cache also knows which files the repository lacks
            with suppress(RemoteEntryNotFoundError):
                found = hf_hub_download(name, file, revision=revision, repo_type=repo_type)
        return Path(found) if isinstance(found, str) else None

    if Path(name).is_dir():
        return
    try:
        with_hub_retries(name, lambda: fetch(download))
    except InputError:
        raise
    except Exception:
        return  # the library's own load comes next, and reports the fault if the cache lacks a file


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and its chain of causes. Each library wraps the Hub's errors in its own."""
    while error is not None:
        yield error
        error = error.__cause__


def busy_answer(error: BaseException) -> Any:
    """The Hub's response, if a rate limit or a server error caused this error, or else None."""
    answers = (cause.response for cause in causes(error) if isinstance(cause, HfHubHTTPError))
    return next((each for each in answers if each.status_code == 429 or each.status_code >= 500), None)


def still_busy(name: object, answer: Any) -> InputError:
    what, remedy = "is failing", "Run the same command again later"
    if answer.status_code == 429:
        what, remedy = "is limiting your requests", "Wait a few minutes, or run `hf auth login` for more"
    return InputError(
        f"The Hub {what} (HTTP {answer.status_code}), and did not supply {name} after several tries. "
        f"{remedy}. If it is already downloaded, set HF_HUB_OFFLINE=1."
    )
