"""An economy with rare consumption disasters and power utility."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.covariance import Covariance, Robust
from darkmatter_jax.economies.economy import Economy, Values
from darkmatter_jax.economies.rare_disaster.likelihood import likelihood_ratio_set, likelihood_ratio_test
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inference.confidence_sets import ConfidenceSet
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, require_choice, require_count, require_key, suggests_keywords
from darkmatter_jax.inputs.parameters import as_names
from darkmatter_jax.moments.model import Model
from darkmatter_jax.numerics.normals import normals
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static

_DEFAULTS = {
    "p": 0.0396,
    "xi": 4.649,
    "mu": 0.0187,
    "sigma": 0.0195,
    "v0": 0.07,
    "gamma": 3.0,
    "tau": 0.1914,
    "c": 0.59,
    "b": 3.0,
    "nu": 0.3489,
}
# Consumption says nothing about these, so they are nuisance when they are free.
_PRICING = ("gamma", "tau", "c", "b", "nu")


class Prices(NamedTuple):
    """What the Euler equation implies, per year."""

    normal_excess_return: Array  # η, the mean log excess return in a year without a disaster
    equity_premium: Array  # the log of the expected gross excess return, disasters included


class EqualPremiumCurve(NamedTuple):
    """Calibrations with one equity premium. ``p`` and ``worst_case`` are NaN at a ``xi`` that has none."""

    p: Array
    xi: Array
    worst_case: Array


def _disaster_premium(p: Values) -> Array:
    """The part of η that pays for disasters, which solves E[exp(−γ growth) (exp(r) − 1)] = 0."""
    gamma, xi, b, v0 = p["gamma"], p["xi"], p["b"], p["v0"]
    loss = jnp.exp(gamma * v0) / (xi - gamma) - jnp.exp(p["nu"] ** 2 / 2 + (gamma - b) * v0) / (xi + b - gamma)
    normal_discount = jnp.exp(gamma**2 * p["sigma"] ** 2 / 2 - gamma * p["mu"])
    return jnp.log1p(xi * loss / normal_discount * p["p"] / (1 - p["p"]))


def normal_excess_return(p: Values) -> Array:
    """η, the mean log excess return in a year without a disaster."""
    return p["gamma"] * p["c"] * p["sigma"] * p["tau"] - p["tau"] ** 2 / 2 + _disaster_premium(p)


@compiled
def _conditions(p: Values) -> list[Array]:
    """What a calibration must satisfy, in the order of ``_REQUIREMENTS``."""
    return [
        (p["p"] > 0) & (p["p"] < 1),
        (p["xi"] > 0) & (p["xi"] > p["gamma"]) & (p["xi"] + p["b"] > p["gamma"]),
        (p["sigma"] > 0) & (p["tau"] > 0) & (p["nu"] >= 0),
        jnp.abs(p["c"]) < 1,
        jnp.isfinite(normal_excess_return(p)),
    ]


_REQUIREMENTS = (
    "The disaster probability `p` must lie strictly between 0 and 1.",
    "The equity premium is infinite unless `xi` exceeds 0, `gamma` and `gamma - b`. Raise `xi` or lower `gamma`.",
    "The standard deviations `sigma` and `tau` must be positive, and `nu` must not be negative.",
    "The correlation `c` must lie strictly between -1 and 1.",
    "No expected return satisfies the Euler equation, because equity pays too well in a disaster. Raise `b`.",
)


def _outcomes(p: Values, disaster: Any, size_shock: Any, growth_shock: Any, return_shock: Any) -> dict[str, Array]:
    """A year's data, from its disaster indicator, a unit exponential and two standard normals."""
    size = p["v0"] + size_shock / p["xi"]
    mixed_shock = p["c"] * growth_shock + jnp.sqrt(1 - p["c"] ** 2) * return_shock
    normal_return = normal_excess_return(p) + p["tau"] * mixed_shock
    return {
        "disaster": jnp.asarray(disaster, float),
        "growth": jnp.where(disaster, -size, p["mu"] + p["sigma"] * growth_shock),
        "excess_return": jnp.where(disaster, p["nu"] * return_shock - p["b"] * size, normal_return),
    }


@compiled_with_static(2)
def _simulate(p: Values, key: Array, years: int) -> dict[str, Array]:
    disaster_key, size_key, normal_key = jax.random.split(key, 3)
    disaster = jax.random.uniform(disaster_key, (years,)) < p["p"]
    return _outcomes(p, disaster, jax.random.exponential(size_key, (years,)), *normals(normal_key, (2, years)))


@compiled
def _quadrature(p: Values) -> tuple[dict[str, Array], Any]:
    """Nodes and probabilities. Three points a shock are exact, since no moment is more than quadratic in one."""
    normal, normal_weights = np.polynomial.hermite_e.hermegauss(3)
    exponential, exponential_weights = np.polynomial.laguerre.laggauss(3)
    normal_weights = normal_weights / normal_weights.sum()
    # A year has two shocks: one to the return, and one to either growth or the size of its disaster.
    disaster, first, second = np.indices((2, 3, 3)).reshape(3, -1)
    weights = np.where(disaster, exponential_weights[first], normal_weights[first]) * normal_weights[second]
    nodes = _outcomes(p, disaster == 1, exponential[first], normal[first], normal[second])
    return nodes, weights * jnp.where(disaster, p["p"], 1 - p["p"])


@compiled
def _prices(p: Values) -> Prices:
    normal = normal_excess_return(p)
    in_disaster = jnp.exp(p["nu"] ** 2 / 2 - p["b"] * p["v0"]) * p["xi"] / jnp.maximum(p["xi"] + p["b"], 0)
    return Prices(normal, jnp.log((1 - p["p"]) * jnp.exp(normal + p["tau"] ** 2 / 2) + p["p"] * in_disaster))


@compiled
def _equal_premium_curve(economy: Economy, xi: Array, premium: Array) -> EqualPremiumCurve:
    known = economy.checked_params

    def probability(xi: Array) -> Array:
        # The expected gross return is linear in p, so two points give the whole line.
        without, with_known = (jnp.exp(_prices(known | {"xi": xi, "p": p}).equity_premium) for p in (0.0, known["p"]))
        return known["p"] * (jnp.exp(premium) - without) / (with_known - without)

    def at(xi: Array) -> tuple[Array, Array]:
        valid = economy.replace(p=probability(xi), xi=xi).is_valid
        # A point with no calibration is worked out at the known one, or its NaN would reach every point's gradient.
        xi = jnp.where(valid, xi, known["xi"])
        p = jnp.where(valid, probability(xi), known["p"])
        worst_case = economy.replace(p=p, xi=xi).fragility().worst_case
        return jnp.where(valid, p, jnp.nan), jnp.where(valid, worst_case, jnp.nan)

    p, worst_case = jax.vmap(at)(xi)
    return EqualPremiumCurve(p, xi, worst_case)


def _baseline(free: tuple[str, ...], p: Values, d: Values) -> dict[str, Array]:
    """One moment of consumption for each free parameter."""
    disaster, size_error, growth_error = d["disaster"], -d["growth"] - p["v0"] - 1 / p["xi"], d["growth"] - p["mu"]
    moments = {
        "p": ("frequency", lambda: disaster - p["p"]),
        "xi": ("size", lambda: disaster * size_error),
        "mu": ("growth", lambda: (1 - disaster) * growth_error),
        "sigma": ("growth_variance", lambda: (1 - disaster) * (growth_error**2 - p["sigma"] ** 2)),
        "v0": ("size", lambda: disaster * size_error),
    }
    chosen = {name: moment() for parameter, (name, moment) in moments.items() if parameter in free}
    if "xi" in free and "v0" in free:
        chosen["size_variance"] = disaster * (size_error**2 - p["xi"] ** -2)
    return chosen


def _restrictions(free: tuple[str, ...], p: Values, d: Values) -> dict[str, Array]:
    """The Euler equation as a restriction on the mean return, since its raw error has no variance unless ξ > 2γ."""
    disaster, growth_shock = d["disaster"], (d["growth"] - p["mu"]) / p["sigma"]
    error = (1 - disaster) * (d["excess_return"] - normal_excess_return(p) - p["c"] * p["tau"] * growth_shock)
    crash_error = disaster * (d["excess_return"] - p["b"] * d["growth"])
    moments = {
        "tau": ("return_variance", lambda: error**2 - (1 - disaster) * (1 - p["c"] ** 2) * p["tau"] ** 2),
        "c": ("return_covariance", lambda: error * growth_shock),
        "b": ("crash_loading", lambda: crash_error * d["growth"]),
        "nu": ("crash_variance", lambda: crash_error**2 - disaster * p["nu"] ** 2),
    }
    return {"equity_premium": error} | {
        name: make() for parameter, (name, make) in moments.items() if parameter in free
    }


class RareDisaster(Economy, pure=True):
    """Each year is a disaster with probability ``p``, and a power-utility investor prices equity exactly.

    The defaults are illustrative annual US magnitudes. Any parameter can be traced.

    Args:
        free: The parameters that are not taken as known. Those of consumption (``p``, ``xi``, ``mu``, ``sigma``,
            ``v0``) make up θ, and the others are nuisance.
        p: The probability of a disaster.
        xi: In a disaster log growth is −v, where v − ``v0`` is exponential with this rate.
        mu, sigma: The mean and standard deviation of log consumption growth in a normal year.
        v0: The smallest disaster.
        gamma: Relative risk aversion.
        tau, c: The standard deviation of the log excess return in a normal year, and its correlation with growth.
        b, nu: In a disaster the log excess return is −``b`` v, plus normal noise with standard deviation ``nu``.
    """

    defaults: ClassVar[Mapping[str, Any]] = _DEFAULTS
    covariance: ClassVar[Covariance] = Robust()
    periods_per_year: ClassVar[int | None] = 1
    pricing_parameters: ClassVar[tuple[str, ...]] = _PRICING

    free: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, *, free: Any = ("p", "xi"), **calibration: Any) -> None:
        self.free = as_names(free)
        for name in self.free:
            require_choice("parameter", name, _DEFAULTS)
        require(bool(set(self.free) - set(_PRICING)), "`free` needs one of 'p', 'xi', 'mu', 'sigma' and 'v0'.")
        super().__init__(**calibration)

    def requirements(self) -> dict[str, Any]:
        """A probability, positive variances and a finite premium."""
        return dict(zip(_REQUIREMENTS, _conditions(self.params), strict=True))

    @property
    def model(self) -> Model:
        """Moments for data with the columns ``disaster`` (0 or 1), ``growth`` and ``excess_return`` (in logs)."""
        return Model(
            baseline=functools.partial(_baseline, self.free),
            restrictions=functools.partial(_restrictions, self.free),
            nuisance=[name for name in _PRICING if name in self.free],
            fixed=[name for name in _DEFAULTS if name not in self.free],
        )

    def prices(self) -> Prices:
        """The mean excess returns that satisfy the Euler equation."""
        return _prices(self.checked_params)

    def simulate(self, key: Array, n: int) -> dict[str, Array]:
        """``n`` independent years, as the columns that ``model`` reads."""
        return _simulate(self.checked_params, require_key(key), require_count("n", n, 1))

    def quadrature(self) -> tuple[dict[str, Array], Array]:
        """Gauss-Hermite and Gauss-Laguerre nodes over a year's shocks, which are exact for ``model``."""
        return _quadrature(self.params)

    def baseline_test(self, data: Any) -> HypothesisTest:
        """The likelihood-ratio test of θ on ``disaster`` and ``growth``, which needs no disaster in the sample.

        With ``v0`` free the likelihood is not regular, so this is the S test.
        """
        if "v0" in self.free:
            return super().baseline_test(data)
        return likelihood_ratio_test(self.checked_params, self.free, data)

    @suggests_keywords
    def confidence_set(self, data: Any, p: Any = None, xi: Any = None, *, level: Any = 0.95) -> ConfidenceSet:
        """The pairs (p, ξ) that consumption data cannot reject by the likelihood ratio, given ``v0``.

        Args:
            data: The columns ``disaster`` and ``growth``. With no disaster in them, the set is unbounded in ξ.
            p, xi: The values to try. By default, 200 of each that span the set.
            level: The nominal coverage.
        """
        return likelihood_ratio_set(self.checked_params["v0"], data, p, xi, level)

    @suggests_keywords
    def equal_premium_curve(self, xi: Any, premium: Any = None) -> EqualPremiumCurve:
        """For each ``xi``, the ``p`` that gives this equity premium, and the worst case of that calibration.

        Args:
            xi: A list of values.
            premium: The log of the expected gross excess return in a year. By default, this economy's.
        """
        xi = as_real(xi, "`xi`")
        premium = self.prices().equity_premium if premium is None else as_real(premium, "`premium`")
        require(xi.ndim <= 1 and xi.size > 0 and premium.ndim == 0, "Give a list of `xi` and one `premium`.")
        curve = _equal_premium_curve(self, xi.reshape(-1), premium)
        require(
            jnp.isfinite(curve.p).any(),
            "No disaster probability gives this `premium` at any of these `xi`. Give 0.06 for 6%, and values of `xi` "
            "above `gamma`.",
        )
        return curve
