"""Tests of moments: S and K at given parameters, which need no identification, and C for a model's restrictions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.covariance import HAC, Covariance
from darkmatter_jax.covariance.base import require_covariance
from darkmatter_jax.estimators.fit import Fit, weighted_sensitivity
from darkmatter_jax.estimators.gmm import gmm
from darkmatter_jax.estimators.iterated import half_square, run_rounds
from darkmatter_jax.estimators.problem import Bounds, Problem, pose
from darkmatter_jax.hypothesis import HypothesisTest, after_weighting
from darkmatter_jax.inputs.checks import dependent_columns, listing, require, suggests_keywords
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Params, as_names
from darkmatter_jax.measure.information import explain_derivative, mean_jacobian, zero_mean_test
from darkmatter_jax.measure.spectrum import compare, explain_comparison, information_roots
from darkmatter_jax.moments.binding import BoundMoments, Signature, bind, require_finite_moments
from darkmatter_jax.moments.model import Model, Moments, require_model
from darkmatter_jax.numerics.linalg import SMALLEST_SINGULAR_VALUE, whitener
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static
from darkmatter_jax.status import EstimationError, Status, first_failure, has_failed


def s_statistic(moments: BoundMoments, covariance: Covariance) -> HypothesisTest:
    """Stock and Wright's S, inside compiled code."""
    series = moments(moments.point)
    return zero_mean_test(series, covariance.estimate(series, ()))


def k_statistic(moments: BoundMoments, covariance: Covariance) -> HypothesisTest:
    """Kleibergen's K, inside compiled code: the part of S along a Jacobian that is made independent of the mean."""
    series, rows = moments(moments.point), moments.signature.rows
    mean, estimate = series.mean(axis=1), covariance.estimate(series, ())
    white = whitener(estimate.matrix)
    # Each column of G loses its long-run covariance with the scalar series ḡ'S⁻¹g. That is linear in the rows of
    # G, and the weights are half the gradient of the scalar series' own long-run variance.
    scalar = ((white @ mean) @ white @ series)[None]
    plain = covariance.quadratic_for(scalar)
    overlap = jax.grad(lambda scalar: plain.estimate(scalar, ()).matrix[0, 0] / 2)(scalar)[0]
    jacobian = mean_jacobian(moments, 1 / rows - overlap)
    sensitivity, identified = weighted_sensitivity(jacobian, white, jnp.zeros(jacobian.shape[1], bool))
    statistic = rows * jnp.sum((white @ jacobian @ (sensitivity @ mean)) ** 2)
    status = first_failure(
        (estimate.status_as_weight != Status.OK, estimate.status_as_weight),
        (~jnp.isfinite(jacobian).all(), Status.NOT_FINITE),
        (~identified, Status.NOT_IDENTIFIED),
    )
    size = jacobian.shape[1]
    df, inflation = after_weighting(estimate.df, rows * jnp.sum((white @ mean) ** 2) - statistic, len(mean) - size)
    return HypothesisTest.of("K", "the parameters have these values", statistic, size, df, status, inflation)


_s_test, _k_test = compiled(s_statistic), compiled(k_statistic)


def explain_test(status: Status, moments: BoundMoments, sample: Sample, covariance: Covariance) -> str:
    """Why an S or K test could not be computed."""
    signature, matrix = moments.signature, require_finite_moments(moments, sample)
    if status == Status.REDUNDANT_MOMENTS:
        return covariance.explain_singular(matrix, signature.moment_names)
    jacobian = np.asarray(mean_jacobian(moments, jnp.asarray(1 / signature.rows)))
    if status == Status.NOT_FINITE:
        return explain_derivative(jacobian, signature) or status.explanation
    design = jacobian / np.linalg.norm(matrix, axis=0)[:, None]
    culprits = dependent_columns(design, signature.free_names, 1e3 * SMALLEST_SINGULAR_VALUE)
    return f"The moments do not vary with {listing(culprits)} here, or with a combination. Use `fixed`, or dm.s_test."


def _run_test(test: Any, moments: BoundMoments, sample: Sample, covariance: Covariance) -> HypothesisTest:
    require_covariance(covariance, moments.signature.rows, len(moments.signature.moment_names), sample.indexes)
    result = test(moments, covariance)
    if has_failed(result):
        raise ValueError(explain_test(Status(int(result.status)), moments, sample, covariance))
    return result


@suggests_keywords
def s_test(moments: Moments, params: Params, data: Any, covariance: Covariance = HAC()) -> HypothesisTest:
    """Stock and Wright's test that the moments hold at ``params``. It is valid however weak the identification."""
    return _run_test(_s_test, *bind(moments, params, data), covariance)


@suggests_keywords
def k_test(
    moments: Moments, params: Params, data: Any, covariance: Covariance = HAC(), *, fixed: Any = ()
) -> HypothesisTest:
    """Kleibergen's test that the free parameters equal ``params``. It is valid however weak the identification.

    It has one degree of freedom per free parameter, so it is stronger than S when moments are many. It is also
    zero at every turning point of the continuously updated objective, so read it together with S.
    """
    bound, sample = bind(moments, params, data, fixed=as_names(fixed))
    require(len(bound.signature.free) > 0, "Every parameter is fixed, so K has nothing to test. See dm.s_test.")
    return _run_test(_k_test, bound, sample, covariance)


@compiled_with_static(2)
def _c_test(fit: Fit, problem: Problem, roles: Signature) -> tuple[HypothesisTest, Array]:
    assert fit.covariance is not None
    assert fit.j_test is not None
    moments, split = problem.moments.at(fit._last), roles.baseline_moments
    white, is_nuisance = whitener(fit.covariance.matrix), np.isin(moments.signature.free, roles.nuisance)
    jacobian = fit.jacobian[:, np.argsort(is_nuisance, stable=True)]
    nested = compare(information_roots(jacobian, white, roles), None).status

    # The top rows of the whitener are the baseline's own, so both minima use one S and C cannot be negative.
    point = moments.point
    baseline = Problem(moments, *(jnp.where(is_nuisance, point, limit) for limit in (problem.low, problem.high)))
    rounds = run_rounds(baseline, HAC(), white[:split], point, 1)
    j_baseline = 2 * roles.rows * half_square(rounds.point, baseline, white[:split])
    status = first_failure(
        (fit.status != Status.OK, fit.status), (nested != Status.OK, nested), (True, rounds.outcome.status)
    )
    df, inflation = after_weighting(fit.covariance.df, j_baseline, split - len(roles.theta))
    statistic, restrictions = jax.nn.relu(fit.j_test.statistic - j_baseline), len(white) - split - len(roles.nuisance)
    null = "the restrictions hold, given the baseline"
    return HypothesisTest.of("C", null, statistic, max(restrictions, 0), df, status, inflation), jacobian


@suggests_keywords
def c_test(
    model: Model,
    start: Params,
    data: Any,
    covariance: Covariance = HAC(),
    *,
    bounds: Bounds = None,
    fixed: Any = None,
    optimizer: Any = None,
) -> HypothesisTest:
    """Test a model's restrictions, given its baseline: C = J of the full model less J of the baseline.

    Both are minimised with one S, that of the full model's iterated estimate. The degrees of freedom are the
    restrictions less the nuisance parameters. The options are those of ``gmm``.
    """
    require_model(model)
    fit = gmm(model, start, data, covariance=covariance, bounds=bounds, fixed=fixed, optimizer=optimizer)
    problem, _ = pose(model, start, data, bounds, fixed)
    roles = problem.moments.signature.with_nuisance(model.nuisance)
    require(len(roles.theta) > 0, "Every parameter is nuisance or fixed. Leave the baseline at least one.")
    result, jacobian = _c_test(fit, problem, roles)
    if not has_failed(result):
        return result
    status = Status(int(result.status))
    if status in (Status.BASELINE_USES_NUISANCE, Status.NOT_IDENTIFIED) and fit.covariance is not None:
        raise ValueError(
            explain_comparison(status, np.asarray(jacobian), np.asarray(fit.covariance.matrix), None, roles)
        )
    raise EstimationError(f"The baseline could not be fitted alone. {status.explanation}", result)
