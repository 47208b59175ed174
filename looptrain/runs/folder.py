"""The run folder: where each of a run's files is. stored.py reads them."""

from dataclasses import dataclass
from pathlib import Path

from looptrain.config.schema import CheckpointConfig
from looptrain.errors import InputError
from looptrain.runs.summary import SummaryFile
from looptrain.storage.files import entries_of
from looptrain.storage.tables import PYTHON_ROWS

MANIFEST_FILE, STATE_FILE = "manifest.json", "state.json"  # in a checkpoint


@dataclass(frozen=True)
class _Entry:
    """An attribute of RunFolder: the path with this name inside the folder."""

    name: str

    def __get__(self, folder: "RunFolder", _: type) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class RunFolder:
    path: Path

    config_file = _Entry("config.toml")
    metrics = _Entry("metrics.jsonl")
    samples = _Entry("samples.jsonl")  # each evaluation's generated answers and worst rows
    reference = _Entry("reference.safetensors")  # the reference model's log-probability of each answer
    preflight_file = _Entry("preflight.json")  # what `inspect --json` prints
    prompts = _Entry("prompts.json")  # a few prompts and their answers as token ids, for checking exports
    task_file = _Entry("task.json")  # the classes or the schema of the trained answers
    grades = _Entry("judge.jsonl")  # the judge's replies
    images = _Entry("images")  # copies of those prompts' images, each named by its hash
    predictions = _Entry("predictions.safetensors")  # what the trained model predicted on those prompts
    general_text = _Entry("held-out/general.safetensors")  # predictions at step 0, for measuring forgetting
    trained_rows = _Entry("trained-rows.safetensors")  # their hashes, so that `eval` knows them in any file
    memory_record = _Entry("memory.json")  # the micro-batch size and so on that were found for this hardware
    python_rows = _Entry(PYTHON_ROWS)  # the training rows, where they were given in Python
    final = _Entry("final")
    report = _Entry("report.html")
    stop_file = _Entry("STOP")

    @property
    def summary_file(self) -> SummaryFile:
        return SummaryFile(self.path / "summary.json")

    def measurement(self, step: int) -> Path:
        """Each eval row's loss and answer at an evaluation."""
        return self.path / "held-out" / f"step-{step}.json"

    def own_paths(self) -> list[Path]:
        """Every file and folder that a run may keep here."""
        named = [self.path / each.name for each in vars(RunFolder).values() if isinstance(each, _Entry)]
        return [*named, self.summary_file.path, self.general_text.parent, self.path / "checkpoints"]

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
