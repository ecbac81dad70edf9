"""The slope of moments that jump as the parameters move, as an indicator or a price found by bisection does.

Only a block of moments whose code holds a step in some parameter is examined, so a smooth function pays nothing.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from darkmatter_jax.moments.binding import BoundMoments
from darkmatter_jax.numerics.differences import Step, slope_by_differences, step_for
from darkmatter_jax.runtime.roughness import Roughness, roughness
from darkmatter_jax.shapes import Jacobian, Mean, Point, Scalar

# Jumps that make less than this share of the change over a step are left out.
_NEGLIGIBLE = 0.004


class Suspects(NamedTuple):
    """Pairs of a block of moments and an element of the parameters, in which the block may be rough."""

    blocks: Bool[np.ndarray, "pairs moments"]
    directions: Float[np.ndarray, "pairs elements"]


class Smoothing(NamedTuple):
    """The tangent that stands for the moments that jump near a point."""

    point: Point
    slopes: Jacobian  # NaN where the point lies on a single large jump, which has no slope
    replaced: Bool[Array, "moments parameters"]


def suspects(
    moments: BoundMoments, positions: Iterable[int], kind: Callable[[Roughness], frozenset[int]]
) -> Suspects | None:
    """The pairs among these elements whose code has this kind of roughness, or None if there are none."""
    layout = moments.signature.layout
    positions = list(positions)
    owners = np.repeat(np.arange(len(layout.shapes)), [np.prod(shape, dtype=int) for shape in layout.shapes])
    found = roughness(moments.program, [np.zeros(shape) for shape in layout.shapes])
    widths = [np.prod(shape[1:], dtype=int) for shape, _ in moments.program.code.outputs]
    columns = np.repeat(np.arange(len(widths)), widths)
    pairs = [
        (columns == block, np.equal(positions, position) * 1.0)
        for block, rough in enumerate(found)
        for position in positions
        if owners[position] in kind(rough)
    ]
    return Suspects(*map(np.array, zip(*pairs, strict=True))) if pairs else None


def reach(noise: Mean, rows: Scalar | float) -> Mean:
    """How far a step should move each moment. It shrinks with the sample as a kernel density's bandwidth does."""
    return 0.9 * rows**-0.2 * noise


def _step(mean: Callable[[Array], Mean], point: Array, reach: Mean, block: Array, direction: Array) -> Step:
    centre = mean(point)

    def change(length: Scalar) -> Scalar:
        moved = lax.map(lambda side: mean(point + side * length * direction), jnp.array([-1.0, 1.0]))
        return jnp.max(jnp.where(block & (reach > 0), jnp.abs(moved - centre) / reach, 0))

    return step_for(change, 1e-3 * jnp.maximum(jnp.abs(point @ direction), 1e-3))


def steps_for(mean: Callable[[Array], Mean], point: Array, reach: Mean, pairs: Suspects) -> Step:
    """Each pair's step, which moves its block by about ``reach``. Nothing here may be differentiated."""
    return lax.map(lambda pair: _step(mean, point, reach, *pair), pairs)


def hidden_slopes(
    function: Callable[[Array], Array], point: Array, pairs: Suspects, steps: Step, floor: Array
) -> tuple[Array, Array]:
    """Slopes by differences, and where the derivative misses part of them, with one last axis for the elements.

    The last axis of the function's value runs over the moments.
    """

    def along(pair: tuple[Array, Array, Step]) -> tuple[Array, Array]:
        block, direction, step = pair
        slope, missed = slope_by_differences(lambda at: function(point + at * direction), step.length, floor)
        missed = block & (missed | step.on_a_cliff)
        return jnp.where(missed, jnp.where(step.on_a_cliff, jnp.nan, slope), 0), missed

    slopes, missed = lax.map(along, (pairs.blocks, pairs.directions, steps))
    elements = pairs.directions.argmax(axis=1)

    def by_element(values: Array) -> Array:
        return jnp.moveaxis(jnp.zeros((len(point), *values.shape[1:])).at[elements].add(values), 0, -1)

    return by_element(slopes), by_element(1.0 * missed) > 0


def smooth(mean: Callable[[Point], Mean], point: Point, pairs: Suspects, steps: Step, reach: Mean) -> Smoothing:
    """Look for jumps in the mean around a point."""
    point = lax.stop_gradient(point)
    return Smoothing(point, *hidden_slopes(mean, point, pairs, steps, _NEGLIGIBLE * reach))
