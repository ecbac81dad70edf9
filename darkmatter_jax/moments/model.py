"""A baseline model of fundamentals together with the restrictions that prices add."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import equinox as eqx

from darkmatter_jax.inputs.checks import listing, suggests_keywords
from darkmatter_jax.inputs.parameters import Params, as_names

Moments = Callable[[Params, Any], Any]
"""``moments(params, data)``: an (n, k) array, or a dict of named (n,) and (n, j) arrays."""


def as_blocks(output: Any, name: str) -> dict[Any, Any]:
    """What a moment function returned, as a dict. A bare array takes ``name``."""
    return dict(output) if isinstance(output, Mapping) else {name: output}


def _roles(nuisance: Any, fixed: Any) -> tuple[tuple[Any, ...], ...]:
    """The nuisance names, the fixed names, and a value or None for each of those."""
    names = as_names(fixed)
    if both := [name for name in as_names(nuisance) if name in names]:
        raise ValueError(f"{listing(both)} cannot be both nuisance and fixed. Choose one.")
    return as_names(nuisance), names, tuple(fixed.values()) if isinstance(fixed, Mapping) else (None,) * len(names)


class Model(eqx.Module):
    """Baseline moments, and the restrictions that the full model adds to them.

    A model is itself a moment function, which returns the baseline's moments and then the restrictions.
    It can be passed as an argument through ``jit`` and ``vmap``.

    Args:
        baseline: The moment function of the fundamentals. It must identify every parameter that is neither
            nuisance nor fixed.
        restrictions: The moment function of the pricing restrictions.
        nuisance: Parameters that only the restrictions use and that are unknown, so that they absorb information.
        fixed: Parameters that are taken as known: their names, or a dict from names to values.

    A name is a key of the parameter dict, an element such as ``"beta[1]"``, or an index into a flat array.
    """

    baseline: Moments = eqx.field(static=True)
    restrictions: Moments = eqx.field(static=True)
    nuisance: tuple[Any, ...] = eqx.field(static=True)
    fixed: tuple[Any, ...] = eqx.field(static=True)
    _values: tuple[Any, ...]

    @suggests_keywords
    def __init__(self, baseline: Moments, restrictions: Moments, nuisance: Any = (), fixed: Any = ()) -> None:
        for name, function in (("baseline", baseline), ("restrictions", restrictions)):
            if not callable(function):
                raise TypeError(f"`{name}` must be a function of (params, data), but is a {type(function).__name__}.")
        self.baseline = baseline
        self.restrictions = restrictions
        self.nuisance, self.fixed, self._values = _roles(nuisance, fixed)

    def with_roles(self, nuisance: Any = (), fixed: Any = ()) -> Self:
        """The same moments, with these roles in place of the model's own."""
        changed = copy.copy(self)
        for name, value in zip(("nuisance", "fixed", "_values"), _roles(nuisance, fixed), strict=True):
            object.__setattr__(changed, name, value)
        return changed

    @property
    def fixed_values(self) -> dict[Any, Any]:
        """Each fixed name with its value, or with None if the parameters give that."""
        return dict(zip(self.fixed, self._values, strict=True))

    @property
    def baseline_alone(self) -> Moments:
        """The moments of the model without its restrictions."""
        return self.baseline

    def parts(self, params: Params, data: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """The named moments of the baseline and of the restrictions."""
        baseline = as_blocks(self.baseline(params, data), "baseline")
        restrictions = as_blocks(self.restrictions(params, data), "restrictions")
        if shared := [name for name in restrictions if name in baseline]:
            raise ValueError(f"The baseline and the restrictions both have a moment {listing(shared)}. Rename one.")
        return baseline, restrictions

    def __call__(self, params: Params, data: Any) -> dict[Any, Any]:
        baseline, restrictions = self.parts(params, data)
        return baseline | restrictions


def require_model(model: Any) -> Model:
    """Refuse a bare moment function where a baseline and restrictions are needed."""
    if not isinstance(model, Model):
        raise TypeError(f"`model` must be a dm.Model(baseline=..., restrictions=...), but is a {type(model).__name__}.")
    return model
