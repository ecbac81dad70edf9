"""Run any JAX function over a grid and many replications. Nothing here knows any econometrics."""

from darkmatter_jax.sweeps.result import Sweep
from darkmatter_jax.sweeps.run import load_sweep, sweep

__all__ = ["Sweep", "load_sweep", "sweep"]
