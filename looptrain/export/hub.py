"""Upload a run's result to the Hugging Face Hub, without local paths and, if asked, without prompt text."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import httpx  # the Hub's public name for its client: httpx in 1.x, httpx2 in 2.x

from looptrain.data.prompting import PROMPTING_FILE, SCHEMA_FILE
from looptrain.data.render.preamble import without_form
from looptrain.errors import InputError, LooptrainError
from looptrain.export.formats import RECORD_FILE, export_run
from looptrain.model.architecture import is_multimodal
from looptrain.model.stored.write import add_flat_rope
from looptrain.runs.base_identity import trained_base
from looptrain.runs.card import (
    CARD_FILE,
    card_for_merged,
    card_without_prompt_text,
    prompt_forms,
    public_name,
    without_local_paths,
)
from looptrain.runs.result import read_format
from looptrain.runs.stored import StoredRun
from looptrain.storage.files import entries_of
from looptrain.storage.locks import SharedScratch
from looptrain.terminal import printable, say

_Files = dict[str, Path | bytes]  # by their names in the repository
# What Transformers or PEFT would load beside the new files, or in their place.
_MODEL_FILES = (
    *("adapter_config.json", "adapter_model.*", "model*.safetensors*", "pytorch_model*.bin*"),
    *("config.json", "generation_config.json", "*processor_config.json", PROMPTING_FILE, SCHEMA_FILE),
    *("tokenizer.*", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.*", "additional_chat_templates/*"),
)


def push(
    run: StoredRun,
    repo: str,
    format: Literal["final", "merged"] = "final",
    *,
    public: bool = False,
    prompt_text: Literal["keep", "drop"] | None = None,
) -> str:
    """Upload it in one commit, and return the repository's address. A new one is private by default."""
    if not get_token():
        raise InputError("Pushing needs a Hugging Face token that may write. Run `hf auth login`.")
    config, api = run.config, HfApi()
    if config.lora and repo.lower() == config.model.name.lower():
        raise InputError(f"{repo} is this adapter's base, which a push would replace. Name another --repo.")
    if public and not prompt_text:
        _refuse_prompt_text(run)
    with _explaining_errors(repo), suppress(RepositoryNotFoundError):
        _refuse_public(repo, api.model_info(repo).private, public)  # now, since a merge takes long
    if format == "merged":
        # Made again, since the run's own export may be of an earlier final/.
        scratch = SharedScratch(f"push-{secrets.token_hex(8)}")
        files = _files_of_merged(run, export_run(run, "merged", scratch.path / "merged"))
    else:
        files = _files_of_final(run)
    if prompt_text == "drop":
        files |= _without_prompt_text(files, run)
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


def _files_in(folder: Path, run: StoredRun) -> _Files:
    """All but hidden files."""
    files: _Files = {}
    for path in filter(Path.is_file, entries_of(folder, "**/*")):
        name = path.relative_to(folder)
        if path.name != RECORD_FILE and not any(part.startswith(".") for part in name.parts):
            files[name.as_posix()] = without_local_paths(path, public_name(run.config.model.name)) or path
    return files


def _files_of_final(run: StoredRun) -> _Files:
    files, base = _files_in(run.final, run), public_name(run.config.model.name)
    if run.config.lora and base != run.config.model.name:
        say(f"The base, {base}, is on this machine only. For a model that needs none, add --format merged.")
    if run.has_final_of_format_1:  # it lacks the prompt's form, and the rope settings for Transformers 4
        if run.prompting.form and isinstance(template := read_format(run).tokenizer.chat_template, str):
            files["chat_template.jinja"] = template.encode()
        if "config.json" in files:
            settings = json.loads(_text_of(files["config.json"]))
            add_flat_rope(settings.get("text_config") or settings)
            files["config.json"] = json.dumps(settings, indent=2).encode()
    return files


def _files_of_merged(run: StoredRun, merged: Path) -> _Files:
    """The export's short card gives way to that of final/, which has the results and the user's edits."""
    files = _files_in(merged, run)
    if (run.final / CARD_FILE).exists():
        card = _text_of(run.final / CARD_FILE)
        if run.config.lora:
            card = card_for_merged(card, run.final, run.config, is_multimodal(trained_base(run).config))
        files[CARD_FILE] = card.encode()
    return files


def _refuse_prompt_text(run: StoredRun) -> None:
    """Refuse to publish text of the training prompts, and show it."""
    texts = {
        "the system prompt": run.prompting.system,
        "the tools": run.prompting.tools,
        "the template's variables": _text_variables(run),
        "data.prompt": prompt_forms(run.config),
    }
    shown = {name: json.dumps(text, ensure_ascii=False) for name, text in texts.items() if text}
    if listed := "".join(f"\n  {name}: {text}" for name, text in shown.items()):
        raise InputError(
            f"Nothing was pushed. The files in {run.final} hold this text of the training prompts:{listed}\n"
            "To publish it, add --prompt-text keep. To leave it out, add --prompt-text drop: whoever runs "
            "the model must then supply it."
        )


def _without_prompt_text(files: _Files, run: StoredRun) -> _Files:
    """New contents for prompting.json, each chat template and the card."""
    private, stored = _text_variables(run), json.loads(_text_of(files[PROMPTING_FILE]))
    variables = {name: value for name, value in run.prompting.template_kwargs.items() if name not in private}
    prompting = {key: value for key, value in stored.items() if key not in ("system", "tools", "form")}
    changed = {PROMPTING_FILE: json.dumps(prompting | {"template_kwargs": variables}, indent=2)}
    for name, content in files.items():
        if name.endswith(".jinja"):
            changed[name] = without_form(_text_of(content), variables)
        elif name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
            settings = json.loads(_text_of(content))
            if isinstance(template := settings.get("chat_template"), str):
                settings["chat_template"] = without_form(template, variables)
                changed[name] = json.dumps(settings, indent=2)
    if CARD_FILE in files:
        changed[CARD_FILE] = card = card_without_prompt_text(_text_of(files[CARD_FILE]), run.config)
        texts = [json.dumps(value, ensure_ascii=False) for value in private.values()]
        if left := [text for text in texts + prompt_forms(run.config) if printable(text) in card]:
            raise InputError(
                f"Nothing was pushed. An edited part of {run.final / CARD_FILE} holds this text of the "
                f"training prompts: {left[0]}\nDelete it there, or publish all with --prompt-text keep."
            )
    return {name: text.encode() for name, text in changed.items()}


def _text_variables(run: StoredRun) -> dict[str, Any]:
    """The template's variables, other than flags and numbers. The card also has those that it never reads."""
    variables = run.config.model.template_kwargs | run.prompting.template_kwargs
    return {name: each for name, each in variables.items() if each and isinstance(each, str | list | dict)}


def _text_of(content: Path | bytes) -> str:
    return content.decode() if isinstance(content, bytes) else content.read_text(encoding="utf-8")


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
