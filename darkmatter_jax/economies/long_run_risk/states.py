"""The stationary law of the long-run risk economy's two states: expected growth x, and the variance.

The variance is a Gaussian AR(1), and shocks are scaled by the larger of it and a floor. Given the variance's past,
x is normal with mean zero. The variance is reversible in time, so E[x² | variance] is a geometric sum over lags of
the means of censored normals.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.economies.economy import Values
from darkmatter_jax.solvers.quadrature import kinked_normal_rule

_LONGEST_LAG = 10**7
# A block of lags spans this share of its distance on each side of its middle. The error is about its square.
_BLOCK_SHARE = 0.02
_NODES_BELOW_FLOOR, _NODES_ABOVE_FLOOR = 16, 32


def floored(p: Values, variance: Array) -> Array:
    """The variance that scales the shocks."""
    return jnp.maximum(variance, p["variance_floor"])


def variance_deviation(p: Values) -> Array:
    """The stationary standard deviation of the variance."""
    return p["sigma_w"] / jnp.sqrt(1 - p["nu"] ** 2)


def _mean_floored(p: Values, mean: Array, deviation: Array) -> Array:
    """The mean of the floored variance, where the variance itself is normal."""
    room = mean - p["variance_floor"]
    z = room / jnp.maximum(deviation, 1e-9 * p["variance_floor"])
    return (
        p["variance_floor"] + room * lax.erfc(-z / 2**0.5) / 2 + deviation * jnp.exp(-(z**2) / 2) / (2 * np.pi) ** 0.5
    )


def _block_starts() -> np.ndarray:
    starts = [0]
    while starts[-1] < _LONGEST_LAG:
        starts.append(starts[-1] + 2 * int(_BLOCK_SHARE * starts[-1]) + 1)
    return np.array(starts)


def x_variance(p: Values, variance: Array) -> Array:
    """E[x² | variance]. Odd and even lags are summed apart, since a negative ν makes them differ in sign."""
    starts, squared = _block_starts(), p["rho"] ** 2
    beyond = jnp.append(squared ** (2 * starts[:-1]), 0)
    weights = jnp.outer(jnp.stack([1, squared]) / (1 + squared), beyond[:-1] - beyond[1:]).ravel()
    lags = (starts[:-1] + starts[1:] - 1 + np.array([[1], [2]])).ravel()
    correlations = p["nu"] ** lags
    means = p["sigma"] ** 2 + correlations * (variance[..., None] - p["sigma"] ** 2)
    past = _mean_floored(p, means, variance_deviation(p) * jnp.sqrt(1 - correlations**2))
    return p["phi_x"] ** 2 / (1 - squared) * past @ weights


def variance_rule(p: Values) -> tuple[Array, Array]:
    """Nodes and weights for the stationary variance, split where the floor starts to bind."""
    deviation = variance_deviation(p)
    nodes, weights = kinked_normal_rule(
        (p["variance_floor"] - p["sigma"] ** 2) / deviation, _NODES_BELOW_FLOOR, _NODES_ABOVE_FLOOR
    )
    return p["sigma"] ** 2 + deviation * nodes, weights
