"""Bansal and Yaron's economy: a small persistent part in growth, a moving variance and Epstein-Zin utility."""

from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from darkmatter_jax.covariance import Covariance, Robust
from darkmatter_jax.economies.annual import (
    FEWEST_YEARS,
    MONTHS,
    AnnualMoments,
    aggregated_statistics,
    observed_statistics,
)
from darkmatter_jax.economies.economy import Economy, Values, preference_roles
from darkmatter_jax.economies.long_run_risk.log_linear import Solution, solve
from darkmatter_jax.economies.long_run_risk.states import floored, variance_deviation, variance_rule, x_variance
from darkmatter_jax.inputs.checks import require_count, require_key, suggests_keywords
from darkmatter_jax.moments.model import Model
from darkmatter_jax.runtime.batching import chunk_size, map_in_chunks
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static
from darkmatter_jax.solvers.quadrature import normal_rule

_BANSAL_YARON = {
    "mu_c": 0.0015,
    "rho": 0.979,
    "phi_x": 0.044,
    "sigma": 0.0078,
    "nu": 0.987,
    "sigma_w": 2.3e-6,
    "mu_d": 0.0015,
    "phi_d": 3.0,
    "phi_dc": 0.0,
    "phi_dd": 4.5,
    "gamma": 10.0,
    "psi": 1.5,
    "delta": 0.998,
    "phi_r": 3.0,
    "variance_floor": 1e-10,
}
_BANSAL_KIKU_YARON: dict[str, Any] = {
    "rho": 0.975,
    "phi_x": 0.038,
    "sigma": 0.0072,
    "nu": 0.999,
    "sigma_w": 2.8e-6,
    "phi_d": 2.5,
    "phi_dc": 2.6,
    "phi_dd": 5.96,
    "delta": 0.9989,
}
_SHOCKS = 5
_YEARS = 1000


class Prices(NamedTuple):
    """Prices per period, in logs, at the mean of the state."""

    risk_free_rate: Array
    equity_premium: Array  # the log of the expected gross return, less the risk-free rate
    log_price_dividend: Array  # the price over one period's dividend


@compiled
def _conditions(p: Values) -> list[Array]:
    """What a calibration must satisfy, in the order of ``_REQUIREMENTS``."""
    solution = solve(p)
    return [
        jnp.abs(p["rho"]) < 1,
        jnp.abs(p["nu"]) < 1,
        *(p[name] > 0 for name in _POSITIVE),
        *(p[name] >= 0 for name in _NOT_NEGATIVE),
        (p["variance_floor"] > 0) & (p["variance_floor"] < p["sigma"] ** 2),
        jnp.isfinite(solution.log_wealth_consumption),
        jnp.isfinite(solution.log_price_dividend.mean),
    ]


_POSITIVE, _NOT_NEGATIVE = ("sigma", "phi_r", "delta", "psi"), ("phi_x", "sigma_w", "phi_dd", "gamma")
_REQUIREMENTS = (
    "Expected growth is not stationary unless `rho` lies strictly between -1 and 1.",
    "The variance is not stationary unless `nu` lies strictly between -1 and 1.",
    *(f"`{name}` must be positive." for name in _POSITIVE),
    *(f"`{name}` must not be negative." for name in _NOT_NEGATIVE),
    "`variance_floor` must lie strictly between 0 and the mean variance, which is `sigma` squared.",
    "The claim to consumption has no finite price. Lower `delta`, or move `psi` towards 1.",
    "The claim to dividends has no finite price. Lower `delta`, `mu_d` or `phi_dd`.",
)


def _expected_variance(p: Values, variance: Array) -> Array:
    return p["sigma"] ** 2 + p["nu"] * (variance - p["sigma"] ** 2)


def _priced_return(p: Values, solution: Solution, variance: Array, innovations: tuple[Array, ...]) -> Array:
    """The log excess return that the solution gives, from the starting variance and the four innovations."""
    consumption, x, risk, dividend = innovations
    news = p["phi_dc"] * consumption + solution.x_loading * x + solution.variance_loading * risk + dividend
    return solution.excess_return.mean + solution.excess_return.by_variance * (variance - p["sigma"] ** 2) + news


def _outcomes(p: Values, x: Array, variance: Array, shocks: Any) -> dict[str, Array]:
    """A period's data, from the state at its start and five standard normals."""
    scale = jnp.sqrt(floored(p, variance))
    consumption, to_x, risk = scale * shocks[0], p["phi_x"] * scale * shocks[1], p["sigma_w"] * shocks[2]
    dividend, noise = p["phi_dd"] * scale * shocks[3], p["phi_r"] * scale * shocks[4]
    solution, next_x, next_variance = solve(p), p["rho"] * x + to_x, _expected_variance(p, variance) + risk
    rate = solution.risk_free_rate.at(x, variance - p["sigma"] ** 2)
    excess_return = _priced_return(p, solution, variance, (consumption, to_x, risk, dividend))
    return {
        "x": x,
        "variance": variance,
        "next_x": next_x,
        "next_variance": next_variance,
        "consumption_growth": p["mu_c"] + x + consumption,
        "dividend_growth": p["mu_d"] + p["phi_d"] * x + p["phi_dc"] * consumption + dividend,
        "excess_return": excess_return + noise,
        "market_return": excess_return + rate,
        "risk_free_rate": rate,
        "log_price_dividend": solution.log_price_dividend.at(next_x, next_variance - p["sigma"] ** 2),
    }


@compiled_with_static(2)
def _simulate(p: Values, key: Array, periods: int) -> dict[str, Array]:
    draws = jax.random.normal(key, (_SHOCKS, periods + 1))
    start, shocks = draws[:, 0], draws[:, 1:]

    def advance(state: tuple[Array, Array], shocks: tuple[Array, Array]) -> tuple[Any, Any]:
        x, variance = state
        next_x = p["rho"] * x + p["phi_x"] * jnp.sqrt(floored(p, variance)) * shocks[0]
        return (next_x, _expected_variance(p, variance) + p["sigma_w"] * shocks[1]), state

    variance = p["sigma"] ** 2 + variance_deviation(p) * start[0]
    x = jnp.sqrt(x_variance(p, variance)) * start[1]
    _, (x, variance) = lax.scan(advance, (x, variance), (shocks[1], shocks[2]))
    return _outcomes(p, x, variance, shocks)


@compiled
def _quadrature(p: Values) -> tuple[dict[str, Array], Array]:
    """G and S are at most quadratic in x, so only its variance matters, and it joins the shocks as a sixth normal."""
    (variances, variance_weights), (normals, normal_weights) = variance_rule(p), normal_rule(_SHOCKS + 1)
    x = jnp.outer(jnp.sqrt(x_variance(p, variances)), normals[-1])
    nodes = _outcomes(p, x, jnp.broadcast_to(variances[:, None], x.shape), normals)
    return jax.tree.map(jnp.ravel, nodes), (variance_weights[:, None] * normal_weights).ravel()


@compiled_with_static(2, 3)
def _annual_statistics(p: Values, key: Array, years: int, samples: int) -> Array:
    months = MONTHS * (years + 1)

    def statistics(key: Array) -> Array:
        return aggregated_statistics(_simulate(p, key, months))

    return map_in_chunks(jax.checkpoint(statistics), jax.random.split(key, samples), chunk_size(8 * _SHOCKS * months))


def _innovations(p: Values, d: Values) -> tuple[Array, Array, Array, Array]:
    """The surprises in consumption, x and the variance, and the part of that in dividends which is its own."""
    consumption = d["consumption_growth"] - p["mu_c"] - d["x"]
    dividend = d["dividend_growth"] - p["mu_d"] - p["phi_d"] * d["x"] - p["phi_dc"] * consumption
    risk = d["next_variance"] - _expected_variance(p, d["variance"])
    return consumption, d["next_x"] - p["rho"] * d["x"], risk, dividend


def _baseline(p: Values, d: Values) -> dict[str, Array]:
    (consumption, x, risk, dividend), variance = _innovations(p, d), floored(p, d["variance"])
    return {
        "consumption_mean": consumption,
        "x_persistence": x * d["x"],
        "x_variance": x**2 - p["phi_x"] ** 2 * variance,
        "variance_mean": risk,
        "variance_persistence": risk * (d["variance"] - p["sigma"] ** 2),
        "variance_variance": risk**2 - p["sigma_w"] ** 2,
        "dividend_mean": dividend,
        "dividend_on_x": dividend * d["x"],
        "dividend_on_consumption": dividend * consumption,
        "dividend_variance": dividend**2 - p["phi_dd"] ** 2 * variance,
    }


def _restrictions(p: Values, d: Values) -> dict[str, Array]:
    consumption, x, risk, dividend = innovations = _innovations(p, d)
    error = d["excess_return"] - _priced_return(p, solve(p), d["variance"], innovations)
    return {
        "equity_premium": error,
        "premium_slope": error * (d["variance"] - p["sigma"] ** 2),
        "consumption_loading": error * consumption,
        "x_loading": error * x,
        "variance_loading": error * risk,
        "dividend_loading": error * dividend,
    }


class LongRunRisk(Economy):
    """The long-run risk economy, monthly, solved log-linearly. The defaults are Bansal and Yaron's (2004).

    Args:
        preferences: Whether ``gamma`` and ``psi`` are ``"nuisance"`` or ``"fixed"``.
        mu_c, mu_d: The mean log growth of consumption and of dividends.
        rho, phi_x: The persistence of expected growth x, and its shock as a multiple of consumption's.
        sigma, nu, sigma_w: The root of the mean variance, the variance's persistence, and the size of its shock.
        phi_d, phi_dc, phi_dd: The loadings of dividends on x, on consumption's shock and on their own.
        gamma, psi, delta: Risk aversion, the elasticity of substitution and the discount factor, which is fixed.
        phi_r: Noise in the observed return, as a multiple of consumption's shock. It is fixed and has no price.
        variance_floor: Shocks are scaled by the larger of this and the variance, which can itself be negative.
    """

    defaults: ClassVar[Values] = _BANSAL_YARON
    covariance: ClassVar[Covariance] = Robust()

    preferences: str = eqx.field(static=True)

    def __init__(self, *, preferences: str = "nuisance", **calibration: Any) -> None:
        preference_roles(preferences, (), ())
        self.preferences = preferences
        super().__init__(**calibration)

    @classmethod
    def bansal_yaron(cls, **changes: Any) -> Self:
        """The calibration of Bansal and Yaron (2004), with any changes."""
        return cls(**changes)

    @classmethod
    def bansal_kiku_yaron(cls, **changes: Any) -> Self:
        """The calibration of Bansal, Kiku and Yaron (2012), with any changes."""
        return cls(**_BANSAL_KIKU_YARON | changes)

    def requirements(self) -> dict[str, Any]:
        """Stationary states, no negative scale, and finite prices."""
        return dict(zip(_REQUIREMENTS, _conditions(self.params), strict=True))

    @property
    def model(self) -> Model:
        """Ten moments of the dynamics and six of the excess return. The states count as observed."""
        roles = preference_roles(self.preferences, ("gamma", "psi"), ("delta", "phi_r", "variance_floor"))
        return Model(baseline=_baseline, restrictions=_restrictions, **roles)

    def prices(self) -> Prices:
        """The mean risk-free rate, equity premium and log price-dividend ratio, per month."""
        solution = solve(self.checked_params)
        return Prices(solution.risk_free_rate.mean, solution.equity_premium, solution.log_price_dividend.mean)

    def simulate(self, key: Array, n: int) -> dict[str, Array]:
        """``n`` months, each with the state at its start and at its end. ``log_price_dividend`` is at the end.

        ``excess_return`` is observed with noise, and ``market_return`` is free of it.
        """
        return _simulate(self.checked_params, require_key(key), require_count("n", n, 1))

    def quadrature(self) -> tuple[dict[str, Array], Array]:
        """Nodes over the stationary state and a month's shocks. They are made for ``model``, and for no other."""
        return _quadrature(self.params)

    @suggests_keywords
    def annual_moments(
        self, key: Array, data: Any = None, *, years: int | None = None, samples: int = 200
    ) -> AnnualMoments:
        """Simulated annual moments of growth, returns, the risk-free rate and the price-dividend ratio.

        Args:
            key: A JAX random key.
            data: Annual series in logs, to show beside the model's: any of the columns ``consumption_growth``,
                ``dividend_growth``, ``market_return``, ``risk_free_rate`` and ``log_price_dividend``.
            years: The length of each sample. By default that of ``data``, or else 1,000.
            samples: How many samples to simulate.
        """
        observed, names, length = (None, (), _YEARS) if data is None else observed_statistics(data)
        years = require_count("years", length if years is None else years, FEWEST_YEARS)
        samples = require_count("samples", samples, 2)
        statistics = _annual_statistics(self.checked_params, require_key(key), years, samples)
        return AnnualMoments(statistics, observed, names, years)
