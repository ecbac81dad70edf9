"""Refuse rows that are out of time order, since lags and serial correlation would silently be wrong."""

import datetime
import re
from typing import Any

import numpy as np

from darkmatter_jax.inputs.arrays import is_frame, row_labels

_NUMERIC = ("float", "int", "uint", "bool")
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([ T][\d:.]+)?)?")
# Trading days are at most this many times further apart than at their closest.
_WIDEST_REGULAR_GAP = 15


def _as_times(column: Any) -> np.ndarray | None:
    """Dates, periods or ISO date strings as ordered integers; None for anything else."""
    if len(column) < 2 or str(getattr(column, "dtype", "")).lower().startswith(_NUMERIC):
        return None
    column = getattr(column, "array", column)
    if hasattr(column, "asi8"):
        return column.asi8
    first = column[0]
    if not (
        isinstance(first, datetime.date | np.datetime64) or (isinstance(first, str) and _ISO_DATE.fullmatch(first))
    ):
        return None
    try:
        return np.asarray(column).astype("datetime64[us]").astype(np.int64)
    except (ValueError, TypeError):
        return None


def _is_calendar(times: np.ndarray) -> bool:
    """Whether dates look like the time of each row, and not like an attribute such as a birth date."""
    gaps = np.diff(np.sort(times)).astype(float)
    return gaps.min() > 0 and (gaps.max() <= _WIDEST_REGULAR_GAP * gaps.min() or bool(np.all(times[1:] < times[:-1])))


def _first_step_back(times: np.ndarray) -> int:
    backwards = np.flatnonzero(times[1:] < times[:-1])
    return int(backwards[0]) + 1 if len(backwards) else 0


def require_time_order(data: Any) -> None:
    """Check the date index of a pandas object or, failing that, the date columns of a frame or dict."""
    labels, columns = row_labels(data), {}
    if labels is not None and labels.nlevels > 1:
        columns = {name: labels.get_level_values(level) for level, name in enumerate(labels.names)}
    elif labels is not None and (times := _as_times(labels)) is not None:
        if row := _first_step_back(times):
            raise ValueError(
                f"The date index is out of order: {labels[row]} in row {row} follows {labels[row - 1]}. "
                "Sort the rows oldest first with .sort_index(), and build any lagged columns after sorting."
            )
        return
    if is_frame(data):
        kinds = zip(data.columns, data.dtypes, strict=True)
        columns |= {name: data[name] for name, kind in kinds if not str(kind).lower().startswith(_NUMERIC)}
    elif isinstance(data, dict):
        columns = {name: column for name, column in data.items() if isinstance(column, list) or _is_vector(column)}

    dated = {name: _as_times(column) for name, column in columns.items() if not is_frame(column)}
    steps = {
        name: _first_step_back(times) for name, times in dated.items() if times is not None and _is_calendar(times)
    }
    if steps and all(steps.values()):
        name, row = next(iter(steps.items()))
        raise ValueError(
            f"The dates in column {name!r} are out of order at row {row}. Sort the rows by it, oldest first, and "
            "build any lagged columns after sorting. If it is not the time of each row, drop it."
        )


def _is_vector(value: Any) -> bool:
    return len(getattr(value, "shape", ())) == 1
