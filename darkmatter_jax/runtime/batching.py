"""Map a function over many lanes: in cache-sized chunks on every core of a CPU, in large chunks on a GPU.

One ``vmap`` over a whole batch leaves the CPU's cache and makes every lane wait for the slowest. XLA also keeps a
loop on one core, so a direct call hands pieces of the batch to host threads.
"""

import functools
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.status import is_traced

T = TypeVar("T")

_CPU_CHUNK_BYTES = 2**18
_CPU_CHUNK_LANES = 64
_ACCELERATOR_CHUNK_BYTES = 2**28
# Enough work to hide the cost of a dispatch, and little enough to share out evenly.
_TASK_BYTES = 2**24
_SMALL_BATCH_BYTES = 2**20
_ALIGNMENT = 64


def chunk_size(lane_bytes: int) -> int:
    """How many lanes to vectorise together, if the main array of one lane takes ``lane_bytes``."""
    if jax.default_backend() == "cpu":
        return min(max(_CPU_CHUNK_BYTES // lane_bytes, 1), _CPU_CHUNK_LANES)
    return max(_ACCELERATOR_CHUNK_BYTES // lane_bytes, 1)


def _count(lanes: Any) -> int:
    return len(jax.tree.leaves(lanes)[0])


def map_in_chunks(function: Callable[[Any], Any], lanes: Any, chunk: int) -> Any:
    """``vmap(function)(lanes)``, at most ``chunk`` lanes at a time, for use inside compiled code."""
    count = _count(lanes)
    if count <= chunk and count != 1:
        return jax.vmap(function)(lanes)
    if chunk == 1 or count == 1:
        return lax.map(function, lanes)
    chunks = -(-count // chunk)
    chunk = -(-count // chunks)

    def split(leaf: jax.Array) -> jax.Array:
        # Repeating the last lane is cheaper than compiling the function again for a remainder.
        filler = jnp.broadcast_to(leaf[-1:], (chunks * chunk - count, *leaf.shape[1:]))
        return jnp.concatenate([leaf, filler]).reshape(chunks, chunk, *leaf.shape[1:])

    results = lax.map(jax.vmap(function), jax.tree.map(split, lanes))
    return jax.tree.map(lambda leaf: leaf.reshape(chunks * chunk, *leaf.shape[2:])[:count], results)


def chunked_under_vmap(function: Callable[[jax.Array], T]) -> Callable[[jax.Array], T]:
    """Make a caller's ``vmap`` of this function of one array run in chunks too."""
    chunked = custom_vmap(function)

    @chunked.def_vmap
    def rule(count: int, _: Any, lanes: jax.Array) -> tuple[T, Any]:
        results = map_in_chunks(function, lanes, chunk_size(lanes.dtype.itemsize * math.prod(lanes.shape[1:])))
        return results, jax.tree.map(lambda _: True, results)

    return chunked


def _map_shared(function: Callable[[Any, Any], Any], shared: Any, lanes: Any, chunk: int) -> Any:
    # The checkpoint keeps a gradient from storing the intermediate arrays of every lane at once.
    return map_in_chunks(jax.checkpoint(functools.partial(function, shared), prevent_cse=False), lanes, chunk)


_run = compiled(_map_shared, static=(0, 3))
_run_on_one_core = compiled(_map_shared, static=(0, 3), one_core=True)


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _aligned_like(array: np.ndarray) -> np.ndarray:
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][: array.nbytes].view(array.dtype).reshape(array.shape)


def _aligned(piece: np.ndarray, buffer: np.ndarray) -> np.ndarray:
    """JAX reads aligned memory in place. Anything else it copies to fresh pages, at many times the cost of this."""
    if piece.flags.c_contiguous and piece.ctypes.data % _ALIGNMENT == 0:
        return piece
    buffer[...] = piece
    return buffer


def map_lanes(function: Callable[[Any, Any], Any], shared: Any, lanes: Any, lane_bytes: int) -> Any:
    """``function(shared, lane)`` for each lane along the leading axis, directly or under any transformation.

    Compiled code is keyed on ``function``, so it must be defined once and read nothing but its arguments.
    """
    count, chunk = _count(lanes), chunk_size(lane_bytes)
    if (
        count <= chunk
        or count * lane_bytes < _SMALL_BATCH_BYTES
        or jax.default_backend() != "cpu"
        or is_traced(shared, lanes)
    ):
        return _run(function, shared, lanes, chunk)

    threads = cores()
    tasks = threads * -(-count * lane_bytes // (threads * _TASK_BYTES))
    task = min(chunk * -(-count // (tasks * chunk)), count)
    # Evaluated now even inside a caller's jit, where it becomes a constant.
    with jax.ensure_compile_time_eval():
        shared = jax.device_put(shared)
    lanes, scratch = jax.tree.map(np.asarray, lanes), threading.local()

    def run_task(start: int) -> Any:
        # The last task overlaps the one before it, so that all have one shape.
        first = min(start, count - task)
        if not hasattr(scratch, "buffers"):
            scratch.buffers = jax.tree.map(lambda leaf: _aligned_like(leaf[:task]), lanes)
        piece = jax.tree.map(lambda leaf, buffer: _aligned(leaf[first : first + task], buffer), lanes, scratch.buffers)
        results = _run_on_one_core(function, shared, piece, chunk)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[start - first :], results)

    with ThreadPoolExecutor(threads) as pool:
        pieces = list(pool.map(run_task, range(0, count, task)))
    return jax.device_put(jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces))
