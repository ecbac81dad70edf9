"""Minimise under constraints: an augmented Lagrangian around optax's L-BFGS.

The loop runs on the host. So the function and its gradient are compiled once, and not again inside a line search,
and the same compilation serves every set of constraints. SciPy's SLSQP, tried in its place, misses the minimum from
distant starts and beside the edge of the terms' domain.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
lazy import optax

Linearise = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From a point to the terms there, which are NaN outside the domain, and their Jacobian."""

# The caller scales the unknowns and the terms so that a change of 1 is a large one.
FEASIBILITY = 1e-9
_STATIONARITY = 1e-5
_FARTHEST = 1e4
_ROUNDS, _STEPS, _TRIALS, _MEMORY = 25, 200, 40, 30
_FIRST_PENALTY, _LARGEST_PENALTY = 10.0, 1e7
_SUFFICIENT_DECREASE, _CURVATURE, _ROUNDING = 1e-4, 0.9, 1e-11


class Goal(NamedTuple):
    """Minimise Σ (linear × term + quadratic × term²/2), holding some terms at 0 and others at or below it."""

    linear: np.ndarray
    quadratic: np.ndarray
    equal: np.ndarray
    at_most: np.ndarray


class Outcome(NamedTuple):
    """Where a search ended."""

    point: np.ndarray
    terms: np.ndarray
    feasible: bool
    converged: bool


class _Point(NamedTuple):
    at: np.ndarray
    merit: float
    gradient: np.ndarray
    terms: np.ndarray
    weights: np.ndarray


@functools.cache
def _quasi_newton() -> tuple[Any, Any]:
    transform = optax.scale_by_lbfgs(memory_size=_MEMORY)
    return jax.jit(transform.init), jax.jit(transform.update)


def _line_search(evaluate: Callable[[np.ndarray], _Point], start: _Point, direction: np.ndarray) -> _Point | None:
    """Bisect for a step that meets the weak Wolfe conditions. A point outside the domain is a step too long."""
    slope, short, long = start.gradient @ direction, 0.0, np.inf
    length, best = min(1.0, max(1.0, np.abs(start.at).max()) / np.abs(direction).max()), None
    for _ in range(_TRIALS if slope < 0 else 0):
        trial = evaluate(start.at + length * direction)
        new_slope = trial.gradient @ direction
        decreased = trial.merit <= start.merit + _SUFFICIENT_DECREASE * length * slope
        # Near a minimum the decrease is lost in rounding, but the slope still shows whether the step overshot.
        level = trial.merit <= start.merit + _ROUNDING * (1 + abs(start.merit)) and new_slope <= -slope / 2
        if not ((decreased or level) and np.isfinite(new_slope)):
            long = length
        elif new_slope >= _CURVATURE * slope or np.abs(trial.at).max() > _FARTHEST:
            return trial
        else:
            short, best = length, trial
        length = 2 * length if np.isinf(long) else (short + long) / 2
    return best


def _descend(evaluate: Callable[[np.ndarray], _Point], start: np.ndarray, tolerance: float) -> _Point:
    initialise, update = _quasi_newton()
    point, state = evaluate(start), initialise(start)
    for _ in range(_STEPS):
        if not np.abs(point.gradient).max() > tolerance or np.abs(point.at).max() > _FARTHEST:
            break
        ascent, state = update(point.gradient, state, point.at)
        following = _line_search(evaluate, point, -np.asarray(ascent))
        if following is None:
            break
        stalled = np.abs(following.at - point.at).max() < FEASIBILITY / 100
        point = following
        if stalled:
            break
    return point


def minimise(linearise: Linearise, start: np.ndarray, goal: Goal) -> Outcome:
    """A local minimum from ``start``. It has converged only if it is feasible and its Lagrangian is stationary."""
    constrained = goal.equal | goal.at_most
    multipliers, penalty, violation, tolerance = np.zeros(len(constrained)), _FIRST_PENALTY, np.inf, 1e-2

    def evaluate(at: np.ndarray) -> _Point:
        terms, jacobian = linearise(at)
        if not np.isfinite(terms).all():
            return _Point(at, np.inf, np.full_like(at, np.nan), terms, multipliers)
        linear, quadratic = goal.linear + multipliers, goal.quadratic + penalty * constrained
        binding = np.where(goal.at_most, np.maximum(terms, -multipliers / penalty), terms)
        weights = linear + quadratic * binding
        return _Point(at, float(binding @ (linear + quadratic * binding / 2)), weights @ jacobian, terms, weights)

    point, stuck = evaluate(start), 0
    for _ in range(_ROUNDS):
        before, point = point.at, _descend(evaluate, point.at, tolerance)
        updated = np.where(constrained, point.weights, 0)
        # This is the breach of each constraint, or the slack of one that still has a multiplier.
        previous, violation = violation, np.abs(updated - multipliers).max() / penalty
        stationary = np.abs(point.gradient).max() < _STATIONARITY
        if violation < FEASIBILITY and stationary and tolerance < _STATIONARITY:
            return Outcome(point.at, point.terms, feasible=True, converged=True)
        unfinished = not stationary and not np.abs(point.gradient).max() <= tolerance
        stuck = stuck + 1 if unfinished and np.abs(point.at - before).max() < FEASIBILITY else 0
        if penalty > _LARGEST_PENALTY or stuck > 4 or not np.abs(point.at).max() < _FARTHEST:
            break
        multipliers, tolerance = updated, max(tolerance / 10, FEASIBILITY)
        penalty *= 10 if violation > max(previous / 5, FEASIBILITY) else 1
    breaches = np.where(goal.equal, np.abs(point.terms), np.where(goal.at_most, point.terms, 0))
    return Outcome(point.at, point.terms, feasible=bool(breaches.max() < FEASIBILITY), converged=False)
