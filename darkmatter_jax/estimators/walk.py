"""Minimise a sum of squares whose every evaluation is a simulation, by Levenberg and Marquardt's damped steps.

The walk ends where the step to its tangent's minimum is negligible, and GMM on that tangent does the rest.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from darkmatter_jax.covariance import LongRunCovariance
from darkmatter_jax.moments.simulation import SimulatedTangent, Simulation
from darkmatter_jax.numerics.linalg import gram_root, whitener
from darkmatter_jax.runtime.compilation import compiled, is_direct
from darkmatter_jax.runtime.loops import repeat
from darkmatter_jax.runtime.progress import progress_bar
from darkmatter_jax.shapes import Code, Flag, MomentMatrix, Point, Scalar
from darkmatter_jax.status import Status, first_failure

_MOST_SIMULATIONS = 200
_LEAST_DAMPING = 1e-14
# In standard errors. Differences leave noise in a step, so a walk that can get no nearer may stop farther off.
_TOLERANCE = 1e-5
_NEAR_ENOUGH = 0.2
# A walk with differences first finds its way with this many samples, or an eighth of them all if that is more.
_SCOUTS = 512

Weight = MomentMatrix | LongRunCovariance | None
"""The root of a weight; an S of the first so many moments, to invert; or None for S wherever the walk stands."""


class Walk(NamedTuple):
    """Where a walk stands."""

    tangent: SimulatedTangent
    damping: Scalar
    scales: Point  # how strongly each parameter's step is damped
    remainder: Point  # the step to the tangent's minimum
    distance: Scalar  # its length, in standard errors
    stride: Scalar  # the length of the next step, in the same units
    trial: Point
    simulations: Array

    @property
    def status(self) -> Code:
        """Whether the walk has arrived."""
        usable = self.tangent.estimate.status_as_weight
        return first_failure(
            (jnp.isnan(self.distance), jnp.where(usable == Status.OK, Status.NOT_FINITE, usable)),
            (self.distance > _NEAR_ENOUGH, Status.NO_CONVERGENCE),
        )

    def arrival(self, simulation: Simulation) -> SimulatedTangent:
        """The last tangent, differentiable in the inputs of this simulation.

        Along a weak direction even a short remainder could leave the valid parameters. So unless it is only rounding,
        the tangent is moved to have its minimum at the point that was simulated.
        """
        tangent = self.tangent.following(simulation)
        return dataclasses.replace(tangent, anchor=tangent.anchor - (self.distance > _TOLERANCE) * self.remainder)


class _Terrain(NamedTuple):
    weight: Weight
    low: Point
    high: Point

    def root_at(self, tangent: SimulatedTangent) -> MomentMatrix:
        weight = tangent.estimate if self.weight is None else self.weight
        if not isinstance(weight, LongRunCovariance):
            return weight
        return whitener(weight.matrix) @ jnp.eye(len(weight.matrix), len(tangent.centre))


def _scales(terrain: _Terrain, tangent: SimulatedTangent, earlier: Point | float) -> Point:
    """A parameter whose slope is small or has faded must not be free to leap."""
    norms = jnp.linalg.norm(terrain.root_at(tangent) @ tangent.slopes, axis=0)
    if not tangent.simulation.simulator.by_differences:
        return jnp.maximum(norms, earlier)
    # The reach of its differences is how far the statistics stay valid and nearly linear in it.
    return jnp.mean(norms * tangent.reach) / tangent.reach


def _proposed(terrain: _Terrain, tangent: SimulatedTangent, damping: Scalar, scales: Point, simulations: Array) -> Walk:
    point = tangent.anchor
    root = terrain.root_at(tangent)
    residuals = root @ tangent.centre
    gradient = residuals @ root @ tangent.slopes
    held = ((point <= terrain.low) & (gradient > 0)) | ((point >= terrain.high) & (gradient < 0))
    design = jnp.where(held, 0, root @ tangent.slopes)
    norms = jnp.linalg.norm(design, axis=0)
    deviations = jnp.sqrt(jnp.diag(tangent.estimate.matrix) / tangent.size)

    def step(penalties: Point) -> Point:
        _, spread = gram_root(jnp.concatenate([design, jnp.diag(jnp.where(norms == 0, 1, penalties))]))
        return -spread @ (residuals @ (design @ spread))

    def length(step: Point) -> Scalar:
        change = tangent.slopes @ step
        if terrain.weight is None or isinstance(terrain.weight, LongRunCovariance):
            return jnp.linalg.norm(root @ change) * jnp.sqrt(tangent.size)
        efficient = jnp.linalg.norm(whitener(tangent.estimate.matrix) @ change) * jnp.sqrt(tangent.size)
        # A fit with a given weight does not need S to be invertible.
        return jnp.where(tangent.estimate.definite, efficient, jnp.linalg.norm(change / (deviations + 1e-300)))

    full, damped = lax.map(step, jnp.stack([_LEAST_DAMPING**0.5 * norms, jnp.sqrt(damping) * scales]))
    trial = jnp.clip(point + damped, terrain.low, terrain.high)
    return Walk(tangent, damping, scales, full, length(full), length(damped), trial, simulations)


@compiled
def _begun(terrain: _Terrain, tangent: SimulatedTangent) -> Walk:
    return _proposed(terrain, tangent, jnp.asarray(1e-4), _scales(terrain, tangent, 0), jnp.int32(1))


@compiled
def _judged(terrain: _Terrain, walk: Walk, trial: SimulatedTangent) -> Walk:
    """Move to the trial if it is valid and lower under the present weight, and set the damping by the surprise."""
    here = walk.tangent
    root = terrain.root_at(here)
    before, promised, after = (
        jnp.sum((root @ mean) ** 2) for mean in (here.centre, here.mean(walk.trial), trial.centre)
    )
    ahead = _proposed(terrain, trial, walk.damping, walk.scales, walk.simulations)
    share = (before - after) / jnp.abs(before - promised)
    moves = jnp.isfinite(ahead.distance) & (share > 0.05)
    factor = jnp.where(moves, jnp.select([share > 0.75, share > 0.3], [0.2, 1.0], 3.0), 8.0)
    # Damping that hardly shortened a step which failed is raised faster.
    factor = jnp.where(~moves & (walk.stride > 0.99 * walk.distance), 100.0, factor)
    tangent = jax.tree.map(lambda new, old: jnp.where(moves, new, old), trial, here)
    damping = jnp.maximum(walk.damping * factor, _LEAST_DAMPING)
    return _proposed(terrain, tangent, damping, _scales(terrain, tangent, walk.scales), walk.simulations + 1)


@compiled
def _unfinished(tolerance: float, walk: Walk) -> Flag:
    return (walk.distance > tolerance) & (walk.stride > tolerance / 10) & (walk.simulations < _MOST_SIMULATIONS)


def _walk_within(tolerance: float, terrain: _Terrain, first: Walk) -> Walk:
    simulation = first.tangent.simulation
    with progress_bar(None, "simulations", hidden=not is_direct()) as bar:  # pyright: ignore[reportArgumentType]

        def advance(walk: Walk) -> Walk:
            trial = simulation.tangent(simulation.moments.values_at(walk.trial), walk.tangent.reach, quiet=True)
            if not bar.disable:
                bar.set_postfix_str(f"{np.asarray(walk.distance):.2g} standard errors to go", refresh=False)
                bar.update()
            return _judged(terrain, walk, trial)

        return repeat(functools.partial(_unfinished, tolerance), advance, first, first)


@compiled
def _resumed(terrain: _Terrain, scouted: Walk, there: SimulatedTangent, first: Walk) -> Walk:
    """Go on from where the scouts ended, unless some of the further samples are invalid there."""
    damping = jnp.minimum(scouted.damping, 1)
    walk = _proposed(terrain, there, damping, _scales(terrain, there, 0), scouted.simulations + 1)
    return jax.tree.map(lambda new, old: jnp.where(jnp.isfinite(walk.distance), new, old), walk, first)


def _walk(start: SimulatedTangent, terrain: _Terrain) -> Walk:
    simulation = start.simulation
    walk = _begun(terrain, start)
    if not simulation.simulator.by_differences:
        return _walk_within(_TOLERANCE, terrain, walk)
    scouts = max(_SCOUTS, simulation.samples // 8, 16 * len(start.centre))
    if 4 * scouts <= simulation.samples:
        few = dataclasses.replace(simulation, samples=scouts).tangent(start.moments.values, start.reach)
        scouted = _walk_within(_NEAR_ENOUGH, terrain, _begun(terrain, few))
        there = simulation.tangent(scouted.tangent.moments.values, scouted.tangent.reach, quiet=True)
        walk = _resumed(terrain, scouted, there, walk)
    # An estimate's own Monte Carlo error is this large.
    return _walk_within(min((len(start.anchor) / simulation.samples) ** 0.5, _NEAR_ENOUGH / 2), terrain, walk)


_traced_walk = compiled(_walk)


def walk(start: SimulatedTangent, weight: Weight, low: Point, high: Point) -> Walk:
    """Walk to the minimum under a weight, or with none, to the fixed point of the efficient weight."""
    terrain = _Terrain(weight, low, high)
    return _walk(start, terrain) if is_direct() else _traced_walk(*lax.stop_gradient((start, terrain)))
