"""Small factorisations that are safe to batch and to differentiate.

Two independent batched LAPACK calls in one compiled program can deadlock the CPU thread pool. So each
factorisation runs lane by lane under ``vmap`` on a CPU, and its derivative is written in matrix products.
Cholesky and QR are unaffected by the scale of a column, so only the rank checks need to equilibrate.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular

# Below these, rounding error reaches the fourth digit of an answer.
SMALLEST_EIGENVALUE = 1e-12
SMALLEST_SINGULAR_VALUE = 1e-9

T = TypeVar("T")


def _lane_by_lane(factorise: Callable[[Array], T]) -> Callable[[Array], T]:
    looped = sequential_vmap(factorise)

    @functools.wraps(factorise)
    def dispatch(matrix: Array) -> T:
        return looped(matrix) if jax.default_backend() == "cpu" else factorise(matrix)

    return dispatch


def _lower_half(symmetric: Array) -> Array:
    """The lower triangular L with L + L' equal to the argument."""
    return symmetric * (jnp.tri(len(symmetric)) - jnp.eye(len(symmetric)) / 2)


@jax.custom_jvp
@_lane_by_lane
def whitener(covariance: Array) -> Array:
    """The lower triangular W with W S W' = I, or NaN if S is not positive definite."""
    return solve_triangular(jnp.linalg.cholesky(covariance), jnp.eye(len(covariance)), lower=True)


@whitener.defjvp
def _whitener_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    white = whitener(*primals)
    change = white @ tangents[0] @ white.T
    return white, -_lower_half((change + change.T) / 2) @ white


@jax.custom_jvp
@_lane_by_lane
def gram_root(design: Array) -> tuple[Array, Array]:
    """The upper triangular R with R'R = Z'Z, and its inverse, without forming Z'Z."""
    rows, columns = design.shape
    root = jnp.linalg.qr(jnp.pad(design, ((0, max(columns - rows, 0)), (0, 0))), mode="r")
    return root, solve_triangular(root, jnp.eye(columns))


@gram_root.defjvp
def _gram_root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    root, inverse_root = gram_root(*primals)
    change = (primals[0] @ inverse_root).T @ (tangents[0] @ inverse_root)
    upper = _lower_half(change + change.T).T
    return (root, inverse_root), (upper @ root, -inverse_root @ upper)


@jax.custom_jvp
@_lane_by_lane
def inverse(matrix: Array) -> Array:
    """The inverse of a square matrix, which the caller has scaled."""
    return jnp.linalg.inv(matrix)


@inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverted = inverse(*primals)
    return inverted, -inverted @ tangents[0] @ inverted


@jax.custom_jvp
@_lane_by_lane
def gram_spectrum(design: Array) -> tuple[Array, Array]:
    """The ascending eigenvalues of Z'Z and their eigenvectors (columns), without forming Z'Z."""
    _, singular, right = jnp.linalg.svd(design, full_matrices=False)
    return singular[::-1] ** 2, right[::-1].T


@gram_spectrum.defjvp
def _gram_spectrum_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    values, vectors = gram_spectrum(*primals)
    change = (primals[0] @ vectors).T @ (tangents[0] @ vectors)
    change = change + change.T
    gaps = values - values[:, None]
    # Any basis serves within a repeated eigenvalue, so it is left unrotated instead of dividing by zero.
    distinct = jnp.abs(gaps) > 1e-10 * values
    rotation = jnp.where(distinct, 1 / jnp.where(distinct, gaps, 1), 0) * change
    return (values, vectors), (jnp.diag(change), vectors @ rotation)


@_lane_by_lane
def singular_factors(matrix: Array) -> tuple[Array, Array, Array]:
    """U, the singular values and V', for use where no derivative is taken."""
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    return left, values, right


@_lane_by_lane
def symmetric_spectrum(matrix: Array) -> tuple[Array, Array]:
    """The ascending eigenvalues and the eigenvectors (columns), for use where no derivative is taken."""
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


def is_definite(covariance: Array, white: Array) -> Array:
    """Whether a covariance, given with its whitener, is safely positive definite in any units."""
    return jnp.sum(white**2 * jnp.diag(covariance)) < 1 / SMALLEST_EIGENVALUE


def has_full_rank(design: Array, inverse_root: Array) -> Array:
    """Whether the columns of Z, given with its inverse Gram root, are safely independent in any units."""
    return jnp.sum(jnp.sum(design**2, axis=0) @ inverse_root**2) < SMALLEST_SINGULAR_VALUE**-2


def eliminate(matrix: Array, vector: Array) -> tuple[Array, Array, Array]:
    """Solve a positive semi-definite system in plain array operations, which beat LAPACK in a hot loop.

    Unknowns whose pivot vanishes are set to zero. The second result says whether there were any, and the third is the
    inverse, which Gauss-Jordan elimination leaves in the cleared columns.
    """
    size = len(vector)
    smallest_pivots = SMALLEST_EIGENVALUE / 10 * jnp.diag(matrix)

    def clear_column(index: Array, system: Array) -> Array:
        row, is_column = system[index], jnp.arange(size + 1) == index
        row = jnp.where(is_column, 1, row) * jnp.where(row[index] > smallest_pivots[index], 1 / row[index], 0)
        others = jnp.where(is_column, 0, system) - system[:, index][:, None] * row
        return jnp.where(is_column[:size, None], row, others)

    solved = lax.fori_loop(0, size, clear_column, jnp.column_stack([matrix, vector]))
    return solved[:, size], jnp.any(jnp.diag(solved) == 0), solved[:, :size]
