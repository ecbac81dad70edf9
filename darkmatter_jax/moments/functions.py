"""A user's function of the parameters alone, such as a feature or a restriction to test."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.inputs.advice import call_with_advice
from darkmatter_jax.inputs.parameters import Layout, Params
from darkmatter_jax.inputs.size import require_entries
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.runtime.tracing import Program, trace


@pytree
class Function:
    """A traced function that returns a number, an array, or a dict of them."""

    program: Program
    output: Layout = static()

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each value."""
        return (
            tuple(name.replace("params", "value", 1) for name in self.output.names)
            if self.output.keys is None
            else self.output.names
        )

    def structure(self, values: Array) -> Any:
        """Flat values (last axis), arranged as the function returned them."""
        return self.output.structure(self.output.split(values))

    def linearise(self, signature: Signature, values: Array) -> tuple[Array, Array]:
        """The flat values, and their derivative in the free parameters."""

        def flat(free: Array) -> Array:
            outputs = self.program(signature.layout.leaves(values, free, signature.free))
            return jnp.concatenate([jnp.ravel(output) for output in outputs], dtype=float)

        point = values[np.array(signature.free)]
        return flat(point), jax.jacfwd(flat)(point)


def trace_function(function: Callable[[Params], Any], layout: Layout) -> Function:
    """Trace the function afresh."""
    if not callable(function):
        raise TypeError(f"Give a function of the parameters, such as lambda p: p[{function!r}].")
    outputs: list[Layout] = []

    def values(leaves: list[Array], _: list[Array]) -> list[Array]:
        returned = function(layout.structure(leaves))
        named = isinstance(returned, Mapping)
        arrays = [jnp.asarray(part, float) for part in (returned.values() if named else [returned])]
        outputs.insert(0, Layout(tuple(returned) if named else None, tuple(array.shape for array in arrays)))
        if not (count := sum(map(math.prod, outputs[0].shapes))):
            raise ValueError("The function returned no values. Return a number, an array or a dict of them.")
        require_entries("The covariance of the function's values", (count, count), "Return fewer values at a time.")
        return arrays

    program = call_with_advice(lambda: trace(values, layout.shapes), layout)
    return Function(program, outputs[0])
