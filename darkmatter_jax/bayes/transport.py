"""A triangular map from a round reference distribution to the posterior, fitted to draws by least squares.

A fragile model's posterior is a thin, curved ridge. So each coordinate is a polynomial in those before it, plus
noise whose scale is log-linear in them. The map only makes proposals: a poor fit slows the chains and biases nothing.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.numerics.linalg import gram_root, whitener
from darkmatter_jax.runtime.batching import chunk_size, map_in_chunks

# A coefficient is kept if it is this many standard errors from zero.
_SIGNIFICANT = 4.0
# Polynomials are not trusted beyond this many standard deviations.
_REACH = 5.0


@functools.cache
def _monomials(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each monomial's factors as indices into (1, u), sorted by its last variable; and where each u_j stands."""
    degree = 4 if size <= 3 else 3 if size <= 6 else 2 if size <= 30 else 1
    factors = sorted(itertools.combinations_with_replacement(range(size + 1), degree), key=lambda each: each[::-1])
    return np.array(factors), np.array([factors.index((0,) * (degree - 1) + (j + 1,)) for j in range(size)])


def _terms(standard: Array) -> Array:
    return jnp.append(1.0, jnp.clip(standard, -_REACH, _REACH))[_monomials(len(standard))[0]].prod(axis=1)


class Transport(NamedTuple):
    """position = centre + spread u, where u_j = bends_j · terms(u) + exp(widths_j · (1, u)) z_j."""

    centre: Array
    spread: Array
    white: Array  # the inverse of `spread`
    bends: Array
    widths: Array

    @classmethod
    def linear(cls, centre: Array, spread: Array) -> Transport:
        """The map to a normal distribution with covariance ``spread @ spread.T``."""
        size, (root, inverse_root) = len(centre), gram_root(spread.T)
        return cls(
            centre, root.T, inverse_root.T, jnp.zeros((size, len(_monomials(size)[0]))), jnp.zeros((size, size + 1))
        )

    def _log_scales(self, standard: Array) -> Array:
        return self.widths @ jnp.append(1.0, jnp.clip(standard, -_REACH, _REACH))

    def forward(self, reference: Array) -> tuple[Array, Array]:
        """The position of a reference point, and the log Jacobian up to a constant."""

        def fill(index: Array, standard: Array) -> Array:
            noise = jnp.exp(self._log_scales(standard)[index]) * reference[index]
            return standard.at[index].set(self.bends[index] @ _terms(standard) + noise)

        standard = lax.fori_loop(0, len(reference), fill, jnp.zeros_like(reference))
        return self.centre + self.spread @ standard, self._log_scales(standard).sum()

    def forward_all(self, references: Array) -> tuple[Array, Array]:
        """The same for each row of a matrix. The first map is linear, and often the only one."""

        def linear() -> tuple[Array, Array]:
            return self.centre + references @ self.spread.T, jnp.zeros(len(references))

        def curved() -> tuple[Array, Array]:
            return map_in_chunks(self.forward, references, chunk_size(self.bends[0].nbytes))

        return lax.cond(self.bends.any() | self.widths.any(), curved, linear)

    def backward(self, position: Array) -> Array:
        """The reference point of a position."""
        standard = self.white @ (position - self.centre)
        return (standard - self.bends @ _terms(standard)) * jnp.exp(-self._log_scales(standard))

    def refit(self, positions: Array) -> Transport:
        """The map for draws of shape (chains, draws, parameters)."""
        chains, draws, size = positions.shape
        count, own = chains * draws, _monomials(size)[1]
        flat = positions.reshape(count, size)
        centre = flat.mean(axis=0)
        # A trace of the old spread keeps the new one invertible if the chains never moved.
        new = Transport.linear(
            centre, jnp.concatenate([(flat - centre).T / np.sqrt(count), 1e-3 * self.spread], axis=1)
        )
        standard = (flat - centre) @ new.white.T
        terms = jax.vmap(_terms)(standard)
        white = whitener(terms.T @ terms / count + 1e-9 * jnp.eye(terms.shape[1]))
        orthonormal = terms @ white.T
        slopes = (standard.T @ orthonormal / count) * (np.arange(terms.shape[1]) < own[:, None])

        # What counts is the number of independent residuals, and across a ridge those mix long before the rest.
        residuals = (standard - orthonormal @ slopes.T).reshape(positions.shape)
        variances = jnp.mean(residuals**2, axis=(0, 1)) + 1e-12
        jumps = jnp.mean(jnp.diff(residuals, axis=1) ** 2, axis=(0, 1)) / variances
        noise = _SIGNIFICANT * (count * jnp.minimum(jumps / 4, 1) + 1)[:, None] ** -0.5
        bends = jnp.where(jnp.abs(slopes) > noise * jnp.sqrt(variances)[:, None], slopes, 0) @ white

        errors = jnp.abs(standard - terms @ bends.T) + 1e-6
        trends = jnp.tril((errors / errors.mean(axis=0)).T @ jnp.clip(standard, -_REACH, _REACH) / count, -1)
        trends = jnp.clip(jnp.where(jnp.abs(trends) > noise, trends, 0), -1, 1)
        levels = jnp.log(jnp.mean((errors * jnp.exp(-jnp.clip(standard, -_REACH, _REACH) @ trends.T)) ** 2, axis=0)) / 2
        return new._replace(bends=bends, widths=jnp.column_stack([levels, trends]))
