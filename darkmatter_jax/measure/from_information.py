"""Fragility from two information matrices that the user brings."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.inputs.arrays import as_real, is_frame, row_labels
from darkmatter_jax.inputs.checks import (
    dependent_columns,
    listing,
    require,
    require_64_bit,
    require_choice,
    suggests_keywords,
    with_unit_diagonal,
)
from darkmatter_jax.inputs.parameters import Fitted, Layout, Params, flatten
from darkmatter_jax.inputs.size import require_size
from darkmatter_jax.measure.feature import Feature, explain_feature, feature_jacobian, trace_feature
from darkmatter_jax.measure.information import Information
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.measure.spectrum import Roots, compare
from darkmatter_jax.moments.functions import Function
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.numerics.linalg import SMALLEST_EIGENVALUE, is_definite, whitener
from darkmatter_jax.runtime.compilation import compiled_with_static
from darkmatter_jax.status import Status, first_failure, has_failed, is_traced

# Room for matrices that were stored with only seven digits.
_ROUNDING = 1e-6


def _labelled(given: Any, name: str) -> tuple[Any, tuple[str, ...] | None]:
    """A square matrix, and its parameters' names if it has any."""
    if isinstance(given, Information):
        return given.matrix, given.names
    require_size(free=max(getattr(given, "shape", ()), default=0))
    names = None
    if is_frame(given) and not all(isinstance(column, int) for column in given.columns):
        names = tuple(map(str, given.columns))
        if (labels := row_labels(given)) is not None and set(labels) == set(given.columns):
            given = given.loc[list(given.columns)]
    matrix = as_real(given, f"`{name}`")
    matrix = matrix.reshape(1, 1) if matrix.size == 1 else matrix
    if matrix.ndim != 2 or not 0 < len(matrix) == matrix.shape[1]:
        raise ValueError(f"`{name}` must be a square information matrix, but has shape {matrix.shape}.")
    require_size(free=len(matrix))
    return matrix, names


def _leading(matrix: Any, names: tuple[str, ...] | None, first: tuple[str, ...] | None) -> Any:
    """The matrix with the named parameters first, if both sides have names."""
    if names is None or first is None:
        return matrix
    for name in first:
        require_choice("parameter", name, names)
    order = np.array([names.index(name) for name in dict.fromkeys(first + names)])
    return matrix[order][:, order]


def _is_symmetric(matrix: Any) -> Any:
    return ((matrix - matrix.T) ** 2 <= _ROUNDING**2 * abs(matrix.diagonal() * matrix.diagonal()[:, None])).all()


@compiled_with_static(3)
def _compare(
    baseline: Array, full: Array, feature: Function | None, signature: Signature, values: Array | np.ndarray
) -> Fragility:
    size = len(baseline)
    # With the nuisance parameters first, the last block of the Cholesky factor is the root of I_Q(θ|ψ).
    full = jnp.roll(full, -size, axis=(0, 1))
    baseline_white, full_white = whitener(baseline), whitener(full)
    roots = Roots(baseline_white @ baseline, (full_white @ full)[-size:, -size:], jnp.int32(Status.OK))
    status = first_failure(
        (~(jnp.isfinite(baseline).all() & jnp.isfinite(full).all()), Status.NOT_FINITE),
        (~(_is_symmetric(baseline) & _is_symmetric(full)), Status.INVALID_INPUT),
        (~(is_definite(baseline, baseline_white) & is_definite(full, full_white)), Status.NOT_IDENTIFIED),
        (compare(roots, None).eigenvalues[-1] < 1 - _ROUNDING, Status.INVALID_INPUT),
    )
    spectrum = compare(roots, feature_jacobian(feature, signature, values))
    of_feature = feature is not None
    return Fragility.of(roots, spectrum, signature, of_feature=of_feature, status=status, by_restriction=jnp.zeros(0))


def _explain_matrices(baseline: np.ndarray, full: np.ndarray, names: tuple[str, ...]) -> str:
    names += tuple(f"nuisance[{index}]" for index in range(len(full) - len(names)))
    for name, matrix in (("baseline", baseline), ("full", full)):
        if not np.isfinite(matrix).all():
            return f"`{name}` has a missing or infinite entry. Check how it was computed."
        if not _is_symmetric(matrix):
            return f"`{name}` is not symmetric. Give an information matrix such as G'S⁻¹G."
        matrix = with_unit_diagonal(matrix)
        if np.linalg.eigvalsh(matrix)[0] < -_ROUNDING:
            return f"`{name}` is not positive definite. If it is the Hessian of a log-likelihood, change its sign."
        if culprits := dependent_columns(matrix, names[: len(matrix)], 10 * SMALLEST_EIGENVALUE):
            return (
                f"`{name}` is singular: it cannot identify {listing(culprits)}. Leave nuisance parameters out of "
                "`baseline` and put them last in `full`; leave fixed ones out of both."
            )
    return (
        "`full` holds less information than `baseline` in some direction, which nested models cannot. Check that the "
        "two are not swapped, are not covariance matrices, are both per observation, and share one estimate of S."
    )


@suggests_keywords
def fragility_from_information(
    baseline: Any,
    full: Any,
    params: Params | None = None,
    feature: Feature | None = None,
    *,
    names: Sequence[str] | None = None,
) -> Fragility:
    """Measure dark matter from two information matrices, such as those of two likelihoods.

    Args:
        baseline: I_P, for the D parameters θ: an array, a labelled frame or an ``Information``.
        full: I_Q, on the same scale. Parameters beyond θ are nuisance. Labelled matrices are matched by name; in
            a bare array θ comes first.
        params: The values of θ, which name the results and are needed with a ``feature``.
        feature: A function of ``params``, to measure the fragility of its value in place of all of θ.
        names: The elements of θ in the order of bare arrays. The default is the order of ``params``.

    Returns:
        The measure, without the tests that need data.

    Example:
        >>> round(float(dm.fragility_from_information(1.0, 26.0).dark_matter), 6)
        25.0
    """
    require_64_bit()
    (baseline, labels), (full, full_labels) = _labelled(baseline, "baseline"), _labelled(full, "full")
    size, labels = len(baseline), labels or (None if names is None else tuple(names))
    require(len(full) >= size, f"`full` covers {len(full)} parameters, fewer than the {size} of `baseline`. Swap them?")
    require(labels is None or len(set(labels)) == size, f"`baseline` needs {size} different names.")
    if labels is not None and full_labels is None:
        full_labels = labels + tuple(f"nuisance[{index}]" for index in range(len(full) - size))
    theta = tuple(range(size))
    if params is None:
        require(feature is None, "A feature is differentiated at a point, so give `params` too.")
        layout = Layout(labels, ((),) * size) if labels else Layout(None, ((size,),))
        values = np.zeros(size)
    else:
        layout, values = flatten(params)
        theta = params.signature.theta if isinstance(params, Fitted) else tuple(range(len(values)))
        require(len(theta) == size, f"`params` has {len(theta)} values, but `baseline` covers {size}. Give θ alone.")
        if layout.keys is not None:
            maybe_sorted = is_traced(values) and len(layout.keys) > 1 and list(layout.keys) == sorted(layout.keys)
            require(
                labels is not None or not maybe_sorted,
                "JAX sorts the keys of a dict that it traces, so the order of the matrices is unclear. Give `names`.",
            )
            order = Signature(layout, theta).free_names
            baseline = _leading(baseline, labels, order)
            labels = order
    full = _leading(full, full_labels, labels)

    signature = Signature(layout, theta)
    program = trace_feature(feature, signature)
    result = _compare(baseline, full, program, signature, values)
    if not has_failed(result):
        return result
    if result.status == Status.INVALID_FEATURE:
        raise ValueError(explain_feature(feature_jacobian(program, signature, values), signature))
    raise ValueError(_explain_matrices(np.asarray(baseline), np.asarray(full), signature.free_names))
