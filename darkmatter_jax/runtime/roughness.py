"""Read from a function's operations where it could jump or have a kink. Whether it does is a matter of numbers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var, jaxprs_in_params

_STEPS = ("floor", "ceil", "round", "sign", "rem")
_KINKS = ("max", "min", "abs", "clamp", "sort", "top_k", "reduce_max", "reduce_min", "cummax", "cummin", "relu")


class Roughness(NamedTuple):
    """How a value depends on a function's arguments, each of which is known by its position."""

    reads: frozenset[int] = frozenset()  # those that move it continuously, and any random keys
    steps: frozenset[frozenset[int]] = frozenset()  # for each step on the way, what that step reads
    kinks: frozenset[int] = frozenset()

    @property
    def jumps(self) -> frozenset[int]:
        """The arguments in which it could jump."""
        return frozenset().union(*self.steps)


def _joined(parts: Iterable[Roughness]) -> Roughness:
    return Roughness(*(frozenset().union(*field) for field in zip(Roughness(), *parts, strict=True)))


def _is_real(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _propagate(jaxpr: Any, inputs: Sequence[Roughness], keys: frozenset[int]) -> list[Roughness]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def of(atoms: Sequence[Any]) -> list[Roughness]:
        return [known.get(atom, Roughness()) if isinstance(atom, Var) else Roughness() for atom in atoms]

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        nested = list(jaxprs_in_params(equation.params))
        if name == "jit":
            known.update(zip(equation.outvars, _propagate(nested[0], of(equation.invars), keys), strict=True))
            continue

        real = _joined(of(equation.invars))
        whole = real._replace(reads=real.reads & keys)
        if name.startswith("custom_jvp"):
            # A custom rule answers for its own derivative.
            name = nested[0].debug_info.func_name
        else:
            # In a loop or a branch, any input may reach any output.
            for inner in nested:
                outputs = _propagate(inner, [real if _is_real(atom) else whole for atom in inner.invars], keys)
                real = _joined([real, *outputs])
        if name in _KINKS:
            real = real._replace(kinks=real.kinks | real.reads)

        is_step = bool(real.reads - keys) and name != "is_finite" and not nested
        stepped = Roughness(real.reads & keys, real.steps | {real.reads} if is_step else real.steps, real.kinks)
        known.update(
            (output, real if _is_real(output) and name not in _STEPS else stepped) for output in equation.outvars
        )
    return of(jaxpr.outvars)


def roughness(function: Callable[[list[Any]], Any], arguments: Sequence[Any]) -> list[Roughness]:
    """The roughness of each output of a function of a list of arrays. An array of whole numbers counts as a key."""
    jaxpr = jax.make_jaxpr(lambda arguments: function(arguments))(list(arguments))
    keys = frozenset(position for position, atom in enumerate(jaxpr.invars) if not _is_real(atom))
    return _propagate(jaxpr, [Roughness(frozenset([position])) for position in range(len(arguments))], keys)
