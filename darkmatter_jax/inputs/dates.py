"""Refuse rows that are out of time order, since lags and serial correlation would silently be wrong."""

import datetime
import re
from typing import Any

import numpy as np

from darkmatter_jax.inputs.arrays import as_real, is_frame, row_labels
from darkmatter_jax.status import is_traced

_NUMERIC = ("float", "int", "uint", "bool")
_CALENDAR_NAMES = ("year", "quarter", "month")
_DATE_TEXT = re.compile(r"\d{4}(-?Q[1-4]|[-/]\d\d?([-/]\d\d?.*)?)|\d\d?[-/.]\d\d?[-/.]\d{4}")
# Trading days are at most this many times further apart than at their closest.
_WIDEST_REGULAR_GAP = 15


def _is_numeric(dtype: Any) -> bool:
    return dtype.kind in "biuf" if isinstance(dtype, np.dtype) else str(dtype).lower().startswith(_NUMERIC)


def _readings(column: Any) -> list[np.ndarray]:
    """Each way to read a column as dates, with NaN for a missing one. Text like 01/04/1990 has two."""
    if _is_numeric(getattr(column, "dtype", "")):
        return []
    values = getattr(column, "array", column)
    if hasattr(values, "asi8"):
        return [np.where(values.isna(), np.nan, values.asi8)]
    dates = (datetime.date, np.datetime64)
    if not any(
        isinstance(item, dates) or (isinstance(item, str) and _DATE_TEXT.fullmatch(item)) for item in values[:2]
    ):
        return []
    import pandas  # slow to import, and most samples never get here

    text = isinstance(values[0], str) or isinstance(values[-1], str)
    if text and "Q" in f"{values[0]}{values[-1]}":
        # Only the order matters, so a quarter can stand in for a month.
        values = [re.sub("-?Q", "-0", str(item)) for item in values]
    parsed = (
        pandas.to_datetime(np.asarray(values), errors="coerce", utc=True, format="mixed", dayfirst=dayfirst)
        for dayfirst in (False, True)[: 1 + (text and not str(values[0])[:4].isdigit())]
    )
    return [reading for times in parsed for reading in _readings(times)]


def _step_back(times: np.ndarray, *, is_index: bool) -> int:
    """The first row that goes back in time, or 0 if the order is sound or these are not the times of the rows."""
    rows = np.flatnonzero(~np.isnan(times))
    steps = np.diff(times[rows])
    if not (steps < 0).any():
        return 0
    distinct, repeats = np.unique(times[rows], return_counts=True)
    is_panel, newest_first = len(distinct) < 0.9 * len(rows), bool((steps <= 0).all())
    if is_panel and not newest_first and (not is_index or (steps < 0).sum() < repeats.max()):
        return 0
    # A column of irregular dates may be an attribute, such as a date of birth.
    gaps = np.diff(distinct)
    is_time = is_index or newest_first or gaps.max() <= _WIDEST_REGULAR_GAP * gaps.min()
    return int(rows[np.argmax(steps < 0) + 1]) if is_time else 0


def _candidates(data: Any, labels: Any) -> dict[Any, Any]:
    """The columns and index levels that could hold dates."""
    columns = {} if labels is None else {name: labels.get_level_values(at) for at, name in enumerate(labels.names)}
    if is_frame(data):
        kinds = zip(data.columns, data.dtypes, strict=True)
        columns |= {
            name: data[name] for name, kind in kinds if not _is_numeric(kind) or str(name).lower() in _CALENDAR_NAMES
        }
    elif isinstance(data, dict):
        columns |= data
    return {
        name: column
        for name, column in columns.items()
        if (isinstance(column, list) or len(getattr(column, "shape", ())) == 1)
        and not is_traced(column[:1] if isinstance(column, list) else column)
        and len(column) > 1
    }


def require_time_order(data: Any) -> None:
    """Check the date index of a pandas object or, failing that, the date columns of a frame or dict."""
    labels = row_labels(data)
    if labels is None and not isinstance(data, dict) and not is_frame(data):
        return
    if labels is not None and labels.nlevels == 1 and len(labels) > 1 and (readings := _readings(labels)):
        if row := min(_step_back(times, is_index=True) for times in readings):
            raise ValueError(
                f"The date index is out of order at row {row} ({labels[row]}). Sort the rows oldest first, with "
                ".sort_index() once the index holds dates and not text, and build any lagged columns after sorting."
            )
        return

    columns = _candidates(data, labels)
    dated = {name: _readings(column) for name, column in columns.items()}
    numbers = {
        str(name).lower(): column for name, column in columns.items() if _is_numeric(getattr(column, "dtype", ""))
    }
    if "year" in numbers:
        year, *parts = (as_real(numbers[name], name) for name in _CALENDAR_NAMES if name in numbers)
        dated["year"] = [year + (parts[-1] / 13 if parts and len(parts[-1]) == len(year) else 0)]
    steps = {
        name: min(_step_back(times, is_index=False) for times in readings)
        for name, readings in dated.items()
        if readings
    }
    in_order = any(np.all(np.diff(times) > 0) for readings in dated.values() for times in readings)
    if not in_order and (wrong := [name for name, row in steps.items() if row]):
        raise ValueError(
            f"The dates in {wrong[0]!r} are out of order at row {steps[wrong[0]]}. Sort the rows by it, oldest first, "
            "and build any lagged columns after sorting. If it is not the time of each row, drop it."
        )
