"""The fragility of a model in a sample, or in a population given as weighted rows."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from darkmatter_jax.covariance.base import Covariance, Robust, require_covariance
from darkmatter_jax.covariance.hac import HAC
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, suggests_keywords
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.measure.feature import Feature, feature_jacobian, trace_feature
from darkmatter_jax.measure.information import (
    Information,
    are_probabilities,
    explain_information,
    population_information,
    sample_information,
)
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.measure.spectrum import compare, explain_comparison, information_roots, without_each_restriction
from darkmatter_jax.moments.binding import BoundMoments, bind
from darkmatter_jax.moments.functions import Function
from darkmatter_jax.moments.model import Model, require_model
from darkmatter_jax.numerics.linalg import whitener
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.status import Status, has_failed


class Problem(NamedTuple):
    """A model bound to its parameters and data, and the feature of interest."""

    moments: BoundMoments
    feature: Function | None

    def feature_jacobian(self) -> Array | None:
        return feature_jacobian(self.feature, self.moments.signature, self.moments.values)


def pose(model: Model, params: Params, data: Any, feature: Feature | None) -> tuple[Problem, Sample]:
    """Trace and check the model and the feature."""
    require_model(model)
    moments, sample = bind(model, params, data)
    require(len(moments.signature.theta) > 0, "Every parameter is nuisance or fixed. Leave the baseline at least one.")
    return Problem(moments, trace_feature(feature, moments.signature)), sample


def fragility_of(problem: Problem, information: Information, monte_carlo_error: Any = None) -> Fragility:
    """The fragility that goes with G and S, inside compiled code."""
    signature, jacobian, feature = problem.moments.signature, information.jacobian, problem.feature_jacobian()
    white = whitener(information.covariance.matrix)
    roots = information_roots(jacobian, white, signature)
    return Fragility.of(
        roots,
        compare(roots, feature),
        signature,
        of_feature=feature is not None,
        status=information.status,
        by_restriction=without_each_restriction(roots, jacobian, white, feature, signature),
        s_test=information.s_test,
        covariance=information.covariance,
        monte_carlo_error=monte_carlo_error,
    )


@compiled
def _in_sample(problem: Problem, covariance: Covariance) -> tuple[Fragility, Information]:
    information = sample_information(problem.moments, covariance)
    return fragility_of(problem, information), information


@compiled
def _in_population(problem: Problem, weights: Array) -> tuple[Fragility, Information]:
    information = population_information(problem.moments, weights)
    return fragility_of(problem, information, monte_carlo_error=0.0), information


def checked(
    result: Fragility, information: Information, problem: Problem, sample: Sample, covariance: Covariance
) -> Fragility:
    """The result, or an error that says why a direct call has none."""
    if not has_failed(result):
        return result
    if has_failed(information):
        raise ValueError(explain_information(information, problem.moments, sample, covariance))
    matrices = np.asarray(information.jacobian), np.asarray(information.covariance.matrix)
    status = Status(int(result.status))
    raise ValueError(explain_comparison(status, *matrices, problem.feature_jacobian(), problem.moments.signature))


def measure(problem: Problem, sample: Sample, covariance: Covariance) -> Fragility:
    """The fragility of a posed problem, or an error that says why it has none."""
    signature = problem.moments.signature
    require_covariance(covariance, signature.rows, len(signature.moment_names), sample.indexes)
    result, information = _in_sample(problem, covariance)
    return checked(result, information, problem, sample, covariance)


@suggests_keywords
def fragility(
    model: Model, params: Params, data: Any, covariance: Covariance = HAC(), feature: Feature | None = None
) -> Fragility:
    """Measure the dark matter of a model at the given parameters.

    Args:
        model: The baseline and its restrictions.
        params: A dict of scalars and arrays, or one flat array: a calibration or an estimate.
        data: An array, a pytree of arrays, or a pandas or polars frame, oldest row first.
        covariance: ``HAC()``, ``Robust()`` or ``Clustered(groups)``.
        feature: A function of the parameters, to measure the fragility of its value in place of all of θ.
    """
    return measure(*pose(model, params, data, feature), covariance)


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
    """
    problem, sample = pose(model, params, nodes, feature)
    weights, rows = as_real(weights, "`weights`"), problem.moments.signature.rows
    require(weights.shape == (rows,), f"`weights` has shape {weights.shape}. Give one for each of the {rows} rows.")
    require(are_probabilities(weights), "`weights` must be probabilities: not negative, and with a sum of 1.")
    result, information = _in_population(problem, weights)
    return checked(result, information, problem, sample, Robust())
