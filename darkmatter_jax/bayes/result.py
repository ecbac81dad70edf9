"""Draws from a posterior, and their report."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.bayes.target import Target
from darkmatter_jax.estimators.delta_method import Interval
from darkmatter_jax.inputs.checks import require_level
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.report import Printable, Report, Table, failure, number
from darkmatter_jax.runtime.tracing import Program
from darkmatter_jax.status import Status


class Drawn(Printable):
    """What every posterior has.

    Attributes:
        flat_draws: The draws, of shape (chains, draws, free parameters), in the order of ``names``.
        status: ``Status.OK``, or why the draws are NaN.
        note: What the answer rests on, in words.
    """

    flat_draws: Array
    status: Array
    signature: Signature = eqx.field(static=True)
    note: str = eqx.field(static=True)

    def _arrange(self, values: Any) -> Params:
        return self.signature.layout.spread(values, self.signature.free, np.nan)

    @property
    def names(self) -> tuple[str, ...]:
        """The elements of the free parameters."""
        return self.signature.free_names

    @property
    def draws(self) -> dict[Any, Array]:
        """Each free parameter's draws, with chains and draws as the leading axes, as ArviZ reads them.

        A flat parameter array goes under ``"params"``. A fixed element of an array is NaN.
        """
        arranged = self._arrange(self.flat_draws)
        return arranged if isinstance(arranged, dict) else {"params": arranged}

    @property
    def mean(self) -> Params:
        """The posterior mean of each free parameter."""
        return self._arrange(self.flat_draws.mean(axis=(-3, -2)))

    @property
    def sd(self) -> Params:
        """The posterior standard deviation of each free parameter."""
        return self._arrange(self.flat_draws.std(axis=(-3, -2)))

    def credible_interval(self, level: Any = 0.95) -> Interval:
        """``low`` and ``high`` for each free parameter, with equal probability beyond each."""
        tail = (1 - require_level(level)) / 2
        return Interval(*map(self._arrange, jnp.quantile(self.flat_draws, jnp.array([tail, 1 - tail]), axis=(-3, -2))))

    def _table(self, more: dict[str, Any]) -> Table:
        flat = np.reshape(self.flat_draws, (-1, len(self.names)))
        columns = flat.mean(axis=0), *np.quantile(flat, [0.025, 0.5, 0.975], axis=0)
        cells = [
            [name, number(mean, sd), sd, *(number(value, sd) for value in quantiles), *rest]
            for name, sd, (mean, *quantiles), *rest in zip(
                self.names, flat.std(axis=0), zip(*columns, strict=True), *more.values(), strict=True
            )
        ]
        return Table(["parameter", "mean", "s.d.", "2.5%", "median", "97.5%", *more], cells)


class Posterior(Drawn):
    """Draws from prior × likelihood, with their diagnostics.

    Attributes:
        infeasible: The share of proposals at which the likelihood or the prior was zero.
        thinning: The chains' steps for each draw; or 0 for a single parameter, which is drawn exactly.
        rows: How many rows the likelihood used. A filter drops the first few.
    """

    infeasible: Array
    thinning: Array
    rows: Array
    flat_mode: Array
    flat_rhat: Array
    flat_ess: Array
    positions: Any
    target: Target | None
    outcomes: Program | None = None

    @property
    def rhat(self) -> Params:
        """Each parameter's rank-normalised split R-hat, which is below 1.01 in any result."""
        return self._arrange(self.flat_rhat)

    @property
    def ess(self) -> Params:
        """Each parameter's effective draws: the lesser of those for the bulk and for the tails."""
        return self._arrange(self.flat_ess)

    def tidy(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("mean", "sd", "ess", "infeasible", "status")}

    def report(self) -> Report:
        if self.status != Status.OK:
            return failure("Posterior", self.status)
        chains, draws, _ = self.flat_draws.shape
        if self.thinning:
            more = {
                "R-hat": [f"{value:.3f}" for value in self.flat_rhat],
                "effective": [f"{n:,.0f}" for n in self.flat_ess],
            }
            method = f"thinned by {int(self.thinning)}. Infeasible proposals: {float(self.infeasible):.1%}"
        else:
            more, method = {}, "exact by quadrature"
        notes = f"{chains} chains of {draws:,} draws, {method}. Rows: {int(self.rows):,}"
        if dropped := self.signature.rows - int(self.rows):
            notes += f", after a filter of order {dropped}"
        return Report("Posterior", [self._table(more), *self.cautions(), f"{notes}. {self.note}"])

    def cautions(self) -> list[str]:
        """A sentence if the mass lies away from the mode that the start leads to, as under weak identification."""
        low, high = np.quantile(self.flat_draws, [0.005, 0.995], axis=(0, 1))
        modes = zip(self.names, np.asarray(self.flat_mode), low, high, strict=True)
        if not (far := [f"{name} = {number(mode)}" for name, mode, low, high in modes if not low <= mode <= high]):
            return []
        return [
            f"The draws lie AWAY from the mode at {', '.join(far)}. Unless a prior cuts the posterior off there, the "
            "likelihood hardly falls off and the prior decides the answer. Give `bounds` or a prior that you believe."
        ]
