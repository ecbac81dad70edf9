"""Let code that holds a solver be differentiated in every mode, and fail in its own lane.

JAX cannot run a ``while_loop`` backwards, but it can run it forwards once for each of a few parameters. So the
derivative is that Jacobian times the tangent: a product, which reverse mode can transpose. The Jacobian is guarded in
the same way, which gives every higher derivative.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from darkmatter_jax.runtime.failures import evaluate
from darkmatter_jax.runtime.jaxprs import needed_variables

Function = Callable[[Sequence[Array]], list[Array]]

# Only a derivative in the data has a Jacobian this large. It is left to JAX's own rules.
_MOST_JACOBIAN_ENTRIES = 2**25


def _entries(arrays: Sequence[Any]) -> int:
    return sum(math.prod(array.shape) for array in arrays)


def guarded(function: Function, inputs: Sequence[Array]) -> list[Array]:
    """``function(inputs)`` as real numbers, all NaN if a run-time check fails. It may close over no traced value."""
    jaxpr = jax.make_jaxpr(lambda inputs: [output.astype(float) for output in function(inputs)])(list(inputs))

    @jax.custom_jvp
    def call(*inputs: Array) -> list[Array]:
        outputs, failed = evaluate(jaxpr, inputs)
        return [jnp.where(failed, jnp.nan, output) for output in outputs]

    def rule(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        moving = [
            at
            for at, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.float0
        ]
        sources = [jaxpr.invars[at] for at in moving]
        moved = [
            at
            for at, output in enumerate(jaxpr.outvars)
            if not needed_variables(jaxpr, [output]).keys().isdisjoint(sources)
        ]

        def outputs_at(inputs: Sequence[Array], values: Sequence[Array]) -> list[Array]:
            replaced = dict(enumerate(inputs)) | dict(zip(moving, values, strict=True))
            return [output.astype(float) for output in function(list(replaced.values()))]

        def with_jacobians(inputs: Sequence[Array]) -> list[Array]:
            def split(values: Sequence[Array]) -> tuple[list[Array], list[Array]]:
                outputs = outputs_at(inputs, values)
                return [outputs[at] for at in moved], outputs

            jacobians, outputs = jax.jacfwd(split, has_aux=True)([inputs[at] for at in moving])
            return [*outputs, *jax.tree.leaves(jacobians)]

        steps = [tangents[at] for at in moving]
        if _entries(steps) * _entries([jaxpr.out_avals[at] for at in moved]) > _MOST_JACOBIAN_ENTRIES:
            return jax.jvp(lambda values: outputs_at(primals, values), [[primals[at] for at in moving]], [steps])
        results = iter(guarded(with_jacobians, primals) if moved else call(*primals))
        outputs = [next(results) for _ in jaxpr.outvars]
        changes = zero_from_primal(outputs, symbolic_zeros=True)
        for at in moved:
            changes[at] = sum(jnp.tensordot(next(results), step, step.ndim) for step in steps)
        return outputs, changes

    call.defjvp(rule, symbolic_zeros=True)
    return call(*inputs)
