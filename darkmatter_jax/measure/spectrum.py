"""The eigenvalues of the full model's information relative to the baseline's, from square roots alone.

With the baseline's moments first and W the lower triangular whitener of S, the top rows of Z = W G are the
baseline's own whitened Jacobian. So I_P and I_Q share one S, and I_Q ⪰ I_P in every sample.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.inputs.checks import dependent_columns, listing
from darkmatter_jax.measure.feature import explain_feature
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.numerics.linalg import SMALLEST_SINGULAR_VALUE, gram_root, gram_spectrum, has_full_rank
from darkmatter_jax.status import Status, first_failure


class Roots(NamedTuple):
    """Square roots of the two models' information about θ."""

    baseline: Array  # Z with Z'Z = I_P
    full: Array  # Z with Z'Z = I_Q(θ|ψ)
    status: Array


class Spectrum(NamedTuple):
    """The comparison of the two. Only its status says whether the numbers mean anything."""

    eigenvalues: Array
    direction: Array
    move: Array
    by_parameter: Array
    baseline_sd: Array
    status: Array


def _net_of(design: Array, nuisance: Array) -> tuple[Array, Array]:
    """The part of each column that the nuisance columns cannot absorb, and whether those are independent."""
    if nuisance.shape[1] == 0:
        return design, jnp.array(True)
    _, inverse_root = gram_root(nuisance)
    basis = nuisance @ inverse_root
    # A second pass removes what rounding left of the first, which matters when nearly all is absorbed.
    for _ in range(2):
        design = design - basis @ (basis.T @ design)
    return design, has_full_rank(nuisance, inverse_root)


def information_roots(jacobian: Array, white: Array, signature: Signature) -> Roots:
    """The roots from G and the whitener of S."""
    size, split = len(signature.theta), signature.baseline_moments
    whitened = white @ jacobian
    baseline = whitened[:split, :size]
    added, identified = _net_of(whitened[split:, :size], whitened[split:, size:])
    status = first_failure(
        (jnp.any(jacobian[:split, size:] != 0), Status.BASELINE_USES_NUISANCE), (~identified, Status.NOT_IDENTIFIED)
    )
    return Roots(baseline, jnp.concatenate([baseline, added]), status)


def compare(roots: Roots, feature: Array | None) -> Spectrum:
    """Compare the models on θ, or on a feature with this Jacobian in (θ, ψ)."""
    size = roots.baseline.shape[1]
    # Each `spread` F has F F' equal to that model's asymptotic variance of θ.
    (baseline_root, baseline_spread), (_, full_spread) = gram_root(roots.baseline), gram_root(roots.full)
    if feature is None:
        standard, valid = baseline_root, jnp.array(True)
    else:
        spread = (feature[:, :size] @ baseline_spread).T
        _, inverse_root = gram_root(spread)
        standard = inverse_root.T @ feature[:, :size]
        valid = has_full_rank(spread, inverse_root) & jnp.all(feature[:, size:] == 0)

    # The rows of `standard` have unit variance under the baseline, so their variances under the full model are 1/λ.
    variances, vectors = gram_spectrum((standard @ full_spread).T)
    baseline_variances = jnp.sum(baseline_spread**2, axis=1)
    direction = vectors[:, 0] @ standard
    loadings = direction * jnp.sqrt(baseline_variances)
    direction = direction * jnp.sign(loadings[jnp.argmax(jnp.abs(loadings))])
    status = first_failure(
        (roots.status == Status.BASELINE_USES_NUISANCE, roots.status),
        (~has_full_rank(roots.baseline, baseline_spread), Status.NOT_IDENTIFIED),
        (roots.status != Status.OK, roots.status),
        (~valid, Status.INVALID_FEATURE),
    )
    return Spectrum(
        eigenvalues=1 / variances,
        direction=direction,
        move=baseline_spread @ (direction @ baseline_spread),
        by_parameter=baseline_variances / jnp.sum(full_spread**2, axis=1),
        baseline_sd=jnp.sqrt(baseline_variances),
        status=status,
    )


def without_each_restriction(
    roots: Roots, jacobian: Array, white: Array, feature: Array | None, signature: Signature
) -> Array:
    """The worst case with each restriction left out in turn.

    Leaving a moment out equals giving it an intercept of its own as a further nuisance parameter, so S is not
    factorised again. If the nuisance parameters already absorb that intercept, the restriction did no work.
    """
    size, split = len(signature.theta), signature.baseline_moments
    intercepts = white[split:, split:]
    remainders, _ = _net_of(intercepts, white[split:] @ jacobian[:, size:])
    squares = jnp.sum(remainders**2, axis=0)
    matters = squares > SMALLEST_SINGULAR_VALUE**2 * jnp.sum(intercepts**2, axis=0)
    units = jnp.where(matters, remainders * lax.rsqrt(jnp.where(matters, squares, 1)), 0)

    def worst_case(unit: Array) -> Array:
        added = roots.full[split:]
        full = jnp.concatenate([roots.baseline, added - jnp.outer(unit, unit @ added)])
        return compare(roots._replace(full=full), feature).eigenvalues[0]

    return jax.vmap(worst_case)(units.T)


def explain_comparison(
    status: Status, jacobian: np.ndarray, covariance: np.ndarray, feature: Array | None, signature: Signature
) -> str:
    """Why the models could not be compared, given a G and an S that are themselves sound."""
    size, split, names = (
        len(signature.theta),
        signature.baseline_moments,
        signature.theta_names + signature.nuisance_names,
    )
    if status == Status.INVALID_FEATURE:
        return explain_feature(feature, signature)
    if status == Status.BASELINE_USES_NUISANCE:
        rows, columns = np.nonzero(jacobian[:split, size:])
        return (
            f"The baseline moment {signature.moment_names[rows[0]]!r} depends on the nuisance parameter "
            f"{names[size + columns[0]]!r}. Remove the parameter from `nuisance`, or move the moment to the "
            "restrictions."
        )
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), jacobian)
    unread = [name for name, column in zip(names[:size], jacobian[:split].T, strict=False) if not column.any()]
    if culprits := unread or dependent_columns(whitened[:split, :size], names[:size], 10 * SMALLEST_SINGULAR_VALUE):
        return (
            f"The baseline cannot identify {listing(culprits)}. List a parameter that only the restrictions use in "
            "`nuisance` and a known one in `fixed`, or add baseline moments."
        )
    culprits = dependent_columns(whitened[split:, size:], names[size:], 10 * SMALLEST_SINGULAR_VALUE)
    return (
        f"The restrictions cannot identify the nuisance parameters {listing(culprits)}. Move one of them to `fixed`, "
        "or add restrictions."
    )
