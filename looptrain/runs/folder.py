"""The run folder: where each of a run's files is. stored.py reads them."""

from dataclasses import dataclass
from pathlib import Path

from looptrain.config.schema import CheckpointConfig
from looptrain.errors import InputError
from looptrain.runs.summary import SummaryFile
from looptrain.storage.files import entries_of

MANIFEST_FILE, STATE_FILE = "manifest.json", "state.json"  # in a checkpoint


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.toml"

    @property
    def summary_file(self) -> SummaryFile:
        return SummaryFile(self.path / "summary.json")

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples(self) -> Path:
        """One line for each evaluation: its generated answers and its worst rows."""
        return self.path / "samples.jsonl"

    @property
    def reference(self) -> Path:
        """The reference model's log-probability of each answer."""
        return self.path / "reference.safetensors"

    @property
    def preflight_file(self) -> Path:
        """What `inspect --json` prints."""
        return self.path / "preflight.json"

    @property
    def prompts(self) -> Path:
        """A few held-out prompts and their reference answers as token ids, for checking exports."""
        return self.path / "prompts.json"

    @property
    def predictions(self) -> Path:
        """What the trained model predicted on those prompts, when final/ was written."""
        return self.path / "predictions.safetensors"

    def measurement(self, step: int) -> Path:
        """Each held-out row's loss and answer at an evaluation."""
        return self.path / "held-out" / f"step-{step}.json"

    @property
    def general_text(self) -> Path:
        """What the model predicted on general text at step 0, for measuring forgetting."""
        return self.path / "held-out" / "general.safetensors"

    @property
    def trained_rows(self) -> Path:
        """Hashes of the training rows, by which `eval` knows them in any file, also once the data is gone."""
        return self.path / "trained-rows.safetensors"

    @property
    def memory_record(self) -> Path:
        """The micro-batch size and the other settings that were found for this hardware."""
        return self.path / "memory.json"

    @property
    def final(self) -> Path:
        return self.path / "final"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def stop_file(self) -> Path:
        return self.path / "STOP"

    def checkpoints(self, settings: CheckpointConfig) -> Path:
        return Path(settings.dir).expanduser() if settings.dir else self.path / "checkpoints"

    def refuse_foreign(self) -> None:
        """Refuse to train in a folder that holds other files than a looptrain run's."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"train.output_dir: {self.path} is a file. Choose another folder.")
        entries = [entry.name for entry in entries_of(self.path, "[!.]*") if _holds_anything(entry)]
        ours = (
            self.summary_file.read()
            or any(self.path.glob(f"checkpoints/step-*/{MANIFEST_FILE}"))
            or all(file.exists() for file in (self.preflight_file, self.prompts, self.memory_record))
        )
        if set(entries) - {self.stop_file.name} and not ours:
            raise InputError(
                f"train.output_dir: {self.path} holds files that are not a looptrain run's, such as "
                f"{min(entries)}. Choose a new or empty folder."
            )


def _holds_anything(path: Path) -> bool:
    return not path.is_dir() or any(map(_holds_anything, entries_of(path, "[!.]*")))
