"""Explain the usual mistakes in a function that JAX is to trace."""

import re
from collections.abc import Callable
from typing import Any

import jax

from darkmatter_jax.inputs.checks import unknown
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Layout

_MISTAKES_OF_TYPE = "Tracer|'dict' object|unhashable|accept dtype float64|must have integer|Shapes must be"
_MISTAKES_WITH_DICTS = r"'dict'|type dict|unhashable|\{.*Tracer|not a 2- or 3- tuple"
_ADVICE_ON_COLUMNS = (
    'The function gets a plain dict of float64 JAX arrays, not a frame. Read one column as d["name"], and build lags '
    "before the call."
)
_ADVICE_ON_VALUES = "The function gets traced float64 values, which cannot set a shape: make one call for each shape."


def _refuse_frame_as_matrix(error: Exception, sample: Sample | None) -> None:
    """A frame cannot be both a dict and a matrix: ``len`` and iteration would silently mean the wrong one."""
    if sample is None or not sample.inner_frames:
        return
    key = error.args[0] if isinstance(error, KeyError) and error.args else ""
    if not isinstance(key, str) or re.search(_MISTAKES_WITH_DICTS, str(error)):
        raise TypeError(
            f"The data holds a frame under {' and '.join(sample.inner_frames)}, which the function gets as a dict of "
            "columns. Read its columns by name, or put frame.to_numpy() in the data to get a matrix. Python said: "
            f"{type(error).__name__}: {str(error).splitlines()[0]}"
        ) from error


def call_with_advice(call: Callable[[], Any], layout: Layout, sample: Sample | None = None) -> Any:
    """Call a user's function while tracing it, and explain the usual mistakes."""
    try:
        return call()
    except KeyError as error:
        _refuse_frame_as_matrix(error, sample)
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
    except (AttributeError, TypeError, ValueError) as error:
        _refuse_frame_as_matrix(error, sample)
        if isinstance(error, ValueError) or not re.search(_MISTAKES_OF_TYPE, str(error)):
            raise
        advice = _ADVICE_ON_VALUES if sample is None else _ADVICE_ON_COLUMNS
        raise TypeError(
            f"{str(error).splitlines()[0].rstrip('.')}. {advice} Use .astype(int) or .astype(bool) if needed."
        ) from error
