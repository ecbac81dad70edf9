"""Figures for papers. Each function draws on ``ax``, or on a new figure, and returns the axes.

They need matplotlib, which is imported only when one is called. None changes its settings.
"""

from darkmatter_jax.plots.bars import fragility
from darkmatter_jax.plots.dated import influence, windows
from darkmatter_jax.plots.disasters import disaster_map
from darkmatter_jax.plots.draws import posteriors
from darkmatter_jax.plots.laws import limit_law
from darkmatter_jax.plots.maps import fragility_map
from darkmatter_jax.plots.regions import ellipses

__all__ = ["disaster_map", "ellipses", "fragility", "fragility_map", "influence", "limit_law", "posteriors", "windows"]
