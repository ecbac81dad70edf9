"""Recognise a minimum at the edge of the parameter space: on a bound, or at infinity.

Formulas often lose their digits on the way to an edge, and rounding error has minima of its own. So the search
remembers which parameters are heading for an edge, and stops them once the objective contradicts its derivatives.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from darkmatter_jax.numerics.newton import ROUNDING
from darkmatter_jax.numerics.optimality import LAST_DIGITS, TOLERANCE, Local, Reading, hessian_of
from darkmatter_jax.shapes import Flag, ParameterMask, Point

# A bound at which the objective has no derivative can only be approached. This near to it counts as on it.
_LAST_GAP = 1e-30
# Rounding error takes few values, so it passes for a smooth function on about one probe in three.
_PROBES = 8


class Box(NamedTuple):
    """The bounds, and what the search has learnt about them."""

    low: Point
    high: Point
    singular: ParameterMask  # whether the objective was not finite on this parameter's bound
    farthest: Point  # each parameter's greatest distance from its nearer bound

    def offset(self, point: Point) -> Point:
        """The move to each parameter's nearer bound."""
        return jnp.where(point - self.low < self.high - point, self.low, self.high) - point

    def touches(self, point: Point) -> ParameterMask:
        """Which parameters are on a bound, as nearly as they can be."""
        return jnp.abs(self.offset(point)) <= _LAST_GAP * self.farthest + LAST_DIGITS * jnp.abs(point)

    def holds(self, local: Local, point: Point) -> ParameterMask:
        """Which parameters press on a bound, or on a singular one that their own Newton step would far overshoot."""
        outward = jnp.where(point - self.low < self.high - point, local.gradient, -local.gradient)
        pressing = (outward > 0) | ((outward == 0) & (jnp.diag(local.curvature) > 0))
        overshoots = outward > 4 * jnp.abs(self.offset(point) * jnp.diag(hessian_of(local)))
        return (self.touches(point) & pressing) | (self.singular & overshoots) | (self.low == self.high)

    def after(self, trial: Reading, accepted: Flag, broken: Flag) -> Box:
        """With what a trial has shown. It is broken if its derivatives are not finite or have exploded."""
        gap = jnp.abs(self.offset(trial.point))
        return self._replace(
            singular=self.singular | (broken & (gap == 0)),
            farthest=jnp.maximum(self.farthest, jnp.where(accepted & (gap < jnp.inf), gap, 0)),
        )

    def arriving(self, point: Point, deviation: Point) -> ParameterMask:
        """Which parameters have come most of the way to a bound, so that the rest hardly matters."""
        return (jnp.abs(self.offset(point)) < jnp.minimum(1e-3 * self.farthest, 0.1 * deviation)) & (
            self.low < self.high
        )

    def closed_at(self, point: Point, pinned: ParameterMask) -> Box:
        """With both bounds of the pinned parameters moved to the point."""
        return self._replace(low=jnp.where(pinned, point, self.low), high=jnp.where(pinned, point, self.high))


class Drift(NamedTuple):
    """Where the accepted points have been heading."""

    start: Point  # each parameter's first size
    last: Point  # its latest size
    growth: Int[Array, " parameters"]  # how many steps it has grown since it last shrank
    deviation: Point  # its deviation when it was last free
    least_deviation: Point
    least_width: Point  # the least that the curvature alone has let it vary
    faded: ParameterMask  # whether the objective has since all but ceased to depend on it
    probes: Int[Array, " parameters"]  # how many it must yet pass, since rounding error may explain its curvature
    was_identified: Flag

    @classmethod
    def at(cls, start: Point) -> Drift:
        """Before the first evaluation."""
        unknown = jnp.full(len(start), jnp.inf)
        never = jnp.zeros(len(start), jnp.int32)
        none = never > 0
        return cls(jnp.abs(start), jnp.abs(start), never, unknown, unknown, unknown, none, never, jnp.array(False))

    def after(self, before: Reading, here: Reading, wary: Flag) -> Drift:
        """With one more accepted step. The search is ``wary`` if it has lately met what may be rounding error."""
        move = jnp.abs(here.point - before.point)
        size = jnp.abs(here.point)
        changed = jnp.abs(here.scale - before.scale) > 0.05 * before.scale
        # A curvature may hold by luck over a negligible step, or after a leap to next to zero.
        unproven = ((self.probes > 0) & (move <= 1e-4 * here.deviation)) | (move > 10 * size)
        suspect = changed | unproven | self.running | wary
        width = jnp.linalg.norm(here.spread, axis=1)
        known = ~here.flat & (here.deviation > 0)
        return self._replace(
            last=size,
            growth=jnp.where(size < (1 - 1e-3) * self.last, 0, self.growth + (size > (1 + 1e-3) * self.last)),
            deviation=jnp.where(here.held, self.deviation, here.deviation),
            least_deviation=jnp.where(known, jnp.minimum(self.least_deviation, here.deviation), self.least_deviation),
            least_width=jnp.where(known, jnp.minimum(self.least_width, width), self.least_width),
            faded=here.flat | (width > 1e3 * self.least_width),
            probes=jnp.where(move > 1e-4 * self.last, _PROBES * suspect, self.probes) * ~here.held,
            was_identified=self.was_identified | ~here.flat.any(),
        )

    def moving(self, here: Reading) -> ParameterMask:
        """Whose step is not small beside the parameter. A runaway's is negligible beside its growing deviation."""
        return here.size > 1e-4 * (self.last + self.least_deviation)

    @property
    def running(self) -> ParameterMask:
        """Which parameters have grown far beyond their start while the objective lost its hold on them."""
        far = self.last > jnp.maximum(jnp.where(self.growth >= 8, 1, 3) * self.start, 0.1 * self.least_deviation)
        return self.was_identified & self.faded & far & (self.growth >= 2)

    def probe(self, here: Reading, box: Box) -> Point:
        """A short step in the first suspect parameter, to see whether the derivatives describe the objective."""
        is_first = (self.probes > 0) & (jnp.cumsum(self.probes > 0) == 1)
        length = jnp.minimum(1e-4 * self.last + 1e-7 * self.least_deviation, 1e-3 * here.deviation)
        length *= self.probes / _PROBES
        return jnp.where(is_first, jnp.where(box.offset(here.point) > 0, -length, length), 0)


class Passage(NamedTuple):
    """What lies between the search's point and a trial."""

    rough: Flag  # the change in value contradicts the slopes at both ends
    kinked: Flag  # the slope rose by more than the curvature explains
    noisy: Flag  # after a probe: the derivatives do not describe the objective

    @classmethod
    def between(cls, here: Reading, trial: Reading) -> Passage:
        """Compare the values, slopes and curvatures along the step."""
        step = trial.point - here.point
        slope = here.gradient @ step
        rise = trial.gradient @ step - slope
        bends = step @ here.hessian @ step, step @ trial.hessian @ step
        bend = jnp.maximum(*map(jnp.abs, bends))
        # Wherever the slope only rises or only falls, the change in value lies between the two slopes.
        excess = jnp.abs(trial.value - here.value - slope - rise / 2) - jnp.abs(rise) / 2
        rough = excess > 0.2 * jnp.abs(slope) + ROUNDING * jnp.abs(here.value)
        kinked = (rise > 1.5 * bend + 1e-3 * jnp.abs(slope)) & jnp.isfinite(trial.value)
        belied = (rise < bend / 2) | (jnp.abs(bends[1] - bends[0]) > bend / 5)
        # Next to a kink the derivatives may well change, but the values still follow them.
        noisy = (belied & here.is_within(TOLERANCE)) | (rough & (belied | kinked | (bend == 0)))
        return cls(rough, kinked & ~rough, noisy)
