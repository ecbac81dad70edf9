"""The law of one further row at each draw: the tilted sample for moments, and its outcomes for an exact likelihood."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from darkmatter_jax.bayes.outcomes import NO_OUTCOMES
from darkmatter_jax.bayes.result import Posterior
from darkmatter_jax.bayes.target import Target
from darkmatter_jax.finite_sample.marginal import target_of
from darkmatter_jax.inputs.checks import require
from darkmatter_jax.inputs.parameters import Values
from darkmatter_jax.moments.population import are_probabilities
from darkmatter_jax.numerics.linalg import eliminate
from darkmatter_jax.runtime.batching import chunk_size, map_in_chunks
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.pytrees import pytree
from darkmatter_jax.runtime.tracing import Program
from darkmatter_jax.shapes import ParameterMatrix, Point, RowWeights
from darkmatter_jax.status import nan_unless

Counts = Float[Array, "sizes sources rows"]
"""Further samples of several sizes from each of some draws, as counts of the rows that are possible there."""


class Drawn(NamedTuple):
    """A draw and the multipliers of its tilt, if it has one; or a stack of them."""

    position: Point
    eta: Array


class Predictive(abc.ABC):
    """A pytree that gives the possible further rows at any draw, with their probabilities and likelihood."""

    target: Target

    @property
    @abc.abstractmethod
    def rows(self) -> int:
        """How many rows are possible."""

    @abc.abstractmethod
    def probabilities(self, drawn: Drawn) -> RowWeights:
        """Theirs at one draw."""

    @abc.abstractmethod
    def log_densities(self, drawn: Drawn, position: Point) -> RowWeights:
        """Those of a draw's rows at a position so near to it that only the first derivative matters."""

    @abc.abstractmethod
    def log_likelihoods(self, sources: Drawn, counts: Counts, block: Drawn) -> Float[Array, "block samples"]:
        """That of every further sample at each draw of a block."""

    def map(self, function: Callable[[Drawn], Any], drawn: Drawn) -> Any:
        """A function of one draw for each of a stack, in bounded memory."""
        return map_in_chunks(function, drawn, chunk_size(8 * self.rows * len(self.target.signature.moment_names)))

    def information(self, drawn: Drawn, spread: ParameterMatrix) -> ParameterMatrix:
        """The Fisher information of one row, in units of the columns of ``spread``."""
        _, scores = self.target.problem.source.moments.derivatives(
            lambda step: self.log_densities(drawn, drawn.position + spread @ step), jnp.zeros(len(spread))
        )
        return (scores * self.probabilities(drawn)) @ scores.T


@pytree
class _Tilted(Predictive):
    target: Target

    @property
    def rows(self) -> int:
        return self.target.signature.rows

    def _log_weights(self, drawn: Drawn) -> RowWeights:
        return self.target.log_weights(self.target.bounded(drawn.position)[0], drawn.eta)

    def probabilities(self, drawn: Drawn) -> RowWeights:
        return self.target.weights(jnp.nan_to_num(self._log_weights(drawn)))

    def log_densities(self, drawn: Drawn, position: Point) -> RowWeights:
        series = self.target.series(self.target.bounded(position)[0])
        weights = jnp.exp(drawn.eta @ series)
        # One more Newton step gives η its derivative.
        inverse = eliminate(*lax.stop_gradient(((series * weights) @ series.T, drawn.eta)))[2]
        return self.target.filter.normalised((drawn.eta - inverse @ (series @ weights)) @ series)[0]

    def log_likelihoods(self, sources: Drawn, counts: Counts, block: Drawn) -> Array:
        return self.map(self._log_weights, block) @ lax.collapse(counts, 0, 2).T


@pytree
class _Exact(Predictive):
    target: Target
    outcomes: Program

    @property
    def rows(self) -> int:
        return self.outcomes.code.outputs[0][0][0]

    def _outcomes(self, source: Point, position: Point) -> list[Array]:
        arguments = self.target.problem.source.moments.arguments
        return self.outcomes([leaf for each in (source, position) for leaf in arguments(self.target.bounded(each)[0])])

    def probabilities(self, drawn: Drawn) -> RowWeights:
        probabilities = self._outcomes(drawn.position, drawn.position)[0]
        return nan_unless(are_probabilities(probabilities), probabilities)

    def log_densities(self, drawn: Drawn, position: Point) -> RowWeights:
        return self._outcomes(drawn.position, position)[1]

    def log_likelihoods(self, sources: Drawn, counts: Counts, block: Drawn) -> Array:
        def at(position: Point) -> Array:
            log_densities = jax.vmap(self.log_densities, (0, None))(sources, position)
            return jnp.where(counts != 0, counts * log_densities, 0).sum(axis=-1).ravel()

        return map_in_chunks(at, block.position, chunk_size(counts.nbytes))


@compiled
def _has_probabilities(predictive: _Exact, positions: Array) -> Array:
    return jnp.isfinite(predictive.probabilities(Drawn(positions[0, 0], jnp.zeros(0)))).all()


def predictive_of(posterior: Posterior) -> Predictive:
    """The law of a further row under a posterior."""
    target = target_of(posterior, "posterior")
    if not target.exact:
        return _Tilted(target)
    if posterior.outcomes is None:
        raise ValueError(NO_OUTCOMES)
    predictive = _Exact(target, posterior.outcomes)
    require(
        _has_probabilities(predictive, posterior.positions),
        "The second result of `outcomes` must be probabilities: not negative, and with a sum of 1.",
    )
    return predictive


@compiled
def expected_information(target: Target, outcomes: Program, values: Values) -> ParameterMatrix:
    """The Fisher information of one period under an exact likelihood, at these values of every parameter."""
    moments = target.problem.source.moments.at(values)
    here = moments.arguments(moments.point)
    (probabilities, _), (_, scores) = moments.derivatives(
        lambda point: outcomes([*here, *moments.arguments(point)]), moments.point
    )
    return (scores * probabilities) @ scores.T
