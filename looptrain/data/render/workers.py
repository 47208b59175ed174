"""Rendering records on all cores, with the rows in their order.

A worker is a new Python process that gets the renderer, and then batches, through a pipe. `multiprocessing`
would either fork a process that has threads and a GPU, or run the user's main script again in each worker.
"""

import os
import pickle
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from threading import Lock
from typing import Literal

from looptrain.data.formats.records import ChatRecord, PassageRecord, Record, TextRecord, TokensRecord
from looptrain.data.read.row import size_of
from looptrain.data.render.renderer import PassageTokens, RenderedRow, Renderer
from looptrain.errors import InputError, LooptrainError

MOST_AUTO_WORKERS = 8  # the one process that reads the rows cannot keep more of them busy
_SECONDS_ALONE = 1.0  # a worker takes about this long to start, so `auto` starts none for less work
_BATCH_CHARACTERS = 200_000
_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as w; w.serve()"

Rendered = list[RenderedRow | PassageTokens]


def render_all(
    renderer: Renderer, records: Iterable[Record], workers: int | Literal["auto"]
) -> Generator[RenderedRow | PassageTokens, None, None]:
    """Yield the result of each record. Of several faults, the one that comes first in the data is raised."""
    count = min(_usable_cores(), MOST_AUTO_WORKERS) if workers == "auto" else workers
    batches, started = _batches(records), time.monotonic()
    for batch, _ in batches if count == 1 or workers == "auto" else ():
        yield from renderer.render(batch)
        if count > 1 and time.monotonic() - started > _SECONDS_ALONE:
            break
    yield from _in_workers(renderer, batches, count)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _batches(records: Iterable[Record]) -> Iterator[tuple[list[Record], int]]:
    """Yield batches with their sizes. If reading fails, the records before the fault are yielded first."""
    batch: list[Record] = []
    size = 0
    try:
        for record in records:
            batch.append(record)
            size += 100 + _characters(record)  # 100, so that empty rows fill a batch too
            if size >= _BATCH_CHARACTERS:
                yield batch, size
                batch, size = [], 0
    except InputError:
        yield batch, size
        raise
    if batch:
        yield batch, size


def _characters(record: Record) -> int:
    match record:
        case ChatRecord():
            sizes = [len(m["content"]) if len(m) == 2 else size_of(m) for m in record.messages]
            return sum(sizes) + sum(
                map(size_of, filter(None, (record.system, record.tools, record.documents)))
            )
        case TextRecord():
            return size_of(record.segments)
        case PassageRecord():
            return len(record.passage.text)
        case TokensRecord():
            return sum(len(ids) for ids, _ in record.sequences)
    return 0


def _in_workers(
    renderer: Renderer, batches: Iterator[tuple[list[Record], int]], count: int
) -> Iterator[RenderedRow | PassageTokens]:
    """A thread waits on each worker. So few characters are under way that a very long row runs alone."""
    pending: deque[tuple[Future[Rendered], int]] = deque()
    workers = [_Worker(renderer) for _ in range(count)]
    idle = SimpleQueue[_Worker]()
    for worker in workers:
        idle.put(worker)

    def render(batch: list[Record]) -> Rendered:
        worker = idle.get()
        try:
            return worker.render(batch)
        finally:
            idle.put(worker)

    threads, fault = ThreadPoolExecutor(count), None
    try:
        while True:
            try:
                batch, size = next(batches)
            except (StopIteration, InputError) as end:
                fault = end if isinstance(end, InputError) else None
                break
            pending.append((threads.submit(render, batch), size))
            while sum(size for _, size in pending) > 4 * count * _BATCH_CHARACTERS:
                yield from pending.popleft()[0].result()
        while pending:
            yield from pending.popleft()[0].result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()
        threads.shutdown()
    if fault:
        raise fault


class _Worker:
    """A process that starts with its first batch."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer, self._lock, self._is_stopped = renderer, Lock(), False
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, batch: list[Record]) -> Rendered:
        messages: list[object] = [batch]
        with self._lock:
            if self._is_stopped:
                return []
            if self._process is None:
                messages[:0] = [sys.path, self._renderer]
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _START],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,  # Ctrl-C is for the main process, which then stops the workers
                )
        process = self._process
        assert process.stdin and process.stdout
        try:
            for message in messages:
                process.stdin.write(pickle.dumps(message))
            process.stdin.flush()
            answer: Rendered | InputError = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            process.kill()
            raise LooptrainError(
                f"A process that tokenizes the data ended with code {process.wait()}. "
                "If memory ran out, lower data.workers. With 1, no such process is started."
            ) from None
        if isinstance(answer, InputError):
            raise answer
        return answer

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
        if self._process:
            with suppress(OSError), self._process:  # which closes its pipes, and waits for it
                self._process.kill()


def serve() -> None:
    """A worker's work: answer each batch, until the main process closes the pipe or dies."""
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), open(1, "wb", closefd=False) as answers:
        renderer = pickle.load(sys.stdin.buffer)
        while True:
            try:
                answer = renderer.render(pickle.load(sys.stdin.buffer))
            except InputError as error:
                answer = error
            answers.write(pickle.dumps(answer))
            answers.flush()
