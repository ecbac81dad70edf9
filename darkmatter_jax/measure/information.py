"""The Jacobian G, the long-run covariance S and the information G'S⁻¹G of a set of moments."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from darkmatter_jax.covariance.base import Covariance, LongRunCovariance, matrix_table
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inputs.checks import require, suggests_keywords
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.moments.diagnosis import explain_derivative, explain_jumps
from darkmatter_jax.moments.model import Moments
from darkmatter_jax.moments.problem import pose
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.moments.source import Remarks, Source
from darkmatter_jax.numerics.linalg import whitener
from darkmatter_jax.report import Printable, Report, failure
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.shapes import Code, Jacobian, Mean, ParameterMatrix
from darkmatter_jax.status import Status, first_failure, has_failed, nan_unless


class Information(Printable):
    """What a set of moments says about its free parameters, per observation.

    Attributes:
        mean: ḡ, the mean of the moments.
        jacobian: G, the mean derivative of the moments, of shape (moments, parameters).
        covariance: The long-run covariance; ``covariance.matrix`` is S.
        matrix: I = G'S⁻¹G. It is singular if the moments do not identify the parameters.
        s_test: The test that the moments have mean zero at these parameters.
        status: ``Status.OK``, or why the matrix is NaN.
    """

    main_fields = ("jacobian", "covariance", "matrix", "s_test", "status")

    mean: Mean
    jacobian: Jacobian
    covariance: LongRunCovariance
    matrix: ParameterMatrix
    s_test: HypothesisTest
    status: Code
    remarks: Remarks
    signature: Signature = eqx.field(static=True)

    @property
    def names(self) -> tuple[str, ...]:
        """The free parameters, in the order of the matrices. Nuisance parameters come last."""
        return self.signature.theta_names + self.signature.nuisance_names

    @property
    def moment_names(self) -> tuple[str, ...]:
        """The moments, in the order of the matrices."""
        return self.signature.moment_names

    def report(self) -> Report:
        if self.status != Status.OK:
            return failure("Information", self.status)
        parts = [
            matrix_table(self.jacobian, self.moment_names, self.names, "Jacobian"),
            matrix_table(self.matrix, self.names, self.names, "information"),
            self.s_test.summary,
            " ".join([self.covariance.conventions, *self.remarks.sentences(self.signature)]),
        ]
        return Report("Information", parts)


def s_statistic(source: Source, estimate: LongRunCovariance) -> HypothesisTest:
    """Stock and Wright's test that the moments hold at the source's point, where S has this estimate."""
    statistic = source.statistic(whitener(estimate.matrix) @ source.mean(source.point))
    null = "the moments hold at these parameters"
    return HypothesisTest.of("S", null, statistic, len(estimate.matrix), estimate.df, estimate.status_as_weight)


def information_of(source: Source) -> Information:
    """The information in a source that has been made ready near its point, inside compiled code."""
    point = source.point
    estimate = source.covariance(point)
    jacobian = source.jacobian(point)[:, source.signature.theta_first]
    status = first_failure(
        (estimate.status != Status.OK, estimate.status),
        (~jnp.isfinite(jacobian).all(), jnp.where(source.smoothed.any(), Status.JUMPS, Status.NOT_FINITE)),
        (True, estimate.status_as_weight),
    )
    whitened = whitener(estimate.matrix) @ jacobian
    return Information(
        mean=source.mean(point),
        jacobian=jacobian,
        covariance=estimate,
        matrix=nan_unless(status == Status.OK, whitened.T @ whitened),
        s_test=s_statistic(source, estimate),
        status=status,
        remarks=source.remarks(point),
        signature=source.signature,
    )


@compiled
def _information(source: Source) -> Information:
    return information_of(source.near(source.point))


def explain_information(result: Information, source: Source, sample: Sample) -> str:
    """Why the information could not be computed."""
    source.require_finite(sample)
    if result.status == Status.JUMPS:
        return explain_jumps(result.remarks.smoothed, source.signature)
    jacobian = np.asarray(result.jacobian)[:, np.argsort(source.signature.theta_first)]
    return explain_derivative(jacobian, source.signature) or source.explain_singular()


@suggests_keywords
def information(moments: Moments, params: Params, data: Any, covariance: Covariance | None = None) -> Information:
    """G, S and I = G'S⁻¹G for a moment function at the given parameters.

    Args:
        moments: A moment function, or a ``Model``, whose fixed parameters are left out.
        params: A dict of scalars and arrays, one flat array, or a fit.
        data: An array, a pytree of arrays, or a pandas or polars frame, oldest row first.
        covariance: ``HAC()``, ``Robust()`` or ``Clustered(groups)``. The default is the first, or the fit's.

    Returns:
        The three matrices with their names, and the S test.
    """
    (source, *_), sample = pose(moments, params, data, covariance)
    require(len(source.signature.free) > 0, "Every parameter is fixed. Leave at least one free.")
    result = _information(source)
    if has_failed(result):
        raise ValueError(explain_information(result, source, sample))
    return result
