"""Slopes that automatic differentiation cannot see.

Over a step, a continuous function changes by the integral of its derivative, however curved or kinked it is. Any change
beyond that comes from jumps, and the slope must then be taken from differences.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.shapes import Flag, Scalar

_NODES = np.linspace(-1, 1, 9)
# Richardson's combination of the central differences over the whole step and over half of it.
_STENCIL = np.array([1, 0, -8, 0, 0, 0, 8, 0, -1]) / 6
_MOST_TRIALS = 24
_LARGEST_GROWTH = 16.0


class Step(NamedTuple):
    """A step on each side of a point."""

    length: Scalar
    on_a_cliff: Flag  # whether even the shortest step changed the function too much


class _Bracket(NamedTuple):
    trial: Scalar
    short: Scalar  # the longest step known to be short enough
    long: Scalar  # the shortest known to be too long
    change: Scalar
    trials: Array


def step_for(change: Callable[[Scalar], Scalar], first: Scalar) -> Step:
    """A step at which ``change`` nears 1, or else one that stops before a cliff or the edge of the domain.

    Steps grow from the ``first``, since a user's solver may never return from a wild argument.
    """

    def unfinished(bracket: _Bracket) -> Flag:
        found = (bracket.change > 0.7) & (bracket.change <= 1)
        return ~found & (bracket.long > 1.3 * bracket.short) & (bracket.trials < _MOST_TRIALS)

    def advance(bracket: _Bracket) -> _Bracket:
        size = change(bracket.trial)
        short = jnp.where(size <= 1, bracket.trial, bracket.short)
        long = jnp.where(size <= 1, bracket.long, bracket.trial)
        aimed = bracket.trial * jnp.fmin(jnp.fmax(0.85 / size, 1 / _LARGEST_GROWTH), _LARGEST_GROWTH)
        trial = jnp.where((short > 0) & (long < jnp.inf), jnp.sqrt(short * long), aimed)
        return _Bracket(trial, short, long, size, bracket.trials + 1)

    zero = jnp.zeros(())
    last = lax.while_loop(unfinished, advance, _Bracket(first, zero, zero + jnp.inf, zero, jnp.int32(0)))
    # A step that is lost in the rounding of its point changes nothing.
    vanished = last.short < 1e-10 * first
    return Step(jnp.where(vanished, 0, last.short), vanished & jnp.isfinite(change(last.long)))


def slope_by_differences(
    function: Callable[[Scalar], Array], step: Scalar, floor: Array | float
) -> tuple[Array, Array]:
    """The slope at 0 over this step, and for each element whether its derivative misses more than ``floor``."""
    values, slopes = lax.map(lambda at: jax.jvp(function, [at], [jnp.ones(())]), step * _NODES)
    slope = jnp.tensordot(_STENCIL, values, 1) / jnp.where(step > 0, step, 1)

    values, slopes = lax.stop_gradient((values, slopes))
    width = step * (_NODES[1] - _NODES[0])
    missed = values[-1] - values[0] - width * (slopes[1:] + slopes[:-1]).sum(axis=0) / 2
    # The trapezoid rule errs by no more than half of this, unless the slope turns within a cell.
    allowance = width * jnp.abs(jnp.diff(slopes, axis=0)).sum(axis=0)
    rounding = 1e-9 * jnp.abs(values).max(axis=0)
    return slope, jnp.abs(missed) > 0.75 * allowance + rounding + floor
