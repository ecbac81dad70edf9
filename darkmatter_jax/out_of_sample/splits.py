"""Where to divide a sample, given as a count of rows, a share or a date, and how to name a run of its rows."""

import contextlib
import numbers
from typing import Any

import jax
import numpy as np
lazy import pandas

from darkmatter_jax.inputs.checks import require
from darkmatter_jax.status import is_traced


def span(labels: pandas.Index) -> str:
    """The first and the last of these labels, in words. Dates at midnight show no time."""
    first, last = labels[[0, -1]].to_flat_index().astype(str)
    return f"from {first} to {last}"


def _rows_before(date: Any, dates: pandas.Index) -> int:
    times = dates.get_level_values(0)
    if times.dtype.kind == "O" and not isinstance(times, pandas.PeriodIndex):
        # Text sorts by spelling and not by time, so only an equal label can be trusted.
        if len(equal := np.flatnonzero(times == date)):
            return int(equal[0])
        times = pandas.to_datetime(times, format="ISO8601")
    if not times.is_monotonic_increasing:
        raise ValueError("The dates are not in order.")
    if times.dtype.kind in "iuf":
        return int(np.sum(times < float(date)))
    if isinstance(date, str) and "Q" in date.upper():
        date = pandas.Period(date)
    start = date.start_time if isinstance(date, pandas.Period) else pandas.Timestamp(str(date))
    times = times.start_time if isinstance(times, pandas.PeriodIndex) else times
    zone = getattr(times, "tz", None) if start.tz is None else None
    return int(np.sum(times < (start.tz_localize(zone) if zone else start)))


def earlier_rows(split: Any, length: int, dates: pandas.Index | None) -> int:
    """How many of so many rows come before the split. A number beyond the last row is a date, such as a year."""
    if is_traced(split):
        raise TypeError("`split` sets the shape of an array, so it cannot be traced. Mark it static in jax.jit.")
    if isinstance(split, jax.Array | np.ndarray) and not split.ndim:
        split = split.item()
    rows = None
    if isinstance(split, numbers.Real) and (dates is None or not length < float(split)):
        split = float(split)
        rows = round(split * length) if 0 < split < 1 else int(split) if split.is_integer() else None
    elif dates is not None:
        with contextlib.suppress(TypeError, ValueError):
            rows = _rows_before(split, dates)
    dated = "The data has no dates" if dates is None else f"Or give a date, in order {span(dates)}"
    require(
        rows is not None and 0 < rows < length,
        f"`split` is {split!r}, which does not divide the {length} rows in two. Give the number of earlier rows, or "
        f"their share between 0 and 1. {dated}.",
    )
    return int(rows or 0)
