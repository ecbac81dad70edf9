"""Generalised empirical likelihood: estimators that reweight the sample until the moments hold."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from darkmatter_jax.covariance import HAC, Robust
from darkmatter_jax.covariance.autoregression import Autoregression, Lags, fit_autoregression, require_lags
from darkmatter_jax.estimators.estimator import ERRORS, Estimator, run
from darkmatter_jax.estimators.fit import Fit, finished
from darkmatter_jax.estimators.gmm import Gmm
from darkmatter_jax.estimators.iterated import after_pilot, run_rounds
from darkmatter_jax.estimators.minimum import minimum
from darkmatter_jax.hypothesis import OVERIDENTIFICATION, HypothesisTest
from darkmatter_jax.inputs.checks import require_choice, suggests_keywords
from darkmatter_jax.inputs.parameters import Bounds, Params
from darkmatter_jax.moments.identification import project, rank_test
from darkmatter_jax.moments.influence import linearised
from darkmatter_jax.moments.model import Moments
from darkmatter_jax.moments.problem import Problem, pose, require_rows_of
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.moments.source import Sampling
from darkmatter_jax.numerics.descent import stationarity
from darkmatter_jax.numerics.implicit import implicit
from darkmatter_jax.numerics.linalg import is_definite, whitener
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.shapes import Mean, ParameterMask, Point, RowWeights, Scalar, Series
from darkmatter_jax.status import Status, first_failure, nan_unless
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


def _objective(family: str, point: Point, rows: Rows, filter: Autoregression) -> Scalar:
    return _weigh(family, filter(rows.moments(point)), filter).half_ratio


def _reweighted_objective(family: str, eta: Mean, series: Series, shares: RowWeights) -> Scalar:
    """The same objective when the rows' weights differ slightly from those at which ``eta`` was found."""

    def condition(eta: Mean, inputs: tuple[Mean, Series, RowWeights], _: None) -> Mean:
        series, shares = inputs[1:]
        return series @ (shares * (1 / (1 - eta @ series) if family == "el" else jnp.exp(eta @ series)))

    exponents = implicit(lambda inputs: (inputs[0], None), condition, (eta, series, shares))[0] @ series
    if family == "el":
        return shares @ jnp.log1p(-exponents)
    log_normalizer = jnp.log1p(shares @ jnp.expm1(exponents))
    return -log_normalizer if family == "et" else log_normalizer - shares @ exponents


@pytree
class Gel(Estimator):
    """ET, ETEL or EL with its options. Its source's rows count as uncorrelated, as they are once filtered."""

    family: str = static()
    lags: Lags = static()
    errors: str = static()

    def pilot(self) -> Estimator:
        return Gmm()

    def first_objective(self, point: Point, source: Rows) -> Scalar:
        return Gmm().first_objective(point, source)

    def estimate_near(self, problem: Problem[Rows], fit: Fit) -> Callable[[Rows], Point]:
        assert fit.eta is not None
        assert fit.filter is not None
        return self._estimate_near(problem, problem.source.point, fit.on_bound, fit.eta, fit.filter)

    def _estimate_near(
        self, problem: Problem[Rows], point: Point, on_bound: ParameterMask, eta: Mean, filter: Autoregression
    ) -> Callable[[Rows], Point]:
        def objective(point: Point, rows: Rows) -> Scalar:
            counts = rows.counts * filter.kept(rows.signature.rows)
            return _reweighted_objective(self.family, eta, filter(rows.moments(point)), counts / counts.sum())

        def condition(point: Point, rows: Rows) -> Point:
            return stationarity(jax.grad(objective)(point, rows), point, on_bound, problem.low, problem.high)

        return linearised(condition, point, problem.source)

    def fit(self, problem: Problem[Rows], launch: Point | None = None) -> Fit:
        source = problem.source
        moments = source.moments
        # A filter is fitted at the pilot, which must then not depend on the start. Otherwise any good point will do.
        pilot = run_rounds(problem, Gmm().first_root(source), source.point, 2 if self.lags == 0 else None)
        filter = fit_autoregression(moments(pilot.point), self.lags)
        objective = functools.partial(_objective, self.family)
        point, outcome = minimum(objective, problem, filter, pilot.point if launch is None else launch)

        series = filter(moments(point))
        weighting = _weigh(self.family, series, filter)
        rows = filter.kept(source.signature.rows).sum()
        outcome = outcome._replace(status=jnp.where(weighting.status == Status.OK, outcome.status, weighting.status))
        outcome = after_pilot(pilot, outcome)
        jacobian = moments.derivatives(lambda point: filter(moments(point)) @ weighting.probabilities, point)[1].T
        covariance = (series * weighting.probabilities) @ series.T
        white = whitener(covariance)
        projection = project(jacobian, white, outcome.on_bound)
        near = source.near(pilot.point)
        status = finished(
            outcome,
            (~is_definite(covariance, white), Status.REDUNDANT_MOMENTS),
            (~projection.identified, Status.NOT_IDENTIFIED),
        )
        status = first_failure((near.smoothed.any(), Status.JUMPS), (True, status))

        sensitivity = projection.sensitivity
        freedom = filter.df(source.signature.rows)
        df = len(series) - len(point)
        sampling = Sampling(sensitivity @ covariance @ sensitivity.T / rows, freedom)
        if self.errors == "influence":
            sampling = source.sampling(self._estimate_near(problem, point, outcome.on_bound, weighting.eta, filter))
            sampling = sampling.after_weighting(freedom, df + outcome.on_bound.sum())
        unfiltered = project(source.jacobian(point), white @ filter.gain, outcome.on_bound)
        handed_on = Robust() if self.lags == 0 else HAC()
        unseen = jnp.zeros(len(point), bool)
        if len(series) == len(point):
            unseen = unfiltered.resting_on_one_group(source, point)

        def test(name: str, statistic: Array) -> HypothesisTest:
            return HypothesisTest.of(name, OVERIDENTIFICATION, jax.nn.relu(statistic), df, freedom, status)

        return Fit.of(
            near,
            point,
            outcome,
            status=status,
            sampling=sampling,
            unseen=unseen,
            numbers={
                "sensitivity": sensitivity @ filter.gain,
                "objective": 2 * rows * weighting.half_ratio,
                "log_likelihood": weighting.log_likelihood,
                "eta": weighting.eta,
                "probabilities": weighting.probabilities,
            },
            estimator=self,
            remarks=near.remarks(point),
            covariance_estimator=handed_on,
            jacobian=jacobian,
            lr_test=test("LR", 2 * rows * weighting.half_ratio),
            lm_test=test("LM", rows * weighting.eta @ covariance @ weighting.eta),
            j_test=test("J", jnp.sum((white @ series.sum(axis=1)) ** 2) / rows),
            strength=rank_test(Rows(moments, handed_on), point, unfiltered, status),
            filter=filter,
            title=_TITLES[self.family],
            note="G and S are weighted by the implied probabilities, and not centred. "
            + ERRORS[self.errors]
            + (" BIC chose the filter." if self.lags == "auto" else ""),
        )


def lags_for(lags: Lags | None, start: Params) -> Lags:
    """The filter's order if it is given, or else none after a fit that took its rows to be uncorrelated."""
    if lags is not None:
        return lags
    return 0 if isinstance(start, Fit) and isinstance(start.covariance_estimator, Robust) else "auto"


@suggests_keywords
def gel(
    moments: Moments,
    start: Params,
    data: Any,
    family: str = "etel",
    lags: Lags | None = None,
    *,
    errors: str = "influence",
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

    Returns:
        The estimates, with their standard errors and tests.

    Example:
        >>> def mean(p, x):
        ...     return {"mean": x - p["mu"]}
        >>> fit = dm.gel(mean, {"mu": 0.0}, dm.models.us_quarterly()["dc"], lags=0)
        >>> round(float(fit.params["mu"]), 4)
        0.0056
    """
    require_choice("family", family, _TITLES)
    require_choice("errors option", errors, ERRORS)
    problem, sample = pose(moments, start, data, Robust(), bounds=bounds, fixed=fixed)
    require_rows_of(problem, "dm.gel").signature.require_enough_moments()
    lags = require_lags(lags_for(lags, start), *problem.signature.shape)
    return run(Gel(family, lags, errors), problem, sample, optimizer)
