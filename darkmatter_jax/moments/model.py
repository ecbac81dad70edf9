"""A baseline model of fundamentals together with the restrictions that prices add."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp

from darkmatter_jax.inputs.checks import listing, suggests_keywords
from darkmatter_jax.inputs.parameters import Params, as_names

Moments = Callable[[Params, Any], Any]
"""``moments(params, data)``: an (n, k) array, or a dict of named (n,) and (n, j) arrays."""


def as_blocks(output: Any, name: str) -> dict[Any, Any]:
    """What a moment function returned, as a dict. A bare array takes ``name``."""
    return dict(output) if isinstance(output, Mapping) else {name: output}


def on_priced_rows(
    baseline: dict[Any, Any], restrictions: dict[Any, Any], priced: Any, *, apart: bool = True
) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The restrictions in the priced rows alone, and the baseline in those rows and in the rest as two sets of moments.

    The restrictions can then be corrected by the baseline's errors in their own rows (Lynch and Wachter 2013).
    """
    priced = jnp.asarray(priced) > 0

    def within(rows: Any, blocks: dict[Any, Any], suffix: str = "") -> dict[Any, Any]:
        for name, block in blocks.items():
            if rows.shape != block.shape[:1]:
                raise ValueError(
                    f"`restriction_rows` gave shape {rows.shape}, but moment {name!r} has {len(block)} rows. Give one "
                    "True or False for each row of the moments."
                )
        return {f"{name}{suffix}" if suffix else name: jnp.where(rows, block.T, 0).T for name, block in blocks.items()}

    if apart:
        baseline = within(priced, baseline) | within(~priced, baseline, " (without prices)")
    return baseline, within(priced, restrictions)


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
        restriction_rows: For prices that start later than fundamentals, a function of the data that is True in each
            row with prices. Values that are missing only from the other rows' restrictions then do no harm.

    A name is a key of the parameter dict, an element such as ``"beta[1]"``, or an index into a flat array.
    """

    baseline: Moments = eqx.field(static=True)
    restrictions: Moments = eqx.field(static=True)
    nuisance: tuple[Any, ...] = eqx.field(static=True)
    fixed: tuple[Any, ...] = eqx.field(static=True)
    _values: tuple[Any, ...]
    restriction_rows: Callable[[Any], Any] | None = eqx.field(static=True, default=None, kw_only=True)

    @suggests_keywords
    def __init__(
        self,
        baseline: Moments,
        restrictions: Moments,
        nuisance: Any = (),
        fixed: Any = (),
        *,
        restriction_rows: Callable[[Any], Any] | None = None,
    ) -> None:
        for name, function in (("baseline", baseline), ("restrictions", restrictions)):
            if not callable(function):
                raise TypeError(f"`{name}` must be a function of (params, data), but is a {type(function).__name__}.")
        if not (restriction_rows is None or callable(restriction_rows)):
            raise TypeError('`restriction_rows` must be a function of the data, such as lambda d: d["year"] >= 1930.')
        self.restriction_rows = restriction_rows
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
        if self.restriction_rows is not None:
            baseline, restrictions = on_priced_rows(baseline, restrictions, self.restriction_rows(data))
        return baseline | restrictions


def require_model(model: Any) -> Model:
    """Refuse a bare moment function where a baseline and restrictions are needed."""
    if not isinstance(model, Model):
        raise TypeError(f"`model` must be a dm.Model(baseline=..., restrictions=...), but is a {type(model).__name__}.")
    return model
