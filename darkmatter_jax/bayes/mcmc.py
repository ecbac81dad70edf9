"""Metropolis-Hastings chains that tune themselves in rounds, where independent proposals do not mix.

A chain moves in the reference space of a ``Transport``, by Crank-Nicolson steps that leave a Student t law
unchanged. The longest step is a fresh draw, which suits a good map, and the shortest are a random walk. Nothing
adapts within a round, and only the last round's draws are kept.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy from blackjax.mcmc import random_walk

from darkmatter_jax.bayes.diagnostics import Draws, judged
from darkmatter_jax.bayes.independent import WANTED, independent_chains, refit
from darkmatter_jax.bayes.mode import Mode
from darkmatter_jax.bayes.target import Target
from darkmatter_jax.bayes.transport import Transport
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.runtime.loops import collect, repeat
from darkmatter_jax.runtime.namespace import namespace
from darkmatter_jax.runtime.progress import progress_bar
from darkmatter_jax.status import Status, is_traced

SEGMENT = 100
_STEP_SIZES = 2.0 ** -np.arange(10)
_THINNING = np.array([1, 1, 1, 2, 2, 4, 4, 8, 16, 32, 64])
# The share of effective draws that will do in the last three rounds.
_LEAST = 0.05


class _Tuning(NamedTuple):
    transport: Transport
    odds: Array | np.ndarray  # of each step size


class _Round(NamedTuple):
    draws: Draws
    tuning: _Tuning
    number: Array
    unfinished: Array


def _segment(shared: tuple[Target, _Tuning, Array, Any, Any], lane: tuple[Array, Array]) -> tuple[Array, Array, Array]:
    """One chain's next draws; for each step size, its tries and acceptances; and its infeasible proposals."""
    (target, (transport, odds), key, number, thinning), (chain, position) = shared, lane
    key, size = jax.random.fold_in(jax.random.fold_in(key, number), chain), len(position)
    freedom, kernel = 4 + 2 * size, random_walk.build_rmh()

    def relative_density(reference: Array) -> Array:
        position, log_jacobian = transport.forward(reference)
        return (
            target.log_density(position)
            + log_jacobian
            + (freedom + size) / 2 * jnp.log(freedom + reference @ reference)
        )

    def step(state: Any, random: tuple[Array, ...]) -> tuple[Any, Any]:
        key, length, shock = random
        here, seen = state.position, []
        proposal = jnp.sqrt(1 - length**2) * here + length * jnp.sqrt(freedom + here @ here) * shock

        def remembered(reference: Array) -> Array:
            seen.append(relative_density(reference))
            return seen[-1]

        state, info = kernel(key, state, remembered, lambda *_: proposal)
        return state, (state.position, jnp.nan_to_num(info.acceptance_rate), seen[0] == -jnp.inf)

    def advance(index: Array, carry: Any) -> Any:
        state, kept, tally, infeasible = carry
        # Drawn in bulk, since a few random numbers cost as much as many.
        keys = jax.random.split(jax.random.fold_in(key, index), SEGMENT + 2)
        normals = jax.random.normal(keys[-1], (SEGMENT, 2 * size + freedom))
        shocks = normals[:, :size] / jnp.linalg.norm(normals[:, size:], axis=1, keepdims=True)
        chosen = jnp.sum(jax.random.uniform(keys[-2], (SEGMENT, 1)) > jnp.cumsum(odds)[:-1], axis=1)
        # The first step has no length, and only evaluates the density at the start.
        lengths = jnp.where((index == 0) & (np.arange(SEGMENT) == 0), 0, jnp.asarray(_STEP_SIZES)[chosen])
        state, (visited, accepted, refused) = lax.scan(step, state, (keys[:SEGMENT], lengths, shocks))
        slots, offsets = jnp.divmod(index * SEGMENT + np.arange(SEGMENT), thinning)
        kept = kept.at[jnp.where(offsets == thinning - 1, slots, SEGMENT)].set(visited, mode="drop")
        tried = (lengths[:, None] == _STEP_SIZES).astype(float)
        return state, kept, tally + jnp.stack([tried.sum(axis=0), accepted @ tried]), infeasible + refused.sum()

    state = random_walk.RWState(transport.backward(position), jnp.asarray(-jnp.inf, float))  # pyright: ignore
    empty = jnp.zeros((SEGMENT, size)), jnp.zeros((2, len(_STEP_SIZES))), jnp.zeros(())
    _, kept, tally, infeasible = lax.fori_loop(0, thinning, advance, (state, *empty))
    return jax.vmap(transport.forward)(kept)[0], tally, infeasible


def _odds(tallies: Array) -> Array | np.ndarray:
    """Favour the step sizes that moved farthest. Longer ones keep a share, as the map improves."""
    tries, accepted = tallies.sum(axis=(0, 1))
    merits = (_STEP_SIZES**2 * accepted / (tries + 1)) ** 2 + 1e-30
    merits = merits / merits.sum()
    longer = merits[::-1].cumsum()[::-1]
    return 0.65 * merits + 0.3 * longer / longer.sum() + 0.05 / len(_STEP_SIZES)


def run_chains(target: Target, mode: Mode, key: Array, chains: int, draws: int) -> Draws:
    """Sample until a round's draws have mixed, or the rounds run out. A round's first segment is its burn-in."""
    reads = target, mode, key
    traced = is_traced(reads)
    xp = namespace(reads)
    count = 1 + -(-draws // SEGMENT)

    def advance(before: _Round) -> _Round:
        thinning = xp.asarray(_THINNING)[before.number]
        bar.reset()
        bar.set_description("" if traced else f"round {before.number + 1}", refresh=False)

        def extend(last: Any, index: Any) -> tuple[Any, Any]:
            # The first numbers went to the independent proposals.
            shared = target, before.tuning, key, (before.number + 1) * count + index + len(_THINNING), thinning
            results = map_lanes(_segment, shared, (np.arange(chains), last), target.lane_bytes)
            bar.update(chains * SEGMENT)
            return xp.asarray(results[0])[:, -1], results

        last = xp.where(before.number == 0, xp.asarray(mode.position), before.draws.positions[:, -1])
        _, (segments, tallies, infeasible) = collect(extend, last, count, reads)
        positions = segments.swapaxes(0, 1).reshape(chains, count * SEGMENT, -1)[:, -draws:]
        left = len(_THINNING) - 1 - before.number
        infeasible = infeasible.sum() / tallies[:, :, 0].sum()
        found = judged(positions, infeasible, thinning, xp.where(left < 3, _LEAST, WANTED))
        unfinished = (found.status != Status.OK) & (left > 0) & (abs(positions).max() < 1e100)
        tuning = before.tuning
        if traced or unfinished:
            tuning = _Tuning(refit(tuning.transport, positions), _odds(tallies))
        return _Round(found, tuning, before.number + 1, unfinished)

    opening = independent_chains(target, mode, key, chains, draws)
    odds = 0.6 / len(_STEP_SIZES) + 0.4 * (_STEP_SIZES == 1)
    unmixed = xp.asarray(opening.draws.status) == Status.NOT_MIXED
    first = _Round(opening.draws, _Tuning(opening.transport, odds), xp.int64(0), unmixed)
    with progress_bar(chains * count * SEGMENT, "draw", hidden=traced) as bar:
        return repeat(lambda state: state.unfinished, advance, first, reads).draws
