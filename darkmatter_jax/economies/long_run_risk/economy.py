"""Bansal and Yaron's economy: a small persistent part in growth, a moving variance and Epstein-Zin utility."""

import copy
import functools
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.covariance import Covariance, Robust
from darkmatter_jax.economies.annual import MONTHS
from darkmatter_jax.economies.economy import Economy, Prices, Values, preference_roles
from darkmatter_jax.economies.equilibrium import refined_if_coarse
from darkmatter_jax.economies.long_run_risk import moments
from darkmatter_jax.economies.long_run_risk.dynamics import NODES, GlobalSolution, chain, solve_globally
from darkmatter_jax.economies.long_run_risk.log_linear import LogLinearSolution, solve_log_linearly
from darkmatter_jax.economies.long_run_risk.states import stationary_state
from darkmatter_jax.inputs.checks import require, require_choice, require_count, require_key
from darkmatter_jax.moments.model import Model
from darkmatter_jax.numerics.normals import normals
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static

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

_POSITIVE = ("sigma", "phi_r", "delta", "psi")
_NOT_NEGATIVE = ("phi_x", "sigma_w", "phi_dd", "gamma")
_REQUIREMENTS = (
    "Expected growth is not stationary unless `rho` lies strictly between -1 and 1.",
    "The variance is not stationary unless `nu` lies strictly between -1 and 1.",
    *(f"`{name}` must be positive." for name in _POSITIVE),
    *(f"`{name}` must not be negative." for name in _NOT_NEGATIVE),
    "`variance_floor` must lie strictly between 0 and the mean variance, which is `sigma` squared.",
    "The claim to consumption has no finite price. Lower `delta`, or move `psi` towards 1.",
    "The claim to dividends has no finite price. Lower `delta`, `mu_d` or `phi_dd`.",
)


@compiled
def _conditions(p: Values, solution: LogLinearSolution | None) -> list[Any]:
    """What a calibration must satisfy, in the order of ``_REQUIREMENTS``. A global solution has its own status."""
    return [
        jnp.abs(p["rho"]) < 1,
        jnp.abs(p["nu"]) < 1,
        *(p[name] > 0 for name in _POSITIVE),
        *(p[name] >= 0 for name in _NOT_NEGATIVE),
        (p["variance_floor"] > 0) & (p["variance_floor"] < p["sigma"] ** 2),
        solution is None or jnp.isfinite(solution.log_wealth_consumption),
        solution is None or jnp.isfinite(solution.log_price_dividend.mean),
    ]


@compiled_with_static(3, 4)
def _simulate(
    p: Values, solution: LogLinearSolution | GlobalSolution, key: Array, months: int, floors_state: bool
) -> dict[str, Array]:
    start_key, path_key, noise_key = jax.random.split(key, 3)
    start = stationary_state(p, normals(start_key, (2,)), floors_state)
    path = chain(p, floors_state).simulate(path_key, months, start, burn_in=0)
    return moments.with_noise(p, path | solution.along(p, path), normals(noise_key, (months,)))


@compiled
def _prices(p: Values, solution: LogLinearSolution | GlobalSolution) -> Prices:
    return solution.prices(p)


class LongRunRisk(Economy, pure=True):
    """The long-run risk economy, monthly. The defaults are Bansal and Yaron's (2004).

    Args:
        preferences: Whether ``gamma`` and ``psi`` are ``"nuisance"`` or ``"fixed"``.
        solution: ``"log-linear"``, as in the articles, or ``"global"``, on a grid and with the variance state floored.
        nodes: For a global solution, the numbers of nodes for x and for the variance.
        mu_c, mu_d: The mean log growth of consumption and of dividends.
        rho, phi_x: The persistence of expected growth x, and its shock as a multiple of consumption's.
        sigma, nu, sigma_w: The root of the mean variance, the variance's persistence, and the size of its shock.
        phi_d, phi_dc, phi_dd: The loadings of dividends on x, on consumption's shock and on their own.
        gamma, psi, delta: Risk aversion, the elasticity of substitution and the discount factor, which is fixed.
        phi_r: Noise in the observed return, as a multiple of consumption's shock. It is fixed and has no price.
        variance_floor: The least variance of the shocks.

    Example:
        >>> LongRunRisk.bansal_kiku_yaron(solution="global").prices()  # doctest: +SKIP
    """

    defaults: ClassVar[Values] = _BANSAL_YARON
    covariance: ClassVar[Covariance] = Robust()
    periods_per_year: ClassVar[int | None] = MONTHS
    pricing_parameters: ClassVar[tuple[str, ...]] = ("gamma", "psi", "delta")
    settings: ClassVar[tuple[str, ...]] = ("phi_r", "variance_floor")
    added_noise: ClassVar[str | None] = "phi_r"

    preferences: str = eqx.field(static=True)
    solution: str = eqx.field(static=True)
    nodes: tuple[int, ...] = eqx.field(static=True)
    _floors_state: bool = eqx.field(static=True)

    def __init__(
        self, *, preferences: str = "nuisance", solution: str = "log-linear", nodes: Any = NODES, **calibration: Any
    ) -> None:
        preference_roles(preferences, (), ())
        require_choice("solution", solution, ("log-linear", "global"))
        require(np.shape(nodes) == (2,), f"`nodes` must be a pair, for x and for the variance, such as {NODES}.")
        self.preferences = preferences
        self.solution = solution
        self.nodes = tuple(require_count("nodes", count, 2) for count in nodes)
        self._floors_state = solution == "global"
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
        solution = self.equilibrium if self.solution == "log-linear" else None
        return dict(zip(_REQUIREMENTS, _conditions(self.params, solution), strict=True))

    def solve(self, params: Values) -> LogLinearSolution | GlobalSolution:
        """The log-linear coefficients, or the global solution's ``wealth`` and ``equity``."""
        if self.solution == "log-linear":
            return solve_log_linearly(dict(params))
        return refined_if_coarse(solve_globally, dict(params), self.nodes)

    @property
    def note(self) -> str:
        """That the solution is log-linear, if it is."""
        return "Prices come from the log-linear solution." if self.solution == "log-linear" else ""

    @property
    def model(self) -> Model:
        """Ten moments of the dynamics and six of the excess return. The states count as observed."""
        roles = preference_roles(self.preferences, ("gamma", "psi"), ("delta", "phi_r", "variance_floor"))
        nodes = self.equilibrium.equity.log_ratio.grid.shape if self.solution == "global" else None
        solve = solve_log_linearly if nodes is None else lambda p: solve_globally(p, nodes)
        return Model(
            baseline=functools.partial(moments.baseline, self._floors_state),
            restrictions=functools.partial(moments.restrictions, solve),
            **roles,
        )

    def prices(self) -> Prices:
        """The risk-free rate, equity premium and log price-dividend ratio at x = 0 and the variance σ̄², per month."""
        return self.checked(_prices(self.params, self.equilibrium))

    def simulate(self, key: Array, n: int) -> dict[str, Array]:
        """``n`` months, each with the state at its start and at its end. ``log_price_dividend`` is at the end.

        ``excess_return`` is observed with noise, and ``market_return`` is free of it.
        """
        months = require_count("n", n, 1)
        return _simulate(self.checked_params, self.equilibrium, require_key(key), months, self._floors_state)

    def for_annual_data(self) -> Self:
        """The economy with its variance state floored, as in published simulations."""
        floored = copy.copy(self)
        vars(floored)["_floors_state"] = True
        return floored

    def quadrature(self) -> tuple[dict[str, Array], Array] | None:
        """Nodes over the stationary state and a month's shocks, for ``model``. A floored state has none."""
        return None if self._floors_state else moments.quadrature(self.params, self.equilibrium)
