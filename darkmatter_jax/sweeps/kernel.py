"""The compiled work of a sweep: any run of consecutive lanes, from one compilation for each section of the grid.

Lane i is replication i // cells of cell i % cells. So more replications only add lanes at the end.
"""

import functools
import math
import sys
import threading
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.devices import Device, chunk_size, fitting, is_cpu, most_lanes, narrowing
from darkmatter_jax.runtime.jaxprs import largest_bytes
from darkmatter_jax.runtime.tracing import Program
from darkmatter_jax.sweeps.grid import Grid
from darkmatter_jax.sweeps.study import Study, Variant

_CAPACITY_BYTES = 2**21
# An accelerator's share of the work is cut into this many tasks, so that a checkpoint saves as it goes, unless that
# would leave fewer lanes at once than this.
_FEWEST_TASKS = 4
_NARROWEST = 256


class Work(NamedTuple):
    """The size of a whole sweep, and how it is shared."""

    lanes: int
    devices: int
    chunk_size: int | None

    def part(self, share: float) -> Work:
        """The work of a section that has this share of the cells."""
        return Work(math.ceil(self.lanes * share), self.devices, self.chunk_size and math.ceil(self.chunk_size * share))


class Done(NamedTuple):
    """A finished task, and what its device suggests for the next."""

    outputs: list[np.ndarray]
    seconds: float
    unit: int  # the lanes that take no longer than one
    longest: int
    place: Any  # tells threads apart


class _Inputs(NamedTuple):
    program: Program
    key: Array
    grid: Grid
    common: Any
    cells: Any


def _lanes(inputs: _Inputs, start: int, count: int, width: int, capacity: int) -> list[Array]:
    """The outputs of ``count`` lanes, in a numbering that has only the section's cells."""
    program, key, grid, common, cells = inputs

    def lane(index: Array) -> list[Array]:
        number = start + jnp.minimum(index, count - 1)
        replication, cell = jnp.divmod(number, grid.cells if cells is None else len(cells))
        cell = cell if cells is None else cells[cell]
        lane_key = jax.random.fold_in(jax.random.fold_in(key, jnp.where(common, 0, cell)), replication)
        return program([jax.random.key_data(lane_key), *grid.point(cell).values()])

    def advance(step: Array, outputs: list[Array]) -> list[Array]:
        first = step * width
        chunk = jax.vmap(lane)(first + jnp.arange(width)) if width > 1 else [leaf[None] for leaf in lane(first)]
        return [lax.dynamic_update_slice_in_dim(*pair, first, 0) for pair in zip(outputs, chunk, strict=True)]

    empty = [jnp.zeros((capacity, *shape), dtype) for shape, dtype in program.code.outputs]
    # The number of steps is a value and not a shape, so tasks of any length share this program.
    return lax.fori_loop(0, (count + width - 1) // width, advance, empty)


_run_lanes = compiled(_lanes, static=(3, 4), one_core=True)


def _power_of_two_below(number: float) -> int:
    """Widths are rounded so that sweeps of about one size share their compiled code."""
    return 1 << max(int(number).bit_length() - 1, 0)


def width_for(lane_bytes: int, work: Work, on_cpu: bool) -> int:
    """How many lanes to run at once, if the largest array of one takes ``lane_bytes``."""
    share = work.lanes / work.devices
    if on_cpu:
        width = min(chunk_size(lane_bytes), _power_of_two_below(share) if work.devices > 1 else sys.maxsize)
    else:
        width = min(most_lanes(lane_bytes), _power_of_two_below(max(share / _FEWEST_TASKS, min(share, _NARROWEST))))
    return min(width, work.chunk_size or width)


class _Runner:
    """One variant on one device."""

    def __init__(self, study: Study, variant: Variant, work: Work, device: Device) -> None:
        code = variant.program.code
        cells = variant.section.cells
        self._device = device
        self._inputs = jax.device_put(
            _Inputs(variant.program, study.key, study.traced_grid, study.common, cells), device
        )
        output_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in code.outputs)
        self._room = max(_CAPACITY_BYTES // max(output_bytes, 8), 1)
        # A CPU's width is set by its cache, far below its memory.
        self._fits = is_cpu(device)
        self.share = 1 if cells is None else len(cells) / study.grid.cells
        self.width = width_for(largest_bytes(code.jaxpr, is_cpu(device)), work.part(self.share), is_cpu(device))

    def capacity(self, width: int) -> int:
        """The most lanes in one call of the compiled code."""
        return width * -(-self._room // width)

    def run(self, start: int, stop: int) -> list[np.ndarray]:
        """The outputs of these lanes of the section."""
        if not self._fits:
            self.width = fitting(self._compile, self.width, self._device)
            self._fits = True
        return narrowing(functools.partial(self._run_at, start, stop), self.width)

    def _compile(self, width: int) -> Any:
        return _run_lanes.lower(self._inputs, 0, 1, width, self.capacity(width)).compile()  # pyright: ignore

    def _run_at(self, start: int, stop: int, width: int) -> list[np.ndarray]:
        self.width = min(self.width, width)
        capacity = self.capacity(width)
        pieces = []
        for first in range(start, stop, capacity):
            count = min(capacity, stop - first)
            outputs = _run_lanes(self._inputs, first, count, width, capacity)
            pieces.append([np.asarray(output)[:count] for output in outputs])
        return pieces[0] if len(pieces) == 1 else [np.concatenate(parts) for parts in zip(*pieces, strict=True)]


class Kernel:
    """Runs a study's lanes on any device."""

    def __init__(self, study: Study, work: Work) -> None:
        self._study = study
        self._work = work
        self._runners: dict[Device, list[_Runner]] = {}
        self._preparing = threading.Lock()

    def _on(self, device: Device) -> list[_Runner]:
        with self._preparing:
            if device not in self._runners:
                self._runners[device] = [
                    _Runner(self._study, variant, self._work, device) for variant in self._study.variants
                ]
        return self._runners[device]

    def unit(self, device: Device) -> int:
        """The fewest consecutive lanes that fill the width of some variant."""
        return min(math.ceil(runner.width / runner.share) for runner in self._on(device))

    def run(self, start: int, stop: int, device: Device) -> Done:
        """The outputs of these lanes."""
        began = time.perf_counter()
        runners = self._on(device)
        if self._study.variants[0].section.cells is None:
            outputs = runners[0].run(start, stop)
        else:
            outputs = self._run_sections(start, stop, runners)
        longest = min(runner.capacity(runner.width) for runner in runners)
        return Done(outputs, time.perf_counter() - began, self.unit(device), longest, threading.get_ident())

    def _run_sections(self, start: int, stop: int, runners: list[_Runner]) -> list[np.ndarray]:
        outputs = [np.zeros((stop - start, *shape), dtype) for shape, dtype in self._study.outputs]
        total = self._study.grid.cells
        for variant, runner in zip(self._study.variants, runners, strict=True):
            cells: Any = variant.section.cells
            # A section's lanes keep their order, so those of a task are consecutive in its own numbering.
            first, last = (lane // total * len(cells) + int(cells.searchsorted(lane % total)) for lane in (start, stop))
            if first < last:
                replications, ranks = np.divmod(np.arange(first, last), len(cells))
                found = runner.run(first, last)
                for position, output in zip(variant.outline.positions, found, strict=True):
                    outputs[position][replications * total + cells[ranks] - start] = output
        return outputs
