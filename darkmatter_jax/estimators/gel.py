"""Generalised empirical likelihood: estimators that reweight the sample until the moments hold."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from darkmatter_jax.covariance import Robust
from darkmatter_jax.covariance.autoregression import Autoregression, Lags, fit_autoregression, require_lags
from darkmatter_jax.estimators.estimator import Estimator, run
from darkmatter_jax.estimators.fit import Fit, finished, weighted_sensitivity
from darkmatter_jax.estimators.gmm import OVERIDENTIFICATION, Gmm, after_pilot
from darkmatter_jax.estimators.iterated import run_rounds
from darkmatter_jax.estimators.problem import Bounds, Problem, minimum, pose, require_enough_moments
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inputs.checks import require_choice, suggests_keywords
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.moments.model import Moments
from darkmatter_jax.numerics.linalg import is_definite, whitener
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.status import Status, nan_unless
from darkmatter_jax.tilting.empirical import empirical_multipliers
from darkmatter_jax.tilting.exponential import solve

_TITLES = {
    "etel": "Exponentially tilted empirical likelihood (ETEL)",
    "et": "Exponential tilting (ET)",
    "el": "Empirical likelihood (EL)",
}


class _Weighting(NamedTuple):
    eta: Array
    probabilities: Array
    log_likelihood: Array
    half_ratio: Array  # the LR statistic over twice the number of rows
    status: Array


def _weigh(family: str, series: Array, filter: Autoregression) -> _Weighting:
    """Reweight filtered moments. Rows that are not kept are zero, so they add nothing to the sums of exponents."""
    kept = filter.kept(series.shape[1])
    rows = kept.sum()
    if family == "el":
        eta, status = empirical_multipliers(series)
        exponents = -jnp.log1p(-eta @ series)
    else:
        solution = solve(series.T)
        eta, status = solution.eta, solution.status
        exponents = eta @ series
    log_weights, excess = filter.normalised(exponents)
    log_likelihood, probabilities = log_weights.sum(), kept * jnp.exp(log_weights) / rows
    half_ratio = {"et": -excess, "etel": -log_likelihood / rows, "el": -exponents.sum() / rows}[family]
    return _Weighting(eta, probabilities, log_likelihood, nan_unless(status == Status.OK, half_ratio), status)


def _objective(family: str, point: Array, problem: Problem, filter: Autoregression) -> Array:
    return _weigh(family, filter(problem.moments(point)), filter).half_ratio


@pytree
class Gel(Estimator):
    """ET, ETEL or EL with its options."""

    family: str = static()
    lags: Lags = static()

    def pilot(self) -> Estimator:
        return Gmm(Robust())

    def first_objective(self, point: Array, problem: Problem) -> Array:
        return Gmm(Robust()).first_objective(point, problem)

    def explain_singular(self, problem: Problem) -> str:
        return Gmm(Robust()).explain_singular(problem)

    def fit(self, problem: Problem, launch: Array | None = None) -> Fit:
        moments = problem.moments
        # A filter is fitted at the pilot, which must then not depend on the start. Otherwise any good point will do.
        steps = 2 if self.lags == 0 else None
        pilot = run_rounds(problem, Robust(), Gmm(Robust()).first_root(problem), moments.point, steps)
        filter = fit_autoregression(moments(pilot.point), self.lags)
        objective = functools.partial(_objective, self.family)
        point, outcome = minimum(objective, problem, filter, pilot.point if launch is None else launch)

        series, kept = filter(moments(point)), filter.kept(moments.signature.rows)
        weighting, rows = _weigh(self.family, series, filter), kept.sum()
        outcome = outcome._replace(status=jnp.where(weighting.status == Status.OK, outcome.status, weighting.status))
        outcome = after_pilot(pilot, outcome)
        jacobian = problem.derivatives(lambda point: filter(moments(point)) @ weighting.probabilities, point)[1].T
        covariance = (series * weighting.probabilities) @ series.T
        white = whitener(covariance)
        sensitivity, identified = weighted_sensitivity(jacobian, white, outcome.on_bound)
        status = finished(
            outcome, (~is_definite(covariance, white), Status.REDUNDANT_MOMENTS), (~identified, Status.NOT_IDENTIFIED)
        )

        def test(name: str, statistic: Array) -> HypothesisTest:
            df = len(series) - len(point)
            return HypothesisTest.of(name, OVERIDENTIFICATION, jax.nn.relu(statistic), df, rows - 1, status)

        return Fit.of(
            problem,
            point,
            outcome,
            status=status,
            cov=sensitivity @ covariance @ sensitivity.T / rows,
            covariance_df=rows - 1.0,
            efficient=True,
            numbers={
                "sensitivity": sensitivity @ filter.gain,
                "objective": 2 * rows * weighting.half_ratio,
                "log_likelihood": weighting.log_likelihood,
                "eta": weighting.eta,
                "probabilities": weighting.probabilities,
            },
            jacobian=jacobian,
            lr_test=test("LR", 2 * rows * weighting.half_ratio),
            lm_test=test("LM", rows * weighting.eta @ covariance @ weighting.eta),
            j_test=test("J", jnp.sum((white @ series.sum(axis=1)) ** 2) / rows),
            filter=filter,
            title=_TITLES[self.family],
            note="G and S are weighted by the implied probabilities, and not centred."
            + (" BIC chose the filter." if self.lags == "auto" else ""),
        )


@suggests_keywords
def gel(
    moments: Moments,
    start: Params,
    data: Any,
    family: str = "etel",
    lags: Lags = "auto",
    *,
    bounds: Bounds = None,
    fixed: Any = None,
    optimizer: Any = None,
) -> Fit:
    """Estimate by generalised empirical likelihood, starting from a GMM estimate.

    The other arguments are those of ``gmm``.

    Args:
        family: ``"etel"``, which maximises the limited-information likelihood; ``"et"``, exponential tilting; or
            ``"el"``, empirical likelihood.
        lags: The order of the autoregressive filter that removes serial correlation from the moments. By default
            BIC chooses it, up to 6. Give 0 for rows that are not in time order.
    """
    require_choice("family", family, _TITLES)
    problem, sample = pose(moments, start, data, bounds, fixed)
    require_enough_moments(problem)
    return run(Gel(family, require_lags(lags, *problem.moments.signature.shape)), problem, sample, optimizer)
