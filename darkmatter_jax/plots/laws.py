"""The distribution of Monte Carlo outcomes against their large-sample law."""

import math
from typing import Any

import jax
import numpy as np
lazy from matplotlib.axes import Axes

from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, suggests_keywords
from darkmatter_jax.limits import Law
from darkmatter_jax.plots.canvas import ACCENT, DARK, LIGHT, axes, label_axes, legend, require_concrete, spans_decades
from darkmatter_jax.plots.plane import padded

_MOST_STEPS = 4000


def _outcomes(draws: Any) -> np.ndarray:
    values = np.asarray(as_real(draws, "`draws`"))
    require(
        values.size == max(values.shape, default=1),
        f"`draws` has shape {values.shape}, which would pool different laws. Select one cell of the sweep.",
    )
    require(np.isfinite(values).sum() > 1, "`draws` has fewer than two finite values. Check that the runs succeeded.")
    return values.ravel()


def _single(law: Any) -> Law:
    if not isinstance(law, Law):
        raise TypeError(f"`law` must come from dm.limits, such as overfitting(...), but is a {type(law).__name__}.")
    require(law.shift.ndim == 0, "`law` is a batch of laws. Make it from one fragility, or one set of eigenvalues.")
    require(
        math.isfinite(law.shift), "`law` is NaN, since the fragility behind it failed. Call directly for the cause."
    )
    return jax.device_get(law)


@suggests_keywords
def limit_law(draws: Any, law: Law, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the distribution function of Monte Carlo outcomes against that of their limit law.

    Were the outcomes independent draws from the law, their curve would stay wholly inside the band in at least 95% of
    studies.

    Args:
        draws: One outcome for each replication. A NaN is a failed run: it is left out, and the legend counts it.
        law: One law from ``dm.limits``.
        label: The name of the outcome, for the horizontal axis. The default is the law's.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes that were drawn on.
    """
    require_concrete(draws, law)
    outcomes, law = _outcomes(draws), _single(law)
    values = np.sort(outcomes[~np.isnan(outcomes)])
    count, failures, start = len(values), len(outcomes) - len(values), float(law.shift)
    low, high, *bulk = np.quantile(values[np.isfinite(values)], [0.002, 0.995, 0.1, 0.9])
    low, high = min(low, start), max(high, start + law.weights.sum() + 4 * np.sqrt(2 * np.sum(law.weights**2)))
    log = bool(low > 0) and spans_decades(*bulk)
    left, right = padded((low, high), log, 0.03, 0.03) if high > low else (low - 1, high + 1)
    # The law can rise from its start with infinite slope, so the points crowd there.
    shares = np.linspace(0, 1, 254) ** 4
    points = np.concatenate([[left, start - 1e-6 * (start - left)], start + (right - start) * shares])
    limit = np.asarray(law.cdf(points))
    # The Dvoretzky-Kiefer-Wolfowitz bound.
    band = np.sqrt(np.log(2 / 0.05) / (2 * count))

    ax = axes(ax)
    ranks = np.linspace(0, count - 1, min(count, _MOST_STEPS)).astype(int)
    # Infinite outcomes count, so they are drawn just out of view.
    steps = np.clip([-np.inf, *values[ranks], np.inf], *padded((left, right), log))
    title = f"{count:,} runs" + (f" ({failures:,} more failed)" if failures else "")
    ax.step(steps, [0, *(ranks + 1) / count, 1], where="post", color=DARK, linewidth=1.4, label=title)
    ax.plot(points, limit, color=ACCENT, linestyle="--", linewidth=1.6, label="limit law")
    edges = np.clip([limit - band, limit + band], 0, 1)
    ax.fill_between(points, *edges, color=LIGHT, linewidth=0, label="95% band of simulation error")
    ax.set(xscale="log" if log else "linear", xlim=(left, right), ylim=(-0.02, 1.02))
    label_axes(ax, law.name if label is None else label, "probability at or below")
    legend(ax, loc="lower right")
    return ax
