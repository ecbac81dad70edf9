"""The large-sample laws of the measure's finite-sample counterparts. Each is a shifted, weighted sum of χ²₁."""

from darkmatter_jax.limits.law import Law, kl_divergence, log_sample_ratio, overfitting

__all__ = ["Law", "kl_divergence", "log_sample_ratio", "overfitting"]
