"""Upload a run's result to the Hugging Face Hub."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Literal

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import httpx  # the Hub's public name for its client: httpx in 1.x, httpx2 in 2.x

from looptrain.data.prompting import PROMPTING_FILE
from looptrain.errors import InputError, LooptrainError
from looptrain.export.formats import export_run
from looptrain.export.uploads import files_to_upload, mended_files, refuse_prompt_text, without_prompt_text
from looptrain.runs.card import public_name
from looptrain.runs.stored import StoredRun
from looptrain.storage.locks import SharedScratch
from looptrain.terminal import say

# What Transformers or PEFT would load beside the new files, or in their place.
_MODEL_FILES = (
    *("adapter_config.json", "adapter_model.*", "model*.safetensors*", "pytorch_model*.bin*"),
    *("config.json", "generation_config.json", "*processor_config.json", PROMPTING_FILE),
    *("tokenizer.*", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.*", "additional_chat_templates/*"),
)


def push(
    folder: StoredRun,
    repo: str,
    format: Literal["final", "merged"] = "final",
    *,
    public: bool = False,
    prompt_text: Literal["keep", "drop"] | None = None,
) -> str:
    """Upload it in one commit, and return the repository's address. A new one is private by default."""
    if not get_token():
        raise InputError("Pushing needs a Hugging Face token that may write. Run `hf auth login`.")
    config, api = folder.config, HfApi()
    base = public_name(config.model.name)
    if config.lora and repo.lower() == config.model.name.lower():
        raise InputError(f"{repo} is this adapter's base, which a push would replace. Name another --repo.")
    if public and not prompt_text:
        refuse_prompt_text(folder.final, config)
    with _explaining_errors(repo), suppress(RepositoryNotFoundError):
        _refuse_public(repo, api.model_info(repo).private, public)  # now, since a merge takes long
    source = folder.final
    if format == "merged":
        # Made anew, since the run's own export may be of an earlier final/.
        scratch = SharedScratch(f"push-{secrets.token_hex(8)}")
        source = export_run(folder, "merged", scratch.path / "merged")
    elif config.lora and base != config.model.name:
        say(f"The base, {base}, is on this machine only. For a model that needs none, add --format merged.")
    files = files_to_upload(source, folder.final, base) | (mended_files(folder) if format == "final" else {})
    if prompt_text == "drop":
        files = without_prompt_text(files, config)
    with _explaining_errors(repo):
        address = api.create_repo(repo, private=not public, exist_ok=True)
        info = api.model_info(address.repo_id)
        _refuse_public(repo, info.private, public)
        if info.private and public:
            say(f"{repo} exists and stays private. Its settings page can make it public.")
        present = {sibling.rfilename for sibling in info.siblings or ()}
        stale = sorted(filter(_is_model_file, present - files.keys()))
        api.create_commit(
            address.repo_id,
            [*(CommitOperationAdd(*each) for each in files.items()), *map(CommitOperationDelete, stale)],
            commit_message="Upload a looptrain result",
            parent_commit=info.sha,
        )
    if stale:
        say(f"The same commit removed an earlier model's files: {', '.join(stale)}.")
    return str(address)


def _is_model_file(name: str) -> bool:
    return any(name.count("/") == each.count("/") and fnmatchcase(name, each) for each in _MODEL_FILES)


def _refuse_public(repo: str, is_private: bool | None, is_allowed: bool) -> None:
    """A repository that is there already keeps its visibility, whatever is asked for."""
    if not is_private and not is_allowed:
        raise InputError(f"{repo} exists and is public. Add --public to push there, or name another --repo.")


@contextmanager
def _explaining_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except HFValidationError:
        raise InputError(f"--repo: {repo!r} is not a Hub id. Write it as USER/NAME.") from None
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            raise InputError(
                f"Your token may not write to {repo}. Check --repo, or run `hf auth login`."
            ) from None
        raise LooptrainError(f"The Hub refused the push: {error}") from None
    except httpx.TransportError as error:
        raise LooptrainError(f"The Hub could not be reached ({error}). Run the same command again.") from None
