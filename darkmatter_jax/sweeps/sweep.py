"""Run a sweep, or load a finished one."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from darkmatter_jax.inputs.checks import (
    require,
    require_64_bit,
    require_count,
    require_flag,
    require_key,
    suggests_keywords,
)
from darkmatter_jax.runtime.loops import progress_bar
from darkmatter_jax.status import is_traced
from darkmatter_jax.sweeps.checkpoint import Checkpoint, Task
from darkmatter_jax.sweeps.grid import Grid, as_grid
from darkmatter_jax.sweeps.kernel import Kernel
from darkmatter_jax.sweeps.result import Sweep
from darkmatter_jax.sweeps.workers import completed, require_executor, workers

# A key takes a 32-bit number for the cell, and another for the replication.
_MOST = 2**32


def _allocate(outputs: Sequence[tuple[Sequence[int], Any]], lanes: int) -> list[np.ndarray]:
    import psutil  # slow to import

    needed = lanes * sum(np.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in outputs)
    if needed > (available := psutil.virtual_memory().available):
        raise ValueError(
            f"The results would take {needed / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB of memory is free. Return "
            "fewer numbers from the function, or use fewer cells or replications."
        )
    return [np.empty((lanes, *shape), dtype) for shape, dtype in outputs]


def _fill(arrays: list[np.ndarray], tasks: Iterable[tuple[int, int, list[np.ndarray]]]) -> list[tuple[int, int]]:
    """Copy stored tasks, which come in order and may overlap, and return the ranges of lanes still missing."""
    lanes, gaps, reached = len(arrays[0]), [], 0
    for start, stop, outputs in tasks:
        if start >= lanes:
            break
        for array, output in zip(arrays, outputs, strict=True):
            array[start:stop] = output[: lanes - start]
        gaps += [(reached, start)] if start > reached else []
        reached = max(reached, stop)
    return gaps + ([(reached, lanes)] if reached < lanes else [])


def _result(arrays: list[np.ndarray], layout: Any, structure: Any, grid: Grid, replications: int) -> Sweep:
    leaves = [
        np.moveaxis(
            array[: replications * grid.cells].reshape(replications, *grid.shape, *array.shape[1:]), 0, len(grid.shape)
        )
        for array in arrays
    ]

    def build(node: Any) -> Any:
        if isinstance(node, dict):
            return {name: build(child) for name, child in node.items()}
        return [build(child) for child in node] if isinstance(node, list) else leaves[node]

    tidy = build(layout)
    values = tidy if structure is None else jax.tree.unflatten(structure, leaves[: structure.num_leaves])
    return Sweep(values, tidy, grid, replications)


@suggests_keywords
def sweep(
    fn: Callable[[Array, dict[str, Any]], Any],
    grid: Any,
    *,
    key: Array,
    replications: int = 1,
    common_random_numbers: bool = False,
    chunk_size: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Any = None,
) -> Sweep:
    """Run ``fn(key, point)`` in every cell of a grid, many times, on every local core and device.

    Each call's key depends only on ``key``, the cell's position and the replication's number.

    Args:
        fn: A JAX function of a random key and a dict of the cell's values. It returns arrays, dicts of them or
            result objects. A fit that fails keeps its status and stops nothing.
        grid: A dict of axes, for their product; or a frame or a list of dicts, for a table of points.
        key: A JAX random key.
        replications: How many times to run each cell.
        common_random_numbers: Whether every cell gets the same keys, which makes a map over the grid smooth.
        chunk_size: How many runs make one task, the unit of saving. By default it adapts to their speed.
        checkpoint: A folder in which to save tasks as they end. The same call then resumes from it.
        executor: A ``concurrent.futures`` executor to run on, such as Dask's ``client.get_executor()``.
    """
    require_64_bit()
    require_executor(executor)
    if not callable(fn) or is_traced(key, grid):
        raise TypeError("Give `sweep` a function of (key, point), and call it outside jit, vmap and grad.")
    key = require_key(key)
    cells, replications = as_grid(grid), require_count("replications", replications, 1)
    chunk_size = None if chunk_size is None else require_count("chunk_size", chunk_size, 1)
    lanes = cells.cells * replications
    chunk_size = chunk_size and min(chunk_size, lanes)
    recipe = fn, cells, key, require_flag("common_random_numbers", common_random_numbers), chunk_size
    kernel = Kernel(*recipe)
    if replications > 1:
        kernel.require_random(Kernel(*recipe))
    arrays = _allocate(kernel.outputs, lanes)
    require(
        max(cells.cells, replications) <= _MOST, f"A sweep can have at most {_MOST:,} cells and as many replications."
    )

    store, gaps = None if checkpoint is None else Checkpoint(checkpoint), [(0, lanes)]
    if store is not None:
        require(
            not kernel.program.code.calls_python,
            "The function calls back into Python, so a checkpoint could not tell if it had changed. Write that part "
            "in JAX, or drop `checkpoint`.",
        )
        described = [{"shape": shape, "dtype": dtype.name} for shape, dtype in kernel.outputs]
        description = {"version": 1, "grid": cells.to_dict(), "arrays": described, "values": kernel.layout}
        store.claim(kernel.identity, description, replications)
        gaps = _fill(arrays, store.tasks())

    with (
        workers(kernel, executor, recipe) as pool,
        progress_bar(lanes, "run", done=lanes - sum(stop - start for start, stop in gaps)) as bar,
        contextlib.closing(completed(pool, gaps, kernel, chunk_size)) as tasks,
    ):
        for start, stop, outputs in tasks:
            if store is not None:
                store.save(Task(start, stop, outputs))
            for array, output in zip(arrays, outputs, strict=True):
                array[start:stop] = output
            bar.update(stop - start)
    return _result(arrays, kernel.layout, kernel.structure, cells, replications)


def load_sweep(checkpoint: str | os.PathLike[str]) -> Sweep:
    """Load the largest finished sweep in a checkpoint folder, without its function.

    Result objects come back as dicts of their main fields. To get the objects, repeat the call to ``sweep``.
    """
    store = Checkpoint(checkpoint)
    store.open()
    manifest = store.manifest
    grid = Grid.from_dict(manifest["grid"])
    replications = store.finished_replications(grid.cells)
    arrays = _allocate([(array["shape"], array["dtype"]) for array in manifest["arrays"]], replications * grid.cells)
    _fill(arrays, store.tasks())
    return _result(arrays, manifest["values"], None, grid, replications)
