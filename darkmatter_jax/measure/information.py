"""The Jacobian G, the long-run covariance S and the information G'S⁻¹G of a set of moments."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.covariance.base import Covariance, LongRunCovariance, Robust, matrix_table, require_covariance
from darkmatter_jax.covariance.hac import HAC
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inputs.checks import OVERFLOW, listing, require, suggests_keywords
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.moments.binding import BoundMoments, Signature, bind, require_finite_moments
from darkmatter_jax.moments.model import Moments
from darkmatter_jax.numerics.linalg import whitener
from darkmatter_jax.report import Printable, Report, failure
from darkmatter_jax.runtime.batching import map_in_chunks
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.status import Status, first_failure, has_failed, nan_unless

_JACOBIAN_BYTES = 2**27
# A mean this small beside its terms is rounding error, which rescaling would pass off as information.
_CANCELLED = 1e-13


class Information(Printable):
    """What a set of moments says about its free parameters, per observation.

    Attributes:
        jacobian: G, the mean derivative of the moments, of shape (moments, parameters).
        covariance: The long-run covariance; ``covariance.matrix`` is S.
        matrix: I = G'S⁻¹G. It is singular if the moments do not identify the parameters.
        s_test: The test that the moments have mean zero at these parameters.
        status: ``Status.OK``, or why the matrix is NaN.
        names: The free parameters, in the order of the matrices. Nuisance parameters come last.
    """

    jacobian: Array
    covariance: LongRunCovariance
    matrix: Array
    s_test: HypothesisTest
    status: Array
    names: tuple[str, ...] = eqx.field(static=True)

    @property
    def moment_names(self) -> tuple[str, ...]:
        """The moments, in the order of the matrices."""
        return self.covariance.names

    def report(self) -> Report:
        if self.status != Status.OK:
            return failure("Information", self.status)
        parts = [
            matrix_table(self.jacobian, self.moment_names, self.names, "Jacobian"),
            matrix_table(self.matrix, self.names, self.names, "information"),
            self.s_test.summary,
            self.covariance.conventions,
        ]
        return Report("Information", parts)


def directions_at_once(signature: Signature) -> int:
    """How many derivatives of the moment matrix to hold in memory together."""
    return max(_JACOBIAN_BYTES // signature.matrix_bytes, 1)


@jax.custom_jvp
def _magnitude(values: Array) -> Array:
    """Absolute values whose derivatives are absolute too, so that nothing cancels in a sum of them."""
    return jnp.abs(values)


_magnitude.defjvp(lambda values, changes: (jnp.abs(*values), jnp.abs(*changes)))


def mean_jacobian(moments: BoundMoments, weights: Array, at: Array | None = None) -> Array:
    """The derivative of the weighted mean of the moments, a few parameters at a time if the sample is large."""
    point = moments.point if at is None else at

    still, still_point, still_weights = lax.stop_gradient((moments, point, jnp.abs(weights)))

    def column(direction: Array) -> Array:
        mean = jax.jvp(lambda point: moments.mean(point, weights), [point], [direction])[1]
        size = jax.jvp(lambda point: still.mean(point, still_weights, _magnitude), [still_point], [direction])[1]
        return mean - lax.stop_gradient(jnp.where(jnp.abs(mean) < _CANCELLED * size, mean, 0))

    return map_in_chunks(column, jnp.eye(len(point)), directions_at_once(moments.signature)).T


def s_test_of(statistic: Array, covariance: LongRunCovariance) -> HypothesisTest:
    """The S test with this statistic."""
    null, df = "the moments hold at these parameters", len(covariance.matrix)
    return HypothesisTest.of("S", null, statistic, df, covariance.df, covariance.status_as_weight)


def zero_mean_test(series: Array, covariance: LongRunCovariance) -> HypothesisTest:
    """The S test that a (k, n) series with this long-run covariance has mean zero."""
    return s_test_of(series.shape[1] * jnp.sum((whitener(covariance.matrix) @ series.mean(axis=1)) ** 2), covariance)


def assemble(
    names: tuple[str, ...], jacobian: Array, covariance: LongRunCovariance, s_test: HypothesisTest
) -> Information:
    """The information that goes with G and S."""
    status = first_failure(
        (covariance.status != Status.OK, covariance.status),
        (~jnp.isfinite(jacobian).all(), Status.NOT_FINITE),
        (True, covariance.status_as_weight),
    )
    whitened = whitener(covariance.matrix) @ jacobian
    return Information(
        jacobian, covariance, nan_unless(status == Status.OK, whitened.T @ whitened), s_test, status, names
    )


@compiled
def sample_information(moments: BoundMoments, covariance: Covariance) -> Information:
    """The information in a sample."""
    signature, series = moments.signature, moments(moments.point)
    estimate = covariance.estimate(series, signature.moment_names)
    jacobian = mean_jacobian(moments, jnp.asarray(1 / signature.rows))
    return assemble(signature.free_names, jacobian, estimate, zero_mean_test(series, estimate))


def are_probabilities(weights: Any) -> Any:
    """Whether weights are not negative and sum to 1."""
    return (weights >= 0).all() & (abs(weights.sum() - 1) < 1e-8)


def population_information(moments: BoundMoments, weights: Array) -> Information:
    """The information in independent draws from the rows, with these probabilities."""
    signature, series = moments.signature, moments(moments.point)
    deviations = Robust().deviations(series, weights)
    estimate = LongRunCovariance.of(
        (deviations * weights) @ deviations.T,
        "the population's, with independent periods",
        signature.moment_names,
        df=np.inf,
        valid=are_probabilities(weights),
    )
    white = whitener(estimate.matrix)
    # In an endless sample, any failure of the moments beyond the error of the quadrature is detected for certain.
    statistic = jnp.where(jnp.sum((white @ (series @ weights)) ** 2) < 1e-12, 0.0, jnp.inf)
    return assemble(signature.free_names, mean_jacobian(moments, weights), estimate, s_test_of(statistic, estimate))


def explain_derivative(jacobian: np.ndarray, signature: Signature) -> str | None:
    """Name a derivative that is not finite, if there is one."""
    if (finite := np.isfinite(jacobian)).all():
        return None
    # One infinite derivative turns the others in its row to NaN.
    rows, columns = np.nonzero(np.isinf(jacobian) if np.isinf(jacobian).any() else ~finite)
    return (
        f"The derivative of moment {signature.moment_names[rows[0]]!r} is not finite in "
        f"{listing(dict.fromkeys(signature.free_names[column] for column in columns))}. Move away from the edge of "
        "the parameter space, or look for a root or logarithm of zero, even in the unused branch of a jnp.where."
    )


def explain_information(result: Information, moments: BoundMoments, sample: Sample, covariance: Covariance) -> str:
    """Why the information could not be computed."""
    matrix = require_finite_moments(moments, sample)
    if message := explain_derivative(np.asarray(result.jacobian), moments.signature):
        return message
    if np.abs(matrix).max() > 1e140:
        return OVERFLOW
    return covariance.explain_singular(matrix, result.moment_names)


@suggests_keywords
def information(moments: Moments, params: Params, data: Any, covariance: Covariance = HAC()) -> Information:
    """G, S and I = G'S⁻¹G for a moment function at the given parameters.

    Args:
        moments: A moment function, or a ``Model``, whose fixed parameters are left out.
        params: A dict of scalars and arrays, or one flat array.
        data: An array, a pytree of arrays, or a pandas or polars frame, oldest row first.
        covariance: ``HAC()``, ``Robust()`` or ``Clustered(groups)``.
    """
    bound, sample = bind(moments, params, data)
    require(len(bound.signature.free) > 0, "Every parameter is fixed. Leave at least one free.")
    require_covariance(covariance, bound.signature.rows, len(bound.signature.moment_names), sample.indexes)
    result = sample_information(bound, covariance)
    if has_failed(result):
        raise ValueError(explain_information(result, bound, sample, covariance))
    return result
