"""Campbell and Cochrane's economy: growth is a random walk, and a slow external habit moves the price of risk."""

import functools
from typing import Any, ClassVar

import equinox as eqx
import jax
from jax import Array

from darkmatter_jax.covariance import Covariance, Robust
from darkmatter_jax.economies.annual import MONTHS
from darkmatter_jax.economies.economy import Economy, Prices, Values, preference_roles
from darkmatter_jax.economies.equilibrium import refined_if_coarse
from darkmatter_jax.economies.habit.dynamics import NODES, Monthly, chain, risk_free_rate, solve, stationary_draw
from darkmatter_jax.inputs.checks import require_count, require_key
from darkmatter_jax.moments.model import Model
from darkmatter_jax.numerics.normals import normals
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static
from darkmatter_jax.solvers import Claim

_DEFAULTS = {
    "g": 0.0189,
    "sigma": 0.015,
    "sigma_d": 0.112,
    "correlation": 0.2,
    "gamma": 2.0,
    "phi": 0.87,
    "risk_free": 0.0094,
    "sigma_r": 0.1,
}
# The first state is drawn from the law of continuous time, which these months turn into that of discrete time.
_BURN_IN = 36

_POSITIVE = ("sigma", "gamma", "sigma_r")
_REQUIREMENTS = (
    "The surplus ratio is not stationary unless `phi` lies strictly between 0 and 1.",
    *(f"`{name}` must be positive." for name in _POSITIVE),
    "`sigma_d` must not be negative.",
    "`correlation` must lie between 0 and 1. Below 0, dividends insure the worst times and have no finite price.",
    "Habit must be positive in the steady state. Lower `sigma`, `gamma` or `phi`.",
)


@compiled
def _conditions(p: Values) -> list[Array]:
    """What a calibration must satisfy, in the order of ``_REQUIREMENTS``."""
    return [
        (p["phi"] > 0) & (p["phi"] < 1),
        *(p[name] > 0 for name in _POSITIVE),
        p["sigma_d"] >= 0,
        (p["correlation"] >= 0) & (p["correlation"] <= 1),
        Monthly.of(p).surplus < 1,
    ]


@compiled_with_static(3)
def _simulate(p: Values, equity: Claim, key: Array, months: int) -> dict[str, Array]:
    start_key, path_key, noise_key = jax.random.split(key, 3)
    path = chain(p).simulate(path_key, months, {"log_surplus": stationary_draw(p, start_key)}, _BURN_IN)
    path |= equity.along(path) | {"risk_free_rate": risk_free_rate(p, path["log_surplus"])}
    noise = p["sigma_r"] / MONTHS**0.5 * normals(noise_key, (months,))
    return path | {"excess_return": path["market_return"] - path["risk_free_rate"] + noise}


@compiled
def _prices(p: Values, equity: Claim) -> Prices:
    month = Monthly.of(p)
    steady = {"log_surplus": month.steady_state}
    return Prices(month.risk_free, equity.premium.at_few(steady), equity.log_ratio.at_few(steady))


def _surprises(p: Values, d: Values) -> tuple[Array, Array]:
    """The surprise in consumption growth, and the part of that in dividend growth which is its own."""
    consumption = d["consumption_growth"] - p["g"] / MONTHS
    return consumption, d["dividend_growth"] - p["g"] / MONTHS - p["correlation"] * p["sigma_d"] / p[
        "sigma"
    ] * consumption


def _baseline(p: Values, d: Values) -> dict[str, Array]:
    consumption, dividend = _surprises(p, d)
    return {
        "consumption_mean": consumption,
        "consumption_variance": consumption**2 - p["sigma"] ** 2 / MONTHS,
        "dividend_mean": dividend,
        "dividend_on_consumption": dividend * consumption,
        "dividend_variance": dividend**2 - (1 - p["correlation"] ** 2) * p["sigma_d"] ** 2 / MONTHS,
    }


def _restrictions(nodes: tuple[int, ...], p: Values, d: Values) -> dict[str, Array]:
    month = Monthly.of(p)
    consumption, dividend = _surprises(p, d)
    now = d["log_surplus"]
    period = {**d, "next_log_surplus": month.following(now, consumption)}
    error = d["excess_return"] - solve(dict(p), nodes).log_return(period) + risk_free_rate(p, now)
    sensitivity = month.surplus * month.sensitivity(now)
    return {
        "equity_premium": error,
        "premium_slope": error * (now - month.steady_state),
        "consumption_loading": error * consumption,
        "loading_slope": error * consumption * sensitivity,
        "dividend_loading": error * dividend,
    }


class Habit(Economy, pure=True):
    """The external habit economy of Campbell and Cochrane (1999), monthly, and solved on a grid.

    Parameters are given per year. With ``sigma_d=sigma`` and ``correlation=1``, equity is the claim to consumption.

    Args:
        preferences: Whether ``gamma`` and ``phi`` are ``"nuisance"`` or ``"fixed"``.
        nodes: The number of nodes of the grid.
        g, sigma: The mean and the standard deviation of log consumption growth. Dividends have the same mean.
        sigma_d, correlation: The standard deviation of log dividend growth, and its correlation with consumption's.
        gamma, phi: The curvature of utility, and the persistence of the log surplus consumption ratio.
        risk_free: The log risk-free rate, which sets the discount factor. It is fixed.
        sigma_r: The standard deviation of noise in the observed log return. It is fixed and has no price.

    Example:
        >>> Habit(gamma=3).prices().equity_premium  # doctest: +SKIP
    """

    defaults: ClassVar[Values] = _DEFAULTS
    covariance: ClassVar[Covariance] = Robust()
    periods_per_year: ClassVar[int | None] = MONTHS
    pricing_parameters: ClassVar[tuple[str, ...]] = ("gamma", "phi", "risk_free")
    settings: ClassVar[tuple[str, ...]] = ("sigma_r",)
    added_noise: ClassVar[str | None] = "sigma_r"

    preferences: str = eqx.field(static=True)
    nodes: int = eqx.field(static=True)

    def __init__(self, *, preferences: str = "nuisance", nodes: int = NODES[0], **calibration: Any) -> None:
        preference_roles(preferences, (), ())
        self.preferences = preferences
        self.nodes = require_count("nodes", nodes, 2)
        super().__init__(**calibration)

    def requirements(self) -> dict[str, Any]:
        """A stationary surplus ratio, no negative scale, and a positive habit."""
        return dict(zip(_REQUIREMENTS, _conditions(self.params), strict=True))

    def solve(self, params: Values) -> Claim:
        """The price of the claim to dividends, as a function of ``log_surplus``."""
        return refined_if_coarse(solve, dict(params), (self.nodes,))

    @property
    def model(self) -> Model:
        """Five moments of growth and five of the excess return. The surplus ratio counts as observed."""
        roles = preference_roles(self.preferences, ("gamma", "phi"), ("risk_free", "sigma_r"))
        nodes = self.equilibrium.log_ratio.grid.shape
        return Model(baseline=_baseline, restrictions=functools.partial(_restrictions, nodes), **roles)

    def prices(self) -> Prices:
        """The risk-free rate, equity premium and log price-dividend ratio in the steady state, per month."""
        return self.checked(_prices(self.params, self.equilibrium))

    def simulate(self, key: Array, n: int) -> dict[str, Array]:
        """``n`` months, each with ``log_surplus`` at its start and at its end. ``log_price_dividend`` is at the end.

        ``excess_return`` is observed with noise, and ``market_return`` is free of it.
        """
        return _simulate(self.checked_params, self.equilibrium, require_key(key), require_count("n", n, 1))
