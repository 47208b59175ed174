"""summary.json: a run's status and outcome. Only this module reads or writes that file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

from pydantic import BaseModel, ConfigDict, ValidationError

from looptrain.errors import InputError
from looptrain.storage.files import read_json, write_json

FORMAT_VERSION = 2  # of the run folder and its checkpoints
FORMAT = "format"  # in a signature: the format that the run began in
Status = Literal["starting", "running", "finished", "stopped", "failed"]
Metrics = dict[str, Any]  # a line of metrics.jsonl


class Progress(TypedDict):
    run_id: str
    step: int
    skipped_steps: int
    first_eval: Metrics | None
    best_eval: Metrics | None
    last_eval: Metrics | None


class Summary(BaseModel):
    """The fields have their stored names. One that has not been set yet is absent from the file."""

    model_config = ConfigDict(extra="allow", frozen=True)

    looptrain_format: int
    status: Status = "running"
    step: int = 0

    # Known once the run is set up.
    total_steps: int | None = None
    choices: dict[str, dict[str, Any]] = {}  # each automatic choice's value and reason
    fallbacks: dict[str, str] = {}  # each fast path that is off, with the cause
    learning: dict[str, Any] = {}  # the run's signature: see runs/signature.py
    error: str | None = None  # the type of the exception, where the run failed
    working_directory: str | None = None  # where the config's relative paths start, seen from the run folder

    # Updated with each change of status.
    run_id: str | None = None
    skipped_steps: int = 0
    first_eval: Metrics | None = None
    best_eval: Metrics | None = None
    last_eval: Metrics | None = None

    # Known once final/ is written.
    verdict: str | None = None
    comparison: dict[str, Any] | None = None  # with step 0, in the form that `eval --json` prints
    warnings: list[str] = []  # that the run got worse, overfitted or skipped most steps
    final_step: int | None = None
    final_files: dict[str, str] | None = None  # each file's SHA-256

    @property
    def packs_experts(self) -> bool:
        """Whether 4-bit quantization covers this run's fused experts. The first release left them out."""
        return not self.choices or "experts" in self.choices

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


@dataclass(frozen=True)
class SummaryFile:
    """Its methods are the changes that a summary can go through, in the order of a run."""

    path: Path

    def read(self) -> Summary | None:
        """None where the file is absent, damaged or another program's."""
        try:
            stored = read_json(self.path)
        except (OSError, ValueError):
            return None
        if isinstance(stored, dict) and isinstance(stored.get("looptrain_format"), int):
            refuse_newer(stored["looptrain_format"], self.path.parent)
        try:
            return Summary.model_validate(stored)
        except ValidationError:
            return None

    def mark_as_ours(self) -> None:
        """Write a first summary, so that a later start does not refuse this folder's files as foreign."""
        if not self.read():
            self._update(status="starting", step=0)

    def record_setup(
        self,
        total_steps: int,
        choices: dict[str, dict[str, Any]],
        fallbacks: dict[str, str],
        signature: dict[str, Any],
        working_directory: str | None,
    ) -> None:
        self._update(
            total_steps=total_steps,
            choices=choices,
            fallbacks=fallbacks,
            learning=signature,
            working_directory=working_directory,
        )

    def record_status(self, status: Status, progress: Progress | None, error: str | None = None) -> None:
        self._update(status=status, error=error, **dict(progress or {}))

    def record_verdict(self, comparison: dict[str, Any] | None, warnings: list[str]) -> None:
        self._update(verdict=comparison and comparison["verdict"], comparison=comparison, warnings=warnings)

    def record_final(self, step: int, files: dict[str, str]) -> None:
        self._update(final_step=step, final_files=files)

    def forget_final(self) -> None:
        self._update(final_files=None)

    def _update(self, **fields: Any) -> None:
        stored = summary.as_dict() if (summary := self.read()) else {}
        updated = Summary.model_validate(stored | {"looptrain_format": FORMAT_VERSION} | fields)
        write_json(self.path, updated.as_dict())


def first_format(signature: dict[str, Any]) -> int | None:
    """The format that a run began in, which format 1 did not record. None if it has not begun."""
    return signature.get(FORMAT, 1) if signature else None


def recorded_commit(signature: dict[str, Any], name: str, revision: str | None) -> str | None:
    """The commit of a run's base on the Hub, unless this name or revision now asks for another."""
    settings = signature.get("settings", {})
    is_same = name == settings.get("model.name") and revision in (None, settings.get("model.revision"))
    return signature.get("base", {}).get("commit") if is_same else None


def refuse_newer(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} was written by a newer looptrain (format {version}; this one reads up to "
            f"{FORMAT_VERSION}). Upgrade looptrain."
        )
