"""The dark matter of several economies, on one scale."""

lazy from matplotlib.axes import Axes

from darkmatter_jax.economies.ranking import Ranking
from darkmatter_jax.plots.canvas import DARK, IN_WORDS, LITERAL, axes, fitted, spans_decades


def ranking(result: Ranking, *, ax: Axes | None = None) -> Axes:
    """Draw each economy's dark matter, with two Monte Carlo errors on each side and the parameters that carry it.

    Args:
        result: What ``dm.models.compare`` returned.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.
    """
    if not isinstance(result, Ranking):
        raise TypeError(f"`result` must be what dm.models.compare returns, but is a {type(result).__name__}.")
    rows = result.rows()
    ax = axes(ax, (6.4, 0.9 + 0.55 * len(rows)))
    values = [row["dark_matter"] for row in rows.values()]
    for place, (value, row) in enumerate(zip(values, rows.values(), strict=True)):
        ax.errorbar(value, place, xerr=2 * row["monte_carlo_error"], fmt="o", color=DARK, capsize=3)
        above = {"xytext": (0, 7), "textcoords": "offset points", "ha": "center", "fontsize": "small"}
        ax.annotate(", ".join(row["carried_by"]), (value, place), **above, **LITERAL)
    if spans_decades(min(values), 3 * max(values)):
        ax.set_xscale("log")
    names = [fitted(label) + ("\n(rejected)" if row["rejected"] else "") for label, row in rows.items()]
    ax.set_yticks(range(len(rows)), names, **LITERAL)
    ax.set_ylim(len(rows) - 0.5, -0.7)
    ax.margins(x=0.15)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel(f"{IN_WORDS['dark_matter']}, ± 2 Monte Carlo errors", **LITERAL)
    return ax
