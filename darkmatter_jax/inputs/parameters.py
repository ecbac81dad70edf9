"""Parameters as users write them, and as the flat vector that the numerics take."""

import abc
import collections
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
from darkmatter_jax.inputs.checks import listing, require, unknown
from darkmatter_jax.inputs.size import require_size
from darkmatter_jax.report.columns import element_names
from darkmatter_jax.status import is_traced

Params = Any
"""A dict of scalars and arrays, one flat array or list, or a fit."""
Values = Any
"""Every parameter in one flat NumPy or JAX vector, fixed ones included."""
Bounds = Any
"""A dict from names to ``(low, high)``, or one pair for each element of a flat array. None leaves a side open."""


def as_names(names: Any) -> tuple[Any, ...]:
    """One name or several, as a tuple."""
    return tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each named parameter lies in the flat vector. ``keys`` is None for a bare array."""

    keys: tuple[Any, ...] | None
    shapes: tuple[tuple[int, ...], ...]
    labels: tuple[tuple[Any, tuple[str, ...]], ...] = ()  # each labelled parameter's key, and its elements' labels

    @functools.cached_property
    def _spans(self) -> dict[Any, range]:
        stops = list(itertools.accumulate(map(math.prod, self.shapes)))
        return dict(zip(self.keys or ("params",), map(range, [0, *stops], stops, strict=False), strict=False))

    @functools.cached_property
    def _numbered(self) -> list[list[str]]:
        return [element_names(*pair) for pair in zip(self._spans, self.shapes, strict=True)]

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each element of the flat vector."""
        labelled = {key: [f"{key}[{label}]" for label in labels] for key, labels in self.labels}
        pairs = zip(self._spans, self._numbered, strict=True)
        return tuple(name for key, numbered in pairs for name in labelled.get(key, numbered))

    def positions(self, names: Iterable[Any]) -> tuple[int, ...]:
        """The elements that names refer to: a whole parameter, an element like ``beta[1]``, or a bare array's index."""
        if not (names := list(names)):
            return ()
        spellings = (*enumerate(self.names), *enumerate(itertools.chain(*self._numbered)))
        known = {name: [index] for index, name in spellings} | self._spans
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


class Fitted(abc.ABC):
    """An estimate, which can stand wherever parameters do. The class of fits registers itself here."""

    layout: Layout
    values: Values
    fixed: tuple[str, ...]
    signature: Any
    covariance_estimator: Any


def _require_distinct(labels: Iterable[Any], what: str) -> None:
    repeated = [label for label, count in collections.Counter(labels).items() if count > 1]
    require(not repeated, f"{what} has the label {listing(repeated)} more than once. Give each its own.")


def _element_labels(value: Any, what: str) -> tuple[str, ...] | None:
    """The labels of a pandas series or frame, unless they could be mistaken for positions."""
    if row_labels(value) is None:
        return None
    axes = [list(map(str, axis)) for axis in value.axes]
    for axis in axes:
        _require_distinct(axis, what)
    labels = tuple(map(",".join, itertools.product(*axes)))
    positions = map(",".join, itertools.product(*(map(str, range(length)) for length in value.shape)))
    return labels if set(labels).isdisjoint(positions) else None


def flatten(params: Params, *, batched: bool = False) -> tuple[Layout, Any]:
    """The layout and the flat float64 vector. With ``batched``, a leading axis runs over parameter values."""
    if isinstance(params, Fitted):
        require(
            params.values.ndim == 1 and not batched,
            "A batch of fits cannot stand for parameters, nor a fit for a batch. Use jax.vmap, or give its `params`.",
        )
        return params.layout, params.values if is_traced(params.values) else np.asarray(params.values)
    if hasattr(params, "params") and hasattr(params, "report"):
        raise TypeError("Give the result's `params`, not the result itself. Only a fit can stand for its parameters.")
    if is_frame(params) and not batched and len(params) > len(params.columns):
        raise TypeError("The parameters are a data frame. Were the arguments swapped? The order is (params, data).")
    if row_labels(params) is not None and not batched and params.index.dtype.kind == "O":
        _require_distinct(params.index, "The series of parameters")
        params = params.to_dict()
    elif hasattr(params, "columns"):
        _require_distinct(params.columns, "The frame of parameters")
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

    labels = {} if batched else {name: _element_labels(value, f"Parameter {name!r}") for name, value in named.items()}
    layout = Layout(
        tuple(named) if named is params else None,
        tuple(leaf.shape[len(batch) :] for leaf in leaves),
        tuple((name, found) for name, found in labels.items() if found),
    )
    require_size(parameters=sum(map(math.prod, layout.shapes)))
    values = xp.concatenate([xp.asarray(leaf).reshape((*batch, -1)) for leaf in leaves], axis=-1)
    if xp is np and (bad := first_bad_entry(values)):
        raise ValueError(f"Parameter {layout.names[bad[0][-1]]!r} has {bad[1]}. Give it a finite value.")
    return layout, values


def assign(values: Values, layout: Layout, name: Any, value: Any, what: str) -> Values:
    """The flat values with one parameter's elements replaced."""
    positions = np.array(layout.positions([name]))
    theirs = _element_labels(value, what)
    value = as_real(value, what).reshape(-1)
    if theirs and (ours := dict(layout.labels).get(name)):
        require(set(theirs) == set(ours), f"{what} has the labels {listing(theirs)}. Give {listing(ours)}.")
        value = value[[theirs.index(label) for label in ours]]
    require(len(value) in (1, len(positions)), f"{what} has {len(value)} values. Give one, or {len(positions)}.")
    require(value == value, f"{what} is missing (NaN).")
    if is_traced(values, value):
        return jnp.asarray(values).at[..., positions].set(value)
    values = np.array(values)
    values[..., positions] = value
    return values


def flat_bounds(bounds: Bounds, layout: Layout) -> list[Any]:
    """The lower and the upper bound of every element."""
    limits = [np.full(len(layout.names), side * np.inf) for side in (-1, 1)]
    if bounds is None:
        return limits
    if not isinstance(bounds, Mapping):
        if layout.keys is not None or len(bounds) != len(layout.names):
            raise TypeError(
                "`bounds` must map names to (low, high), or hold one pair for each element of a flat array."
            )
        bounds = dict(enumerate(bounds))
    for name, pair in bounds.items():
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(f"The bounds of {name!r} must be a pair (low, high), with None for an open side.")
        for side, value in enumerate(pair):
            if value is not None:
                limits[side] = assign(limits[side], layout, name, value, f"A bound of {name!r}")
    return limits
