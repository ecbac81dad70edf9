"""Draws of a single parameter, by inverting its distribution function on a grid that closes in on the mass."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.bayes.mcmc import Draws
from darkmatter_jax.bayes.mode import Mode
from darkmatter_jax.bayes.target import Target
from darkmatter_jax.runtime.compilation import compiled_with_static
from darkmatter_jax.status import Status, first_failure

_CELLS = 224
_MOST_PASSES = 8
# Cell i lies sinh(s_i) standard deviations from the mode, so the first pass reaches 600,000 of them.
_REACH = 14.0
_NEGLIGIBLE = 1e-8
_HEAVIEST_CELL, _HEAVIEST_END = 0.12, 2e-3
# Cells narrow towards the ends, where a prior may cut the posterior off.
_EDGES = np.sin(np.linspace(0, np.pi / 2, _CELLS + 1)) ** 2


@compiled_with_static(3, 4)
def integrate(target: Target, mode: Mode, key: Array, chains: int, draws: int) -> Draws:
    """Exact, stratified draws. It fails if the tails hold mass without end, or the grid cannot resolve a peak."""

    def position(stretched: Array) -> Array:
        return mode.position + jnp.abs(mode.spread[0]) * jnp.sinh(stretched)[..., None]

    def middles(edges: Array) -> Array:
        return (edges[1:] + edges[:-1]) / 2

    def ends(masses: Array) -> Array:
        """The first and last cells with any mass. There is none if the spread was far too wide."""
        holds = masses > _NEGLIGIBLE
        found = jnp.stack([jnp.argmax(holds), _CELLS - 1 - jnp.argmax(holds[::-1])])
        return jnp.where(holds.any(), found, np.array([_CELLS // 2, _CELLS // 2 - 1]))

    def narrowed(edges: Array, masses: Array) -> Array:
        return jnp.concatenate([edges[:1], middles(edges), edges[-1:]])[ends(masses) + np.array([0, 2])]

    def unfinished(state: tuple[Array, ...]) -> Array:
        edges, masses, passes, _ = state
        low, high = narrowed(edges, masses)
        coarse = (high - low < 0.8 * (edges[-1] - edges[0])) | (masses[ends(masses)].max() > _HEAVIEST_END)
        return (passes < 2) | ((passes < _MOST_PASSES) & coarse)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        edges, masses, passes, improper = state
        low, high = narrowed(edges, masses)
        edges = jnp.where(passes == 0, edges, low + (high - low) * _EDGES)
        masses = jax.nn.softmax(target.log_densities(position(middles(edges))) + jnp.log(jnp.diff(jnp.sinh(edges))))
        return edges, masses, passes + 1, improper | ((passes == 0) & (masses[0] + masses[-1] > 1e-6))

    first = jnp.asarray(_REACH * (2 * _EDGES - 1)), jnp.zeros(_CELLS), jnp.int32(0), jnp.array(False)
    edges, masses, _, improper = lax.while_loop(unfinished, advance, first)
    # Each chain has one draw from each of `draws` equally likely strata, in random order.
    order_key, level_key = jax.random.split(key)
    strata = jnp.argsort(jax.random.bits(order_key, (chains, draws)), axis=1)
    levels = (strata + jax.random.uniform(level_key, (chains, draws))) / draws
    positions = position(
        jnp.clip(jnp.interp(levels, jnp.append(0.0, jnp.cumsum(masses)), edges), *middles(edges)[ends(masses)])
    )
    status = first_failure(
        (mode.status != Status.OK, mode.status), (improper | ~(masses.max() < _HEAVIEST_CELL), Status.NOT_MIXED)
    )
    return Draws(positions, jnp.ones(1), jnp.full(1, float(chains * draws)), jnp.zeros(()), jnp.int32(0), status)
