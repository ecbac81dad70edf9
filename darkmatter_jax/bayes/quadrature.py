"""Draws of a single parameter, by inverting its distribution function on a grid that closes in on the mass."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.bayes.diagnostics import Draws
from darkmatter_jax.bayes.mode import Mode
from darkmatter_jax.bayes.target import Target, evaluate
from darkmatter_jax.runtime.compilation import compiled_with_static
from darkmatter_jax.runtime.loops import repeat
from darkmatter_jax.runtime.namespace import namespace, softmax
from darkmatter_jax.status import Status

_CELLS = 224
_MOST_PASSES = 8
# Cell i lies sinh(s_i) standard deviations from the mode, so the first pass reaches 600,000 of them.
_REACH = 14.0
_NEGLIGIBLE = 1e-8
_HEAVIEST_CELL = 0.12
_HEAVIEST_END = 2e-3
# Cells narrow towards the ends, where a prior may cut the posterior off.
_EDGES = np.sin(np.linspace(0, np.pi / 2, _CELLS + 1)) ** 2


class _Grid(NamedTuple):
    edges: Array
    masses: Array
    passes: Array
    improper: Array

    @property
    def middles(self) -> Array:
        return (self.edges[1:] + self.edges[:-1]) / 2

    @property
    def ends(self) -> Array:
        """The first and last cells with any mass. There is none if the spread was far too wide."""
        xp = namespace(self)
        holds = self.masses > _NEGLIGIBLE
        found = xp.stack([xp.argmax(holds), _CELLS - 1 - xp.argmax(holds[::-1])])
        return xp.where(holds.any(), found, np.array([_CELLS // 2, _CELLS // 2 - 1]))

    @property
    def narrowed(self) -> Array:
        """The limits of the next grid."""
        points = namespace(self).concatenate([self.edges[:1], self.middles, self.edges[-1:]])
        return points[self.ends + np.array([0, 2])]

    def unfinished(self) -> Array:
        low, high = self.narrowed
        coarse = (high - low < 0.8 * (self.edges[-1] - self.edges[0])) | (self.masses[self.ends].max() > _HEAVIEST_END)
        return (self.passes < 2) | ((self.passes < _MOST_PASSES) & coarse)


@compiled_with_static(1, 2)
def _stratified_levels(key: Array, chains: int, draws: int) -> Array:
    """Each chain has one level from each of `draws` equally likely strata, in random order."""
    order, within = jax.random.uniform(key, (2, chains, draws))
    return (jnp.argsort(order, axis=1) + within) / draws


@np.errstate(all="ignore")
def integrate(target: Target, mode: Mode, key: Array, chains: int, draws: int) -> Draws:
    """Exact, stratified draws. It fails if the tails hold mass without end, or the grid cannot resolve a peak."""
    reads = target, mode, key
    xp = namespace(reads)
    centre = xp.asarray(mode.position)
    scale = abs(xp.asarray(mode.spread)[0])
    # The grid stops halfway to a mirror image of the mode.
    walls = xp.arcsinh((xp.asarray(mode.mirrors) - centre) / scale / 2)
    low = xp.where(walls < 0, walls, -_REACH).max()
    high = xp.where(walls > 0, walls, _REACH).min()

    def position(stretched: Array) -> Array:
        return centre + scale * xp.sinh(stretched)[..., None]

    def advance(grid: _Grid) -> _Grid:
        left, right = grid.narrowed
        grid = grid._replace(edges=xp.where(grid.passes == 0, grid.edges, left + (right - left) * _EDGES))
        heights = evaluate(target, position(grid.middles)).log_density
        masses = softmax(heights + xp.log(xp.diff(xp.sinh(grid.edges))))
        farthest = masses[0] * (low <= -_REACH) + masses[-1] * (high >= _REACH)
        return _Grid(grid.edges, masses, grid.passes + 1, grid.improper | ((grid.passes == 0) & (farthest > 1e-6)))

    first = _Grid(low + (high - low) * _EDGES, xp.zeros(_CELLS), xp.int32(0), xp.asarray(False))
    grid = repeat(_Grid.unfinished, advance, first, reads)
    levels = xp.asarray(_stratified_levels(key, chains, draws))
    stretched = xp.interp(levels, xp.append(0.0, xp.cumsum(grid.masses)), grid.edges)
    positions = position(xp.clip(stretched, *grid.middles[grid.ends]))
    is_resolved = ~grid.improper & (grid.masses.max() < _HEAVIEST_CELL)
    status = xp.asarray(mode.status)
    status = xp.where((status != Status.OK) | is_resolved, status, np.int32(Status.NOT_MIXED))
    return Draws(positions, xp.ones(1), xp.full(1, chains * draws, float), xp.zeros(()), xp.int32(0), status)
