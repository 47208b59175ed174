"""`looptrain predict RUN --data FILE --out FILE`: each row of a file, with the model's answer added."""

import hashlib
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

from filelock import Timeout

from looptrain.checkpoint.as_result import open_result
from looptrain.config.load import build_config
from looptrain.data.prompt_rows import PromptReader, find_prompt_files, rows_in
from looptrain.data.read.sources import SourceFiles
from looptrain.data.report import counted
from looptrain.errors import InputError
from looptrain.inference.journal import Journal
from looptrain.inference.predictor import Decoding, Predictor, prediction_warnings, trained_sources
from looptrain.inference.sampling import Sampling
from looptrain.runtime.processes import destroy_process_group, inference_job
from looptrain.runtime.run_folder import RunFolder
from looptrain.storage.files import entries_of, sha256
from looptrain.storage.locks import file_lock
from looptrain.storage.tables import refuse_unwritable, write_table
from looptrain.terminal import printable, progress, say, show, warn

_COLUMN = "prediction"


def run(args: Namespace) -> int:
    out = Path(args.out).expanduser()
    decoding = Decoding(args.max_new_tokens, Sampling(args.temperature, args.top_k, args.top_p), args.seed)
    given = build_config({"model": {"name": "any"}, "data": {"path": args.data}}, args.settings).data
    folder = open_result(args.run)
    folder.require_final()
    trained = trained_sources(folder)
    files = find_prompt_files(args.data, trained, given)
    refuse_unwritable(out, "--out", [*files.paths, *folder.data_paths()])
    notices = [*files.notices, *(notice for open_file in files.openers for notice in open_file().notices)]
    for text in dict.fromkeys(notice.text for notice in notices):
        warn(text)
    has_title = any(notice.kind == "title" for notice in notices)
    reader = PromptReader(lambda: islice(rows_in(files), given.limit), trained, given, has_title)
    total = sum(1 for _ in reader)  # which also finds a damaged file before any work is done

    journal = Journal(
        out.with_name(f".{out.name}.journal"), _key(folder, files, reader.key, args.base, decoding)
    )
    with inference_job() as processes, ExitStack() as lock:
        done = processes.on_main(lambda: _resume(journal, out, lock))
        predictor = Predictor.load(folder, processes, args.base)
        records = (record for _, record in islice(reader, done, None))
        with progress("Predicting", total, " rows", done) as advance:
            while chunk := list(islice(records, predictor.rows_at_once)):
                predictions = predictor.predict(chunk, done, decoding)
                if processes.is_main:
                    journal.append(predictions)
                done += len(chunk)
                advance(len(chunk))
        if processes.is_main:
            _refuse_if_none_answered(journal)
            _write(out, reader, journal)
            for warning in prediction_warnings(iter(journal), decoding.max_new_tokens):
                warn(warning)
            journal.path.unlink()
            say(f"Wrote {counted(total)}.")
            show(printable(str(out)))
    destroy_process_group()
    return 0


def _key(folder: RunFolder, files: SourceFiles, *settings: Any) -> str:
    """A hash of the model, the rows and the settings. The model card is left out, since people edit it."""
    of_model = [path for path in entries_of(folder.final) if path.is_file() and path.name != "README.md"]
    hashes = [sha256(path) for path in [*of_model, *files.paths]]
    return hashlib.sha256(repr([hashes, files.commit, settings]).encode()).hexdigest()


def _resume(journal: Journal, out: Path, stack: ExitStack) -> int:
    lock = journal.path.with_suffix(".lock")
    try:
        stack.enter_context(file_lock(lock, wait=False))
    except Timeout:
        raise InputError(f"Another command is writing {out}. Wait for it, or name another --out.") from None
    stack.callback(_remove, lock)
    done = journal.resume()
    if done is None:
        say(f"The unfinished {out} had another model, other rows or other settings, so it is begun anew.")
    elif done:
        say(f"Continuing after {done:,} rows.")
    return done or 0


def _remove(lock: Path) -> None:
    with suppress(OSError):  # Windows keeps a file that is open
        lock.unlink()


def _refuse_if_none_answered(journal: Journal) -> None:
    if all(prediction.problem for prediction in journal):
        problem = next((prediction.problem for prediction in journal), "there are none.")
        journal.path.unlink()
        raise InputError(f"No row could be answered. The first is {problem}")


def _write(out: Path, reader: PromptReader, journal: Journal) -> None:
    renamed: dict[str, None] = {}

    def rows() -> Iterator[dict[str, Any]]:
        for (columns, _), prediction in zip(reader, journal, strict=True):
            if _COLUMN in columns:
                free = next(name for n in count(1) if (name := f"{_COLUMN}_{n}") not in columns)
                columns = {free if name == _COLUMN else name: value for name, value in columns.items()}
                renamed[free] = None
            yield columns | {_COLUMN: prediction.text}

    write_table(out, rows)
    if renamed:
        warn(f"the rows had a column {_COLUMN} already. It is now {', '.join(renamed)}.")
