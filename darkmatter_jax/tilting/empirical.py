"""Empirical likelihood's counterpart of the tilt: weights proportional to 1/(1 − η'g)."""

import jax.numpy as jnp
from jax import Array

from darkmatter_jax.numerics.implicit import implicit
from darkmatter_jax.numerics.linalg import eliminate
from darkmatter_jax.numerics.newton import SEARCHING, Proposal, minimize
from darkmatter_jax.status import Status, first_failure


def _gradient(eta: Array, series: Array, _: object = None) -> Array:
    return series @ (1 / (1 - eta @ series))


def _solve(series: Array) -> tuple[Array, Array]:
    def propose(eta: Array, _: object) -> Proposal:
        room = 1 - eta @ series
        scaled, gradient = series / room, _gradient(eta, series)
        step, singular, _ = eliminate(scaled @ scaled.T, -gradient)
        changes = step @ scaled
        settled = jnp.abs(changes).max() < 1e-6
        status = first_failure(
            (~jnp.isfinite(gradient).all(), Status.NOT_FINITE),
            (singular | ((changes.max() <= 0) & ~settled), Status.INFEASIBLE),
            (~settled, SEARCHING),
        )
        # Offset so that the line search's allowance for rounding, which is relative, never vanishes.
        return Proposal(-jnp.log(room).sum() - len(room), step, gradient @ step, status)

    eta, last, _ = minimize(propose, jnp.zeros(len(series)))
    return eta + last.step, last.status


def empirical_multipliers(series: Array) -> tuple[Array, Array]:
    """η = argmax Σ ln(1 − η'g) for a (k, n) matrix, and the status of the solve."""
    return implicit(_solve, _gradient, series)
