"""Small factorisations that are safe to batch and to differentiate.

Two independent batched LAPACK calls in one compiled program can deadlock the CPU thread pool. So each
factorisation runs lane by lane under ``vmap`` on a CPU, and its derivative is written in matrix products.
Cholesky and QR are unaffected by the scale of a column, so only the rank checks need to equilibrate.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import solve_triangular

# Below these, rounding error reaches the fourth digit of an answer.
SMALLEST_EIGENVALUE = 1e-12
SMALLEST_SINGULAR_VALUE = 1e-9
# Beyond this, cuSOLVER takes a batch one matrix at a time.
_MOST_ROWS_IN_A_BATCHED_SVD = 32
_MOST_UNROLLED = 32


def _lane_by_lane[T](factorise: Callable[[Array], T]) -> Callable[[Array], T]:
    """Under any number of ``vmap``s, factorise one matrix at a time on a CPU, and all at once elsewhere."""

    @custom_vmap
    @jax.jit
    def of_stack(stack: Array) -> T:
        return lax.platform_dependent(stack, cpu=functools.partial(lax.map, factorise), default=jax.vmap(factorise))

    @of_stack.def_vmap
    def of_stacks(_: int, __: Any, stacks: Array) -> tuple[T, Any]:
        factors = of_stack(lax.collapse(stacks, 0, 2))
        return _batched(jax.tree.map(lambda factor: factor.reshape(*stacks.shape[:2], *factor.shape[1:]), factors))

    of_matrix = custom_vmap(factorise)
    of_matrix.def_vmap(lambda _, __, stack: _batched(of_stack(stack)))
    return functools.wraps(factorise)(lambda matrix: of_matrix(matrix))


def _batched[T](factors: T) -> tuple[T, Any]:
    return factors, jax.tree.map(lambda _: True, factors)


def _is_tall(matrix: Array) -> bool:
    return len(matrix) > max(_MOST_ROWS_IN_A_BATCHED_SVD, matrix.shape[1])


def _orthogonal_factors(tall: Array) -> tuple[Array, Array]:
    """Q and R. A GPU would form each Q of a batch in turn, so the reflections are multiplied out here.

    With the reflections' vectors in V, their product is I − V T V', where T is upper triangular and
    T⁻¹ = diag(1/τ) + the part of V'V above its diagonal.
    """
    columns = tall.shape[1]
    packed, scales = jnp.linalg.qr(tall, mode="raw")
    corner = jnp.eye(len(tall), columns)
    vectors = jnp.tril(packed.T, -1) + corner
    overlaps = scales[:, None] * jnp.triu(vectors.T @ vectors, 1)
    applied = solve_triangular(overlaps, scales[:, None] * vectors[:columns].T, unit_diagonal=True)
    return corner - vectors @ applied, jnp.triu(packed.T[:columns])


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
    reduced = jnp.linalg.qr(design, mode="r") if _is_tall(design) else design
    _, singular, right = jnp.linalg.svd(reduced, full_matrices=False)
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
    basis, reduced = _orthogonal_factors(matrix) if _is_tall(matrix) else (None, matrix)
    left, values, right = jnp.linalg.svd(reduced, full_matrices=False)
    return left if basis is None else basis @ left, values, right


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

    # On a GPU each pass of a loop costs several launches, and on a CPU unrolling it only slows the compiler.
    rolled = functools.partial(lax.fori_loop, 0, size, clear_column)
    unrolled = functools.partial(rolled, unroll=min(size, _MOST_UNROLLED))
    solved = lax.platform_dependent(jnp.column_stack([matrix, vector]), cpu=rolled, default=unrolled)
    return solved[:, size], jnp.any(jnp.diag(solved) == 0), solved[:, :size]
