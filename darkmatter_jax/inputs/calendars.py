"""Recognise dates in the forms that data files give them, and leave other numbers and text alone.

A reading of a column is one number a row that rises with time, and NaN for a missing date.
"""

import contextlib
import datetime
import numbers
import re
from typing import Any

import numpy as np
lazy import pandas

from darkmatter_jax.inputs.arrays import as_real

_FIRST_YEAR = 1600
_LAST_YEAR = 2200
_DATE_NAME = re.compile(r"(.*[ _])?(date|caldt|time|period|year|yr|quarter|qtr|month|ym|yq|yyyy\w*)s?", re.IGNORECASE)
# The share of a column that must be dates. A footnote or a typing error does not hide them.
_MOST = 0.9


def is_year(name: Any) -> bool:
    """Whether a column's name says that it holds years, which may then be any numbers."""
    return str(name).lower() == "year"


def may_be_date(value: Any, name: Any) -> bool:
    """A quick look at one entry, which spares most columns any further work."""
    if isinstance(value, str):
        return re.search(r"\d{4}", value) is not None
    if isinstance(value, float | numbers.Real):
        number = float(value)
        if not number >= _FIRST_YEAR:
            return is_year(name)
        return any(_FIRST_YEAR <= number / scale < _LAST_YEAR for scale in (1, 10, 100, 10_000))
    return isinstance(value, datetime.date | np.datetime64) or hasattr(value, "ordinal")


def may_be_row_numbers(times: np.ndarray, name: Any) -> bool:
    """Whether nothing but their size and spacing made these whole numbers pass for years."""
    if _DATE_NAME.fullmatch(str(name)):
        return False
    return bool(np.all((times >= _FIRST_YEAR) & (times < _LAST_YEAR) & (times % 1 == 0)))


def _has_calendar_steps(years: np.ndarray) -> bool:
    """Whether these distinct years are mostly a year, half a year, a quarter or a month apart."""
    gaps = np.diff(years)
    return any(np.mean(np.abs(gaps - 1 / periods) < 0.01) >= _MOST for periods in (1, 2, 4, 12))


def _from_code(codes: np.ndarray, periods: int, days: Any = 1) -> np.ndarray | None:
    """Years from codes such as 195909 or 19593, or None unless every one of them is a date."""
    year, period = np.divmod(codes, 100 if periods == 12 else 10)
    valid = (year >= _FIRST_YEAR) & (year < _LAST_YEAR) & np.isin(period, np.arange(periods) + 1)
    valid &= np.isin(days, np.arange(31) + 1)
    return year + (period - 1 + (days - 1) / 31) / periods if np.all(valid | np.isnan(codes)) else None


def _from_numbers(values: np.ndarray, name: Any) -> list[np.ndarray]:
    if is_year(name):
        return [values]
    known = values[~np.isnan(values)]
    if not len(known) or known.min() < _FIRST_YEAR or not np.isfinite(known.max()):
        return []
    distinct = np.unique(known)
    is_named = _DATE_NAME.fullmatch(str(name)) is not None
    # A few identifiers can look like the months of one year.
    if not is_named and len(distinct) <= 12:
        return []
    months, days = np.divmod(values, 100)
    codes: list[tuple[Any, ...]] = [(values, 12), (values, 4), (months, 12, days)]
    if known.max() < _LAST_YEAR:
        codes = [(np.round(100 * values, 6), 12), (np.round(10 * values, 6), 4)]  # 1959.09 and 1959.3
    for code in codes:
        if (years := _from_code(*code)) is not None:
            return [years]
    if known.max() >= _LAST_YEAR:
        return []
    # Whole numbers near 2000 may be row numbers or years of birth, unless they count off the rows one by one.
    steps = np.diff(known)
    is_whole = np.all(distinct % 1 == 0)
    is_sequence = not is_whole or np.all(steps < 0) or np.all(steps > 0)
    return [values] if is_named or (is_sequence and _has_calendar_steps(distinct)) else []


def _quarter(text: str) -> float:
    with contextlib.suppress(ValueError):
        return getattr(pandas.Period(text, "Q"), "ordinal", np.nan)
    return np.nan


def _from_text(values: Any, first: str, name: Any) -> list[np.ndarray]:
    rows, distinct = pandas.factorize(np.asarray(values, dtype=object))
    if re.fullmatch(r"[\d\s]+(\.\d*)?", first):
        codes = np.asarray(pandas.to_numeric(distinct, errors="coerce"), float)
        return _from_numbers(np.append(codes, np.nan)[rows], name)
    # Stata's 1959m9, and 1959:09 or 1959 Q3, are a separator away from what pandas reads.
    text = [re.sub(r"^(\d{4})(?:[ :]?[mM](?=\d)|[ :](?=[qQ\d]))", r"\1-", str(item).strip()) for item in distinct]
    if re.search(r"\d[ -]?[qQ]\d", first):
        quarters = np.array([*map(_quarter, text), np.nan])
        return [quarters[rows]] if np.mean(~np.isnan(quarters[:-1])) >= _MOST else []
    if pandas.isna(pandas.to_datetime(text[:3], errors="coerce", utc=True, format="mixed")).all():
        return []
    found = []
    for dayfirst in (False, True) if re.match(r"\d\d?\D\d", first) else (False,):
        times = pandas.to_datetime(text, errors="coerce", utc=True, format="mixed", dayfirst=dayfirst)
        if np.mean((times.year >= _FIRST_YEAR) & (times.year < _LAST_YEAR)) >= _MOST:
            found.append(np.append(_from_times(times), np.nan)[rows])
    return found


def _from_times(times: Any) -> np.ndarray:
    return np.where(times.isna(), np.nan, times.asi8)


def readings(column: Any, entry: Any, name: Any) -> list[np.ndarray]:
    """Each way to read a column as dates, given one entry that may be a date. Text like 01/04/1990 has two."""
    values = getattr(column, "array", column)
    if hasattr(values, "asi8"):
        return [_from_times(values)]
    if isinstance(entry, str):
        return _from_text(values, entry, name)
    if isinstance(entry, numbers.Real):
        try:
            return _from_numbers(np.asarray(as_real(column, "")), name)
        except TypeError:  # numbers mixed with other things
            return []
    if hasattr(entry, "ordinal"):
        return [np.array([np.nan if pandas.isna(item) else getattr(item, "ordinal", np.nan) for item in values])]
    return [_from_times(pandas.to_datetime(np.asarray(values), errors="coerce", utc=True))]
