"""Small array work that NumPy does in a direct call, where compiling it would take far longer than running it."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from darkmatter_jax.status import is_traced


def namespace(*values: Any) -> Any:
    """``jax.numpy`` if any value is traced, and otherwise ``numpy``. Convert each input with its ``asarray``."""
    return jnp if is_traced(*values) else np


def softmax(logs: Any) -> Any:
    """Probabilities in proportion to the exponentials of all the elements."""
    xp = namespace(logs)
    with np.errstate(invalid="ignore"):
        weights = xp.exp(logs - logs.max())
    return weights / weights.sum()
