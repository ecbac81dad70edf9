"""Estimates and dark matter on rolling or expanding windows, as one batch."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Int
lazy import pandas

from darkmatter_jax.covariance import Covariance
from darkmatter_jax.estimators.estimator import run
from darkmatter_jax.estimators.fit import Fit
from darkmatter_jax.estimators.gmm import Gmm, gmm_for
from darkmatter_jax.inference.fragility_interval import FragilityInterval, interval_of
from darkmatter_jax.inputs.checks import require, require_count, require_flag, require_level, suggests_keywords
from darkmatter_jax.inputs.labels import Labels
from darkmatter_jax.inputs.parameters import Bounds, Params
from darkmatter_jax.measure.feature import Feature, trace_feature
from darkmatter_jax.measure.fragility import measured
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.moments.functions import Function
from darkmatter_jax.moments.model import Model, Moments, require_model
from darkmatter_jax.moments.problem import pose
from darkmatter_jax.moments.roles import Fixed
from darkmatter_jax.out_of_sample.parts import Divisible, MomentMask, Part, refused_if
from darkmatter_jax.out_of_sample.splits import span
from darkmatter_jax.report import Printable, Report
from darkmatter_jax.report.columns import columns_of, frame_of, joined, summary_of
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.runtime.compilation import is_direct
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.shapes import Scalar
from darkmatter_jax.status import EstimationError, Status, first_failure, is_traced

# A shorter batch would save too little time to be worth the risk of compiling twice.
_LONG_BATCH_BYTES = 2**23


class Window(NamedTuple):
    """The results in one window. Only a ``Model`` has the last two."""

    fit: Fit
    fragility: Fragility | None
    interval: FragilityInterval | None


class Windows(Printable):
    """Results with a leading axis of windows. ``result[i]`` holds those of one window.

    Attributes:
        fits: The estimates.
        intervals: For a ``Model``, the confidence intervals for the worst case; otherwise None.
        status: For each window, ``Status.OK``, or why its fit or its measure is NaN.
        rows: How many rows of moments each window has.
        level: The coverage of the intervals, and of the bands in a plot.
        expanding: Whether all windows start at the first row.
    """

    fits: Fit
    intervals: FragilityInterval | None
    status: Int[Array, " windows"]
    rows: Int[Array, " windows"]
    level: Scalar
    expanding: bool = eqx.field(static=True)
    _dates: Labels = eqx.field(static=True)

    @property
    def fragility(self) -> Fragility | None:
        """For a ``Model``, the measure at each window's own estimate; otherwise None."""
        return None if self.intervals is None else self.intervals.fragility

    @property
    def dates(self) -> pandas.Index:
        """The label of each window's last row, or its position if the data has no labels."""
        return self._dates.index

    def __len__(self) -> int:
        return self.status.shape[-1]

    def __getitem__(self, position: int) -> Window:
        position = range(len(self))[operator.index(position)]
        fit, interval = jax.tree.map(lambda leaf: np.asarray(leaf)[position], (self.fits, self.intervals))
        # A batch has one signature, which for windows that grow is the whole sample's.
        signature = dataclasses.replace(fit.signature, rows=int(self.rows[position]))
        fit = dataclasses.replace(fit, signature=signature)
        if interval is None:
            return Window(fit, None, None)
        fragility = dataclasses.replace(interval.fragility, signature=signature)
        return Window(fit, fragility, dataclasses.replace(interval, fragility=fragility))

    def _scalar(self) -> Array:
        return self.status[..., 0]

    def tidy(self) -> dict[str, Any]:
        fields = {name: value for name, value in self.fits.tidy().items() if name != "status"}
        if self.intervals is not None:
            measure = self.intervals.fragility
            fields |= {"dark_matter": measure.dark_matter, "worst_case": measure.worst_case}
        fields |= {"rows": self.rows, "status": self.status}
        if self.intervals is not None:
            fields["interval"] = {name: getattr(self.intervals, name) for name in ("low", "high", "status")}
        return fields

    def to_frame(self) -> pandas.DataFrame:
        """One row for each window, under the date of its last row."""
        return frame_of(columns_of(jax.device_get(self), 1), self.dates)

    def report(self) -> Report:
        kind = "expanding" if self.expanding else "rolling"
        title = f"{self.fits.title} in {len(self):,} {kind} windows, ending {span(self.dates)}"
        fits = self.fits
        columns = {name: fits.values[:, at] for name, at in zip(fits.names, fits.signature.free, strict=True)}
        errors = np.sqrt(np.diagonal(fits.cov, axis1=1, axis2=2))
        more = {f"s.e. of {name}": column for name, column in zip(fits.names, errors.T, strict=True)}
        more |= {f"{test.name} test p-value": np.asarray(test.pvalue) for test in fits.tests if test.df}
        notes = []
        if (intervals := self.intervals) is not None:
            level = f"{100 * float(self.level):g}%"
            more |= {
                "worst case": intervals.estimate,
                f"its {level} low": intervals.low,
                f"its {level} high": intervals.high,
            }
            lacking = intervals.status[(intervals.status != Status.OK) & (self.status == Status.OK)]
            notes += [f"There is no interval in {len(lacking):,}. {Status(code).explanation}" for code in lacking[:1]]
        columns = joined(joined({"status": self.status}, columns), more)
        rows = f"{self.rows[0]:,} to {self.rows[-1]:,}" if self.expanding else f"{self.rows[0]:,}"
        return Report(title, [*summary_of(columns, len(self)), *notes, f"Rows in a window: {rows}. See to_frame()."])


@pytree
class _Job:
    part: Part
    estimator: Gmm
    feature: Function | None
    level: Scalar | None  # None for moments that are not a model
    optimizer: Any = static()


class _Outcome(NamedTuple):
    fit: Fit
    interval: FragilityInterval | None
    status: Array
    leaks: MomentMask


def _window(job: _Job, ends: Int[Array, " 2"]) -> _Outcome:
    first, stop = ends
    problem = job.part.on(first, stop)
    # Under a trace nothing is raised, so no sample is needed for a message.
    fit = run(job.estimator, problem, None, job.optimizer)  # pyright: ignore[reportArgumentType]
    leaks = job.part.leaks(first, stop, problem.source.at(fit.last_values).point)
    fit = refused_if(leaks.any(), fit)
    if job.level is None:
        return _Outcome(fit, None, fit.status, leaks)
    problem = problem.at(fit.values)
    fragility, _ = measured(problem.source, job.feature)
    interval = interval_of(problem, fit, job.feature, fragility, job.level, True)
    return _Outcome(fit, interval, first_failure((~fit.converged, fit.status), (True, fragility.status)), leaks)


def _every_window(job: _Job, ends: Int[np.ndarray, "windows 2"]) -> _Outcome:
    lane_bytes = job.part.problem.source.lane_bytes
    quicker = job.part.quicker()
    if quicker is not None and is_direct() and len(ends) * lane_bytes > _LONG_BATCH_BYTES:
        found = map_lanes(_window, dataclasses.replace(job, part=quicker), ends, lane_bytes)
        if (np.asarray(found.status) == Status.OK).all():
            return found
    return map_lanes(_window, job, ends, lane_bytes)


def _dates(whole: Divisible, stops: np.ndarray) -> Labels:
    dates = whole.sample.dates(whole.length)
    return Labels(pandas.Index(stops - 1, name="last row") if dates is None else dates[stops - 1])


@suggests_keywords
def windows(
    moments: Moments,
    start: Params,
    data: Any,
    size: int,
    step: int = 1,
    expanding: bool = False,
    *,
    method: str = "iterated",
    covariance: Covariance | None = None,
    weight: Any = None,
    errors: str = "influence",
    bounds: Bounds = None,
    fixed: Fixed = None,
    optimizer: Any = None,
    feature: Feature | None = None,
    level: Any = 0.95,
) -> Windows:
    """Estimate by GMM on each window of a sample and, for a ``Model``, measure the dark matter there.

    Each window gives what ``gmm`` would on its rows alone. One that fails is marked, and stops no other.

    Args:
        moments: A moment function, or a ``Model``.
        start: Where every window's search begins: parameters, or an earlier fit.
        data: An array, a pytree of arrays, or a pandas or polars frame, oldest row first.
        size: The rows of data in each window, or in the first if they expand. Any that lags cost are among them.
        step: How many rows later each window ends than the one before.
        expanding: Whether every window starts at the first row.
        method, covariance, weight, errors, bounds, fixed, optimizer: As for ``gmm``. ``Clustered`` takes the labels
            of the whole sample.
        feature: A function of the parameters, whose dark matter takes the place of the whole model's.
        level: The coverage of the intervals for the worst case, and of the bands in a plot.

    Returns:
        The fits and measures, with ``to_frame()``. ``dm.plots.windows`` draws them.

    Raises:
        ValueError: If a window's moments would depend on rows outside it.
        EstimationError: In a direct call, if no window has a fit.

    Example:
        >>> mean = lambda p, d: {"mean": d["dc"] - p["mu"]}
        >>> found = dm.windows(mean, {"mu": 0.0}, dm.models.us_quarterly(), size=80, step=40)
        >>> found.fits.params["mu"].shape
        (4,)
    """
    size = require_count("size", size, 1)
    step = require_count("step", step, 1)
    expanding = require_flag("expanding", expanding)
    level = require_level(level)
    require(
        getattr(moments, "restriction_rows", None) is None,
        "With `restriction_rows`, each window would have its own set of moments. Give only the rows that have prices, "
        "and a model without that option; or call dm.gmm on each window.",
    )
    posed = functools.partial(pose, moments, start, bounds=bounds, fixed=fixed)
    whole = Divisible.of(posed, data, covariance, "dm.windows")
    require(size <= whole.length, f"`size` is {size}, but the sample has only {whole.length} rows.")
    estimator = gmm_for(whole.problem, method, weight, errors)
    part = whole.part(size, grows=expanding)
    signature = part.problem.signature
    if isinstance(moments, Model) or feature is not None:
        require_model(moments)
        signature.require_theta()
        job = _Job(part, estimator, trace_feature(feature, signature), level, optimizer)
    else:
        job = _Job(part, estimator, None, None, optimizer)

    stops = np.arange(size, whole.length + 1, step)
    firsts = np.zeros_like(stops) if expanding else stops - size
    fits, intervals, status, leaks = _every_window(job, np.column_stack([firsts, stops]))
    part.refuse_leaks(leaks)
    rows, level = jax.device_put((stops - firsts - whole.lags, level))
    result = Windows(fits, intervals, status, rows, level, expanding, _dates(whole, stops))
    if not is_traced(result) and (np.asarray(fits.status) != Status.OK).all():
        explanation = Status(np.asarray(fits.status)[0]).explanation
        raise EstimationError(f"No window has a fit. {explanation} Call dm.gmm on one window to learn more.", result)
    return result
