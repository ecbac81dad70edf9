"""The one result type of every estimator."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy import pandas

from darkmatter_jax.covariance import Covariance, LongRunCovariance
from darkmatter_jax.covariance.autoregression import Autoregression
from darkmatter_jax.estimators.delta_method import Estimate, Interval, Uncertainty, delta_method, wald_test
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inputs.checks import listing, require_level
from darkmatter_jax.inputs.parameters import Fitted, Layout, Params, Values
from darkmatter_jax.moments.identification import Strength
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.moments.source import Remarks, Sampling, Source
from darkmatter_jax.numerics.descent import Outcome
from darkmatter_jax.report import Printable, Report, Table, failure, number
from darkmatter_jax.shapes import Code, Flag, Jacobian, ParameterMask, ParameterMatrix, Point, Scalar
from darkmatter_jax.status import Status, first_failure, nan_unless


class Fit(Printable):
    """An estimate with its standard errors and tests. Fields that do not apply to the estimator are None.

    Attributes:
        cov: The covariance of the free parameters, in the order of ``names``.
        on_bound: Which of them rest on a bound. Those have NaN standard errors, and the others' hold them still.
        unseen: Which rest on one row or cluster, such as a dummy for it. Those have NaN standard errors too.
        sensitivity: Λ, of shape (parameters, moments): how each estimate moves with the mean of each moment.
        jacobian: G, the mean derivative of the moments, or of the scores, at the estimate.
        objective: What was minimised: n ḡ'Wḡ, the LR statistic, or the negative log-likelihood.
        j_test, lr_test, lm_test: Tests of the overidentifying restrictions.
        distance, distance_test: After ``gmm`` with a given weight W, the least √(ḡ'Wḡ) and the test that it is zero.
        log_likelihood: The exact log-likelihood, or the limited-information one for ``gel``.
        eta, probabilities: For ``gel``, the multipliers and the implied probability of each row.
        filter: For ``gel``, the autoregressive filter, with its ``order`` and ``coefficients``.
        covariance: The long-run covariance of the moments or scores at the estimate.
        evaluations: How many times the solver evaluated the objective.
        status: ``Status.OK``, or why the estimates are NaN.
    """

    cov: ParameterMatrix
    on_bound: ParameterMask
    unseen: ParameterMask
    sensitivity: Array
    jacobian: Jacobian
    objective: Scalar
    evaluations: Array
    status: Code
    remarks: Remarks
    last_values: Values
    culprits: ParameterMask
    estimator: Any
    covariance_estimator: Covariance | None
    _params: list[Array]
    _se: list[Array]
    _uncertainty: Uncertainty
    signature: Signature = eqx.field(static=True)
    title: str = eqx.field(static=True)
    note: str = eqx.field(static=True, default="")
    covariance: LongRunCovariance | None = None
    j_test: HypothesisTest | None = None
    lr_test: HypothesisTest | None = None
    lm_test: HypothesisTest | None = None
    distance: Scalar | None = None
    distance_test: HypothesisTest | None = None
    strength: Strength | None = None
    first_step: Any = None
    weight_differs: Flag | None = None
    log_likelihood: Array | None = None
    eta: Array | None = None
    probabilities: Array | None = None
    filter: Autoregression | None = None

    @classmethod
    def of(
        cls,
        source: Source,
        point: Point,
        outcome: Outcome,
        *,
        status: Code,
        sampling: Sampling,
        unseen: ParameterMask,
        numbers: dict[str, Array],
        **fields: Any,
    ) -> Fit:
        """Assemble a fit. ``numbers`` are blanked if it failed."""
        signature = source.signature
        solved = status == Status.OK
        ordinary = ~outcome.on_bound & ~unseen
        cov = nan_unless(solved, (sampling.covariance + sampling.covariance.T) / 2)
        values = source.moments.values_at(nan_unless(solved, point))
        se = nan_unless(solved & ordinary, jnp.sqrt(jnp.where(solved & ordinary, jnp.diag(cov), 1)))
        return cls(
            cov=jnp.where(jnp.outer(ordinary, ordinary), cov, jnp.nan),
            on_bound=outcome.on_bound,
            unseen=unseen,
            evaluations=outcome.evaluations,
            status=status,
            last_values=source.moments.values_at(point),
            culprits=outcome.culprits,
            signature=signature,
            _params=signature.layout.split(values),
            _se=signature.layout.split(jnp.zeros_like(values).at[np.array(signature.free)].set(se)),
            _uncertainty=Uncertainty(values, cov, ~ordinary, jnp.asarray(sampling.df, float), status),
            **nan_unless(solved, numbers),
            **fields,
        )

    @property
    def layout(self) -> Layout:
        """Where each parameter lies in ``values``."""
        return self.signature.layout

    @property
    def values(self) -> Values:
        """Every parameter in one flat vector, fixed ones included."""
        return self._uncertainty.values

    @property
    def fixed(self) -> tuple[str, ...]:
        """The parameters that were held fixed. They stay so in any call that gets this fit."""
        return self.signature.fixed_names

    @property
    def rank_test(self) -> HypothesisTest | None:
        """The test that the Jacobian lacks full rank. Identification is weak unless it rejects."""
        return None if self.strength is None else self.strength.test

    @property
    def weak(self) -> tuple[str, ...]:
        """The parameters along the weakest direction, if the rank test cannot reject."""
        if self.strength is None or not float(self.strength.test.pvalue) >= 0.05:
            return ()
        return tuple(np.compress(self.strength.weakest, self.names).tolist())

    @property
    def params(self) -> Params:
        """Every parameter, fixed ones included, in the structure of the start."""
        return self.signature.layout.structure(self._params)

    @property
    def se(self) -> Params:
        """The standard errors, in the same structure. A fixed parameter's is 0."""
        return self.signature.layout.structure(self._se)

    @property
    def last_point(self) -> Params:
        """Where the solver stopped, even if it failed."""
        return self.signature.layout.structure(self.signature.layout.split(self.last_values))

    @property
    def names(self) -> tuple[str, ...]:
        """The free parameters, in the order of ``cov``."""
        return self.signature.free_names

    @property
    def moment_names(self) -> tuple[str, ...]:
        """The columns of ``sensitivity``."""
        return self.signature.moment_names if self.j_test is not None else self.names

    @property
    def converged(self) -> Array:
        """Whether the first-order condition holds, the parameters are identified, and the curvature is right."""
        return self.status == Status.OK

    def confidence_interval(self, level: Any = 0.95) -> Interval:
        """``low`` and ``high`` for each parameter, from a t law that allows for the noise in the covariance."""
        widths, layout = self._half_widths(level), self.signature.layout
        ends = ([value + sign * width for value, width in zip(self._params, widths, strict=True)] for sign in (-1, 1))
        return Interval(*map(layout.structure, ends))

    def _half_widths(self, level: Any) -> list[Array]:
        multiplier = self._uncertainty.multiplier(require_level(level))
        return [(multiplier.T * se.T).T for se in self._se]

    def interval_laws(self) -> tuple[dict[str, Any], dict[str, Any]]:
        df = [np.broadcast_to(np.transpose(self._uncertainty.df), se.shape[::-1]).T for se in self._se]
        return {"params": self.se}, {"params": self.layout.structure(df)}

    def tidy(self) -> dict[str, Any]:
        tests = {
            f"{test.name.lower()}_test": {"statistic": test.statistic, "pvalue": test.pvalue}
            for test in self.tests
            if test.df
        }
        return {
            "params": self.params,
            "se": self.se,
            **tests,
            "log_likelihood": self.log_likelihood,
            "status": self.status,
        }

    def delta(self, function: Callable[[Params], Any]) -> Estimate:
        """The estimate of any JAX function of the parameters, with its standard error by the delta method."""
        return delta_method(function, self._uncertainty, self.signature)

    def wald_test(self, function: Callable[[Params], Any]) -> HypothesisTest:
        """The Wald test that every value of ``function(params)`` is zero."""
        return wald_test(function, self._uncertainty, self.signature)

    def rows(self, level: float = 0.95) -> dict[str, tuple[Any, ...]]:
        """For each parameter element: the estimate, its standard error, the ends of its interval, and a remark."""
        if self.status.ndim:
            raise ValueError("This is a batch of fits. Select one with jax.tree.map(lambda leaf: leaf[i], fits).")
        signature, width = self.signature, float(self._uncertainty.multiplier(require_level(level)))
        values, errors = (np.concatenate([np.ravel(leaf) for leaf in leaves]) for leaves in (self._params, self._se))
        remarks = dict(
            zip(
                signature.free,
                np.select([self.on_bound, self.unseen], ["on bound", "no s.e."], "").tolist(),
                strict=True,
            )
        )
        return {
            name: (value, se, value - width * se, value + width * se, remarks.get(position, "fixed"))
            for position, (name, value, se) in enumerate(zip(signature.layout.names, values, errors, strict=True))
        }

    def to_frame(self, level: float = 0.95) -> pandas.DataFrame:
        """The table of estimates as a pandas frame."""
        columns = ["estimate", "se", "low", "high", "remark"]
        return pandas.DataFrame.from_dict(self.rows(level), orient="index", columns=columns).rename_axis("parameter")

    def to_dict(self) -> dict[str, Any]:
        """The free parameters' standard errors and the tests, beside every estimate, as plain numbers."""
        rows = self.rows()
        return {
            "params": {name: float(row[0]) for name, row in rows.items()},
            "se": {name: float(row[1]) for name, row in rows.items() if not row[-1]},
        } | {f"{test.name.lower()}_test": test.to_dict() for test in self.tests}

    @property
    def tests(self) -> list[HypothesisTest]:
        """The tests of the overidentifying restrictions that this estimator has."""
        return [test for test in (self.lr_test, self.lm_test, self.j_test, self.distance_test) if test is not None]

    @property
    def conventions(self) -> str:
        """How the fit was made, in words."""
        notes = [f"Rows: {self.signature.rows:,}.", self.note, *self.remarks.sentences(self.signature)]
        if self.filter is not None:
            form = "diagonal" if self.filter.diagonal else "full"
            notes.append(f"Filter order: {int(self.filter.order)}" + (f" ({form})." if self.filter.order else "."))
            notes += ["The filter allows for a slow component or an overlap."] if self.filter.flat_band else []
        if self.covariance is not None:
            notes.append(self.covariance.conventions)
        return " ".join(filter(None, notes))

    def cautions(self) -> list[str]:
        """What a reader of the estimates and their standard errors must know, in words."""
        notes = []
        if weak := self.weak:
            notes.append(
                f"Identification is WEAK: a test cannot reject that the Jacobian lacks full rank (p = "
                f"{float(self.strength.test.pvalue):.3g}), mainly in {listing(weak)}. The intervals may mislead, so "  # pyright: ignore
                "use dm.confidence_set."
            )
        if self.unseen.any():
            notes.append(
                f"There is no standard error for {listing(np.compress(self.unseen, self.names).tolist())}. Such an "
                "estimate rests on one row or cluster that it fits exactly, so its noise never shows."
            )
        if self.on_bound.any():
            notes.append(
                "Standard errors hold the parameters on a bound still, and the tests' usual laws may not apply."
            )
        if self.weight_differs:
            notes.append(
                "The covariance's automatic choices alternated between rounds, so the weight kept the most cautious."
            )
        return notes

    def report(self) -> Report:
        if not self.converged:
            return failure(self.title, self.status)
        cells = [
            [name, value, remark, "", ""]
            if remark
            else [name, number(value, se), se, number(low, se), number(high, se)]
            for name, (value, se, low, high, remark) in self.rows().items()
        ]
        notes = [test.summary for test in self.tests if test.df or test is self.j_test]
        if self.log_likelihood is not None:
            notes.append(f"Log-likelihood: {float(self.log_likelihood):.3f}.")
        if self.distance is not None:
            notes.append(f"Hansen-Jagannathan distance: {number(self.distance)}.")
        table = Table(["parameter", "estimate", "s.e.", "95% low", "95% high"], cells)
        return Report(self.title, [table, *notes, *self.cautions(), self.conventions])


Fitted.register(Fit)


def finished(outcome: Outcome, *later: tuple[Any, Any]) -> Array:
    """The status of a fit: that of its search, or else of the first later check that fails."""
    return first_failure((outcome.status != Status.OK, outcome.status), *later)
