"""A number over two axes, as coloured cells with labelled contours."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.font_manager import FontProperties
lazy from matplotlib.patheffects import withStroke
lazy from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from darkmatter_jax.inputs.checks import require
from darkmatter_jax.plots.canvas import LITERAL, fitted, label_axes, spans_decades
from darkmatter_jax.report import number

# Differences this small, relative to the values, are rounding error and get no contours.
_FLAT = 1e-9
_PLACES_TRIED = 60


class Axis(NamedTuple):
    """The sorted values along one side of a map, and where each stood before sorting."""

    name: str
    values: np.ndarray
    order: np.ndarray

    @classmethod
    def of(cls, name: str, values: np.ndarray) -> Self:
        """An axis with these values, if they can be drawn."""
        is_numeric = values.ndim == 1 and values.dtype.kind in "biuf"
        require(
            is_numeric and np.isfinite(values).all() and len(np.unique(values)) == len(values) > 1,
            f"The axis {name!r} cannot be drawn. Give it single finite numbers, with no repeats.",
        )
        return cls(name, np.sort(values).astype(float), np.argsort(values))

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


def _round_levels(low: float, high: float, log: bool) -> np.ndarray:
    if not log:
        return np.asarray(MaxNLocator(7).tick_values(low, high))
    powers = np.arange(np.floor(np.log10(low)), np.ceil(np.log10(high)) + 1)
    if high < 1e4 * low:
        return np.outer(10**powers, [1, 3]).ravel()
    return 10 ** powers[:: -(-len(powers) // 9)]


def _scale(ax: Axes, x: Axis, y: Axis) -> None:
    ax.set(xscale="log" if x.is_log else "linear", yscale="log" if y.is_log else "linear")
    for axis, along in ((ax.xaxis, x), (ax.yaxis, y)):
        # Over a short range, matplotlib labels minor ticks in powers of ten, and they collide.
        if along.is_log and along.values[-1] < 100 * along.values[0]:
            axis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter=NullFormatter())


def _mark_failures(ax: Axes, x: Axis, y: Axis, failed_share: np.ndarray) -> None:
    """Hatch the cells with no value, which in grey print would pass for the lightest colour, and mark partial ones."""
    if (failed_share == 1).any():
        hatching: dict[str, Any] = {"facecolor": "white", "edgecolor": "0.6", "hatch": "////", "linewidth": 0}
        ax.fill_between(x.edges[[0, -1]], y.edges[0], y.edges[-1], zorder=0, label="no result", **hatching)
    rows, columns = np.nonzero((failed_share > 0) & (failed_share < 1))
    if len(rows):
        marks: dict[str, Any] = {"marker": "X", "s": 22, "color": "black", "edgecolors": "white", "linewidths": 0.5}
        ax.scatter(x.values[columns], y.values[rows], label="some runs failed", zorder=3, **marks)


def draw_cells(ax: Axes, x: Axis, y: Axis, runs: np.ndarray, title: str) -> np.ma.MaskedArray:
    """Colour each cell by the median of its finite runs, which have the shape (y, x, runs). Returns those medians."""
    surface = np.ma.median(np.ma.masked_invalid(runs), axis=2)
    low = float(surface.min())
    high = float(surface.max())
    _scale(ax, x, y)
    margin = 0.1 * (abs(high) or 1) if _is_flat(surface) else 0
    norm = "log" if spans_decades(low, high) else "linear"
    colours: dict[str, Any] = {"cmap": "viridis", "norm": norm, "vmin": low - margin, "vmax": high + margin}
    # In a vector file, the hatching would show through the seams between cells.
    mesh = ax.pcolormesh(x.edges, y.edges, surface, rasterized=True, **colours)
    ax.figure.colorbar(mesh, ax=ax).set_label(fitted(title, 45), **LITERAL)
    _mark_failures(ax, x, y, (~np.isfinite(runs)).mean(axis=2))
    ax.set(xlim=x.edges[[0, -1]], ylim=y.edges[[0, -1]])
    label_axes(ax, x.name, y.name)
    return surface


def _is_flat(surface: np.ma.MaskedArray) -> bool:
    return bool(surface.max() - surface.min() <= _FLAT * abs(surface.max()))


def _along(line: np.ndarray, count: int) -> np.ndarray:
    """Evenly spaced points on a line."""
    line = line[np.isfinite(line).all(axis=1)]
    if len(line) < 2:
        return line
    distances = np.append(0, np.linalg.norm(np.diff(line, axis=0), axis=1).cumsum())
    return np.column_stack([np.interp(np.linspace(0, distances[-1], count), distances, each) for each in line.T])


def _places(ax: Axes, contours: Any, names: Sequence[str], avoided: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each contour with room, the point that is furthest from the frame, the other labels and these lines."""
    letter = FontProperties(size="small").get_size_in_points() * ax.figure.dpi / 72
    to_page = ax.transData.transform
    frame = ax.bbox.get_points()
    # Each thing in the way is a point on the page and the room that it takes.
    taken = [(point, 0.0) for line in avoided for point in _along(to_page(line), 4 * _PLACES_TRIED)]
    places = []
    for name, pieces in zip(names, contours.allsegs, strict=True):
        points = np.concatenate([np.zeros((0, 2)), *(_along(to_page(each), _PLACES_TRIED) for each in pieces)])
        reach = letter * np.hypot(0.35 * len(name), 0.6)
        gaps = [np.linalg.norm(points - point, axis=1) - room for point, room in taken]
        clearance = np.min([*(points - frame[0]).T, *(frame[1] - points).T, *gaps], axis=0)
        if len(points) and clearance.max() > reach:
            taken.append((points[clearance.argmax()], reach))
            places.append(ax.transData.inverted().transform(taken[-1][0]))
    return places


def draw_contours(
    ax: Axes, x: Axis, y: Axis, surface: np.ma.MaskedArray, levels: Any, avoided: Sequence[np.ndarray] = ()
) -> None:
    """Draw contours at these levels, or at round ones. Their labels keep clear of each other and of these lines."""
    if _is_flat(surface):
        return
    low = float(surface.min())
    high = float(surface.max())
    log = spans_decades(low, high)
    levels = _round_levels(low, high, log) if levels is None else levels
    levels = np.unique(levels[(levels > low) & (levels < high)])
    if not len(levels):
        return
    cuts = np.log(levels) if log else levels
    style: dict[str, Any] = {"colors": "black", "linewidths": 0.7, "linestyles": "solid", "corner_mask": False}
    lines = ax.contour(x.values, y.values, np.ma.log(surface) if log else surface, cuts, **style)
    # A white rim keeps black readable on the dark end of the colours.
    lines.set_path_effects([withStroke(linewidth=1.4, foreground="white")])
    # Close levels need more digits than usual to differ.
    step = np.diff(levels).min(initial=np.inf)
    names = [number(level, 10 * step) for level in levels]
    if places := _places(ax, lines, names, avoided):
        for text in ax.clabel(lines, fmt=dict(zip(cuts, names, strict=True)), fontsize="small", manual=places):
            text.set(path_effects=[withStroke(linewidth=2.5, foreground="white")], **LITERAL)
