"""The user's sample as a list of arrays, each converted and checked only if the moments read it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from darkmatter_jax.inputs.arrays import as_real, describe_row, first_bad_entry, is_frame, require_one_index, row_labels
from darkmatter_jax.inputs.dates import require_time_order
from darkmatter_jax.runtime.pytrees import is_key
from darkmatter_jax.status import is_traced

_LONGEST_PLAIN_TUPLE = 8


def _is_column(value: Any) -> bool:
    """Whether this is an array, or a sequence of plain values that stands for one."""
    if type(value) in (list, tuple):
        # A short tuple more often packs settings or arrays together.
        nested = any(getattr(item, "shape", ()) or isinstance(item, Mapping) for item in value[:1])
        return not nested and (isinstance(value, list) or len(value) > _LONGEST_PLAIN_TUPLE)
    return hasattr(value, "shape") and not is_key(value) and not isinstance(value, np.generic)


def _inner_shape(items: Any) -> tuple[int, ...]:
    return np.shape(items[0]) if len(items) and isinstance(items[0], list | tuple) else ()


class Sample:
    """A frame, an array or a pytree of them. Leaves that are not arrays reach the user's function as they are."""

    def __init__(self, data: Any) -> None:
        self.shapes: list[tuple[int, ...]] = []
        self.loaded: dict[int, Any] = {}
        self._titles: list[str] = []
        self._fetchers: list[Callable[[], Any]] = []
        self._labels: dict[int, Any] = {}
        self.keys: list[Any] = []
        if hasattr(type(data), "collect_schema") and not hasattr(type(data), "shape"):
            raise TypeError("The data is a lazy polars frame. Call .collect() on it first.")
        self.assemble: Callable[[Sequence[Any]], Any] = self._register(data, "The data")

    def _add(self, title: str, shape: tuple[int, ...], fetch: Callable[[], Any]) -> int:
        self._titles.append(title)
        self.shapes.append(shape)
        self._fetchers.append(fetch)
        return len(self.shapes) - 1

    def _register(self, node: Any, title: str) -> Callable[[Sequence[Any]], Any]:
        """Record the arrays below a node, and return what rebuilds it from their stand-ins."""
        if is_frame(node):
            require_time_order(node)
            self.keys += list(node.columns)
            rows = (len(node),)
            at = {name: self._add(f"Column {name!r}", rows, lambda name=name: node[name]) for name in node.columns}
            return lambda arrays: {name: arrays[position] for name, position in at.items()}
        if isinstance(node, np.ndarray) and node.dtype.names:
            return self._register({name: node[name] for name in node.dtype.names}, title)
        if _is_column(node):
            require_time_order(node)
            shape = node.shape if hasattr(node, "shape") else (len(node), *_inner_shape(node))
            position = self._add(title, shape, lambda: node)
            return lambda arrays: arrays[position]
        if isinstance(node, Mapping):
            require_time_order(dict(node))
            self.keys += list(node)
            parts = {name: self._register(child, f"Column {name!r}") for name, child in node.items()}
            return lambda arrays: {name: part(arrays) for name, part in parts.items()}
        children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
        if jax.tree_util.treedef_is_leaf(structure):
            return lambda arrays: node.item() if isinstance(node, np.generic) else node
        items = [self._register(child, title + jax.tree_util.keystr(path)) for path, child in children]
        return lambda arrays: jax.tree.unflatten(structure, [item(arrays) for item in items])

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
        column, title = self._fetchers[position](), self._titles[position]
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

    def require_finite(self, reads: Callable[[Any, tuple[int, ...]], bool]) -> Any:
        """Refuse missing values, which a comparison in the moments could otherwise turn into a number.

        In a matrix, only columns for which ``reads(matrix, column)`` holds count. Traced vectors cannot be
        inspected, so the result says whether they are finite, or is None if there are none.
        """
        traced = []
        for position, values in sorted(self.loaded.items()):
            if is_traced(values):
                traced += [jnp.isfinite(values).all()] if values.ndim < 2 else []
                continue
            finite = np.isfinite(values)
            if finite.all():
                continue
            for column in map(tuple, np.argwhere(~finite.all(axis=0)).tolist()) if finite.ndim > 1 else [()]:
                if not column or reads(values, column):
                    raise self._missing(position, np.atleast_1d(values)[:, *column], column)
        return jnp.all(jnp.stack(traced)) if traced else None

    def _missing(self, position: int, values: Any, column: tuple[int, ...]) -> ValueError:
        (row,), problem = first_bad_entry(values) or ((0,), "")
        where = describe_row(row, self._labels.get(position)) + "".join(f", column {index}" for index in column)
        return ValueError(
            f"{self._titles[position]} has {problem} in {where}; {np.sum(~np.isfinite(values))} of its {len(values)} "
            "rows are affected. Fill those values or drop the rows."
        )
