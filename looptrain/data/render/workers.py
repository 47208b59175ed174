"""Rendering records on all cores, with the rows in their order.

loky starts the workers. `multiprocessing` would either fork a process that has threads and a GPU, or run the
user's main script again in each worker.
"""

import os
import pickle
import signal
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from threading import Thread
from typing import Literal

from loky import BrokenProcessPool, ProcessPoolExecutor, cpu_count

from looptrain.data.formats.records import Record
from looptrain.data.render.renderer import PassageTokens, Renderer
from looptrain.data.render.rows import RenderedRow
from looptrain.errors import InputError, LooptrainError

_MOST_AUTO_WORKERS = 8  # the one process that reads the rows cannot keep more of them busy
_SECONDS_ALONE = 1.0  # a worker takes about this long to start, so `auto` starts none for less work
_BATCH_BYTES = 200_000

Rendered = RenderedRow | PassageTokens
_Batch = list[bytes]  # pickled records, since pickling also gives their size
_renderer: Renderer  # set in each worker


def render_all(
    renderer: Renderer, records: Iterable[Record], workers: int | Literal["auto"]
) -> Generator[Rendered, None, None]:
    """Yield the result of each record. Of several errors, the one that comes first in the data is raised."""
    count = min(cpu_count(), _MOST_AUTO_WORKERS) if workers == "auto" else workers
    batches, started = _batches(records), time.monotonic()
    if count == 1 or workers == "auto":
        for batch in batches:
            yield from _render(batch, renderer)
            if count > 1 and time.monotonic() - started > _SECONDS_ALONE:
                break
        else:
            return
    one_thread = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
    pool = ProcessPoolExecutor(count, initializer=_start, initargs=(renderer, os.getpid()), env=one_thread)
    try:
        yield from _in_pool(pool, batches, most_bytes=4 * count * _BATCH_BYTES)
    except BrokenProcessPool:
        raise LooptrainError(
            "A process that tokenizes the data died. If memory ran out, lower data.workers. "
            "With 1, no such process is started."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def _batches(records: Iterable[Record]) -> Iterator[_Batch]:
    """Group records into batches. If reading fails, the records before the failure are yielded first."""
    batch: _Batch = []
    size = 0
    try:
        for record in records:
            batch.append(pickle.dumps(record))
            size += len(batch[-1])
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    except InputError:
        yield batch
        raise
    yield batch


def _in_pool(pool: ProcessPoolExecutor, batches: Iterator[_Batch], most_bytes: int) -> Iterator[Rendered]:
    """Render batches in the workers, with a cap on the data in flight, so a huge row is rendered alone."""
    pending: deque[tuple[Future[list[Rendered]], int]] = deque()
    read_error = None
    while True:
        try:
            batch = next(batches)
        except (StopIteration, InputError) as end:
            read_error = end if isinstance(end, InputError) else None
            break
        pending.append((pool.submit(_render, batch), sum(map(len, batch))))
        while sum(size for _, size in pending) > most_bytes:
            yield from pending.popleft()[0].result()
    for future, _ in pending:
        yield from future.result()
    if read_error:
        raise read_error


def _start(renderer: Renderer, parent: int) -> None:
    global _renderer
    _renderer = renderer
    for number in signal.SIGINT, signal.SIGTERM:  # the main process handles these, and then stops the workers
        signal.signal(number, signal.SIG_IGN)
    Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """End this worker when the main process dies, or it would wait forever."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _render(batch: _Batch, renderer: Renderer | None = None) -> list[Rendered]:
    return [(renderer or _renderer).render(pickle.loads(record)) for record in batch]
