"""The dark matter measure: how much more the full model claims to know about θ than the baseline can."""

from darkmatter_jax.measure.bootstrap import FragilityInterval, fragility_interval
from darkmatter_jax.measure.given import fragility_from_information
from darkmatter_jax.measure.information import Information, information
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.measure.sample import fragility, population_fragility
from darkmatter_jax.measure.simulated import simulated_fragility

__all__ = [
    "Fragility",
    "FragilityInterval",
    "Information",
    "fragility",
    "fragility_from_information",
    "fragility_interval",
    "information",
    "population_fragility",
    "simulated_fragility",
]
