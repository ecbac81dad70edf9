"""Read from a function's operations that each row of its output comes from the same few rows of its input."""

from collections.abc import Container
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

# None of these can mix rows without losing the axis that holds them.
_ROW_BY_ROW = (
    "abs add and broadcast_in_dim convert_element_type copy cos div dot_general eq erf exp expm1 ge gt integer_pow le "
    "lgamma log log1p logistic lt max min mul ne neg not or pow reduce_max reduce_min reduce_prod reduce_sum rsqrt "
    "select_n sign sin slice sqrt square squeeze stack sub tanh transpose"
)


def _time_axes(atom: Any, lengths: Container[int]) -> list[int]:
    return [axis for axis, length in enumerate(atom.aval.shape) if length in lengths]


def _keeps_rows_apart(equation: JaxprEqn, lengths: Container[int]) -> bool:
    inputs = [_time_axes(atom, lengths) for atom in equation.invars]
    outputs = [_time_axes(atom, lengths) for atom in equation.outvars]
    if not any(inputs):
        return True
    name = equation.primitive.name
    if name == "jit":
        return all(is_row_by_row(inner, lengths) for inner in jaxprs_in_params(equation.params))
    if any(len(axes) > 1 for axes in inputs) or any(len(axes) != 1 for axes in outputs):
        return False
    if name == "concatenate":
        return all(axes == outputs[0] != [equation.params["dimension"]] for axes in inputs)
    if name == "reshape":
        return inputs[0] == outputs[0] == [0] and equation.invars[0].aval.shape[0] == equation.outvars[0].aval.shape[0]  # pyright: ignore
    if name == "dot_general" and all(inputs):
        return False
    return name in _ROW_BY_ROW.split()


def is_row_by_row(jaxpr: Jaxpr, lengths: Container[int]) -> bool:
    """Whether no step can mix the rows along an axis with one of these lengths, beyond shifting them for a lag.

    False proves nothing, since a step that is not known here may be harmless.
    """
    return all(_keeps_rows_apart(equation, lengths) for equation in jaxpr.eqns)
