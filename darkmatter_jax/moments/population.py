"""Moments in a population whose periods are independent draws from a few outcomes, such as quadrature nodes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.covariance import LongRunCovariance
from darkmatter_jax.covariance.base import UNDECIDED
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.moments.source import Remarks, Source
from darkmatter_jax.runtime.pytrees import pytree
from darkmatter_jax.shapes import Jacobian, Point, Scalar


def are_probabilities(weights: Any) -> Any:
    """Whether weights are not negative and sum to 1."""
    return (weights >= 0).all() & (abs(weights.sum() - 1) < 1e-8)


@pytree
class Population(Rows):
    """Rows whose weights are probabilities, so that nothing is estimated."""

    def covariance(self, point: Point, choices: Any = UNDECIDED) -> LongRunCovariance:
        deviations = self.estimator.deviations(self.series(point), self.counts)
        return LongRunCovariance.of(
            (deviations * self.counts) @ deviations.T,
            "the population's, with independent periods",
            self.signature.moment_names,
            df=np.inf,
            valid=are_probabilities(self.counts),
        )

    def jacobian(self, point: Point) -> Jacobian:
        # A few outcomes cannot show the density at a step, so a moment that jumps has no slope here.
        return jnp.where(self.smoothed[:, None], jnp.nan, self.moments.jacobian(point, self.shares))

    def remarks(self, point: Point) -> Remarks:
        return Source.remarks(self, point)

    def statistic(self, whitened: Array) -> Scalar:
        # In an endless sample, any failure of the moments beyond the error of the quadrature is detected for certain.
        return jnp.where(jnp.sum(whitened**2) < 1e-12, 0.0, jnp.inf)
