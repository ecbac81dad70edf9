"""Metropolis-Hastings chains whose proposals do not depend on the last draw, so that all are evaluated as one batch."""

from statistics import NormalDist
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from darkmatter_jax.bayes.diagnostics import Draws, judged
from darkmatter_jax.bayes.mode import Mode
from darkmatter_jax.bayes.target import Target, evaluate
from darkmatter_jax.bayes.transport import Transport
from darkmatter_jax.numerics.normals import normals
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static
from darkmatter_jax.runtime.loops import repeat
from darkmatter_jax.runtime.namespace import namespace
from darkmatter_jax.status import Status, is_traced

# The share of the draws that should be effective.
WANTED = 0.25
# The reference law is normal, with this share of Student's t on four degrees of freedom to explore the tails.
_HEAVY = 0.15
_BURN_IN = 24
_MOST_ROUNDS = 3
# If fewer proposals than this count, the draws are too poor to fit a better map to.
_LEAST_EFFICIENCY = 0.01


class Round(NamedTuple):
    """The last round's draws, and the map for the next."""

    draws: Draws
    transport: Transport
    number: Array
    unfinished: Array


class _Proposals(NamedTuple):
    positions: Float[Array, "chains steps parameters"]
    log_densities: Float[Array, "chains steps"]
    allowances: Float[Array, "chains steps"]  # how far the log weight may fall in an accepted step


@compiled_with_static(1, 2)
def _begin(mode: Mode, chains: int, draws: int) -> Round:
    size = len(mode.position)
    unknown = jnp.full(size, np.nan, float)
    status = jnp.where(mode.status == Status.OK, jnp.int32(Status.NOT_MIXED), mode.status)
    positions = jnp.broadcast_to(mode.position, (chains, draws, size))
    unsampled = Draws(positions, unknown, unknown, unknown[0], jnp.int32(0), status)
    return Round(unsampled, Transport.linear(mode.position, mode.spread), jnp.int32(0), mode.status == Status.OK)


@compiled_with_static(3, 4)
def _propose(transport: Transport, key: Array, number: Array, chains: int, steps: int) -> _Proposals:
    size = len(transport.centre)
    variates = normals(jax.random.fold_in(key, number), (size + 7, chains * steps))
    shocks, divisors, thresholds, (kind,) = jnp.split(variates, [size, size + 4, size + 6])
    references = shocks * jnp.where(kind < NormalDist().inv_cdf(_HEAVY), jnp.mean(divisors**2, axis=0) ** -0.5, 1)
    squares = jnp.sum(references**2, axis=0)
    # The log of the ratio of the two laws' normalising constants.
    constant = jax.scipy.special.gammaln(2 + size / 2) - size / 2 * np.log(2)
    heavy = np.log(_HEAVY) + constant - (2 + size / 2) * jnp.log1p(squares / 4)
    positions, log_jacobians = transport.forward_all(references.T)
    log_densities = jnp.logaddexp(np.log1p(-_HEAVY) - squares / 2, heavy) - log_jacobians
    flat = _Proposals(positions, log_densities, jnp.sum(thresholds**2, axis=0) / 2)
    return jax.tree.map(lambda leaf: leaf.reshape(chains, steps, *leaf.shape[1:]), flat)


@compiled
def _accept(proposals: _Proposals, heights: Array, start: Array) -> tuple[Array, Array, Array]:
    """The chains after their burn-in, the share of infeasible proposals, and the efficiency of importance sampling."""
    log_weights = heights - proposals.log_densities

    def step(held: tuple[Array, Array], offered: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        index, log_weight, allowance = offered
        accepted = log_weight + allowance > held[1]
        held = jnp.where(accepted, index, held[0]), jnp.where(accepted, log_weight, held[1])
        return held, held[0]

    chains, steps = heights.shape
    unstarted = jnp.full(chains, -1, int), jnp.full(chains, -np.inf, float)
    visited = lax.scan(step, unstarted, (jnp.arange(steps), log_weights.T, proposals.allowances.T))[1]
    visited = visited[_BURN_IN:].T[..., None]
    positions = jnp.where(visited < 0, start, jnp.take_along_axis(proposals.positions, visited, axis=1))
    efficiency = 1 / jnp.sum(jax.nn.softmax(log_weights, axis=None) ** 2) / heights.size
    return positions, jnp.mean(heights == -np.inf, dtype=float), efficiency


refit = compiled(Transport.refit)


def independent_chains(target: Target, mode: Mode, key: Array, chains: int, draws: int) -> Round:
    """Sample, and refit the map, until the draws have mixed or independent proposals prove too poor."""
    reads = target, mode, key
    xp = namespace(reads)

    def advance(before: Round) -> Round:
        number = xp.asarray(before.number, np.int32)
        proposals = _propose(before.transport, key, number, chains, _BURN_IN + draws)
        heights = evaluate(target, proposals.positions).log_density
        positions, infeasible, efficiency = map(xp.asarray, _accept(proposals, heights, mode.position))
        # One heavy proposal shows that the tails are too light, even if it came too late to hold up its chain.
        found = judged(positions, infeasible, xp.asarray(1), xp.where(efficiency > WANTED, WANTED, np.inf))
        is_usable = efficiency > _LEAST_EFFICIENCY
        unfinished = (found.status != Status.OK) & is_usable & (number + 1 < _MOST_ROUNDS)
        transport = before.transport
        if is_traced(reads) or (found.status != Status.OK and is_usable):
            better = refit(transport, positions)
            transport = jax.tree.map(lambda new, old: xp.where(is_usable, new, old), better, transport)
        return Round(found, transport, number + 1, unfinished)

    return repeat(lambda state: state.unfinished, advance, _begin(mode, chains, draws), reads)
