"""Quadrature rules with positive weights, which can be differentiated in the parameters of their laws."""

import itertools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.numerics.linalg import gram_spectrum, whitener

# The standard normal has a mass of 1e-17 beyond this.
_NORMAL_RANGE = 8.5


def normal_rule(shocks: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes (one row a shock) and weights that are exact to degree five in three or more standard normals.

    The points lie on the axes and at the corners of a cube. Five shocks take 42, where a product rule takes 243.
    """
    axes = np.concatenate([np.eye(shocks), -np.eye(shocks)]) * math.sqrt((shocks + 2) / 2)
    corners = np.array(list(itertools.product((-1, 1), repeat=shocks))) * math.sqrt((shocks + 2) / (shocks - 2))
    weights = np.repeat([4, (shocks - 2) ** 2 / 2**shocks], [len(axes), len(corners)]) / (shocks + 2) ** 2
    return np.concatenate([axes, corners]).T, weights


def kinked_normal_rule(kink: Array, below: int, above: int) -> tuple[Array, Array]:
    """Nodes and weights for a function of one standard normal that is smooth on each side of ``kink``."""
    kink, nodes, weights = jnp.clip(kink, -_NORMAL_RANGE, _NORMAL_RANGE), [], []
    for low, high, count in ((-_NORMAL_RANGE, kink, below), (kink, _NORMAL_RANGE, above)):
        points, masses = np.polynomial.legendre.leggauss(count)
        nodes.append(low + (high - low) * (points + 1) / 2)
        weights.append((high - low) * masses * jnp.exp(-(nodes[-1] ** 2) / 2))
    joined = jnp.concatenate(weights)
    return jnp.concatenate(nodes), joined / joined.sum()


def gamma_rule(shape: Array, count: int) -> tuple[Array, Array]:
    """The Gauss rule for a gamma law of unit scale, from the bidiagonal root of its Jacobi matrix."""
    index = np.arange(count)
    nodes, vectors = gram_spectrum(jnp.diag(jnp.sqrt(shape + index)) + np.diag(np.sqrt(index[1:]), 1))
    return nodes, vectors[0] ** 2


def positive_rule(cumulant: Callable[[np.ndarray], Array], count: int) -> tuple[Array, Array]:
    """The Gauss rule, of a few points, for a positive variable with ``cumulant(orders)``."""
    orders = np.arange(1, 2 * count)
    cumulants = cumulant(orders)
    mean, deviation = cumulants[0], jnp.sqrt(cumulants[1])
    standard, moments = (orders > 1) * cumulants / deviation**orders, jnp.ones(1)
    for order in map(int, orders):
        binomials = np.array([math.comb(order - 1, index) for index in range(order)])
        moments = jnp.append(moments, (binomials * standard[:order]) @ moments[::-1])
    hankel = np.add.outer(np.arange(count), np.arange(count))
    orthonormal = whitener(moments[hankel])
    jacobi = mean * np.eye(count) + deviation * orthonormal @ moments[hankel + 1] @ orthonormal.T
    inverse_nodes, vectors = gram_spectrum(whitener(jacobi))
    return 1 / inverse_nodes, vectors[0] ** 2
