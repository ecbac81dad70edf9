"""Bind a moment function to its parameters and data, as one value that compiled code can take."""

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
from darkmatter_jax.inputs.checks import require, require_rows
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Layout, Params, Values
from darkmatter_jax.inputs.size import require_size
from darkmatter_jax.moments.missing import compares, filled, ignores_missing, slots_of, unaffected
from darkmatter_jax.moments.model import Model, Moments, as_blocks, on_priced_rows
from darkmatter_jax.moments.roles import Signature, assign_roles
from darkmatter_jax.moments.source import Parametrised, SourceModel
from darkmatter_jax.report.columns import element_names
from darkmatter_jax.runtime.batching import map_in_chunks
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.pytrees import pytree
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


def _trace(moments: Moments, signature: Signature, sample: Sample, probe: Any) -> tuple[Program, Signature]:
    """The program and its signature. A ``probe`` fills the missing values of a model whose prices start late."""
    layout = signature.layout
    described = []
    unpriced = None if probe is None else _unpriced_rows(moments, layout, sample)

    def blocks(leaves: list[Array], arrays: list[Array]) -> list[Array]:
        params = layout.structure(leaves)
        data = sample.assemble(arrays if probe is None else [filled(array, arrays[-1]) for array in arrays])
        parts = (
            moments.parts(params, data)
            if isinstance(moments, Model)
            else (as_blocks(moments(params, data), "moments"),)
        )
        described.append(_describe(parts, sample.rows, len(signature.free)))
        if isinstance(moments, Model) and moments.restriction_rows is not None:
            # A second set of baseline moments needs enough rows for its own covariance.
            apart = unpriced is None or unpriced > 3 * described[-1][1] + 1
            parts = on_priced_rows(parts[0], parts[-1], moments.restriction_rows(sample.assemble(arrays)), apart=apart)
            described.append(_describe(parts, sample.rows, len(signature.free)))
        return [block for part in parts for block in part.values()]

    def load(position: int) -> Any:
        return sample.load(position) if position < len(sample.shapes) else probe

    shapes = sample.shapes if probe is None else [*sample.shapes, probe.shape]
    program = call_with_advice(lambda: trace(blocks, layout.shapes, shapes, load), layout, sample)
    return program, signature.with_moments(*described[-1])


def _unpriced_rows(model: Any, layout: Layout, sample: Sample) -> int | None:
    """How many rows lack prices, or None if the data that say so are traced."""

    def marks(_: list[Array], arrays: list[Array]) -> list[Array]:
        return [jnp.asarray(model.restriction_rows(sample.assemble(arrays))) > 0]

    program = call_with_advice(lambda: trace(marks, [], sample.shapes, sample.load), layout, sample)
    if is_traced(program):
        return None
    with jax.ensure_compile_time_eval():
        priced = np.asarray(program([])[0])
    require(priced.any(), "`restriction_rows` is False in every row. Mark the rows that have prices.")
    return int((~priced).sum())


def _require_harmless_gaps(moments: BoundMoments, probe: Any, sample: Sample) -> Flag | None:
    """Refuse missing values that reach a moment in spite of ``restriction_rows``."""
    slots = slots_of(moments.program, [probe])
    harmless = unaffected(moments.program, moments.signature.layout.split(moments.values), slots, True)
    if is_traced(harmless):
        return harmless.all()
    if not np.all(harmless):
        require_finite_moments(moments, sample)
        row, column = np.argwhere(~np.asarray(harmless))[0]
        raise ValueError(
            f"Moment {moments.signature.moment_names[column]!r} reads a missing value in "
            f"{sample.describe_row(int(row), len(harmless))}. Values may be missing only from the restrictions of rows "
            "that `restriction_rows` leaves out. Fill it, or leave that row out too."
        )
    return None


def bind_roles(moments: Moments, signature: Signature, values: Values, data: Any) -> tuple[BoundMoments, Sample]:
    """Trace a moment function or ``Model`` as it is now, and check its shape and the data that it reads."""
    if isinstance(moments, SourceModel):
        raise TypeError("This needs moments with one row per period, which this model lacks. Use dm.gmm.")
    if not callable(moments):
        raise TypeError(f"The moments must be a function of (params, data), but are a {type(moments).__name__}.")
    sample = Sample(data)
    probe = np.zeros(1) if isinstance(moments, Model) and moments.restriction_rows is not None else None
    program, signature = _trace(moments, signature, sample, probe)
    require_rows(*signature.shape, least=len(signature.moment_names) + 1)

    first = BoundMoments(signature, values[0] if values.ndim > 1 else values, program, None)
    is_finite = sample.require_finite(functools.partial(_reads_column, first), allow_missing=probe is not None)
    matrices = slots_of(program, [array for array in sample.loaded.values() if array.ndim > 1 and is_traced(array)])
    if probe is not None:
        is_finite = _require_harmless_gaps(first, probe, sample)
    elif matrices and compares(program, arguments := signature.layout.split(first.values), matrices):
        is_finite = ignores_missing(program, arguments, matrices) & (True if is_finite is None else is_finite)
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
