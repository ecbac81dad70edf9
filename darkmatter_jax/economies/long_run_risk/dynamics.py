"""The long-run risk economy's transition, on a grid that follows the calibration, and its global solution."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from darkmatter_jax.economies.economy import Prices, Values
from darkmatter_jax.economies.long_run_risk.states import (
    expected_variance,
    floor_in_deviations,
    floored,
    variance_deviation,
)
from darkmatter_jax.runtime.compilation import compiled_with_static
from darkmatter_jax.solvers import Claim, Markov, Normal, State, Wealth, price_ratio, wealth_ratio

NODES = (7, 18)
_LARGEST_KAPPA = 0.999


def _states(p: Values, nodes: tuple[int, ...]) -> dict[str, State]:
    """Ranges that hold the states both as they are and as investors weigh them, by the log-linear prices of risk."""
    mean = p["sigma"] ** 2
    kappa = jnp.minimum(p["delta"], _LARGEST_KAPPA)
    x_life = 1 / (1 - kappa * p["rho"])
    variance_life = 1 / (1 - kappa * p["nu"])
    a = kappa * p["phi_x"] * x_life
    variance_shift = ((1 - p["gamma"]) * p["sigma_w"] * variance_life) ** 2 * (1 + a**2) / 2
    x_shift = (1 - p["gamma"]) * a * p["phi_x"] * x_life * (mean + variance_shift / 2)

    # The small constants leave a range to a state that has no shocks.
    deviation = variance_deviation(p) + 1e-3 * mean
    x_reach = 4 * (p["phi_x"] + 1e-4) * jnp.sqrt((mean + deviation + variance_shift / 2) / (1 - p["rho"] ** 2))
    low = jnp.maximum(mean - 7 * deviation, p["variance_floor"])
    # Within a few shocks of the floor, prices bend sharply.
    scale = 12 * p["sigma_w"] + low
    return {
        "x": State(jnp.minimum(x_shift, 0) - x_reach, jnp.maximum(x_shift, 0) + x_reach, nodes[0]),
        "variance": State(low, mean + 7 * deviation + variance_shift, nodes[1], focus=low, scale=scale),
    }


def chain(p: Values, floors_state: bool, nodes: tuple[int, ...] = NODES) -> Markov:
    """The dynamics. Unless it ``floors_state``, the variance can be negative, and only the shocks' scale is floored."""

    def transition(z: Values, e: Values) -> dict[str, Array]:
        scale = jnp.sqrt(floored(p, z["variance"]))
        dividend_shock = p["phi_dc"] * e["consumption"] + p["phi_dd"] * e["dividends"]
        return {
            "next_x": p["rho"] * z["x"] + p["phi_x"] * scale * e["x"],
            "next_variance": expected_variance(p, z["variance"]) + p["sigma_w"] * e["variance"],
            "consumption_growth": p["mu_c"] + z["x"] + scale * e["consumption"],
            "dividend_growth": p["mu_d"] + p["phi_d"] * z["x"] + scale * dividend_shock,
        }

    floor = (lambda z: floor_in_deviations(p, z["variance"])) if floors_state else None
    shocks = {"consumption": Normal(1), "dividends": Normal(1), "x": Normal(3), "variance": Normal(7, floor)}
    return Markov(_states(p, nodes), shocks, transition)


class GlobalSolution(NamedTuple):
    """The prices of the claims to consumption and to dividends, as functions of ``x`` and ``variance``."""

    wealth: Wealth
    equity: Claim

    def prices(self, p: Values) -> Prices:
        """The prices at x = 0 and the variance σ̄²."""
        functions = (self.equity.risk_free_rate, self.equity.premium, self.equity.log_ratio)
        return Prices(*(function.at_few({"x": 0.0, "variance": p["sigma"] ** 2}) for function in functions))

    def excess_return(self, p: Values, d: Values) -> Array:
        """The log excess return that goes with a month's states and dividends."""
        return self.equity.log_return(d) - self.equity.risk_free_rate(d)

    def along(self, p: Values, path: Values) -> dict[str, Array]:
        """The return, the risk-free rate and the closing price-dividend ratio in consecutive months."""
        return self.equity.along(path)


@compiled_with_static(1)
def solve_globally(p: Values, nodes: tuple[int, ...]) -> GlobalSolution:
    """The solution, with the variance state floored."""
    dynamics = chain(p, True, nodes)
    wealth = wealth_ratio(dynamics, "consumption_growth", delta=p["delta"], gamma=p["gamma"], psi=p["psi"])
    return GlobalSolution(wealth, price_ratio(dynamics, wealth.log_discount_factor, "dividend_growth"))
