"""A problem on a run of a sample's rows, with shapes that do not depend on where the run lies.

Runs of one length are cut from the data, so that any function gives what it would on the slice. Runs of different
lengths, and data that a function closes over, cannot be cut. They keep every row and give no weight to those outside,
which gives the slice's answer only if the moments inside never read them. That is checked.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from darkmatter_jax.covariance import Clustered, Covariance, Robust
from darkmatter_jax.inputs.checks import listing, require
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.moments.binding import BoundMoments
from darkmatter_jax.moments.problem import Problem, require_rows_of
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.out_of_sample.locality import is_row_by_row
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.shapes import Flag, Point, Series
from darkmatter_jax.status import Status, is_traced, nan_unless

Row = Int[Array, ""] | int
MomentMask = Bool[Array, " moments"]

_ROUNDING = 1e-9


def _with_arrays(moments: BoundMoments, changed: dict[int, Any]) -> BoundMoments:
    arrays = tuple(changed.get(slot, array) for slot, array in enumerate(moments.program.arrays))
    return dataclasses.replace(moments, program=dataclasses.replace(moments.program, arrays=arrays))


def _nudged(problem: Problem[Rows]) -> Point:
    """A point near the start. At a start of zero, a term that reads other rows could vanish."""
    point = problem.source.point
    step = 1e-3 * jnp.where(point == 0, 1, jnp.abs(point)) / (1 + np.arange(len(point)) / np.pi)
    return jnp.where(point + step < problem.high, point + step, jnp.maximum(point - step, problem.low))


def _differ(one: Series, other: Series, counts: Any = True) -> MomentMask:
    size = jnp.where(counts & jnp.isfinite(one), jnp.abs(one), 0).mean(axis=1, keepdims=True)
    same = jnp.isclose(one, other, rtol=_ROUNDING, atol=_ROUNDING * size, equal_nan=True)
    return (counts & ~same).any(axis=1)


class Part(abc.ABC):
    """A pytree that poses a problem on the rows from ``first`` up to ``stop``, inside compiled code."""

    problem: Problem[Rows]

    @abc.abstractmethod
    def on(self, first: Row, stop: Row) -> Problem[Rows]:
        """The problem on these rows."""

    def leaks(self, first: Row, stop: Row, point: Point) -> MomentMask:
        """Which moments are not what they would be on the slice, at this point or near the start."""
        return jnp.zeros(len(self.problem.signature.moment_names), bool)

    def quicker(self) -> Part | None:
        """A form that runs faster and gives the same answers wherever it does not fail, if there is one."""
        return None

    def refuse_leaks(self, leaks: Bool[Array, "... moments"]) -> None:
        """Raise, in a direct call, if any moment read rows that it should not."""
        if is_traced(leaks):
            return
        names = self.problem.signature.moment_names
        if culprits := np.compress(np.reshape(np.asarray(leaks), (-1, len(names))).any(axis=0), names).tolist():
            raise ValueError(
                f"On a part of the sample, moments {listing(culprits)} depend on the rows outside it or on their "
                "number, as through a whole-sample mean, a lead or a filter. Make such a mean a parameter with its own "
                "moment. Or use rolling windows, with every series in `data` and all of one length: each of those "
                "gets only its own rows."
            )


@pytree
class Cut(Part):
    """A problem that was traced on a slice, and the whole of each array that was sliced."""

    problem: Problem[Rows]
    whole: dict[int, Any]  # by slot among the program's arrays

    def on(self, first: Row, stop: Row) -> Problem[Rows]:
        source = self.problem.source
        held = source.moments.program.arrays
        cut = {
            slot: lax.dynamic_slice_in_dim(array, first, np.shape(held[slot])[0]) for slot, array in self.whole.items()
        }
        estimator = source.estimator
        if isinstance(estimator, Clustered):
            codes = lax.dynamic_slice_in_dim(estimator.codes, first, source.signature.rows)
            estimator = Clustered(jnp.where(codes < 0, jnp.nan, codes), estimator.center)
        return self.problem._replace(source=Rows(_with_arrays(source.moments, cut), estimator))


@pytree
class Weighted(Part):
    """A problem on the whole sample."""

    problem: Problem[Rows]
    unlike_a_slice: MomentMask
    slots: tuple[int, ...] = static()  # of the program's arrays that have a row for each period
    length: int = static()
    is_guarded: bool = static(default=True)  # against a NaN outside, at the cost of a copy of the data for each run

    @property
    def _is_row_by_row(self) -> bool:
        moments = self.problem.source.moments
        lengths = [np.shape(moments.program.arrays[slot])[0] for slot in self.slots]
        return is_row_by_row(
            moments.program.code.jaxpr, range(moments.signature.rows, max([self.length, *lengths]) + 1)
        )

    def quicker(self) -> Part | None:
        return dataclasses.replace(self, is_guarded=False)

    def _inside(self, first: Row, stop: Row) -> Bool[Array, " rows"]:
        rows = self.problem.signature.rows
        return (jnp.arange(rows) >= first) & (jnp.arange(rows) < stop - (self.length - rows))

    def _blind(self, first: Row, stop: Row) -> BoundMoments:
        """The moments with each row outside replaced by the nearest one inside."""
        moments = self.problem.source.moments

        def filled(array: Any) -> Array:
            rows = jnp.clip(np.arange(len(array)), first, stop - 1 - (self.length - len(array)))
            return jnp.asarray(array).at[rows].get(mode="promise_in_bounds", indices_are_sorted=True)

        return _with_arrays(moments, {slot: filled(moments.program.arrays[slot]) for slot in self.slots})

    def on(self, first: Row, stop: Row) -> Problem[Rows]:
        source = self.problem.source
        inside = self._inside(first, stop)
        if not self.is_guarded:
            return self.problem._replace(source=source.weighted(1.0 * inside))
        # A NaN outside would survive its weight of zero. Repeating a row avoids any in the sample, but can make its
        # own, as in the logarithm of a difference.
        blind = self._blind(first, stop)
        is_safe = jnp.isfinite(lax.stop_gradient(blind(_nudged(self.problem)))).all()
        seen = source.moments.program.arrays
        arrays = {slot: jnp.where(is_safe, blind.program.arrays[slot], seen[slot]) for slot in self.slots}
        return self.problem._replace(source=Rows(_with_arrays(source.moments, arrays), source.estimator, 1.0 * inside))

    def leaks(self, first: Row, stop: Row, point: Point) -> MomentMask:
        if self._is_row_by_row:
            return self.unlike_a_slice
        still, point = lax.stop_gradient((self, point))
        blind = still._blind(first, stop)
        whole = still.problem.source.moments
        inside = self._inside(first, stop)
        near_start, at_point = (_differ(blind(at), whole(at), inside) for at in (_nudged(still.problem), point))
        return self.unlike_a_slice | near_start | at_point


@compiled
def _unlike(problem: Problem[Rows], on_slice: BoundMoments, first: Row) -> MomentMask:
    """Which moments change with the length of the sample, as one that divides by it does."""
    problem, on_slice = lax.stop_gradient((problem, on_slice))
    point = _nudged(problem)
    same_rows = lax.dynamic_slice_in_dim(problem.source.moments(point), first, on_slice.signature.rows, axis=1)
    return _differ(on_slice(point), same_rows)


class Divisible(NamedTuple):
    """A problem on a whole sample, and what is needed to pose it on a part.

    Attributes:
        pose: From data and a covariance to the problem and its sample.
        length: The rows of the data or, if the moments read none of it, of the moments.
    """

    pose: Callable[[Any, Covariance | None], tuple[Problem[Any], Sample]]
    problem: Problem[Rows]
    sample: Sample
    length: int

    @classmethod
    def of(cls, pose: Callable[..., Any], data: Any, covariance: Covariance | None, method: str) -> Self:
        """Trace and check the whole problem. ``method`` names the caller in an error."""
        problem, sample = pose(data, covariance)
        rows = require_rows_of(problem, method).signature.rows
        lengths = [len(array) for array in sample.loaded.values() if array.ndim and len(array) >= rows]
        return cls(pose, problem, sample, max(lengths, default=rows))

    @property
    def lags(self) -> int:
        """How many rows of the data the moments lose."""
        return self.length - self.problem.signature.rows

    def _slots(self, size: int) -> tuple[int, ...]:
        """Where the program holds a series: an array that is as long as the moments, or longer by some lags."""
        rows = self.problem.signature.rows
        arrays = self.problem.source.moments.program.arrays
        return tuple(
            slot for slot, array in enumerate(arrays) if np.ndim(array) and rows <= np.shape(array)[0] < rows + size
        )

    def _cut(self, first: int, size: int) -> Cut | None:
        """The problem on one run of rows, or None if the moments read a series that is not in the data."""
        sample = self.sample
        source = self.problem.source
        given = []
        for position, shape in enumerate(sample.shapes):
            array = sample.loaded[position] if position in sample.loaded else np.broadcast_to(0.0, shape)
            is_series = bool(shape) and source.signature.rows <= shape[0] <= self.length
            given.append(array[first : first + size - (self.length - shape[0])] if is_series else array)
        read = [source.moments.program.arrays[slot] for slot in self._slots(size)]
        closes_over = any(all(array is not loaded for loaded in sample.loaded.values()) for array in read)
        try:
            problem, part = self.pose(sample.assemble(given), Robust())
        except TypeError, ValueError:
            if closes_over:
                return None
            raise
        if size < self.length and problem.signature.rows == source.signature.rows:
            return None

        moments = dataclasses.replace(problem.source.moments, data_is_finite=source.moments.data_is_finite)
        whole = {
            slot: sample.loaded[position]
            for slot, array in enumerate(moments.program.arrays)
            for position, loaded in part.loaded.items()
            if array is loaded and loaded.shape != sample.shapes[position]
        }
        return Cut(problem._replace(source=Rows(moments, source.estimator)), whole)

    def part(self, size: int, *, first: int = 0, grows: bool = False) -> Part:
        """What poses runs of ``size`` rows or, if it ``grows``, of at least so many. It is traced at ``first``."""
        source = self.problem.source
        columns = len(source.signature.moment_names)
        rows = size - self.lags
        require(
            rows > columns,
            f"{size} rows are too few for {columns} moments"
            + (f", which lose {self.lags} of the data's {self.length} rows" if self.lags else "")
            + f". Take at least {self.lags + columns + 1} rows in each part of the sample.",
        )
        if not isinstance(source.estimator, Clustered):
            source.estimator.check_shape(rows, columns)
        cut = self._cut(first, size)
        if cut is None:
            return Weighted(self.problem, jnp.zeros(columns, bool), self._slots(size), self.length)
        require(
            cut.problem.signature.rows == rows,
            f"The moments have {source.signature.rows} rows in {self.length} of the data, but "
            f"{cut.problem.signature.rows} in {size}. Give data with one row for each row of the moments.",
        )
        # Arrays of unequal length may not all be series, so they too must pass the check.
        if not grows and len({len(array) for array in cut.whole.values()}) < 2:
            return cut
        require(
            cut.problem.signature.moment_names == source.signature.moment_names,
            "A part of the sample has other moments than the whole. Give every series in `data` the same rows.",
        )
        unlike = _unlike(self.problem, cut.problem.source.moments, first)
        return Weighted(self.problem, unlike, self._slots(size), self.length)


def refused_if(leaked: Flag, result: Any) -> Any:
    """The result, or else the same with NaN for its numbers and ``INVALID_INPUT`` for each status."""

    def blanked(path: tuple[Any, ...], leaf: Any) -> Any:
        if getattr(path[-1], "name", None) == "status":
            return jnp.where(leaked, jnp.int32(Status.INVALID_INPUT), leaf)
        return nan_unless(~leaked, leaf) if eqx.is_inexact_array(leaf) else leaf

    return jax.tree.map_with_path(blanked, result)
