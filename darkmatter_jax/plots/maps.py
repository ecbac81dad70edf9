"""A number over the two axes of a sweep."""

from collections.abc import Sequence
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import listing, require, require_choice, suggests_keywords
from darkmatter_jax.plots.canvas import IN_WORDS, axes, legend_above
from darkmatter_jax.plots.surface import Axis, draw_cells, draw_contours
from darkmatter_jax.sweeps.result import Sweep


def _plane(sweep: Sweep) -> list[Axis]:
    grid = sweep.grid
    require(grid.is_product, "A map needs a product grid, not a table of points. Give `sweep` a dict of two axes.")
    varied = {
        name: np.asarray(column) for name, column in zip(grid.names, grid.columns, strict=True) if len(column) > 1
    }
    require(
        len(varied) == 2,
        f"A map needs two axes with several values, but the sweep has {len(varied)}. Give any other axis one value.",
    )
    return [Axis.of(name, values) for name, values in varied.items()]


def _quantity(names: Sequence[str], quantity: str | None) -> str:
    if quantity is not None:
        require_choice("quantity", quantity, names)
        return quantity
    likely = [name for name in names if name.rpartition(".")[2] == "worst_case"] or names
    require(len(likely) == 1, f"Give `quantity`, one of {listing(names)}.")
    return likely[0]


@suggests_keywords
def fragility_map(
    sweep: Sweep, quantity: str | None = None, *, levels: Any = None, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a number over the two axes of a sweep, with contours. The first axis runs across.

    A cell shows the median of its successful runs. It is blank and hatched if it has none, and is marked if only
    some succeeded. A run with a number that is not finite counts as failed.

    Args:
        sweep: What ``dm.sweep`` returned for a product grid, in which two axes have more than one value.
        quantity: A column of ``sweep.to_frame()``. The default is the worst case, or else the only output.
        levels: The values at which to draw contours. The default is round numbers, and ``()`` draws none.
        label: The name of the quantity, for the colour bar.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.
    """
    if not isinstance(sweep, Sweep):
        raise TypeError(f"`sweep` must be what dm.sweep returns, but is a {type(sweep).__name__}.")
    x, y = _plane(sweep)
    columns = sweep.successes()
    quantity = _quantity(list(columns), quantity)
    levels = None if levels is None else np.ravel(as_real(levels, "`levels`"))
    runs = columns[quantity].reshape(len(x.values), len(y.values), -1)[x.order][:, y.order].swapaxes(0, 1)
    require(
        np.isfinite(runs).any(), f"No run gave a finite {quantity!r}, so there is nothing to draw. See sweep.failures."
    )
    if label is None:
        owner, _, field = quantity.rpartition(".")
        label = f"{owner} {IN_WORDS[field]}".strip() if field in IN_WORDS else quantity
        label += f", median of {sweep.replications:,} runs" if sweep.replications > 1 else ""

    ax = axes(ax)
    surface = draw_cells(ax, x, y, runs, label)
    legend_above(ax)
    draw_contours(ax, x, y, surface, levels)
    return ax
