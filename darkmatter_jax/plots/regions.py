"""The baseline's and the full model's confidence ellipses for two parameters."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from darkmatter_jax.inputs.checks import (
    listing,
    require,
    require_choice,
    require_count,
    require_level,
    suggests_keywords,
    with_unit_diagonal,
)
from darkmatter_jax.inputs.parameters import Params, as_names, flatten
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.plots.canvas import DARK, LIGHT, MIDDLE, axes, label_axes, legend, one_fragility
from darkmatter_jax.plots.plane import draw_move, frame, worst_move
from darkmatter_jax.report import number

# Beyond this, rounding in a stored information matrix would reach the four digits that the legend shows.
_WORST_CONDITION = 1e12


def _pair(result: Fragility, parameters: Any) -> list[int]:
    names = result.names
    require(len(names) > 1, f"An ellipse needs two parameters, but the baseline has only {listing(names)}.")
    if parameters is None:
        return sorted(np.argsort(-np.abs(result.flat_direction * result.baseline_sd), kind="stable")[:2].tolist())
    chosen = as_names(parameters)
    require(len(chosen) == len(set(chosen)) == 2, f"`parameters` must be two different names among {listing(names)}.")
    for name in chosen:
        require_choice("baseline parameter", name, names)
    return [names.index(name) for name in chosen]


def _spread(information: np.ndarray, pair: list[int]) -> np.ndarray:
    """A 2 × 2 root F of the pair's marginal covariance F'F, per observation."""
    unit = with_unit_diagonal(information)
    require(
        np.linalg.cond(unit) < _WORST_CONDITION,
        "The information is too near to singular for its ellipse to be accurate. Use dm.plots.fragility.",
    )
    columns = np.linalg.solve(np.linalg.cholesky(unit), np.eye(len(unit))[:, pair])
    return np.linalg.qr(columns, mode="r") / np.sqrt(information.diagonal()[pair])


def _rows(result: Fragility, rows: int | None) -> int:
    if rows is not None:
        return require_count("rows", rows, 1)
    require(
        result.covariance is not None and math.isfinite(result.covariance.df),
        "This result comes from no sample, so its ellipses have no size. Give a sample size as `rows`.",
    )
    return result.signature.rows


def _centre(params: Params, names: list[str]) -> np.ndarray:
    layout, values = flatten(params)
    return np.array([values[layout.positions([name])[0]] for name in names])


@suggests_keywords
def ellipses(
    result: Fragility,
    params: Params | None = None,
    parameters: Sequence[str] | None = None,
    *,
    rows: int | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw both models' large-sample confidence ellipses for two parameters, and the pair's worst direction.

    The other parameters count as unknown. Along the worst direction, the baseline's ellipse is longer than the full
    model's by the square root of the pair's fragility. That is at most the worst case of all of θ.

    Args:
        result: What ``dm.fragility`` returned.
        params: The fit or the parameters at which it was measured, for the centre. Without, the axes show changes.
        parameters: Two of ``result.names``. The default is the two that weigh most in ``result.direction``.
        rows: The sample size. It is needed for a population's result, or one from information matrices.
        level: The joint coverage of each ellipse.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes that were drawn on.
    """
    result = one_fragility(result)
    pair, rows, level = _pair(result, parameters), _rows(result, rows), float(require_level(level))
    names = [result.names[at] for at in pair]
    centre = np.zeros(2) if params is None else _centre(params, names)
    # The quantile of χ² with two degrees of freedom is −2 ln(1 − level).
    radius = np.sqrt(-2 * np.log1p(-level) / rows)
    baseline, full = (
        radius * _spread(np.asarray(matrix), pair) for matrix in (result.baseline_information, result.full_information)
    )
    angles = np.linspace(0, 2 * np.pi, 721)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    outer, inner = centre + circle @ baseline, centre + circle @ full

    ax, coverage = axes(ax), f"{100 * level:g}%"
    wide = {"facecolor": LIGHT, "edgecolor": MIDDLE, "linestyle": "--", "linewidth": 1.3}
    # The outline keeps an ellipse in sight when it is thinner than a line.
    narrow = {"facecolor": MIDDLE, "edgecolor": DARK, "linewidth": 1.6, "zorder": 2}
    ax.fill(*outer.T, label=f"baseline: {coverage} region, {rows:,} rows", **wide)
    ax.fill(*inner.T, label=f"full model: {coverage} region", **narrow)
    ratio, move = worst_move(baseline, full)
    if number(ratio) != "1":
        overall = number(result.overall_worst_case)
        note = "" if overall == number(ratio) else f" ({overall} overall)"
        draw_move(ax, centre, move, f"worst direction of this pair: fragility {number(ratio)}{note}")
    boxes = (np.array([points.min(axis=0), points.max(axis=0)]) for points in (outer, inner))
    if (zoom := frame(ax, *boxes)) is not None:
        zoom.fill(*inner.T, **narrow)
    label_axes(ax, *(f"change in {name}" if params is None else name for name in names))
    legend(ax, loc="upper left")
    return ax
