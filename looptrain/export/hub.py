"""Upload a run's final/ to the Hugging Face Hub."""

import json
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import httpx  # the Hub's public name for its client: httpx in 1.x, httpx2 in 2.x

from looptrain.errors import InputError, LooptrainError
from looptrain.export.card import public_name
from looptrain.runtime.run_folder import RunFolder
from looptrain.storage.files import entries_of, read_json
from looptrain.terminal import warn


def push(folder: RunFolder, repo: str, *, public: bool = False) -> str:
    """Upload final/ in one commit, and return the repository's address. A new one is private by default."""

    if not folder.final.is_dir():
        raise InputError(f"{folder.path} has no final/ yet. Run its training command to the end first.")
    if not get_token():
        raise InputError("Pushing needs a Hugging Face token that may write. Run `hf auth login`.")
    files = [path for path in entries_of(folder.final, "**/*") if path.is_file()]
    uploads = [
        CommitOperationAdd(path.relative_to(folder.final).as_posix(), _without_local_path(path, folder))
        for path in files
    ]
    api = HfApi()
    try:
        address = api.create_repo(repo, private=not public, exist_ok=True)
        # A repository that was there already keeps its visibility, whatever was asked for.
        private = api.model_info(address.repo_id).private
        if not private and not public:
            raise InputError(
                f"{repo} exists and is public. Add --public to push there, or name another --repo."
            )
        if private and public:
            warn(f"{repo} exists and stays private. Its settings page can make it public.")
        api.create_commit(address.repo_id, uploads, commit_message="Upload a looptrain result")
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
    return str(address)


def _without_local_path(path: Path, folder: RunFolder) -> Path | bytes:
    """What to upload for this file. adapter_config.json loses the folders of a local base model."""
    if path.name != "adapter_config.json":
        return path
    settings = read_json(path)
    base = public_name(folder.read_config().model.name)
    if settings["base_model_name_or_path"] == base:  # a model on the Hub
        return path
    warn(f"The adapter's base, {base}, is on this machine only. Whoever loads the adapter needs a copy.")
    return json.dumps(settings | {"base_model_name_or_path": base}, indent=2).encode()
