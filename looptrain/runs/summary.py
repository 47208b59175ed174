"""summary.json: a run's status and outcome. Only this module reads or writes that file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

from pydantic import Field, ValidationError

from looptrain.runs import migrations
from looptrain.runs.signature import Signature, StoredJson
from looptrain.storage.files import read_json, write_json

Status = Literal["starting", "running", "finished", "stopped", "failed"]
Metrics = dict[str, Any]  # a line of metrics.jsonl


class Progress(TypedDict):
    run_id: str
    step: int
    skipped_steps: int
    first_eval: Metrics | None
    best_eval: Metrics | None
    last_eval: Metrics | None


class Summary(StoredJson):
    """The contents of summary.json. A field that has not been set yet is absent from the file."""

    looptrain_format: int
    status: Status = "running"
    step: int = 0

    # Known once the run is set up.
    total_steps: int | None = None
    choices: dict[str, dict[str, Any]] = {}  # each automatic choice's value and reason
    fallbacks: dict[str, str] = {}  # each fast path that is off, with the cause
    signature: Signature | None = Field(default=None, alias="learning")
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
    comparison: dict[str, Any] | None = None  # the result against step 0, as `eval --json` prints it
    warnings: list[str] = []  # if the run got worse, overfitted or skipped most steps
    got_worse: bool = False  # judged by the verdict, or without eval rows by the training loss
    final_step: int | None = None
    final_files: dict[str, str] | None = None  # each file's SHA-256

    @property
    def packs_experts(self) -> bool:
        return migrations.packs_experts(self.choices)


@dataclass(frozen=True)
class SummaryFile:
    """Reads the file, and makes each change to it. The methods are in the order in which a run calls them."""

    path: Path

    def read(self) -> Summary | None:
        """Read the summary. Returns None if the file is missing, damaged or another program's."""
        try:
            stored = read_json(self.path)
        except (OSError, ValueError):
            return None
        if not isinstance(stored, dict) or not isinstance(stored.get("looptrain_format"), int):
            return None
        migrations.refuse_newer(stored["looptrain_format"], self.path.parent)
        try:
            return Summary.model_validate(migrations.summary(stored))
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
        signature: Signature,
        working_directory: str | None,
    ) -> None:
        self._update(
            total_steps=total_steps,
            choices=choices,
            fallbacks=fallbacks,
            learning=signature.as_dict(),
            working_directory=working_directory,
        )

    def record_status(self, status: Status, progress: Progress | None, error: str | None = None) -> None:
        self._update(status=status, error=error, **dict(progress or {}))

    def record_verdict(self, comparison: dict[str, Any] | None, warnings: list[str], got_worse: bool) -> None:
        verdict = comparison and comparison["verdict"]
        self._update(verdict=verdict, comparison=comparison, warnings=warnings, got_worse=got_worse)

    def record_final(self, step: int, files: dict[str, str]) -> None:
        self._update(final_step=step, final_files=files)

    def forget_final(self) -> None:
        self._update(final_files=None)

    def _update(self, **fields: Any) -> None:
        stored = summary.as_dict() if (summary := self.read()) else {}
        updated = Summary.model_validate(stored | {"looptrain_format": migrations.FORMAT_VERSION} | fields)
        write_json(self.path, updated.as_dict())
