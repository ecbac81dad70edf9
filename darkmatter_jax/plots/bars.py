"""The eigenvalues, and the fragility by parameter and by restriction, as bars on one scale."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from matplotlib.axes import Axes

from darkmatter_jax.inference.fragility_interval import FragilityInterval
from darkmatter_jax.inputs.checks import require_count, suggests_keywords
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.plots.canvas import DARK, LIGHT, LITERAL, MIDDLE, axes, fitted, one_fragility, spans_decades
from darkmatter_jax.report import number

_ROW_INCHES = 0.24
_HEADING_ROWS = 1.5


class _Group(NamedTuple):
    heading: str
    names: list[str]
    values: np.ndarray
    colour: str

    @property
    def pitch(self) -> float:
        """The rows that each bar takes, which is more if a name has two lines."""
        return 1.6 if any("\n" in name for name in self.names) else 1.0


def _ordinal(rank: int) -> str:
    suffix = "th" if rank % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(rank % 10, "th")
    return f"{rank}{suffix}" if rank > 1 else "worst case"


def _group(heading: str, names: Sequence[str], values: Any, colour: str, most: int | None, keep: str) -> _Group:
    """The ``most`` highest or lowest bars: in their given order if that is all of them, and otherwise by size."""
    values = np.asarray(values, float)
    kept = np.argsort(values if keep == "lowest" else -values, kind="stable")[:most]
    kept = np.sort(kept) if len(kept) == len(values) else kept
    heading += f" ({keep} {len(kept)} of {len(values)})" if len(kept) < len(values) else ""
    return _Group(heading, [fitted(names[at]) for at in kept], values[kept], colour)


def _groups(result: Fragility, most: int | None) -> list[_Group]:
    ranks = [_ordinal(rank + 1) for rank in range(len(result.eigenvalues))]
    title, without = "Eigenvalues of the feature" if result.of_feature else "Eigenvalues", result.by_restriction
    groups = [
        _group(title, ranks, result.eigenvalues, DARK, most, "highest"),
        _group("Each parameter alone", result.names, result.flat_by_parameter, MIDDLE, most, "highest"),
        _group("Worst case without a restriction", list(without), list(without.values()), LIGHT, most, "lowest"),
    ]
    return [group for group in groups if group.names]


@suggests_keywords
def fragility(
    result: Fragility | FragilityInterval,
    *,
    most: int | None = 10,
    symbols: Mapping[str, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the eigenvalues, each parameter's fragility, and the worst case without each restriction.

    Bars start at 1, where prices add nothing. A short bar among the restrictions marks the price that does the work.

    Args:
        result: What ``dm.fragility`` or ``dm.fragility_interval`` returned.
        most: The most bars in each group, or None for all. The highest are kept, or the lowest for restrictions.
        symbols: Mathtext to draw in place of names, such as ``{"rho": "$\\rho$"}``. Other names stay text.
        ax: The axes to draw on. The default is a new figure, as tall as the bars need.

    Returns:
        The axes that were drawn on.
    """
    groups = _groups(one_fragility(result), None if most is None else require_count("most", most, 1))
    height = sum(_HEADING_ROWS + group.pitch * len(group.names) for group in groups)
    names = [name for group in groups for name in group.names]
    widest = max(len(line) for name in names for line in name.split("\n"))
    ax = axes(ax, (4.8 + 0.08 * widest, 0.7 + _ROW_INCHES * height))

    top, ticks = 0.0, []
    for group in groups:
        heading = {"fontweight": "bold", "va": "center", "transform": ax.get_yaxis_transform()}
        ax.text(0.01, top + 0.6 * _HEADING_ROWS, group.heading, **heading, **LITERAL)
        rows = top + _HEADING_ROWS + group.pitch * (np.arange(len(group.names)) + 0.5)
        bars = ax.barh(rows, group.values - 1, 0.7, left=1, color=group.colour, edgecolor=DARK, linewidth=0.6)
        ax.bar_label(bars, [number(value) for value in group.values], padding=3, fontsize="small", **LITERAL)
        top, ticks = top + _HEADING_ROWS + group.pitch * len(group.names), [*ticks, *rows]

    # The floor keeps rounding error around 1 from being magnified into bars.
    highest = max(1.1, *(group.values.max() for group in groups))
    if spans_decades(1, highest):
        ax.set_xscale("log")
    ax.set_xlim(1, highest**1.2 if spans_decades(1, highest) else 1 + 1.15 * (highest - 1))
    ax.set_ylim(top + 0.2, 0)
    drawn = {fitted(name): symbol for name, symbol in (symbols or {}).items()}
    ax.set_yticks(ticks, [drawn.get(name, name) for name in names], **LITERAL)
    for name, label in zip(names, ax.get_yticklabels(), strict=True):
        label.set_parse_math(name in drawn)
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel("Full over baseline information (1: prices add nothing)", **LITERAL)
    return ax
