"""The baseline's and the full model's posteriors for one or two parameters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from darkmatter_jax.inputs.checks import listing, require, require_choice, require_flag, suggests_keywords
from darkmatter_jax.inputs.parameters import as_names
from darkmatter_jax.plots.canvas import (
    DARK,
    LIGHT,
    MIDDLE,
    axes,
    label_axes,
    legend,
    require_concrete,
    require_success,
    spans_decades,
)
from darkmatter_jax.plots.plane import draw_move, frame, inset, is_tiny, padded, worst_move
from darkmatter_jax.report import number
from darkmatter_jax.status import Status

_MOST_POINTS = 2000
# A few draws far out in a heavy tail would otherwise set the view.
_SHOWN = (0.001, 0.999)


def _require_posterior(posterior: Any, what: str) -> None:
    if not (hasattr(posterior, "flat_draws") and hasattr(posterior, "names")):
        raise TypeError(f"{what} must be a posterior with `flat_draws` and `names`, not a {type(posterior).__name__}.")
    require_concrete(posterior.flat_draws)
    require_success(getattr(posterior, "status", Status.OK), what)
    shape = np.shape(posterior.flat_draws)
    require(
        len(shape) == 3 and shape[-1] == len(posterior.names),
        f"{what} has draws of shape {shape}, not (chains, draws, {len(posterior.names)}). Select one of a batch.",
    )


def _chosen(baseline: Any, full: Any, parameters: Any) -> tuple[str, ...]:
    shared = [name for name in baseline.names if name in full.names]
    require(len(shared) > 0, "The two posteriors have no parameter in common. Give both the same names.")
    cuts = (
        [np.std(_columns(full, [name], "`full`")) / np.std(_columns(baseline, [name], "`baseline`")) for name in shared]
        if parameters is None
        else []
    )
    names = tuple(shared[at] for at in sorted(np.argsort(cuts)[:2])) if parameters is None else as_names(parameters)
    require(
        len(names) == len(set(names)) and len(names) in (1, 2),
        f"Give `parameters`: one name or two different ones among {listing(shared)}.",
    )
    for name in names:
        require_choice("shared parameter", name, shared)
    return names


def _columns(posterior: Any, names: Sequence[str], what: str) -> np.ndarray:
    """The draws of all chains, with one column for each name."""
    positions = [list(posterior.names).index(name) for name in names]
    draws = np.asarray(posterior.flat_draws, float)[..., positions].reshape(-1, len(names))
    for name, column in zip(names, draws.T, strict=True):
        require(np.isfinite(column), f"{what} has missing or infinite draws of {name!r}. Check that its run succeeded.")
        require(
            len(column) > 2 and np.ptp(np.quantile(column, _SHOWN)) > 0,
            f"The draws of {name!r} in {what} do not vary. Check that its chains moved.",
        )
    return draws


def _histogram(draws: np.ndarray, log: bool) -> tuple[np.ndarray, np.ndarray]:
    """Densities and edges. Each posterior gets its own bins, since one may be a thousand times narrower."""
    values = np.log10(draws) if log else draws
    low, high = np.quantile(values, _SHOWN)
    counts, edges = np.histogram(values, int(np.clip(2 * len(values) ** (1 / 3), 8, 60)), (low, high))
    return counts / (len(values) * np.diff(edges)), 10**edges if log else edges


def _one(ax: Axes, baseline: np.ndarray, full: np.ndarray, name: str, log: bool) -> None:
    (wide, wide_edges), (narrow, narrow_edges) = _histogram(baseline, log), _histogram(full, log)
    ax.stairs(wide, wide_edges, fill=True, facecolor=LIGHT, edgecolor=MIDDLE, linewidth=1, label="baseline")
    ax.stairs(narrow, narrow_edges, color=DARK, linewidth=1.6, label="full model")
    ends = min(wide_edges[0], narrow_edges[0]), max(wide_edges[-1], narrow_edges[-1])
    tiny = is_tiny(narrow_edges, ends, log)
    lower, higher = sorted([wide.max(), narrow.max()])
    ax.set_xscale("log" if log else "linear")
    ax.set_xlim(padded(ends, log, after=0.75 if tiny else 0.06))
    if tiny or spans_decades(lower, higher):
        ax.set_yscale("log")
        ax.set_ylim(padded((lower / 100, higher), True, 0, 0.2))
    else:
        ax.set_ylim(0, 1.2 * higher)
    if tiny:
        inset(ax, (0.71, 0.45, 0.26, 0.36)).stairs(narrow, narrow_edges, color=DARK)
    label_axes(ax, name, "posterior density" + (", per decade" if log else ""))


def _thinned(draws: np.ndarray) -> np.ndarray:
    return draws[np.linspace(0, len(draws) - 1, min(len(draws), _MOST_POINTS)).astype(int)]


def _two(ax: Axes, baseline: np.ndarray, full: np.ndarray, names: Sequence[str], logs: list[bool]) -> None:
    # The draws themselves, because any smoothing would fatten a thin and curved posterior.
    wide: dict[str, Any] = {"s": 12, "facecolors": "none", "edgecolors": MIDDLE, "linewidths": 0.5}
    narrow: dict[str, Any] = {"s": 4, "color": DARK, "linewidths": 0}
    ax.scatter(*_thinned(baseline).T, label="baseline", **wide)
    ax.scatter(*_thinned(full).T, label="full model", **narrow)
    inner = np.quantile(full, _SHOWN, axis=0)
    both = np.concatenate([inner, np.quantile(baseline, _SHOWN, axis=0)])
    if (zoom := frame(ax, np.array([both.min(axis=0), both.max(axis=0)]), inner, logs)) is not None:
        zoom.scatter(*_thinned(full).T, **narrow)
    label_axes(ax, *names)


def _covariance_root(draws: np.ndarray) -> np.ndarray:
    deviations = draws - draws.mean(axis=0)
    require(
        np.linalg.matrix_rank(deviations / deviations.std(axis=0), rtol=1e-10) == 2,
        "One posterior's draws lie on a line, so there is no ratio of variances. Drop `worst_direction`.",
    )
    return deviations / np.sqrt(len(draws) - 1)


@suggests_keywords
def posteriors(
    baseline: Any,
    full: Any = None,
    parameters: str | Sequence[str] | None = None,
    *,
    worst_direction: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw the baseline's and the full model's posteriors: histograms for one parameter, and draws for two.

    Args:
        baseline: The baseline's posterior: any object with ``flat_draws``, of shape (chains, draws, parameters), and
            ``names`` for that last axis. Or a result that holds both, such as that of ``effective_sample``.
        full: The full model's posterior. It may have further parameters, in any order.
        parameters: One or two names. The default is the two whose spread the full model cuts most.
        worst_direction: For two parameters, whether to draw the direction in which the baseline's draws are widest
            relative to the full model's. It is estimated from their covariances.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes that were drawn on.
    """
    if full is None and hasattr(baseline, "full"):
        baseline, full = baseline.baseline, baseline.full
    _require_posterior(baseline, "`baseline`")
    _require_posterior(full, "`full`")
    names, directed = _chosen(baseline, full, parameters), require_flag("worst_direction", worst_direction)
    require(len(names) == 2 or not directed, "A direction needs two parameters. Name two, or drop `worst_direction`.")
    wide, narrow = _columns(baseline, names, "`baseline`"), _columns(full, names, "`full`")
    worst = worst_move(_covariance_root(wide), _covariance_root(narrow)) if directed else None
    logs = [
        bool(min(one.min(), other.min()) > 0) and spans_decades(*np.quantile(one, [0.1, 0.9]))
        for one, other in zip(wide.T, narrow.T, strict=True)
    ]

    ax = axes(ax)
    if len(names) == 1:
        _one(ax, wide[:, 0], narrow[:, 0], names[0], logs[0])
    else:
        _two(ax, wide, narrow, names, logs)
    if worst is not None:
        ratio, move = worst
        # Draws support no more than two digits.
        rounded = number(float(f"{ratio:.2g}"))
        draw_move(ax, narrow.mean(axis=0), 2.5 * move, f"worst direction: variance ratio about {rounded}")
    legend(ax, loc="upper left", markerscale=2)
    return ax
