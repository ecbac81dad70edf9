"""Run a study in other processes, through any ``concurrent.futures`` executor.

A task carries only the study's name, since its function may hold a large data set. A worker that lacks the study says
so. On Dask the study is then put on the scheduler, once, and each worker fetches it from there. On any other executor
the task is sent again with the study attached.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import socket
import sys
import tempfile
import threading
import uuid
import warnings
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any, NamedTuple
lazy import fcntl

import cloudpickle
import jax

from darkmatter_jax.runtime.allowance import cores
from darkmatter_jax.runtime.devices import Device, local_devices
from darkmatter_jax.sweeps.checkpoint import digest
from darkmatter_jax.sweeps.kernel import Done, Kernel, Work
from darkmatter_jax.sweeps.study import Study

_STUDIES_KEPT = 2
_studies: dict[str, Study] = {}
_loading = threading.Lock()


class _Greeting(NamedTuple):
    is_forked: bool
    threads: list[int]  # of each worker, if this is a Dask cluster


class _Parcel(NamedTuple):
    """A study's name, and perhaps the study itself or its name on Dask's scheduler."""

    name: str
    payload: bytes | None = None
    dataset: str | None = None


def _dask_client() -> Any:
    """The client of the Dask worker that runs this task, or None."""
    if (distributed := sys.modules.get("distributed")) is not None:
        with contextlib.suppress(ValueError):
            return distributed.get_worker() and distributed.get_client()
    return None


def _greet(_: str) -> _Greeting:
    """This touches nothing of JAX's, so it returns even in a forked process."""
    forks = "fork" in multiprocessing.get_all_start_methods()
    is_forked = forks and isinstance(multiprocessing.current_process(), multiprocessing.get_context("fork").Process)
    client = None if is_forked else _dask_client()
    return _Greeting(is_forked, [] if client is None else list(client.nthreads().values()))


def _publish(dataset: str, payload: bytes) -> None:
    _dask_client().publish_dataset(payload, name=dataset, override=True)


def _withdraw(dataset: str) -> None:
    _dask_client().unpublish_dataset(dataset)


def claim(names: list[str]) -> int:
    """The position of the first name that the fewest processes on this machine hold. It is held until this one ends."""
    try:
        for turn, (position, name) in ((turn, pair) for turn in itertools.count() for pair in enumerate(names)):
            label = digest([socket.gethostname(), os.getuid(), name, turn])[:16]
            lock = os.open(Path(tempfile.gettempdir(), f"darkmatter-{label}.lock"), os.O_CREAT | os.O_RDWR, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(lock)
            else:
                return position
    except ImportError, OSError:
        pass
    return os.getpid() % len(names)


@functools.cache
def own_device() -> Device:
    """This worker's device, which no other worker on the machine has while any is free."""
    # By default JAX takes three quarters of a GPU's memory as soon as it uses the card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    devices = local_devices()
    # Workers may see the same cards in different orders.
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    names = cards if len(cards) == len(devices) else [str(device.id) for device in devices]
    return devices[claim(names) if len(devices) > 1 else 0]


def _study(parcel: _Parcel) -> Study | None:
    if parcel.name not in _studies:
        if (payload := _dask_client().get_dataset(parcel.dataset) if parcel.dataset else parcel.payload) is None:
            return None
        study, identity = cloudpickle.loads(payload)
        if study.identity != identity:
            raise RuntimeError(
                "The function does something else on a worker. Give workers the same versions of JAX and of your "
                "modules; a module's global that you changed here is not changed there."
            )
        for name in list(_studies)[: 1 - _STUDIES_KEPT]:
            del _studies[name]
        _studies[parcel.name] = study
    return _studies[parcel.name]


_kernel = functools.lru_cache(maxsize=_STUDIES_KEPT)(Kernel)


def _run(parcel: _Parcel, work: Work, start: int, stop: int) -> Done | None:
    # A worker in single precision would draw other random numbers, with no error.
    jax.config.update("jax_enable_x64", True)
    with _loading:
        device = own_device()
        with jax.default_device(device):
            if (study := _study(parcel)) is None:
                return None
        kernel = _kernel(study, work)
    done = kernel.run(start, stop, device)
    return done._replace(place=(socket.gethostname(), os.getpid(), done.place))


class RemoteWorkers:
    """The workers behind an executor. Their devices may be of any kind, so each chooses its own width."""

    unit = 1
    # Long enough to hide the scheduler and the network.
    seconds = 2.0

    def __init__(self, study: Study, lanes: int, chunk_size: int | None, executor: Executor) -> None:
        # Dask takes two tasks with equal arguments for one.
        self._call = f"darkmatter-{uuid.uuid4().hex}"
        greeting = executor.submit(_greet, self._call).result()
        if greeting.is_forked:
            raise ValueError(
                "A forked process would hang JAX. Leave `executor` out to use every core, or make the pool with "
                'mp_context=multiprocessing.get_context("spawn").'
            )
        self._study = study
        self._executor = executor
        self._is_dask = bool(greeting.threads)
        self.slots = sum(greeting.threads) or cores()
        self._work = Work(lanes, len(greeting.threads) or 1, chunk_size)
        self._parcel = _Parcel(self._call if study.calls_python else digest(study.identity))

    @functools.cached_property
    def _payload(self) -> bytes:
        return cloudpickle.dumps((self._study, self._study.identity))

    def submit(self, start: int, stop: int, *, again: bool = False) -> Future[Any]:
        if again and self._is_dask and self._parcel.dataset is None:
            self._parcel = self._parcel._replace(dataset=self._call)
            with warnings.catch_warnings():
                # Dask warns against sending much data with every task.
                warnings.filterwarnings("ignore", "Sending large graph")
                self._executor.submit(_publish, self._call, self._payload).result()
        parcel = self._parcel._replace(payload=self._payload) if again and not self._is_dask else self._parcel
        return self._executor.submit(_run, parcel, self._work, start, stop)

    def close(self) -> None:
        if self._parcel.dataset is not None:
            # The cluster may be what failed, and its error is the one to show.
            with contextlib.suppress(Exception):
                self._executor.submit(_withdraw, self._call).result(timeout=self.seconds)
