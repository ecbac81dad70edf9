"""Tests whose statistic is a quadratic form."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from darkmatter_jax.numerics.tails import chi2_tail, hotelling_tail
from darkmatter_jax.report import Printable, Report, failure, number
from darkmatter_jax.runtime.namespace import as_jax, namespace
from darkmatter_jax.status import Status, nan_unless

OVERIDENTIFICATION = "the overidentifying restrictions hold"
_LEVEL = 0.05


class HypothesisTest(Printable):
    """A statistic that is χ² in large samples.

    Attributes:
        statistic: The quadratic form.
        df: Its degrees of freedom. With none, there is nothing to test, and the p-values are NaN.
        covariance_df: The degrees of freedom ν of the covariance estimate inside it.
        inflation: What the statistic is divided by in ``pvalue``, to allow for an estimated weight matrix.
        status: ``Status.OK``, or why the statistic is NaN.
        name: The statistic's usual letter.
        null: The hypothesis, in words.
    """

    main_fields = ("statistic", "pvalue", "status")

    statistic: Array
    covariance_df: Array
    inflation: Array
    status: Array
    df: int = eqx.field(static=True)
    name: str = eqx.field(static=True)
    null: str = eqx.field(static=True)

    @classmethod
    def of(
        cls, name: str, null: str, statistic: Array, df: int, covariance_df: Any, status: Array, inflation: Any = 1.0
    ) -> HypothesisTest:
        """A test, blanked if the computation behind it failed."""
        statistic = nan_unless(status == Status.OK, statistic if df else jnp.zeros(()))
        return cls(statistic, jnp.asarray(covariance_df, float), jnp.asarray(inflation, float), status, df, name, null)

    @property
    def pvalue(self) -> Array:
        """The p-value from the F law that allows for the noise in the covariance. NaN if ν ≤ df − 1."""
        statistic = namespace(self).divide(self.statistic, self.inflation)
        return hotelling_tail(statistic, self.df, self.covariance_df) if self.df else as_jax(statistic * math.nan)

    @property
    def chi2_pvalue(self) -> Array:
        """The large-sample p-value, as other packages report it. It rejects too often when moments are many."""
        return chi2_tail(self.statistic, self.df) if self.df else self.pvalue

    @property
    def rejects(self) -> Array:
        """Whether ``pvalue`` is below 5%."""
        return as_jax(namespace(self).less(self.pvalue, _LEVEL))

    @property
    def summary(self) -> str:
        """The outcome in one sentence."""
        if not self.df:
            return f"The {self.name} test has no degrees of freedom, so it cannot test that {self.null}."
        if self.status != Status.OK:
            return f"There is no {self.name} test. {Status(int(self.status)).explanation}"
        freedom = "1 degree" if self.df == 1 else f"{self.df} degrees"
        start = f"Test that {self.null}: {self.name} = {number(self.statistic)} on {freedom} of freedom"
        if self.covariance_df <= self.df - 1:
            return f"{start}. There is no p-value, because the bandwidth leaves too few effective observations."
        verdict = f" The data REJECT this at the {_LEVEL:.0%} level." if self.rejects else ""
        return f"{start}, p = {float(self.pvalue):.3g} (chi-squared p = {float(self.chi2_pvalue):.3g}).{verdict}"

    def to_dict(self) -> dict[str, Any]:
        """The statistic, its degrees of freedom and both p-values, as plain numbers."""
        return {"df": self.df} | {name: getattr(self, name).tolist() for name in ("statistic", "pvalue", "chi2_pvalue")}

    def report(self) -> Report:
        title = f"{self.name} test"
        return Report(title, [self.summary]) if self.status == Status.OK else failure(title, self.status)


def after_weighting(covariance_df: Array, j_statistic: Array, j_df: int) -> tuple[Array, Array]:
    """The ν and the inflation of a test that follows an efficient fit with this J statistic.

    Noise in the weight both adds variance to the estimate and lowers its standard errors. For normal moments the
    effect is exact: the overidentifying moments use up their number of ν, and scale T by (ν + J)/(ν − that number).
    """
    left = covariance_df - j_df
    return left, (covariance_df + j_statistic) / left
