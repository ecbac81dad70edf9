"""The finite-sample overfitting measure."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.bayes.posterior import draw, pose_rows, prepare
from darkmatter_jax.bayes.priors import LogPrior
from darkmatter_jax.covariance.autoregression import Lags
from darkmatter_jax.estimators.estimator import run
from darkmatter_jax.estimators.gel import lags_for
from darkmatter_jax.estimators.gmm import gmm_for
from darkmatter_jax.estimators.iterated import half_square, profile
from darkmatter_jax.finite_sample.effective_sample import covariance_with
from darkmatter_jax.finite_sample.marginal import MonteCarloEstimate
from darkmatter_jax.inputs.checks import require_key, suggests_keywords
from darkmatter_jax.inputs.parameters import Bounds, Params
from darkmatter_jax.measure.fragility import measure
from darkmatter_jax.moments.model import Model
from darkmatter_jax.moments.problem import Problem, pose
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.numerics.linalg import whitener
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.runtime.compilation import compiled_with_static
from darkmatter_jax.status import EstimationError, Status, first_failure, has_failed, nan_unless


def _profiled_j(shared: tuple[Problem[Rows], Array], theta: Array) -> tuple[Array, Array]:
    problem, covariance = shared
    white = whitener(covariance)
    is_theta = problem.signature.is_theta
    point, status = profile(problem, white, problem.source.point.at[is_theta].set(theta), is_theta)
    return 2 * problem.source.size * half_square(point, problem.source, white), status


@compiled_with_static(4)
def _average(
    profiled: tuple[Array, Array], least: Array, eigenvalues: Array, statuses: Any, chains: int
) -> MonteCarloEstimate:
    means = profiled[0].reshape(chains, -1).mean(axis=1) - least
    status = first_failure(
        *((status != Status.OK, status) for status in (*statuses, profiled[1].max())),
        (~jnp.isfinite(means).all(), Status.NOT_FINITE),
    )
    numbers = means.mean(), means.std(ddof=1) / np.sqrt(chains), jnp.sum(2 * eigenvalues - 1)
    value, se, limit = nan_unless(status == Status.OK, numbers)
    return MonteCarloEstimate(value, se, limit, status, "Overfitting")


@suggests_keywords
def overfitting(
    model: Model,
    start: Params,
    data: Any,
    *,
    key: Array,
    log_prior: LogPrior = None,
    bounds: Bounds = None,
    fixed: Any = None,
    lags: Lags | None = None,
    chains: int = 8,
    draws: int = 1000,
) -> MonteCarloEstimate:
    """How far the full model's J rises above its minimum, on average over the baseline posterior.

    J is weighted at the iterated GMM estimate, and minimised over the nuisance parameters at each draw. The result's
    ``limit`` is the mean of ``limits.overfitting``, 2 Σλ − D. The arguments are those of ``effective_sample``.

    Returns:
        The mean rise, with its Monte Carlo standard error.
    """
    lags = lags_for(lags, start)
    baseline, mode = prepare(*pose_rows(model, start, data, bounds, fixed, restrictions=False), log_prior, lags)
    problem, sample = pose(model, start, data, covariance_with(lags), bounds=bounds, fixed=fixed)
    fit = run(gmm_for(problem, errors="textbook"), problem, sample, None)
    assert fit.covariance is not None
    problem = problem.at(fit.last_values)
    measured = measure(problem.source, None, sample)
    drawn = draw(baseline, mode, require_key(key), chains, draws)

    thetas = drawn.flat_draws.reshape(-1, len(mode.point))
    shared = problem, fit.covariance.matrix
    profiled = map_lanes(_profiled_j, shared, thetas, problem.signature.matrix_bytes)
    result = _average(
        profiled, fit.objective, measured.eigenvalues, (fit.status, measured.status, drawn.status), chains
    )
    if has_failed(result):
        raise EstimationError(
            "At some draws of the baseline posterior, the restrictions are not finite or their nuisance parameters "
            "have no minimum. Give `bounds` that keep the model valid.",
            result,
        )
    return result
