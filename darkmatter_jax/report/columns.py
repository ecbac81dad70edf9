"""A batch of results as named columns with one row for each lane: for a frame, and for a summary in print."""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
lazy import pandas

from darkmatter_jax.report.layout import Table
from darkmatter_jax.status import Status

Columns = dict[str, np.ndarray]

_MOST_LANES_SHOWN = 5
_MOST_NUMBERS_SHOWN = 40


def element_names(name: Any, shape: tuple[int, ...]) -> list[str]:
    """``name`` for a scalar; ``name[0]``, ``name[1]`` and so on for an array."""
    indices = itertools.product(*map(range, shape))
    return [f"{name}[{','.join(map(str, index))}]" if index else str(name) for index in indices]


def named(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested dicts, lists and results, under names such as ``fit.params.mu``."""
    if hasattr(type(node), "tidy"):
        node = node.tidy()
    elif hasattr(type(node), "_asdict"):
        node = node._asdict()
    if isinstance(node, Mapping):
        for name, child in node.items():
            yield from named(child, f"{path}.{name}" if path else str(name))
    elif isinstance(node, list | tuple):
        for index, child in enumerate(node):
            yield from named(child, f"{path or 'value'}[{index}]")
    elif node is not None:
        yield path, node


def joined(table: dict[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """Add columns, marking any whose name is taken so that neither is lost."""
    for name, column in more.items():
        while name in table:
            name += "_"
        table[name] = column
    return table


def columns_of(tree: Any, axes: int) -> Columns:
    """Each element of each array in a tree, as a vector over the leading ``axes`` of that array."""
    columns: Columns = {}
    for path, leaf in named(tree):
        # A setting that the whole batch shares has no such axes.
        if hasattr(leaf, "shape") and len(leaf.shape) >= axes:
            names = element_names(path or "value", leaf.shape[axes:])
            flat = np.asarray(leaf).reshape(math.prod(leaf.shape[:axes]), len(names))
            joined(columns, dict(zip(names, flat.T, strict=True)))
    return columns


def is_status(name: str, values: np.ndarray) -> bool:
    """Whether a column, or the array behind several, holds codes of ``Status``."""
    if name.rpartition(".")[2].partition("[")[0] != "status" or values.dtype != np.int32:
        return False
    return bool(np.all((values >= 0) & (values <= max(Status))))


def frame_of(columns: Columns, index: Any = None) -> pandas.DataFrame:
    """The columns as a frame, with each status under its name."""
    labels = [status.name for status in Status]
    table = {
        name: pandas.Categorical.from_codes(column, labels) if is_status(name, column) else column  # pyright: ignore
        for name, column in columns.items()
    }
    return pandas.DataFrame(table, index)


def _range(column: np.ndarray) -> list[Any]:
    values = np.sort(column[~np.isnan(column)]).astype(float)
    return [values[0], np.median(values), values[-1]] if len(values) else [math.nan] * 3


def summary_of(columns: Columns, lanes: int) -> list[Table | str]:
    """Every lane of a small batch, or else the range of each number; and then the failures."""
    statuses = {name: column for name, column in columns.items() if is_status(name, column)}
    shown = [name for name in columns if name not in statuses]
    left_out = len(shown[_MOST_NUMBERS_SHOWN:])
    is_small = lanes <= _MOST_LANES_SHOWN
    headers = list(map(str, range(lanes))) if is_small else ["lowest", "median", "highest"]
    rows = [
        [name, *(columns[name].tolist() if is_small else _range(columns[name]))] for name in shown[:_MOST_NUMBERS_SHOWN]
    ]
    parts: list[Table | str] = [Table(["", *headers], rows)] if rows else []
    if left_out:
        parts.append(f"{left_out:,} more numbers are not shown.")

    first_failure = np.zeros(lanes, int)
    for codes in statuses.values():
        first_failure = np.where(first_failure == Status.OK, codes, first_failure)
    for code, count in sorted(collections.Counter(first_failure[first_failure != Status.OK].tolist()).items()):
        parts.append(f"{count:,} of the {lanes:,} failed ({Status(code).name}). {Status(code).explanation}")
    return parts
