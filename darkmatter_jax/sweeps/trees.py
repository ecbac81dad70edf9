"""From a function's output to a flat list of arrays, and from the arrays of every run back to trees."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from darkmatter_jax.report import Printable


class Fields(dict[str, Any]):
    """A dict whose entries are attributes too, so that it can stand for a result object."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no field {name!r} here, only {', '.join(self)}.")
        return self[name]


jax.tree_util.register_pytree_node(
    Fields,
    lambda fields: ([fields[name] for name in sorted(fields)], tuple(sorted(fields))),
    lambda names, children: Fields(zip(names, children, strict=True)),
)


def rebuilt(layout: Any, leaf: Callable[[int], Any], mapping: type[dict[str, Any]] = dict) -> Any:
    """A layout with ``leaf(position)`` in place of each position."""
    if isinstance(layout, dict):
        return mapping({name: rebuilt(child, leaf, mapping) for name, child in layout.items()})
    return [rebuilt(child, leaf, mapping) for child in layout] if isinstance(layout, list) else leaf(layout)


class Outline(NamedTuple):
    """Where the parts of an output lie in a list of arrays."""

    layout: Any  # plain dicts and lists of positions, with each result object reduced to its main fields
    structure: Any = None  # of the output itself, unless it was loaded from a checkpoint
    positions: Sequence[int] = ()  # of the structure's leaves, and then of any main fields that are not among them

    def moved(self, positions: Sequence[int]) -> Outline:
        """The same outline, with array i now at ``positions[i]``."""
        return Outline(rebuilt(self.layout, positions.__getitem__), self.structure, positions)

    def output(self, arrays: Sequence[np.ndarray]) -> Any:
        """The function's own pytree if it is known, or else its main fields."""
        if self.structure is None:
            return rebuilt(self.layout, arrays.__getitem__, Fields)
        return self.structure.unflatten([arrays[position] for position in self.positions[: self.structure.num_leaves]])


def outline(output: Any) -> tuple[list[Any], Outline]:
    """The arrays of an output, and how to put them back."""
    leaves, structure = jax.tree.flatten(output)
    positions = {id(leaf): position for position, leaf in enumerate(leaves)}

    def tidy(node: Any) -> Any:
        node = node.tidy() if isinstance(node, Printable) else node
        node = node._asdict() if hasattr(node, "_asdict") else node
        if isinstance(node, Mapping):
            return {str(name): tidy(child) for name, child in node.items() if child is not None}
        if jax.tree_util.all_leaves([node]):
            if positions.setdefault(id(node), len(leaves)) == len(leaves):
                leaves.append(node)
            return positions[id(node)]
        children = node if isinstance(node, list | tuple) else jax.tree.leaves(node)
        return [tidy(child) for child in children if child is not None]

    return leaves, Outline(tidy(output), structure)


def merged(parts: Sequence[tuple[np.ndarray, Any]], shape: tuple[int, ...], name: str = "value") -> Any:
    """One tree over a grid of this shape, from pairs of cells and a tree whose arrays run along those cells.

    A number that some cells lack is NaN in them.
    """
    nodes = [node for _, node in parts]
    if all(isinstance(node, Mapping) for node in nodes):
        names = dict.fromkeys(name for node in nodes for name in node)
        return Fields(
            (name, merged([(cells, node[name]) for cells, node in parts if name in node], shape, name))
            for name in names
        )
    if all(isinstance(node, list) for node in nodes):
        return [
            merged([(cells, node[index]) for cells, node in parts if index < len(node)], shape, name)
            for index in range(max(map(len, nodes)))
        ]
    if any(isinstance(node, Mapping | list) for node in nodes) or len({node.shape[1:] for node in nodes}) > 1:
        raise ValueError(
            f"The output {name!r} has different shapes in different cells of the grid. Return the same shape from all, "
            "or make one call for each shape."
        )
    count = math.prod(shape)
    dtype = np.result_type(*(node.dtype for node in nodes))
    # A cell without a result has no failure to report.
    has_gaps = sum(len(cells) for cells, _ in parts) < count and name != "status"
    filler = np.array(np.nan, np.result_type(dtype, float)) if has_gaps else np.zeros((), dtype)
    whole = np.full((count, *nodes[0].shape[1:]), filler)
    for cells, node in parts:
        whole[cells] = node
    return whole.reshape(*shape, *whole.shape[1:])
