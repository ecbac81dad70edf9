"""Checks and phrases that the error messages share."""

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from darkmatter_jax.runtime.pytrees import is_key
from darkmatter_jax.status import is_traced, nan_unless

OVERFLOW = "The squares of the moments overflow. Rescale them."
# Options that other functions have, with what does their job in a function that has another.
_RIVALS = {
    "covariance": {"lags": "Here a filter handles serial correlation: see `lags`."},
    "lags": {"covariance": "Give covariance=dm.HAC(lags=...)."},
    "draws": {"replications": "Did you mean 'replications'?"},
    "fixed": {"model": "Name those parameters in dm.Model(fixed=...)."},
    "nuisance": {"model": "Name those parameters in dm.Model(nuisance=...)."},
}


def require_64_bit() -> None:
    """Refuse to compute in single precision, which loses every digit of a fragile model's measure."""
    if not jax.config.jax_enable_x64:  # pyright: ignore[reportAttributeAccessIssue]
        raise ValueError(
            "darkmatter_jax needs JAX's 64-bit mode, which has been turned off. "
            'Call jax.config.update("jax_enable_x64", True).'
        )


def listing(names: Iterable[Any], most: int = 12) -> str:
    """Quoted names, separated by commas."""
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


def unknown(kind: str, name: Any, choices: Iterable[Any]) -> ValueError:
    """The error for a name that is not among the choices, with the nearest one."""
    choices = list(choices)
    spellings = {str(choice).lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower(), spellings, n=1, cutoff=0.5)
    hint = f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""
    return ValueError(f"Unknown {kind} {name!r}.{hint} The choices are {listing(choices)}.")


def require_choice(kind: str, name: Any, choices: Iterable[Any]) -> None:
    """Refuse a name that is not among the choices."""
    if name not in list(choices):
        raise unknown(kind, name, choices)


def require_count(name: str, value: Any, least: int) -> int:
    """A whole number that sets a shape."""
    if is_traced(value):
        raise TypeError(f"`{name}` sets the shape of an array, so it cannot be traced. Mark it static in jax.jit.")
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf" or not (value >= least and value % 1 == 0):
        raise ValueError(f"`{name}` must be a whole number of at least {least}, but is {value!r}.")
    return int(value)


def require(holds: Any, message: str) -> None:
    """Raise if a condition is known to fail. A traced one is left to the lane's status."""
    if not is_traced(holds) and not np.all(holds):
        raise ValueError(message)


def require_rows(rows: int, moments: int, least: int) -> None:
    """Refuse a moment matrix that is too short."""
    if rows < least:
        raise ValueError(
            f"There are too few rows: {rows} for {moments} moments, where at least {least} are needed. Moments "
            "have one row per period and one column per moment: do not average or transpose them. Otherwise use "
            "more data or fewer moments."
        )


def dependent_columns(design: Any, names: Sequence[str], tolerance: float) -> list[str]:
    """The columns that take part in a linear dependence, to within ``tolerance`` once all have unit length."""
    design = np.asarray(design)
    if not names:
        return []
    lengths = np.linalg.norm(design, axis=0)
    square = np.linalg.qr(design / np.where(lengths > 0, lengths, 1), mode="r")
    _, singular, right = np.linalg.svd(square)
    singular = np.pad(singular, (0, len(names) - len(singular)))
    null = singular <= tolerance
    # An innocent column picks up a share about as large as the gap that the dependence leaves.
    shares, noise = np.linalg.norm(right[null], axis=0), 1e-8 + 100 * singular[null].max(initial=0)
    return [name for name, share in zip(names, shares, strict=True) if share > noise]


def require_flag(name: str, value: Any) -> bool:
    """True or False, and not merely something truthy such as the text "no"."""
    if is_traced(value) or value not in (True, False):
        raise TypeError(f"`{name}` must be True or False, but is {value!r}.")
    return bool(value)


def require_key(key: Any) -> jax.Array:
    """One JAX random key, in its typed form."""
    if getattr(key, "shape", None) != (() if is_key(key) else (2,)):
        raise TypeError("`key` must be one JAX random key. Make it with jax.random.key(seed).")
    return key if is_key(key) else jax.random.wrap_key_data(key)


def require_level(level: Any) -> Any:
    """A probability strictly between 0 and 1. A traced one outside that range becomes NaN."""
    valid = (level > 0) & (level < 1)
    require(valid, f"`level` must lie strictly between 0 and 1, but is {level}. Give 0.95 for 95%.")
    return nan_unless(valid, level) if is_traced(level) else level


def suggests_keywords[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make an unknown keyword argument name the nearest one, or ours for another package's."""
    # A signature would evaluate the annotations, and so import every lazy module that they name.
    keywords = [name for name in inspect.getargs(function.__code__).args if name != "self"]

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        for name in kwargs:
            if name not in keywords:
                hints = [hint for rival, hint in _RIVALS.get(name, {}).items() if rival in keywords]
                raise TypeError(
                    f"Unknown option {name!r}. {hints[0]}" if hints else str(unknown("option", name, keywords))
                )
        return function(*args, **kwargs)

    return checked


def with_unit_diagonal(matrix: np.ndarray) -> np.ndarray:
    """A square matrix without its units. Rows whose diagonal is not positive keep theirs."""
    scales = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    return matrix / scales / scales[:, None]
