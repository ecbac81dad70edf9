"""Find the dates of a table's rows, and refuse rows that are out of order or repeated.

Either fault would silently spoil lags, serial correlation and the sample size.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
lazy import pandas

from darkmatter_jax.inputs.arrays import as_real, is_frame, row_labels
from darkmatter_jax.inputs.calendars import is_year, may_be_date, may_be_row_numbers, readings
from darkmatter_jax.status import is_traced

_PERIODS_IN_A_YEAR = {"month": 12, "quarter": 4}
# Trading days are at most this many times further apart than at their closest.
_WIDEST_REGULAR_GAP = 15
# With fewer values than this in every column, the rows of a panel can be equal by chance.
_FEWEST_VALUES = 20
# Dates come near the start of a matrix, and one too wide to accept must not be scanned first.
_MOST_MATRIX_COLUMNS = 100


@dataclasses.dataclass(frozen=True)
class Dates:
    """A column or an index that holds dates."""

    name: Any
    column: Any
    readings: list[np.ndarray]
    is_index: bool = False  # and so certainly the time of each row
    periods: int = 0  # in a year, if the column is the year and another gives the period

    def __len__(self) -> int:
        return len(self.readings[0])

    @property
    def rises(self) -> bool:
        """Whether each row is later than the one before."""
        return any(np.all(times[1:] > times[:-1]) for times in self.readings)

    @property
    def first_step_back(self) -> int:
        """The first row that goes back in time, or 0 if the order is sound or these are not the times of the rows."""
        return min(_step_back(times, is_index=self.is_index) for times in self.readings)

    def labels(self) -> pandas.Index:
        """The dates as the user wrote them, or as periods if they come in two columns."""
        if self.periods and not np.isnan(self.readings[0]).any():
            ordinals = self.readings[0].astype(int) - 1970 * self.periods
            return pandas.PeriodIndex.from_ordinals(ordinals, freq="M" if self.periods == 12 else "Q").rename("date")
        column = self.column if hasattr(self.column, "array") else np.asarray(self.column)
        return pandas.Index(column, name=self.name)


def _step_back(times: np.ndarray, *, is_index: bool) -> int:
    rows = np.flatnonzero(~np.isnan(times))
    steps = np.diff(times[rows])
    if not (steps < 0).any():
        return 0
    distinct, repeats = np.unique(times[rows], return_counts=True)
    is_panel = len(distinct) < 0.9 * len(rows)
    newest_first = bool((steps <= 0).all())
    if is_panel and not newest_first and (not is_index or (steps < 0).sum() < repeats.max()):
        return 0
    # A column of irregular dates may be an attribute, such as a date of birth.
    gaps = np.diff(distinct)
    is_time = is_index or newest_first or gaps.max() <= _WIDEST_REGULAR_GAP * gaps.min()
    return int(rows[np.argmax(steps < 0) + 1]) if is_time else 0


def _ends(column: Any) -> tuple[Any, ...]:
    """The first and last entries of a concrete column. Anything else has none."""
    if type(column) not in (list, tuple) and len(getattr(column, "shape", ())) != 1:
        return ()
    if isinstance(column, jax.Array):
        if is_traced(column) or not jax.numpy.issubdtype(column.dtype, np.number):
            return ()
        column = np.asarray(column)
    values = getattr(column, "array", column)
    return (values[0], values[-1]) if len(values) > 1 else ()


def _columns(table: Any) -> Iterator[tuple[Any, tuple[Any, ...], Callable[[], Any]]]:
    """The name and the end entries of each column, and a way to fetch it, since fetching all of a frame's is slow."""
    if (labels := row_labels(table)) is not None:
        for level in map(labels.get_level_values, range(labels.nlevels)):
            yield level.name, (level[0], level[-1]) if len(level) > 1 else (), lambda level=level: level
    if isinstance(table, Mapping):
        for name, column in table.items():
            yield name, _ends(column), lambda column=column: column
    elif is_frame(table) and len(table) > 1:
        by_position = getattr(table, "iloc", table)
        ends = (table.row(row) if labels is None else by_position[row].tolist() for row in (0, -1))
        for at, (name, *pair) in enumerate(zip(table.columns, *ends, strict=True)):
            yield name, tuple(pair), lambda at=at: by_position[:, at]
    elif type(table) is np.ndarray and table.ndim == 2 and len(table) > 1:
        first_row = table[0, :_MOST_MATRIX_COLUMNS]
        for at in np.flatnonzero(first_row > 1000).tolist() if table.dtype.kind in "iuf" else ():
            yield f"column {at}", _ends(table[:, at]), lambda at=at: table[:, at]


def _with_periods(year: Dates, parts: Mapping[str, Callable[[], Any]]) -> Dates:
    """The year joined to the month or the quarter, if another column gives it."""
    if np.any(year.readings[0] % 1 > 0) or np.any(np.abs(year.readings[0]) >= 10_000):
        return year
    for name, periods in _PERIODS_IN_A_YEAR.items():
        if name in parts and np.asarray(column := parts[name]()).dtype.kind in "iuf" and len(column) == len(year):
            period = np.asarray(as_real(column, name))
            if not np.any((period < 1) | (period > periods)):
                return Dates(year.name, year.column, [periods * year.readings[0] + period - 1], periods=periods)
    return year


def find_dates(table: Any) -> list[Dates]:
    """The date index of a pandas object or, failing that, the date columns of a frame, a dict or a matrix."""
    labels = row_labels(table)
    found = []
    parts = {}
    for name, ends, fetch in _columns(table):
        if ends and str(name).lower() in _PERIODS_IN_A_YEAR:
            parts[str(name).lower()] = fetch
        entry = next((entry for entry in ends if may_be_date(entry, name)), None)
        if entry is None or not (times := readings(column := fetch(), entry, name)):
            continue
        # Numbers in an index may be old row numbers, so a date column can overrule them.
        if column is labels and labels.dtype.kind not in "iuf":
            return [Dates(name, column, times, is_index=True)]
        found.append(Dates(name, column, times))
    found = [_with_periods(dates, parts) if is_year(dates.name) else dates for dates in found]
    if len(found) < 2:
        return found
    surer = [dates for dates in found if not may_be_row_numbers(dates.readings[0], dates.name)]
    return sorted(surer or found, key=lambda dates: not dates.rises)


def require_time_order(found: list[Dates]) -> None:
    """Refuse a table whose dates go back in time, unless one of its date columns rises throughout."""
    if any(dates.rises for dates in found):
        return
    for dates in found:
        if not (row := dates.first_step_back):
            continue
        if dates.is_index or dates.name is None:
            raise ValueError(
                f"The date index is out of order at row {row} ({dates.labels()[row]}). Sort the rows oldest first, "
                "with .sort_index() once the index holds dates and not text, and build any lags after sorting."
            )
        raise ValueError(
            f"The dates in {dates.name!r} are out of order at row {row} ({dates.labels()[row]}). Sort the rows by it, "
            "oldest first, and build any lagged columns after sorting. If it is not the time of each row, drop it."
        )


def _codes(values: np.ndarray) -> np.ndarray:
    """Whole numbers from zero that are equal where the values are."""
    return np.unique(values if values.dtype.kind in "biufmM" else values.astype(str), return_inverse=True)[1]


def _vectors(columns: Iterable[Any], rows: np.ndarray) -> Iterator[np.ndarray]:
    for column in columns:
        values = np.asarray(column, dtype=object if isinstance(column, list | tuple) else None)
        yield from values[rows].reshape(len(rows), -1).T


def _copy_numbers(times: np.ndarray, columns: Iterable[Any], rows: np.ndarray) -> tuple[np.ndarray, int] | None:
    """Numbers that are equal for equal rows, and the most values in any column. None if no two rows are equal."""
    groups = _codes(times[rows])
    most_values = 0
    for codes in map(_codes, _vectors(columns, rows)):
        groups = _codes(groups * len(rows) + codes)
        most_values = max(most_values, codes.max() + 1)
        if groups.max() + 1 == len(rows):
            return None
    return groups, most_values


def require_no_copies(dates: Dates, columns: Callable[[], Iterable[Any]]) -> None:
    """Refuse rows that are repeated whole under their date. ``columns()`` gives all that could tell two rows apart.

    Either every repeat of a date must be a copy, or every row must have one. Otherwise this is a panel.
    """
    if dates.rises:
        return
    times = dates.readings[0]
    ordered = np.sort(times)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    # The rows of one date clear nearly every panel.
    if not len(repeated) or not _copy_numbers(times, columns(), np.flatnonzero(times == repeated[0])):
        return
    rows = np.flatnonzero(~np.isnan(times))
    groups, most_values = _copy_numbers(times, columns(), rows) or (rows, 0)
    counts = np.bincount(groups)
    periods = len(rows) - len(repeated)
    all_have_copies = counts.min() > 1 and most_values >= max(_FEWEST_VALUES, periods + 1, len(counts) / 2)
    if periods > 1 and (len(counts) == periods or all_have_copies):
        first, second = rows[groups == groups[np.argmax(counts[groups] > 1)]][:2]
        raise ValueError(
            f"Rows {first} and {second} are the same in every column and have the same date, {dates.labels()[first]}. "
            f"{len(rows) - len(counts)} of the {len(times)} rows are such copies, as after a bad merge. Drop them, or "
            "add a column that tells the units of a panel apart."
        )
