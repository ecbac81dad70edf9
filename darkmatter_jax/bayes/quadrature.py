"""Draws of a single parameter, by inverting its distribution function on a grid that closes in on the mass."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.bayes.chains import Draws
from darkmatter_jax.bayes.mode import Mode
from darkmatter_jax.bayes.target import Target
from darkmatter_jax.numerics.compilation import compiled_with_static
from darkmatter_jax.numerics.status import Status, first_failure

_CELLS = 128
_MOST_PASSES = 8
# Cell i lies sinh(s_i) standard deviations from the mode, so the first pass reaches 600,000 of them.
_REACH = 14.0
_NEGLIGIBLE = 1e-8
_HEAVIEST_CELL = 0.06
_EDGES = np.linspace(0, 1, _CELLS + 1)


@compiled_with_static(3, 4)
def integrate(target: Target, mode: Mode, key: Array, chains: int, draws: int) -> Draws:
    """Exact, stratified draws. It fails if the tails hold mass without end, or the grid cannot resolve a peak."""

    def position(stretched: Array) -> Array:
        return mode.position + jnp.abs(mode.spread[0]) * jnp.sinh(stretched)[..., None]

    def masses_on(edges: Array) -> Array:
        middles = (edges[1:] + edges[:-1]) / 2
        return jax.nn.softmax(target.log_densities(position(middles)) + jnp.log(jnp.cosh(middles)))

    def narrowed(edges: Array, masses: Array) -> tuple[Array, Array]:
        holds, half = masses > _NEGLIGIBLE, (edges[1] - edges[0]) / 2
        low, high = jnp.where(holds, edges[:-1], jnp.inf).min(), jnp.where(holds, edges[1:], -jnp.inf).max()
        # No cell has any mass if the spread was far too wide.
        return jnp.where(holds.any(), low - half, -half), jnp.where(holds.any(), high + half, half)

    def unfinished(state: tuple[Array, ...]) -> Array:
        edges, masses, passes, _ = state
        low, high = narrowed(edges, masses)
        return (passes < 2) | ((passes < _MOST_PASSES) & (high - low < 0.95 * (edges[-1] - edges[0])))

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        edges, masses, passes, improper = state
        low, high = narrowed(edges, masses)
        edges = jnp.where(passes == 0, edges, low + (high - low) * _EDGES)
        masses = masses_on(edges)
        return edges, masses, passes + 1, improper | ((passes == 0) & (masses[0] + masses[-1] > 1e-5))

    first = jnp.asarray(_REACH * (2 * _EDGES - 1)), jnp.zeros(_CELLS), jnp.int32(0), jnp.array(False)
    edges, masses, _, improper = lax.while_loop(unfinished, advance, first)
    # Each chain has one draw from each of `draws` equally likely strata, in random order.
    order_key, level_key = jax.random.split(key)
    strata = jnp.argsort(jax.random.bits(order_key, (chains, draws)), axis=1)
    levels = (strata + jax.random.uniform(level_key, (chains, draws))) / draws
    positions = position(jnp.interp(levels, jnp.append(0.0, jnp.cumsum(masses)), edges))
    status = first_failure(
        (mode.status != Status.OK, mode.status), (improper | ~(masses.max() < _HEAVIEST_CELL), Status.NOT_MIXED)
    )
    return Draws(positions, jnp.ones(1), jnp.full(1, float(chains * draws)), jnp.zeros(()), jnp.int32(0), status)
