"""The log-linear solution of the long-run risk economy.

The usual formulas divide by 1 − 1/ψ, through Epstein and Zin's θ. Here that factor is cancelled by hand, so that
γ = 1 and ψ = 1 are ordinary points. With χ = 1 − 1/ψ and κ the consumption claim's linearisation constant,

    a = κ φ_x/(1 − κρ)        b = κ (1 − γ)(1 + a²)/(2(1 − κν))        V = (1 + a²) σ² + b² σ_w²
    ln κ = ln δ + χ (μ_c + (1 − γ) V̄/2)
    E m' = ln δ − (μ_c + x)/ψ + (γ − 1/ψ)(1 − γ) V/2

and the prices of the three priced shocks are γ, (γ − 1/ψ) a and (γ − 1/ψ) b.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from darkmatter_jax.economies.economy import Prices, Values
from darkmatter_jax.economies.long_run_risk.states import innovations
from darkmatter_jax.numerics.bisection import bisect
from darkmatter_jax.numerics.implicit import implicit
from darkmatter_jax.runtime.compilation import compiled

# Log ratios of price to one period's payout. Seven rounds of 256 cells narrow this to rounding error.
_LOG_RATIOS = (-8.0, 20.0)
_CELLS = 256
_ROUNDS = 7


class Affine(NamedTuple):
    """A function of the state: its mean, and its slopes in x and in the variance."""

    mean: Array
    by_x: Array | float
    by_variance: Array

    def at(self, x: Array, variance_gap: Array) -> Array:
        """The value where the variance is ``variance_gap`` above its mean."""
        return self.mean + self.by_x * x + self.by_variance * variance_gap


class LogLinearPrices(Prices):
    """Prices per month, in logs, from the log-linear solution."""


class LogLinearSolution(NamedTuple):
    """Prices per period, in logs. They are NaN if a claim has no finite price."""

    log_wealth_consumption: Array  # at the mean state
    log_price_dividend: Affine
    risk_free_rate: Affine
    expected_excess_return: Affine  # in logs
    equity_premium: Array  # the log of the expected gross excess return, at the mean state
    x_loading: Array  # of the return on the innovation in x
    variance_loading: Array  # and on that in the variance

    def prices(self, p: Values) -> Prices:
        """The prices at x = 0 and the variance σ̄²."""
        return LogLinearPrices(self.risk_free_rate.mean, self.equity_premium, self.log_price_dividend.mean)

    def excess_return(self, p: Values, d: Values) -> Array:
        """The log excess return that goes with a month's states and growth rates."""
        consumption, x, risk, dividend = innovations(p, d)
        news = p["phi_dc"] * consumption + self.x_loading * x + self.variance_loading * risk + dividend
        return self.expected_excess_return.at(d["x"], d["variance"] - p["sigma"] ** 2) + news

    def along(self, p: Values, path: Values) -> dict[str, Array]:
        """The return, the risk-free rate and the closing price-dividend ratio of each month."""
        rate = self.risk_free_rate.at(path["x"], path["variance"] - p["sigma"] ** 2)
        return {
            "market_return": self.excess_return(p, path) + rate,
            "risk_free_rate": rate,
            "log_price_dividend": self.log_price_dividend.at(path["next_x"], path["next_variance"] - p["sigma"] ** 2),
        }


def _wealth_risks(p: Values, log_ratio: Array) -> tuple[Array, Array, Affine]:
    """a, b and V."""
    kappa = jax.nn.sigmoid(log_ratio)
    a = kappa * p["phi_x"] / (1 - kappa * p["rho"])
    b = kappa * (1 - p["gamma"]) * (1 + a**2) / (2 * (1 - kappa * p["nu"]))
    return a, b, Affine((1 + a**2) * p["sigma"] ** 2 + (b * p["sigma_w"]) ** 2, 0.0, 1 + a**2)


def _payout_yield(log_ratio: Array) -> Array:
    """−ln κ: by how much the mean log return exceeds the mean growth of the payout."""
    return jnp.log1p(jnp.exp(-log_ratio))


def _wealth_gap(p: Values, log_ratio: Array) -> Array:
    """The consumption claim's mean return at this price, less the return that it must earn."""
    certain_growth = p["mu_c"] + (1 - p["gamma"]) * _wealth_risks(p, log_ratio)[2].mean / 2
    return _payout_yield(log_ratio) + jnp.log(p["delta"]) + (1 - 1 / p["psi"]) * certain_growth


def _solution_at(p: Values, wealth_ratio: Array, equity_ratio: Array) -> LogLinearSolution:
    gamma = p["gamma"]
    variance = p["sigma"] ** 2
    variance_risk = p["sigma_w"] ** 2
    a, b, risk = _wealth_risks(p, wealth_ratio)
    timing = gamma - 1 / p["psi"]
    x_price = timing * a
    variance_price = timing * b
    rate_slope = -(timing * (1 - gamma) * risk.by_variance + gamma**2 + x_price**2) / 2
    precaution = timing * (1 - gamma) * risk.mean + (gamma**2 + x_price**2) * variance
    mean_rate = p["mu_c"] / p["psi"] - jnp.log(p["delta"]) - (precaution + variance_price**2 * variance_risk) / 2

    kappa = jax.nn.sigmoid(equity_ratio)
    by_x = (p["phi_d"] - 1 / p["psi"]) / (1 - kappa * p["rho"])
    x_exposure = kappa * by_x * p["phi_x"]
    premium_slope = gamma * p["phi_dc"] + x_price * x_exposure
    excess_slope = premium_slope - (p["phi_dc"] ** 2 + x_exposure**2 + p["phi_dd"] ** 2) / 2
    by_variance = -(rate_slope + excess_slope) / (1 - kappa * p["nu"])
    loading = kappa * by_variance
    mean_excess = excess_slope * variance + (variance_price - loading / 2) * loading * variance_risk
    return LogLinearSolution(
        log_wealth_consumption=wealth_ratio,
        log_price_dividend=Affine(equity_ratio, by_x, by_variance),
        risk_free_rate=Affine(mean_rate, 1 / p["psi"], rate_slope),
        expected_excess_return=Affine(mean_excess, 0.0, excess_slope),
        equity_premium=premium_slope * variance + variance_price * loading * variance_risk,
        x_loading=kappa * by_x,
        variance_loading=loading,
    )


def _equity_gap(p: Values, wealth_ratio: Array, equity_ratio: Array) -> Array:
    solution = _solution_at(p, wealth_ratio, equity_ratio)
    return _payout_yield(equity_ratio) + p["mu_d"] - solution.risk_free_rate.mean - solution.expected_excess_return.mean


def _lowest_root(gap: Callable[[Array], Array]) -> Array:
    """The lowest price at which a claim stops being a bargain, or NaN if it never does.

    There can be a second root, with a higher price. Newton's method could land on either, and a scan cannot.
    """
    low, high = _LOG_RATIOS
    root = bisect(lambda ratio: -gap(ratio), low, high, _ROUNDS, _CELLS)
    return jnp.where((root > low) & (root < high - 1e-6), root, jnp.nan)


def _fixed_points(p: Values) -> tuple[Array, None]:
    wealth = _lowest_root(lambda ratio: _wealth_gap(p, ratio))
    return jnp.stack([wealth, _lowest_root(lambda ratio: _equity_gap(p, wealth, ratio))]), None


def _gaps(ratios: Array, p: Values, _: None) -> Array:
    return jnp.stack([_wealth_gap(p, ratios[0]), _equity_gap(p, ratios[0], ratios[1])])


@compiled
def solve_log_linearly(p: Values) -> LogLinearSolution:
    """The solution, whose two linearisation points are fixed points and are differentiated implicitly."""
    ratios, _ = implicit(_fixed_points, _gaps, p)
    return _solution_at(p, ratios[0], ratios[1])
