"""Tests whose statistic is a quadratic form."""

from typing import Any

import equinox as eqx
from jax import Array

from darkmatter_jax.numerics.tails import chi2_tail, hotelling_tail
from darkmatter_jax.report import Printable, Report, number


class HypothesisTest(Printable):
    """A statistic that is χ² in large samples.

    Attributes:
        statistic: The quadratic form.
        df: Its degrees of freedom.
        covariance_df: The degrees of freedom ν of the covariance estimate inside it.
        name: The statistic's usual letter.
        null: The hypothesis, in words.
    """

    statistic: Array
    covariance_df: Array
    df: int = eqx.field(static=True)
    name: str = eqx.field(static=True)
    null: str = eqx.field(static=True)

    @property
    def pvalue(self) -> Array:
        """The p-value from the F law that allows for the noise in the covariance. NaN if ν ≤ df − 1."""
        return hotelling_tail(self.statistic, self.df, self.covariance_df)

    @property
    def chi2_pvalue(self) -> Array:
        """The large-sample p-value, as other packages report it. It rejects too often when moments are many."""
        return chi2_tail(self.statistic, self.df)

    @property
    def summary(self) -> str:
        """The outcome in one sentence."""
        start = f"Test that {self.null}: {self.name} = {number(self.statistic)} on {self.df} degrees of freedom"
        if self.covariance_df <= self.df - 1:
            return f"{start}. There is no p-value, because the bandwidth leaves too few effective observations."
        return f"{start}, p = {float(self.pvalue):.3g} (chi-squared p = {float(self.chi2_pvalue):.3g})."

    def to_dict(self) -> dict[str, Any]:
        """The statistic, its degrees of freedom and both p-values, as plain numbers."""
        return {"df": self.df} | {name: getattr(self, name).tolist() for name in ("statistic", "pvalue", "chi2_pvalue")}

    def _scalar(self) -> Array:
        return self.statistic

    def report(self) -> Report:
        return Report(f"{self.name} test", [self.summary])
