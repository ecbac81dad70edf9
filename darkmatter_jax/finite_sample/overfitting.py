"""The finite-sample overfitting measure."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.bayes.posterior import draw, pose_baseline, prepare
from darkmatter_jax.bayes.priors import LogPrior
from darkmatter_jax.bayes.target import Target
from darkmatter_jax.covariance import HAC, Robust
from darkmatter_jax.covariance.autoregression import Lags
from darkmatter_jax.estimators.gmm import gmm
from darkmatter_jax.estimators.iterated import half_square, run_rounds
from darkmatter_jax.estimators.problem import Bounds, Problem, pose
from darkmatter_jax.finite_sample.effective_sample import fragility_at
from darkmatter_jax.finite_sample.marginal import MonteCarloEstimate
from darkmatter_jax.inputs.checks import require_key, suggests_keywords
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.moments.model import Model
from darkmatter_jax.numerics.linalg import whitener
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.runtime.compilation import compiled_with_static
from darkmatter_jax.status import EstimationError, Status, first_failure, has_failed, nan_unless


def profile(problem: Problem, white: Array, point: Array, is_theta: np.ndarray) -> tuple[Array, Array]:
    """The point with its nuisance parameters moved to minimise J, and the status of that search."""
    if is_theta.all():
        return point, jnp.int32(Status.OK)
    held = Problem(problem.moments, *(jnp.where(is_theta, point, limit) for limit in (problem.low, problem.high)))
    rounds = run_rounds(held, Robust(), white, point, 1)
    return rounds.point, rounds.outcome.status


def _profiled_j(shared: tuple[Problem, Array, Array, Target], theta: Array) -> tuple[Array, Array]:
    problem, covariance, estimate, baseline = shared
    signature, white = problem.moments.signature, whitener(covariance)
    is_theta = np.isin(signature.free, baseline.signature.free)
    point, status = profile(problem, white, estimate.at[is_theta].set(theta), is_theta)
    return 2 * signature.rows * half_square(point, problem, white), status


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
    lags: Lags = "auto",
    chains: int = 8,
    draws: int = 1000,
) -> MonteCarloEstimate:
    """How far the full model's J rises above its minimum, on average over the baseline posterior.

    J is weighted at the iterated GMM estimate, and minimised over the nuisance parameters at each draw. The result's
    ``limit`` is the mean of ``limits.overfitting``, 2 Σλ − D. The arguments are those of ``effective_sample``.
    """
    baseline, mode = prepare(*pose_baseline(model, start, data, bounds, fixed), log_prior, lags)
    fit = gmm(model, start, data, covariance=Robust() if lags == 0 else HAC(), bounds=bounds, fixed=fixed)
    assert fit.covariance is not None
    problem, _ = pose(model, start, data, bounds, fixed)
    estimate = fit._last[np.array(problem.moments.signature.free)]
    measured = fragility_at(model, Target(problem, None), estimate, data, lags, None)
    drawn = draw(baseline, mode, require_key(key), chains, draws)

    thetas = drawn.flat_draws.reshape(-1, len(mode.point))
    shared = problem, fit.covariance.matrix, estimate, baseline
    profiled = map_lanes(_profiled_j, shared, thetas, problem.moments.signature.matrix_bytes)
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
