"""One stage of the search for a calibration, begun again while its units change or an edge is in its way."""

import functools
from typing import NamedTuple

import numpy as np

from darkmatter_jax.calibration.constrained import Goal, minimise
from darkmatter_jax.calibration.space import FIRST_TARGET, MEASURE, TEST, CalibrationSpace, Frame

# In steps of the search: how far to look for the edge of the valid calibrations, and how far to back away from it.
_PROBE = 0.01
_RETREAT = 0.5
_ATTEMPTS_AT_TARGETS = 12
_ATTEMPTS_AT_MINIMUM = 5


class Stop(NamedTuple):
    """Where a search ended."""

    frame: Frame
    misses: dict[str, float]  # of each target, in that frame's units
    feasible: bool
    converged: bool


def _blocked_moves(space: CalibrationSpace, frame: Frame) -> list[np.ndarray]:
    """The moves of one parameter that at once leave the valid calibrations."""
    identity = np.eye(len(space.names))
    return [move for move in (*identity, *-identity) if not space.is_valid(frame.values_at(_PROBE * move))]


def refusals_near(space: CalibrationSpace, frame: Frame) -> str:
    """Why calibrations just beside the frame's origin are invalid, if any are."""
    refusals = (space.refusal(frame.values_at(_PROBE * move)) for move in _blocked_moves(space, frame))
    return " ".join(dict.fromkeys(filter(None, refusals)))


def _retreat(space: CalibrationSpace, frame: Frame) -> np.ndarray | None:
    """A move away from the edge of the valid calibrations, if the frame's origin is on it."""
    if not (moves := _blocked_moves(space, frame)):
        return None
    trials = (-_RETREAT / 2**halvings * np.sum(moves, axis=0) for halvings in range(20))
    return next((trial for trial in trials if space.is_valid(frame.values_at(trial))), None)


def _goal(space: CalibrationSpace, nearest: list[str] | None) -> Goal:
    index = np.arange(FIRST_TARGET + len(space.targets) + 2 * len(space.names))
    at_most = (index == TEST) | (index >= FIRST_TARGET + len(space.targets))
    slots = [slot for slot, name in enumerate(space.targets, FIRST_TARGET) if nearest is None or name in nearest]
    named = np.isin(index, slots)
    if nearest is None:
        return Goal(linear=1.0 * (index == MEASURE), quadratic=0.0 * index, equal=named, at_most=at_most)
    return Goal(linear=0.0 * index, quadratic=1.0 * named, equal=index < 0, at_most=at_most)


def search(space: CalibrationSpace, frame: Frame, nearest: list[str] | None = None, level: float | None = None) -> Stop:
    """Look for the least fragile calibration or, given some targets' names, the one that is nearest to those."""
    goal = _goal(space, nearest)
    terms = functools.partial(space.terms, measured=nearest is None, level=level or space.level)
    attempts = _ATTEMPTS_AT_MINIMUM if nearest is None else _ATTEMPTS_AT_TARGETS
    while True:
        began = frame
        outcome = minimise(functools.partial(terms, frame=began), np.zeros(len(space.names)), goal)
        frame = space.moved(began, outcome.point)
        attempts -= 1
        # A standard error can vanish at the edge, and the slope with it, so no minimum there is believed.
        retreat = None if outcome.converged and nearest is not None else _retreat(space, frame)
        if not attempts or (retreat is None and frame.resembles(began)):
            break
        if retreat is not None:
            # The terms do not see the edge coming, so a search can stall on it. The others may find a way round.
            along = minimise(functools.partial(terms, frame=frame, held=retreat != 0), retreat, goal)
            frame = space.moved(frame, along.point)
    misses = (outcome.terms[: len(began.units)] * began.units / frame.units)[FIRST_TARGET:]
    converged = outcome.converged and retreat is None and frame.resembles(began)
    return Stop(frame, dict(zip(space.targets, misses, strict=True)), outcome.feasible, converged)
