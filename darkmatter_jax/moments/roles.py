"""The one owner of the parameters' roles: which are fixed and at what values, and which are θ or nuisance."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from darkmatter_jax.inputs.checks import listing, require, require_64_bit
from darkmatter_jax.inputs.parameters import Fitted, Layout, Params, Values, as_names, assign, flatten
from darkmatter_jax.inputs.size import require_size
from darkmatter_jax.moments.model import Model, Moments

Fixed = Any
"""One name, several, or a dict from names to values. None fixes nothing."""


@dataclasses.dataclass(frozen=True)
class Signature:
    """The roles, names and sizes of a problem.

    Attributes:
        layout: Where each parameter lies in the flat vector.
        free: The positions there of those that are not fixed, in the user's order.
        nuisance: The positions of the free ones that only the restrictions use. The rest are θ.
        moment_names: The baseline's moments, and then the restrictions.
        baseline_moments: How many are the baseline's.
        rows: The length of the sample.
    """

    layout: Layout
    free: tuple[int, ...]
    nuisance: tuple[int, ...] = ()
    moment_names: tuple[str, ...] = ()
    baseline_moments: int = 0
    rows: int = 0

    def _names(self, positions: tuple[int, ...]) -> tuple[str, ...]:
        return tuple(self.layout.names[position] for position in positions)

    @property
    def theta(self) -> tuple[int, ...]:
        return tuple(position for position in self.free if position not in self.nuisance)

    @property
    def is_theta(self) -> np.ndarray:
        """Which of the free parameters are θ."""
        return np.isin(self.free, self.nuisance, invert=True)

    @property
    def theta_first(self) -> np.ndarray:
        """The order of the free parameters that puts θ before the nuisance parameters."""
        return np.argsort(~self.is_theta, stable=True)

    @property
    def free_names(self) -> tuple[str, ...]:
        return self._names(self.free)

    @property
    def theta_names(self) -> tuple[str, ...]:
        return self._names(self.theta)

    @property
    def nuisance_names(self) -> tuple[str, ...]:
        return self._names(self.nuisance)

    @property
    def fixed_names(self) -> tuple[str, ...]:
        return self._names(tuple(sorted(set(range(len(self.layout.names))) - set(self.free))))

    @property
    def restriction_names(self) -> tuple[str, ...]:
        return self.moment_names[self.baseline_moments :]

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of the moment matrix."""
        return self.rows, len(self.moment_names)

    @property
    def matrix_bytes(self) -> int:
        return 8 * self.rows * len(self.moment_names)

    def with_moments(self, names: tuple[str, ...], baseline_moments: int, rows: int) -> Signature:
        """The same roles, for these moments."""
        return dataclasses.replace(self, moment_names=names, baseline_moments=baseline_moments, rows=rows)

    def without_nuisance(self) -> Signature:
        """The baseline's roles, in which the nuisance parameters are fixed too."""
        self.require_theta()
        return dataclasses.replace(self, free=self.theta, nuisance=())

    def require_theta(self) -> None:
        require(len(self.theta) > 0, "Every parameter is nuisance or fixed. Leave the baseline at least one.")

    def require_enough_moments(self) -> None:
        """Refuse a problem with more unknowns than equations."""
        if len(self.moment_names) < len(self.free):
            raise ValueError(
                f"{len(self.moment_names)} moments cannot identify {len(self.free)} parameters "
                f"({listing(self.free_names)}). Add moments, or name some parameters in `fixed`."
            )


def _as_mapping(fixed: Fixed) -> dict[Any, Any]:
    """Each fixed name with its value, or with None if it keeps the one in ``params``."""
    return dict(fixed) if isinstance(fixed, Mapping) else dict.fromkeys(() if fixed is None else as_names(fixed))


def assign_roles(
    moments: Moments, params: Params, fixed: Fixed = None, *, batched: bool = False
) -> tuple[Signature, Values]:
    """The roles, and the value of every parameter.

    A parameter is fixed if the model, a fit in place of ``params``, or ``fixed`` says so. Where more than one of those
    gives it a value, the last counts.
    """
    require_64_bit()
    layout, given = flatten(params, batched=batched)
    by_model = moments.fixed_values if isinstance(moments, Model) else {}
    nuisance = layout.positions(moments.nuisance if isinstance(moments, Model) else ())
    if both := [layout.names[position] for position in layout.positions(by_model) if position in nuisance]:
        raise ValueError(f"{listing(both)} cannot be both nuisance and fixed. Choose one.")

    inherited = layout.positions(params.fixed if isinstance(params, Fitted) else ())
    by_fit = {layout.names[position]: given[position] if by_model else None for position in inherited}
    values = given
    known = set()
    for held in (by_model, by_fit, _as_mapping(fixed)):
        known.update(layout.positions(held))
        for name, value in held.items():
            if value is not None:
                values = assign(values, layout, name, value, f"The fixed value of {name!r}")

    free = tuple(position for position in range(len(layout.names)) if position not in known)
    require_size(free=len(free))
    return Signature(layout, free, tuple(position for position in nuisance if position not in known)), values
