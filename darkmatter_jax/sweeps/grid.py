"""The cells of a sweep: a product of axes, or a table of points."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from darkmatter_jax.inputs.arrays import as_real, first_bad_entry, is_frame
from darkmatter_jax.inputs.checks import listing, require
from darkmatter_jax.runtime.pytrees import pytree, static


@pytree
class Grid:
    """Named columns, each an axis of a product or else a column of one table."""

    columns: tuple[Any, ...]
    names: tuple[str, ...] = static()
    is_product: bool = static()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.columns if self.is_product else self.columns[:1]))

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    def point(self, cell: Any) -> dict[str, Any]:
        """The values in a cell, or in an array of cells. The last axis of a product varies fastest."""
        strides = [math.prod(self.shape[axis + 1 :]) if self.is_product else 1 for axis in range(len(self.names))]
        parts = zip(self.names, self.columns, strides, strict=True)
        return {name: column[cell // stride % len(column)] for name, column, stride in parts}

    def to_dict(self) -> dict[str, Any]:
        """The grid as plain lists."""
        columns = {name: column.tolist() for name, column in zip(self.names, self.columns, strict=True)}
        return {"kind": "product" if self.is_product else "table", "columns": columns}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Grid":
        return cls(
            tuple(map(np.array, stored["columns"].values())), tuple(stored["columns"]), stored["kind"] == "product"
        )


def _column(name: str, values: Any) -> np.ndarray:
    real = np.atleast_1d(as_real(values, f"The grid's {name!r}"))
    require(real.size > 0, f"The grid is empty: {name!r} has no values. Give it at least one.")
    if (bad := first_bad_entry(np.where(np.isinf(real), 0, real))) is not None:
        raise ValueError(f"The grid's {name!r} has {bad[1]} at position {bad[0][0]}. Drop it.")
    return real.copy()


def as_grid(grid: Any) -> Grid:
    """A dict of axes as a product; a frame, or a list of dicts, as a table."""
    is_product = isinstance(grid, Mapping)
    if is_frame(grid):
        grid = {name: grid[name] for name in grid.columns}
    elif isinstance(grid, list | tuple) and all(isinstance(point, Mapping) for point in grid):
        names = dict.fromkeys(name for point in grid for name in point)
        lacking = [name for name in names if not all(name in point for point in grid)]
        require(not lacking, f"Some points of the grid lack {listing(lacking)}. Give every point the same names.")
        grid = {name: [point[name] for point in grid] for name in names}
    elif not is_product:
        raise TypeError("`grid` must be a dict of axes, or a table of points: a frame or a list of dicts.")
    require(len(grid) > 0, 'The grid is empty. For replications alone, give one cell, such as {"unused": [0]}.')
    require(all(isinstance(name, str) for name in grid), "The grid's names must be text. Rename them.")
    return Grid(tuple(_column(name, values) for name, values in grid.items()), tuple(grid), is_product)
