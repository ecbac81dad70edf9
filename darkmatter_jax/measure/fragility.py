"""The fragility of a model in a sample, or in a population given as weighted rows."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from darkmatter_jax.covariance.base import Covariance, Robust
from darkmatter_jax.hypothesis import OVERIDENTIFICATION, HypothesisTest
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, suggests_keywords
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.measure.feature import Feature, feature_jacobian, trace_feature
from darkmatter_jax.measure.information import Information, explain_information, information_of
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.measure.spectrum import compare, explain_comparison, information_roots, without_each_restriction
from darkmatter_jax.moments.functions import Function
from darkmatter_jax.moments.identification import project
from darkmatter_jax.moments.model import Model, require_model
from darkmatter_jax.moments.population import Population, are_probabilities
from darkmatter_jax.moments.problem import pose, require_rows_of
from darkmatter_jax.moments.source import Replicates, Source
from darkmatter_jax.numerics.linalg import whitener
from darkmatter_jax.runtime.batching import map_in_chunks
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.shapes import Jacobian, MomentMatrix, Point, Scalar
from darkmatter_jax.status import Status, has_failed


def worst_case_of(
    source: Source, feature: Function | None, point: Point, jacobian: Jacobian, covariance: MomentMatrix
) -> Scalar:
    """λ₁ alone, for this G and S at this point."""
    signature = source.signature
    roots = information_roots(jacobian[:, signature.theta_first], whitener(covariance), signature)
    return compare(roots, feature_jacobian(feature, signature, source.moments.values_at(point))).eigenvalues[0]


def _monte_carlo_error(source: Source, feature: Function | None) -> Scalar | float | None:
    """The jackknife error of the worst case if the source is simulated, 0 for quadrature, and None for a sample."""
    source, feature = lax.stop_gradient((source, feature))
    if (replicates := source.replicates()) is None:
        return 0.0 if isinstance(source, Population) else None

    def worst_case(replicate: Replicates) -> Scalar:
        return worst_case_of(source, feature, source.point, *replicate)

    error = jnp.sqrt((len(replicates.jacobians) - 1) * map_in_chunks(worst_case, replicates, 1).var())
    # If one group holds all of some rare event, the rest say nothing about the error.
    return jnp.where(jnp.isnan(error), jnp.inf, error)


def fragility_of(source: Source, feature: Function | None, information: Information) -> Fragility:
    """The fragility that goes with the information in a source, inside compiled code."""
    signature = source.signature
    jacobian = information.jacobian
    slopes = feature_jacobian(feature, signature, source.moments.values)
    white = whitener(information.covariance.matrix)
    roots = information_roots(jacobian, white, signature)
    result = Fragility.of(
        roots,
        compare(roots, slopes),
        signature,
        of_feature=feature is not None,
        status=information.status,
        by_restriction=without_each_restriction(roots, jacobian, white, slopes, signature),
        information=information,
        monte_carlo_error=_monte_carlo_error(source, feature),
    )
    statistic = source.statistic(project(jacobian, white).remainder @ information.mean)
    df = max(len(jacobian) - len(signature.free), 0)
    j_test = HypothesisTest.of("J", OVERIDENTIFICATION, statistic, df, information.covariance.df, result.status)
    return dataclasses.replace(result, j_test=j_test)


@compiled
def measured(source: Source, feature: Function | None) -> tuple[Fragility, Information]:
    """The fragility at a source's point, and the information behind it."""
    source = source.near(source.point)
    information = information_of(source)
    return fragility_of(source, feature, information), information


def checked(
    result: Fragility, information: Information, source: Source, feature: Function | None, sample: Sample
) -> Fragility:
    """The result, or an error that says why a direct call has none."""
    if not has_failed(result):
        return result
    if has_failed(information):
        raise ValueError(explain_information(information, source, sample))
    matrices = np.asarray(information.jacobian), np.asarray(information.covariance.matrix)
    slopes = feature_jacobian(feature, source.signature, source.moments.values)
    raise ValueError(explain_comparison(Status(int(result.status)), *matrices, slopes, source.signature))


def measure(source: Source, feature: Feature | None, sample: Sample) -> Fragility:
    """The fragility of a model's source, or an error that says why it has none."""
    function = trace_feature(feature, source.signature)
    return checked(*measured(source, function), source, function, sample)


@suggests_keywords
def fragility(
    model: Model, params: Params, data: Any, covariance: Covariance | None = None, feature: Feature | None = None
) -> Fragility:
    """Measure the dark matter of a model at the given parameters.

    Args:
        model: The baseline and its restrictions.
        params: A dict of scalars and arrays, or one flat array; or a fit, which brings what it fixed.
        data: An array, a pytree of arrays, or a pandas or polars frame, oldest row first.
        covariance: ``HAC()``, ``Robust()`` or ``Clustered(groups)``. The default is the first, or the fit's.
        feature: A function of the parameters, to measure the fragility of its value in place of all of θ.

    Returns:
        The eigenvalues, the worst direction, each restriction's part, and the tests that the moments hold.

    Example:
        >>> economy = dm.models.BillRate()
        >>> bool(dm.fragility(economy.model, economy.params, economy.data).worst_case > 1)
        True
    """
    problem, sample = pose(require_model(model), params, data, covariance)
    return measure(problem.source, feature, sample)


@suggests_keywords
def population_fragility(
    model: Model, params: Params, nodes: Any, weights: Any, feature: Feature | None = None
) -> Fragility:
    """Measure the dark matter of a model, free of sampling error, when each period is an independent draw.

    Args:
        model: The baseline and its restrictions.
        params: A dict of scalars and arrays, or one flat array.
        nodes: The outcomes of one period, such as quadrature nodes over its shocks, laid out like data.
        weights: The probability of each row of ``nodes``.
        feature: A function of the parameters, to measure the fragility of its value in place of all of θ.

    Returns:
        The measure. Its S test says whether the moments hold in this population.
    """
    problem, sample = pose(require_model(model), params, nodes, Robust())
    weights = as_real(weights, "`weights`")
    rows = require_rows_of(problem, "Quadrature").signature.rows
    require(weights.shape == (rows,), f"`weights` has shape {weights.shape}. Give one for each of the {rows} rows.")
    require(are_probabilities(weights), "`weights` must be probabilities: not negative, and with a sum of 1.")
    return measure(Population(problem.source.moments, Robust(), weights), feature, sample)
