"""What the plots share: axes, colours, literal text, and the check of a result."""

from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes

from darkmatter_jax.inference.fragility_interval import measure_in
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.status import Status, is_traced

# Far enough apart in lightness to differ in grey print.
LIGHT = "#c9dcec"
MIDDLE = "#6f9fc8"
DARK = "#12304f"
ACCENT = "#c8551b"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Options under which a text's dollar signs, underscores and backslashes are drawn as they are."""
IN_WORDS = {"worst_case": "worst case λ₁", "dark_matter": "dark matter λ₁ − 1", "total": "total fragility"}
"""How a figure names the fields of the measure."""

_LINE = 30
_WIDE_RATIO = 30


def axes(ax: Axes | None, size: tuple[float, float] = (5.6, 4.2)) -> Axes:
    """The user's axes, or those of a new figure with this size in inches."""
    if find_spec("matplotlib") is None:
        hint = 'Plots need matplotlib. Install it with pip install ".[plots]" in your clone of darkmatter_jax.'
        raise ModuleNotFoundError(hint, name="matplotlib")
    if ax is None:
        return pyplot.figure(figsize=size, layout="constrained").add_subplot()
    if not isinstance(ax, Axes):
        raise TypeError(f"`ax` must be one matplotlib Axes, but is a {type(ax).__name__}.")
    return ax


def fitted(name: Any, width: int = _LINE) -> str:
    """A name on at most two lines. A longer one loses its middle, since names mostly differ at their ends."""
    text = str(name)
    if len(text) <= width:
        return text
    if len(text) > 2 * width:
        return f"{text[:width]}\n...{text[3 - width :]}"
    breaks = [at for at in range(len(text) - width, width + 1) if text[at - 1] in " _."]
    cut = min(breaks, key=lambda at: abs(2 * at - len(text)), default=width)
    return f"{text[:cut]}\n{text[cut:]}"


def label_axes(ax: Axes, x: Any, y: Any) -> None:
    """Name both axes."""
    ax.set_xlabel(fitted(x, 60), **LITERAL)
    ax.set_ylabel(fitted(y, 45), **LITERAL)


def legend(ax: Axes, **options: Any) -> None:
    """Add a legend of literal text."""
    for text in ax.legend(**{"fontsize": "small", "edgecolor": "none", "framealpha": 0.85} | options).get_texts():
        text.set(**LITERAL)


def legend_above(ax: Axes, columns: int = 2) -> None:
    """Add a legend, if anything has a label, above axes that have no empty corner."""
    if ax.get_legend_handles_labels()[0]:
        legend(ax, loc="lower right", bbox_to_anchor=(1, 1), ncols=columns, borderaxespad=0)


def spans_decades(low: Any, high: Any) -> bool:
    """Whether this range calls for a log scale."""
    return bool(low > 0 and high >= _WIDE_RATIO * low)


def require_concrete(*values: Any) -> None:
    """Refuse values that have no numbers yet."""
    if is_traced(*values):
        raise TypeError("A traced result cannot be drawn. Plot it outside jit, vmap and grad.")


def require_success(status: Any, what: str) -> None:
    """Refuse a batch of results, or one that failed."""
    require_concrete(status)
    if np.ndim(status):
        raise ValueError(f"{what} is a batch of results. Select one with jax.tree.map(lambda leaf: leaf[i], results).")
    if (code := Status(int(status))) != Status.OK:
        raise ValueError(f"{what} failed ({code.name}), so there is nothing to draw. {code.explanation}")


def one_fragility(result: Any) -> Fragility:
    """A single successful result, on the host, where reading its fields compiles nothing."""
    result = measure_in(result)
    if not isinstance(result, Fragility):
        raise TypeError(f"`result` must be what dm.fragility returns, but is a {type(result).__name__}.")
    require_success(result.status, "`result`")
    return jax.device_get(result)
