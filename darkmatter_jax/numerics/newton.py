"""The one damped Newton loop. A problem proposes steps and judges points; the loop searches and stops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from darkmatter_jax.runtime.stragglers import while_loop
from darkmatter_jax.status import Status

SEARCHING = -1
SUFFICIENT_DECREASE = 1e-4
# Close to a minimum the true decrease is smaller than the rounding error of the objective.
ROUNDING = 1e-12


class Proposal(NamedTuple):
    """What a problem reports at a point."""

    value: Array
    step: Array
    slope: Array  # the derivative of the objective along the step
    status: Array  # SEARCHING, or the Status with which to stop at this point
    notes: Any = None  # carried from one accepted point to the next
    slack: Array | float = 0.0  # how far rounding alone could raise the objective at the next point


class _Search(NamedTuple):
    point: Array
    proposal: Proposal
    length: Array
    evaluations: Array


def minimize(
    propose: Callable[[Array, Any], Proposal],
    start: Array,
    notes: Any = None,
    max_evaluations: int = 200,
    project: Callable[[Array], Array] = lambda point: point,
) -> tuple[Array, Proposal, Array]:
    """Follow ``propose(point, notes)`` downhill, halving any step that does not decrease the objective.

    Returns the last accepted point, its proposal and the number of evaluations. Backtracking shares the loop
    with stepping, so the problem is compiled once and no lane of a batch waits in another's line search.
    """

    def unfinished(search: _Search) -> Array:
        return (search.proposal.status == SEARCHING) & (search.evaluations < max_evaluations)

    def advance(search: _Search) -> _Search:
        point, current, length, evaluations = search
        trial = project(point + length * current.step)
        proposal = propose(trial, current.notes)
        ceiling = current.value + SUFFICIENT_DECREASE * length * current.slope + ROUNDING * jnp.abs(current.value)
        accepted = (proposal.value <= ceiling + current.slack) | (evaluations == 0)
        point, current = jax.tree.map(
            lambda new, old: jnp.where(accepted, new, old), (trial, proposal), (point, current)
        )
        return _Search(point, current, jnp.where(accepted, 1.0, length / 2), evaluations + 1)

    zero = jnp.zeros(())
    standstill = Proposal(zero, jnp.zeros_like(start), zero, jnp.int32(SEARCHING), notes, zero)
    point, last, _, evaluations = while_loop(unfinished, advance, _Search(start, standstill, zero, jnp.int32(0)))
    status = jnp.where(last.status == SEARCHING, jnp.int32(Status.NO_CONVERGENCE), last.status)
    return point, last._replace(status=status), evaluations
