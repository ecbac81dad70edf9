"""Bootstrap samples of a moment series that keep the dependence which its covariance estimator allows for.

Each scheme's ``draw(key)`` gives the weight of each original row in the new sample, and the new covariance.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from darkmatter_jax.covariance import HAC, Clustered, Covariance, LongRunCovariance
from darkmatter_jax.covariance.bandwidth import andrews
from darkmatter_jax.covariance.kernels import KERNELS
from darkmatter_jax.covariance.prewhitening import NONE

_FEWEST_BLOCKS = 5


def _recolour(matrix: Array, start: Array, shocks: Array) -> Array:
    def advance(state: Array, shock: Array) -> tuple[Array, Array]:
        state = matrix @ state + shock
        return state, state

    return lax.scan(advance, start, shocks)[1]


class Blocks(eqx.Module):
    """Circular blocks of rows.

    Every join between blocks breaks the serial correlation, which would bias a persistent series badly. So for a
    HAC estimator the blocks are taken from the residuals of a VAR(1) filter, and then fed back through it.
    """

    covariance: Covariance
    series: Array
    residuals: Array
    filter: Array | None
    skipped: Array
    length: Array

    @classmethod
    def of(cls, covariance: Covariance, series: Array, slopes: Array, length: Any) -> "Blocks":
        """``slopes`` is a (k, n) series of derivatives, whose persistence the blocks must span as well."""
        if not isinstance(covariance, HAC):
            return cls(covariance, series, series, None, jnp.int32(0), jnp.int32(1 if length is None else length))
        rows, (fitted, scales) = series.shape[1], HAC().filtered(series)
        skipped = jnp.int32(fitted.form != NONE)
        if length is None:
            sample = covariance.estimate(series, ())
            # The best length for circular blocks equals the best Bartlett bandwidth.
            lengths = (
                andrews(fitted.residuals, None, skipped, KERNELS["bartlett"]),
                andrews(HAC().deviations(slopes), None, 0, KERNELS["bartlett"]),
                rows ** (1 / 3),
                # Blocks must span a slow component too, or the new samples would lack it.
                jnp.where(sample.flat_band > 0, 2 * sample.bandwidth, 0),
            )
            length = jnp.minimum(jnp.ceil(jnp.array(lengths).max()), max(rows // _FEWEST_BLOCKS, 1))
        matrix = fitted.matrix * scales[:, None] / scales
        return cls(covariance, series, fitted.residuals * scales[:, None], matrix, skipped, jnp.int32(length))

    def draw(self, key: Array) -> tuple[Array, LongRunCovariance]:
        rows = self.series.shape[1]
        usable, (block, offset) = rows - self.skipped, jnp.divmod(jnp.arange(rows, dtype=jnp.int32), self.length)
        picks = self.skipped + (jax.random.randint(key, (rows,), 0, usable, jnp.int32)[block] + offset) % usable
        sample = self.residuals.T[picks]
        if (matrix := self.filter) is not None:
            mean = self.series.mean(axis=1)
            sample = mean + _recolour(matrix, self.series[:, picks[0] - self.skipped] - mean, sample)
        return jnp.zeros(rows).at[picks].add(1 / rows), self.covariance.estimate(sample.T, ())


class Clusters(eqx.Module):
    """Whole clusters."""

    covariance: Clustered
    series: Array

    @property
    def length(self) -> Array:
        return jnp.int32(0)

    def draw(self, key: Array) -> tuple[Array, LongRunCovariance]:
        rows, clusters = self.series.shape[1], self.covariance.count
        # The number of clusters may be traced, so draw one for every row and keep only the first.
        copies = jnp.bincount(
            jax.random.randint(key, (rows,), 0, clusters), 1.0 * (jnp.arange(rows) < clusters), length=rows
        )
        total = copies[self.covariance.codes].sum()
        weights = copies[self.covariance.codes] / total
        sums = self.covariance.sums(self.covariance.deviations(self.series, weights))
        return weights, LongRunCovariance.of((sums * copies) @ sums.T / total, "", (), df=clusters - 1)
