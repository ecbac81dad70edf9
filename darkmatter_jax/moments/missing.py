"""Missing values that a direct look at the data cannot judge: in traced matrices, and in rows without prices.

Either kind is harmless exactly if the moments are the same whatever is put in its place.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.runtime.compilation import compiled_with_static
from darkmatter_jax.runtime.roughness import roughness
from darkmatter_jax.runtime.tracing import Program
from darkmatter_jax.shapes import Flag

_FILLERS = np.array([np.nan, -1e30, 1e30])


def filled(column: Array, probe: Array) -> Array:
    """The column with the probe for each missing entry, or its own mean if the probe is 0, to keep slopes finite."""
    known = jnp.isfinite(column)
    mean = jnp.where(known, column, 0).sum(axis=0) / jnp.maximum(known.sum(axis=0), 1) if column.ndim else 0
    return jnp.where(known, column, jnp.where(probe[0] == 0, lax.stop_gradient(mean), probe[0]))


def slots_of(program: Program, arrays: Sequence[object]) -> tuple[int, ...]:
    """Where these very arrays stand among those that the program reads."""
    return tuple(slot for slot, array in enumerate(program.arrays) if any(array is each for each in arrays))


def with_arrays(program: Program, slots: Sequence[int], arrays: Sequence[Array]) -> Program:
    """The program with other arrays in these slots."""
    replaced = dict(enumerate(program.arrays)) | dict(zip(slots, arrays, strict=True))
    return dataclasses.replace(program, arrays=tuple(replaced.values()))


def compares(program: Program, arguments: list[Array], slots: Sequence[int]) -> bool:
    """Whether the code compares entries of these arrays, which would turn a missing one into a number."""
    arrays = [program.arrays[slot] for slot in slots]
    return any(found.steps for found in roughness(lambda new: with_arrays(program, slots, new)(arguments), arrays))


@compiled_with_static(2, 3)
def unaffected(program: Program, arguments: list[Array], slots: tuple[int, ...], are_probes: bool) -> Array:
    """For each row and moment, whether it ignores the missing entries of these arrays, or those that probes fill."""
    program, arguments = lax.stop_gradient((program, arguments))

    def matrix(filler: Array) -> Array:
        arrays = [
            filler[None] if are_probes else filled(jnp.asarray(program.arrays[slot]), filler[None]) for slot in slots
        ]
        return jnp.column_stack(with_arrays(program, slots, arrays)(arguments)) * 1.0

    blank, low, high = lax.map(matrix, _FILLERS)
    return (blank == low) & (blank == high)


def ignores_missing(program: Program, arguments: list[Array], slots: tuple[int, ...]) -> Flag:
    """Whether these matrices are whole, or else the moments ignore all that is missing from them."""
    whole = jnp.array([jnp.isfinite(program.arrays[slot]).all() for slot in slots]).all()
    return lax.cond(whole, lambda: True, lambda: unaffected(program, arguments, slots, False).all())
