"""The result of measuring fragility, and its report."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.covariance.base import LongRunCovariance
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, require_count, require_level
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.limits.law import Law
from darkmatter_jax.measure.information import Information
from darkmatter_jax.measure.spectrum import Roots, Spectrum, compare
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.moments.simulation import SimulationRemarks
from darkmatter_jax.moments.source import Remarks
from darkmatter_jax.numerics.tails import chi2_tail, noncentral_chi2_tail
from darkmatter_jax.report import Printable, Report, Table, failure, number
from darkmatter_jax.status import Status, first_failure, nan_unless

_LARGEST_ERROR = 0.1
# A parameter carries the worst direction if its standardised weight is at least this share of the largest.
_LEAST_WEIGHT = 0.4
_MOST_CARRIERS = 3


def at_least_one(ratios: Array) -> Array:
    """Remove a shortfall from 1, which can only be rounding error, without touching derivatives."""
    return jnp.where(ratios < 1, 1 + (ratios - lax.stop_gradient(ratios)), ratios)


class Fragility(Printable):
    """How much more the full model claims to know about θ, or about a feature of it, than the baseline can.

    Attributes:
        eigenvalues: λ₁ ≥ … ≥ λ_D ≥ 1, the ratios of full to baseline information along independent directions.
        baseline_information: I_P, in the order of ``names``.
        full_information: I_Q(θ|ψ), which is net of the nuisance parameters.
        s_test: The test that the moments hold at these parameters. None if only matrices were given.
        j_test: The part of that test which no move of the free parameters could remove, if the moments were linear
            in them. It is the one to read at an estimate.
        covariance: The long-run covariance of all the moments. None if only matrices were given.
        monte_carlo_error: The standard error of ``worst_case`` and ``dark_matter`` that comes from simulation.
            It is 0 by quadrature, and None for a ``Model`` in a sample, whose error ``fragility_interval`` gives.
        status: ``Status.OK``, or why every number is NaN.
    """

    main_fields = ("dark_matter", "worst_case", "total", "by_parameter", "by_restriction", "status")

    eigenvalues: Array
    baseline_information: Array
    full_information: Array
    s_test: HypothesisTest | None
    j_test: HypothesisTest | None
    covariance: LongRunCovariance | None
    remarks: Remarks | None
    monte_carlo_error: Array | None
    status: Array
    flat_direction: Array
    flat_move: Array
    flat_by_parameter: Array
    _by_restriction: Array
    baseline_sd: Array
    overall_worst_case: Array
    signature: Signature = eqx.field(static=True)
    of_feature: bool = eqx.field(static=True)
    simulated: bool = eqx.field(static=True)
    note: str = eqx.field(static=True, default="")

    @classmethod
    def of(
        cls,
        roots: Roots,
        spectrum: Spectrum,
        signature: Signature,
        *,
        of_feature: bool,
        status: Array,
        by_restriction: Array,
        information: Information | None = None,
        monte_carlo_error: Any = None,
    ) -> Fragility:
        """Assemble the result. ``status`` is that of the steps before the comparison.

        ``monte_carlo_error`` is an array for a simulation, and the plain number 0 for quadrature.
        """
        status = first_failure((status != Status.OK, status), (spectrum.status != Status.OK, spectrum.status))
        overall = compare(roots, None) if of_feature else spectrum
        numbers = {
            "eigenvalues": at_least_one(spectrum.eigenvalues),
            "baseline_information": roots.baseline.T @ roots.baseline,
            "full_information": roots.full.T @ roots.full,
            "monte_carlo_error": monte_carlo_error,
            "flat_direction": spectrum.direction,
            "flat_move": spectrum.move,
            "flat_by_parameter": at_least_one(spectrum.by_parameter),
            "_by_restriction": at_least_one(by_restriction),
            "baseline_sd": spectrum.baseline_sd,
            "overall_worst_case": at_least_one(overall.eigenvalues[0]),
        }
        return cls(
            **nan_unless(status == Status.OK, numbers),
            s_test=information and information.s_test,
            j_test=None,
            covariance=information and information.covariance,
            remarks=information and information.remarks,
            status=status,
            signature=signature,
            of_feature=of_feature,
            simulated=isinstance(monte_carlo_error, Array),
        )

    @property
    def names(self) -> tuple[str, ...]:
        """The elements of θ, in the order of the information matrices."""
        return self.signature.theta_names

    @property
    def worst_case(self) -> Array:
        """λ₁: how many times as much baseline data would match the restrictions, in the worst direction."""
        return self.eigenvalues[..., 0]

    @property
    def dark_matter(self) -> Array:
        """λ₁ − 1, which is 0 when the restrictions add nothing."""
        return self.worst_case - 1

    @property
    def total(self) -> Array:
        """The Fisher fragility Σ λᵢ, which is the number of eigenvalues when the restrictions add nothing."""
        return self.eigenvalues.sum(axis=-1)

    def worst_total(self, dimension: int) -> Array:
        """λ₁ + … + λ_d: the total fragility of the worst feature with this many dimensions."""
        most = self.eigenvalues.shape[-1]
        require(require_count("dimension", dimension, 1) <= most, f"`dimension` can be at most {most}.")
        return self.eigenvalues[..., : int(dimension)].sum(axis=-1)

    @property
    def direction(self) -> Params:
        """The weights v of the linear feature v'θ that attains λ₁, scaled to a baseline variance v'I_P⁻¹v of 1."""
        return self.signature.layout.spread(self.flat_direction, self.signature.theta, 0.0)

    @property
    def move(self) -> Params:
        """The change in θ that goes with ``direction``: I_P⁻¹v, the least detectable one that raises v'θ by 1."""
        return self.signature.layout.spread(self.flat_move, self.signature.theta, 0.0)

    @property
    def by_parameter(self) -> Params:
        """The ratio of baseline to full variance for each parameter alone."""
        return self.signature.layout.spread(self.flat_by_parameter, self.signature.theta, np.nan)

    @property
    def by_restriction(self) -> dict[str, Array]:
        """λ₁ with each restriction left out. The lowest marks the price that does the work."""
        return {name: self._by_restriction[..., index] for index, name in enumerate(self.signature.restriction_names)}

    def noncentrality_bound(self, kappa: Any) -> Array:
        """κ²/λ₁: the least noncentrality of the C test when the restrictions are wrong by κ standard errors."""
        kappa = as_real(kappa, "`kappa`")
        require(kappa >= 0, "`kappa` is a length, so it must be 0 or more.")
        return kappa**2 / self.overall_worst_case

    def power_bound(self, kappa: Any, level: Any = 0.05, df: int | None = None) -> Array:
        """How low the power of the C test can be when the restrictions are wrong by κ standard errors.

        Args:
            kappa: The length of the error in the restrictions' means, in standard errors given the baseline
                moments, and net of what the nuisance parameters can absorb.
            level: The size of the test.
            df: The test's degrees of freedom: by default, the restrictions less the nuisance parameters.
        """
        if df is None:
            require(self.s_test is not None, "Information matrices do not show the number of restrictions. Give `df`.")
            df = len(self.signature.restriction_names) - len(self.signature.nuisance)
            require(df > 0, "There is no C test: the nuisance parameters absorb every restriction. Fix one of them.")
        df = require_count("df", df, 1)
        require(require_level(level) <= 0.5, "Here `level` is the size of the test, such as 0.05, and not a coverage.")
        central = Law(jnp.zeros(()), jnp.ones(df), "chi-squared")
        return noncentral_chi2_tail(central.quantile(1 - require_level(level)), df, self.noncentrality_bound(kappa))

    def holdout_bound(self, kappa: Any) -> Array:
        """κ²λ₁: how far a break can raise the mean of the holdout statistic, if the baseline sees it as κ errors.

        This holds if the nuisance parameters move to absorb what they can. A break that leaves them still can do more.

        Args:
            kappa: The shift in θ between the two samples, in standard errors of the gap between the baseline's own
                estimates on them. It raises the baseline's statistic by κ².
        """
        return self.noncentrality_bound(kappa) * self.overall_worst_case**2

    def tidy(self) -> dict[str, Any]:
        """The main fields, and the Monte Carlo error if the population was simulated."""
        return super().tidy() | ({"monte_carlo_error": self.monte_carlo_error} if self.simulated else {})

    def to_dict(self) -> dict[str, Any]:
        """The result as plain numbers, lists and text, with parameters by element."""

        def by_name(values: Array, names: tuple[str, ...] = self.names) -> dict[str, Any]:
            return dict(zip(names, np.moveaxis(np.asarray(values), -1, 0).tolist(), strict=True))

        numbers = {name: getattr(self, name).tolist() for name in ("dark_matter", "worst_case", "total", "eigenvalues")}
        return numbers | {
            "covariance": None if self.covariance is None or self.status.ndim else self.covariance.conventions,
            "monte_carlo_error": None if self.monte_carlo_error is None else self.monte_carlo_error.tolist(),
            "direction": by_name(self.flat_direction),
            "by_parameter": by_name(self.flat_by_parameter),
            "by_restriction": by_name(self._by_restriction, self.signature.restriction_names),
            "s_test": None if self.s_test is None else self.s_test.to_dict(),
            "j_test": None if self.j_test is None or not self.j_test.df else self.j_test.to_dict(),
        }

    def report(self) -> Report:
        title = "Fragility of the feature" if self.of_feature else "Fragility"
        if self.status != Status.OK:
            return failure(title, self.status)
        headline = [
            ["dark matter (worst case - 1)", self.dark_matter],
            ["worst case", self.worst_case],
            [f"total ({len(self.eigenvalues)} if prices add nothing)", self.total],
        ]
        if self.simulated:
            headline.insert(2, ["Monte Carlo s.e. of both", self.monte_carlo_error])
        columns = self.names, self.flat_by_parameter, self.flat_direction, self.flat_direction * self.baseline_sd
        parts: list[Table | str] = [
            Table((), headline),
            Table(["parameter", "fragility", "worst direction", "standardised"], list(zip(*columns, strict=True))),
        ]
        if self.signature.restriction_names:
            parts.append(Table(["restriction", "worst case without it"], list(self.by_restriction.items())))
        return Report(title, [*parts, self._meaning(), *self._precision(), self.validity(), self.conventions])

    @property
    def carried_by(self) -> list[str]:
        """The one to three parameters that weigh most in the worst direction, in baseline standard errors."""
        require(not self.batch_shape, "This is a batch. Select one with jax.tree.map(lambda leaf: leaf[i], results).")
        weights = np.abs(np.asarray(self.flat_direction) * np.asarray(self.baseline_sd))
        heaviest = np.argsort(-weights)[:_MOST_CARRIERS]
        return [self.names[index] for index in heaviest if weights[index] >= _LEAST_WEIGHT * weights.max()]

    def _precision(self) -> list[str]:
        if self.monte_carlo_error is None:
            return []
        if not self.simulated:
            return ["The population is integrated by quadrature, so there is no Monte Carlo error."]
        share = float(self.monte_carlo_error / self.worst_case)
        subject, remedy = (
            ("model", "samples") if isinstance(self.remarks, SimulationRemarks) else ("population", "periods")
        )
        advice = f" That is too large to rely on: simulate more {remedy}." if share > _LARGEST_ERROR else ""
        return [
            f"The {subject} is simulated. The Monte Carlo standard error of the worst case is "
            f"{number(self.monte_carlo_error)} ({share:.1%}).{advice}"
        ]

    def _meaning(self) -> str:
        subject = "the feature" if self.of_feature else "the worst direction"
        return (
            f"The baseline alone would need {number(self.worst_case)} times as much data to say as much about "
            f"{subject} as the full model claims to. The further this is above 1, the more the model rests on what "
            "cannot be checked directly, and the harder it is to reject."
        )

    @property
    def tests(self) -> list[HypothesisTest]:
        """The S test, and the J test if it has any degrees of freedom."""
        return [test for test in (self.s_test, self.j_test) if test is not None and test.df]

    def validity(self) -> str:
        """Whether the moments hold, in words."""
        if self.s_test is None:
            return "The measure assumes that the moments hold. Information matrices alone cannot test that."
        caution = "The measure assumes that they hold, so do not rely on it here."
        if math.isinf(self.s_test.covariance_df):
            holds = self.s_test.statistic == 0
            return "The moments hold in the population." if holds else f"The moments FAIL in the population. {caution}"
        summaries = [test.summary for test in self.tests]
        if not any(test.rejects for test in self.tests):
            return " ".join(summaries)
        s, j = self.s_test, self.j_test
        if j is not None and j.rejects and chi2_tail(s.statistic - j.statistic, s.df - j.df) < 0.05:
            caution += " These parameters are far from the estimate, so J is only approximate. See dm.gmm for its own."
        return " ".join([*summaries, caution])

    def cautions(self) -> list[str]:
        """For a result that rests on this one: the tests of the moments, if either rejects."""
        return [self.validity()] if any(test.rejects for test in self.tests) else []

    @property
    def conventions(self) -> str:
        """What was measured and how, in words."""
        signature = self.signature
        roles = {"Nuisance": signature.nuisance_names, "Fixed": signature.fixed_names}
        notes = [f"Eigenvalues: {'; '.join(map(number, self.eigenvalues))}."]
        notes += [f"{role}: {', '.join(names)}." for role, names in roles.items() if names]
        if self.covariance is not None:
            notes += [f"Rows: {signature.rows:,}."] if math.isfinite(self.covariance.df) else []
            notes.append(self.covariance.conventions)
        notes += [] if self.remarks is None else self.remarks.sentences(signature)
        return " ".join([*notes, self.note]).strip()
