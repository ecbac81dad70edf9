"""Find the horizon over which filtered moments are still correlated, and a bandwidth that spans it.

The bandwidth rules read only the first autocorrelations. A faint slow component, such as long-run risk, barely moves
those, yet can be most of S. It shows in a variance ratio. Overlapping sums leave, after an AR(1) filter, a negative
autocorrelation at the length of the overlap and nowhere else.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.covariance.bandwidth import lag, ratio_or_zero
from darkmatter_jax.covariance.kernels import autocovariances
from darkmatter_jax.covariance.rows import Rows
from darkmatter_jax.shapes import Flag, Scalar, Series

# Twice the log-likelihood ratio at which two estimates disagree. By chance, about one comparison in 100,000 does.
_DEVIANCE = 20


class Band(NamedTuple):
    """The low frequencies over which a spectrum looks flat."""

    frequencies: Array  # how many, which is the degrees of freedom that they give; 0 if no correlation was found
    overlapping: Flag  # whether the moments look like overlapping sums, which are better left unfiltered


def _fewest_df(size: int) -> int:
    """The degrees of freedom that keep the noise in the inverse of S within bounds."""
    return 3 * size + 1


def _deviance(ratio: Array, df: Array) -> Array:
    """The evidence against 1 for a ratio that is χ²/df."""
    return df * (ratio - 1 - jnp.log(ratio))


def contradicted(means: Array, df: Array, unevenness: Array | float = 1.0) -> Array:
    """Which of (series, bands) estimates of S, with these degrees of freedom, are at odds with one that has fewer."""
    deviances = _deviance(means[:, :, None] / means[:, None], df[:, None]) / jnp.reshape(unevenness, (-1, 1, 1))
    return jnp.any((deviances > _DEVIANCE) & (df[:, None] < df), axis=(0, 1))


def _unevenness(squares: Series, rows: Array | int) -> Array:
    """How far persistent volatility, or a few huge rows, inflate the variance of each column's autocorrelations."""
    fourth = jnp.maximum(jnp.sum(squares * lag(squares), axis=1), jnp.sum(squares**2, axis=1) / 9)
    return jnp.maximum(ratio_or_zero(rows * fourth, squares.sum(axis=1) ** 2), 1)


def _strongest_lag(correlations: Array, rows: Array | int, unevenness: Array) -> Array:
    """Each column's lag with the largest autocorrelation, or 0 if chance could explain it."""
    size, count = correlations.shape
    lags = jnp.arange(count)
    # The rules see the first lag, and nothing can be done about one beyond the widest bandwidth allowed.
    evidence = jnp.where((lags >= 2) & (lags * _fewest_df(size) <= rows), rows * correlations**2 / unevenness, 0)
    return jnp.where(evidence.max(axis=1) > 2 * jnp.log(1.0 * rows * size) + 2, evidence.argmax(axis=1), 0)


def _ratio_horizons(correlations: Array, rows: Array | int, unevenness: Array) -> tuple[Scalar, Scalar]:
    """The horizon of the most telling variance ratio, and the longest that a longer one contradicts; 0 for none."""
    size, count = correlations.shape
    horizons = 2 ** (jnp.arange(3, int(2 * np.log2(count)) + 1) / 2)
    df = 1.5 * rows / horizons
    windows = jnp.maximum(1 - jnp.arange(count) / horizons[:, None], 0)
    ratios = (2 * correlations @ windows.T - 1) / (1 - horizons / rows)
    # NaN fails every comparison below. The margin keeps rounding from deciding at a power of 2.
    ratios = jnp.where(4 * horizons <= rows + 1e-6, ratios, jnp.nan)
    # As with BIC the threshold grows with the data, so that few samples of any size pass it by chance. A ratio falls
    # by chance more easily than it rises, and a false fall would shorten intervals.
    threshold = (jnp.log(rows * size**2.0) - 1) * jnp.where(ratios > 1, 1, 3)
    found = (_deviance(ratios, df) > threshold * unevenness).any(axis=1)
    strongest = horizons[jnp.argmax(jnp.where(ratios > 0, (ratios - 1) ** 2 * df, 0), axis=1)]
    return jnp.max(found * strongest), jnp.max(contradicted(ratios, df, unevenness) * horizons)


def flat_band(residuals: Series, sample: Rows, gain: Scalar | float = jnp.inf) -> Band:
    """The band for residuals that should be white. ``gain`` is the most by which their filter raised a variance."""
    residuals = lax.stop_gradient(residuals)
    rows = sample.span
    products = autocovariances(residuals, max(sample.length // 4, 2) + 1)
    # A constant column passes for white noise.
    correlations = jnp.where(jnp.arange(products.shape[1]) == 0, 1, ratio_or_zero(products, products[:, :1]))
    unevenness = _unevenness(residuals**2, rows)[:, None]

    single = _strongest_lag(correlations, rows, unevenness)
    negative = jnp.take_along_axis(correlations, single[:, None], axis=1)[:, 0] < 0
    # The sum of h shocks has a gain of 2h. A column with far more is persistent for another reason.
    overlapping = gain < 4 * jnp.max(single * negative)
    summed, masked = _ratio_horizons(correlations, rows, unevenness)

    # A filter that stays bends the spectrum near zero, which takes twice the bandwidth.
    horizon = jnp.maximum(summed, single.max() * jnp.where(overlapping, 1, 2))
    # The first width has the rate at which bias balances noise. The second is for a slower component behind it.
    width = jnp.maximum(horizon**0.8 * rows**0.2, 2 * masked)
    frequencies = jnp.maximum(jnp.floor(ratio_or_zero(rows, width) + 1e-6), _fewest_df(len(residuals)))
    return Band(jnp.where(width > 0, frequencies, 0).astype(jnp.int32), overlapping)
