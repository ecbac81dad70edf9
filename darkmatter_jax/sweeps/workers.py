"""Cut a sweep into short tasks, and run them on threads over the local cores and devices, or on any other workers."""

import collections
import contextlib
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, Protocol

from darkmatter_jax.runtime.devices import Device, Slots, local_devices
from darkmatter_jax.sweeps.checkpoint import Task
from darkmatter_jax.sweeps.kernel import Done, Kernel, Work
from darkmatter_jax.sweeps.remote import RemoteWorkers
from darkmatter_jax.sweeps.study import Study

_MOST_GROWTH = 64
# Tasks shrink towards the end, so that all workers finish together, but only to this share of their usual duration.
_SHORTEST = 0.05


class Workers(Protocol):
    """Somewhere to run tasks."""

    slots: int  # how many are known to run at once
    unit: int  # the length of the first
    seconds: float  # how long each should take

    def submit(self, start: int, stop: int, *, again: bool = False) -> Future[Any]:
        """Start a task. It gives a ``Done``, or None if it must be submitted ``again``."""
        ...

    def close(self) -> None: ...


class LocalWorkers:
    """Threads of this process."""

    # Long enough to hide a dispatch or a file, and short enough that an interruption loses little.
    seconds = 0.25

    def __init__(self, study: Study, lanes: int, chunk_size: int | None, threads: Executor | None) -> None:
        devices: list[Device] = local_devices()
        self._kernel = Kernel(study, Work(lanes, len(devices), chunk_size))
        self._places = Slots(devices, max(variant.program.code.largest_bytes for variant in study.variants))
        self.slots = self._places.count
        self.unit = self._kernel.unit(devices[0])
        self._own = ThreadPoolExecutor(self.slots)
        self._threads = threads or self._own

    def _run(self, start: int, stop: int) -> Done:
        with self._places.take() as device:
            return self._kernel.run(start, stop, device)

    def submit(self, start: int, stop: int, *, again: bool = False) -> Future[Any]:
        return self._threads.submit(self._run, start, stop)

    def close(self) -> None:
        # After Ctrl-C, a thread may be in a long compilation.
        self._own.shutdown(wait=False)


def require_executor(executor: Any) -> None:
    """Refuse at once what is no executor."""
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError("`executor` must be a concurrent.futures executor. For Dask, give client.get_executor().")


def workers(study: Study, lanes: int, chunk_size: int | None, executor: Executor | None) -> Any:
    """A context that gives the ``Workers`` for a study."""
    if executor is None or isinstance(executor, ThreadPoolExecutor):
        return contextlib.closing(LocalWorkers(study, lanes, chunk_size, executor))
    return contextlib.closing(RemoteWorkers(study, lanes, chunk_size, executor))


class _Pace:
    """Chooses the length of each task from how long the last one took."""

    def __init__(self, pool: Workers, lanes: int) -> None:
        self._pool = pool
        self._lanes = lanes
        self._unit = pool.unit
        self._usual = pool.unit
        self._least = pool.unit
        self._places: set[Any] = set()

    @property
    def slots(self) -> int:
        """An executor does not say how many workers it has, and a cluster can grow, so count them as they come."""
        return max(self._pool.slots, len(self._places))

    def length(self, left: int) -> int:
        share = max(left // (2 * self.slots), min(self._least, self._lanes // (2 * self.slots)), 1)
        return self._unit * -(-min(self._usual, share) // self._unit)

    def observe(self, lanes: int, done: Done) -> None:
        self._places.add(done.place)
        self._unit = done.unit
        lanes = max(lanes, done.unit)
        in_time = lanes * self._pool.seconds / done.seconds
        self._usual = max(int(min(in_time, _MOST_GROWTH * lanes, done.longest)), 1)
        self._least = int(_SHORTEST * in_time)


class _Piece(NamedTuple):
    lanes: range
    chunk: range  # the lanes that are saved together


def _pieces(gaps: list[range], chunk_size: int | None, pace: _Pace) -> Iterator[_Piece]:
    """A long chunk is run in pieces, since compiled code cannot be interrupted."""
    left = sum(map(len, gaps))
    for gap in gaps:
        for offset in range(0, len(gap), chunk_size or len(gap)):
            chunk = gap[offset:][:chunk_size]
            rest = chunk
            while rest:
                lanes = rest[: pace.length(left)]
                rest = rest[len(lanes) :]
                left -= len(lanes)
                yield _Piece(lanes, chunk if chunk_size else lanes)


def completed(pool: Workers, gaps: list[range], chunk_size: int | None) -> Generator[tuple[Task, range]]:
    """Run the lanes in the gaps. Yield each task as it ends, with the chunk that it completes or an empty range."""
    pace = _Pace(pool, sum(map(len, gaps)))
    pieces = _pieces(gaps, chunk_size, pace)
    pending: dict[Future[Any], _Piece] = {}
    finished: collections.Counter[range] = collections.Counter()
    try:
        while True:
            while len(pending) < 2 * pace.slots and (piece := next(pieces, None)):
                pending[pool.submit(piece.lanes.start, piece.lanes.stop)] = piece
            if not pending:
                return
            # On Windows, a wait with no timeout does not see Ctrl-C.
            for future in wait(pending, timeout=1, return_when=FIRST_COMPLETED).done:
                lanes, chunk = piece = pending.pop(future)
                if (done := future.result()) is None:
                    pending[pool.submit(lanes.start, lanes.stop, again=True)] = piece
                    continue
                pace.observe(len(lanes), done)
                finished[chunk] += len(lanes)
                is_whole = finished[chunk] == len(chunk) and finished.pop(chunk)
                yield Task(lanes.start, lanes.stop, done.outputs), chunk if is_whole else range(0)
    finally:
        for future in pending:
            future.cancel()
