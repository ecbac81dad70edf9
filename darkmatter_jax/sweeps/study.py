"""A user's function, traced for each section of its grid, with all else that decides a sweep's results.

Nothing here depends on a device, so every machine that traces a study finds the same identity.
"""

import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.inputs.advice import call_with_advice
from darkmatter_jax.inputs.parameters import Layout
from darkmatter_jax.runtime.pytrees import content
from darkmatter_jax.runtime.randomness import USE_THE_KEY, hold_same_numbers, reads_key
from darkmatter_jax.runtime.tracing import Program, trace
from darkmatter_jax.sweeps.checkpoint import digest
from darkmatter_jax.sweeps.grid import Grid, Section
from darkmatter_jax.sweeps.trees import Outline, outline

Function = Callable[[Array, dict[str, Any]], Any]
Output = tuple[tuple[int, ...], np.dtype[Any]]
"""The shape and type of one array in a run's output."""

# Beyond this, integers that cannot be traced are more likely a mistake than sample sizes.
_MOST_SECTIONS = 100
_MOST_ATTEMPTS = 32


class Variant(NamedTuple):
    """The function in one section of the grid."""

    section: Section
    program: Program  # of the key's bits and the cell's values
    outline: Outline


def _sha256(*parts: Any) -> str:
    found = hashlib.sha256()
    for part in parts:
        found.update(part.encode() if isinstance(part, str) else content(part))
    return found.hexdigest()


@functools.lru_cache(maxsize=32)
def _operations_digest(structure: Any, leaves: tuple[Any, ...]) -> str:
    """The program as lowered for a CPU has no names, addresses or line numbers, so it is the same in every process."""
    run = jax.jit(lambda *leaves: Program.__call__(*jax.tree.unflatten(structure, leaves)))
    return _sha256(run.trace(*leaves).lower(lowering_platforms=("cpu",)).as_text())


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


class Study:
    """A function with its grid and key.

    Attributes:
        outputs: The arrays that hold the results. Variants share those of one shape and type.
    """

    def __init__(self, fn: Function, grid: Grid, key: Array, common: bool) -> None:
        self.fn = fn
        self.grid = grid
        self.key = key
        self.common = common
        self.traced_grid = grid.for_compiled_code()
        self.arguments = _shapes([jax.random.key_data(key), *self.traced_grid.point(0).values()])
        self.outputs: list[Output] = []
        self.variants = [self._trace(section) for section in grid.sections()]

    def __reduce__(self) -> tuple[Any, ...]:
        return Study, (self.fn, self.grid, self.key, self.common)

    def _trace(self, section: Section) -> Variant:
        outlines = []

        def outputs(arguments: list[Array], _: list[Array]) -> list[Array]:
            key = jax.random.wrap_key_data(arguments[0], impl=jax.random.key_impl(self.key))
            point = dict(zip(self.grid.names, arguments[1:], strict=True)) | section.values
            leaves, found = outline(self.fn(key, point))
            outlines.append(found)
            if not leaves:
                raise ValueError("The function returned nothing. Return arrays, dicts of them, or result objects.")
            arrays = [jnp.asarray(leaf) for leaf in leaves]
            if odd := [array.dtype for array in arrays if getattr(array.dtype, "kind", "V") not in "biufc"]:
                raise TypeError(f"The function returned an array of type {odd[0]}. Convert it to ordinary numbers.")
            return arrays

        names = Layout(self.grid.names, ((),) * len(self.grid.names))
        with _noting(section):
            program = call_with_advice(lambda: trace(outputs, self.arguments, differentiable=False), names)
        return Variant(section, program, outlines[-1].moved(self._place(program.code.outputs)))

    def _place(self, outputs: list[Output]) -> list[int]:
        """A position of its own among the study's arrays for each of a variant's."""
        unused = list(range(len(self.outputs)))
        positions = []
        for output in outputs:
            position = next((position for position in unused if self.outputs[position] == output), len(self.outputs))
            if position in unused:
                unused.remove(position)
            else:
                self.outputs.append(output)
            positions.append(position)
        return positions

    @property
    def calls_python(self) -> bool:
        """Whether some result comes from Python code at run time, which the identity cannot see into."""
        return any(variant.program.code.calls_python for variant in self.variants)

    @functools.cached_property
    def identity(self) -> dict[str, str]:
        """Digests of all that decides the results."""
        function = []
        for _, program, found in self.variants:
            leaves, structure = jax.tree.flatten(_shapes((program, self.arguments)))
            function.append(_operations_digest(structure, tuple(leaves)))
            function += json.dumps(found.layout, sort_keys=True), *jax.tree.leaves(program)
        return {
            "key": _sha256(self.key, str(jax.random.key_impl(self.key)), str(self.common)),
            "grid": digest(self.grid.to_dict(), sort_keys=False),
            "function": _sha256(*function),
        }

    def require_random(self) -> None:
        """Refuse a function whose replications would repeat some or all of their random numbers."""
        point = list(self.traced_grid.point(0).values())

        def at(program: Program, key: Array) -> list[Array]:
            return program([jax.random.key_data(key), *point])

        # One section may be an exact benchmark for the others.
        if not any(reads_key(functools.partial(at, variant.program), self.key) for variant in self.variants):
            raise ValueError(
                f"The function's output does not depend on its key, so all replications would be equal. {USE_THE_KEY} "
                "If nothing is random, leave `replications` at 1."
            )
        if not all(hold_same_numbers(program, self._trace(section).program) for section, program, _ in self.variants):
            raise ValueError(
                "The function reads numbers that change from call to call and do not come from its key, as NumPy's "
                f"random numbers do. They would be the same in every replication. {USE_THE_KEY} Make any that should "
                "stay the same outside the function."
            )


@contextlib.contextmanager
def _noting(section: Section) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if section.values:
            error.add_note(f"This happened where the grid has {section.values}.")
        raise


def study_of(fn: Function, grid: Grid, key: Array, common: bool) -> Study:
    """The study with the fewest static axes: those of text, and those of integers that the function cannot trace."""
    whole = [name for name, column in grid.static_columns.items() if column.dtype != object]
    subsets = (subset for size in range(len(whole)) for subset in itertools.combinations(whole, size))
    failure = Exception()
    for kept in [*itertools.islice(subsets, _MOST_ATTEMPTS), whole]:
        candidate = grid.tracing([name for name in whole if name not in kept])
        if not kept or len(candidate.sections()) <= _MOST_SECTIONS:
            try:
                return Study(fn, candidate, key, common)
            except Exception as error:  # a traced value can fail in any way, in any package
                failure = error
    if isinstance(failure, TypeError):
        failure.add_note(
            f"An axis can set a shape or choose a branch if it holds integers or text, in up to {_MOST_SECTIONS} "
            "combinations. An axis of floats is always traced."
        )
    raise failure
