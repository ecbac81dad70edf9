"""A traced program as one flat list of steps, in the forms that XLA runs quickly for many lanes on a CPU."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from darkmatter_jax.runtime import jaxprs

_LONG = 32


def stored(array: Array) -> Array:
    """The array, worked out once. XLA would repeat the work for each reader, but never fuses across a branch."""

    def behind_a_branch(array: Array) -> Array:
        return lax.cond(lax.optimization_barrier(jnp.array(True)), lambda same: same, jnp.zeros_like, array)

    if array.size < _LONG or array.dtype != float:
        return array
    return lax.platform_dependent(array, cpu=behind_a_branch, default=lambda same: same)


def _replacement(equation: JaxprEqn) -> Jaxpr | None:
    name = equation.primitive.name
    if name == "jit":
        return equation.params["jaxpr"]
    if name == "optimization_barrier":
        # On a CPU, XLA fuses straight across its own barrier.
        return jax.make_jaxpr(lambda *arrays: list(map(stored, arrays)))(*jaxprs.stand_ins(equation.invars))
    if name == "reduce_sum" and len(axes := equation.params["axes"]) == 1:
        (terms,) = jaxprs.stand_ins(equation.invars)
        ones = np.ones(terms.shape[axes[0]])
        if terms.dtype == float and len(ones) >= _LONG:
            # A product is vectorised, and a sum is not.
            return jax.make_jaxpr(lambda terms: jnp.tensordot(terms, ones, (axes, (0,))))(terms)
    return None


def flattened(source: Jaxpr) -> Jaxpr:
    """The same program, with each jitted function written out and without the steps that no output needs."""
    constants: dict[Var, Any] = {}
    equations: list[JaxprEqn] = []

    def write(jaxpr: Jaxpr, inputs: Sequence[Any], *, replacing: bool) -> list[Any]:
        renamed = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in jaxprs.constants_of(jaxpr).items():
            renamed[variable] = Var(variable.aval)
            constants[renamed[variable]] = value

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [renamed[atom] if isinstance(atom, Var) else atom for atom in atoms]

        for equation in jaxpr.eqns:
            if replacing and (inner := _replacement(equation)) is not None:
                outputs = write(inner, read(equation.invars), replacing=equation.primitive.name == "jit")
            else:
                outputs = [Var(variable.aval) for variable in equation.outvars]
                equations.append(equation.replace(invars=read(equation.invars), outvars=outputs))
            renamed.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    outputs = write(source, source.invars, replacing=True)
    needed = jaxprs.needed_variables(jaxprs.part(source, source.invars, outputs, equations, constants), outputs).keys()
    live = [equation for equation in equations if not needed.isdisjoint(equation.outvars)]
    return jaxprs.part(source, source.invars, outputs, live, constants)
