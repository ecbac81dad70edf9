"""A HAC estimate to first order in its series and row weights, which is far cheaper to differentiate than itself."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp

from darkmatter_jax.covariance.base import Covariance, LongRunCovariance
from darkmatter_jax.covariance.prewhitening import filter_residuals
from darkmatter_jax.covariance.rows import Rows
from darkmatter_jax.numerics.linalg import inverse
from darkmatter_jax.shapes import RowWeights, Scalar, Series


class FirstOrder(Covariance):
    """With the filter and bandwidth held, nS = r K r' for residuals r. It moves by dr (r K)' and its transpose."""

    known: LongRunCovariance
    neighbours: Series  # r K
    count: Scalar | int
    center: bool = eqx.field(static=True)

    def estimate(self, series: Series, names: tuple[str, ...], weights: RowWeights | None = None) -> LongRunCovariance:
        rows = Rows(series.shape[1], weights)
        known = self.known
        residuals = filter_residuals(self.deviations(series, weights), rows, known.filter, known.prewhitening)
        scales = jnp.sqrt(jnp.diag(known.matrix))
        units = scales[:, None] / scales
        half = inverse(jnp.eye(len(series)) - known.filter / units) * units @ (residuals @ self.neighbours.T)
        return dataclasses.replace(known, matrix=(half + half.T - self.count * known.matrix) / rows.count)
