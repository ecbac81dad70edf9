"""The laws of the long-run risk economy's two states: expected growth x, and the variance.

The variance is an AR(1) with a floor, in one of two ways. Either the state itself is floored, or it is Gaussian and
shocks are scaled by the larger of it and the floor. Given the variance's past, x is normal with mean zero. A Gaussian
variance is reversible in time, so E[x² | variance] is a geometric sum over lags of the means of censored normals.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri
from jax.scipy.stats import norm

from darkmatter_jax.economies.economy import Values
from darkmatter_jax.solvers.quadrature import kinked_normal_rule

_LONGEST_LAG = 10**7
# A block of lags spans this share of its distance on each side of its middle. The error is about its square.
_BLOCK_SHARE = 0.02
_NODES_BELOW_FLOOR = 16
_NODES_ABOVE_FLOOR = 32
# A walk that is stopped at a floor is spread like a diffusion reflected this many of its steps below (Siegmund).
_OVERSHOOT = 0.5826


def floored(p: Values, variance: Array) -> Array:
    """The variance that scales the shocks."""
    return jnp.maximum(variance, p["variance_floor"])


def variance_deviation(p: Values) -> Array:
    """The stationary standard deviation of the variance."""
    return p["sigma_w"] / jnp.sqrt(1 - p["nu"] ** 2)


def expected_variance(p: Values, variance: Array) -> Array:
    """The mean of next month's variance, before any floor."""
    return p["sigma"] ** 2 + p["nu"] * (variance - p["sigma"] ** 2)


def _in_deviations(p: Values, mean: Array, deviation: Array) -> Array:
    return (p["variance_floor"] - mean) / jnp.maximum(deviation, 1e-9 * p["variance_floor"])


def floor_in_deviations(p: Values, variance: Array) -> Array:
    """The standard normal shock that takes the variance to its floor."""
    return _in_deviations(p, expected_variance(p, variance), p["sigma_w"])


def _censored_mean(floor: Array) -> Array:
    """E max(ε, floor) for a standard normal ε."""
    return floor * ndtr(floor) + norm.pdf(floor)


def innovations(p: Values, d: Values) -> tuple[Array, Array, Array, Array]:
    """The shocks to consumption, x and the variance, and the part of that to dividends which is its own."""
    consumption = d["consumption_growth"] - p["mu_c"] - d["x"]
    dividend = d["dividend_growth"] - p["mu_d"] - p["phi_d"] * d["x"] - p["phi_dc"] * consumption
    risk = d["next_variance"] - expected_variance(p, d["variance"])
    return consumption, d["next_x"] - p["rho"] * d["x"], risk, dividend


def variance_news(p: Values, d: Values, floors_state: bool) -> tuple[Array, Array]:
    """The surprise in next month's variance, and the conditional variance of that surprise."""
    shock = innovations(p, d)[2]
    if not floors_state:
        return shock, p["sigma_w"] ** 2
    floor = floor_in_deviations(p, d["variance"])
    mean = _censored_mean(floor)
    return shock - p["sigma_w"] * mean, p["sigma_w"] ** 2 * (ndtr(-floor) + (floor - mean) * mean)


def _block_starts() -> np.ndarray:
    starts = [0]
    while starts[-1] < _LONGEST_LAG:
        starts.append(starts[-1] + 2 * int(_BLOCK_SHARE * starts[-1]) + 1)
    return np.array(starts)


def x_variance(p: Values, variance: Array) -> Array:
    """E[x² | variance]. Odd and even lags are summed apart, since a negative ν makes them differ in sign."""
    starts = _block_starts()
    squared = p["rho"] ** 2
    beyond = jnp.append(squared ** (2 * starts[:-1]), 0)
    weights = jnp.outer(jnp.stack([1, squared]) / (1 + squared), beyond[:-1] - beyond[1:]).ravel()
    lags = (starts[:-1] + starts[1:] - 1 + np.array([[1], [2]])).ravel()
    correlations = p["nu"] ** lags
    means = p["sigma"] ** 2 + correlations * (variance[..., None] - p["sigma"] ** 2)
    deviations = variance_deviation(p) * jnp.sqrt(1 - correlations**2)
    past = floored(p, means) + deviations * _censored_mean(-jnp.abs(_in_deviations(p, means, deviations)))
    return p["phi_x"] ** 2 / (1 - squared) * past @ weights


def stationary_state(p: Values, normals: Array, floors_state: bool) -> dict[str, Array]:
    """The states that go with two standard normals. With the state floored, their law is a close approximation."""
    deviation = variance_deviation(p)
    if not floors_state:
        variance = p["sigma"] ** 2 + deviation * normals[0]
        return {"x": jnp.sqrt(x_variance(p, variance)) * normals[1], "variance": variance}
    barrier = jnp.maximum(_in_deviations(p, p["sigma"] ** 2 + _OVERSHOOT * p["sigma_w"], deviation), -40)
    variance = floored(p, p["sigma"] ** 2 - deviation * ndtri(ndtr(-barrier) * ndtr(-normals[0])))
    mean = p["sigma"] ** 2 + deviation * norm.pdf(barrier) / ndtr(-barrier)
    # The share of today's variance in the geometric mean of past ones.
    memory = jnp.maximum(p["nu"], 0) * (1 - p["rho"] ** 2) / (1 - p["nu"] * p["rho"] ** 2)
    past = mean + memory * (variance - mean)
    return {"x": p["phi_x"] * jnp.sqrt(past / (1 - p["rho"] ** 2)) * normals[1], "variance": variance}


def variance_rule(p: Values) -> tuple[Array, Array]:
    """Nodes and weights for the stationary variance, split where the floor starts to bind."""
    deviation = variance_deviation(p)
    nodes, weights = kinked_normal_rule(
        (p["variance_floor"] - p["sigma"] ** 2) / deviation, _NODES_BELOW_FLOOR, _NODES_ABOVE_FLOOR
    )
    return p["sigma"] ** 2 + deviation * nodes, weights
