"""Widen an automatic bandwidth when the series has a slow component that the rule cannot see.

The rules read only the first autocorrelations. A small persistent component, such as long-run risk, barely moves
those, yet can be most of S however long the sample. It shows in the periodogram, whose mean over the m lowest
frequencies estimates S as a χ² with 2m degrees of freedom. Following Lepski, take the widest such band that no
narrower one contradicts.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.covariance.bandwidth import ratio_or_zero
from darkmatter_jax.covariance.kernels import map_spectra
from darkmatter_jax.covariance.sample import Sample

# Twice the log-likelihood ratio at which two bands disagree. By chance, about one comparison in 100,000 does.
_DEVIANCE = 20
_ROWS_PER_MOMENT_AND_BANDWIDTH = 4


def contradicted(means: Array, counts: np.ndarray, unevenness: Array | float = 1.0) -> Array:
    """Which bands a narrower one contradicts, given (series, bands) means of so many ordinates each."""
    ratios = means[:, :, None] / means[:, None]
    deviances = 2 * counts[:, None] * (ratios - 1 - jnp.log(ratios)) / jnp.reshape(unevenness, (-1, 1, 1))
    return jnp.any((deviances > _DEVIANCE) & (counts[:, None] < counts), axis=(0, 1))


def flat_band(series: Array, bandwidth: Array, sample: Sample) -> Array:
    """How many of the lowest frequencies of a (k, n) series look flat, or 0 if all that this bandwidth spans do."""
    series, rows = lax.stop_gradient(series), series.shape[1]
    counts = 2 ** np.arange(2, max(rows // 4, 4).bit_length())

    # Taken from the autocovariances, the bands do not depend on the length of the array that holds the sample.
    products = map_spectra(lambda spectrum, length: jnp.fft.irfft(abs(spectrum) ** 2, length)[:rows], series)
    windows = jnp.sinc((2 * counts[:, None] + 1) * jnp.arange(rows) / sample.span)
    means = (2 * products @ windows.T - products[:, :1]) * (1 + 0.5 / counts)
    squares = series**2
    # Uneven volatility ties neighbouring frequencies together, which leaves fewer degrees of freedom.
    unevenness = jnp.maximum(ratio_or_zero(sample.span * jnp.sum(squares**2, 1), 3 * squares.sum(1) ** 2), 1)
    spanned = counts <= jnp.minimum(sample.span / (2 * bandwidth), jnp.maximum(sample.span // 4, 4))
    widest = jnp.max(jnp.where(spanned & ~contradicted(means, counts, unevenness), counts, 0))
    return jnp.where(widest == jnp.max(jnp.where(spanned, counts, 0)), 0, widest).astype(jnp.int32)


def widen(bandwidth: Array, band: Array, size: int, rows: Array | int) -> Array:
    """The bandwidth that spans half of the flat band, but not so wide that S would be nearly singular."""
    wide = jnp.minimum(rows / jnp.maximum(band, 1), rows / (_ROWS_PER_MOMENT_AND_BANDWIDTH * size))
    return jnp.where(band > 0, jnp.maximum(bandwidth, wide), bandwidth)
