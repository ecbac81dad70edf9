"""Compile a computation that calls the user's functions, without ever keeping a stale trace of them."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from darkmatter_jax.runtime.compilation import compiled, is_direct
from darkmatter_jax.runtime.tracing import Program, trace


@compiled
def _run(program: Program) -> list[Array]:
    return program([])


def traced_afresh[T](compute: Callable[[], T]) -> T:
    """``compute()``. A direct call traces it every time and compiles it once, and a caller's trace takes it in."""
    if not is_direct():
        return compute()
    structures = []

    def flat(*_: Any) -> list[Array]:
        leaves, structure = jax.tree.flatten(compute())
        structures.append(structure)
        return leaves

    leaves = _run(trace(flat, [], differentiable=False))
    return jax.tree.unflatten(structures[-1], leaves)
