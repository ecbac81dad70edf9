"""Chernoff information: how quickly each model tells two parameter values apart."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.bayes.posterior import pose_rows
from darkmatter_jax.bayes.target import Target, over_same_rows
from darkmatter_jax.covariance.autoregression import Lags, fit_autoregression, require_lags
from darkmatter_jax.estimators.gel import lags_for
from darkmatter_jax.estimators.iterated import profile
from darkmatter_jax.estimators.minimum import minimum
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import listing, require, suggests_keywords
from darkmatter_jax.inputs.parameters import Params, assign
from darkmatter_jax.moments.binding import require_finite_moments
from darkmatter_jax.moments.model import Model
from darkmatter_jax.moments.problem import Problem
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.numerics.bisection import bisect
from darkmatter_jax.numerics.implicit import implicit
from darkmatter_jax.numerics.linalg import is_definite, whitener
from darkmatter_jax.report import Printable, Report, Table, failure
from darkmatter_jax.runtime.compilation import compiled_with_static
from darkmatter_jax.status import EstimationError, Status, first_failure, has_failed, is_traced, nan_unless


class Chernoff(Printable):
    """The Chernoff information of one row between θ and θ + step, in each model.

    Attributes:
        baseline, full: The rates at which the error of the best test between the two values falls with each row.
        ratio: full / baseline. For a small step it tends to h'I_Q h / h'I_P h.
        status: ``Status.OK``, or why the numbers are NaN.
    """

    baseline: Array
    full: Array
    ratio: Array
    status: Array

    def detection_error(self, rows: Any) -> dict[str, Array]:
        """For each model, ½ exp(−rows × information): a bound on the mean of the two chances of choosing wrongly."""
        rows = as_real(rows, "`rows`")
        require(rows >= 0, "`rows` must not be negative.")
        return {name: jnp.exp(-rows * getattr(self, name)) / 2 for name in ("baseline", "full")}

    def report(self) -> Report:
        if self.status != Status.OK:
            return failure("Chernoff information", self.status)
        cells = [[name, rate, np.log(10) / rate] for name, rate in (("baseline", self.baseline), ("full", self.full))]
        table = Table(["model", "information per row", "rows for a 5% error bound"], cells)
        return Report("Chernoff information", [table, Table((), [["ratio", self.ratio]])])


def _overlap_deficit(share: Array, weights: Array, gaps: Array) -> Array:
    """1 − Σ w₁^(1 − α) w₂^α. The second term sums to zero, and keeps the digits of a small step."""
    return weights @ (share * jnp.expm1(gaps) - jnp.expm1(share * gaps))


def _information(target: Target, here: Array, there: Array) -> Array:
    """Between the tilted sample with log weights ``here`` and that at the point ``there``."""

    def slope(share: Array, inputs: tuple[Array, Array], _: None = None) -> Array:
        return jax.grad(_overlap_deficit)(share[0], *inputs)[None]

    def summit(inputs: tuple[Array, Array]) -> tuple[Array, None]:
        return bisect(lambda share: -slope(share, inputs), jnp.zeros(1), 1.0, rounds=31), None

    inputs = target.weights(here), target.log_weights(there) - here
    return -jnp.log1p(-_overlap_deficit(implicit(summit, slope, inputs)[0][0], *inputs))


def _objective(point: Array, _: Rows, extras: tuple[Target, Array]) -> Array:
    # Four times the information is on the scale of a log-likelihood.
    return 4 * _information(*extras, point)


@compiled_with_static(3)
def _chernoff(baseline: Problem[Rows], full: Problem[Rows], step: Array | np.ndarray, lags: Lags) -> Chernoff:
    filters = over_same_rows(
        *(fit_autoregression(each.source.moments(each.source.moments.point), lags) for each in (baseline, full))
    )
    alone, joint = Target(baseline, None, filters[0]), Target(full, None, filters[1])
    point, is_theta = full.source.moments.point, full.signature.is_theta
    here, series = joint.log_weights(point), joint.series(point)
    white = whitener(products := series @ series.T / joint.rows)

    there, search = point + step, jnp.int32(Status.OK)
    if not is_theta.all():
        # The step alone may leave the hull, so the nuisance parameters start where they minimise J.
        start, _ = profile(full, white @ joint.filter.gain, there, is_theta)
        there, outcome = minimum(_objective, full.holding(is_theta, there), (joint, here), start)
        search = outcome.status
    theta = point[is_theta]
    rates = _information(alone, alone.log_weights(theta), theta + step[is_theta]), _information(joint, here, there)
    status = first_failure(
        (~jnp.isfinite(series).all(), Status.NOT_FINITE),
        (~is_definite(products, white), Status.REDUNDANT_MOMENTS),
        (~step.any() | step[~is_theta].any(), Status.INVALID_INPUT),
        (~jnp.isfinite(rates[0] + rates[1]), Status.INFEASIBLE),
        (~(rates[0] > 0), Status.NOT_IDENTIFIED),
        (True, search),
    )
    slow, fast = nan_unless(status == Status.OK, rates)
    return Chernoff(slow, fast, fast / slow, status)


@suggests_keywords
def chernoff(model: Model, params: Params, data: Any, step: Any, lags: Lags | None = None) -> Chernoff:
    """The Chernoff information between the limited-information likelihoods at θ and θ + step, in both models.

    At θ + step, the nuisance parameters take the values that are hardest to detect.

    Args:
        model: The baseline and its restrictions.
        params: An estimate or a calibration that the data do not reject.
        data: An array, a pytree of arrays, or a pandas or polars frame, oldest row first.
        step: A dict of moves in the baseline's parameters, such as a multiple of a fragility's ``move``; or one flat
            array like ``params``.
        lags: As for ``gel``.

    Returns:
        The information in each model, and their ratio.
    """
    baseline, _ = pose_rows(model, params, data, restrictions=False)
    full, sample = pose_rows(model, params, data)
    signature = full.signature
    layout, moves = signature.layout, np.zeros(len(signature.layout.names))
    for name, move in (step if isinstance(step, Mapping) else {"params": step}).items():
        moves = assign(moves, layout, name, move, f"The step in {name!r}")
    if not is_traced(moves):
        outside = [name for at, name in enumerate(layout.names) if moves[at] and at not in baseline.signature.free]
        require(
            not outside,
            f"The step moves {listing(outside)}, which is nuisance or fixed. Move the baseline's parameters.",
        )
        require(moves.any(), "The step is zero. Move at least one of the baseline's parameters.")

    result = _chernoff(
        baseline, full, moves[np.array(signature.free)], require_lags(lags_for(lags, params), *signature.shape)
    )
    if has_failed(result):
        require_finite_moments(full.source.moments, sample)
        status = Status(int(result.status))
        advice = " Take a smaller `step`, from parameters that fit the data." if status == Status.INFEASIBLE else ""
        raise EstimationError(status.explanation + advice, result)
    return result


@suggests_keywords
def chernoff_ratio(model: Model, params: Params, data: Any, step: Any, lags: Lags | None = None) -> Array:
    """How many times faster the full model tells θ from θ + step than the baseline does. See ``chernoff``.

    Returns:
        The full model's Chernoff information over the baseline's.
    """
    return chernoff(model, params, data, step, lags).ratio
