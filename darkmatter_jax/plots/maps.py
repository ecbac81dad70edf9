"""A number over the two axes of a sweep, as coloured cells with contours."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import listing, require, require_choice, suggests_keywords
from darkmatter_jax.plots.canvas import LITERAL, axes, fitted, label_axes, legend, spans_decades
from darkmatter_jax.report import number
from darkmatter_jax.sweeps.result import Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Differences this small, relative to the values, are rounding error and get no contours.
_FLAT = 1e-9


class _Axis(NamedTuple):
    name: str
    values: np.ndarray
    order: np.ndarray

    @property
    def is_log(self) -> bool:
        """Whether the values span a decade, and are more evenly spaced in logs."""
        if self.values[0] <= 0 or self.values[-1] < 10 * self.values[0]:
            return False
        steps, ratios = np.diff(self.values), np.diff(np.log(self.values))
        return bool(ratios.max() / ratios.min() <= steps.max() / steps.min())

    @property
    def edges(self) -> np.ndarray:
        """The cells' borders, halfway between the values on the page."""
        centres = np.log(self.values) if self.is_log else self.values
        extended = np.concatenate([[2 * centres[0] - centres[1]], centres, [2 * centres[-1] - centres[-2]]])
        edges = (extended[1:] + extended[:-1]) / 2
        return np.exp(edges) if self.is_log else edges


def _plane(sweep: Sweep) -> list[_Axis]:
    grid = sweep.grid
    require(grid.is_product, "A map needs a product grid, not a table of points. Give `sweep` a dict of two axes.")
    varied = {
        name: np.asarray(column) for name, column in zip(grid.names, grid.columns, strict=True) if len(column) > 1
    }
    require(
        len(varied) == 2,
        f"A map needs two axes with several values, but the sweep has {len(varied)}. Give any other axis one value.",
    )
    for name, values in varied.items():
        require(
            values.ndim == 1 and np.isfinite(values).all() and len(np.unique(values)) == len(values),
            f"The axis {name!r} cannot be drawn. Give it single finite numbers, with no repeats.",
        )
    return [_Axis(name, np.sort(values), np.argsort(values)) for name, values in varied.items()]


def _quantity(names: Sequence[str], quantity: str | None) -> str:
    if quantity is not None:
        require_choice("quantity", quantity, names)
        return quantity
    likely = [name for name in names if name.rpartition(".")[2] == "worst_case"] or names
    require(len(likely) == 1, f"Give `quantity`, one of {listing(names)}.")
    return likely[0]


def _round_levels(low: float, high: float, log: bool) -> np.ndarray:
    from matplotlib.ticker import MaxNLocator

    if not log:
        return np.asarray(MaxNLocator(7).tick_values(low, high))
    powers = np.arange(np.floor(np.log10(low)), np.ceil(np.log10(high)) + 1)
    if high < 1e4 * low:
        return np.outer(10**powers, [1, 3]).ravel()
    return 10 ** powers[:: -(-len(powers) // 9)]


def _contours(ax: "Axes", x: _Axis, y: _Axis, surface: Any, levels: np.ndarray, log: bool) -> None:
    from matplotlib.patheffects import withStroke

    levels = np.unique(levels[(levels > surface.min()) & (levels < surface.max())])
    if not len(levels):
        return
    heights, cuts = (np.ma.log(surface), np.log(levels)) if log else (surface, levels)
    style: dict[str, Any] = {"colors": "black", "linewidths": 0.8, "linestyles": "solid", "corner_mask": False}
    lines = ax.contour(x.values, y.values, heights, cuts, **style)
    # A white rim keeps black readable on the dark end of the colours.
    lines.set_path_effects([withStroke(linewidth=1.8, foreground="white")])
    # Close levels need more digits than usual to differ.
    step = np.diff(levels).min(initial=np.inf)
    names = {cut: number(level, 10 * step) for cut, level in zip(cuts, levels, strict=True)}
    for text in ax.clabel(lines, fmt=names, fontsize="small"):
        text.set(path_effects=[withStroke(linewidth=2.5, foreground="white")], **LITERAL)


def _scale(ax: "Axes", x: _Axis, y: _Axis) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    ax.set(xscale="log" if x.is_log else "linear", yscale="log" if y.is_log else "linear")
    for axis, along in ((ax.xaxis, x), (ax.yaxis, y)):
        # Over a short range, matplotlib labels minor ticks in powers of ten, and they collide.
        if along.is_log and along.values[-1] < 100 * along.values[0]:
            axis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter=NullFormatter())


def _mark_failures(ax: "Axes", x: _Axis, y: _Axis, failed_share: np.ndarray) -> None:
    """Hatch the cells with no value, which in grey print would pass for the lightest colour, and mark partial ones."""
    if (failed_share == 1).any():
        hatching: dict[str, Any] = {"facecolor": "white", "edgecolor": "0.6", "hatch": "////", "linewidth": 0}
        ax.fill_between(x.edges[[0, -1]], y.edges[0], y.edges[-1], zorder=0, label="no result", **hatching)
    rows, columns = np.nonzero((failed_share > 0) & (failed_share < 1))
    if len(rows):
        marks: dict[str, Any] = {"marker": "X", "s": 22, "color": "black", "edgecolors": "white", "linewidths": 0.5}
        ax.scatter(x.values[columns], y.values[rows], label="some runs failed", zorder=3, **marks)
    if failed_share.any():
        legend(ax, loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)


@suggests_keywords
def fragility_map(sweep: Sweep, quantity: str | None = None, *, levels: Any = None, ax: "Axes | None" = None) -> "Axes":
    """Draw a number over the two axes of a sweep, with contours. The first axis runs across.

    A cell shows the median of its successful runs. It is blank and hatched if it has none, and is marked if only
    some succeeded. A run with a number that is not finite counts as failed.

    Args:
        sweep: What ``dm.sweep`` returned for a product grid, in which two axes have more than one value.
        quantity: A column of ``sweep.to_frame()``. The default is the worst case, or else the only output.
        levels: The values at which to draw contours. The default is round numbers, and ``()`` draws none.
        ax: The axes to draw on. The default is a new figure.
    """
    if not isinstance(sweep, Sweep):
        raise TypeError(f"`sweep` must be what dm.sweep returns, but is a {type(sweep).__name__}.")
    (x, y), columns = _plane(sweep), sweep.successes()
    quantity = _quantity(list(columns), quantity)
    levels = None if levels is None else np.ravel(as_real(levels, "`levels`"))
    runs = columns[quantity].reshape(len(x.values), len(y.values), -1)[x.order][:, y.order].swapaxes(0, 1)
    failed = ~np.isfinite(runs)
    require(not failed.all(), f"No run gave a finite {quantity!r}, so there is nothing to draw. See sweep.failures.")
    surface = np.ma.median(np.ma.masked_invalid(runs), axis=2)
    low, high = float(surface.min()), float(surface.max())
    log, flat = spans_decades(low, high), high - low <= _FLAT * abs(high)

    ax = axes(ax)
    _scale(ax, x, y)
    margin = 0.1 * (abs(high) or 1) if flat else 0
    colours: dict[str, Any] = {"norm": "log" if log else "linear", "vmin": low - margin, "vmax": high + margin}
    # In a vector file, the hatching would show through the seams between cells.
    mesh = ax.pcolormesh(x.edges, y.edges, surface, cmap="viridis", rasterized=True, **colours)
    title = quantity + (f", median of {sweep.replications:,} runs" if sweep.replications > 1 else "")
    ax.figure.colorbar(mesh, ax=ax).set_label(fitted(title, 45), **LITERAL)
    _mark_failures(ax, x, y, failed.mean(axis=2))
    ax.set(xlim=x.edges[[0, -1]], ylim=y.edges[[0, -1]])
    label_axes(ax, x.name, y.name)
    if not flat:
        _contours(ax, x, y, surface, _round_levels(low, high, log) if levels is None else levels, log)
    return ax
