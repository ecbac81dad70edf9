"""The compiled work of a sweep: any run of consecutive lanes, from one compilation.

Lane i is replication i // cells of cell i % cells. So more replications only add lanes at the end.
"""

import functools
import hashlib
import json
import math
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.inputs.advice import call_with_advice
from darkmatter_jax.inputs.parameters import Layout
from darkmatter_jax.report import Printable
from darkmatter_jax.runtime.batching import chunk_size
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.pytrees import content
from darkmatter_jax.runtime.randomness import USE_THE_KEY, hold_same_numbers, reads_key
from darkmatter_jax.runtime.tracing import Program, trace
from darkmatter_jax.sweeps.grid import Grid

_CAPACITY_BYTES = 2**21


def _tidy(node: Any, position: Callable[[Any], int]) -> Any:
    """The output as plain dicts and lists of leaf positions, with each result object reduced to its main fields."""
    node = node.tidy() if isinstance(node, Printable) else node
    node = node._asdict() if hasattr(node, "_asdict") else node
    if isinstance(node, Mapping):
        return {str(name): _tidy(child, position) for name, child in node.items() if child is not None}
    if jax.tree_util.all_leaves([node]):
        return position(node)
    children = node if isinstance(node, list | tuple) else jax.tree.leaves(node)
    return [_tidy(child, position) for child in children if child is not None]


def _lanes(
    program: Program, key: Array, grid: Grid, common: Array, start: int, count: int, width: int, capacity: int
) -> list[Array]:
    def lane(index: Array) -> list[Array]:
        replication, cell = jnp.divmod(start + jnp.minimum(index, count - 1), grid.cells)
        lane_key = jax.random.fold_in(jax.random.fold_in(key, jnp.where(common, 0, cell)), replication)
        return program([jax.random.key_data(lane_key), *grid.point(cell).values()])

    def advance(step: Array, outputs: list[Array]) -> list[Array]:
        first = step * width
        chunk = jax.vmap(lane)(first + jnp.arange(width)) if width > 1 else [leaf[None] for leaf in lane(first)]
        return [lax.dynamic_update_slice_in_dim(*pair, first, 0) for pair in zip(outputs, chunk, strict=True)]

    empty = [jnp.zeros((capacity, *shape), dtype) for shape, dtype in program.code.outputs]
    # The number of steps is a value and not a shape, so tasks of any length share this program.
    return lax.fori_loop(0, (count + width - 1) // width, advance, empty)


_run_lanes = compiled(_lanes, static=(6, 7), one_core=True)


def _sha256(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else content(part))
    return digest.hexdigest()


@functools.lru_cache(maxsize=8)
def _operations_digest(structure: Any, leaves: tuple[Any, ...]) -> str:
    """The lowered program has no names, addresses or line numbers, so it is the same in every process."""
    run = jax.jit(lambda *leaves: Program.__call__(*jax.tree.unflatten(structure, leaves)))
    return _sha256(run.lower(*leaves).as_text())


class Kernel:
    """A user's function, traced afresh, with its key and grid."""

    structure: Any  # of the function's output
    layout: Any  # the same, tidied

    def __init__(
        self, fn: Callable[[Array, dict[str, Any]], Any], grid: Grid, key: Array, common: bool, most_lanes: int | None
    ) -> None:
        self.grid, self.key, self.common = grid, key, common
        arguments = [jax.random.key_data(key), *(column[0] for column in grid.columns)]
        self._arguments = [jax.ShapeDtypeStruct(argument.shape, argument.dtype) for argument in arguments]

        def outputs(arguments: list[Array], _: list[Array]) -> list[Array]:
            point = dict(zip(grid.names, arguments[1:], strict=True))
            output = fn(jax.random.wrap_key_data(arguments[0], impl=jax.random.key_impl(key)), point)
            leaves, self.structure = jax.tree.flatten(output)
            if not leaves:
                raise ValueError("The function returned nothing. Return arrays, dicts of them, or result objects.")
            positions = {id(leaf): position for position, leaf in enumerate(leaves)}

            def position(leaf: Any) -> int:
                if positions.setdefault(id(leaf), len(leaves)) == len(leaves):
                    leaves.append(leaf)
                return positions[id(leaf)]

            self.layout = _tidy(output, position)
            arrays = [jnp.asarray(leaf) for leaf in leaves]
            if odd := [array.dtype for array in arrays if getattr(array.dtype, "kind", "V") not in "biufc"]:
                raise TypeError(f"The function returned an array of type {odd[0]}. Convert it to ordinary numbers.")
            return arrays

        names = Layout(grid.names, ((),) * len(grid.names))
        self.program = call_with_advice(lambda: trace(outputs, self._arguments, differentiable=False), names)
        self.outputs = self.program.code.outputs
        self.lane_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.outputs)
        self.width = min(chunk_size(self.program.code.largest_bytes), most_lanes or sys.maxsize)
        self.capacity = self.width * -(
            -(most_lanes or max(_CAPACITY_BYTES // max(self.lane_bytes, 8), 1)) // self.width
        )
        self._placed: dict[Any, Any] = {}

    def require_random(self, again: "Kernel") -> None:
        """Refuse a function whose replications would repeat some or all of their random numbers."""
        point = list(self.grid.point(0).values())
        if not reads_key(lambda key: self.program([jax.random.key_data(key), *point]), self.key):
            raise ValueError(
                f"The function's output does not depend on its key, so all replications would be equal. {USE_THE_KEY} "
                "If nothing is random, leave `replications` at 1."
            )
        if not hold_same_numbers(self.program, again.program):
            raise ValueError(
                "The function reads numbers that change from call to call and do not come from its key, as NumPy's "
                f"random numbers do. They would be the same in every replication. {USE_THE_KEY} Make any that should "
                "stay the same outside the function."
            )

    @functools.cached_property
    def identity(self) -> dict[str, str]:
        """Digests of all that decides the results."""
        leaves, structure = jax.tree.flatten((self.program, self._arguments))
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        return {
            "key": _sha256(self.key, str(jax.random.key_impl(self.key)), str(self.common)),
            "grid": _sha256(json.dumps(self.grid.to_dict())),
            "function": _sha256(
                _operations_digest(structure, shapes),
                json.dumps(self.layout, sort_keys=True),
                *jax.tree.leaves(self.program),
            ),
        }

    def run(self, start: int, stop: int, device: Any) -> tuple[list[np.ndarray], float]:
        """The outputs of these lanes, and the seconds that they took."""
        began = time.perf_counter()
        if device not in self._placed:
            self._placed[device] = jax.device_put((self.program, self.key, self.grid, self.common), device)
        program, key, grid, common = self._placed[device]
        outputs = _run_lanes(program, key, grid, common, start, stop - start, self.width, self.capacity)
        return [np.asarray(output)[: stop - start] for output in outputs], time.perf_counter() - began
