"""The confidence intervals of the fits in a sweep, in a form that a checkpoint can keep for any level."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.special import stdtrit

from darkmatter_jax.report import Printable
from darkmatter_jax.report.columns import named
from darkmatter_jax.sweeps.trees import merged


def _laws(node: Any, part: int) -> Any:
    if isinstance(node, Printable):
        return node.interval_laws()[part]
    node = node._asdict() if hasattr(node, "_asdict") else node
    if isinstance(node, Mapping):
        return {name: _laws(child, part) for name, child in node.items()}
    return [_laws(child, part) for child in node if child is not None] if isinstance(node, list | tuple) else {}


class Intervals(NamedTuple):
    """The scale and the degrees of freedom of each estimate's Student interval, by the estimate's name."""

    scales: Mapping[str, np.ndarray]
    df: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, output: Any) -> Intervals:
        """Those of every fit in an output."""
        return cls(*(dict(named(_laws(output, part))) for part in range(2)))

    @classmethod
    def of_sections(cls, outputs: Sequence[tuple[np.ndarray, Any]], shape: tuple[int, ...]) -> Intervals:
        """The same for pairs of cells and their output, on a grid of this shape."""
        found = [(cells, cls.of(output)) for cells, output in outputs]
        return cls(*(dict(merged([(cells, own[part]) for cells, own in found], shape)) for part in range(2)))

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray]) -> Intervals:
        names = json.loads(str(arrays[0]))
        return cls(dict(zip(names, arrays[1::2], strict=True)), dict(zip(names, arrays[2::2], strict=True)))

    def to_arrays(self) -> list[np.ndarray]:
        """The names as JSON, and then the scale and the degrees of freedom for each."""
        pairs = ((self.scales[name], self.df[name]) for name in self.scales)
        return [np.array(json.dumps(list(self.scales))), *(array for pair in pairs for array in pair)]

    def half_widths(self, level: float) -> dict[str, np.ndarray]:
        return {name: scale * stdtrit(self.df[name], (1 + level) / 2) for name, scale in self.scales.items()}


NO_INTERVALS = Intervals({}, {})
