"""Disasters that last several years, measured from peak to trough as Barro and Ursúa (2008) do."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, suggests_keywords
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.status import is_traced


def _declines(growth: np.ndarray) -> Iterator[slice]:
    """The years from each peak to its trough. One year's rise is part of a decline if the next year sets a new low."""
    levels = np.append(0, np.cumsum(growth))
    peak = 0
    while peak < len(growth):
        trough = peak
        while trough < len(growth):
            if levels[trough + 1] < levels[trough]:
                trough += 1
            elif trough + 2 < len(levels) and levels[trough + 1] < levels[peak] and levels[trough + 2] < levels[trough]:
                trough += 2
            else:
                break
        if trough > peak:
            yield slice(peak, trough)
        peak = max(trough, peak + 1)


@suggests_keywords
def disaster_episodes(growth: Any, excess_return: Any = None, *, v0: float = 0.07) -> dict[str, np.ndarray]:
    """Annual data as ``RareDisaster`` reads them, with each disaster in one row, however many years it lasted.

    Args:
        growth: One country's annual log consumption growth, oldest year first, with no gaps.
        excess_return: The log excess return on equity in the same years.
        v0: The smallest fall in log consumption, from peak to trough, that is a disaster. Give the economy's.

    Returns:
        The columns ``disaster`` (0 or 1), ``growth`` and ``excess_return``, which are summed over a disaster's years;
        ``first``, the position of each row's first year in the input; and ``years``, how many it covers.

    Example:
        >>> dm.models.disaster_episodes([0.02, -0.05, -0.04, 0.03])["growth"].round(2).tolist()
        [0.02, -0.09, 0.03]
    """
    given = {"growth": growth} | ({} if excess_return is None else {"excess_return": excess_return})
    require(not is_traced(given, v0), "The number of rows depends on the data, so find episodes outside jit and sweep.")
    columns = {name: np.asarray(as_real(column, f"`{name}`")) for name, column in given.items()}
    shape = columns["growth"].shape
    require(
        len(shape) == 1 and shape[0] > 0 and all(column.shape == shape for column in columns.values()),
        "`growth` and `excess_return` must each have one number for every year.",
    )
    sample = Sample({name: column if hasattr(column, "shape") else columns[name] for name, column in given.items()})
    for position in range(len(sample.shapes)):
        sample.load(position)
    sample.require_finite(lambda *_: True)
    require(np.abs(columns["growth"]).max() < 2, "`growth` must be in logs, such as -0.05 for a fall of about 5%.")
    require(0 < v0 < np.inf, "`v0` must be positive, such as 0.07 for a fall of about 7%.")

    begins_row = np.ones(shape, bool)
    in_disaster = np.zeros(shape)
    for decline in _declines(columns["growth"]):
        if -columns["growth"][decline].sum() >= v0:
            begins_row[decline][1:] = False
            in_disaster[decline] = 1
    first = np.flatnonzero(begins_row)
    totals = {name: np.add.reduceat(column, first) for name, column in columns.items()}
    return {"disaster": in_disaster[first], **totals, "first": first, "years": np.diff(first, append=shape[0])}
