"""Small array work that NumPy does in a direct call, where compiling it would take far longer than running it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.status import is_traced


def namespace(*values: Any) -> Any:
    """``jax.numpy`` if any value is traced, and otherwise ``numpy``. Convert each input with its ``asarray``."""
    return jnp if is_traced(*values) else np


def as_jax(result: Any) -> Array:
    """A result from either namespace as a JAX array, which is what users get."""
    return result if is_traced(result) else jax.device_put(result)


def softmax(logs: Any) -> Any:
    """Probabilities in proportion to the exponentials of all the elements."""
    xp = namespace(logs)
    with np.errstate(invalid="ignore"):
        weights = xp.exp(logs - logs.max())
    return weights / weights.sum()
