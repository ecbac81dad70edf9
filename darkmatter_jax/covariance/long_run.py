"""The long-run covariance of a matrix that the user brings."""

from typing import Any

import numpy as np
from jax import Array

from darkmatter_jax.covariance.base import Covariance, LongRunCovariance, require_covariance
from darkmatter_jax.covariance.hac import HAC
from darkmatter_jax.inputs.checks import OVERFLOW, require_rows, suggests_keywords
from darkmatter_jax.inputs.matrix import as_series, indexes_of, require_finite_matrix
from darkmatter_jax.runtime.compilation import compiled_with_static
from darkmatter_jax.status import Status, has_failed


@compiled_with_static(2)
def _estimate(matrix: Array, covariance: Covariance, names: tuple[str, ...]) -> LongRunCovariance:
    return covariance.estimate(matrix.T, names)


@suggests_keywords
def long_run_covariance(g: Any, covariance: Covariance = HAC()) -> LongRunCovariance:
    """Estimate S, the covariance of √n times the mean of the rows of ``g``.

    Args:
        g: An (n, k) array, a frame or a dict of columns, oldest row first.
        covariance: ``HAC()``, ``Robust()`` or ``Clustered(groups)``.

    Returns:
        S as ``matrix``, with its degrees of freedom and the choices that were made.

    Example:
        >>> dm.long_run_covariance(np.array([1.0, 2.0, 4.0, 5.0]), dm.Robust()).matrix.tolist()
        [[2.5]]
    """
    matrix, names = as_series(g)
    require_rows(*matrix.shape, least=max(len(names), 2))
    require_covariance(covariance, len(matrix), len(names), indexes_of(g))
    result = _estimate(matrix, covariance, names)
    if has_failed(result):
        require_finite_matrix(matrix, names, g)
        if result.status == Status.REDUNDANT_MOMENTS:
            raise ValueError(f"{covariance.explain_singular(np.asarray(matrix), names)} Or leave `prewhiten` unset.")
        raise ValueError(OVERFLOW)
    return result
