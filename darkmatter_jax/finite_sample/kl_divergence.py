"""The Kullback-Leibler divergence of one marginal posterior from another.

K = −H(full) − E ln π(f), with π the baseline's marginal density. The full posterior can be a sliver far in its
tail, where no draw falls, so π is not smoothed from draws. It is the mean, over lines through the draws,
of the feature's exact conditional density on each line: the posterior where the line crosses the level f, over the
feature's slope there, over the posterior's integral along the line.

For a curved feature the lines take many directions. Each then counts most where it meets the level set squarely, by
weights that sum to 1 over the directions.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.bayes.result import Posterior
from darkmatter_jax.bayes.target import Target, evaluate
from darkmatter_jax.finite_sample.marginal import (
    CELL_MASSES,
    NO_DENSITY,
    Marginal,
    MonteCarloEstimate,
    feature_at,
    jackknife,
    linear_feature,
    marginal,
    normal_approximation,
    replicate_means,
    spaced,
    target_of,
    trace_scalar,
)
from darkmatter_jax.inputs.checks import require, suggests_keywords
from darkmatter_jax.measure.feature import Feature
from darkmatter_jax.moments.functions import Function
from darkmatter_jax.numerics.bisection import bisect
from darkmatter_jax.numerics.linalg import gram_root, gram_spectrum
from darkmatter_jax.runtime.batching import chunk_size, map_in_chunks
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static
from darkmatter_jax.runtime.loops import repeat
from darkmatter_jax.status import EstimationError, Status, first_failure, has_failed, nan_unless

_DRAWS_PER_LINE, _MOST_LINES_PER_CHAIN = 20, 500
# In standard deviations along a line. A lattice through the draw itself makes the estimate of π unbiased.
_SPACING = 0.4
_LATTICE = _SPACING * np.arange(-16, 16)
_MIDDLE, _ON_THE_WAY, _MOST_PASSES = len(CELL_MASSES) // 2, np.array([0.2, 0.45, 0.7]), 6
_SCAN = np.sinh(np.linspace(-6.5, 6.5, 128))
_SQUARENESS = 8
# Only two crossings of a level are counted, so a third within this many standard deviations must be rare.
_BULK = 3.0
_MOST_THIRD_CROSSINGS = 0.02

_Frame = tuple[Array, Array]
"""The centre and the spread of the baseline's draws."""


class Divergence(NamedTuple):
    """Replicates of K over the chains of each posterior."""

    over_full: Array
    over_baseline: Array
    status: Array

    @property
    def value(self) -> Array:
        return jnp.maximum(self.over_full[0] - jackknife(self.over_full)[0] - jackknife(self.over_baseline)[0], 0)

    @property
    def se(self) -> Array:
        return jnp.sqrt(jackknife(self.over_full)[1] + jackknife(self.over_baseline)[1])


class _Survey(NamedTuple):
    """One pass over the lines."""

    unit: Array  # the next pass's main direction, in standard deviations
    on_lines: Array  # the feature's log density on each line, at each node
    effective: Array  # how many lines share the mass at the middle node
    passes: Array
    unfinished: Array
    oscillates: Array


class _Lines(NamedTuple):
    """Line j passes through ``draws[j]``, in the direction ``along[j] * unit + across[j]``."""

    draws: Array
    along: Array
    across: Array

    def directions(self, unit: Array) -> Array:
        directions = self.along[:, None] * unit + self.across
        return directions / jnp.linalg.norm(directions, axis=1, keepdims=True)


@compiled
def _begin(positions: Array, full: Marginal, baseline: Marginal) -> tuple[_Survey, _Lines, _Frame, Array]:
    """Aim along the feature's gradients. The levels are three on the way to the full posterior, then its nodes."""
    size, (centre, spread) = positions.shape[-1], normal_approximation(positions)
    count = 2 if size == 1 else min(positions.shape[1] // _DRAWS_PER_LINE, _MOST_LINES_PER_CHAIN)
    chosen = spaced(positions, count).reshape(-1, size)
    # A line's direction comes from another chain, so that it is independent of its draw.
    slopes = jnp.roll(spaced(baseline.gradients, count), 1, axis=0).reshape(-1, size) @ spread
    slopes = slopes / (jnp.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300)
    unit = gram_spectrum(slopes)[1][:, -1]
    along = slopes @ unit
    # One direction is less noisy, and serves unless it runs nearly along a level set somewhere.
    across = (slopes - along[:, None] * unit) * (jnp.mean(jnp.abs(along) < 0.3) > 0.005)
    lines = _Lines((chosen - centre) @ gram_root(spread.T)[1], along + 1e-12, across)
    here, there = baseline.nodes[0, _MIDDLE], full.nodes[0, _MIDDLE]
    levels = jnp.concatenate([here + _ON_THE_WAY * (there - here), full.nodes[0]])
    survey = _Survey(
        unit, jnp.zeros((len(chosen), len(CELL_MASSES))), jnp.zeros(()), jnp.int32(0), jnp.array(True), jnp.array(False)
    )
    return survey, lines, (centre, spread), levels


class _Stations(NamedTuple):
    """Where the posterior is needed on one line: at two crossings of each level, and then on a lattice."""

    positions: Array
    log_shares: Array  # of each crossing in the feature's density, or −∞ if there is no such crossing
    crossings: Array  # in standard deviations
    has_third: Array  # for each level


def _on_line(stations: _Stations, heights: Array) -> tuple[Array, Array]:
    """At each level, the feature's log density on one line, and the mean of the points where the line crosses it."""
    crossed, lattice = jnp.split(heights, [stations.log_shares.size])
    densities = crossed.reshape(stations.log_shares.shape) + stations.log_shares
    total = jax.nn.logsumexp(lattice) + np.log(_SPACING)
    weights = jnp.nan_to_num(jax.nn.softmax(densities, axis=0), nan=0.5)
    log_densities = jnp.where(total > -jnp.inf, jax.nn.logsumexp(densities, axis=0) - total, -jnp.inf)
    return log_densities, jnp.sum(weights[..., None] * stations.crossings, axis=0)


@compiled
def _review(before: _Survey, stations: _Stations, heights: Array) -> _Survey:
    """If few lines hold the mass, aim the next ones at the farthest level where that mass can be located."""
    on_lines, crossings = jax.vmap(_on_line)(stations, heights)
    watched = np.append(np.arange(len(_ON_THE_WAY)), len(_ON_THE_WAY) + _MIDDLE)
    weights = jnp.nan_to_num(jax.nn.softmax(on_lines[:, watched], axis=0))
    effective = jnp.where(weights.any(axis=0), 1 / jnp.sum(weights**2, axis=0), 0)
    farthest = jnp.argmax(jnp.where(effective >= 4, watched, -1))
    aim = weights[:, farthest] @ crossings[:, watched][:, farthest]
    finished = (effective[-1] > len(on_lines) / 3) | (before.passes + 1 >= _MOST_PASSES) | (aim @ aim < 1)
    best = jnp.where(effective[-1] >= before.effective, on_lines[:, len(_ON_THE_WAY) :], before.on_lines)
    unit = aim * jnp.where(aim @ before.unit < 0, -1, 1) / jnp.linalg.norm(aim)
    thirds = stations.has_third[:, len(_ON_THE_WAY) :].mean(axis=0) @ CELL_MASSES
    oscillates = before.oscillates | (thirds > _MOST_THIRD_CROSSINGS)
    return _Survey(unit, best, jnp.maximum(effective[-1], before.effective), before.passes + 1, ~finished, oscillates)


def _bisect(function: Callable[[Array], Array], left: Array, right: Array) -> Array:
    """Where a function of many points at once changes its sign."""
    sign = jnp.where(function(left) <= 0, 1, -1)
    return bisect(lambda at: sign * function(at), left, right, rounds=24)


def _crossings(along: Callable[[Array], Array], levels: Array) -> tuple[Array, Array, Array]:
    """The two distances nearest to zero at which a function meets each level, which exist, and if a third is near."""
    scan, values = jnp.asarray(_SCAN), jax.vmap(along)(jnp.asarray(_SCAN))
    # Levels close to an extreme are crossed twice within one cell, unless the extreme is a node.
    turns = jnp.clip(jnp.stack([jnp.nanargmin(values), jnp.nanargmax(values)]), 1, len(scan) - 2)
    extremes = _bisect(jax.vmap(jax.grad(along)), scan[turns - 1], scan[turns + 1])
    scan, values = scan.at[turns].set(extremes), values.at[turns].set(jax.vmap(along)(extremes))
    below = values <= levels[:, None]
    crosses = (below[:, :-1] != below[:, 1:]) & jnp.isfinite(jnp.diff(values))
    nearness = jnp.where(crosses, -np.abs(_SCAN[1:]), -jnp.inf)
    first = jnp.argmax(nearness, axis=1)
    second = jnp.argmax(jnp.where(np.arange(len(scan) - 1) == first[:, None], -jnp.inf, nearness), axis=1)
    cells, found = jnp.stack([first, second]), crosses.sum(axis=1) > np.arange(2)[:, None]
    distances = _bisect(lambda at: jax.vmap(jax.vmap(along))(at) - levels, scan[cells], scan[cells + 1])
    return jnp.where(found, distances, 0), found, jnp.sum(nearness > -_BULK, axis=1) > 2


def _stations_on(
    target: Target,
    feature: Function,
    frame: _Frame,
    lines: _Lines,
    unit: Array,
    levels: Array,
    index: Array,
) -> _Stations:
    centre, spread = frame
    directions, draw = lines.directions(unit), lines.draws[index]
    direction = directions[index]
    foot = draw - (draw @ direction) * direction

    def value(standard: Array) -> Array:
        return feature_at(target, feature, centre + spread @ standard)

    distances, found, has_third = _crossings(lambda distance: value(foot + distance * direction), levels)
    nodes = foot + jnp.concatenate([distances.ravel(), _LATTICE + (draw @ direction) % _SPACING])[:, None] * direction
    gradients = jax.vmap(jax.grad(value))(nodes[: distances.size])
    lengths = jnp.linalg.norm(gradients, axis=1)
    cosines = jnp.abs(gradients @ directions.T) / lengths[:, None]
    shares = cosines[:, index] ** (_SQUARENESS - 1) / jnp.mean(cosines**_SQUARENESS, axis=1) / lengths
    log_shares = jnp.where(found, jnp.log(shares).reshape(found.shape), -jnp.inf)
    # A crossing that does not exist is not a number, so that no tilt is solved there.
    exists = jnp.append(found, np.ones(len(_LATTICE), bool))[:, None]
    positions = jnp.where(exists, centre + nodes @ spread.T, jnp.nan)
    return _Stations(positions, log_shares, foot + distances[..., None] * direction, has_third)


@compiled
def _stations(target: Target, feature: Function, frame: _Frame, lines: _Lines, unit: Array, levels: Array) -> _Stations:
    on_one = functools.partial(_stations_on, target, feature, frame, lines, unit, levels)
    return map_in_chunks(on_one, jnp.arange(len(lines.draws)), chunk_size(8 * len(levels) * len(_SCAN)))


@compiled_with_static(3)
def _combine(full: Marginal, baseline: Marginal, survey: _Survey, chains: int) -> Divergence:
    on_lines = survey.on_lines
    highest = on_lines.max(axis=0)
    log_density = highest + jnp.log(replicate_means(jnp.exp(on_lines - highest).reshape(chains, -1, len(highest))))
    # Leaving out a chain of the full posterior moves the nodes a little.
    moved = log_density[0] + jnp.gradient(log_density[0]) / jnp.gradient(full.nodes[0]) * (full.nodes - full.nodes[0])  # pyright: ignore
    status = first_failure(
        (~(full.has_density & baseline.has_density) | survey.oscillates, Status.INVALID_FEATURE),
        (~jnp.isfinite(log_density).all() | (survey.effective < len(on_lines) / 24), Status.DISJOINT),
    )
    return Divergence(-full.entropy - moved @ CELL_MASSES, -full.entropy[0] - log_density @ CELL_MASSES, status)


def divergence(full: Marginal, baseline: Marginal, target: Target, feature: Function, positions: Array) -> Divergence:
    """K, given both marginals and the baseline's density, feature and draws."""
    first, lines, frame, levels = _begin(positions, full, baseline)

    def advance(before: _Survey) -> _Survey:
        stations = _stations(target, feature, frame, lines, before.unit, levels)
        return _review(before, stations, evaluate(target, stations.positions).log_density)

    survey = repeat(lambda survey: survey.unfinished, advance, first, (target, feature))
    return _combine(full, baseline, survey, len(positions))


def explain(result: object, status: Array) -> Exception:
    """The error for a direct call whose posteriors were sound."""
    code = Status(int(status))
    return ValueError(NO_DENSITY) if code == Status.INVALID_FEATURE else EstimationError(code.explanation, result)


@compiled
def _estimate(found: Divergence, statuses: tuple[Array, ...]) -> MonteCarloEstimate:
    status = first_failure(*((status != Status.OK, status) for status in (*statuses, found.status)))
    value, se = nan_unless(status == Status.OK, (found.value, found.se))
    return MonteCarloEstimate(value, se, None, status, "Kullback-Leibler divergence")


def _worst_direction(full: Posterior, baseline: Posterior) -> dict[str, Array]:
    """The weights of the linear feature whose variance falls most."""
    require(set(baseline.names) <= set(full.names), "The two posteriors have different parameters. Give a `feature`.")
    _, narrow = normal_approximation(
        full.flat_draws[..., np.array([full.names.index(name) for name in baseline.names])]
    )
    _, standard = gram_root(normal_approximation(baseline.flat_draws)[1].T)
    return dict(zip(baseline.names, standard @ gram_spectrum(narrow.T @ standard)[1][:, 0], strict=True))


@suggests_keywords
def kl_divergence(*, full: Posterior, baseline: Posterior, feature: Feature | None = None) -> MonteCarloEstimate:
    """∫ π_full ln(π_full / π_baseline), for the marginal posteriors of a scalar feature.

    Args:
        full: A result of ``posterior``.
        baseline: Another. Both are named, since the divergence is not symmetric.
        feature: A scalar function of the parameters. The default is the linear one whose variance falls most.

    Returns:
        The divergence in nats, with its Monte Carlo standard error.
    """
    targets = target_of(full, "full"), target_of(baseline, "baseline")
    weights = _worst_direction(full, baseline) if feature is None else {}
    features = [trace_scalar(feature or linear_feature(each.signature, weights), each.signature) for each in targets]
    marginals = list(map(marginal, targets, features, (full.positions, baseline.positions), strict=True))
    only_full = np.array([name not in baseline.names for name in full.names])
    require(
        not only_full.any() or ~marginals[0].gradients[..., only_full].any(),
        "The feature depends on a parameter that is not free in the baseline. Use the baseline's parameters only.",
    )
    found = divergence(marginals[0], marginals[1], targets[1], features[1], baseline.positions)
    usable = first_failure((marginals[0].gradients[..., only_full].any(), Status.INVALID_FEATURE))
    result = _estimate(found, (full.status, baseline.status, usable))
    if has_failed(result):
        raise explain(result, result.status)
    return result
