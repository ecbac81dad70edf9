"""Approximate Bayesian computation: keep the prior's draws whose simulated statistics lie nearest the data's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.bayes.result import Drawn
from darkmatter_jax.inputs.advice import call_with_advice
from darkmatter_jax.inputs.checks import require, require_64_bit, require_count, require_key, suggests_keywords
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Layout, Params, flatten
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.numerics.linalg import whitener
from darkmatter_jax.report import Report, failure, number
from darkmatter_jax.runtime.batching import chunk_size, map_in_chunks, map_lanes
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static
from darkmatter_jax.runtime.loops import collect, without_derivative
from darkmatter_jax.runtime.namespace import namespace
from darkmatter_jax.runtime.progress import progress_bar
from darkmatter_jax.runtime.randomness import USE_THE_KEY, hold_same_numbers, reads_key
from darkmatter_jax.runtime.tracing import Program, trace
from darkmatter_jax.status import EstimationError, Status, first_failure, has_failed, is_traced, nan_unless

_BATCH, _BLOCK = 2**15, 2**10
_MOST_SIMULATIONS = 2**31
# The nearest quarter of the draws may differ this much from all of them, in centre or spread, beyond chance.
_MOST_DRIFT = 0.1
_FARTHEST_OUTSIDE = 4.0


class ApproximatePosterior(Drawn):
    """The draws that were kept, as one chain.

    Attributes:
        tolerance: The distance of the farthest kept simulation from the data, in standard deviations of the
            statistics at fixed parameters. Around 1 or below, it changes the posterior little.
        invalid: The share of simulations whose statistics were not finite. They count as impossible.
    """

    tolerance: Array
    invalid: Array

    def tidy(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("mean", "sd", "tolerance", "invalid", "status")}

    def report(self) -> Report:
        title = "Approximate posterior"
        if self.status != Status.OK:
            return failure(title, self.status)
        notes = f"Tolerance: {number(self.tolerance)}. Invalid simulations: {float(self.invalid):.1%}. {self.note}"
        return Report(title, [self._table({}), notes])


def _flat(statistics: Any) -> Array:
    return jnp.concatenate([jnp.ravel(jnp.asarray(leaf, float)) for leaf in jax.tree.leaves(statistics)])


def _run_block(program: Program, numbers: Array) -> list[Array]:
    """The parameters and statistics for each pair of numbers, one for the prior's key and one for the simulator's."""
    return map_in_chunks(lambda pair: program([pair]), numbers, chunk_size(program.code.largest_bytes))


def _run(program: Program, draws: Any, simulations: Any) -> list[Array]:
    """The same for a whole batch, on every core."""
    xp = namespace(draws, simulations)
    numbers = xp.stack([draws, simulations], axis=-1).astype(np.uint32).reshape(-1, _BLOCK, 2)
    return map_lanes(_run_block, program, numbers, 2**18)


def _distances(statistics: Array, observed: Array, scales: Array) -> Array:
    distances = jnp.linalg.norm((statistics.reshape(-1, len(observed)) - observed) / scales, axis=1)
    return jnp.where(jnp.isnan(distances), jnp.inf, distances)


@compiled
def _near_draws(statistics: Array, observed: Array) -> tuple[Array, Array]:
    """Each statistic's typical distance from the data under the prior, and the numbers of 64 draws that came near."""
    gaps = jnp.abs(statistics.reshape(-1, len(observed)) - observed)
    scales = jnp.exp(jnp.nanmean(jnp.log(jnp.where((gaps > 0) & (gaps < jnp.inf), gaps, jnp.nan)), axis=0))
    scales = jnp.nan_to_num(scales, nan=1.0)
    return scales, jnp.tile(jnp.argsort(_distances(statistics, observed, scales))[:64], _BATCH // 64)


@compiled
def _noise(statistics: Array, prior_scales: Array) -> Array:
    """Each statistic's typical standard deviation over repeated simulations at those draws."""
    repeats = statistics.reshape(-1, 64, len(prior_scales))
    deviations = jnp.nanmedian(jnp.nanstd(jnp.where(jnp.isfinite(repeats), repeats, jnp.nan), axis=0), axis=0)
    return jnp.where(deviations > 1e-9 * prior_scales, deviations, prior_scales / 100)


class _Kept(NamedTuple):
    """The nearest simulations so far, in order."""

    distances: Any
    points: Any
    gaps: Any  # their statistics less the data's, in standard deviations
    invalid: Any


@compiled
def _keep_nearest(kept: _Kept, batch: list[Array], observed: Array, scales: Array, wanted: Array) -> _Kept:
    points, statistics = (part.reshape(_BATCH, -1) for part in batch)
    new, counts = _distances(statistics, observed, scales), np.arange(_BATCH) < wanted
    gaps, size = (statistics - observed) / scales, len(kept.distances)

    def admit(state: tuple[_Kept, Array]) -> tuple[_Kept, Array]:
        """Sorting the whole batch would cost a third as much as simulating it, and few of it can enter."""
        kept, waiting = state
        (rows,) = jnp.nonzero(waiting < kept.distances[-1], size=min(size, _BATCH), fill_value=_BATCH)
        # Ties go to the earlier simulation, which is as random as any.
        negated, order = lax.top_k(
            -jnp.append(kept.distances, waiting.at[rows].get(mode="fill", fill_value=np.inf)), size
        )
        merged = (jnp.concatenate([old, part[rows]])[order] for old, part in ((kept.points, points), (kept.gaps, gaps)))
        return _Kept(-negated, *merged, invalid=kept.invalid), waiting.at[rows].set(jnp.inf, mode="drop")

    start = kept._replace(invalid=kept.invalid + jnp.sum(counts & jnp.isinf(new))), jnp.where(counts, new, jnp.inf)
    return lax.while_loop(lambda state: state[1].min() < state[0].distances[-1], admit, start)[0]


def _within(points: Array, known: Array) -> Array:
    """Which points keep to the range of the known ones in their total, and in each pair's sum and difference."""

    def keeps(weights: Array) -> Array:
        reached, values = known @ weights, points @ weights
        return (reached.min() <= values) & (values <= reached.max())

    units = np.eye(points.shape[1])
    first, second = (units[side] for side in np.triu_indices(len(units), 1))
    return lax.map(keeps, np.vstack([first + second, first - second, np.ones(len(units))])).all(axis=0)


def _adjust(kept: _Kept, prior_draws: Array) -> tuple[Array, Array]:
    """The draws without their linear trend in the gaps, and how far outside the kept statistics the data's lie.

    The trend is removed from logits over the prior's range, so that no draw leaves that range.
    """
    everything = jnp.concatenate([kept.points, prior_draws.reshape(_BATCH, -1)])
    low, high, centre = everything.min(axis=0), everything.max(axis=0), kept.gaps.mean(axis=0)
    logits = jnp.log(kept.points - low) - jnp.log(high - kept.points)
    finite = jnp.where(
        jnp.isfinite(logits), logits, jnp.nanmean(jnp.where(jnp.isfinite(logits), logits, jnp.nan), axis=0)
    )
    deviations = kept.gaps - centre
    # A statistic that every kept simulation matches exactly has no trend.
    white = whitener(deviations.T @ deviations / len(deviations) + 1e-10 * jnp.eye(len(centre)))
    slopes = white.T @ white @ deviations.T @ finite / len(deviations)
    adjusted = low + (high - low) * jax.nn.sigmoid(logits - kept.gaps @ slopes)
    is_discrete = jnp.mean(jnp.diff(jnp.sort(kept.points, axis=0), axis=0) == 0, axis=0) > 0.01
    adjusted = jnp.where(is_discrete, kept.points, adjusted)
    return jnp.where(_within(adjusted, everything)[:, None], adjusted, kept.points), jnp.linalg.norm(white @ centre)


@compiled_with_static(3, 4)
def _assemble(
    kept: _Kept, prior_draws: Array, observed: Array, signature: Signature, simulations: int
) -> ApproximatePosterior:
    (points, outside), count = _adjust(kept, prior_draws), len(kept.points)
    nearest = points[: count // 4]
    whole, near = (jnp.abs(part - part.mean(axis=0)).mean(axis=0) for part in (points, nearest))
    drifts = jnp.maximum(jnp.abs(whole - near), jnp.abs(points.mean(axis=0) - nearest.mean(axis=0))) / whole
    drift = jnp.max(jnp.where(whole > 1e-12 * jnp.abs(points[0]), drifts, 0))
    status = first_failure(
        (~jnp.isfinite(observed).all() | ~jnp.isfinite(prior_draws).all(), Status.NOT_FINITE),
        (jnp.isinf(kept.distances[-1]) | ~(outside < _FARTHEST_OUTSIDE), Status.TOO_FEW_SIMULATIONS),
        (drift > _MOST_DRIFT + 7 / np.sqrt(count), Status.TOO_FEW_SIMULATIONS),
    )
    # In order of distance, neighbouring draws would look correlated.
    shuffled = nan_unless(status == Status.OK, points[np.random.default_rng(0).permutation(count)])
    note = f"The nearest {count:,} of {simulations:,} simulations were kept, and adjusted by regression."
    return ApproximatePosterior(shuffled[None], status, signature, note, kept.distances[-1], kept.invalid / simulations)


def _require_random(prior: Callable[[Array], Params], simulate: Callable[[Array, Params], Any], key: Array) -> None:
    """Refuse a prior or a simulator that would give the same numbers in every run."""
    require(reads_key(prior, key), f"`prior` does not depend on its key, so all its draws are equal. {USE_THE_KEY}")
    require(
        reads_key(lambda own: simulate(own, prior(key)), key),
        f"`simulate` does not depend on its key, so its samples have no noise. {USE_THE_KEY}",
    )


@compiled
def _observe(program: Program) -> Array:
    return program([])[0]


@suggests_keywords
def abc_posterior(
    prior: Callable[[Array], Params],
    simulate: Callable[[Array, Params], Any],
    summary: Callable[[Any], Any],
    data: Any,
    *,
    key: Array,
    simulations: int = 1_000_000,
    draws: int = 1000,
) -> ApproximatePosterior:
    """The posterior given a few statistics, for a model that can be simulated. Memory does not grow with the runs.

    Args:
        prior: ``prior(key)`` draws one set of parameters.
        simulate: ``simulate(key, params)`` makes one sample, like the data in layout and length.
        summary: ``summary(data)`` gives the statistics to match: a number, an array or a dict of them.
        data: An array, a pytree of arrays, or a pandas or polars frame.
        key: A JAX random key.
        simulations: How many samples to simulate.
        draws: How many to keep.

    Returns:
        The draws whose simulated statistics came nearest to those of the data.

    Raises:
        EstimationError: In a direct call, if the kept draws differ clearly from the nearest of them, or the
            data's statistics lie far outside theirs.
    """
    require_64_bit()
    key = require_key(key)
    draws, simulations = require_count("draws", draws, 100), require_count("simulations", simulations, 1)
    require(
        10 * draws <= simulations <= _MOST_SIMULATIONS,
        f"`simulations` must be from 10 × `draws` to {_MOST_SIMULATIONS:,}.",
    )
    sample, seen, keys = Sample(data), {}, jax.random.key_data(jax.random.split(key))

    def one_run(arguments: list[Array], _: list[Array]) -> list[Array]:
        pairs = zip(keys, arguments[0], strict=True)
        first, second = (
            jax.random.fold_in(jax.random.wrap_key_data(each, impl=jax.random.key_impl(key)), at) for each, at in pairs
        )
        params = prior(first)
        seen["layout"], values = flatten(params)
        simulated = simulate(second, params)
        seen["rows"] = Sample(simulated).rows
        return [jnp.asarray(values), _flat(summary(simulated))]

    def observe(_: list[Array], arrays: list[Array]) -> list[Array]:
        return [_flat(summary(sample.assemble(arrays)))]

    program, again = (trace(one_run, [jax.ShapeDtypeStruct((2,), np.uint32)], differentiable=False) for _ in range(2))
    _require_random(prior, simulate, key)
    require(
        hold_same_numbers(program, again),
        f"`prior` or `simulate` draws from another generator, whose numbers every run would repeat. {USE_THE_KEY}",
    )
    layout: Layout = seen["layout"]
    statistics = call_with_advice(
        lambda: trace(observe, [], sample.shapes, sample.load, differentiable=False), layout, sample
    )
    require(
        seen["rows"] == sample.rows and statistics.code.outputs[0] == program.code.outputs[1],
        f"A simulated sample has {seen['rows']} rows and the data has {sample.rows}, or their statistics differ in "
        "number. Simulate samples like the data.",
    )
    finite = sample.require_finite(lambda *_: False)
    program, observed = without_derivative((program, _observe(statistics)))
    observed = observed if finite is None else nan_unless(finite, observed)
    require(abs(observed) < np.inf, "A summary statistic of the data is not finite. Guard it against empty groups.")

    # The pilot's numbers lie beyond those of the main run.
    pilot = _MOST_SIMULATIONS + np.arange(_BATCH)
    prior_draws, prior_statistics = _run(program, pilot, pilot)
    prior_scales, near = _near_draws(prior_statistics, observed)
    scales = _noise(_run(program, _MOST_SIMULATIONS + near, pilot + _BATCH)[1], prior_scales)

    def advance(kept: Any, index: Any) -> tuple[Any, None]:
        numbers = index * _BATCH + np.arange(_BATCH)
        bar.update(_BATCH)
        return _keep_nearest(
            kept, _run(program, numbers, numbers), observed, scales, simulations - index * _BATCH
        ), None

    size, reads = len(layout.names), (program, observed)
    with progress_bar(simulations, "simulation", hidden=is_traced(reads)) as bar:
        empty = _Kept(np.full(draws, np.inf), np.zeros((draws, size)), np.zeros((draws, len(observed))), np.zeros(()))
        kept, _ = collect(advance, empty, -(-simulations // _BATCH), reads)
    result = _assemble(kept, prior_draws, observed, Signature(layout, tuple(range(size))), simulations)
    if has_failed(result):
        require(result.status != Status.NOT_FINITE, "`prior` drew a parameter that is not finite. Check its arguments.")
        raise EstimationError(
            f"Too few simulations came near the data: the tolerance is {number(result.tolerance)}, and "
            f"{float(result.invalid):.1%} were not finite. Raise `simulations`, move or narrow the prior, "
            "or use fewer statistics.",
            result,
        )
    return result
