"""The exact distribution of X = Σ wᵢ χ²₁, by inverting its Laplace transform.

With φ(s) = s x − ½ Σ ln(1 + 2 wᵢ s), the integral of exp(φ(s)) / (2πi s) up a line to the right of zero is
P(X ≤ x), and up a line between zero and the first branch point it is −P(X > x). The line is moved through the
saddle point and bent to the left, into a hyperbola. The integrand then neither oscillates nor cancels, so the
trapezoid rule gives the smaller tail to about 1e-12 of its own size, however unequal the weights.

XLA vectorises neither complex functions nor the sine, so complex numbers are pairs of real arrays here.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.numerics.bisection import bisect
from darkmatter_jax.numerics.newton import SEARCHING, Proposal, minimize
from darkmatter_jax.status import Status, first_failure

_SPACING = 0.07
_BEND = 0.5
_TIMES = _SPACING * (np.arange(96) + 0.5)
_PATH = 1j * np.sinh(_TIMES) - _BEND * (np.cosh(_TIMES) - 1)
_VELOCITY = 1j * np.cosh(_TIMES) - _BEND * np.sinh(_TIMES)
NODES = len(_TIMES)
# So many factors can be multiplied without overflow.
_GROUP = 32
# Exact to rounding within a quarter turn of zero.
_COSINE_SERIES = np.array([(-1) ** term / math.factorial(2 * term) for term in range(11)])
_SINE_SERIES = _COSINE_SERIES / np.arange(1, 22, 2)


class _Complex(NamedTuple):
    real: Array
    imag: Array

    def times(self, other: _Complex) -> _Complex:
        return _Complex(
            self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real
        )

    def scaled(self, factor: Array) -> _Complex:
        return _Complex(factor * self.real, factor * self.imag)


def _rotation(angle: Array) -> _Complex:
    """exp(i angle)."""
    half_turns = jnp.round(angle / np.pi)
    rest = angle - np.pi * half_turns
    cosine, sine = (jnp.polyval(series[::-1], rest**2, unroll=len(series)) for series in (_COSINE_SERIES, _SINE_SERIES))
    return _Complex(cosine, rest * sine).scaled(1 - 2 * (half_turns - 2 * jnp.floor(half_turns / 2)))


def _inverse_root(slopes: Array) -> tuple[Array, _Complex]:
    """Π (1 + slopeᵢ z)^(−½) at each node z of the path, as the log of a scale and what it multiplies.

    One root of the product serves for all the factors. Each turns it anticlockwise by less than half a turn, so the
    root changes sign whenever the product drops below the real axis.
    """

    def multiply(state: tuple[_Complex, Array], slope: Array) -> tuple[tuple[_Complex, Array], None]:
        before, sign = state
        after = before.times(_Complex(1 + slope * _PATH.real, slope * _PATH.imag))
        return (after, jnp.where((before.imag >= 0) & (after.imag < 0), -sign, sign)), None

    def normalise(state: tuple[_Complex, Array, Array], group: Array) -> tuple[tuple[_Complex, Array, Array], None]:
        (product, sign), _ = lax.scan(multiply, state[:2], group)
        square = product.real**2 + product.imag**2
        return (product.scaled(lax.rsqrt(square)), sign, state[2] - jnp.log(square) / 4), None

    ones = jnp.ones(NODES)
    state = _Complex(ones, 0 * ones), ones, 0 * ones
    # The last group needs no logarithm, which would cost as much as the rest.
    groups, last = jnp.split(slopes, [(len(slopes) - 1) // _GROUP * _GROUP])
    state = lax.scan(normalise, state, groups.reshape(-1, _GROUP))[0] if len(groups) else state
    (product, sign), _ = lax.scan(multiply, state[:2], last)
    modulus = jnp.sqrt(product.real**2 + product.imag**2)
    # The half-angle formula, in whichever form does not cancel.
    is_right = product.real >= 0
    larger = jnp.sqrt((modulus + jnp.where(is_right, product.real, -product.real)) / 2)
    smaller = product.imag / (2 * larger)
    sign = jnp.where(is_right | (product.imag >= 0), sign, -sign)
    conjugate_root = _Complex(jnp.where(is_right, larger, smaller), -jnp.where(is_right, smaller, larger))
    return state[2], conjugate_root.scaled(sign / modulus)


def _saddle(weights: Array, upper: Array) -> tuple[Array, Array]:
    """Where φ(s) − ln|s| is least on the real axis, for x = 1, and the width of that minimum."""
    largest = weights.max()

    def place(position: Array) -> Array:
        return jnp.where(upper, -jax.nn.sigmoid(-position) / (2 * largest), jnp.exp(position))

    def slope(position: Array) -> Array:
        s = place(position)
        return 1 - jnp.sum(weights / (1 + 2 * weights * s)) - 1 / s

    s = place(bisect(slope, -24.0, 24.0, rounds=18))
    return s, (jnp.sum(2 * (weights / (1 + 2 * weights * s)) ** 2) + s**-2) ** -0.5


def _log_tail(weights: Array, x: Array) -> tuple[Array, Array, Array]:
    """Whether x is above the mean, the log probability of the tail on that side, and its derivative in ln x."""
    weights = weights / x
    upper = weights.sum() < 1
    # The integral does not depend on the path, so neither does its derivative.
    centre, width = _saddle(lax.stop_gradient(weights), upper)
    peak = centre - jnp.sum(jnp.log1p(2 * weights * centre)) / 2
    log_scale, root = _inverse_root(2 * weights * width / (1 + 2 * weights * centre))
    terms = root.times(_rotation(width * _PATH.imag)).times(_Complex(jnp.real(_VELOCITY), jnp.imag(_VELOCITY)))
    terms = terms.scaled(width * jnp.exp(width * _PATH.real + log_scale))
    s = _Complex(centre + width * _PATH.real, width * _PATH.imag)
    signed_tail = jnp.sum((terms.imag * s.real - terms.real * s.imag) / (s.real**2 + s.imag**2))
    return upper, peak + jnp.log(jnp.abs(signed_tail) * _SPACING / np.pi), terms.imag.sum() / signed_tail


def _rough_log_quantile(weights: Array, level: Array) -> Array:
    """That of a gamma law with the same mean and variance, by Wilson and Hilferty's cube."""
    total = weights.sum()
    variance = 2 * jnp.sum((weights / total) ** 2) / 9
    root = 1 - variance + jax.scipy.special.ndtri(level) * jnp.sqrt(variance)
    return jnp.log(total) + 3 * jnp.log(jnp.maximum(root, 0.1))


def _positive(weights: Array) -> Array:
    """Weights that are safe to compute with where all are zero, and the answer is known."""
    return jnp.where(weights.max() == 0, 1.0, weights)


def probability(weights: Array, x: Array, *, above: bool) -> Array:
    """P(X > x) or P(X ≤ x)."""
    largest = weights.max()
    # Beyond these limits the answer is 0 or 1 to the last digit of a float.
    inside = (largest > 0) & (x > 1e-300 * largest) & (x < largest * (2000 + 20 * len(weights)))
    upper, log_tail, _ = _log_tail(_positive(weights), jnp.where(inside, x, 1.0))
    tail = jnp.where(upper == above, jnp.exp(log_tail), -jnp.expm1(log_tail))
    outside = jnp.where((x >= largest) != above, 1.0, 0.0)
    return jnp.where(jnp.isnan(x + largest), jnp.nan, jnp.where(inside, tail, outside))


def quantile(weights: Array, level: Array) -> Array:
    """The x with P(X ≤ x) = level."""
    inside = (level > 0) & (level < 1)
    safe_weights = _positive(weights)
    safe_level = jnp.where(inside, level, 0.5)
    from_above = safe_level > 0.5
    target = jnp.log(jnp.where(from_above, 1 - safe_level, safe_level))

    def gap_and_slope(log_x: Array) -> tuple[Array, Array]:
        upper, log_tail, slope = _log_tail(safe_weights, jnp.exp(log_x))
        complement = jnp.log1p(-jnp.exp(log_tail))
        same = upper == from_above
        gap = jnp.where(same, log_tail, complement) - target
        return gap, slope * jnp.where(same, 1, -jnp.exp(log_tail - complement))

    def propose(log_x: Array, _: None) -> Proposal:
        gap, slope = gap_and_slope(log_x)
        step = jnp.clip(-gap / slope, -100, 1)
        return Proposal(gap**2 / 2, step, gap * slope * step, first_failure((jnp.abs(step) > 1e-8, SEARCHING)))

    def search(_: object, start: Array) -> Array:
        log_x, last, _ = minimize(propose, start)
        return jnp.where(last.status == Status.OK, log_x + last.step, jnp.nan)

    start = _rough_log_quantile(*lax.stop_gradient((safe_weights, safe_level)))
    log_x = lax.custom_root(lambda log_x: gap_and_slope(log_x)[0], start, search, lambda line, y: y / line(1.0))
    value = jnp.where(inside, jnp.exp(log_x), jnp.where(level == 0, 0.0, jnp.inf))
    value = jnp.where(weights.max() == 0, 0.0, value)
    return jnp.where((level >= 0) & (level <= 1) & ~jnp.isnan(weights.max()), value, jnp.nan)
