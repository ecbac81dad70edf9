"""Tests of moments: S and K at given parameters, which need no identification, and C for a model's restrictions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from darkmatter_jax.covariance import Covariance
from darkmatter_jax.estimators.estimator import run
from darkmatter_jax.estimators.fit import Fit
from darkmatter_jax.estimators.gmm import gmm_for
from darkmatter_jax.estimators.iterated import half_square, profile
from darkmatter_jax.estimators.simulated_moments import ending
from darkmatter_jax.estimators.walk import walk
from darkmatter_jax.hypothesis import HypothesisTest, after_weighting
from darkmatter_jax.inputs.checks import dependent_columns, listing, require, suggests_keywords
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Bounds, Params, flatten
from darkmatter_jax.measure.information import s_statistic
from darkmatter_jax.measure.spectrum import compare, explain_comparison, information_roots
from darkmatter_jax.moments.diagnosis import explain_derivative, slopes_at
from darkmatter_jax.moments.identification import project
from darkmatter_jax.moments.model import Model, Moments, require_model
from darkmatter_jax.moments.problem import Problem, pose
from darkmatter_jax.moments.roles import Fixed
from darkmatter_jax.moments.simulated import SimulatedModel
from darkmatter_jax.moments.simulation import SimulatedTangent
from darkmatter_jax.moments.source import Source
from darkmatter_jax.numerics.linalg import SMALLEST_SINGULAR_VALUE, whitener
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.status import EstimationError, Status, first_failure, has_failed


def s_at(source: Source) -> HypothesisTest:
    """Stock and Wright's S, inside compiled code."""
    source = source.near(source.point)
    return s_statistic(source, source.covariance(source.point))


def k_at(source: Source) -> HypothesisTest:
    """Kleibergen's K, inside compiled code: the part of S along a Jacobian that is made independent of the mean."""
    point = source.point
    source = source.near(point)
    estimate = source.covariance(point)
    white = whitener(estimate.matrix)
    whitened = white @ source.mean(point)
    jacobian = source.independent_jacobian(point, whitened @ white)
    projection = project(jacobian, white)
    statistic = source.statistic(whitened @ projection.images)
    status = first_failure(
        (estimate.status_as_weight != Status.OK, estimate.status_as_weight),
        (~jnp.isfinite(jacobian).all(), jnp.where(source.smoothed.any(), Status.JUMPS, Status.NOT_FINITE)),
        (~projection.identified, Status.NOT_IDENTIFIED),
    )
    df, inflation = after_weighting(estimate.df, source.statistic(whitened) - statistic, len(white) - len(point))
    return HypothesisTest.of("K", "the parameters have these values", statistic, len(point), df, status, inflation)


_s_test = compiled(s_at)
_k_test = compiled(k_at)


def explain_test(status: Status, source: Source, sample: Sample) -> str:
    """Why an S or K test could not be computed."""
    source.require_finite(sample)
    if status == Status.REDUNDANT_MOMENTS:
        return source.explain_singular()
    jacobian = np.asarray(slopes_at(source))
    if status != Status.NOT_IDENTIFIED:
        return explain_derivative(jacobian, source.signature) or status.explanation
    design = jacobian / np.asarray(source.noise(source.point))[:, None]
    culprits = dependent_columns(design, source.signature.free_names, 1e3 * SMALLEST_SINGULAR_VALUE)
    return f"The moments do not vary with {listing(culprits)} here, or with a combination. Use `fixed`, or dm.s_test."


def _run_test(test: Callable[[Source], HypothesisTest], problem: Problem[Any], sample: Sample) -> HypothesisTest:
    result = test(problem.source)
    if has_failed(result):
        raise ValueError(explain_test(Status(int(result.status)), problem.source, sample))
    return result


@suggests_keywords
def s_test(moments: Moments, params: Params, data: Any, covariance: Covariance | None = None) -> HypothesisTest:
    """Stock and Wright's test that the moments hold at ``params``. It is valid however weak the identification.

    Returns:
        The statistic, with its degrees of freedom and p-value.

    Example:
        >>> def mean(p, x):
        ...     return {"mean": x - p["mu"]}
        >>> test = dm.s_test(mean, {"mu": 2.0}, np.array([1.0, 2.0, 4.0, 5.0]), dm.Robust())
        >>> round(float(test.statistic), 6)
        1.6
    """
    fixed = None
    if isinstance(moments, SimulatedModel):
        # S needs no slopes, and they are most of a simulation's cost.
        fixed = flatten(params)[0].names
        moments = moments.with_roles(fixed=moments.fixed_values)
    return _run_test(_s_test, *pose(moments, params, data, covariance, fixed=fixed))


@suggests_keywords
def k_test(
    moments: Moments, params: Params, data: Any, covariance: Covariance | None = None, *, fixed: Fixed = None
) -> HypothesisTest:
    """Kleibergen's test that the free parameters equal ``params``. It is valid however weak the identification.

    It has one degree of freedom per free parameter, so it is stronger than S when moments are many. It is also
    zero at every turning point of the continuously updated objective, so read it together with S.

    Returns:
        The statistic, with its degrees of freedom and p-value.
    """
    problem, sample = pose(moments, params, data, covariance, fixed=fixed)
    require(len(problem.signature.free) > 0, "Every parameter is fixed, so K has nothing to test. See dm.s_test.")
    return _run_test(_k_test, problem, sample)


def _for_baseline(fit: Fit, problem: Problem[Any]) -> Problem[Any]:
    """The problem at the point from which to fit the baseline alone. A simulation must first walk to that fit."""
    if not isinstance(problem.source, SimulatedTangent):
        return problem.at(fit.last_values)
    assert fit.covariance is not None
    split = problem.signature.baseline_moments
    weight = dataclasses.replace(fit.covariance, matrix=fit.covariance.matrix[:split, :split])
    ended = walk(problem.source.simulation.tangent(fit.last_values), weight, problem.low, problem.high)
    return ending(problem, ended)


@compiled
def _c_test(fit: Fit, problem: Problem[Any]) -> HypothesisTest:
    assert fit.covariance is not None
    assert fit.j_test is not None
    signature = problem.signature
    split = signature.baseline_moments
    white = whitener(fit.covariance.matrix)
    nested = compare(information_roots(fit.jacobian[:, signature.theta_first], white, signature), None).status

    # The top rows of the whitener are the baseline's own, so both minima use one S and C cannot be negative.
    point, search = profile(problem, white[:split], problem.source.point, ~signature.is_theta)
    j_baseline = 2 * problem.source.size * half_square(point, problem.source.near(point), white[:split])
    status = first_failure((fit.status != Status.OK, fit.status), (nested != Status.OK, nested), (True, search))
    df, inflation = after_weighting(fit.covariance.df, j_baseline, split - len(signature.theta))
    statistic = jax.nn.relu(fit.j_test.statistic - j_baseline)
    restrictions = max(len(white) - split - len(signature.nuisance), 0)
    null = "the restrictions hold, given the baseline"
    return HypothesisTest.of("C", null, statistic, restrictions, df, status, inflation)


@suggests_keywords
def c_test(
    model: Model,
    start: Params,
    data: Any,
    covariance: Covariance | None = None,
    *,
    bounds: Bounds = None,
    fixed: Fixed = None,
    optimizer: Any = None,
) -> HypothesisTest:
    """Test a model's restrictions, given its baseline: C = J of the full model less J of the baseline.

    Both are minimised with one S, that of the full model's iterated estimate. The degrees of freedom are the
    restrictions less the nuisance parameters. The options are those of ``gmm``.

    Returns:
        The statistic, with its degrees of freedom and p-value.
    """
    problem, sample = pose(require_model(model), start, data, covariance, bounds=bounds, fixed=fixed)
    signature = problem.signature
    signature.require_theta()
    fit = run(gmm_for(problem), problem, sample, optimizer)
    result = _c_test(fit, _for_baseline(fit, problem))
    if not has_failed(result):
        return result
    status = Status(int(result.status))
    if status in (Status.BASELINE_USES_NUISANCE, Status.NOT_IDENTIFIED) and fit.covariance is not None:
        jacobian = np.asarray(fit.jacobian)[:, signature.theta_first]
        raise ValueError(explain_comparison(status, jacobian, np.asarray(fit.covariance.matrix), None, signature))
    raise EstimationError(f"The baseline could not be fitted alone. {status.explanation}", result)
