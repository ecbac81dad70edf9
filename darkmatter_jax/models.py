"""Built-in economies, the base class for your own, and the search for the least fragile calibration."""

from darkmatter_jax.calibration.least_fragile import LeastFragile, least_fragile
from darkmatter_jax.economies.annual import AnnualMoments
from darkmatter_jax.economies.bill_rate import BillRate
from darkmatter_jax.economies.data.united_states import us_annual, us_quarterly
from darkmatter_jax.economies.economy import Economy
from darkmatter_jax.economies.habit.economy import Habit
from darkmatter_jax.economies.long_run_risk.economy import LongRunRisk
from darkmatter_jax.economies.ranking import Ranking, compare
from darkmatter_jax.economies.rare_disaster.economy import RareDisaster
from darkmatter_jax.economies.rare_disaster.episodes import disaster_episodes
from darkmatter_jax.economies.rare_disaster.posterior import (
    DisasterPosteriors,
    disaster_effective_sample,
    disaster_posteriors,
)
from darkmatter_jax.economies.time_varying_disaster.economy import TimeVaryingDisaster

__all__ = [
    "AnnualMoments",
    "BillRate",
    "DisasterPosteriors",
    "Economy",
    "Habit",
    "LeastFragile",
    "LongRunRisk",
    "Ranking",
    "RareDisaster",
    "TimeVaryingDisaster",
    "compare",
    "disaster_effective_sample",
    "disaster_episodes",
    "disaster_posteriors",
    "least_fragile",
    "us_annual",
    "us_quarterly",
]
