"""Convert numbers as users hold them to float64, and locate the ones that are missing."""

import decimal
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from darkmatter_jax.status import is_traced


def is_frame(value: Any) -> bool:
    """Whether this is a pandas or polars data frame. Neither package is imported."""
    return hasattr(type(value), "columns") and hasattr(type(value), "dtypes")


def in_memory(value: Any, what: str) -> Any:
    """An Arrow table as a frame, an Arrow column as an array, and anything else as it is. Lazy frames are refused."""
    kind = type(value)
    if kind is np.ndarray:
        return value
    if hasattr(kind, "collect_schema") and not hasattr(kind, "shape"):
        raise TypeError(f"{what} is a lazy polars frame. Call .collect() on it first.")
    if hasattr(kind, "__dask_graph__") and hasattr(kind, "loc"):
        raise TypeError(f"{what} is a lazy Dask {kind.__name__}. Call .compute() on it first.")
    if kind.__module__.startswith("pyarrow") and hasattr(kind, "to_pandas"):
        return value.to_pandas() if hasattr(kind, "column_names") else np.asarray(value)
    return value


def frame_column(frame: Any, name: Any) -> Any:
    """The one column of a frame that has this name."""
    column = frame[name]
    if is_frame(column):
        raise ValueError(f"Column {name!r} appears more than once in the frame. Rename or drop the copies.")
    return column


def row_labels(value: Any) -> Any:
    """The index of a pandas object, or None."""
    return value.index if hasattr(type(value), "iloc") else None


def describe_row(position: int, labels: Any = None) -> str:
    """A row by its position, and by its label where that differs."""
    label = position if labels is None else labels[position]
    return f"row {position}" + ("" if str(label) == str(position) else f" (index {label})")


def _from_objects(values: np.ndarray, what: str, labels: Any) -> np.ndarray:
    converted = np.full(values.shape, np.nan)
    for index, value in np.ndenumerate(values):
        if isinstance(value, numbers.Real | decimal.Decimal | np.bool_):
            converted[index] = float(value)
        elif value is not None and type(value).__name__ != "NAType":
            kind = "text" if isinstance(value, str | bytes) else f"a {type(value).__name__}"
            where = f" in {describe_row(index[0], labels)}" if index else ""
            raise TypeError(f"{what} holds {kind}{where}: {str(value)!r}. Convert it to real numbers.")
    return converted


def as_real(value: Any, what: str) -> Any:
    """A float64 array in which missing values are NaN. ``what`` names the value in an error."""
    value = in_memory(value, what)
    if is_frame(value):
        return np.column_stack([as_real(frame_column(value, name), f"Column {name!r}") for name in value.columns])
    if isinstance(value, jax.Array) or (isinstance(value, list | tuple) and is_traced(value)):
        array = value if isinstance(value, jax.Array) else jnp.asarray(value)
        if jnp.iscomplexobj(array):
            raise TypeError(f"{what} holds complex numbers. Convert it to real numbers.")
        if array.dtype == np.float64 and not array.weak_type:
            return array
        # NumPy keeps a concrete value concrete, even inside a caller's jit.
        return (jnp if is_traced(array) else np).asarray(array, np.float64)
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, as_real(value.data, what))
    values = np.asarray(value)
    if values.dtype.kind in "biuf":
        return values.astype(np.float64, copy=False)
    if values.dtype.kind in "Mm":
        raise TypeError(f"{what} holds dates or durations. Convert it to real numbers.")
    return _from_objects(np.asarray(value, dtype=object), what, row_labels(value))


def first_bad_entry(values: Any) -> tuple[tuple[int, ...], str] | None:
    """The position of the first entry that is not finite, and a phrase for it."""
    values = np.asarray(values)
    finite = np.isfinite(values)
    if finite.all():
        return None
    position = tuple(map(int, np.unravel_index(np.argmin(finite), values.shape)))
    return position, "a missing value (NaN)" if np.isnan(values[position]) else "an infinite value"


def require_one_index(indexes: dict[str, Any]) -> None:
    """Refuse pandas columns of one length whose indexes differ, since they would be paired by position."""
    first: dict[int, str] = {}
    for title, labels in indexes.items():
        if labels is not None and not labels.equals(indexes[first.setdefault(len(labels), title)]):
            raise ValueError(
                f"{first[len(labels)]} and {title[0].lower()}{title[1:]} have different indexes, so the pairing of "
                "their rows is unclear. Join them in one frame, or call .to_numpy() on each to pair them by position."
            )
