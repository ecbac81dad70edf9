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

# Twice the log-likelihood ratio at which two bands disagree. By chance, about one comparison in 100,000 does.
_DEVIANCE = 20
_ROWS_PER_MOMENT_AND_BANDWIDTH = 4


def contradicted(means: Array, counts: np.ndarray, unevenness: Array | float = 1.0) -> Array:
    """Which bands a narrower one contradicts, given (series, bands) means of so many ordinates each."""
    ratios = means[:, :, None] / means[:, None]
    deviances = 2 * counts[:, None] * (ratios - 1 - jnp.log(ratios)) / jnp.reshape(unevenness, (-1, 1, 1))
    return jnp.any((deviances > _DEVIANCE) & (counts[:, None] < counts), axis=(0, 1))


def flat_band(series: Array, bandwidth: Array) -> Array:
    """How many of the lowest frequencies of a (k, n) series look flat, or 0 if all that this bandwidth spans do."""
    series, rows = lax.stop_gradient(series), series.shape[1]
    counts = 2 ** np.arange(2, max(rows // 4, 4).bit_length())

    def band_means(spectrum: Array, length: int) -> Array:
        stops = np.clip(counts * length // rows, 1, len(spectrum) - 1)
        low = spectrum[1 : stops[-1] + 1]
        return jnp.cumsum(low.real**2 + low.imag**2)[stops - 1] / stops

    means, squares = map_spectra(band_means, series), series**2
    # Uneven volatility ties neighbouring frequencies together, which leaves fewer degrees of freedom.
    unevenness = jnp.maximum(ratio_or_zero(jnp.mean(squares**2, axis=1), 3 * squares.mean(axis=1) ** 2), 1)
    spanned = counts <= rows / (2 * bandwidth)
    widest = jnp.max(jnp.where(spanned & ~contradicted(means, counts, unevenness), counts, 0))
    return jnp.where(widest == jnp.max(jnp.where(spanned, counts, 0)), 0, widest).astype(jnp.int32)


def widen(bandwidth: Array, band: Array, size: int, rows: int) -> Array:
    """The bandwidth that spans half of the flat band, but not so wide that S would be nearly singular."""
    wide = jnp.minimum(rows / jnp.maximum(band, 1), rows / (_ROWS_PER_MOMENT_AND_BANDWIDTH * size))
    return jnp.where(band > 0, jnp.maximum(bandwidth, wide), bandwidth)
