"""Newton's method for η = argmin mean exp(η'g), for one moment matrix.

Every stopping rule reads the change that a step would make in the log weights, which has no units. At a minimum
that change vanishes. If zero is outside the convex hull of the rows, or on its boundary, it never does, and one
of three things shows it:

* the mean falls below 1/n, though at a minimum it is exp(−KL divergence from equal weights) ≥ 1/n;
* the step lowers some weights and raises none, so that it could be followed for ever;
* the weights collapse onto a face of the hull, so that a Hessian that began with full rank loses it.
"""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from darkmatter_jax.numerics.linalg import eliminate, whitener
from darkmatter_jax.numerics.newton import SEARCHING, Proposal, minimize
from darkmatter_jax.report import Printable, Report, Table, failure
from darkmatter_jax.runtime.batching import chunked_under_vmap
from darkmatter_jax.status import Status, first_failure

# Once no log weight would change by more than this, a minimum exists and the Hessian need not be formed again.
_SETTLED = 1e-2
_TOLERANCE = 1e-10
_MOST_POLISHING_STEPS = 4
# With fewer moments the Hessian costs little, so Newton's steps go all the way.
_FEWEST_TO_POLISH = 6


class Tilt(Printable):
    """The distribution nearest to the sample under which the moments have mean zero.

    It gives row t the probability exp(η'g_t − A)/n. A batch adds leading axes to every field.

    Attributes:
        eta: The multipliers η, one per moment. NaN unless the solve converged.
        log_normalizer: A = ln mean exp(η'g) ≤ 0. It is −∞ if the problem is infeasible.
        log_likelihood: ℓ = Σ ln(n w_t) = n(η'ḡ − A) ≤ 0. It is −∞ if the problem is infeasible.
        status: ``Status.OK``, ``Status.INFEASIBLE``, or why the results are NaN.
        evaluations: How many times the solver passed over the rows.
        names: The moments' names.
    """

    eta: Array
    log_normalizer: Array
    log_likelihood: Array
    status: Array
    evaluations: Array
    names: tuple[str, ...] = eqx.field(static=True)

    @property
    def converged(self) -> Array:
        """Whether η exists and was found."""
        return self.status == Status.OK

    def report(self) -> Report:
        if not self.converged:
            return failure("Exponential tilt", self.status)
        totals = [["log-likelihood", self.log_likelihood], ["log normalizer", self.log_normalizer]]
        multipliers = Table(["moment", "eta"], list(zip(self.names, self.eta, strict=True)))
        return Report("Exponential tilt", [Table((), totals), multipliers])


class Solution(NamedTuple):
    """The fields of a ``Tilt``, in order."""

    eta: Array
    log_normalizer: Array
    log_likelihood: Array
    status: Array
    evaluations: Array


class _Notes(NamedTuple):
    began: Array
    redundant: Array  # whether the Hessian was singular at equal weights
    mean: Array  # of the rows, which is the gradient at equal weights
    inverse: Array  # of the Hessian
    change: Array  # the largest that the step makes in a log weight


def _propose(matrix: Array, series: Array, eta: Array, notes: _Notes) -> Proposal:
    rows = len(matrix)
    weights = jnp.exp(eta @ series)
    total, gradient = weights.sum(), series @ weights
    hessian = (series * weights) @ matrix
    step, singular, inverse = eliminate(hessian, -gradient)
    slope, changes = gradient @ step, step @ series
    # One pass for both extremes.
    rise, fall = lax.reduce(
        (changes, -changes), (-jnp.inf,) * 2, lambda a, b: tuple(map(lax.max, a, b, strict=True)), (0,)
    )

    notes = _Notes(
        began=jnp.array(True),
        redundant=jnp.where(notes.began, notes.redundant, singular),
        mean=jnp.where(notes.began, notes.mean, gradient / rows),
        inverse=inverse,
        change=jnp.maximum(rise, fall),
    )
    settled = notes.change < (_SETTLED if len(eta) >= _FEWEST_TO_POLISH else _TOLERANCE**0.5)
    # On the boundary, rounding leaves a trace of a rise, so wait until the falling weights are negligible.
    endless = (rise <= 0) | ((rise < 1e-9 * fall) & (fall > 0.5) & (-slope < 1e-15 * total))
    status = first_failure(
        (~jnp.isfinite(jnp.trace(hessian)), Status.NOT_FINITE),
        ((total < 1 - 1e-9) | (endless & ~settled), Status.INFEASIBLE),
        (~settled, SEARCHING),
        (notes.redundant, Status.REDUNDANT_MOMENTS),
        (singular, Status.INFEASIBLE),
    )
    return Proposal(total, step, slope, status, notes)


def _polish(series: Array, eta: Array, last: Proposal) -> tuple[Array, Array, Array]:
    """Take the last step, and then more with its Hessian. Returns η, the sum of the weights and the number of steps.

    That Hessian is stale by at most the last step's change, so each further step leaves at most that share of itself.
    """

    def unfinished(state: tuple[Array, ...]) -> Array:
        _, _, slope, steps = state
        remains = last.notes.change**4 * slope < _TOLERANCE**2 * last.slope
        return (last.status == Status.OK) & remains & (steps < _MOST_POLISHING_STEPS)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        eta, _, _, steps = state
        weights = jnp.exp(eta @ series)
        gradient = series @ weights
        step = -last.notes.inverse @ gradient
        return eta + step, weights.sum(), gradient @ step, steps + 1

    state = eta + last.step, last.value, last.slope, jnp.int32(0)
    eta, total, slope, steps = lax.while_loop(unfinished, advance, state) if len(eta) >= _FEWEST_TO_POLISH else state
    # A Newton step lowers the objective by half its slope, up to third order.
    return eta, total + slope / 2, steps


@jax.custom_jvp
@chunked_under_vmap
def solve(matrix: Array) -> Solution:
    """Tilt one (n, k) moment matrix."""
    rows, size = matrix.shape
    # Passes over the rows vectorise with time on the last axis, so the loop gets both layouts.
    propose = functools.partial(_propose, matrix, matrix.T)
    notes = _Notes(jnp.array(False), jnp.array(False), jnp.zeros(size), jnp.zeros((size, size)), jnp.zeros(()))
    eta, last, evaluations = minimize(propose, jnp.zeros(size), notes)
    eta, total, steps = _polish(matrix.T, eta, last)
    log_normalizer, evaluations = jnp.log(total / rows), evaluations + steps
    log_likelihood = rows * (eta @ last.notes.mean - log_normalizer)

    solved, otherwise = last.status == Status.OK, jnp.where(last.status == Status.INFEASIBLE, -jnp.inf, jnp.nan)
    return Solution(
        jnp.where(solved, eta, jnp.nan),
        jnp.where(solved, log_normalizer, otherwise),
        jnp.where(solved, log_likelihood, otherwise),
        last.status,
        evaluations,
    )


@solve.defjvp
def _solve_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Solution, Solution]:
    """Differentiate Σ w_t g_t = 0. The rule is written in terms of ``solve`` itself, so it holds to every order."""
    solution, (rows, size) = solve(*primals), primals[0].shape
    # A lane without a solution gets zero derivatives, so that it cannot spoil a sum over its neighbours.
    solved = solution.status == Status.OK
    series, change, eta, log_normalizer = (
        jnp.where(solved, value, 0) for value in (primals[0].T, tangents[0].T, solution.eta, solution.log_normalizer)
    )
    weights = jnp.exp(eta @ series - log_normalizer) / rows
    white = whitener(jnp.where(solved, (series * weights) @ series.T, jnp.eye(size)))

    weighted_shift = weights * (eta @ change)
    d_eta = -white.T @ (white @ (change @ weights + series @ weighted_shift))
    d_log_normalizer = weighted_shift.sum()
    d_log_likelihood = d_eta @ series.sum(axis=1) + eta @ change.sum(axis=1) - rows * d_log_normalizer
    none = jnp.zeros((), jax.dtypes.float0)
    return solution, Solution(d_eta, d_log_normalizer, d_log_likelihood, none, none)
