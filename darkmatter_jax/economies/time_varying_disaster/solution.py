"""The exact solution of the economy with a time-varying disaster intensity λ.

λ is a square-root process seen once a year, so ln E[exp(uλ') | λ] = ρuλ/(1 − cu) − k ln(1 − cu). With
J(u) = E[exp(uv)] − 1 for a disaster of size v, β = exp(−discount rate) and a unit elasticity of substitution,

    M' = β exp(−γΔc' + qλ') / E[exp((1 − γ)Δc' + qλ')]        q = β (J(γ − 1) + ρq/(1 − cq))

The dividend due in n years costs exp(A_n + B_n λ) times today's. With ρ* = ρ/(1 − cq)² and c* = c/(1 − cq),

    B_{n+1} = J(γ − φ) − J(γ − 1) + ρ* B_n/(1 − c* B_n)        A_{n+1} = A_n + g − k ln(1 − c* B_n)

The first is a Möbius map, so both have closed forms in its fixed point and the rate t at which B_n approaches it.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from darkmatter_jax.economies.economy import Values
from darkmatter_jax.runtime.compilation import compiled

_STRIPS = 1024
_LARGEST_TAIL_ERROR = 1e-8
_DEGREE = 32


class Intensity(NamedTuple):
    """The law of next year's intensity: ``scale`` times a gamma of ``shape`` + Poisson(``persistence`` λ/``scale``)."""

    persistence: Array
    scale: Array
    shape: Array

    @classmethod
    def of(cls, p: Values) -> Intensity:
        """The yearly law of the square-root process."""
        stationary_scale = p["sigma_lambda"] ** 2 / (2 * p["kappa"])
        return cls(jnp.exp(-p["kappa"]), -stationary_scale * jnp.expm1(-p["kappa"]), p["lambda_bar"] / stationary_scale)

    @property
    def stationary_scale(self) -> Array:
        """The scale of the stationary law, which is a gamma of the same shape."""
        return self.scale / (1 - self.persistence)

    @property
    def ceiling(self) -> Array:
        """A level that the stationary intensity passes with a probability below 1e-15."""
        return self.stationary_scale * (self.shape + 9 * jnp.sqrt(self.shape) + 36)

    def log_transform(self, u: Array, intensity: Array) -> Array:
        """ln E[exp(uλ') | λ]."""
        return self.persistence * u * intensity / (1 - self.scale * u) - self.shape * jnp.log1p(-self.scale * u)

    def cumulant(self, order: np.ndarray | int, intensity: Array) -> Array:
        """A cumulant of λ' given λ."""
        factorial = np.cumprod([1.0, *range(1, np.max(order))])[order - 1]
        return factorial * self.scale ** (order - 1) * (self.shape * self.scale + order * self.persistence * intensity)


class Solution(NamedTuple):
    """q, and the dividend strips. The last strip stands for itself and all later ones."""

    intensity_price: Array
    levels: Array
    slopes: Array
    has_utility: Array
    has_price: Array


def _jump(p: Values, u: Array) -> Array:
    """J(u), without cancellation near 0."""
    return (p["xi"] * jnp.expm1(u * p["v0"]) + u) / (p["xi"] - u)


def log_growth_transform(p: Values, u: Array, intensity: Array) -> Array:
    """ln E[exp(uΔc') | λ]."""
    return u * p["mu"] + (u * p["sigma"]) ** 2 / 2 + intensity * _jump(p, -u)


def _fixed_point(constant: Array, persistence: Array, scale: Array) -> Array:
    """The limit from 0 of u ← constant + persistence u/(1 − scale u), or NaN if there is none."""
    middle = 1 - persistence + scale * constant
    limit = 2 * constant / (middle + jnp.sqrt(middle**2 - 4 * scale * constant))
    return jnp.where((scale * limit < 1) & (limit * constant >= 0), limit, jnp.nan)


@compiled
def solve(p: Values) -> Solution:
    """The price of intensity risk and of every dividend strip."""
    law = Intensity.of(p)
    beta = jnp.exp(-p["discount_rate"])
    gamma = p["gamma"]
    phi = p["phi"]
    q = _fixed_point(beta * _jump(p, gamma - 1), beta * law.persistence, law.scale)
    persistence = law.persistence / (1 - law.scale * q) ** 2
    scale = law.scale / (1 - law.scale * q)
    limit = _fixed_point(_jump(p, gamma - phi) - _jump(p, gamma - 1), persistence, scale)

    remainder = 1 - scale * limit
    years = np.arange(1, _STRIPS + 1)
    zero = jnp.zeros(())
    rate = persistence / remainder**2
    growth = log_growth_transform(p, phi - gamma, zero) - log_growth_transform(p, 1 - gamma, zero)
    decay = growth - p["discount_rate"] - law.shape * jnp.log1p(-scale * limit)
    sums = jnp.expm1(years * jnp.log(rate)) / jnp.expm1(jnp.log(rate))
    bend = scale * limit * sums / remainder
    levels = years * decay - law.shape * jnp.log1p(bend) - (years == _STRIPS) * jnp.log(-jnp.expm1(decay))
    slopes = limit * sums * (1 / remainder - rate) / (1 + bend)

    # The tail is geometric only once the slopes have settled, unless it is too small to matter.
    tail_error = rate**_STRIPS * jnp.exp(levels[-1] - logsumexp(levels))
    has_price = (decay < 0) & (tail_error < _LARGEST_TAIL_ERROR) & (law.scale * limit < 1)
    return Solution(q, jnp.where(has_price, levels, jnp.nan), slopes, jnp.isfinite(q), has_price)


def risk_free_rate(p: Values, intensity: Array) -> Array:
    """The log return on a one-year bill that never defaults."""
    saving = log_growth_transform(p, 1 - p["gamma"], intensity) - log_growth_transform(p, -p["gamma"], intensity)
    return p["discount_rate"] + saving


def log_discount_factor(p: Values, solution: Solution, intensity: Array, next_intensity: Array, growth: Array) -> Array:
    """ln M'."""
    q = solution.intensity_price
    expected = log_growth_transform(p, 1 - p["gamma"], intensity) + Intensity.of(p).log_transform(q, intensity)
    return q * next_intensity - p["gamma"] * growth - p["discount_rate"] - expected


def log_price_dividend(solution: Solution, intensity: Array) -> Array:
    """The log price-dividend ratio at a few intensities, by summing the strips."""
    return logsumexp(solution.levels + solution.slopes * intensity[..., None], axis=-1)


def log_expected_return(p: Values, solution: Solution, intensity: Array) -> Array:
    """ln E[R | λ] for equity, disasters included, at a few intensities."""
    strips = solution.levels + Intensity.of(p).log_transform(solution.slopes, intensity[..., None])
    payoff = jnp.log1p(jnp.exp(logsumexp(strips, axis=-1))) + log_growth_transform(p, p["phi"], intensity)
    return payoff - log_price_dividend(solution, intensity)


def interpolated_log_price_dividend(solution: Solution, intensity: Array, highest: Array) -> Array:
    """The same ratio at every row of a long sample, where a sum over strips for each row would not fit in memory.

    It is a polynomial in ln(1 + sλ) through Chebyshev points from 0 to the ``highest`` intensity.
    """
    points = np.cos(np.pi * (np.arange(_DEGREE + 1) + 0.5) / (_DEGREE + 1))
    to_chebyshev = np.linalg.inv(np.polynomial.chebyshev.chebvander(points, _DEGREE))
    to_powers = np.column_stack(
        [np.pad(np.polynomial.chebyshev.cheb2poly(np.eye(n + 1)[n]), (0, _DEGREE - n)) for n in range(_DEGREE + 1)]
    )
    stretch = lax.stop_gradient(1 + jnp.abs(solution.slopes[-1]) / 4)
    position = jnp.log1p(stretch * jnp.where(intensity < 0, jnp.nan, intensity))
    half_span = lax.stop_gradient(jnp.maximum(jnp.log1p(stretch * highest), 0.1)) / 2
    exact = log_price_dividend(solution, jnp.expm1(half_span * (points + 1)) / stretch)
    # In this order the large entries of the second matrix meet only the small, high coefficients.
    powers = to_powers @ (to_chebyshev @ exact)
    return jnp.polyval(powers[::-1], position / half_span - 1, unroll=_DEGREE + 1)
