"""The user's sample as a list of arrays, each converted and checked only if the moments read it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy import pandas

from darkmatter_jax.inputs.arrays import (
    as_real,
    describe_row,
    first_bad_entry,
    in_memory,
    is_frame,
    require_one_index,
    row_labels,
)
from darkmatter_jax.inputs.dates import Dates, find_dates, require_no_copies, require_time_order
from darkmatter_jax.inputs.markers import marked_columns, marker_error
from darkmatter_jax.runtime.pytrees import is_key
from darkmatter_jax.status import is_traced

_LONGEST_PLAIN_TUPLE = 8
_WHOLE = "The data"


def _is_column(value: Any) -> bool:
    """Whether this is an array, or a sequence of plain values that stands for one."""
    if type(value) in (list, tuple):
        # A short tuple more often packs settings or arrays together.
        nested = any(getattr(item, "shape", ()) or isinstance(item, Mapping) for item in value[:1])
        return not nested and (isinstance(value, list) or len(value) > _LONGEST_PLAIN_TUPLE)
    return hasattr(value, "shape") and not is_key(value) and not isinstance(value, np.generic)


def _inner_shape(items: Any) -> tuple[int, ...]:
    return np.shape(items[0]) if len(items) and isinstance(items[0], list | tuple) else ()


def _names_rows(labels: Any) -> bool:
    """Whether an index says something about its rows, as the row numbers left by sorting or dropping do not."""
    return labels.name is not None or labels.dtype.kind not in "iu"


class Sample:
    """A frame, an array or a pytree of them. Leaves that are not arrays reach the user's function as they are."""

    def __init__(self, data: Any, *, ordered: bool = True) -> None:
        self.shapes: list[tuple[int, ...]] = []
        self.loaded: dict[int, Any] = {}
        self.keys: list[Any] = []
        self.inner_frames: list[str] = []
        self._titles: list[str] = []
        self._fetchers: list[Callable[[], Any]] = []
        self._labels: dict[int, Any] = {}  # of the arrays that were read
        self._all_labels: list[Any] = []
        self._dates: list[Dates] = []
        self._ordered = ordered
        self.assemble: Callable[[Sequence[Any]], Any] = self._register(data, _WHOLE)
        for rows, dates in {len(dates): dates for dates in reversed(self._dates)}.items():
            require_no_copies(dates, functools.partial(self._columns_with, rows))

    def _add(self, title: str, shape: tuple[int, ...], fetch: Callable[[], Any]) -> int:
        self._titles.append(title)
        self.shapes.append(shape)
        self._fetchers.append(fetch)
        return len(self.shapes) - 1

    def _note_dates(self, table: Any) -> None:
        if (labels := row_labels(table)) is not None:
            self._all_labels.append(labels)
        found = find_dates(table)
        if self._ordered:
            require_time_order(found)
        self._dates += found[:1]

    def _register(self, node: Any, title: str) -> Callable[[Sequence[Any]], Any]:
        """Record the arrays below a node, and return what rebuilds it from their stand-ins."""
        node = in_memory(node, title)
        if is_frame(node):
            self._note_dates(node)
            self.keys += list(node.columns)
            self.inner_frames += [title.removeprefix("Column ")] if title != _WHOLE else []
            rows = (len(node),)
            at = {name: self._add(f"Column {name!r}", rows, lambda name=name: node[name]) for name in node.columns}
            return lambda arrays: {name: arrays[position] for name, position in at.items()}
        if isinstance(node, np.ndarray) and node.dtype.names:
            return self._register({name: node[name] for name in node.dtype.names}, title)
        if _is_column(node):
            self._note_dates(node)
            shape = node.shape if hasattr(node, "shape") else (len(node), *_inner_shape(node))
            position = self._add(title, shape, lambda: node)
            return lambda arrays: arrays[position]
        if isinstance(node, Mapping):
            columns = {name: in_memory(child, f"Column {name!r}") for name, child in node.items()}
            self._note_dates(columns)
            self.keys += list(node)
            parts = {name: self._register(child, f"Column {name!r}") for name, child in columns.items()}
            return lambda arrays: {name: part(arrays) for name, part in parts.items()}
        children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
        if jax.tree_util.treedef_is_leaf(structure):
            return lambda arrays: node.item() if isinstance(node, np.generic) else node
        items = [self._register(child, title + jax.tree_util.keystr(path)) for path, child in children]
        return lambda arrays: jax.tree.unflatten(structure, [item(arrays) for item in items])

    def _columns_with(self, rows: int) -> Iterator[Any]:
        """Every array and index of this length, read or not. A traced array could differ in every row."""
        for shape, fetch in zip(self.shapes, self._fetchers, strict=True):
            if shape[:1] == (rows,):
                yield np.arange(rows) if is_traced(column := fetch()) else column
        for labels in self._all_labels:
            if len(labels) == rows:
                yield from filter(_names_rows, map(labels.get_level_values, range(labels.nlevels)))

    def dates(self, rows: int) -> pandas.Index | None:
        """Labels for a moment matrix with so many rows: the pandas index, or else a column of dates, or else None.

        Lags cost the first rows, so a shorter matrix gets the last labels.
        """
        indexes = [*self._labels.values(), *self._all_labels]
        choices = [
            *filter(_names_rows, indexes),
            *(dates.labels() for dates in self._dates if not dates.first_step_back),
            *(labels for labels in indexes if not labels.equals(pandas.RangeIndex(len(labels)))),
        ]
        # An array that the moments never read, such as a longer series, says nothing of their rows.
        lengths = {self.shapes[position][:1] for position in self.loaded} or {(self.rows,)}
        usable = [labels for labels in choices if len(labels) >= rows and (len(labels),) in lengths]
        labels = min(usable, key=len, default=None)
        return None if labels is None else labels[len(labels) - rows :]

    @property
    def rows(self) -> int:
        """The length of the longest array."""
        return max((shape[0] for shape in self.shapes if shape), default=0)

    @property
    def indexes(self) -> list[Any]:
        """The pandas indexes of the columns that were read. Those of one length are equal, so one stands for all."""
        return list({len(labels): labels for labels in self._labels.values()}.values())

    def load(self, position: int) -> Any:
        """Array ``position`` as float64."""
        column = self._fetchers[position]()
        title = self._titles[position]
        if is_frame(column):
            raise ValueError(f"{title} appears more than once in the frame. Rename or drop the copies.")
        if (labels := row_labels(column)) is not None:
            self._labels[position] = labels
            require_one_index({self._titles[other]: known for other, known in self._labels.items()})
        self.loaded[position] = as_real(column, title)
        return self.loaded[position]

    def describe_row(self, row: int, rows: int) -> str:
        """A row of a moment matrix, with its index label if the matrix has kept every row."""
        return describe_row(row, next((labels for labels in self._labels.values() if len(labels) == rows), None))

    def require_finite(self, reads: Callable[[Any, tuple[int, ...]], bool], *, allow_missing: bool = False) -> Any:
        """Refuse missing values and their markers. A comparison in the moments could turn even NaN into a number.

        In a matrix, only columns for which ``reads(matrix, column)`` holds count. Traced vectors cannot be
        inspected, so the result says whether they are finite, or is None if there are none.
        """
        traced = []
        for position, values in sorted(self.loaded.items()):
            if is_traced(values):
                traced += [jnp.isfinite(values).all()] if values.ndim < 2 else []
                continue
            array = np.asarray(values)
            for column, rows in marked_columns(array).items():
                if not column or reads(values, column):
                    where = self._describe_entry(position, rows[0], column)
                    raise marker_error(self._titles[position], array[:, *column], rows, where)
            finite = np.isfinite(array)
            if allow_missing or finite.all():
                continue
            for column in map(tuple, np.argwhere(~finite.all(axis=0)).tolist()) if finite.ndim > 1 else [()]:
                if not column or reads(values, column):
                    raise self._missing(position, np.atleast_1d(values)[:, *column], column)
        return jnp.all(jnp.stack(traced)) if traced else None

    def _describe_entry(self, position: int, row: int, column: tuple[int, ...]) -> str:
        return describe_row(row, self._labels.get(position)) + "".join(f", column {index}" for index in column)

    def _missing(self, position: int, values: Any, column: tuple[int, ...]) -> ValueError:
        (row,), problem = first_bad_entry(values) or ((0,), "")
        where = self._describe_entry(position, row, column)
        return ValueError(
            f"{self._titles[position]} has {problem} in {where}; {np.sum(~np.isfinite(values))} of its {len(values)} "
            "rows are affected. Fill those values or drop the rows. For prices that start later than fundamentals, "
            "give dm.Model(restriction_rows=...)."
        )
