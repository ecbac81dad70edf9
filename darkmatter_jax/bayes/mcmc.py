"""Metropolis-Hastings chains that tune themselves in rounds.

A chain moves in the reference space of a ``Transport``, by Crank-Nicolson steps that leave a Student t law
unchanged. The longest step is a fresh draw, which suits a good map, and the shortest are a random walk. Nothing
adapts within a round, and only the last round's draws are kept.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.bayes.mode import Mode
from darkmatter_jax.bayes.target import Target
from darkmatter_jax.bayes.transport import Transport
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.loops import collect, progress_bar, repeat
from darkmatter_jax.status import Status, first_failure, is_traced

SEGMENT = 100
MOST_RHAT = 1.01
_STEP_SIZES = 2.0 ** -np.arange(10)
_THINNING = np.array([1, 1, 1, 2, 2, 4, 4, 8, 16, 32, 64])
# The share of the draws that should be effective, and the share below which the last round fails.
_WANTED, _LEAST = 0.25, 0.05


class Draws(NamedTuple):
    """What a sampler returns."""

    positions: Array  # (chains, draws, parameters)
    rhat: Array
    ess: Array
    infeasible: Array
    thinning: Array
    status: Array


class _Tuning(NamedTuple):
    transport: Transport
    odds: Array  # of each step size


class _Round(NamedTuple):
    draws: Draws
    tuning: _Tuning
    last: Array  # each chain's position
    number: Array
    finished: Array


def _segment(shared: tuple[Target, _Tuning, Array, Any, Any], lane: tuple[Array, Array]) -> tuple[Array, Array, Array]:
    """One chain's next draws; for each step size, its tries and acceptances; and its infeasible proposals."""
    from blackjax.mcmc import random_walk  # importing it starts a backend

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


def diagnose(points: Array) -> tuple[Array, Array]:
    """Each parameter's rank-normalised split R-hat, and the lesser of its bulk and tail effective draws."""
    from blackjax import diagnostics

    ess = jnp.minimum(diagnostics.ess_bulk(points), diagnostics.ess_tail(points))
    return diagnostics.rhat(points).reshape(-1), ess.reshape(-1)


@compiled
def _begin(mode: Mode, like: Array | np.ndarray) -> _Round:
    odds = 0.2 / len(_STEP_SIZES) + 0.8 * (_STEP_SIZES == 1)
    unknown, zero = jnp.full(len(mode.position), jnp.nan), jnp.int32(0)
    draws = Draws(jnp.zeros_like(like), unknown, unknown, unknown[0], zero, mode.status)
    tuning = _Tuning(Transport.linear(mode.position, mode.spread), jnp.asarray(odds))
    return _Round(draws, tuning, jnp.broadcast_to(mode.position, like[:, 0].shape), zero, mode.status != Status.OK)


@compiled
def _review(before: _Round, segments: Array, tallies: Array, infeasible: Array) -> _Round:
    """Judge a round, whose first segment is its burn-in."""
    chains, draws, size = before.draws.positions.shape
    positions = segments.swapaxes(0, 1).reshape(chains, -1, size)[:, -draws:]
    # Both diagnostics use ranks, so they hold for the parameters too.
    (rhat, ess), tries = diagnose(positions), tallies.sum(axis=(0, 1))[0]
    share, is_last = ess.min() / (chains * draws), before.number + 1 == len(_THINNING)
    mixed = (rhat.max() < MOST_RHAT) & (share >= jnp.where(before.number + 3 >= len(_THINNING), _LEAST, _WANTED))
    status, thinning = first_failure((~mixed, Status.NOT_MIXED)), jnp.asarray(_THINNING, jnp.int32)[before.number]
    result = Draws(positions, rhat, ess, infeasible.sum() / tries.sum(), thinning, status)
    escaped = ~(jnp.abs(positions).max() < 1e100)
    return _Round(result, before.tuning, positions[:, -1], before.number + 1, mixed | is_last | escaped)


@compiled
def _retune(tuning: _Tuning, positions: Array, tallies: Array) -> _Tuning:
    """Refit the map, and favour the step sizes that moved farthest. Longer ones keep a share, as the map improves."""
    tries, accepted = tallies.sum(axis=(0, 1))
    merits = (_STEP_SIZES**2 * accepted / (tries + 1)) ** 2 + 1e-30
    merits = merits / merits.sum()
    longer = jnp.cumsum(merits[::-1])[::-1]
    odds = 0.65 * merits + 0.3 * longer / longer.sum() + 0.05 / len(_STEP_SIZES)
    return _Tuning(tuning.transport.refit(positions), odds)


def run_chains(target: Target, mode: Mode, key: Array, chains: int, draws: int) -> Draws:
    """Sample until a round's draws have mixed, or the rounds run out."""
    reads, count = (target, mode, key), 1 + -(-draws // SEGMENT)
    traced = is_traced(reads)

    def advance(before: _Round) -> _Round:
        thinning = (jnp.asarray(_THINNING) if traced else _THINNING)[before.number]
        bar.reset()
        bar.set_description("" if traced else f"round {int(before.number) + 1}", refresh=False)

        def extend(last: Any, index: Any) -> tuple[Any, Any]:
            number = before.number * count + index if traced else np.int64(int(before.number) * count + index)
            shared = target, before.tuning, key, number, thinning
            results = map_lanes(_segment, shared, (np.arange(chains), last), target.lane_bytes)
            bar.update(chains * SEGMENT)
            return (results[0] if traced else np.asarray(results[0]))[:, -1], results

        _, (segments, tallies, infeasible) = collect(extend, before.last, count, reads)
        after = _review(before, segments, tallies, infeasible)
        if not traced and after.finished:
            return after
        return after._replace(tuning=_retune(before.tuning, after.draws.positions, tallies))

    with progress_bar(chains * count * SEGMENT, "draw", hidden=traced) as bar:
        first = _begin(mode, np.zeros((chains, draws, len(mode.position))))
        return repeat(lambda state: ~state.finished, advance, first, reads).draws
