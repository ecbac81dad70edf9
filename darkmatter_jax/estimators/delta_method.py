"""Inference on functions of an estimate: the delta method and Wald tests."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inputs.checks import listing, require_level
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.moments.functions import Function, trace_function
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.numerics.linalg import is_definite, whitener
from darkmatter_jax.numerics.tails import student_critical_value
from darkmatter_jax.report import Printable, Report, Table, failure, number
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static
from darkmatter_jax.status import Status, first_failure, has_failed, nan_unless


class Interval(NamedTuple):
    """The ends of confidence intervals."""

    low: Any
    high: Any


class Uncertainty(NamedTuple):
    """An estimate and its sampling law."""

    values: Array  # every parameter, fixed ones included
    cov: Array  # of the free ones; zero for those on a bound
    irregular: Array  # which free ones have no standard error
    df: Array
    status: Array

    def multiplier(self, level: Any) -> Array:
        """The half-width of a confidence interval, in standard errors."""
        return student_critical_value(level, self.df)


class Estimate(Printable):
    """A function of the parameters at their estimate.

    Attributes:
        cov: The covariance of its values, in the order of ``names``.
        status: ``Status.OK``, or why the standard errors are NaN.
    """

    main_fields = ("value", "se", "status")

    cov: Array
    status: Array
    flat: Array
    uncertainty: Uncertainty
    _function: Function

    @property
    def names(self) -> tuple[str, ...]:
        """The function's values, element by element."""
        return self._function.names

    @property
    def value(self) -> Any:
        """The estimate, in the structure that the function returns."""
        return self._function.structure(self.flat)

    @property
    def _errors(self) -> Array:
        return jnp.sqrt(jnp.diagonal(self.cov, axis1=-2, axis2=-1))

    @property
    def se(self) -> Any:
        """Its standard error, in the same structure."""
        return self._function.structure(self._errors)

    def _ends(self, level: Any) -> list[Array]:
        width = self.uncertainty.multiplier(require_level(level))[..., None] * self._errors
        return [self.flat - width, self.flat + width]

    def confidence_interval(self, level: Any = 0.95) -> Interval:
        """``low`` and ``high``, from the same t law as the fit's own intervals."""
        return Interval(*map(self._function.structure, self._ends(level)))

    def report(self) -> Report:
        if self.status != Status.OK:
            return failure("Delta method", self.status)
        parts = zip(self.names, self.flat, self._errors, *self._ends(0.95), strict=True)
        rows = [
            [name, number(value, se), se, number(low, se), number(high, se)] for name, value, se, low, high in parts
        ]
        return Report("Delta method", [Table(["", "estimate", "s.e.", "95% low", "95% high"], rows)])


@compiled_with_static(2)
def _estimate(function: Function, uncertainty: Uncertainty, signature: Signature) -> tuple[Estimate, Array]:
    values, jacobian = function.linearise(signature, uncertainty.values)
    status = first_failure(
        (uncertainty.status != Status.OK, uncertainty.status),
        (~(jnp.isfinite(values).all() & jnp.isfinite(jacobian).all()), Status.NOT_FINITE),
        (jnp.any((jacobian != 0) & uncertainty.irregular), Status.INVALID_FEATURE),
    )
    cov = nan_unless(status == Status.OK, jacobian @ uncertainty.cov @ jacobian.T)
    return Estimate(cov, status, values, uncertainty, function), jacobian


def delta_method(function: Callable[[Params], Any], uncertainty: Uncertainty, signature: Signature) -> Estimate:
    """The estimate of a function, or an error that says why it has no standard error."""
    if uncertainty.status.ndim:
        return jax.vmap(lambda lane: delta_method(function, lane, signature))(uncertainty)
    estimate, jacobian = _estimate(trace_function(function, signature.layout), uncertainty, signature)
    if not has_failed(estimate) or uncertainty.status != Status.OK:
        return estimate
    if estimate.status == Status.NOT_FINITE:
        raise ValueError("The function or its derivative is not finite at the estimate. Check its domain.")
    resting = np.array(signature.free_names)[np.any(jacobian, axis=0) & np.asarray(uncertainty.irregular)]
    raise ValueError(
        f"The function depends on {listing(resting.tolist())}, which is on a bound or rests on one row or "
        "cluster, and so has no ordinary standard error. See dm.confidence_set."
    )


@compiled
def _wald(estimate: Estimate) -> HypothesisTest:
    white, uncertainty = whitener(estimate.cov), estimate.uncertainty
    status = first_failure(
        (estimate.status != Status.OK, estimate.status), (~is_definite(estimate.cov, white), Status.INVALID_FEATURE)
    )
    statistic, df = jnp.sum((white @ estimate.flat) ** 2), len(white)
    return HypothesisTest.of("Wald", "the function is zero", statistic, df, uncertainty.df, status)


def wald_test(function: Callable[[Params], Any], uncertainty: Uncertainty, signature: Signature) -> HypothesisTest:
    """The test that a function is zero, or an error that says why there is none."""
    estimate = delta_method(function, uncertainty, signature)
    test = _wald
    for _ in range(uncertainty.status.ndim):
        test = jax.vmap(test)
    result = test(estimate)
    if not uncertainty.status.ndim and has_failed(result) and uncertainty.status == Status.OK:
        raise ValueError(
            f"The restrictions {listing(estimate.names)} are redundant, or one does not vary with the free "
            "parameters. Drop it."
        )
    return result
