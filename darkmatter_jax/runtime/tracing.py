"""Turn a user's function into a value that compiled code can take as an argument.

A ``jit`` keyed on the function itself would keep the old value of a global that the user has since changed.
So the function is traced afresh on every call. Compiled code is keyed on the operations in the trace, and the
numbers that it read become arguments: a changed value is seen, and neither it nor a new lambda compiles again.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Var, jaxpr_as_fun, subjaxprs

from darkmatter_jax.runtime.fingerprints import Fingerprinter, is_real_literal
from darkmatter_jax.runtime.pytrees import pytree, static

# JAX remembers the trace of a loop body, a branch or a jitted function, unless this context has a new value.
_epoch, _epochs = jax.make_user_context(0), itertools.count(1)


def _needed_variables(jaxpr: Any, outputs: Sequence[Any]) -> dict[Any, None]:
    """The variables that the outputs depend on, in an order that only the operations decide."""
    needed = dict.fromkeys(atom for atom in outputs if isinstance(atom, Var))
    for equation in reversed(jaxpr.eqns):
        if not any(variable in needed for variable in equation.outvars):
            continue
        inputs = equation.invars
        if equation.primitive.name in ("jit", "scan"):
            # A jitted function or a loop over the whole sample takes every column, whichever it reads.
            inner = equation.params["jaxpr"].jaxpr
            read = _needed_variables(inner, inner.outvars)
            inputs = [outer for outer, variable in zip(inputs, inner.invars, strict=True) if variable in read]
        needed.update(dict.fromkeys(atom for atom in inputs if isinstance(atom, Var)))
    return needed


@functools.lru_cache(maxsize=256)
def _largest_bytes(jaxpr: Any) -> int:
    made = (variable.aval for equation in jaxpr.eqns for variable in equation.outvars)
    return max([8, *(8 * getattr(aval, "size", 0) for aval in made), *map(_largest_bytes, subjaxprs(jaxpr))])


def _factors(output: Any, equations: Sequence[Any]) -> list[Any]:
    """The (n, k) matrix and the (n, 1) column that were multiplied to make this output, or else the output."""
    for equation in equations:
        if equation.primitive.name == "mul" and equation.outvars[0] is output and output.aval.dtype == np.float64:
            shape, operands = output.aval.shape, sorted(equation.invars, key=lambda atom: -atom.aval.size)
            if len(shape) == 2 and [atom.aval.shape for atom in operands] == [shape, (shape[0], 1)]:
                return operands
    return [output]


class _Code:
    """The operations of a trace without the numbers that it read. Equal code shares one compilation."""

    def __init__(self, jaxpr: Any, inputs: Sequence[Any], key: Hashable) -> None:
        self._jaxpr, self._inputs, self._key, self._hash = jaxpr, inputs, key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, _Code) and self._key == other._key)

    @property
    def outputs(self) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
        """The shape and type of each output."""
        return [(atom.aval.shape, atom.aval.dtype) for atom in self._jaxpr.outvars]

    @property
    def largest_bytes(self) -> int:
        """The size of the largest array that the code makes."""
        return _largest_bytes(self._jaxpr)

    @property
    def calls_python(self) -> bool:
        """Whether some result comes from Python code at run time, which no trace can see into."""
        fingerprinter = Fingerprinter()
        fingerprinter.of_jaxpr(self._jaxpr, self._inputs)
        return not fingerprinter.features.isdisjoint({"pure_callback", "io_callback"})

    def run(self, values: Sequence[Any], scalars: Array, *, factored: bool = False) -> list[Any]:
        """The outputs. If ``factored``, each is a list: itself, or a matrix and a column whose product it is."""
        jaxpr, lifted = self._jaxpr, []

        def lift(atom: Any) -> Any:
            if not is_real_literal(atom):
                return atom
            lifted.append(Var(atom.aval))
            return lifted[-1]

        equations = [equation.replace(invars=list(map(lift, equation.invars))) for equation in jaxpr.eqns]
        outputs = list(map(lift, jaxpr.outvars))
        groups = [_factors(output, equations) if factored else [output] for output in outputs]
        outputs = [atom for group in groups for atom in group]
        given = dict(zip([*self._inputs, *lifted], [*values, *scalars], strict=True))
        inputs = [*jaxpr.constvars, *jaxpr.invars, *lifted]
        debug_info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
        whole = Jaxpr([], inputs, outputs, equations, jaxpr.effects, debug_info)
        filled = (given[atom] if atom in given else jnp.zeros(atom.aval.shape, atom.aval.dtype) for atom in inputs)
        results = iter(jaxpr_as_fun(ClosedJaxpr(whole, []))(*filled))
        return [[next(results) for _ in group] for group in groups] if factored else list(results)


@pytree
class Program:
    """A traced function from a list of arrays to a list of arrays, with all that it read as pytree leaves."""

    code: _Code = static()
    arrays: tuple[Any, ...]
    scalars: Any

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        return self.code.run([*arguments, *self.arrays], self.scalars)

    def factors(self, arguments: Sequence[Array]) -> list[list[Array]]:
        """Each output as a list of itself, or of a matrix and a column, as with instruments times a residual."""
        return self.code.run([*arguments, *self.arrays], self.scalars, factored=True)


def _real(shapes: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, np.float64) if isinstance(shape, tuple) else shape for shape in shapes]


def _derivative_key(code: _Code, inputs: Sequence[Any], count: int, scalars: np.ndarray) -> Hashable:
    """Custom derivative rules are closures that cannot be compared, so compare what they trace to."""

    def derivative(values: list[Array], scalars: Array) -> Any:
        return jax.jvp(lambda *head: code.run([*head, *values[count:]], scalars), values[:count], values[:count])

    shapes = [jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype) for variable in inputs]
    return Fingerprinter().of_option(jax.make_jaxpr(derivative)(shapes, scalars))


def trace(
    function: Callable[[list[Array], list[Array]], list[Array]],
    argument_shapes: Sequence[Any],
    data_shapes: Sequence[tuple[int, ...]] = (),
    load: Callable[[int], Any] = NotImplemented,
    *,
    differentiable: bool = True,
) -> Program:
    """Trace ``function(arguments, data)`` on arrays of these shapes, float64 unless typed, and bind its data.

    ``load(i)`` supplies data array i. It is called only for those that the outputs depend on.
    """
    shapes, count = (_real(argument_shapes), _real(data_shapes)), len(argument_shapes)

    def traced() -> tuple[Any, list[Any], Hashable, set[str]]:
        # The new lambda defeats JAX's cache of the outer trace.
        closed = jax.make_jaxpr(lambda arguments, data: function(arguments, data))(*shapes)
        jaxpr, fingerprinter = closed.jaxpr, Fingerprinter()
        columns = set(jaxpr.invars[count:])
        data = [variable for variable in _needed_variables(jaxpr, jaxpr.outvars) if variable in columns]
        inputs = [*jaxpr.invars[:count], *jaxpr.constvars, *data]
        return closed, inputs, fingerprinter.of_jaxpr(jaxpr, inputs, with_numbers=False), fingerprinter.features

    closed, inputs, key, features = traced()
    if "remembered" in features:
        # Slower, since every jax.numpy function is traced anew too, so it is kept for the functions that need it.
        with _epoch(next(_epochs)):
            closed, inputs, key, features = traced()

    jaxpr = closed.jaxpr
    atoms = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars]
    scalars = np.array([atom.val for atom in atoms if is_real_literal(atom)], dtype=float)  # pyright: ignore
    if differentiable and "custom_vjp_call" in features:
        raise TypeError(
            "The function uses jax.custom_vjp, perhaps through odeint, which has no forward derivative. "
            "Use jax.custom_jvp, or a solver with forward-mode derivatives."
        )
    if differentiable and "custom_jvp_call" in features:
        key = key, _derivative_key(_Code(jaxpr, inputs, key), inputs, count, scalars)
    positions = {variable: index for index, variable in enumerate(jaxpr.invars[count:])}
    arrays = (*closed.consts, *(load(positions[variable]) for variable in inputs if variable in positions))
    return Program(_Code(jaxpr, inputs, key), arrays, scalars)


def arguments_read(function: Callable[[list[Array]], Any], shapes: Sequence[tuple[int, ...]]) -> list[bool]:
    """Which of a list of float64 arrays the function's output depends on."""
    jaxpr = jax.make_jaxpr(lambda arguments: function(arguments))(_real(shapes)).jaxpr
    needed = _needed_variables(jaxpr, jaxpr.outvars)
    return [variable in needed for variable in jaxpr.invars]
