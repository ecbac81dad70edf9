"""The limited-information likelihood of a moment function."""

from typing import Any

from jax import Array

from darkmatter_jax.inputs.checks import suggests_keywords
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.moments.binding import BoundMoments, bind, require_finite_moments
from darkmatter_jax.moments.model import Moments
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.tilting.exponential import Solution, Tilt, solve
from darkmatter_jax.tilting.tilt import explain, first_unanswered


def _solve_at(moments: BoundMoments, values: Array) -> Solution:
    moments = moments.at(values)
    return solve(moments(moments.point).T)


_solve_at_one = compiled(_solve_at)


@suggests_keywords
def log_likelihood(moments: Moments, params: Params, data: Any, *, batched: bool = False) -> Array:
    """The limited-information log-likelihood ℓ: that of the exponential tilt of the moments at ``params``.

    It is at most 0, and −∞ where no reweighting of the sample satisfies the moments. Rows are treated as
    uncorrelated, so serially correlated moments must be filtered first.

    Args:
        moments: A moment function or a ``Model``.
        params: A dict of scalars and arrays, or one flat array.
        data: An array, a pytree of arrays, or a pandas or polars frame.
        batched: Whether the leading axis of the parameters runs over a batch of values. A scalar in a dict is
            shared by the batch. Only a few moment matrices exist at a time.

    Returns:
        One number, or one for each point of a batch.

    Example:
        >>> def mean(p, x):
        ...     return {"mean": x - p["mu"]}
        >>> round(float(dm.log_likelihood(mean, {"mu": 0.25}, np.array([0.0, 1.0]))), 4)  # ln 1.5 + ln 0.5
        -0.2877
    """
    bound, sample = bind(moments, params, data, batched=batched)
    shared, names = bound.at(None), bound.signature.moment_names
    if batched:
        solution = map_lanes(_solve_at, shared, bound.values, bound.signature.matrix_bytes)
    else:
        solution = _solve_at_one(shared, bound.values)

    result = Tilt(*solution, names=names)
    if (lane := first_unanswered(result)) is not None:
        where = f"parameter value {lane[0]} of the batch" if lane else "these parameters"
        raise explain(result, lane, require_finite_moments(bound.at(bound.values[lane]), sample, where), names)
    return result.log_likelihood
