"""Map a function over many lanes: in cache-sized chunks on every core of a CPU, in wide chunks on every GPU.

One ``vmap`` over a whole batch leaves the CPU's cache and makes every lane wait for the slowest. XLA also keeps a
loop on one core and one device, so a direct call hands pieces of the batch to host threads.
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from darkmatter_jax.runtime.compilation import compiled, is_direct
from darkmatter_jax.runtime.devices import (
    Device,
    Slots,
    chunk_size,
    is_cpu,
    local_devices,
    most_lanes,
    narrowing,
)
from darkmatter_jax.runtime.jaxprs import largest_bytes
from darkmatter_jax.status import is_traced

__all__ = ["chunk_size", "chunked_under_vmap", "map_in_chunks", "map_lanes"]


# On a CPU, enough work to hide the cost of a dispatch, and little enough to share out evenly.
_TASK_BYTES = 2**24
_SMALL_BATCH_BYTES = 2**20
_ALIGNMENT = 64


def _count(lanes: Any) -> int:
    return len(jax.tree.leaves(lanes)[0])


def _in_chunks_of(width: int, function: Callable[[Any], Any], lanes: Any) -> Any:
    count = _count(lanes)
    if width == 1:
        return lax.map(function, lanes)
    if count <= width:
        return jax.vmap(function)(lanes)
    chunks = -(-count // width)
    width = -(-count // chunks)

    def split(leaf: jax.Array) -> jax.Array:
        # Repeating the last lane is cheaper than compiling the function again for a remainder.
        filler = jnp.broadcast_to(leaf[-1:], (chunks * width - count, *leaf.shape[1:]))
        return jnp.concatenate([leaf, filler]).reshape(chunks, width, *leaf.shape[1:])

    results = lax.map(jax.vmap(function), jax.tree.map(split, lanes))
    return jax.tree.map(lambda leaf: leaf.reshape(chunks * width, *leaf.shape[2:])[:count], results)


def _map_traced_once(function: Callable[[Any], Any], lanes: Any, chunk: int, on_cpu: bool | None) -> Any:
    """Map a function whose trace JAX remembers, on a known kind of device or on either."""
    count = _count(lanes)
    lane = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), lanes)
    jaxpr = jax.make_jaxpr(function)(lane)
    narrow = min(chunk, count, most_lanes(largest_bytes(jaxpr, True)))
    wide = min(count, most_lanes(largest_bytes(jaxpr, False)))
    if on_cpu is not None or narrow == wide:
        return _in_chunks_of(narrow if on_cpu else wide, function, lanes)
    cpu, default = (functools.partial(_in_chunks_of, width, function) for width in (narrow, wide))
    return lax.platform_dependent(lanes, cpu=cpu, default=default)


def map_in_chunks(function: Callable[[Any], Any], lanes: Any, chunk: int) -> Any:
    """``vmap(function)(lanes)`` for use inside compiled code.

    A CPU takes at most ``chunk`` lanes at a time. An accelerator takes as many as the function's arrays leave room for.
    """
    count = _count(lanes)
    if count <= chunk:
        return _in_chunks_of(count, function, lanes)
    # The new lambda keeps JAX from remembering the function beyond this call.
    return _map_traced_once(jax.jit(lambda lane: function(lane)), lanes, chunk, None)


def chunked_under_vmap[T](function: Callable[[jax.Array], T]) -> Callable[[jax.Array], T]:
    """Make a caller's ``vmap`` of this function of one array run in chunks too."""
    chunked = custom_vmap(function)

    @chunked.def_vmap
    def rule(count: int, _: Any, lanes: jax.Array) -> tuple[T, Any]:
        results = map_in_chunks(function, lanes, chunk_size(lanes.dtype.itemsize * math.prod(lanes.shape[1:])))
        return results, jax.tree.map(lambda _: True, results)

    return chunked


def _map_shared(function: Callable[[Any, Any], Any], shared: Any, lanes: Any, chunk: int, on_cpu: bool | None) -> Any:
    # The checkpoint keeps a gradient from storing the intermediate arrays of every lane at once.
    of_lane = jax.checkpoint(functools.partial(function, shared), prevent_cse=False)
    return _map_traced_once(of_lane, lanes, chunk, on_cpu)


_run = compiled(_map_shared, static=(0, 3, 4))
_run_on_one_core = compiled(_map_shared, static=(0, 3, 4), one_core=True)


class _Staging(threading.local):
    """A thread's buffers. JAX reads aligned memory in place, and copies any other to fresh pages at far more cost."""

    def __init__(self) -> None:
        self._buffers: dict[int, np.ndarray] = {}

    def aligned(self, position: int, piece: Any) -> Any:
        if isinstance(piece, jax.Array) or (piece.flags.c_contiguous and piece.ctypes.data % _ALIGNMENT == 0):
            return piece
        if position not in self._buffers:
            memory = np.empty(piece.nbytes + _ALIGNMENT, np.uint8)
            memory = memory[-memory.ctypes.data % _ALIGNMENT :][: piece.nbytes]
            self._buffers[position] = memory.view(piece.dtype).reshape(piece.shape)
        self._buffers[position][...] = piece
        return self._buffers[position]


def _share_out(
    run: Callable[[Any, Any], Any], shared: Any, lanes: Any, devices: Sequence[Device], slots: Slots, length: int
) -> Any:
    """``run(shared, piece)`` for pieces of this length, joined.

    Only new threads touch an array, so the work is done now even inside a caller's jit, where it becomes a constant.
    """
    count = _count(lanes)
    on_cpu = is_cpu(devices[0])
    leaves, structure = jax.tree.flatten(lanes)
    leaves = [np.asarray(leaf) if on_cpu else leaf for leaf in leaves]
    staging = _Staging()
    shared_on = functools.cache(lambda device: jax.device_put(shared, device))

    def run_task(start: int) -> Any:
        # The last task overlaps the one before it, so that all have one shape.
        first = min(start, count - length)
        piece = [staging.aligned(position, leaf[first : first + length]) for position, leaf in enumerate(leaves)]
        with slots.take() as device:
            results = run(shared_on(device), structure.unflatten(jax.device_put(piece, device)))
            results = jax.tree.map(np.asarray, results) if on_cpu else jax.block_until_ready(results)
        return jax.tree.map(lambda leaf: leaf[start - first :], results)

    def join(*pieces: Any) -> Any:
        return np.concatenate(pieces) if on_cpu else jnp.concatenate(jax.device_put(pieces, devices[0]))

    with ThreadPoolExecutor(slots.count) as pool:
        pieces = list(pool.map(run_task, range(0, count, length)))
        return pool.submit(jax.tree.map, join, *pieces).result()


def map_lanes(function: Callable[[Any, Any], Any], shared: Any, lanes: Any, lane_bytes: int) -> Any:
    """``function(shared, lane)`` for each lane along the leading axis, directly or under any transformation.

    Compiled code is keyed on ``function``, so it must be defined once and read nothing but its arguments.
    """
    count = _count(lanes)
    chunk = chunk_size(lane_bytes)
    is_small = count <= chunk or count * lane_bytes < _SMALL_BATCH_BYTES
    if is_traced(shared, lanes) or (is_small and not is_direct()):
        return _run(function, shared, lanes, chunk, None)
    devices = local_devices(shared, lanes)
    on_cpu = is_cpu(devices[0])
    if is_small and on_cpu:
        return _run(function, shared, lanes, chunk, on_cpu)

    def run(shared: Any, piece: Any) -> Any:
        return _run_on_one_core(function, shared, piece, chunk, on_cpu)

    slots = Slots(devices[:1] if is_small else devices, lane_bytes)
    longest = max(_TASK_BYTES // lane_bytes, 1) if on_cpu else most_lanes(lane_bytes)
    tasks = slots.count * -(-count // (slots.count * longest))
    unit = chunk if on_cpu else 1
    length = min(unit * -(-count // (tasks * unit)), count)
    results = narrowing(functools.partial(_share_out, run, shared, lanes, devices, slots), length)
    # Results follow their inputs, as they do in JAX.
    return jax.device_put(results, None if devices[0] == local_devices()[0] else devices[0])
