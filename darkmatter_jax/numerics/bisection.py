"""The one bracketing root finder."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike


def bisect(gap: Callable[[Array], Array], low: ArrayLike, high: ArrayLike, rounds: int, cells: int = 2) -> Array:
    """Where ``gap`` first rises above zero between ``low`` and ``high``, for each element of them.

    Each round cuts the bracket into ``cells`` and keeps the first that ends above zero, so many cells find the lowest
    of several roots. The result is the last bracket's lower end: ``low`` if the gap is positive throughout, and almost
    ``high`` if it is never positive or is NaN. It has no derivative; ``implicit`` or ``lax.custom_root`` gives it one.
    """
    low, high = jnp.broadcast_arrays(jnp.asarray(low, float), jnp.asarray(high, float))
    cuts = np.arange(1.0, cells).reshape(-1, *[1] * low.ndim)

    def narrow(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        start, width = bracket
        width = width / cells
        crossed = jax.vmap(gap)(start + width * cuts) > 0
        passed = jnp.where(crossed, cuts - 1, cells - 1).min(axis=0)
        return start + width * passed, width

    return lax.fori_loop(0, rounds, narrow, (low, high - low))[0]
