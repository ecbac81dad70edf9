"""The half-widths of a sweep's confidence intervals: from its result objects, or as a checkpoint keeps them."""

import json
from collections.abc import Callable, Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from darkmatter_jax.inputs.checks import require
from darkmatter_jax.report import Printable
from darkmatter_jax.sweeps.trees import merged, named

HalfWidths = Callable[[float], Any]
"""From a level to a tree of half-widths, laid out like the estimates."""

_STORED_LEVELS = (0.8, 0.9, 0.95, 0.99)


def of_output(node: Any, level: float) -> Any:
    """The half-widths of every fit in an output."""
    if isinstance(node, Printable):
        return node.half_widths(level)
    node = node._asdict() if hasattr(node, "_asdict") else node
    if isinstance(node, Mapping):
        return {str(name): of_output(child, level) for name, child in node.items() if child is not None}
    return [of_output(child, level) for child in node if child is not None] if isinstance(node, list | tuple) else {}


def of_sections(outputs: Sequence[tuple[np.ndarray, Any]], shape: tuple[int, ...], level: float) -> Any:
    """The same for pairs of cells and their output, on a grid of this shape."""
    return merged([(cells, dict(named(of_output(output, level)))) for cells, output in outputs], shape)


def to_arrays(half_widths: HalfWidths) -> list[np.ndarray]:
    """The estimates' names, and then an array for each with a leading axis of levels. Empty if there are none."""
    tables = [dict(named(half_widths(level))) for level in _STORED_LEVELS]
    arrays = [np.stack([table[name] for table in tables]) for name in tables[0]]
    return [np.array(json.dumps(list(tables[0]))), *arrays] if arrays else []


def from_arrays(stored: Sequence[np.ndarray], level: float) -> Any:
    """The half-widths at any level, exact at the stored ones.

    The log ratio of Student's quantile to the normal quantile z is almost a line in z², so a cubic joins them closely.
    """
    require(
        level <= max(_STORED_LEVELS),
        f"A loaded sweep has intervals up to the level {max(_STORED_LEVELS)}. Repeat its call to get any other.",
    )
    *nodes, z = (NormalDist().inv_cdf((1 + each) / 2) for each in (*_STORED_LEVELS, level))
    weights = [
        np.prod([(z**2 - other**2) / (node**2 - other**2) for other in nodes if other != node]) for node in nodes
    ]

    def at_level(widths: np.ndarray) -> np.ndarray:
        if level in _STORED_LEVELS:
            return widths[_STORED_LEVELS.index(level)]
        ratios = (widths.T / nodes) / np.where(widths[0] > 0, widths[0], np.inf).T[..., None]
        return z * widths[0] * np.prod(np.where(ratios > 0, ratios, 1) ** weights, axis=-1).T

    return dict(zip(json.loads(str(stored[0])), map(at_level, stored[1:]), strict=True))
