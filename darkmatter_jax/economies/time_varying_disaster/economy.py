"""An economy after Wachter (2013), in which the chance of a disaster moves from year to year."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.covariance import Covariance, Robust
from darkmatter_jax.economies.economy import Economy, Prices, Values, preference_roles
from darkmatter_jax.economies.time_varying_disaster.draws import draw_disasters, draw_intensities
from darkmatter_jax.economies.time_varying_disaster.solution import (
    Intensity,
    Solution,
    interpolated_log_price_dividend,
    log_discount_factor,
    log_expected_return,
    log_price_dividend,
    risk_free_rate,
    solve,
)
from darkmatter_jax.inputs.checks import require_count, require_key
from darkmatter_jax.moments.model import Model
from darkmatter_jax.numerics.normals import normals
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static
from darkmatter_jax.solvers.quadrature import gamma_rule, normal_rule, positive_rule

_DEFAULTS = {
    "mu": 0.0252,
    "sigma": 0.02,
    "lambda_bar": 0.0355,
    "kappa": 0.08,
    "sigma_lambda": 0.067,
    "xi": 5.5,
    "gamma": 3.0,
    "v0": 0.07,
    "discount_rate": 0.012,
    "phi": 2.6,
    "sigma_r": 0.1,
}
_INTENSITY_NODES = 20
_NEXT_INTENSITY_NODES = 4


@compiled
def _conditions(p: Values, solution: Solution) -> list[Array]:
    """What a calibration must satisfy, in the order of ``_REQUIREMENTS``."""
    return [
        p["kappa"] > 0,
        *(p[name] > 0 for name in _POSITIVE),
        *(p[name] >= 0 for name in _NOT_NEGATIVE),
        p["xi"] > p["gamma"],
        solution.has_utility,
        solution.has_price,
    ]


_POSITIVE = ("lambda_bar", "sigma_lambda", "sigma", "sigma_r", "discount_rate")
_NOT_NEGATIVE = ("gamma", "v0", "phi")
_REQUIREMENTS = (
    "The intensity is not stationary unless its mean reversion `kappa` is positive.",
    *(f"`{name}` must be positive." for name in _POSITIVE),
    *(f"`{name}` must not be negative." for name in _NOT_NEGATIVE),
    "A bill has no finite price unless `xi` exceeds `gamma`. Raise `xi` or lower `gamma`.",
    "There is no equilibrium, because utility is not finite. Raise `xi` or `kappa`, or lower `gamma` or "
    "`sigma_lambda`.",
    "The claim to dividends has no finite price, or its strips converge too slowly to sum. Raise `discount_rate` or "
    "`kappa`, or lower `mu`.",
)


@compiled
def _priced_return(p: Values, solution: Solution, d: Values, highest: Array) -> tuple[Array, Array]:
    """The log return on equity, and the log price-dividend ratio at the end of the year."""
    before, after = interpolated_log_price_dividend(solution, jnp.stack([d["intensity"], d["next_intensity"]]), highest)
    return p["phi"] * d["growth"] + jnp.log1p(jnp.exp(after)) - before, after


def _outcomes(p: Values, solution: Solution, drawn: tuple[Array, ...], shocks: Any, highest: Array) -> dict[str, Array]:
    """A year's data, from its two intensities, its disasters, and the sum of a unit exponential for each of those."""
    intensity, next_intensity, disasters, size_shock = drawn
    growth = p["mu"] + p["sigma"] * shocks[0] - disasters * p["v0"] - size_shock / p["xi"]
    year = {"intensity": intensity, "next_intensity": next_intensity, "growth": growth}
    market_return, ratio = _priced_return(p, solution, year, highest)
    rate = risk_free_rate(p, intensity)
    return year | {
        "disasters": disasters,
        "consumption_growth": growth,
        "dividend_growth": p["phi"] * growth,
        "excess_return": market_return - rate + p["sigma_r"] * shocks[1],
        "market_return": market_return,
        "risk_free_rate": rate,
        "log_price_dividend": ratio,
        "log_discount_factor": log_discount_factor(p, solution, intensity, next_intensity, growth),
    }


@compiled_with_static(3)
def _simulate(p: Values, solution: Solution, key: Array, years: int) -> dict[str, Array]:
    intensity_key, disaster_key, normal_key = jax.random.split(key, 3)
    law = Intensity.of(p)
    path = draw_intensities(law, intensity_key, years)
    disasters = draw_disasters(disaster_key, path[:-1])
    # The range of the interpolation does not depend on the path, so a batch of paths sums the strips only once.
    return _outcomes(p, solution, (path[:-1], path[1:], *disasters), normals(normal_key, (2, years)), law.ceiling)


def _stationary_rule(law: Intensity) -> tuple[Array, Array]:
    nodes, weights = gamma_rule(law.shape, _INTENSITY_NODES)
    return law.stationary_scale * nodes, weights


@compiled
def _quadrature(p: Values, solution: Solution) -> tuple[dict[str, Array], Array]:
    """G and S are linear in the count of disasters and quadratic in their size, so one mean and variance suffice."""
    law = Intensity.of(p)
    points, normal_weights = normal_rule(3)
    intensities, weights = _stationary_rule(law)
    following, following_weights = jax.vmap(
        lambda now: positive_rule(lambda orders: law.cumulant(orders, now), _NEXT_INTENSITY_NODES)
    )(intensities)
    # The axes are this year's intensity, next year's, whether any disaster strikes, and the normal shocks.
    intensity = intensities[:, None, None, None]
    struck = np.arange(2)[:, None]
    chance = -jnp.expm1(-intensity)
    count = intensity / chance
    weights = (weights[:, None] * following_weights)[..., None, None] * jnp.where(struck, chance, 1 - chance)
    size = struck * (count + jnp.sqrt(count) * points[2])
    columns = jnp.broadcast_arrays(
        weights * normal_weights, intensity, following[..., None, None], struck * count, size, *points[:2]
    )
    weights, intensity, following, count, size, *shocks = map(jnp.ravel, columns)
    return _outcomes(p, solution, (intensity, following, count, size), shocks, following.max()), weights


@compiled
def _prices(p: Values, solution: Solution) -> Prices:
    intensities, weights = _stationary_rule(Intensity.of(p))
    rate = risk_free_rate(p, p["lambda_bar"])
    premium = weights @ log_expected_return(p, solution, intensities) - rate
    return Prices(rate, premium, weights @ log_price_dividend(solution, intensities))


def _surprises(p: Values, d: Values) -> tuple[Array, Array, Array]:
    """Whether the year was normal, growth less its normal mean, and the surprise in the intensity."""
    news = d["next_intensity"] - Intensity.of(p).cumulant(1, d["intensity"])
    return jnp.asarray(d["disasters"] == 0, float), d["growth"] - p["mu"], news


def _baseline(p: Values, d: Values) -> dict[str, Array]:
    normal, growth, news = _surprises(p, d)
    return {
        "growth": normal * growth,
        "growth_variance": normal * (growth**2 - p["sigma"] ** 2),
        "intensity_mean": news,
        "intensity_persistence": news * (d["intensity"] - p["lambda_bar"]),
        "intensity_variance": news**2 - Intensity.of(p).cumulant(2, d["intensity"]),
        "size": (1 - normal) * (-growth - d["disasters"] * (p["v0"] + 1 / p["xi"])),
    }


def _restrictions(p: Values, d: Values) -> dict[str, Array]:
    normal, growth, news = _surprises(p, d)
    read = {name: d[name] for name in ("intensity", "next_intensity", "growth")}
    highest = jnp.nanmax(jnp.fmax(d["intensity"], d["next_intensity"]))
    market_return, _ = _priced_return(dict(p), solve(dict(p)), read, highest)
    error = normal * (d["excess_return"] - market_return + risk_free_rate(p, d["intensity"]))
    return {
        "equity_premium": error,
        "premium_slope": error * (d["intensity"] - p["lambda_bar"]),
        "growth_loading": error * growth,
        "intensity_loading": error * news,
    }


class TimeVaryingDisaster(Economy, pure=True):
    """Poisson disasters whose intensity is a square-root process, priced exactly, a year at a time.

    The investor has Epstein-Zin utility with a unit elasticity of substitution.

    Args:
        preferences: Whether ``gamma`` is ``"nuisance"`` or ``"fixed"``.
        mu, sigma: The mean and standard deviation of log consumption growth, disasters apart.
        lambda_bar, kappa, sigma_lambda: The intensity's mean, rate of mean reversion and volatility.
        xi, v0: Each disaster takes v off log growth, where v − ``v0`` is exponential with rate ``xi``.
        gamma, discount_rate: Risk aversion and the rate of time preference.
        phi: Dividends are consumption to this power.
        sigma_r: The standard deviation of noise in the observed log return, which has no price.
    """

    defaults: ClassVar[Values] = _DEFAULTS
    covariance: ClassVar[Covariance] = Robust()
    periods_per_year: ClassVar[int | None] = 1
    pricing_parameters: ClassVar[tuple[str, ...]] = ("gamma", "discount_rate")
    settings: ClassVar[tuple[str, ...]] = ("sigma_r",)
    added_noise: ClassVar[str | None] = "sigma_r"

    preferences: str = eqx.field(static=True)

    def __init__(self, *, preferences: str = "nuisance", **calibration: Any) -> None:
        preference_roles(preferences, (), ())
        self.preferences = preferences
        super().__init__(**calibration)

    def requirements(self) -> dict[str, Any]:
        """A stationary intensity, no negative scale, and finite utility and prices."""
        return dict(zip(_REQUIREMENTS, _conditions(self.params, self.equilibrium), strict=True))

    def solve(self, params: Values) -> Solution:
        """The price of intensity risk and of every dividend strip."""
        return solve(dict(params))

    @property
    def model(self) -> Model:
        """Six moments of consumption and the observed intensity, and four of the excess return in normal years."""
        roles = preference_roles(self.preferences, ("gamma",), ("v0", "discount_rate", "phi", "sigma_r"))
        return Model(baseline=_baseline, restrictions=_restrictions, **roles)

    def prices(self) -> Prices:
        """The risk-free rate, equity premium and log price-dividend ratio, averaged over the stationary intensity."""
        return _prices(self.checked_params, self.equilibrium)

    def simulate(self, key: Array, n: int) -> dict[str, Array]:
        """``n`` years, each with the intensity at its start and at its end. ``log_price_dividend`` is at the end.

        ``excess_return`` is observed with noise, and ``market_return`` is free of it.
        """
        return _simulate(self.checked_params, self.equilibrium, require_key(key), require_count("n", n, 1))

    def quadrature(self) -> tuple[dict[str, Array], Array]:
        """Gauss nodes over the stationary intensity and a year's shocks. They are made for ``model`` alone."""
        return _quadrature(self.params, self.equilibrium)
