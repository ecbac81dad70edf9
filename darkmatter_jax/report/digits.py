"""How many digits a number shows."""

import contextlib
import contextvars
import math
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

_MOST_DIGITS = 15


class _Rounding(NamedTuple):
    digits: int | None = None
    decimals: int | None = None
    keeps_zeros: bool = False


# A report writes numbers into its sentences and cells as it is built, so the choice must reach every call of `number`.
_rounding = contextvars.ContextVar("rounding", default=_Rounding())  # noqa: B039


@contextlib.contextmanager
def rounded_for_print(digits: int | None = None, decimals: int | None = None) -> Iterator[None]:
    """Make ``number`` keep trailing zeros, and show so many significant digits or decimal places if either is given."""
    if digits is not None and decimals is not None:
        raise ValueError("Give `digits`, for significant digits, or `decimals`, for decimal places, but not both.")
    for name, count, least in (("digits", digits, 1), ("decimals", decimals, 0)):
        if count is not None and not (isinstance(count, numbers.Integral) and least <= count <= _MOST_DIGITS):
            raise ValueError(f"`{name}` must be a whole number from {least} to {_MOST_DIGITS}, but is {count!r}.")
    token = _rounding.set(_Rounding(digits, decimals, keeps_zeros=True))
    try:
        yield
    finally:
        _rounding.reset(token)


def _digits_for(value: float, error: Any) -> int:
    if not 0 < error < abs(value):
        return 4
    return min(max(math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 2, 4), _MOST_DIGITS)


def number(value: Any, error: Any = 0.0) -> str:
    """Four significant digits, or as many as show two of the standard ``error``. Text and counts are kept whole."""
    if isinstance(value, str):
        return value
    if isinstance(value, numbers.Integral):
        return f"{value:,}"
    value = float(value)
    rounding = _rounding.get()
    if not math.isfinite(value):
        return str(value)
    if rounding.decimals is not None:
        return f"{value:z,.{rounding.decimals}f}"
    digits = rounding.digits or _digits_for(value, error)
    # From here on, rounding leaves at least four places, or more than `digits`, before the point.
    if min(1e3, 10**digits) <= abs(float(f"{value:.{digits}g}")) < 1e9:
        return f"{value:,.{max(digits - len(str(round(abs(value)))), 0)}f}"
    if rounding.keeps_zeros and value:
        return f"{value:#.{digits}g}".replace(".e", "e").removesuffix(".")
    return f"{value:.{digits}g}"


def probability(value: Any) -> str:
    """A p-value, which is never rounded to zero."""
    decimals = _rounding.get().decimals
    if decimals is not None and value < 0.5 * 10.0**-decimals:
        return f"< {number(10.0**-decimals)}"
    return number(value)
