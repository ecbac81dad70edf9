"""Turn a user's function into a value that compiled code can take as an argument.

A ``jit`` keyed on the function itself would keep the old value of a global that the user has since changed.
So the function is traced afresh on every call. Compiled code is keyed on the operations in the trace, and the
numbers that it read become arguments: a changed value is seen, and neither it nor a new lambda compiles again.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Var, jaxpr_as_fun
from jaxtyping import ArrayLike, Float

from darkmatter_jax.runtime import jaxprs
from darkmatter_jax.runtime.compilation import compiled_with_static, forgetting_traces
from darkmatter_jax.runtime.fingerprints import Feature, Fingerprint, fingerprint, fingerprint_with_constants
from darkmatter_jax.runtime.guarding import guarded
from darkmatter_jax.runtime.pytrees import pytree, static

Shape = tuple[int, ...] | jax.ShapeDtypeStruct
"""The shape of a float64 array, or a shape with its type."""
Scalars = Float[Array | np.ndarray, " literals"]


@dataclasses.dataclass(frozen=True)
class Code:
    """The operations of a trace without the numbers that it read. Equal code shares one compilation."""

    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    inputs: Sequence[Var] = dataclasses.field(compare=False, repr=False)
    key: Fingerprint
    is_guarded: bool = False

    @property
    def outputs(self) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
        """The shape and type of each output."""
        shapes = jaxprs.stand_ins(self.jaxpr.outvars)
        return [(shape.shape, np.dtype(float) if self.is_guarded else shape.dtype) for shape in shapes]

    @property
    def largest_bytes(self) -> int:
        """The size of the largest array that the code makes."""
        return jaxprs.largest_bytes(self.jaxpr)

    @property
    def calls_python(self) -> bool:
        """Whether some result comes from Python code at run time, which no trace can see into."""
        return Feature.CALLBACK in self.key.features

    def run(self, values: Sequence[Any], scalars: Scalars, factored: bool = False) -> list[list[Array]]:
        """Each output as a list: of itself or, if ``factored``, of a matrix and a column whose product it is."""
        jaxpr = self.jaxpr
        lifted = []

        def lift(atom: Any) -> Any:
            if not jaxprs.is_real_literal(atom):
                return atom
            lifted.append(Var(atom.aval))
            return lifted[-1]

        equations = [equation.replace(invars=list(map(lift, equation.invars))) for equation in jaxpr.eqns]
        outputs = list(map(lift, jaxpr.outvars))
        groups = [jaxprs.factors(output, equations) if factored else [output] for output in outputs]
        outputs = [atom for group in groups for atom in group]
        inputs: list[Any] = [*jaxpr.invars, *lifted]
        whole = jaxprs.part(jaxpr, inputs, outputs, equations)

        def evaluate(arrays: Sequence[Any]) -> list[Array]:
            given = dict(zip([*self.inputs, *lifted], [*arrays[:-1], *arrays[-1]], strict=True))
            filled = (given[atom] if atom in given else jnp.zeros(atom.aval.shape, atom.aval.dtype) for atom in inputs)
            return jaxpr_as_fun(whole)(*filled)

        arrays = [*values, scalars]
        results = iter(guarded(evaluate, arrays) if self.is_guarded else evaluate(arrays))
        return [[next(results) for _ in group] for group in groups]


# Guarding is slow to trace, and an estimator evaluates its moments in many places. This traces it once.
_run_once = compiled_with_static(0, 3)(Code.run)


@pytree
class Program:
    """A traced function from a list of arrays to a list of arrays, with all that it read as pytree leaves."""

    code: Code = static()
    arrays: tuple[ArrayLike, ...]
    scalars: Scalars

    def _run(self, arguments: Sequence[Array], factored: bool) -> list[list[Array]]:
        run = _run_once if self.code.is_guarded else Code.run
        return run(self.code, [*arguments, *self.arrays], self.scalars, factored)

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        return [output for (output,) in self._run(arguments, False)]

    def factors(self, arguments: Sequence[Array]) -> list[list[Array]]:
        """Each output as a list of itself, or of a matrix and a column, as with instruments times a residual."""
        return self._run(arguments, True)


def _typed(shapes: Sequence[Shape]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, np.float64) if isinstance(shape, tuple) else shape for shape in shapes]


def _derivative_key(code: Code, count: int, scalars: Scalars) -> Fingerprint:
    """Custom derivative rules are closures that cannot be compared, so compare what they trace to."""
    shapes = jaxprs.stand_ins(code.inputs)

    def derivative(values: list[Array], scalars: Array) -> Any:
        moving = {at: values[at] for at in range(count) if jnp.issubdtype(shapes[at].dtype, jnp.floating)}
        held = dict(enumerate(values))
        return jax.jvp(lambda moved: code.run(list((held | moved).values()), scalars), [moving], [moving])

    return fingerprint_with_constants(jax.make_jaxpr(derivative)(shapes, scalars))


def trace(
    function: Callable[[list[Array], list[Array]], list[Array]],
    argument_shapes: Sequence[Shape],
    data_shapes: Sequence[Shape] = (),
    load: Callable[[int], ArrayLike] = NotImplemented,
    *,
    differentiable: bool = True,
) -> Program:
    """Trace ``function(arguments, data)`` on arrays of these shapes, and bind its data.

    ``load(i)`` supplies data array i. It is called only for those that the outputs depend on. A ``differentiable``
    program that holds a solver has derivatives in every mode, and gives NaN where the solver would raise.
    """
    count = len(argument_shapes)

    def attempt(*, is_last: bool) -> tuple[Code, Sequence[Any], list[int], Scalars] | None:
        # The new lambda defeats JAX's cache of the outer trace.
        traced = jax.make_jaxpr(lambda *arrays: function(*arrays))(_typed(argument_shapes), _typed(data_shapes))
        leading = [*traced.invars[:count], *traced.constvars]
        columns = {variable: position for position, variable in enumerate(traced.invars[count:])}
        # Compiled code outlives the call, so its key must not hold on to the arrays that the function read.
        jaxpr = jaxprs.part(traced, [*leading, *columns], traced.outvars, traced.eqns)
        data = [variable for variable in jaxprs.needed_variables(jaxpr, jaxpr.outvars) if variable in columns]
        inputs = [*leading, *data]
        key = fingerprint(jaxpr, inputs, with_numbers=False)
        if Feature.REMEMBERED in key.features and not is_last:
            return None
        atoms: list[Any] = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars]
        scalars = np.array([atom.val for atom in atoms if jaxprs.is_real_literal(atom)], dtype=float)
        if differentiable and Feature.REVERSE_RULE in key.features:
            raise TypeError(
                "The function uses jax.custom_vjp, perhaps through odeint, which has no forward derivative. "
                "Use jax.custom_jvp, or a solver with forward-mode derivatives."
            )
        if differentiable and Feature.FORWARD_RULE in key.features:
            key += _derivative_key(Code(jaxpr, inputs, key), count, scalars)
        if Feature.REMEMBERED in key.features and not is_last:
            return None
        is_guarded = differentiable and not key.features.isdisjoint({Feature.OPEN_LOOP, Feature.CHECK})
        return Code(jaxpr, inputs, key, is_guarded), traced.consts, [columns[variable] for variable in data], scalars

    found = attempt(is_last=False)
    while found is None:
        # Slower, since every jax.numpy function is traced anew too, so it is kept for the functions that need it.
        with forgetting_traces():
            found = attempt(is_last=True)
    code, constants, positions, scalars = found
    return Program(code, (*constants, *map(load, positions)), scalars)


def arguments_read(function: Callable[[list[Array]], Any], shapes: Sequence[Shape]) -> list[bool]:
    """Which of a list of arrays the function's output depends on."""
    jaxpr = jax.make_jaxpr(lambda arguments: function(arguments))(_typed(shapes))
    needed = jaxprs.needed_variables(jaxpr, jaxpr.outvars)
    return [variable in needed for variable in jaxpr.invars]
