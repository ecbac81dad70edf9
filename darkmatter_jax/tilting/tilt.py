"""Tilt moment matrices that the user brings, one or a batch."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from darkmatter_jax.covariance.base import explain_redundant
from darkmatter_jax.inputs.checks import OVERFLOW, require_rows
from darkmatter_jax.inputs.matrix import as_matrix, require_finite_matrix
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.status import EstimationError, Status, is_traced
from darkmatter_jax.tilting.exponential import Solution, Tilt, solve


def _solve_matrix(_: None, matrix: Array) -> Solution:
    return solve(matrix)


_solve_one = compiled(_solve_matrix)


def first_unanswered(result: Tilt) -> tuple[int, ...] | None:
    """The first lane that should make a direct call raise. An infeasible lane is an answer."""
    if is_traced(result):
        return None
    lanes = np.argwhere(np.asarray(result.status) > Status.INFEASIBLE)
    return tuple(lanes[0].tolist()) if len(lanes) else None


def explain(result: Tilt, lane: tuple[int, ...], matrix: np.ndarray, names: Sequence[str]) -> Exception:
    """The error for a lane whose (n, k) matrix is finite."""
    status, where = Status(int(result.status[lane])), f"In lane {list(lane)} of the batch: " if lane else ""
    if status == Status.REDUNDANT_MOMENTS:
        return ValueError(where + explain_redundant(matrix, names, center=False))
    if status == Status.NOT_FINITE:
        return ValueError(where + OVERFLOW)
    return EstimationError(where + status.explanation, result)


def tilt(g: Any) -> Tilt:
    """Find the weights nearest to equal under which the rows of ``g`` have mean zero.

    Such weights exist only if zero is inside the convex hull of the rows. Otherwise the result has
    ``Status.INFEASIBLE`` and a log-likelihood of −∞, and nothing is raised. Derivatives of every order are exact.

    Args:
        g: Moments of shape (..., n, k), or a frame or dict of columns. Leading axes are a batch, which is solved
            in chunks on every core; pass it whole in preference to ``vmap``.

    Returns:
        The multipliers η and the log-likelihood, with a leading axis for a batch.

    Example:
        >>> round(float(dm.tilt(np.array([[-1.0], [3.0]])).eta[0]), 4)  # weights of 3/4 and 1/4
        -0.2747
    """
    matrices, names = as_matrix(g)
    *batch, rows, size = matrices.shape
    require_rows(rows, size, least=size)
    if batch:
        lanes = matrices.reshape(math.prod(batch), rows, size) if len(batch) > 1 else matrices
        solution = map_lanes(_solve_matrix, None, lanes, 8 * rows * size)
        solution = jax.tree.map(lambda leaf: leaf.reshape((*batch, *leaf.shape[1:])), solution)
    else:
        solution = _solve_one(None, matrices)

    result = Tilt(*solution, names=names)
    if (lane := first_unanswered(result)) is not None:
        require_finite_matrix(matrices[lane], names, g, lane)
        raise explain(result, lane, np.asarray(matrices[lane]), names)
    return result
