"""Normal and χ²₁ variates, two from each 64-bit random word.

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
_BITS_BELOW_ROOT_TWO = np.float64(2**0.5).view(np.uint64) - 1


def _odd_series(coefficients: list[float], x: Array) -> Array:
    return x * functools.reduce(lambda total, coefficient: total * x**2 + coefficient, reversed(coefficients))


def _as_float(whole: Array) -> Array:
    """A uint64 below 2⁵² as a float, by way of its bits. Only the widest CPUs can convert a vector of them."""
    return (whole | np.float64(2.0**52).view(np.uint64)).view(jnp.float64) - 2.0**52


def _log(x: Array) -> Array:
    """For x up to 1: ln x = 2 artanh((m − 1)/(m + 1)) − e ln 2, where m = x 2^e is between √½ and √2."""
    bits = x.view(jnp.uint64)
    exponent = (_BITS_BELOW_ROOT_TWO - bits) >> 52
    mantissa = (bits + (exponent << 52)).view(jnp.float64)
    return 2 * _odd_series(_ARTANH_SERIES, (mantissa - 1) / (mantissa + 1)) - _as_float(exponent) * np.log(2)


def chi2_pairs(words: Array) -> tuple[Array, Array]:
    """Two independent χ²₁ variates from each uint64."""
    uniform = (_as_float(words >> _ANGLE_BITS) + 0.5) * 2.0 ** (_ANGLE_BITS - 64)
    angle = (_as_float(words & (2**_ANGLE_BITS - 1)) + 0.5) * (np.pi / 2 / 2**_ANGLE_BITS)
    radius = -2 * _log(uniform)
    share = jnp.minimum(_odd_series(_SINE_SERIES, angle) ** 2, 1)
    return radius * share, radius * (1 - share)


def normals(key: Array, shape: tuple[int, ...]) -> Array:
    """Independent standard normals, several times as quickly as ``jax.random.normal`` gives them in float64."""
    size = math.prod(shape)
    words = jax.random.bits(key, (-(-size // 2),), jnp.uint64)
    # The angle's two last bits, which move it by less than 1e-6, also choose its quadrant.
    pair = [
        (jnp.sqrt(square).view(jnp.uint64) | ((words >> bit) << 63)).view(jnp.float64)
        for bit, square in enumerate(chi2_pairs(words))
    ]
    return jnp.concatenate(pair)[:size].reshape(shape)
