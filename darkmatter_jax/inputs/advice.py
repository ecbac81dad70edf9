"""Explain the usual mistakes in a function that JAX is to trace."""

import re
from collections.abc import Callable
from typing import Any

import jax

from darkmatter_jax.inputs.checks import unknown
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Layout

_MISTAKES_OF_TYPE = "Tracer|'dict' object|unhashable|accept dtype float64|must have integer|Shapes must be"
_ADVICE_ON_COLUMNS = (
    'The function gets a plain dict of float64 JAX arrays, not a frame. Read one column as d["name"], and build lags '
    "before the call."
)
_ADVICE_ON_VALUES = "The function gets traced float64 values, which cannot set a shape: make one call for each shape."


def call_with_advice(call: Callable[[], Any], layout: Layout, sample: Sample | None = None) -> Any:
    """Call a user's function while tracing it, and explain the usual mistakes."""
    try:
        return call()
    except KeyError as error:
        name = error.args[0] if error.args else None
        choices = [*(layout.keys or ()), *(sample.keys if sample else ())]
        if name in choices:
            raise
        raise unknown("parameter or column" if sample else "parameter", name, choices) from error
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            "JAX could not trace the function. Use jax.numpy in place of numpy, math and pandas methods, and "
            f"jnp.where in place of `if` or a boolean mask. JAX said: {str(error).splitlines()[0]}"
        ) from error
    except (AttributeError, TypeError) as error:
        if not re.search(_MISTAKES_OF_TYPE, str(error)):
            raise
        advice = _ADVICE_ON_VALUES if sample is None else _ADVICE_ON_COLUMNS
        raise TypeError(
            f"{str(error).splitlines()[0].rstrip('.')}. {advice} Use .astype(int) or .astype(bool) if needed."
        ) from error
