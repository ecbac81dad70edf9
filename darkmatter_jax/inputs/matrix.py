"""Moment matrices that the user has already evaluated."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from darkmatter_jax.inputs.arrays import (
    as_real,
    describe_row,
    first_bad_entry,
    in_memory,
    is_frame,
    require_one_index,
    row_labels,
)
from darkmatter_jax.inputs.checks import require_64_bit
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.markers import marked_columns, marker_error
from darkmatter_jax.inputs.size import require_size
from darkmatter_jax.report.columns import element_names
from darkmatter_jax.status import is_traced


def _require_small_enough(g: Any) -> None:
    """Check the size of one matrix of a batch, as far as the shapes are known."""
    shapes = [getattr(part, "shape", ())[-2:] for part in (g.values() if isinstance(g, Mapping) else [g])]
    rows = max((shape[0] for shape in shapes if shape), default=0)
    require_size(rows=rows, moments=sum(math.prod(shape[1:]) for shape in shapes))


def _convert(g: Any) -> tuple[Any, tuple[str, ...]]:
    # Before conversion, which can copy, and again after it, since a list has no shape until then.
    _require_small_enough(g)
    if isinstance(g, Mapping):
        require_one_index({f"Moment {name!r}": row_labels(block) for name, block in g.items()})
        blocks = {name: as_real(block, f"Moment {name!r}") for name, block in g.items()}
        shapes = {name: block.shape for name, block in blocks.items()}
        if len({shape[:1] for shape in shapes.values()}) != 1 or any(len(s) not in (1, 2) for s in shapes.values()):
            raise ValueError(f"Named moments must be (n,) or (n, j) arrays with one n, but their shapes are {shapes}.")
        _require_small_enough(blocks)
        names = tuple(element for name, shape in shapes.items() for element in element_names(name, shape[1:]))
        return (jnp if is_traced(list(blocks.values())) else np).column_stack(list(blocks.values())), names
    matrix = as_real(g, "The moment matrix")
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.ndim == 0 or matrix.shape[-1] == 0:
        raise ValueError(f"The moment matrix has shape {matrix.shape}. Give one row per period, one column per moment.")
    _require_small_enough(matrix)
    return matrix, tuple(map(str, g.columns)) if is_frame(g) else tuple(element_names("moments", matrix.shape[-1:]))


def as_matrix(g: Any, *, ordered: bool = False) -> tuple[Any, tuple[str, ...]]:
    """An array, a frame or a dict of columns as a float64 array of shape (..., n, k), with the columns' names.

    One matrix is checked for markers and copied rows. A batch comes from a simulation, and is spared the cost.
    """
    require_64_bit()
    g = in_memory(g, "The moment matrix")
    matrix, names = _convert(g)
    if matrix.ndim != 2:
        return matrix, names
    if isinstance(g, Mapping) or is_frame(g) or row_labels(g) is not None:
        Sample(g, ordered=ordered)  # checks the dates
    if not is_traced(matrix):
        for (column,), rows in marked_columns(np.asarray(matrix)).items():
            where = describe_row(rows[0], next(iter(indexes_of(g)), None))
            raise marker_error(f"Column {names[column]!r}", np.asarray(matrix)[:, column], rows, where)
    return matrix, names


def as_series(g: Any) -> tuple[Any, tuple[str, ...]]:
    """As ``as_matrix``, for one matrix whose rows are in time order."""
    matrix, names = as_matrix(g, ordered=True)
    if matrix.ndim != 2:
        raise ValueError(f"The moment matrix has shape {matrix.shape}, not (n, k). Use jax.vmap for a batch.")
    return matrix, names


def indexes_of(g: Any) -> list[Any]:
    """The pandas indexes of a matrix, or of a dict's columns."""
    labels = map(row_labels, g.values() if isinstance(g, Mapping) else [g])
    return [index for index in labels if index is not None]


def require_finite_matrix(matrix: Any, names: tuple[str, ...], source: Any, lane: tuple[int, ...] = ()) -> None:
    """Name the first entry of an (n, k) matrix, made from ``source``, that is not finite."""
    if bad := first_bad_entry(matrix):
        (row, column), problem = bad
        where = describe_row(row, row_labels(source)) + (f" of matrix {list(lane)} in the batch" if lane else "")
        raise ValueError(f"Column {names[column]!r} has {problem} in {where}. Fill that value or drop the row.")
