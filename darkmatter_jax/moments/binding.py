"""Bind a moment function to its parameters and data, as one value that compiled code can take."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.inputs.advice import call_with_advice
from darkmatter_jax.inputs.arrays import first_bad_entry
from darkmatter_jax.inputs.checks import listing, require_64_bit, require_rows
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Layout, Params, element_names, flatten
from darkmatter_jax.inputs.size import require_size
from darkmatter_jax.moments.model import Model, Moments, as_blocks
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.runtime.tracing import Program, trace
from darkmatter_jax.status import is_traced, nan_unless

_Description = tuple[tuple[str, ...], int, int]


@dataclasses.dataclass(frozen=True)
class Signature:
    """The names and sizes of a problem. Free parameters are the baseline's θ, then the nuisance parameters ψ."""

    layout: Layout
    theta: tuple[int, ...]
    nuisance: tuple[int, ...]
    moment_names: tuple[str, ...] = ()
    baseline_moments: int = 0
    rows: int = 0

    @property
    def free(self) -> tuple[int, ...]:
        return self.theta + self.nuisance

    @property
    def free_names(self) -> tuple[str, ...]:
        return tuple(self.layout.names[position] for position in self.free)

    def with_nuisance(self, names: Iterable[Any]) -> "Signature":
        """The same free parameters, with those named as nuisance."""
        named, free = self.layout.positions(names), sorted(self.free)
        theta, nuisance = (tuple(at for at in free if (at in named) == role) for role in (False, True))
        return dataclasses.replace(self, theta=theta, nuisance=nuisance)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, len(self.moment_names)

    @property
    def matrix_bytes(self) -> int:
        return 8 * self.rows * len(self.moment_names)


@pytree
class BoundMoments:
    """The moment matrix as a function of the free parameters, with time on the last axis: (k, n)."""

    signature: Signature = static()
    program: Program
    values: Any  # every parameter, fixed ones included
    data_is_finite: Array | None

    @property
    def point(self) -> Array:
        """The free parameters at their given values."""
        return self.values[np.array(self.signature.free, dtype=int)]

    def arguments(self, free: Array) -> list[Array]:
        """One array per parameter, with the free ones at these values."""
        return self.signature.layout.leaves(self.values, free, self.signature.free)

    def at(self, values: Any) -> "BoundMoments":
        """The same moments and data at other values of every parameter."""
        return BoundMoments(self.signature, self.program, values, self.data_is_finite)

    def _joined(self, parts: list[Array]) -> Array:
        joined = jnp.concatenate(parts, dtype=float)
        return joined if self.data_is_finite is None else nan_unless(self.data_is_finite, joined)

    def __call__(self, free: Array) -> Array:
        return self._joined([block.reshape(len(block), -1).T for block in self.program(self.arguments(free))])

    def mean(self, free: Array, weights: Any = None, of: Callable[[Array], Array] = lambda factor: factor) -> Array:
        """The moments' mean, or their sum under these weights, with ``of`` applied to each factor.

        Instruments times a residual sum as one product, so neither their matrix nor its derivatives are ever formed.
        """
        rows, sums = self.signature.rows, []
        weights = jnp.broadcast_to(1 / rows if weights is None else weights, (rows,))
        for matrix, *column in self.program.factors(self.arguments(free)):
            row_weights = weights * of(column[0][:, 0]) if column else weights
            sums.append(row_weights @ of(matrix.reshape(rows, -1).astype(float)))
        return self._joined(sums)


@compiled
def evaluate(moments: BoundMoments) -> Array:
    """The (k, n) moment matrix at the given parameters."""
    return moments(moments.point)


def _checked_block(name: Any, block: Any, sample_rows: int) -> Any:
    if not hasattr(block, "shape") or np.dtype(block.dtype).kind not in "biuf":
        raise TypeError(
            f"A moment function returns a real (n, k) array or a dict of named (n,) arrays, but {name!r} is "
            f"{f'of type {block.dtype}' if hasattr(block, 'dtype') else f'a {type(block).__name__}'}. "
            "Return a dict, or combine columns with jnp.stack(columns, axis=1)."
        )
    if block.ndim > 2:
        raise ValueError(f"Moment {name!r} has shape {block.shape}. Reshape it to (n, k), with one row per period.")
    if block.ndim == 0 or (len(block) == 1 and sample_rows > 1):
        raise _averaged(name, block.shape)
    return block


def _averaged(name: Any, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"Moment {name!r} has shape {shape}, so it seems to be averaged already. Return one row per period, as an "
        "(n, k) array or a dict of (n,) arrays: the covariance is estimated from the rows."
    )


def _describe(parts: tuple[dict[Any, Any], ...], sample_rows: int, free: int) -> _Description:
    """The moments' names, how many belong to the first part, and the number of rows."""
    shapes = [[_checked_block(name, block, sample_rows).shape for name, block in part.items()] for part in parts]
    counts = [sum(math.prod(shape[1:]) for shape in part) for part in shapes]
    rows = max((shape[0] for part in shapes for shape in part), default=0)
    require_size(rows=rows, moments=sum(counts), free=free, restrictions=sum(counts[1:]))
    names, lengths = [], {}
    for part, title in zip(parts, ("baseline", "restrictions") if len(parts) == 2 else ("moments",), strict=True):
        for name, block in part.items():
            lengths[name] = len(block)
            if name == title and block.ndim == 1 and 2 * len(block) <= sample_rows:
                raise _averaged(name, block.shape)
        names.append([element for name, block in part.items() for element in element_names(name, block.shape[1:])])
        if not names[-1]:
            raise ValueError(f"The {title} function returned no moments. Return at least one.")
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"The moments have different numbers of rows: {lengths}. Give each one row per period, and trim all to "
            "the same periods if some use lags."
        )
    return tuple(name for part in names for name in part), len(names[0]), max(lengths.values())


def _reads_column(moments: BoundMoments, matrix: Any, column: tuple[int, ...]) -> bool:
    """Whether blanking one column of a data matrix changes the moments."""
    if is_traced(moments):
        return False

    def given(replacement: np.ndarray) -> np.ndarray:
        with jax.ensure_compile_time_eval():
            return np.asarray(evaluate(jax.tree.map(lambda leaf: replacement if leaf is matrix else leaf, moments)))

    filled = np.where(np.isfinite(matrix), matrix, 1.0)
    blanked = filled.copy()
    blanked[:, *column] = np.nan
    return not np.array_equal(given(filled), given(blanked), equal_nan=True)


def _trace(moments: Moments, layout: Layout, sample: Sample, free: int) -> tuple[Program, _Description]:
    described = []

    def blocks(leaves: list[Array], arrays: list[Array]) -> list[Array]:
        arguments = layout.structure(leaves), sample.assemble(arrays)
        parts = (
            moments.parts(*arguments) if isinstance(moments, Model) else (as_blocks(moments(*arguments), "moments"),)
        )
        described.append(_describe(parts, sample.rows, free))
        return [block for part in parts for block in part.values()]

    program = call_with_advice(lambda: trace(blocks, layout.shapes, sample.shapes, sample.load), layout, sample)
    return program, described[-1]


def bind(
    moments: Moments, params: Params, data: Any, *, batched: bool = False, fixed: Iterable[Any] = ()
) -> tuple[BoundMoments, Sample]:
    """Trace a moment function or ``Model`` as it is now, and check its parameters, shape and the data it reads."""
    require_64_bit()
    if not callable(moments):
        raise TypeError(f"The moments must be a function of (params, data), but are a {type(moments).__name__}.")
    layout, values = flatten(params, batched=batched)
    known = layout.positions(moments.fixed) if isinstance(moments, Model) else ()
    nuisance = moments.nuisance if isinstance(moments, Model) else ()
    if both := [layout.names[position] for position in layout.positions(nuisance) if position in known]:
        raise ValueError(f"{listing(both)} cannot be both nuisance and fixed. Choose one.")
    known += layout.positions(fixed)
    free = tuple(sorted(set(range(len(layout.names))) - set(known)))
    require_size(free=len(free))
    sample = Sample(data)
    program, described = _trace(moments, layout, sample, len(free))
    signature = Signature(layout, free, (), *described).with_nuisance(nuisance)
    require_rows(signature.rows, len(signature.moment_names), least=len(signature.moment_names) + 1)

    def reads(matrix: Any, column: tuple[int, ...]) -> bool:
        return _reads_column(BoundMoments(signature, program, values[0] if batched else values, None), matrix, column)

    return BoundMoments(signature, program, values, sample.require_finite(reads)), sample


def require_finite_moments(moments: BoundMoments, sample: Sample, where: str = "these parameters") -> np.ndarray:
    """The (n, k) moment matrix, or an error that names its first entry that is not finite."""
    matrix = np.asarray(evaluate(moments)).T
    if bad := first_bad_entry(matrix):
        (row, column), problem = bad
        raise ValueError(
            f"Moment {moments.signature.moment_names[column]!r} has {problem} in "
            f"{sample.describe_row(row, len(matrix))} at {where}. Look for a logarithm, root or power of a "
            "negative number, a division by zero or an overflow."
        )
    return matrix
