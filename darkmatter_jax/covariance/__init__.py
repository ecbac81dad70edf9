"""The long-run covariance of a vector series: independent rows, clusters, or serial correlation."""

from darkmatter_jax.covariance.base import Covariance, LongRunCovariance, Robust
from darkmatter_jax.covariance.clustered import Clustered
from darkmatter_jax.covariance.hac import HAC
from darkmatter_jax.covariance.long_run import long_run_covariance

__all__ = ["HAC", "Clustered", "Covariance", "LongRunCovariance", "Robust", "long_run_covariance"]
