"""The default long-run covariance of many independent paths, with one bandwidth chosen from them all.

A bandwidth that suits one path leaves a bias near that path's own error, and averaging over paths removes the error
but not the bias. So each path gives its mean periodogram over a ladder of low bands, and the pool picks a rung.
"""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.covariance.base import LongRunCovariance
from darkmatter_jax.covariance.hac import HAC
from darkmatter_jax.covariance.horizon import contradicted
from darkmatter_jax.numerics.linalg import whitener
from darkmatter_jax.runtime.pytrees import pytree, static

_FEWEST_DF, _FEWEST_DF_PER_MOMENT = 64, 8
# The widest band that passes can still be biased by several errors. A quarter of it has a sixteenth of that bias.
_RUNGS_BELOW_A_CONTRADICTED_BAND = 3
_METHOD = "HAC, flat spectral window, bandwidth {bandwidth} (chosen from all paths), prewhitening by BIC, centred"


@pytree
class Ladder:
    """The bands among which so many paths choose."""

    paths: int = static()

    def _counts(self, size: int, rows: int) -> np.ndarray:
        """How many frequencies each band holds. The last holds them all."""
        counts, fewest = 2 ** np.arange((rows // 4).bit_length()), max(_FEWEST_DF, _FEWEST_DF_PER_MOMENT * size)
        return np.append(counts[2 * counts * self.paths >= fewest], rows // 2)

    def estimate(self, series: Array, names: tuple[str, ...]) -> tuple[LongRunCovariance, Array]:
        """One path's estimate from all frequencies, and its matrix from each band."""
        size, rows = series.shape
        fitted, scales = HAC().filtered(series)
        residuals = fitted.recoloured() * scales[:, None]
        transform, total, matrices = jnp.fft.rfft(residuals)[:, 1:], 0, []
        for low, high in itertools.pairwise([0, *self._counts(size, rows)[:-1]]):
            waves = jnp.concatenate([transform[:, low:high].real, transform[:, low:high].imag], axis=1)
            total += waves @ waves.T
            matrices.append(total / (high * rows))
        whole = LongRunCovariance.of(residuals @ residuals.T / rows, _METHOD, names, rows - 1, capped=fitted.capped)
        return whole, jnp.stack([*matrices, whole.matrix])

    def choose(self, matrices: Array, rows: int) -> tuple[Array, Array, Array]:
        """Of (paths, bands, k, k) matrices, one band's; its frequencies; and whether none was narrow enough."""
        size, pooled = matrices.shape[-1], lax.stop_gradient(matrices).mean(axis=0)
        counts, white = self._counts(size, rows), whitener(pooled[-1])
        # A slow component can hide in what is left of a moment after the others, so those are watched too.
        watched = jnp.concatenate([jnp.eye(size), white.T @ white])
        failed = contradicted(
            jnp.einsum("ai,bij,aj->ab", watched, pooled, watched), jnp.asarray(2 * self.paths * counts)
        )
        rung = jnp.where(failed.any(), jnp.argmax(failed) - _RUNGS_BELOW_A_CONTRADICTED_BAND, len(counts) - 1)
        return matrices[:, jnp.maximum(rung, 0)], jnp.asarray(counts)[jnp.maximum(rung, 0)], rung < 0
