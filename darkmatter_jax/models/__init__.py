"""Built-in economies, written on the public interface alone so that they can be copied."""

from darkmatter_jax.models.bill_rate import BillRate
from darkmatter_jax.models.rare_disaster import RareDisaster
from darkmatter_jax.models.us_data import us_quarterly

__all__ = ["BillRate", "RareDisaster", "us_quarterly"]
