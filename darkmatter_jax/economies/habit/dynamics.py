"""The monthly dynamics of the log surplus consumption ratio s, its stationary law, and the price of dividends.

The natural measure of bad times is u = √(1 − 2(s − s̄)), which is 1 in the steady state. Its shocks have a nearly
constant size. Investors price assets as if it grew without bound, so prices depend on values of s that never occur.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.economies.annual import MONTHS
from darkmatter_jax.economies.economy import Values
from darkmatter_jax.runtime.compilation import compiled_with_static
from darkmatter_jax.shapes import Scalar
from darkmatter_jax.solvers import Claim, Markov, Normal, State, price_ratio

NODES = (40,)
# The grid ends where a path that reaches it has been discounted by about the exponential of this.
_DISCOUNT_AT_END = 15.0
_NEAREST_END = 30.0
_FARTHEST_END = 3000.0


class Monthly(NamedTuple):
    """The parameters per month, and the steady state's surplus ratio S̄."""

    g: Scalar
    sigma: Scalar
    sigma_d: Scalar
    phi: Scalar
    risk_free: Scalar
    surplus: Scalar

    @classmethod
    def of(cls, p: Values) -> Monthly:
        """From the parameters per year."""
        sigma = p["sigma"] / MONTHS**0.5
        phi = p["phi"] ** (1 / MONTHS)
        surplus = sigma * jnp.sqrt(p["gamma"] / (1 - phi))
        return cls(p["g"] / MONTHS, sigma, p["sigma_d"] / MONTHS**0.5, phi, p["risk_free"] / MONTHS, surplus)

    @property
    def steady_state(self) -> Scalar:
        """s̄."""
        return jnp.log(self.surplus)

    def log_surplus(self, u: Array) -> Array:
        """The s at which √(1 − 2(s − s̄)) is u."""
        return self.steady_state + (1 - u**2) / 2

    def sensitivity(self, log_surplus: Array) -> Array:
        """λ(s), which is 0 from s_max on."""
        return jnp.sqrt(jnp.maximum(1 - 2 * (log_surplus - self.steady_state), self.surplus**2)) / self.surplus - 1

    def following(self, log_surplus: Array, surprise: Array) -> Array:
        """Next month's s, after this surprise in consumption growth."""
        return (1 - self.phi) * self.steady_state + self.phi * log_surplus + self.sensitivity(log_surplus) * surprise


def chain(p: Values, nodes: tuple[int, ...] = NODES) -> Markov:
    """The economy's dynamics, on a grid that reaches as far into bad times as the price of dividends needs."""
    month = Monthly.of(p)

    def transition(z: Values, e: Values) -> dict[str, Array]:
        dividend_shock = p["correlation"] * e["consumption"] + jnp.sqrt(1 - p["correlation"] ** 2) * e["dividends"]
        return {
            "next_log_surplus": month.following(z["log_surplus"], month.sigma * e["consumption"]),
            "consumption_growth": month.g + month.sigma * e["consumption"],
            "dividend_growth": month.g + month.sigma_d * dividend_shock,
        }

    # Risk-adjusted, u grows at the rate (1 − φ)/2, and dividends are discounted at `premium` times u.
    premium = month.sigma_d * p["correlation"] * jnp.sqrt(p["gamma"] * (1 - month.phi))
    reach = _DISCOUNT_AT_END * (1 - month.phi) / 2
    end = _NEAREST_END + reach / (premium + reach / _FARTHEST_END)
    # The nodes crowd at the kink in λ, at s_max. A shock can carry s past it, by about the variance of the shock to u.
    s_max = month.log_surplus(month.surplus)
    high = s_max + 4 * (1 - month.phi) / p["gamma"]
    state = State(month.log_surplus(end), high, *nodes, focus=s_max, scale=0.2)
    return Markov({"log_surplus": state}, {"consumption": Normal(7), "dividends": Normal(1)}, transition)


def log_discount_factor(p: Values, d: Values) -> Array:
    """ln M′, with the δ that gives the stated risk-free rate."""
    month = Monthly.of(p)
    log_delta = p["gamma"] * (month.g - (1 - month.phi) / 2) - month.risk_free
    return log_delta - p["gamma"] * (d["consumption_growth"] + d["next_log_surplus"] - d["log_surplus"])


def risk_free_rate(p: Values, log_surplus: Array) -> Array:
    """The log return on a bill. It is constant up to s_max, where precautionary saving can fall no further."""
    month = Monthly.of(p)
    excess = jnp.maximum(log_surplus - month.log_surplus(month.surplus), 0)
    return month.risk_free - p["gamma"] * (1 - month.phi) * excess


@compiled_with_static(1)
def solve(p: Values, nodes: tuple[int, ...]) -> Claim:
    """The price of the claim to dividends."""
    return price_ratio(chain(p, nodes), lambda d: log_discount_factor(p, d), "dividend_growth")


def stationary_draw(p: Values, key: Array) -> Scalar:
    """A draw of s from the stationary law that it has in continuous time, by inverting a table of that law."""
    month = Monthly.of(p)
    bar = month.surplus
    t = jnp.sqrt(1 + 60 / p["gamma"]) * np.geomspace(1e-4, 1, 256)  # u − S̄
    exponent = (1 - 3 * bar**2) * jnp.log(t) - (bar - bar**3) / t - 3 * bar * t - t**2 / 2
    masses = jax.nn.softmax(p["gamma"] * exponent + jnp.log1p(bar / t))
    return month.log_surplus(bar + jnp.interp(jax.random.uniform(key), masses.cumsum() - masses / 2, t))
