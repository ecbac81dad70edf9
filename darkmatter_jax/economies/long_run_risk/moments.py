"""The long-run risk economy's moments when its states are observed, and a quadrature for them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from darkmatter_jax.economies.economy import Values
from darkmatter_jax.economies.long_run_risk.dynamics import chain
from darkmatter_jax.economies.long_run_risk.log_linear import LogLinearSolution
from darkmatter_jax.economies.long_run_risk.states import floored, innovations, variance_news, variance_rule, x_variance
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.solvers.quadrature import normal_rule


def with_noise(p: Values, d: Values, normal: Any) -> dict[str, Array]:
    """The columns, and the excess return as it is observed."""
    noise = p["phi_r"] * jnp.sqrt(floored(p, d["variance"])) * normal
    return {**d, "excess_return": d["market_return"] - d["risk_free_rate"] + noise}


def baseline(floors_state: bool, p: Values, d: Values) -> dict[str, Array]:
    """Each innovation is orthogonal to its regressors and has the right variance."""
    consumption, x, _, dividend = innovations(p, d)
    risk, risk_variance = variance_news(p, d, floors_state)
    variance = floored(p, d["variance"])
    return {
        "consumption_mean": consumption,
        "x_persistence": x * d["x"],
        "x_variance": x**2 - p["phi_x"] ** 2 * variance,
        "variance_mean": risk,
        "variance_persistence": risk * (d["variance"] - p["sigma"] ** 2),
        "variance_variance": risk**2 - risk_variance,
        "dividend_mean": dividend,
        "dividend_on_x": dividend * d["x"],
        "dividend_on_consumption": dividend * consumption,
        "dividend_variance": dividend**2 - p["phi_dd"] ** 2 * variance,
    }


def restrictions(solve: Callable[[Values], Any], p: Values, d: Values) -> dict[str, Array]:
    """What the solution leaves of the excess return is orthogonal to the variance and to every innovation."""
    consumption, x, risk, dividend = innovations(p, d)
    error = d["excess_return"] - solve(dict(p)).excess_return(p, d)
    return {
        "equity_premium": error,
        "premium_slope": error * (d["variance"] - p["sigma"] ** 2),
        "consumption_loading": error * consumption,
        "x_loading": error * x,
        "variance_loading": error * risk,
        "dividend_loading": error * dividend,
    }


@compiled
def quadrature(p: Values, solution: LogLinearSolution) -> tuple[dict[str, Array], Array]:
    """G and S are at most quadratic in x, so only its variance matters, and it joins the five shocks as a normal."""
    dynamics = chain(p, floors_state=False)
    variances, variance_weights = variance_rule(p)
    (*shocks, noise, x), normal_weights = normal_rule(len(dynamics.shocks) + 2)
    x = jnp.outer(jnp.sqrt(x_variance(p, variances)), x)
    states = {"x": x, "variance": jnp.broadcast_to(variances[:, None], x.shape)}
    months = dynamics.period(states, dict(zip(dynamics.shocks, shocks, strict=True)))
    nodes = with_noise(p, months | solution.along(p, months), noise)
    return jax.tree.map(jnp.ravel, nodes), (variance_weights[:, None] * normal_weights).ravel()
