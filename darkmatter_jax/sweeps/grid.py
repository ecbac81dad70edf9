"""The cells of a sweep: a product of axes, or a table of points.

A column of floats is traced. A column of any other type is static: the function is traced for each of its values.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from darkmatter_jax.inputs.arrays import as_real, first_bad_entry, is_frame
from darkmatter_jax.inputs.checks import listing, require
from darkmatter_jax.runtime.pytrees import pytree, static


class Whole(int):
    """The value of a static axis of integers. Code that was written for a traced axis may call ``astype`` on it."""

    def astype(self, dtype: Any) -> Any:
        return np.asarray(int(self), dtype)[()]


class Section(NamedTuple):
    """The cells that share their values of the static axes."""

    values: dict[str, Any]
    cells: np.ndarray | None  # ascending, or None for all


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

    @property
    def static_columns(self) -> dict[str, np.ndarray]:
        return {name: column for name, column in zip(self.names, self.columns, strict=True) if column.dtype != float}

    def sections(self) -> list[Section]:
        """One section for each combination of static values, in the order of their first cells."""
        if not self.static_columns:
            return [Section({}, None)]
        codes = self._replaced({name: _codes(column) for name, column in self.static_columns.items()})
        points = codes.point(np.arange(self.cells))
        combinations = np.column_stack([points[name] for name in self.static_columns])
        _, firsts, labels = np.unique(combinations, axis=0, return_index=True, return_inverse=True)
        return [
            Section(
                {name: _plain(self.point(first)[name]) for name in self.static_columns},
                np.flatnonzero(labels == labels[first]),
            )
            for first in sorted(firsts)
        ]

    def tracing(self, names: Collection[str]) -> Grid:
        """The same grid with these columns as floats."""
        return self._replaced({name: self.static_columns[name].astype(float) for name in names})

    def for_compiled_code(self) -> Grid:
        """The same grid with zeros in place of the static values, which are part of the code."""
        return self._replaced({name: np.zeros(len(column)) for name, column in self.static_columns.items()})

    def _replaced(self, columns: dict[str, np.ndarray]) -> Grid:
        return Grid(tuple(map(columns.get, self.names, self.columns, strict=True)), self.names, self.is_product)

    def to_dict(self) -> dict[str, Any]:
        """The grid as plain lists."""
        columns = {name: column.tolist() for name, column in zip(self.names, self.columns, strict=True)}
        return {"kind": "product" if self.is_product else "table", "columns": columns}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Grid:
        columns = stored["columns"]
        arrays = (np.array(values, object if _has_text(values) else None) for values in columns.values())
        return cls(tuple(arrays), tuple(columns), stored["kind"] == "product")


def _codes(column: np.ndarray) -> np.ndarray:
    seen: dict[Any, int] = {}
    return np.array([seen.setdefault((type(value), value), len(seen)) for value in column.tolist()])


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return Whole(value) if type(value) is int else value


def _has_text(values: Any) -> bool:
    return np.asarray(values).dtype.kind in "OU" and any(isinstance(value, str) for value in np.ravel(values))


def _labels(name: str, values: Any) -> np.ndarray:
    labels = [label.item() if isinstance(label, np.generic) else label for label in np.array(values, object, ndmin=1)]
    for position, label in enumerate(labels):
        if not isinstance(label, str | int | float | None) or label != label:
            raise TypeError(f"The grid's {name!r} has {label!r} at position {position}. Give text or a number.")
    return np.array(labels, object)


def _column(name: str, values: Any) -> np.ndarray:
    if _has_text(values):
        return _labels(name, values)
    given = np.atleast_1d(values)
    if given.ndim == 1 and given.size and given.dtype.kind in "biu" and not np.ma.is_masked(values):
        return np.array(given, bool if given.dtype == bool else np.int64)
    real = np.atleast_1d(as_real(values, f"The grid's {name!r}"))
    require(real.size > 0, f"The grid is empty: {name!r} has no values. Give it at least one.")
    if (bad := first_bad_entry(np.where(np.isinf(real), 0, real))) is not None:
        raise ValueError(f"The grid's {name!r} has {bad[1]} at position {bad[0][0]}. Drop it.")
    return np.array(real)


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
