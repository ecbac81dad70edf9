"""Confidence sets that stay valid under weak identification, by testing every point of a grid."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy import pandas

from darkmatter_jax.covariance import Covariance
from darkmatter_jax.estimators.delta_method import Interval
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inference.moment_tests import explain_test, k_at, s_at
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, require_choice, require_level, suggests_keywords
from darkmatter_jax.inputs.size import require_entries
from darkmatter_jax.moments.model import Model, Moments
from darkmatter_jax.moments.problem import Starts, pose
from darkmatter_jax.moments.simulation import Simulation
from darkmatter_jax.moments.source import Source
from darkmatter_jax.report import Printable, Report, Table
from darkmatter_jax.report.columns import frame_of
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.status import Status, is_traced

_MOST_POINTS = 10**7


class ConfidenceSet(Printable):
    """The grid points that a test does not reject.

    Attributes:
        axes: The values along each axis of the grid, in the order of ``names``.
        statistics, pvalues, status: The test at each point, with one axis for each name. NaN where it failed.
        level: The nominal coverage.
    """

    axes: tuple[Array, ...]
    statistics: Array
    pvalues: Array
    status: Array
    level: Array
    names: tuple[Any, ...] = eqx.field(static=True)
    test: str = eqx.field(static=True)

    @property
    def accepted(self) -> Array:
        """Which points are in the set."""
        return self.pvalues >= 1 - self.level.reshape(self.level.shape + (1,) * len(self.axes))

    @property
    def _grid_axes(self) -> tuple[int, ...]:
        """Counted from the end, since a batch of sets has more axes in front."""
        return tuple(range(-len(self.axes), 0))

    def _shadow(self, axis: int) -> Array:
        """Which values along one axis belong to some point of the set."""
        return self.accepted.any(axis=self._grid_axes[:axis] + self._grid_axes[axis + 1 :])

    @property
    def intervals(self) -> dict[Any, Interval]:
        """The least and greatest accepted value of each parameter, or NaN if the set is empty. It may have gaps."""
        kept = (jnp.where(self._shadow(index), axis, jnp.nan) for index, axis in enumerate(self.axes))
        ends = (Interval(jnp.nanmin(values, axis=-1), jnp.nanmax(values, axis=-1)) for values in kept)
        return dict(zip(self.names, ends, strict=True))

    def _scalar(self) -> Array:
        return self.level

    def tidy(self) -> dict[str, Any]:
        """The ends of each parameter's interval, and how many points are accepted."""
        low, high = ({name: ends[side] for name, ends in self.intervals.items()} for side in (0, 1))
        return {"low": low, "high": high, "accepted": self.accepted.sum(axis=self._grid_axes)}

    def to_frame(self) -> pandas.DataFrame:
        """A pandas frame with the test at each point of the grid, indexed by the parameters."""
        index = pandas.MultiIndex.from_product(list(map(np.asarray, self.axes)), names=self.names)
        columns = {"statistic": self.statistics, "pvalue": self.pvalues, "accepted": self.accepted}
        return frame_of({name: np.ravel(column) for name, column in (columns | {"status": self.status}).items()}, index)

    def report(self) -> Report:
        title, rows = f"{100 * float(self.level):g}% confidence set from the {self.test} test", []
        for index, (name, (low, high)) in enumerate(self.intervals.items()):
            axis, shadow = np.asarray(self.axes[index]), np.asarray(self._shadow(index))
            remarks = {
                "reaches the grid's edge": low == axis.min() or high == axis.max(),
                "has gaps": not shadow[(axis >= low) & (axis <= high)].all(),
            }
            rows.append([name, low, high, ", ".join(remark for remark, holds in remarks.items() if holds)])
        count, untested = int(self.accepted.sum()), int(np.isnan(np.asarray(self.pvalues)).sum())
        note = f"{count:,} of {self.accepted.size:,} points are accepted."
        note += f" At {untested:,} the test could not be computed." if untested else ""
        if not count:
            return Report(title, [f"{note} The data reject the model, or the grid is too coarse or too narrow."])
        return Report(title, [Table(["parameter", "low", "high", ""], rows), note])


def _tested(test: Callable[[Source], HypothesisTest], source: Source, values: Array) -> tuple[Array, Array, Array]:
    result = test(source.at(values))
    return result.statistic, result.pvalue, result.status


_TESTS = {"s": functools.partial(_tested, s_at), "k": functools.partial(_tested, k_at)}


@suggests_keywords
def confidence_set(
    moments: Moments, grid: Any, data: Any, test: str = "s", covariance: Covariance | None = None, *, level: Any = 0.95
) -> ConfidenceSet:
    """Invert the S or K test over a product grid, in one batched call.

    Args:
        moments: A moment function, a ``Model`` or a ``SimulatedModel``.
        grid: Every scalar parameter, as a dict or, for a flat array, a list. Each is an axis of values to try, or
            one number if it is taken as known.
        data: An array, a pytree of arrays, or a pandas or polars frame, oldest row first.
        test: ``"s"`` or ``"k"``.
        covariance: ``HAC()``, ``Robust()`` or ``Clustered(groups)``.
        level: The nominal coverage.

    Returns:
        The test at each point, and the interval that the accepted points give for each parameter.
    """
    require_choice("test", test, _TESTS)
    named = grid if isinstance(grid, Mapping) else dict(enumerate(grid))
    stated = moments.fixed_values if isinstance(moments, Model) else {}
    if isinstance(grid, Mapping):
        named = {name: value for name, value in stated.items() if value is not None and name not in grid} | dict(grid)
    named = {name: as_real(values, f"The grid of {name!r}") for name, values in named.items()}
    for name, values in named.items():
        require(values.ndim <= 1 and values.size > 0, f"The grid of {name!r} must be one number or a list of them.")
    axes = {name: values for name, values in named.items() if values.ndim}
    shape = tuple(map(len, axes.values()))
    require(len(shape) > 0, "The grid has no axis. Give some parameter a list of values, or see dm.s_test.")
    require(
        math.prod(shape) <= _MOST_POINTS, f"The grid has {math.prod(shape):,} points; the most is {_MOST_POINTS:,}."
    )
    require_entries("The grid", (math.prod(shape), len(named)), "Use fewer points.")

    xp = jnp if is_traced(list(named.values())) else np
    spread = named | dict(zip(axes, xp.meshgrid(*axes.values(), indexing="ij"), strict=True))
    points: Any = {name: xp.broadcast_to(values, shape).reshape(-1) for name, values in spread.items()}
    points = points if isinstance(grid, Mapping) else xp.stack(list(points.values()), axis=1)
    # The grid alone says which parameters are known, so a model's own roles are set aside.
    known = [name for name in named if name not in axes]
    function = (
        moments.with_roles(fixed={name: stated.get(name) for name in known}) if isinstance(moments, Model) else moments
    )
    (source, *_), sample = pose(function, Starts(points), data, covariance, fixed=known)
    values = source.moments.values
    if test == "s" and isinstance(source, Simulation):
        source = source.without_slopes()

    results = map_lanes(_TESTS[test], source.at(None), values, source.lane_bytes)
    statistics, pvalues, status = (result.reshape(shape) for result in results)
    if not is_traced(results) and np.all(np.asarray(status) != Status.OK):
        raise ValueError(explain_test(Status(int(results[2][0])), source.at(values[0]), sample))
    level = jnp.asarray(require_level(level))
    return ConfidenceSet(
        tuple(map(jnp.asarray, axes.values())), statistics, pvalues, status, level, tuple(axes), test.upper()
    )
