"""A traced map from parameters and a sample's number to its statistics, with their slopes under common shocks.

Automatic differentiation loses the slope through a discrete draw such as ``uniform < p``, and at a floor under a square
root its variance is all but infinite. So a simulator whose code has a step or a kink is differenced.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Float, UInt32

from darkmatter_jax.inputs.parameters import Layout, Values
from darkmatter_jax.runtime import jaxprs
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.runtime.roughness import roughness
from darkmatter_jax.runtime.staging import Shared, lane_bytes, run_early, run_late, whole
from darkmatter_jax.runtime.tracing import Code, Program
from darkmatter_jax.shapes import Point

Numbers = UInt32[Array | np.ndarray, " samples"]
"""Which samples to simulate."""
Readings = Float[Array, "samples readings moments"]
"""For each sample, its statistics; and then their derivatives, or their values a step up and a step down."""
FIRST_PARAMETER = 2
"""A simulator's program takes the sample's number and the key's bits, and then each parameter."""


@pytree
class Simulator:
    """The statistics of any numbered sample.

    Attributes:
        free: The positions of the parameters in which slopes are wanted.
        rough: The positions of those in which the code has a step or a kink.
        jumping: Those among them that meet a random number in a step.
    """

    program: Program
    key_bits: UInt32[Array, " words"]
    layout: Layout = static()
    free: tuple[int, ...] = static()
    rough: frozenset[int] = static()
    jumping: frozenset[int] = static()

    def with_free(self, free: tuple[int, ...], *, by_differences: bool = False) -> Simulator:
        """The same, with slopes in these parameters, and by differences even if they are smooth."""
        return dataclasses.replace(self, free=free, rough=self.rough.union(free if by_differences else ()))

    @property
    def by_differences(self) -> bool:
        """Whether the slopes come from differences."""
        return not self.rough.isdisjoint(self.free)

    @property
    def varied(self) -> tuple[int, ...]:
        """Which of the program's shared arguments hold a free parameter."""
        return tuple(sorted({int(_owners(self.layout)[position]) - 1 for position in self.free}))

    def read(self, shared: tuple[Shared, list[Array]], numbers: Numbers) -> Readings:
        """Simulate these samples, given what ``prepare`` worked out."""
        readings = 1 + len(self.free) * (2 if self.by_differences else 1)
        return map_lanes(_read, (self, *shared), numbers, readings * lane_bytes(self.program))


def _owners(layout: Layout) -> np.ndarray:
    """The program's argument that holds each element of the parameters."""
    return FIRST_PARAMETER + np.repeat(np.arange(len(layout.shapes)), list(map(math.prod, layout.shapes)))


@functools.lru_cache(maxsize=64)
def rough_parameters(code: Code, literals: int, layout: Layout) -> tuple[frozenset[int], frozenset[int]]:
    """The ``rough`` and the ``jumping`` parameters of a simulator's code."""
    jaxpr = whole(code, literals)
    outputs = roughness(lambda inputs: jaxpr_as_fun(jaxpr)(*inputs), jaxprs.stand_ins(jaxpr.invars))
    rough = [output.jumps | output.kinks for output in outputs]
    jumping = [step for output in outputs for step in output.steps if 0 in step]

    def elements(arguments: list[frozenset[int]]) -> frozenset[int]:
        return frozenset(np.flatnonzero(np.isin(_owners(layout), list(frozenset().union(*arguments)))).tolist())

    return elements(rough), elements(jumping)


def _is_real(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


@compiled
def prepare(simulator: Simulator, values: Values, steps: Point) -> tuple[Shared, list[Array]]:
    """What all samples share, such as the economy's solution: at each point of the differences, or with derivatives."""

    def early(point: Point) -> Shared:
        leaves = simulator.layout.leaves(values, point, simulator.free)
        return run_early(simulator.program, simulator.varied, [simulator.key_bits, *leaves])

    point = values[np.array(simulator.free, dtype=int)]
    if simulator.by_differences:
        moves = jnp.concatenate([jnp.zeros((1, len(point))), jnp.diag(steps), -jnp.diag(steps)])
        return jax.vmap(early, out_axes=Shared(0, None))(point + moves), []  # pyright: ignore[reportArgumentType]

    def along(direction: Point) -> tuple[Shared, list[Array]]:
        shared, change = jax.jvp(early, [point], [direction])
        return shared, [part for part, array in zip(change.moving, shared.moving, strict=True) if _is_real(array)]

    return jax.vmap(along, out_axes=(None, 0))(jnp.eye(len(point))) if len(point) else (early(point), [])


def _read(inputs: tuple[Simulator, Shared, list[Array]], number: Array) -> Float[Array, "readings moments"]:
    simulator, shared, changes = inputs

    def statistics(moving: list[Array]) -> Array:
        blocks = run_late(simulator.program, simulator.varied, shared._replace(moving=moving), number)
        return jnp.concatenate([jnp.ravel(block) for block in blocks], dtype=float)

    def of_reals(*reals: Array) -> Array:
        remaining = iter(reals)
        return statistics([next(remaining) if _is_real(array) else array for array in shared.moving])

    if simulator.by_differences:
        return jax.vmap(statistics)(shared.moving)
    if not simulator.free:
        return statistics(shared.moving)[None]
    reals = list(filter(_is_real, shared.moving))
    along = jax.vmap(lambda change: jax.jvp(of_reals, reals, change), out_axes=(None, 0), axis_size=len(simulator.free))
    centre, slopes = along(changes)
    return jnp.concatenate([centre[None], slopes])
