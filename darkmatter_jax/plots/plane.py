"""The plane of two parameters, in which the full model's region lies within the baseline's."""

from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.patheffects import withStroke

from darkmatter_jax.plots.canvas import ACCENT, DARK

# A region below this share of the view is magnified.
_TINY = 0.06
_LEGEND_ROOM, _INSET_ROOM = 0.3, 0.75


def worst_move(baseline: np.ndarray, full: np.ndarray) -> tuple[float, np.ndarray]:
    """The largest ratio of variances over linear features, and its move of one baseline standard deviation.

    Each argument is a square root F of a covariance F'F, with one column for each parameter.
    """
    root = np.linalg.qr(baseline).R
    _, spreads, directions = np.linalg.svd(np.linalg.solve(root.T, full.T).T, full_matrices=False)
    return float(spreads[-1] ** -2), directions[-1] @ root


def draw_move(ax: Axes, centre: np.ndarray, move: np.ndarray, label: str) -> None:
    """Draw the line from ``centre - move`` to ``centre + move``, with enough points to bend on a log scale."""
    points = centre + np.linspace(-1, 1, 401)[:, None] * move
    rim = [withStroke(linewidth=3, foreground="white")]
    ax.plot(*points.T, color=ACCENT, linestyle="-.", linewidth=1.5, label=label, zorder=2.5, path_effects=rim)


def _scaled(values: Any, log: bool) -> np.ndarray:
    return np.log10(values) if log else np.asarray(values)


def padded(ends: Any, log: bool, before: float = 0.06, after: float = 0.06) -> tuple[float, float]:
    """A range widened by these shares of its length on the page."""
    low, high = _scaled(ends, log)
    low, high = low - before * (high - low), high + after * (high - low)
    return (10**low, 10**high) if log else (low, high)


def is_tiny(inner: Any, outer: Any, log: bool) -> bool:
    """Whether one range would be hard to see within the other."""
    return bool(np.ptp(_scaled(inner, log)) < _TINY * np.ptp(_scaled(outer, log)))


def inset(ax: Axes, bounds: tuple[float, float, float, float]) -> Axes:
    """Small axes for a magnified view of the full model."""
    zoom = ax.inset_axes(bounds)
    zoom.tick_params(labelsize="x-small")
    zoom.locator_params(nbins=3)
    for axis in (zoom.xaxis, zoom.yaxis):
        axis.get_offset_text().set_fontsize("x-small")
    zoom.set_title("full model, magnified", fontsize="small", pad=12)
    return zoom


def frame(ax: Axes, outer: np.ndarray, inner: np.ndarray, logs: Any = (False, False)) -> Axes | None:
    """Fit the view to ``outer``, with room for a legend. If ``inner`` is then a speck, ring it and return an inset.

    Each box is [[left, bottom], [right, top]].
    """
    tiny = all(is_tiny(inner[:, at], outer[:, at], logs[at]) for at in range(2))
    for log, set_scale, name in zip(logs, (ax.set_xscale, ax.set_yscale), ("x", "y"), strict=True):
        if log:
            set_scale("log", nonpositive="mask")
        else:
            ax.locator_params(name, nbins=6)  # pyright: ignore[reportArgumentType]
    ax.set_xlim(padded(outer[:, 0], logs[0], after=_INSET_ROOM if tiny else 0.06))
    ax.set_ylim(padded(outer[:, 1], logs[1], after=_LEGEND_ROOM))
    if not tiny:
        return None
    ax.plot(*inner.mean(axis=0)[:, None], "o", color=DARK, markerfacecolor="none", markersize=14)
    zoom = inset(ax, (0.71, 0.14, 0.26, 0.36))
    zoom.set(xlim=padded(inner[:, 0], False, 0.1, 0.1), ylim=padded(inner[:, 1], False, 0.1, 0.1))
    return zoom
