"""Exact draws of the disaster intensity and of the disasters."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from darkmatter_jax.economies.time_varying_disaster.solution import Intensity
from darkmatter_jax.numerics.normals import normals
from darkmatter_jax.runtime.loops import in_any_lane, long_scan
from darkmatter_jax.shapes import Scalar


@jax.custom_jvp
def _at_fixed_quantiles(gammas: Array, shape: Scalar) -> Array:
    """Gamma variates, with the derivative in their shape that keeps each one's quantile."""
    return gammas


@_at_fixed_quantiles.defjvp
def _at_fixed_quantiles_jvp(primals: tuple[Array, Scalar], tangents: tuple[Array, Scalar]) -> tuple[Array, Array]:
    gammas = _at_fixed_quantiles(*primals)
    return gammas, tangents[1] * lax.random_gamma_grad(primals[1], gammas)  # pyright: ignore[reportCallIssue]


def _gamma_variates(key: Array, shape: Scalar, count: int) -> Array:
    """Marsaglia and Tsang's method for all draws at once, where ``jax.random.gamma`` takes them one by one on a CPU.

    It draws at a shape greater by 1, which needs few rounds, and then scales by a power of a uniform.
    """
    fixed = lax.stop_gradient(shape)
    centre = fixed + 2 / 3

    def propose(state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, normal_key, test_key = jax.random.split(state[0], 3)
        normal = normals(normal_key, (count,))
        cube = (1 + normal / jnp.sqrt(9 * centre)) ** 3
        chance = jnp.exp(normal**2 / 2 + centre * (1 - cube + jnp.log(cube)))
        accepted = (state[1] == 0) & (jax.random.uniform(test_key, (count,)) < chance)
        return key, jnp.where(accepted, centre * cube, state[1])

    key, scale_key = jax.random.split(key)
    _, larger = lax.while_loop(
        lambda state: in_any_lane((fixed > 0) & jnp.isfinite(fixed) & (state[1] == 0)), propose, (key, jnp.zeros(count))
    )
    gammas = larger * jnp.exp(-jax.random.exponential(scale_key, (count,)) / fixed)
    return _at_fixed_quantiles(jnp.maximum(gammas, 1e-300), shape)


def draw_intensities(law: Intensity, key: Array, years: int) -> Array:
    """An exact path of ``years`` + 1 values, from variates that are all drawn before the loop.

    A gamma of Poisson(m) shape is 0 if the first arrival E comes after m. Otherwise it is half a χ² on two degrees
    of freedom with noncentrality 2(m − E).
    """
    gamma_key, arrival_key, normal_key = jax.random.split(key, 3)
    gammas = _gamma_variates(gamma_key, law.shape, years + 1)

    def advance(intensity: Array, draws: tuple[Array, ...]) -> tuple[Array, Array]:
        gamma, arrival, first, second = draws
        left = law.persistence * intensity / law.scale - arrival
        mixed = ((first + jnp.sqrt(2 * jnp.where(left > 0, left, 1))) ** 2 + second**2) / 2
        return law.scale * (gamma + jnp.where(left > 0, mixed, 0)), intensity

    draws = gammas[1:], jax.random.exponential(arrival_key, (years,)), *normals(normal_key, (2, years))
    last, path = long_scan(advance, law.stationary_scale * gammas[0], draws)
    return jnp.append(path, last)


def draw_disasters(key: Array, intensity: Array) -> tuple[Array, Array]:
    """Each year's Poisson count, and the sum of a unit exponential for each disaster."""

    def arrive(state: tuple[Array, ...]) -> tuple[Array, ...]:
        key, left, count, size = state
        key, draw_key = jax.random.split(key)
        wait, shock = jax.random.exponential(draw_key, (2, len(left)))
        return key, left - wait, count + (left > wait), size + (left > wait) * shock

    zeros = jnp.zeros_like(intensity)
    start = key, lax.stop_gradient(intensity), zeros, zeros
    *_, count, size = lax.while_loop(lambda state: in_any_lane(state[1] > 0), arrive, start)
    return jnp.where(jnp.isnan(intensity), jnp.nan, count), size
