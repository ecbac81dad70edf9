"""The laws of a period's shocks. Each can be integrated over, and drawn from."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Float

from darkmatter_jax.inputs.checks import require, require_count
from darkmatter_jax.solvers.grid import Columns

Rule = tuple[Float[Array, "values nodes"], Float[Array, "values nodes"]]
"""A shock's values and their probabilities, at each node of the grid or at all alike."""

# The standard normal has a mass of 6e-16 beyond this.
_FARTHEST = 8.0


@dataclasses.dataclass(frozen=True)
class Normal:
    """A standard normal shock, integrated by Gauss-Hermite nodes that are moved to where the payoff has its weight.

    Args:
        nodes: The number of nodes. One is exact for a shock that moves no state and enters logs linearly.
        floor: A function of the states. Draws below its value are raised to it. Use it to keep a state above a
            bound, since the kink of a ``jnp.maximum`` in the transition is integrated poorly.

    Example:
        >>> Normal(7, floor=lambda z: -0.99 * z["variance"] / 2e-6)  # doctest: +SKIP
    """

    nodes: int = 5
    floor: Callable[[Columns], Any] | None = None

    def __post_init__(self) -> None:
        require_count("nodes", self.nodes, 1 if self.floor is None else 3)

    @property
    def can_shift(self) -> bool:
        """Whether the nodes may be moved, with weights that make up for it."""
        return self.floor is None

    def rule(self, states: Columns, checking: bool) -> Rule:
        """The quadrature rule, or for ``checking`` another that should give the same answer."""
        if self.nodes == 1:
            # If one node is exact, it is so wherever it is put.
            return jnp.full((1, 1), float(checking)), jnp.ones((1, 1))
        points, masses = np.polynomial.hermite_e.hermegauss(self.nodes + checking)
        points = jnp.asarray(points[:, None])
        masses = jnp.asarray(masses[:, None] / masses.sum())
        if self.floor is None:
            return points, masses
        # One point holds the mass on the floor. The others keep their quantiles in what lies above it.
        floor = jnp.reshape(self.floor(states), (1, -1))
        near = jnp.clip(floor, -_FARTHEST, _FARTHEST)
        above = ndtr(-near)
        points = jnp.concatenate([near, -ndtri(above * ndtr(-points))])
        return points + jnp.maximum(floor - _FARTHEST, 0), jnp.concatenate([1 - above, above * masses])

    def draw(self, states: Columns, normal: Array) -> Array:
        """The shock that goes with a standard normal variate."""
        return normal if self.floor is None else jnp.maximum(normal, self.floor(states))


@dataclasses.dataclass(frozen=True)
class Discrete:
    """A shock with a few values, such as the size of a disaster or none.

    Args:
        values: A list of numbers.
        probabilities: A list with one entry for each value, or a function of the states that returns such a list.

    Example:
        >>> Discrete([0.0, -0.3], lambda z: [1 - z["chance"], z["chance"]])  # doctest: +SKIP
    """

    values: Any
    probabilities: Any
    can_shift: ClassVar[bool] = False

    def _masses(self, states: Columns) -> Array:
        given: Any = self.probabilities(states) if callable(self.probabilities) else self.probabilities
        require(len(given) == len(self.values), "Give a `Discrete` shock one probability for each of its values.")
        masses = jnp.stack(jnp.broadcast_arrays(*given)).astype(float)
        return jnp.where((masses >= 0) & (jnp.abs(masses.sum(axis=0) - 1) < 1e-9), masses, jnp.nan)

    def rule(self, states: Columns, checking: bool) -> Rule:
        """The values and their probabilities, which need no check."""
        return jnp.asarray(self.values, float)[:, None], self._masses(states).reshape(len(self.values), -1)

    def draw(self, states: Columns, normal: Array) -> Array:
        """The shock that goes with a standard normal variate."""
        masses = self._masses(states)
        passed = sum(ndtr(normal) > level for level in masses.cumsum(axis=0)[:-1])
        return jnp.asarray(self.values, float)[passed] * masses.sum(axis=0)
