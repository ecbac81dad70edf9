"""Which devices run the work, and how much of it they hold at once.

A direct call knows its devices. A trace does not, since the caller may compile it for any of them. So nothing that is
traced may ask here which platform it is on: it gives ``lax.platform_dependent`` a branch for each.
"""

import contextlib
import itertools
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from darkmatter_jax.runtime.allowance import cores, free_host_memory

Device = Any
"""A ``jax.Device``, which type checkers cannot see into."""

_CPU_CHUNK_BYTES = 2**18
_CPU_CHUNK_LANES = 64
# A pass over an array of this size takes far longer than its launch, and a few dozen of them fit on a small card.
_LARGEST_ARRAY_BYTES = 2**28
# About how many arrays of the largest size are alive at once.
_LIVE_ARRAYS = 8


def local_devices(*inputs: Any) -> list[Device]:
    """The devices for a direct call: those that its inputs are committed to, else JAX's default one, else all."""
    for leaf in jax.tree.leaves(inputs):
        if isinstance(leaf, jax.Array) and leaf.committed:
            return sorted(leaf.sharding.addressable_devices, key=lambda device: device.id)
    chosen = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=chosen) if chosen is None or isinstance(chosen, str) else [chosen]


def is_cpu(device: Device) -> bool:
    """Whether a device wants narrow batches that stay in its cache, and not wide ones."""
    return device.platform == "cpu"


def free_memory(device: Device) -> float:
    """How many more bytes a device can hold."""
    usage = device.memory_stats() or {}
    return usage["bytes_limit"] - usage["bytes_in_use"] if "bytes_limit" in usage else free_host_memory()


def chunk_size(lane_bytes: int) -> int:
    """How many lanes a CPU vectorises together, if the main array of one lane takes ``lane_bytes``."""
    return min(max(_CPU_CHUNK_BYTES // lane_bytes, 1), _CPU_CHUNK_LANES)


def most_lanes(lane_bytes: int) -> int:
    """How many lanes any device may hold together, if the largest array of one lane takes ``lane_bytes``."""
    return max(_LARGEST_ARRAY_BYTES // lane_bytes, 1)


class Slots:
    """A place for each host thread to run: one on each accelerator, or one for each core of a CPU."""

    def __init__(self, devices: Sequence[Device], lane_bytes: int) -> None:
        threads = cores() if is_cpu(devices[0]) else 1
        if threads > 1 and lane_bytes > _LARGEST_ARRAY_BYTES // _LIVE_ARRAYS:
            # The system kills a process that takes too much, so a CPU cannot try first and narrow afterwards.
            threads = min(threads, int(free_memory(devices[0]) // (_LIVE_ARRAYS * lane_bytes)))
        self.count = max(threads, len(devices))
        self._free: queue.SimpleQueue[Device] = queue.SimpleQueue()
        for device in itertools.islice(itertools.cycle(devices), self.count):
            self._free.put(device)

    @contextlib.contextmanager
    def take(self) -> Iterator[Device]:
        """The device that has waited longest for work."""
        device = self._free.get()
        try:
            yield device
        finally:
            self._free.put(device)


def fitting(compile_at: Callable[[int], Any], width: int, device: Device) -> int:
    """The width, reduced until the compiled program takes at most half of the device's free memory."""
    room = free_memory(device) / 2
    while width > 1 and (needed := getattr(compile_at(width).memory_analysis(), "temp_size_in_bytes", 0)) > room:
        width = max(min(width // 2, int(width * room / needed)), 1)
    return width


def narrowing[T](attempt: Callable[[int], T], width: int) -> T:
    """``attempt(width)``, with the width halved for as long as the device runs out of memory."""
    while True:
        try:
            return attempt(width)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # JAX raises either, depending on whether the program had run before.
            if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
                raise
            if width == 1:
                raise MemoryError(
                    "A single run does not fit in the device's memory. Make its arrays smaller, or use a larger device."
                ) from error
        width = -(-width // 2)
