"""Questions about a jaxpr, JAX's record of the operations in a trace."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

Atom = Var | Literal


def is_real_literal(atom: Atom) -> bool:
    """Whether this is a number written into a trace, which compiled code can take as an argument instead."""
    return isinstance(atom, Literal) and atom.aval.shape == () and atom.aval.dtype == np.float64  # pyright: ignore


def stand_ins(atoms: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """The shapes and types of these variables, to trace a function of them."""
    return [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms]


def part(
    source: Jaxpr, inputs: Any, outputs: Any, equations: list[JaxprEqn], constants: Mapping[Var, Any] = frozendict()
) -> Jaxpr:
    """A jaxpr made of some of another's steps."""
    effects = set().union(*(equation.effects for equation in equations))
    names = source.debug_info._replace(arg_names=None, result_paths=None)
    return Jaxpr(list(constants), inputs, outputs, equations, effects, names, consts=list(constants.values()))


def constants_of(jaxpr: Jaxpr) -> dict[Var, Any]:
    """The arrays that a trace closed over, by their variables."""
    return dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))


def hidden_steps(equation: JaxprEqn) -> Jaxpr | None:
    """The operations behind a solve that a trace shows as one step with functions in it, or None for any other step."""
    name = equation.primitive.name
    if name in ("linear_solve", "vprim"):  # Lineax's
        return jax.make_jaxpr(lambda *inputs: equation.primitive.impl(*inputs, **equation.params))(
            *stand_ins(equation.invars)
        )
    if name == "call_hi_primitive":  # such as lax.custom_root
        (step,) = equation.params.values()
        if any(map(callable, step.params.values())):
            return jax.make_jaxpr(lambda *inputs: step.expand(*step.in_tree.unflatten(inputs)))(
                *stand_ins(equation.invars)
            )
    return None


def needed_variables(jaxpr: Jaxpr, outputs: Sequence[Atom]) -> dict[Var, None]:
    """The variables that the outputs depend on, in an order that only the operations decide."""
    needed = dict.fromkeys(atom for atom in outputs if isinstance(atom, Var))
    for equation in reversed(jaxpr.eqns):
        if needed.keys().isdisjoint(equation.outvars):
            continue
        inputs = equation.invars
        if equation.primitive.name in ("jit", "scan"):
            # A jitted function or a loop over the whole sample takes every column, whichever it reads.
            inner = equation.params["jaxpr"]
            read = needed_variables(inner, inner.outvars)
            inputs = [outer for outer, variable in zip(inputs, inner.invars, strict=True) if variable in read]
        for atom in inputs:
            if isinstance(atom, Var):
                needed[atom] = None
    return needed


@functools.lru_cache(maxsize=1024)
def largest_bytes(jaxpr: Jaxpr, on_cpu: bool = True) -> int:
    """The size of the largest array that a trace makes on a CPU, or else on an accelerator."""
    largest = 8
    for equation in jaxpr.eqns:
        inner = list(jaxprs_in_params(equation.params))
        if equation.params.get("branches_platforms") == (("cpu",), None):
            inner = inner[:1] if on_cpu else inner[1:]
        made = (8 * getattr(variable.aval, "size", 0) for variable in equation.outvars)
        largest = max([largest, *made, *(largest_bytes(part, on_cpu) for part in inner)])
    return largest


def factors(output: Any, equations: Sequence[JaxprEqn]) -> list[Any]:
    """The (n, k) matrix and the (n, 1) column that were multiplied to make this output, or else the output."""
    for equation in equations:
        if equation.primitive.name == "mul" and equation.outvars[0] is output and output.aval.dtype == np.float64:
            shape = output.aval.shape
            operands: list[Any] = list(equation.invars)
            operands.sort(key=lambda atom: -atom.aval.size)
            if len(shape) == 2 and [atom.aval.shape for atom in operands] == [shape, (shape[0], 1)]:
                return operands
    return [output]
