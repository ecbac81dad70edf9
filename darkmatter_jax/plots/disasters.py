"""The rare-disaster economy's fragility over (p, ξ), with what the data allow and what matches the premium."""

from typing import Any

import jax
import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.patheffects import withStroke
lazy from matplotlib.ticker import LogLocator, NullFormatter

from darkmatter_jax.economies.rare_disaster.economy import RareDisaster
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, require_level, suggests_keywords
from darkmatter_jax.plots.canvas import ACCENT, IN_WORDS, axes, legend_above, require_concrete
from darkmatter_jax.plots.surface import Axis, draw_cells, draw_contours
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.shapes import Scalar

_CELLS = 80
_CURVE_POINTS = 400
_LANE_BYTES = 1024  # a few moments at each quadrature node


def _worst_case(economy: RareDisaster, point: dict[str, Scalar]) -> Scalar:
    return economy.replace(**point).fragility().worst_case


def _sides(economy: RareDisaster, data: Any, level: float, p: Any, xi: Any) -> tuple[Axis, Axis]:
    """By default the map holds the calibration and the region, from just above the ξ at which prices are infinite."""
    known = {name: float(value) for name, value in economy.params.items()}
    pole = max(known["gamma"], known["gamma"] - known["b"], 0)
    rarest = known["p"] / 40
    commonest = 3 * known["p"]
    mildest = 2.5 * known["xi"]
    if data is not None:
        ends = economy.confidence_set(data, level=level).intervals
        commonest = max(commonest, 1.2 * float(ends["p"].high))
        # With few disasters the region has no useful upper end in ξ.
        mildest = np.clip(1.1 * float(ends["xi"].high), mildest, 2 * mildest)
    if p is None:
        p = np.geomspace(rarest, min(commonest, (1 + known["p"]) / 2), _CELLS)
    if xi is None:
        xi = np.geomspace(min(max(1.02 * pole, known["xi"] / 10), known["xi"]), mildest, _CELLS)
    return Axis.of("p", np.asarray(as_real(p, "`p`"))), Axis.of("xi", np.asarray(as_real(xi, "`xi`")))


def _region(ax: Axes, economy: RareDisaster, data: Any, level: float, x: Axis, y: Axis) -> list[np.ndarray]:
    """Outline the pairs that consumption does not reject, and return the outline."""
    found = jax.device_get(economy.confidence_set(data, x.values, y.values, level=level))
    style: dict[str, Any] = {"color": "white", "linestyle": "--", "linewidth": 1.8}
    style["path_effects"] = [withStroke(linewidth=3.2, foreground="black")]
    # The tail of χ² with two degrees of freedom is exp(−x/2).
    outline = ax.contour(x.values, y.values, found.statistics.T, [-2 * np.log1p(-level)])
    outline.remove()
    pieces = [piece for piece in outline.allsegs[0] if len(piece)]
    label = f"{100 * level:g}% confidence region"
    if not pieces:
        label += " (the whole map)" if found.accepted.all() else " (off the map)"
    gap = np.full((1, 2), np.nan)
    ax.plot(*np.concatenate([gap, *(part for piece in pieces for part in (piece, gap))]).T, label=label, **style)
    return pieces


def _curve_and_point(ax: Axes, curve: np.ndarray, premium: float, point: np.ndarray) -> None:
    rim = [withStroke(linewidth=4, foreground="white")]
    ax.plot(*curve.T, color=ACCENT, linewidth=2.2, path_effects=rim, label=f"equity premium of {100 * premium:.3g}%")
    marks: dict[str, Any] = {"color": "white", "markeredgecolor": "black", "zorder": 4}
    ax.plot(*point.T, "o", label="calibration", **marks)


@suggests_keywords
def disaster_map(
    economy: RareDisaster,
    data: Any = None,
    *,
    premium: Any = None,
    level: float = 0.95,
    p: Any = None,
    xi: Any = None,
    levels: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the worst case over (p, ξ), with their confidence region and the curve along which the premium is equal.

    Args:
        economy: A ``dm.models.RareDisaster``, which gives every other parameter. Its own (p, ξ) is marked.
        data: The columns ``disaster`` and ``growth``, for the region that consumption does not reject.
        premium: The equity premium along the curve, such as 0.06. The default is the economy's.
        level: The coverage of the region.
        p, xi: The values along each axis. The defaults hold the calibration and the region.
        levels: The values at which to draw contours. The default is round numbers, and ``()`` draws none.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> economy = dm.models.RareDisaster()
        >>> ax = dm.plots.disaster_map(economy, economy.simulate(jax.random.key(0), 100), premium=0.06)
    """
    if not isinstance(economy, RareDisaster):
        raise TypeError(f"`economy` must be a dm.models.RareDisaster, but is a {type(economy).__name__}.")
    require_concrete(economy, data, premium, level)
    level = float(require_level(level))
    levels = None if levels is None else np.ravel(as_real(levels, "`levels`"))
    x, y = _sides(economy, data, level, p, xi)
    premium = economy.prices().equity_premium if premium is None else premium
    # The curve bends most at the lowest ξ, so its points crowd there.
    heights = y.edges[0] + np.ptp(y.edges) * np.linspace(0, 1, _CURVE_POINTS) ** 3
    curve = np.column_stack(economy.equal_premium_curve(heights, premium)[:2])
    points = {name: mesh.ravel() for name, mesh in zip(("p", "xi"), np.meshgrid(x.values, y.values), strict=True)}
    runs = np.asarray(map_lanes(_worst_case, economy, points, _LANE_BYTES)).reshape(len(y.values), -1, 1)
    require(np.isfinite(runs).any(), "No point of the map has finite prices. Give values of `xi` above `gamma`.")

    ax = axes(ax, (6.2, 4.6))
    surface = draw_cells(ax, x, y, runs, IN_WORDS["worst_case"])
    if not y.is_log and y.edges[0] > 0:
        # The measure changes fastest at the lowest ξ, and a logarithm gives those more room.
        ax.set_yscale("log")
        ticks = LogLocator(subs=(1, 1.5, 2, 3, 4, 5, 7))
        ax.yaxis.set(major_locator=ticks, major_formatter="{x:g}", minor_formatter=NullFormatter())
    outline = [] if data is None else _region(ax, economy, data, level, x, y)
    point = np.array([[economy.params["p"], economy.params["xi"]]])
    _curve_and_point(ax, curve, float(premium), point)
    ax.set(xlabel="probability of a disaster, p", ylabel="ξ (lower means larger disasters)")
    legend_above(ax, 3)
    draw_contours(ax, x, y, surface, levels, [*outline, curve, point])
    return ax
