"""Parameters as users write them, and as the flat vector that the numerics take."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.inputs.arrays import as_real, first_bad_entry, is_frame, row_labels
from darkmatter_jax.inputs.checks import unknown
from darkmatter_jax.inputs.size import require_size
from darkmatter_jax.status import is_traced

Params = Any
"""A dict of scalars and arrays, or one flat array or list."""


def as_names(names: Any) -> tuple[Any, ...]:
    """One name or several, as a tuple."""
    return tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)


def element_names(name: Any, shape: tuple[int, ...]) -> list[str]:
    """``name`` for a scalar; ``name[0]``, ``name[1]`` and so on for an array."""
    indices = itertools.product(*map(range, shape))
    return [f"{name}[{','.join(map(str, index))}]" if index else str(name) for index in indices]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each named parameter lies in the flat vector. ``keys`` is None for a bare array."""

    keys: tuple[Any, ...] | None
    shapes: tuple[tuple[int, ...], ...]

    @functools.cached_property
    def _spans(self) -> dict[Any, range]:
        stops = list(itertools.accumulate(map(math.prod, self.shapes)))
        return dict(zip(self.keys or ("params",), map(range, [0, *stops], stops), strict=False))

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each element of the flat vector."""
        return tuple(name for pair in zip(self._spans, self.shapes, strict=True) for name in element_names(*pair))

    def positions(self, names: Iterable[Any]) -> tuple[int, ...]:
        """The elements that names refer to: a whole parameter, an element like ``beta[1]``, or a bare array's index."""
        if not (names := list(names)):
            return ()
        known = {name: [index] for index, name in enumerate(self.names)} | self._spans
        if self.keys is None:
            known |= {index: [index] for index in range(len(self.names))}
        for name in names:
            if name not in known:
                raise unknown("parameter", name, known)
        return tuple(sorted({index for name in names for index in known[name]}))

    def structure(self, leaves: Sequence[Any]) -> Params:
        """One array per parameter, arranged as the user gave them."""
        return leaves[0] if self.keys is None else dict(zip(self.keys, leaves, strict=True))

    def split(self, values: Any) -> list[Any]:
        """One array per parameter, from flat values along the last axis."""
        pairs = zip(self._spans.values(), self.shapes, strict=True)
        return [values[..., span.start : span.stop].reshape((*values.shape[:-1], *shape)) for span, shape in pairs]

    def leaves(self, values: Array, free: Array, positions: Sequence[int]) -> list[Array]:
        """One array per parameter, from ``values`` with the elements at ``positions`` replaced by ``free``."""
        slots, leaves = {position: slot for slot, position in enumerate(positions)}, []
        for span, shape in zip(self._spans.values(), self.shapes, strict=True):
            # A fixed parameter stays clear of `free`, or an infinite derivative in it would turn the rest to NaN.
            leaf = values[span.start : span.stop]
            moved = [slots[position] for position in span if position in slots]
            if moved == list(range(slots.get(span.start, 0), slots.get(span.start, 0) + len(span))) and moved:
                leaf = free[moved[0] : moved[-1] + 1]
            elif moved:
                leaf = jnp.where(np.isin(span, positions), free[np.array([slots.get(at, 0) for at in span])], leaf)
            leaves.append(leaf.reshape(shape))
        return leaves

    def spread(self, values: Any, positions: Sequence[int], filler: float) -> Params:
        """Values for the elements at ``positions`` (last axis), arranged as the user's parameters.

        Parameters with no such element are left out; other elements of an array get ``filler``.
        """
        whole = jnp.full((*values.shape[:-1], len(self.names)), filler).at[..., np.array(positions)].set(values)
        pairs = zip(self._spans.items(), self.split(whole), strict=True)
        parts = {key: part for (key, span), part in pairs if set(span) & set(positions)}
        return parts["params"] if self.keys is None else parts


def flatten(params: Params, *, batched: bool = False) -> tuple[Layout, Any]:
    """The layout and the flat float64 vector. With ``batched``, a leading axis runs over parameter values."""
    if hasattr(params, "params") and hasattr(params, "report"):
        raise TypeError(
            "Give the result's `params`, not the result itself. Its options are not inherited, so repeat any "
            "`covariance` here, and name any parameters that it held fixed in dm.Model(fixed=...)."
        )
    if is_frame(params) and not batched and len(params) > len(params.columns):
        raise TypeError("The parameters are a data frame. Were the arguments swapped? The order is (params, data).")
    if row_labels(params) is not None and not batched and params.index.dtype.kind == "O":
        params = params.to_dict()
    elif hasattr(params, "columns"):
        params = {name: params[name] for name in params.columns}
    named = params if isinstance(params, Mapping) else {"params": params}
    # Before conversion, which can copy, and again after it, since a list has no shape until then.
    require_size(parameters=sum(math.prod(getattr(value, "shape", ())[batched:]) for value in named.values()))
    leaves = [as_real(value, f"Parameter {name!r}") for name, value in named.items()]
    if not sum(leaf.size for leaf in leaves):
        raise ValueError("There are no parameters. Give a dict of numbers and arrays, or one flat array.")
    xp = jnp if is_traced(leaves) else np

    batch: tuple[int, ...] = ()
    if batched:
        lengths = {name: len(leaf) for name, leaf in zip(named, leaves, strict=True) if leaf.ndim}
        if len(set(lengths.values())) != 1:
            raise ValueError(
                "With batched=True every parameter is one shared number or has the batch as its leading axis, "
                f"but the leading axes are {lengths}."
            )
        batch = (max(lengths.values()),)
        leaves = [leaf if leaf.ndim else xp.broadcast_to(leaf, batch) for leaf in leaves]

    layout = Layout(tuple(named) if named is params else None, tuple(leaf.shape[len(batch) :] for leaf in leaves))
    require_size(parameters=sum(map(math.prod, layout.shapes)))
    values = xp.concatenate([xp.asarray(leaf).reshape((*batch, -1)) for leaf in leaves], axis=-1)
    if xp is np and (bad := first_bad_entry(values)):
        raise ValueError(f"Parameter {layout.names[bad[0][-1]]!r} has {bad[1]}. Give it a finite value.")
    return layout, values
