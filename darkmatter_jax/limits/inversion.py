"""The exact distribution of X = Σ wᵢ χ²₁, by inverting its Laplace transform.

With φ(s) = s x − ½ Σ ln(1 + 2 wᵢ s), the integral of exp(φ(s)) / (2πi s) up a line to the right of zero is
P(X ≤ x), and up a line between zero and the first branch point it is −P(X > x). The line is moved through the
saddle point and bent to the left, into a hyperbola. The integrand then neither oscillates nor cancels, so the
trapezoid rule gives the smaller tail to about 1e-12 of its own size, however unequal the weights.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.numerics.bisection import bisect
from darkmatter_jax.numerics.newton import SEARCHING, Proposal, minimize
from darkmatter_jax.status import Status, first_failure

_SPACING = 0.07
_BEND = 0.5
_TIMES = _SPACING * (np.arange(112) + 0.5)
_PATH = 1j * np.sinh(_TIMES) - _BEND * (np.cosh(_TIMES) - 1)
_VELOCITY = 1j * np.cosh(_TIMES) - _BEND * np.sinh(_TIMES)
NODES = len(_TIMES)


def _saddle(weights: Array, upper: Array) -> tuple[Array, Array]:
    """Where φ(s) − ln|s| is least on the real axis, for x = 1, and the width of that minimum."""
    largest = weights.max()

    def place(position: Array) -> Array:
        return jnp.where(upper, -jax.nn.sigmoid(-position) / (2 * largest), jnp.exp(position))

    def slope(position: Array) -> Array:
        s = place(position)
        return 1 - jnp.sum(weights / (1 + 2 * weights * s)) - 1 / s

    s = place(bisect(slope, -24.0, 24.0, rounds=25))
    return s, (jnp.sum(2 * (weights / (1 + 2 * weights * s)) ** 2) + s**-2) ** -0.5


def _log_tail(weights: Array, x: Array) -> tuple[Array, Array, Array]:
    """Whether x is above the mean, the log probability of the tail on that side, and its derivative in ln x."""
    weights = weights / x
    upper = weights.sum() < 1
    # The integral does not depend on the path, so neither does its derivative.
    centre, width = _saddle(lax.stop_gradient(weights), upper)
    s = centre + width * _PATH
    peak = centre - jnp.sum(jnp.log1p(2 * weights * centre)) / 2
    terms = jnp.exp(s - jnp.sum(jnp.log(1 + 2 * weights[:, None] * s), axis=0) / 2 - peak) * width * _VELOCITY
    signed_tail = jnp.sum(terms / s).imag
    return upper, peak + jnp.log(jnp.abs(signed_tail) * _SPACING / np.pi), terms.sum().imag / signed_tail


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

    start = jnp.log(lax.stop_gradient(safe_weights).sum())
    log_x = lax.custom_root(lambda log_x: gap_and_slope(log_x)[0], start, search, lambda line, y: y / line(1.0))
    value = jnp.where(inside, jnp.exp(log_x), jnp.where(level == 0, 0.0, jnp.inf))
    value = jnp.where(weights.max() == 0, 0.0, value)
    return jnp.where((level >= 0) & (level <= 1) & ~jnp.isnan(weights.max()), value, jnp.nan)
