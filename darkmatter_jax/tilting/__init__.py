"""Exponential tilting, and the limited-information likelihood that it defines."""

from darkmatter_jax.tilting.likelihood import log_likelihood
from darkmatter_jax.tilting.matrices import tilt
from darkmatter_jax.tilting.solver import Tilt

__all__ = ["Tilt", "log_likelihood", "tilt"]
