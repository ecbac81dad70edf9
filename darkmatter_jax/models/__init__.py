"""Built-in economies, the base class for your own, and the search for the least fragile calibration."""

from darkmatter_jax.models.annual import AnnualMoments
from darkmatter_jax.models.bill_rate import BillRate
from darkmatter_jax.models.disaster_posterior import DisasterPosteriors, disaster_posteriors
from darkmatter_jax.models.economy import Economy
from darkmatter_jax.models.long_run_risk import LongRunRisk
from darkmatter_jax.models.rare_disaster import RareDisaster
from darkmatter_jax.models.search import LeastFragile, least_fragile
from darkmatter_jax.models.time_varying_disaster import TimeVaryingDisaster
from darkmatter_jax.models.us_data import us_quarterly

__all__ = [
    "AnnualMoments",
    "BillRate",
    "DisasterPosteriors",
    "Economy",
    "LeastFragile",
    "LongRunRisk",
    "RareDisaster",
    "TimeVaryingDisaster",
    "disaster_posteriors",
    "least_fragile",
    "us_quarterly",
]
