"""Draws of X = Σ wᵢ χ²₁, two terms from each 64-bit random word.

By Box and Muller, two squared normals are R sin²θ and R cos²θ, with R = −2 ln U and θ uniform. U takes 40 of
the bits, so the upper tail is whole down to a probability of 1e-12; single-precision normals end near 1e-7.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_ANGLE_BITS = 24
# XLA vectorises neither the sine nor the logarithm of a float64, and they would take most of the time. These two
# series are exact to 1e-13 on the ranges used.
_SINE_SERIES = [(-1) ** term / math.factorial(2 * term + 1) for term in range(9)]
_ARTANH_SERIES = [1 / (2 * term + 1) for term in range(9)]
_BITS_OF_ROOT_HALF = int(np.float64(0.5**0.5).view(np.int64))


def _odd_series(coefficients: list[float], x: Array) -> Array:
    return x * functools.reduce(lambda total, coefficient: total * x**2 + coefficient, reversed(coefficients))


def _log(x: Array) -> Array:
    """ln x = e ln 2 + 2 artanh((m − 1)/(m + 1)), where x = m 2^e with m between √½ and √2."""
    bits = x.view(jnp.int64)
    exponent = (bits - _BITS_OF_ROOT_HALF) >> 52
    mantissa = (bits - (exponent << 52)).view(jnp.float64)
    return exponent.astype(jnp.int32).astype(float) * np.log(2) + 2 * _odd_series(
        _ARTANH_SERIES, (mantissa - 1) / (mantissa + 1)
    )


def chi2_pairs(words: Array) -> tuple[Array, Array]:
    """Two independent χ²₁ variates from each uint64."""
    uniform = ((words >> _ANGLE_BITS).astype(jnp.int64).astype(float) + 0.5) * 2.0 ** (_ANGLE_BITS - 64)
    angle = ((words & (2**_ANGLE_BITS - 1)).astype(jnp.int32).astype(float) + 0.5) * (np.pi / 2 / 2**_ANGLE_BITS)
    radius, share = -2 * _log(uniform), jnp.minimum(_odd_series(_SINE_SERIES, angle) ** 2, 1)
    return radius * share, radius * (1 - share)


def weighted_draws(key: Array, weights: Array, count: int) -> Array:
    """``count`` draws for each row of (batch, D) weights, all rows from the same χ² variates."""
    pairs = -(-weights.shape[1] // 2)
    first, second = chi2_pairs(jax.random.bits(key, (pairs, count), jnp.uint64))
    weights = jnp.pad(weights, ((0, 0), (0, 2 * pairs - weights.shape[1])))
    return weights[:, :pairs] @ first + weights[:, pairs:] @ second
