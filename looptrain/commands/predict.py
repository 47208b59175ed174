"""`looptrain predict RUN --data FILE --out FILE`: each row of a file, with the model's answer added."""

import hashlib
import json
import pickle
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from looptrain.config.load import build_config
from looptrain.config.schema import SourceSettings
from looptrain.data.formats.images import references_of
from looptrain.data.formats.records import Record
from looptrain.data.prompt_rows import PromptReader, find_prompt_files, names_its_prompt, rows_in
from looptrain.data.render.images import chats_of
from looptrain.data.report import counted
from looptrain.errors import InputError
from looptrain.inference.columns import Columns
from looptrain.inference.predictor import (
    Prediction,
    Predictor,
    classifies,
    decoding_for,
    toolbox_of,
    trained_sources,
)
from looptrain.rollouts.sampling import Sampling
from looptrain.runs.checkpoints.as_result import open_result
from looptrain.runs.outputs import owner_of, protected_files
from looptrain.runs.stored import StoredRun
from looptrain.runs.trusted_code import require_trusted
from looptrain.runtime.processes import destroy_process_group, inference_job
from looptrain.storage.files import entries_of, file_state, flush, sha256, write_text
from looptrain.storage.outputs import Output
from looptrain.storage.tables import table_writer
from looptrain.terminal import printable, progress, say, show, warn

_PromptRow = tuple[dict[str, Any], Record]  # a row's own columns, and its prompt


class _RowCopy:
    """A private copy of the input rows, in an unnamed temporary file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self.count, self.digest = 0, ""

    def fill(self, rows: Iterable[_PromptRow]) -> None:
        self._file, digest = TemporaryFile(dir=self._folder), hashlib.sha256()  # noqa: SIM115 - see `close`
        for columns, record in rows:
            pickle.dump((columns, record), self._file)
            images = [
                file_state(Path(each)) for chat in chats_of(record) for each in references_of(chat.messages)
            ]
            digest.update(ascii([columns, images]).encode())
            self.count += 1
        self.digest = digest.hexdigest()

    def __iter__(self) -> Iterator[_PromptRow]:
        """Read from the first row again. Only the newest iterator may be used."""
        if self._file:
            self._file.seek(0)
            yield from (pickle.load(self._file) for _ in range(self.count))

    def close(self) -> None:
        if self._file:
            self._file.close()


@dataclass(frozen=True)
class _Journal:
    """Lets a killed `predict` continue.

    Its first line is a hash of all that decides the predictions. Each other line is one round of rows.
    """

    path: Path

    def resume(self, key: str) -> int | None:
        """The number of rows that are done, or None if the journal was for other work and is discarded."""
        if not self.path.exists():
            write_text(self.path, f"{key}\n")
            return 0
        with self.path.open("r+b") as file:
            if file.readline().strip() == key.encode():
                done, end = 0, file.tell()
                for line in file:
                    try:
                        done, end = done + len(json.loads(line[: line.index(b"\n")])), end + len(line)
                    except ValueError:  # a kill cut it short
                        break
                file.truncate(end)
                return done
        write_text(self.path, f"{key}\n")
        return None

    def append(self, predictions: list[Prediction]) -> None:
        with self.path.open("a", encoding="utf-8", newline="\n") as file:
            file.write(json.dumps(predictions) + "\n")
        flush(self.path)

    def __iter__(self) -> Iterator[Prediction]:
        with self.path.open("rb") as file:
            file.readline()
            for line in file:
                yield from map(Prediction._make, json.loads(line))


def run(args: Namespace) -> int:
    out = Path(args.out).expanduser()
    table_writer(out)
    given = build_config({"model": {"name": "any"}, "data": {"path": args.data}}, args.settings).data
    stored = open_result(args.run, args.trust_code)
    stored.require_final()
    sampling = Sampling(args.temperature, args.top_k, args.top_p)
    decoding = decoding_for(stored, args.max_new_tokens, sampling, args.seed, args.schema)
    as_classes = classifies(stored, decoding, args.generate)
    require_trusted(stored, "model")
    if not names_its_prompt(given):
        require_trusted(stored, "data.transform")
    toolbox = toolbox_of(stored)
    script = (given.transform or "").rpartition(":")[0]
    schema_file = args.schema if isinstance(args.schema, str) else None
    protected = protected_files(out, {stored: stored.config}, args.data, script, schema_file)
    output = Output(out, owner_of("predict", [stored]), protected, args.overwrite)
    journal, rows = _Journal(out.with_name(f".{out.name}.journal")), _RowCopy(out.parent)

    # Rank 0 reads the rows once for all. A second read could find them in another order.
    def begin() -> tuple[int, int]:
        stack.enter_context(output.claimed())
        stack.callback(rows.close)
        reading = _copy_rows(args.data, given, stored, rows)
        done = journal.resume(
            _key(stored, reading, rows.digest, args.base, decoding, as_classes, toolbox and toolbox.digests)
        )
        if done is None:
            say(f"The unfinished {out} had another model, other rows or other settings, so it starts over.")
        elif done:
            say(f"Continuing after {done:,} rows.")
        return done or 0, rows.count

    def next_records() -> list[Record]:
        return [record for _, record in islice(unanswered, predictor.rows_at_once)]

    with inference_job() as processes, ExitStack() as stack:
        done, total = processes.on_main(begin)
        predictor = Predictor.load(stored, processes, args.base, toolbox, as_classes)
        unanswered = islice(rows, done, None)
        with progress("Predicting", total, " rows", done) as advance:
            while chunk := processes.on_main(next_records):
                predictions = predictor.predict(chunk, done, decoding, given.fetch_urls)
                if processes.is_main:
                    journal.append(predictions)
                done += len(chunk)
                advance(len(chunk))
        if processes.is_main:
            _refuse_if_none_answered(journal)
            columns = Columns.of(journal, decoding, stored.task, as_classes)
            _write(output, rows, journal, columns)
            for warning in columns.warnings:
                warn(warning)
            journal.path.unlink()
            say(f"Wrote {counted(total)}.")
            show(printable(str(out)))
    destroy_process_group()
    return 0


def _copy_rows(path: str, given: SourceSettings, stored: StoredRun, rows: _RowCopy) -> str:
    """Read every row, which also finds a damaged file before any work. Returns how they were read."""
    trained = trained_sources(stored)
    files = find_prompt_files(path, trained, given)
    before = _versions(files.paths)
    notices = [*files.notices, *(notice for open_file in files.openers for notice in open_file().notices)]
    for text in dict.fromkeys(notice.text for notice in notices):
        warn(text)
    has_title = any(notice.kind == "title" for notice in notices)
    reader = PromptReader(lambda: islice(rows_in(files), given.limit), trained, given, has_title)
    rows.fill(reader)
    if _versions(files.paths) != before:
        raise InputError(f"{path} changed while it was being read. Run the same command again.")
    return reader.key


def _versions(paths: Sequence[Path]) -> list[tuple[int, int]]:
    return [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, filter(Path.exists, paths))]


def _key(stored: StoredRun, *settings: Any) -> str:
    """A hash of the model and the settings. The model card is left out, since people edit it."""
    of_model = [path for path in entries_of(stored.final) if path.is_file() and path.name != "README.md"]
    return hashlib.sha256(repr([list(map(sha256, of_model)), settings]).encode()).hexdigest()


def _refuse_if_none_answered(journal: _Journal) -> None:
    if all(prediction.problem for prediction in journal):
        problem = next((prediction.problem for prediction in journal), "there are none.")
        journal.path.unlink()
        raise InputError(f"No row could be answered. The first is {problem}")


def _write(output: Output, rows: _RowCopy, journal: _Journal, new: Columns) -> None:
    renamed: dict[str, str] = {}  # by the new name

    def answered() -> Iterator[dict[str, Any]]:
        for (columns, _), prediction in zip(rows, journal, strict=True):
            added = new.row(prediction)
            for taken in added.keys() & columns.keys():
                free = next(name for n in count(1) if (name := f"{taken}_{n}") not in columns | added)
                columns = {free if name == taken else name: value for name, value in columns.items()}
                renamed[free] = taken
            yield columns | added

    with output.writing() as draft:
        table_writer(output.path)(draft, answered)
    for taken in sorted(set(renamed.values())):
        names = ", ".join(name for name in renamed if renamed[name] == taken)
        say(f"The rows had a column {taken} already. It is now {names}.")
