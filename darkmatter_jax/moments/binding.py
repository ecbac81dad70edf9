"""Bind a moment function to its parameters and data, as one value that compiled code can take."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.inputs.advice import call_with_advice
from darkmatter_jax.inputs.arrays import first_bad_entry
from darkmatter_jax.inputs.checks import require_rows
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Layout, Params, Values, element_names
from darkmatter_jax.inputs.size import require_size
from darkmatter_jax.moments.model import Model, Moments, as_blocks
from darkmatter_jax.moments.roles import Signature, assign_roles
from darkmatter_jax.moments.source import Parametrised, SourceModel
from darkmatter_jax.runtime.batching import map_in_chunks
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.pytrees import pytree
from darkmatter_jax.runtime.roughness import roughness
from darkmatter_jax.runtime.tracing import Program, trace
from darkmatter_jax.shapes import Flag, Jacobian, Mean, Point, RowWeights, Series
from darkmatter_jax.status import is_traced, nan_unless

_Description = tuple[tuple[str, ...], int, int]
# A mean this small beside its terms is rounding error, which rescaling would pass off as information.
_CANCELLED = 1e-13


@jax.custom_jvp
def _magnitude(values: Array) -> Array:
    """Absolute values whose derivatives are absolute too, so that nothing cancels in a sum of them."""
    return jnp.abs(values)


_magnitude.defjvp(lambda values, changes: (jnp.abs(*values), jnp.abs(*changes)))


@pytree
class BoundMoments(Parametrised):
    """The moment matrix as a function of the free parameters, with time on the last axis."""

    program: Program
    data_is_finite: Flag | None

    def _joined(self, parts: list[Array]) -> Array:
        joined = jnp.concatenate(parts, dtype=float)
        return joined if self.data_is_finite is None else nan_unless(self.data_is_finite, joined)

    def __call__(self, point: Point) -> Series:
        return self._joined([block.reshape(len(block), -1).T for block in self.program(self.arguments(point))])

    def mean(self, point: Point, shares: RowWeights | float, of: Callable[[Array], Array] = lambda each: each) -> Mean:
        """The moments' sum under these weights, with ``of`` applied to each factor.

        Instruments times a residual sum as one product, so neither their matrix nor its derivatives are ever formed.
        """
        rows = self.signature.rows
        weights = jnp.broadcast_to(shares, (rows,))
        sums = []
        for matrix, *column in self.program.factors(self.arguments(point)):
            row_weights = weights * of(column[0][:, 0]) if column else weights
            sums.append(row_weights @ of(matrix.reshape(rows, -1).astype(float)))
        return self._joined(sums)

    def jacobian(self, point: Point, shares: RowWeights | float) -> Jacobian:
        """The derivative of that sum, a few parameters at a time if the sample is large."""
        still, still_point, still_shares = lax.stop_gradient((self, point, jnp.abs(shares)))

        def column(direction: Point) -> Mean:
            mean = jax.jvp(lambda point: self.mean(point, shares), [point], [direction])[1]
            size = jax.jvp(lambda point: still.mean(point, still_shares, _magnitude), [still_point], [direction])[1]
            return mean - lax.stop_gradient(jnp.where(jnp.abs(mean) < _CANCELLED * size, mean, 0))

        return map_in_chunks(column, jnp.eye(len(point)), self.directions_at_once).T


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


@compiled
def _ignores_missing_entries(moments: BoundMoments) -> Flag:
    """Whether the moments stay the same when each missing entry of a data matrix is filled in two different ways."""
    moments = lax.stop_gradient(moments)
    matrices = [array for array in moments.program.arrays if _is_real_matrix(array)]

    def filled(filler: Array) -> Series:
        def fill(leaf: Any) -> Any:
            return jnp.where(jnp.isfinite(leaf), leaf, filler) if any(leaf is each for each in matrices) else leaf

        return jax.tree.map(fill, moments)(moments.point)

    def agree() -> Flag:
        return jnp.array_equal(*lax.map(filled, jnp.array([-1e30, 1e30])), equal_nan=True)

    return lax.cond(jnp.array([jnp.isfinite(matrix).all() for matrix in matrices]).all(), lambda: True, agree)


def _is_real_matrix(array: Any) -> bool:
    return array.ndim > 1 and array.dtype == np.float64


def _could_hide_missing_entries(moments: BoundMoments, sample: Sample) -> bool:
    """Whether the code compares entries of a traced matrix, which would turn a missing one into a number."""
    arrays = list(moments.program.arrays)
    traced = [data for data in sample.loaded.values() if is_traced(data) and data.ndim > 1]
    slots = [slot for slot, array in enumerate(arrays) if any(array is data for data in traced)]

    def outputs(matrices: list[Array]) -> list[Array]:
        replaced = tuple((dict(enumerate(arrays)) | dict(zip(slots, matrices, strict=True))).values())
        return dataclasses.replace(moments.program, arrays=replaced)(moments.arguments(moments.point))

    return bool(slots) and any(found.steps for found in roughness(outputs, [arrays[slot] for slot in slots]))


def bind_roles(moments: Moments, signature: Signature, values: Values, data: Any) -> tuple[BoundMoments, Sample]:
    """Trace a moment function or ``Model`` as it is now, and check its shape and the data that it reads."""
    if isinstance(moments, SourceModel):
        raise TypeError("This needs moments with one row per period, which this model lacks. Use dm.gmm.")
    if not callable(moments):
        raise TypeError(f"The moments must be a function of (params, data), but are a {type(moments).__name__}.")
    sample = Sample(data)
    program, described = _trace(moments, signature.layout, sample, len(signature.free))
    signature = signature.with_moments(*described)
    require_rows(*signature.shape, least=len(signature.moment_names) + 1)

    first = BoundMoments(signature, values[0] if values.ndim > 1 else values, program, None)
    is_finite = sample.require_finite(functools.partial(_reads_column, first))
    if _could_hide_missing_entries(first, sample):
        is_finite = _ignores_missing_entries(first) & (True if is_finite is None else is_finite)
    return BoundMoments(signature, values, program, is_finite), sample


def bind(moments: Moments, params: Params, data: Any, *, batched: bool = False) -> tuple[BoundMoments, Sample]:
    """As ``bind_roles``, with the roles that the model and the parameters give."""
    return bind_roles(moments, *assign_roles(moments, params, batched=batched), data)


def require_finite_moments(moments: BoundMoments, sample: Sample, where: str = "these parameters") -> np.ndarray:
    """The (n, k) moment matrix, or an error that names its first entry that is not finite."""
    matrix = np.asarray(evaluate(moments)).T
    if bad := first_bad_entry(matrix):
        (row, column), problem = bad
        raise ValueError(
            f"Moment {moments.signature.moment_names[column]!r} has {problem} in "
            f"{sample.describe_row(row, len(matrix))} at {where}. Look for a logarithm, root or power of a "
            "negative number, a division by zero, an overflow, or a solver that failed."
        )
    return matrix
