"""The mean, covariance and mean slopes of statistics over many simulated samples, in memory that does not grow."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from darkmatter_jax.inputs.parameters import Values
from darkmatter_jax.moments.simulator import Readings, Simulator, prepare
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static, is_direct
from darkmatter_jax.runtime.loops import collect, repeat
from darkmatter_jax.runtime.progress import progress_bar
from darkmatter_jax.shapes import Flag, Jacobian, Mean, MomentMatrix, Point

GROUPS = 32
# The samples of one pass. The first pass also serves to choose the steps of any differences, so it is then short.
_PASS = 4096
_PASS_WITH_DIFFERENCES = 256
_MOST_TRIALS = 14
# The share of its reach that a parameter is stepped. Jumps average out only over a long step.
_ACROSS_JUMPS = 0.5
_ACROSS_KINKS = 0.05
# A change this small beside a statistic is rounding error.
_ROUNDING = 1e-13


class Summary(NamedTuple):
    """What the samples show of the statistics. Sample i belongs to group i modulo their number."""

    mean: Mean
    covariance: MomentMatrix
    slopes: Jacobian
    slopes_without: Float[Array, "groups moments parameters"]  # with each group left out
    covariance_without: Float[Array, "groups moments moments"]
    broken: Mean  # in how many samples each statistic is not finite


class Leeway(NamedTuple):
    """How far a step may change a statistic, in its standard errors."""

    move: float
    bend: float  # the most for a second difference
    variances: Mean  # what to add to the statistics' own variances

    @classmethod
    def of(cls, rows: int, variances: Mean) -> Leeway:
        """A statistic is nearly linear over a small part of its deviation in one row."""
        return cls(max(0.3 * rows**0.5, 1.0), 0.25, variances)

    @property
    def for_curvature(self) -> Leeway:
        """Differences of differences are noisier, and need be less exact."""
        return self._replace(move=3 * self.move, bend=9 * self.bend)


class _Sums(NamedTuple):
    origin: Mean  # the first sample's statistics, from which the others are counted
    samples: Float[Array, " groups"]
    first: Float[Array, "groups moments"]
    second: Float[Array, "groups moments moments"]
    slopes: Float[Array, "groups moments parameters"]
    broken: Mean


class _Bracket(NamedTuple):
    trial: Point
    short: Point  # the longest step known to be short enough
    size: Point  # what it moved
    long: Point  # the shortest known to be too long
    trials: Array

    @property
    def found(self) -> Bool[Array, " parameters"]:
        return (self.size > 0.4) | (self.long < 2.5 * self.short)


def passes(simulator: Simulator, samples: int) -> tuple[int, int]:
    """How many passes simulate these samples, and how many each takes. The last may overshoot."""
    groups = min(GROUPS, samples)
    count = -(-samples // (_PASS_WITH_DIFFERENCES if simulator.by_differences else _PASS))
    return count, groups * -(-samples // (count * groups))


def _sides(readings: Readings) -> tuple[Readings, Readings]:
    """The changes over the steps up and down."""
    changes = readings[:, 1:] - readings[:, :1]
    return tuple(jnp.split(jnp.where(jnp.abs(changes) <= _ROUNDING * jnp.abs(readings[:, :1]), 0, changes), 2, axis=1))  # pyright: ignore


@compiled
def _narrowed(bracket: _Bracket, readings: Readings, leeway: Leeway) -> _Bracket:
    up, down = (side.mean(axis=0) for side in _sides(readings))
    deviation = jnp.sqrt(readings[:, 0].var(axis=0) + leeway.variances)
    deviation = jnp.where(deviation > _ROUNDING * jnp.abs(readings[0, 0]), deviation, jnp.inf)
    moves = jnp.abs(up - down) / (2 * deviation * leeway.move)
    moves = jnp.maximum(moves, jnp.sqrt(jnp.abs(up + down) / (deviation * leeway.bend)))
    size = jnp.where(jnp.isfinite(moves).all(axis=1), moves.max(axis=1), jnp.nan)

    fits = size <= 1
    short = jnp.where(fits, bracket.trial, bracket.short)
    long = jnp.where(fits, bracket.long, bracket.trial)
    aimed = bracket.trial * jnp.fmin(jnp.fmax(0.7 / size, 1 / 16), 16)
    trial = jnp.where((aimed > short) & (aimed < long), aimed, jnp.sqrt(short * long))
    # Where the point itself is invalid, no step can help.
    count = jnp.where(jnp.isfinite(readings[:, 0]).all(), bracket.trials + 1, _MOST_TRIALS)
    ahead = _Bracket(trial, short, jnp.where(fits, size, bracket.size), long, count)
    return ahead._replace(trial=jnp.where(ahead.found, short, trial))


@compiled_with_static(0)
def _first_bracket(free: tuple[int, ...], values: Values, guess: Point) -> _Bracket:
    sizes = jnp.abs(values[np.array(free)])
    trial = jnp.where(guess > 0, guess, jnp.where(sizes > 0, 0.1 * sizes, 0.01))
    # Steps stay moderate, since a user's solver may never return from a wild argument.
    return _Bracket(trial, jnp.zeros_like(sizes), jnp.zeros_like(sizes), 100 * jnp.maximum(sizes, 1), jnp.int32(0))


@compiled
def _unfinished(bracket: _Bracket) -> Flag:
    return ~bracket.found.all() & (bracket.trials < _MOST_TRIALS)


@compiled
def _reach_of(bracket: _Bracket) -> Point:
    return bracket.short * jnp.where(bracket.size > 0.4, 0.7 / bracket.size, 1)


def _reach(simulator: Simulator, samples: int, values: Values, leeway: Leeway, guess: Point) -> Point:
    numbers = np.arange(passes(simulator, samples)[1], dtype=np.uint32)

    def advance(bracket: _Bracket) -> _Bracket:
        return _narrowed(bracket, simulator.read(prepare(simulator, values, bracket.trial), numbers), leeway)

    return _reach_of(repeat(_unfinished, advance, _first_bracket(simulator.free, values, guess), values))


_traced_reach = compiled(_reach, static=1)


def reach(simulator: Simulator, samples: int, values: Values, leeway: Leeway, guess: Point) -> Point:
    """How far each free parameter can move and stay valid and within the leeway. ``guess`` is that nearby, or 0."""
    if not simulator.by_differences:
        return guess
    if is_direct():
        return _reach(simulator, samples, values, leeway, guess)
    simulator, values, leeway, guess = lax.stop_gradient((simulator, values, leeway, guess))
    return _traced_reach(simulator, samples, values, leeway, guess)


def steps_within(simulator: Simulator, reach: Point) -> Point:
    """The steps of the differences."""
    return reach * np.array([_ACROSS_JUMPS if at in simulator.jumping else _ACROSS_KINKS for at in simulator.free])


@compiled_with_static(0)
def _added(by_differences: bool, sums: _Sums, readings: Readings, steps: Point, left: Array) -> _Sums:
    """The sums with a pass added, of whose samples at most ``left`` are wanted."""

    def by_group(values: Array) -> Array:
        grouped = jnp.where((jnp.arange(len(values)) < left).reshape(-1, *[1] * (values.ndim - 1)), values, 0)
        return grouped.reshape(len(values) // len(sums.samples), len(sums.samples), *values.shape[1:])

    slopes = readings[:, 1:]
    if by_differences:
        up, down = _sides(readings)
        slopes = (up - down) / (2 * steps[:, None])
    origin = jnp.where(sums.samples[0] > 0, sums.origin, lax.stop_gradient(readings[0, 0]))
    deviations = by_group(readings[:, 0] - origin)
    return _Sums(
        origin,
        sums.samples + by_group(jnp.ones(len(readings))).sum(axis=0),
        sums.first + deviations.sum(axis=0),
        sums.second + jnp.einsum("sgi,sgj->gij", deviations, deviations),
        sums.slopes + by_group(slopes).sum(axis=0).swapaxes(1, 2),
        sums.broken + by_group(~jnp.isfinite(readings[:, 0])).sum(axis=(0, 1)),
    )


@compiled
def _summary_of(sums: _Sums) -> Summary:
    def pooled(count: Array, first: Mean, second: MomentMatrix, slopes: Jacobian) -> tuple[Mean, Array, Jacobian]:
        covariance = (second - jnp.outer(first, first) / count) / (count - 1)
        varies = ~(jnp.diag(covariance) <= (_ROUNDING * sums.origin) ** 2)
        return sums.origin + first / count, covariance * jnp.outer(varies, varies), slopes / count

    parts = sums.samples, sums.first, sums.second, sums.slopes
    _, covariances, slopes = jax.vmap(pooled)(*(part.sum(axis=0) - part for part in parts))
    return Summary(*pooled(*(part.sum(axis=0) for part in parts)), slopes, covariances, sums.broken)


def _summarise(simulator: Simulator, samples: int, values: Values, steps: Point, quiet: bool) -> Summary:
    count, width = passes(simulator, samples)
    groups = min(GROUPS, samples)
    size = sum(int(np.prod(shape)) for shape, _ in simulator.program.code.outputs)
    shapes = [size], [groups], [groups, size], [groups, size, size], [groups, size, len(simulator.free)], [size]
    shared = prepare(simulator, values, steps)

    with progress_bar(count * width, "samples", hidden=quiet) as bar:

        def advance(sums: _Sums, number: Array) -> tuple[_Sums, None]:
            readings = simulator.read(shared, (number * width + np.arange(width)).astype(np.uint32))
            bar.update(width)
            return _added(simulator.by_differences, sums, readings, steps, samples - number * width), None

        return _summary_of(collect(advance, _Sums._make(map(np.zeros, shapes)), count, values)[0])


_traced_summary = compiled(_summarise, static=(1, 4))


def summarise(simulator: Simulator, samples: int, values: Values, steps: Point, *, quiet: bool = False) -> Summary:
    """Simulate so many samples: on every core and with progress in a direct call, and in one loop otherwise."""
    if is_direct():
        return _summarise(simulator, samples, values, steps, quiet)
    return _traced_summary(simulator, samples, values, steps, True)
