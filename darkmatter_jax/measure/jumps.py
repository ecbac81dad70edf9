"""Refuse to differentiate a simulation that jumps when a parameter moves.

With the shocks held fixed, the draw ``uniform < p`` has derivative zero in p, though its mean does not. JAX would
return a finite gradient that is wrong.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Var, jaxprs_in_params

T = TypeVar("T")

_MOVING, _RANDOM = 1, 2
_STEPS = ("floor", "ceil", "round", "sign")
_MESSAGE = (
    "The simulated moments jump when a differentiated parameter moves, as with a draw such as `uniform < p`, so "
    "their derivative would be wrong. Integrate the discrete shocks in the economy's `quadrature`. Write a mere "
    "kink with jnp.maximum or jnp.abs, and not with a comparison."
)


def _propagate(jaxpr: Any, inputs: Sequence[int]) -> list[int]:
    """What each output depends on. Raises at a step in a value that is both random and moving."""
    marks = dict(zip(jaxpr.invars, inputs, strict=True))

    def of(atoms: Sequence[Any]) -> list[int]:
        return [marks.get(atom, 0) if isinstance(atom, Var) else 0 for atom in atoms]

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, of(equation.invars)
        if name == "jit":
            marks.update(zip(equation.outvars, _propagate(equation.params["jaxpr"].jaxpr, given), strict=True))
            continue
        mark = sum(flag for flag in (_MOVING, _RANDOM) if any(flag & each for each in given))
        # A custom rule answers for its own derivative. In a loop, any input may reach any other.
        nested = list(jaxprs_in_params(equation.params))
        for inner in [] if name.startswith("custom_") else nested:
            _propagate(inner, [mark if _is_real(atom) else mark & _RANDOM for atom in inner.invars])
        for output in equation.outvars:
            is_step = name in _STEPS or not _is_real(output)
            if is_step and mark == _MOVING | _RANDOM and name != "is_finite" and not nested:
                raise TypeError(_MESSAGE)
            marks[output] = mark & _RANDOM if is_step else mark
    return of(jaxpr.outvars)


def _is_real(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.floating)


def refusing_jumps(simulate: Callable[[T, Any], Any], inputs: T, key_data: jax.ShapeDtypeStruct) -> T:
    """``inputs``, made to raise if differentiated in a leaf in which ``simulate(inputs, key_data)`` jumps."""
    leaves, structure = jax.tree.flatten(inputs)

    @jax.custom_jvp
    def same(*leaves: Any) -> tuple[Any, ...]:
        return leaves

    def rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        traced = jax.make_jaxpr(lambda key, *leaves: simulate(jax.tree.unflatten(structure, leaves), key))
        moving = [0 if isinstance(tangent, SymbolicZero) else _MOVING for tangent in tangents]
        _propagate(traced(key_data, *primals).jaxpr, [_RANDOM, *moving])
        return primals, tangents

    same.defjvp(rule, symbolic_zeros=True)
    return jax.tree.unflatten(structure, same(*leaves))
