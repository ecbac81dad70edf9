"""Draws of X = Σ wᵢ χ²₁, two terms from each 64-bit random word.

By Box and Muller, two squared normals are R sin²θ and R cos²θ, with R = −2 ln U and θ uniform. U takes 40 of
the bits, so the upper tail is whole down to a probability of 1e-12; single-precision normals end near 1e-7.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_ANGLE_BITS = 24
# XLA does not vectorise a float64 sine, which would take most of the time. This series is exact to 1e-13.
_SINE_SERIES = [(-1) ** term / math.factorial(2 * term + 1) for term in range(9)]


def chi2_pairs(words: Array) -> tuple[Array, Array]:
    """Two independent χ²₁ variates from each uint64."""
    uniform = ((words >> _ANGLE_BITS).astype(jnp.int64) + 0.5) * 2.0 ** (_ANGLE_BITS - 64)
    angle = ((words & (2**_ANGLE_BITS - 1)).astype(jnp.int32).astype(float) + 0.5) * (np.pi / 2 / 2**_ANGLE_BITS)
    series = _SINE_SERIES[-1]
    for coefficient in reversed(_SINE_SERIES[:-1]):
        series = series * angle**2 + coefficient
    radius, share = -2 * jnp.log(uniform), jnp.minimum((angle * series) ** 2, 1)
    return radius * share, radius * (1 - share)


def weighted_draws(key: Array, weights: Array, count: int) -> Array:
    """``count`` draws for each row of (batch, D) weights, all rows from the same χ² variates."""
    pairs = -(-weights.shape[1] // 2)
    first, second = chi2_pairs(jax.random.bits(key, (pairs, count), jnp.uint64))
    weights = jnp.pad(weights, ((0, 0), (0, 2 * pairs - weights.shape[1])))
    if len(weights) == 1:
        # One fused pass, where a matrix product would first store every variate.
        return jnp.sum(weights.T[:pairs] * first + weights.T[pairs:] * second, axis=0)[None]
    return weights[:, :pairs] @ first + weights[:, pairs:] @ second
