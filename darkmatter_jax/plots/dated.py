"""Figures over time: results in moving windows, and each row's influence."""

from typing import Any

import jax
import numpy as np
lazy import pandas
lazy from matplotlib.axes import Axes
lazy from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
lazy from matplotlib.text import Text

from darkmatter_jax.inference.influence import Influence
from darkmatter_jax.inputs.checks import require, require_choice, require_count, suggests_keywords
from darkmatter_jax.out_of_sample.windows import Windows
from darkmatter_jax.plots.canvas import (
    ACCENT,
    DARK,
    IN_WORDS,
    LIGHT,
    LITERAL,
    MIDDLE,
    axes,
    label_axes,
    legend_above,
    require_concrete,
    require_success,
    spans_decades,
)

_SIZE = (6.4, 3.4)
_TEXT_TICKS = 6
_LABEL_DISTANCES = (2, 14, 26)
_MEASURES = {"worst case": "worst_case", "dark matter": "dark_matter"}


def _times(ax: Axes, labels: pandas.Index) -> np.ndarray:
    """Where each row goes: at its date or number if those rise, and otherwise at its position, under its label."""
    times = labels.start_time if isinstance(labels, pandas.PeriodIndex) else labels
    if times.inferred_type == "date":
        times = pandas.DatetimeIndex(times)
    if times.is_monotonic_increasing and times.dtype.kind in "iuf":
        return times.to_numpy(float)
    if times.is_monotonic_increasing and isinstance(times, pandas.DatetimeIndex):
        locator = AutoDateLocator()
        ax.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))
        return times.tz_localize(None).to_numpy()
    ticks = np.unique(np.linspace(0, len(labels) - 1, _TEXT_TICKS).round().astype(int))
    ax.set_xticks(ticks, [str(labels[tick]) for tick in ticks], **LITERAL)
    return np.arange(len(labels))


def _finish(ax: Axes, x: str, y: str) -> Axes:
    label_axes(ax, x, y)
    ax.spines[["top", "right"]].set_visible(False)
    legend_above(ax, 3)
    return ax


def _parameter_path(result: Windows, name: str) -> np.ndarray:
    """A parameter's estimates and the ends of their intervals, of shape (3, windows)."""
    fits = result.fits
    position = fits.layout.names.index(name)

    def element(params: Any) -> np.ndarray:
        leaves = params.values() if isinstance(params, dict) else [params]
        return np.hstack([np.reshape(leaf, (len(result), -1)) for leaf in leaves])[:, position]

    return np.array([element(each) for each in (fits.params, *fits.confidence_interval(result.level))])


@suggests_keywords
def windows(result: Windows, quantity: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw an estimate or the measure against the end of each window, within the band of its confidence intervals.

    The band holds for one window at a time. A window that failed leaves a gap, and is marked on the time axis.

    Args:
        result: What ``dm.windows`` returned.
        quantity: A free parameter; or, for a ``Model``, ``"worst case"`` or ``"dark matter"``. The default is the
            worst case, or else the first parameter.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> mean = lambda p, d: {"mean": d["dc"] - p["mu"]}
        >>> ax = dm.plots.windows(dm.windows(mean, {"mu": 0.0}, dm.models.us_quarterly(), size=80), "mu")
    """
    if not isinstance(result, Windows):
        raise TypeError(f"`result` must be what dm.windows returns, but is a {type(result).__name__}.")
    require_concrete(result)
    require(not result.batch_shape, "`result` is a batch. Select one with jax.tree.map(lambda leaf: leaf[i], results).")
    result = jax.device_get(result)
    intervals = result.intervals
    names = result.fits.names
    choices = [*_MEASURES, *names, *_MEASURES.values()] if intervals is not None else names
    quantity = choices[0] if quantity is None else quantity
    require_choice("quantity", quantity, choices)
    if intervals is None or quantity in names:
        title = quantity
        estimate, low, high = _parameter_path(result, quantity)
    else:
        field = _MEASURES.get(quantity, quantity)
        title = IN_WORDS[field] + " of the feature" * intervals.fragility.of_feature
        estimate, low, high = np.array([intervals.estimate, intervals.low, intervals.high]) - (field == "dark_matter")
    failed = np.isnan(estimate)
    require(not failed.all(), f"No window has a value of {quantity!r}, so there is nothing to draw. Print the result.")

    ax = axes(ax, _SIZE)
    times = _times(ax, result.dates)
    # A value between two gaps would draw no line and no band.
    alone = ~failed & np.append(failed[1:], True) & np.append(True, failed[:-1])
    ax.plot(
        times, estimate, color=DARK, linewidth=1.4, marker="o" * bool(alone.any()), markevery=alone, label="estimate"
    )
    ax.fill_between(times, low, high, color=LIGHT, linewidth=0, label=f"{100 * float(result.level):g}% interval")
    ax.vlines(times[alone], low[alone], high[alone], color=LIGHT, linewidth=4, zorder=1)
    if failed.any():
        marks: dict[str, Any] = {"color": ACCENT, "markersize": 4, "transform": ax.get_xaxis_transform()}
        ax.plot(times[failed], np.full(failed.sum(), 0.025), "x", label="no result", **marks)
    shown = np.concatenate([estimate, low, high])
    if quantity not in names and spans_decades(np.nanmin(shown), np.nanmax(shown)):
        ax.set_yscale("log")
    rows = result.rows[0]
    return _finish(
        ax, "end of the expanding window" if result.expanding else f"end of the window of {rows:,} rows", title
    )


@suggests_keywords
def influence(result: Influence, quantity: str | None = None, *, labelled: int = 3, ax: Axes | None = None) -> Axes:
    """Draw each row's effect on one estimate against its date. Without that row, the estimate would be so much lower.

    Args:
        result: What ``dm.influence`` returned.
        quantity: One of ``result.names``. The default is the dark matter, or else the first parameter.
        labelled: How many of the largest effects get their date beside them.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> economy = dm.models.BillRate()
        >>> ax = dm.plots.influence(dm.influence(economy.model, economy.params, economy.data, estimated=False))
    """
    if not isinstance(result, Influence):
        raise TypeError(f"`result` must be what dm.influence returns, but is a {type(result).__name__}.")
    require_success(result.status, "`result`")
    if quantity is None:
        quantity = "dark matter" if "dark matter" in result.names else result.names[0]
    require_choice("quantity", quantity, result.names)
    labelled = require_count("labelled", labelled, 0)
    column = result.to_frame()[quantity]
    effects = column.to_numpy()
    labels = column.index
    largest = np.argsort(-np.abs(effects), stable=True)[:labelled]

    ax = axes(ax, _SIZE)
    times = _times(ax, labels)
    ax.vlines(times, 0, effects, color=MIDDLE, linewidth=1)
    ax.vlines(times[largest], 0, effects[largest], color=DARK, linewidth=1.4)
    ax.axhline(0, color=DARK, linewidth=0.6)
    ax.margins(0.06, 0.16)
    _label_rows(ax, times, effects, labels.astype(str) if labels.nlevels == 1 else labels, largest)
    return _finish(ax, "row" if labels.dtype.kind in "iu" and labels.name is None else "", f"effect on {quantity}")


def _label_rows(ax: Axes, times: np.ndarray, effects: np.ndarray, labels: Any, rows: np.ndarray) -> None:
    """Name these rows at the tips of their lines, or further out where that place is taken."""
    ax.autoscale_view()
    leader = {"arrowstyle": "-", "color": "0.6", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 0}
    style: dict[str, Any] = {"textcoords": "offset points", "fontsize": "small", "ha": "center", **LITERAL}
    taken = []
    for row in rows:
        side, alignment = (1, "bottom") if effects[row] > 0 else (-1, "top")
        for distance in _LABEL_DISTANCES:
            tip = times[row], effects[row]
            name = ax.annotate(str(labels[row]), tip, (0, side * distance), va=alignment, arrowprops=leader, **style)
            name.get_window_extent()  # which places the text
            if not (box := Text.get_window_extent(name)).count_overlaps(taken):
                taken.append(box)
                break
            name.remove()
