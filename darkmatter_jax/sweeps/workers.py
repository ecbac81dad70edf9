"""Where the tasks of a sweep run: threads over the local cores and devices, or the user's executor."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np

from darkmatter_jax.runtime.batching import cores
from darkmatter_jax.sweeps.kernel import Kernel

# Long enough to hide a dispatch or a file, and short enough that an interruption loses little.
_LOCAL_TASK_SECONDS, _REMOTE_TASK_SECONDS = 0.25, 2.0
_thread_numbers, _this_thread, _loading = itertools.count(), threading.local(), threading.Lock()


class Workers(NamedTuple):
    """How to start a task, how many can run at once, and how long each should take."""

    submit: Callable[..., Future[Any]]
    slots: int
    seconds: float


def _run_here(kernel: Kernel, start: int, stop: int) -> tuple[list[np.ndarray], float]:
    """Run a task on this thread's device."""
    if not hasattr(_this_thread, "number"):
        _this_thread.number = next(_thread_numbers)
    devices = jax.local_devices()
    return kernel.run(start, stop, devices[_this_thread.number % len(devices)])


@functools.lru_cache(maxsize=2)
def _unpack(payload: bytes) -> Kernel:
    *arguments, identity = cloudpickle.loads(payload)
    kernel = Kernel(*arguments)
    if kernel.identity != identity:
        raise RuntimeError(
            "The function does something else on a worker. Give workers the same versions of JAX and of your modules, "
            "and the same kind of device; a module's global that you changed here is not changed there."
        )
    return kernel


def _run_remotely(payload: bytes, start: int, stop: int) -> tuple[list[np.ndarray], float]:
    # A worker in single precision would draw other random numbers, with no error.
    jax.config.update("jax_enable_x64", True)
    with _loading:
        kernel = _unpack(payload)
    return _run_here(kernel, start, stop)


def require_executor(executor: Any) -> None:
    """Refuse at once an executor that could not work."""
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError("`executor` must be a concurrent.futures executor. For Dask, give client.get_executor().")
    if isinstance(executor, ProcessPoolExecutor) and executor._mp_context.get_start_method() == "fork":  # pyright: ignore
        raise ValueError(
            "A forked process would hang JAX. Leave `executor` out to use every core, or make the pool with "
            'mp_context=multiprocessing.get_context("spawn").'
        )


@contextlib.contextmanager
def workers(kernel: Kernel, executor: Any, recipe: tuple[Any, ...]) -> Iterator[Workers]:
    """The workers for a kernel. ``recipe`` holds the arguments that make the same kernel elsewhere."""
    if executor is None:
        slots = max(jax.local_device_count(), cores() if jax.default_backend() == "cpu" else 1)
        with ThreadPoolExecutor(slots) as pool:
            yield Workers(functools.partial(pool.submit, _run_here, kernel), slots, _LOCAL_TASK_SECONDS)
    elif isinstance(executor, ThreadPoolExecutor):
        yield Workers(functools.partial(executor.submit, _run_here, kernel), executor._max_workers, _LOCAL_TASK_SECONDS)
    else:
        payload = cloudpickle.dumps((*recipe, kernel.identity))
        # A cluster can grow while the sweep runs, so keep more tasks queued than it has threads now.
        threads = sum(executor._client.nthreads().values()) if hasattr(executor, "_client") else 0
        slots = getattr(executor, "_max_workers", max(threads, 32))
        yield Workers(functools.partial(executor.submit, _run_remotely, payload), slots, _REMOTE_TASK_SECONDS)


def completed(
    pool: Workers, gaps: list[tuple[int, int]], kernel: Kernel, length: int | None
) -> Generator[tuple[int, int, list[np.ndarray]]]:
    """Run the lanes in the gaps and yield each task as it ends. With no ``length``, tasks grow to a useful duration."""
    pending: dict[Future[Any], tuple[int, int]] = {}
    gaps, left, size = gaps[::-1], sum(stop - start for start, stop in gaps), length or kernel.width
    try:
        while gaps or pending:
            while gaps and len(pending) < 2 * pool.slots:
                start, end = gaps.pop()
                # Tasks shrink towards the end, so that all workers finish together.
                share = kernel.width * -(-min(size, left // (2 * pool.slots) + 1) // kernel.width)
                stop = min(start + (length or min(share, kernel.capacity)), end)
                gaps += [(stop, end)] if stop < end else []
                pending[pool.submit(start, stop)], left = (start, stop), left - (stop - start)
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                (start, stop), (outputs, seconds) = pending.pop(future), future.result()
                size = max(int((stop - start) * min(pool.seconds / seconds, 16)), kernel.width)
                yield start, stop, outputs
    finally:
        for future in pending:
            future.cancel()
