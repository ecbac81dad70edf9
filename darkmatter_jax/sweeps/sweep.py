"""Run a sweep, or load a finished one."""

import contextlib
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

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
from darkmatter_jax.runtime.allowance import free_host_memory
from darkmatter_jax.runtime.progress import progress_bar
from darkmatter_jax.status import is_traced
from darkmatter_jax.sweeps.checkpoint import Checkpoint, Task
from darkmatter_jax.sweeps.grid import Grid, as_grid
from darkmatter_jax.sweeps.intervals import Intervals
from darkmatter_jax.sweeps.result import Sweep
from darkmatter_jax.sweeps.study import Function, Output, Study, study_of
from darkmatter_jax.sweeps.trees import Outline, merged, rebuilt
from darkmatter_jax.sweeps.workers import completed, require_executor, workers

# A key takes a 32-bit number for the cell, and another for the replication.
_MOST = 2**32


def _allocate(outputs: Sequence[Output], lanes: int) -> list[np.ndarray]:
    needed = lanes * sum(math.prod(shape) * dtype.itemsize for shape, dtype in outputs)
    if needed and needed > (available := free_host_memory()):
        raise ValueError(
            f"The results would take {needed / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB of memory is free. Return "
            "fewer numbers from the function, or use fewer cells or replications."
        )
    return [np.empty((lanes, *shape), dtype) for shape, dtype in outputs]


def _copy(task: Task, arrays: list[np.ndarray]) -> None:
    for array, output in zip(arrays, task.outputs, strict=True):
        array[task.start : task.stop] = output[: len(array) - task.start]


def _restore(tasks: Iterable[Task], arrays: list[np.ndarray]) -> list[range]:
    """Copy stored tasks, which come in order and may overlap, and return the lanes still missing."""
    lanes = len(arrays[0])
    gaps = []
    reached = 0
    for task in tasks:
        if task.start >= lanes:
            break
        _copy(task, arrays)
        gaps.append(range(reached, task.start))
        reached = max(reached, task.stop)
    return [gap for gap in [*gaps, range(reached, lanes)] if gap]


def _result(arrays: list[np.ndarray], outlines: Sequence[Outline], grid: Grid, stored: Any = None) -> Sweep:
    """The sweep in these arrays of lanes. A loaded one brings its ``stored`` intervals."""
    replications = len(arrays[0]) // grid.cells
    by_cell = [array.reshape(replications, grid.cells, *array.shape[1:]).swapaxes(0, 1) for array in arrays]
    first = outlines[0]
    if all(outline == first for outline in outlines):
        leaves = [array.reshape(*grid.shape, *array.shape[1:]) for array in by_cell]
        values = first.output(leaves)
        tidy = rebuilt(first.layout, leaves.__getitem__)
        intervals = Intervals.of(values)
    else:
        # A result object describes one sample size and one estimator, so only its main fields can span several.
        tidied = []
        outputs = []
        for section, outline in zip(grid.sections(), outlines, strict=True):
            leaves = [array[section.cells] for array in by_cell]
            tidied.append((section.cells, rebuilt(outline.layout, leaves.__getitem__)))
            outputs.append((section.cells, outline.output(leaves)))
        values = tidy = merged(tidied, grid.shape)
        intervals = Intervals.of_sections(outputs, grid.shape)
    return Sweep(values, tidy, grid, replications, Intervals.from_arrays(stored) if stored else intervals)


def _claimed(folder: str | os.PathLike[str], study: Study, replications: int) -> Checkpoint:
    require(
        not study.calls_python,
        "The function calls back into Python, so a checkpoint could not tell if it had changed. Write that part "
        "in JAX, or drop `checkpoint`.",
    )
    layouts = [variant.outline.layout for variant in study.variants]
    description = {
        "version": 2 if study.grid.static_columns else 1,
        "grid": study.grid.to_dict(),
        "arrays": [{"shape": shape, "dtype": dtype.name} for shape, dtype in study.outputs],
        "values": layouts if study.grid.static_columns else layouts[0],
    }
    store = Checkpoint(folder)
    store.claim(study.identity, description, replications)
    return store


def _run(
    study: Study, arrays: list[np.ndarray], chunk_size: int | None, store: Checkpoint | None, executor: Any
) -> None:
    """Fill the arrays, first from the checkpoint."""
    lanes = len(arrays[0])
    if not (gaps := _restore(store.tasks() if store else [], arrays)):
        return
    with (
        workers(study, lanes, chunk_size, executor) as pool,
        progress_bar(lanes, "run", done=lanes - sum(map(len, gaps))) as bar,
        contextlib.closing(completed(pool, gaps, chunk_size)) as tasks,
    ):
        for task, chunk in tasks:
            _copy(task, arrays)
            if store and chunk:
                store.save(Task(chunk.start, chunk.stop, [array[chunk.start : chunk.stop] for array in arrays]))
            bar.update(task.stop - task.start)


@suggests_keywords
def sweep(
    fn: Function,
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
        grid: A dict of axes, for their product; or a frame or a list of dicts, for a table of points. An axis
            of text, or of integers that set a shape, costs one compilation for each value.
        key: A JAX random key.
        replications: How many times to run each cell.
        common_random_numbers: Whether every cell gets the same keys, which makes a map over the grid smooth.
        chunk_size: How many runs a checkpoint saves together. By default it adapts to their speed.
        checkpoint: A folder in which to save tasks as they end. The same call then resumes from it.
        executor: A ``concurrent.futures`` executor to run on, such as Dask's ``client.get_executor()``.

    Returns:
        A ``Sweep``, with the outputs as ``values``, as a frame and as a summary.

    Example:
        >>> mean = lambda key, point: jax.random.normal(key, (point["n"],)).mean()
        >>> dm.sweep(mean, {"n": [25, 100]}, key=jax.random.key(0), replications=50).values.shape
        (2, 50)
    """
    require_64_bit()
    require_executor(executor)
    if not callable(fn) or is_traced(key, grid):
        raise TypeError("Give `sweep` a function of (key, point), and call it outside jit, vmap and grad.")
    replications = require_count("replications", replications, 1)
    chunk_size = None if chunk_size is None else require_count("chunk_size", chunk_size, 1)
    study = study_of(fn, as_grid(grid), require_key(key), require_flag("common_random_numbers", common_random_numbers))
    outlines = [variant.outline for variant in study.variants]
    # Sections whose outputs cannot be put together are refused before any is run.
    _result(_allocate(study.outputs, 0), outlines, study.grid)
    if replications > 1:
        study.require_random()
    arrays = _allocate(study.outputs, study.grid.cells * replications)
    require(
        max(study.grid.cells, replications) <= _MOST,
        f"A sweep can have at most {_MOST:,} cells and as many replications.",
    )

    store = None if checkpoint is None else _claimed(checkpoint, study, replications)
    _run(study, arrays, chunk_size, store, executor)
    result = _result(arrays, outlines, study.grid)
    if store and result.intervals.scales and not store.intervals(replications):
        store.save_intervals(replications, result.intervals.to_arrays())
    return result


def load_sweep(checkpoint: str | os.PathLike[str]) -> Sweep:
    """Load the largest finished sweep in a checkpoint folder, without its function.

    Args:
        checkpoint: The folder that was given to ``sweep``.

    Returns:
        A ``Sweep`` in which result objects are dicts of their main fields. To get the objects, repeat the call to
        ``sweep``.
    """
    store = Checkpoint(checkpoint)
    store.open()
    manifest = store.manifest
    grid = Grid.from_dict(manifest["grid"])
    replications = store.finished_replications(grid.cells)
    outputs = [(array["shape"], np.dtype(array["dtype"])) for array in manifest["arrays"]]
    arrays = _allocate(outputs, replications * grid.cells)
    _restore(store.tasks(), arrays)
    layouts = manifest["values"] if manifest["version"] > 1 else [manifest["values"]]
    return _result(arrays, [Outline(layout) for layout in layouts], grid, store.intervals(replications))
