"""Lag windows, and the sum of autocovariances that they weight."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.runtime.batching import map_in_chunks

# Long series are transformed a few columns at a time, or the padded copies would set the peak memory.
_TRANSFORM_BYTES = 2**26
MOST_DIRECT_LAGS = 16


class Kernel(NamedTuple):
    """A lag window with the constants of its optimal bandwidth, ``scale * (alpha * n) ** (1 / (2 * order + 1))``."""

    weight: Callable[[Array], Array]
    order: int
    scale: float
    pilot_rate: float  # Newey and West's pilot lags grow as n to this power
    width: float  # the integral of its square, so that an estimate has n / (width * bandwidth) degrees of freedom


def _bartlett(x: Array) -> Array:
    return jnp.maximum(1 - x, 0)


def _parzen(x: Array) -> Array:
    return jnp.where(x <= 0.5, 1 - 6 * x**2 + 6 * x**3, 2 * _bartlett(x) ** 3)


def _quadratic_spectral(x: Array) -> Array:
    z = 6 * np.pi / 5 * x
    # The closed form cancels near zero.
    near, far = jnp.minimum(z, 0.1) ** 2, jnp.maximum(z, 0.1)
    series = 1 - near / 10 + near**2 / 280 - near**3 / 15120 + near**4 / 1330560
    return jnp.where(z < 0.1, series, 3 * (jnp.sin(far) / far - jnp.cos(far)) / far**2)


KERNELS = {
    "quadratic-spectral": Kernel(_quadratic_spectral, 2, 1.3221, 2 / 25, 1.0),
    "bartlett": Kernel(_bartlett, 1, 1.1447, 2 / 9, 2 / 3),
    "parzen": Kernel(_parzen, 2, 2.6614, 4 / 25, 151 / 280),
}


def padded_length(least: int) -> int:
    """A length of at least ``least`` with no prime factor above 5, at which a Fourier transform is quick."""
    return min(odd << max((-(-least // odd) - 1).bit_length(), 1) for odd in (1, 3, 5, 9, 15, 25, 27, 45))


def by_lags(series: Array, weights: Array) -> Array:
    """Σ over rows s and t of ``weights[|s − t|] x_s x_t'``, in O(n) time, for the few lags that these weights cover."""
    rows, lags = series.shape[1], len(weights) - 1
    padded, weights = jnp.pad(series.T, ((lags, 0), (0, 0))), weights.at[0].multiply(0.5)
    terms = (weights[lag] * padded[lags - lag : lags - lag + rows] for lag in range(lags + 1))
    half = series @ functools.reduce(jnp.add, terms)
    return half + half.T


def _map_spectra(function: Callable[[Array], Array], series: Array, lags: int, kept: int) -> Array:
    """The first entries of the inverse of ``function(transform)``, for each row of a (k, n) series.

    The rows are padded with zeros, so that none of so many lags wraps round.
    """
    length = padded_length(series.shape[1] + lags - 1)
    chunk = max(_TRANSFORM_BYTES // (8 * length), 1)
    return map_in_chunks(lambda row: jnp.fft.irfft(function(jnp.fft.rfft(row, length)), length)[:kept], series, chunk)


def autocovariances(series: Array, lags: int) -> Array:
    """Σ x_t x_{t−j} for each row of a (k, n) series and each j below ``lags``."""
    return _map_spectra(lambda spectrum: spectrum.real**2 + spectrum.imag**2, series, lags, lags)


def smoothed(series: Array, weights: Array) -> Array:
    """Σ over rows s of ``weights[|s − t|] x_s``, for each row t of a (k, n) series, in O(n log n) time."""
    rows = series.shape[1]
    window = 2 * jnp.fft.rfft(weights, padded_length(2 * rows - 1)).real - weights[0]
    return _map_spectra(lambda spectrum: window * spectrum, series, rows, rows)
