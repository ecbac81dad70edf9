"""The one interface through which estimators, tests and the measure read moments: ḡ, G and S."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from darkmatter_jax.covariance import Covariance, LongRunCovariance
from darkmatter_jax.covariance.base import UNDECIDED
from darkmatter_jax.inputs.checks import listing
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Values
from darkmatter_jax.moments.model import Model
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.runtime.batching import map_in_chunks
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.shapes import Jacobian, Mean, Point, Scalar

_DERIVATIVE_BYTES = 2**27


@pytree
class Parametrised:
    """Anything that is a function of the parameters, with their roles and present values."""

    signature: Signature = static()
    values: Values  # every parameter, fixed ones included

    @property
    def point(self) -> Point:
        """The free parameters at their present values."""
        return self.values[np.array(self.signature.free, dtype=int)]

    def values_at(self, point: Point) -> Values:
        """Every parameter, with the free ones at this point."""
        return jnp.asarray(self.values).at[np.array(self.signature.free, dtype=int)].set(point)

    def arguments(self, point: Point) -> list[Array]:
        """The same, as one array per parameter."""
        return self.signature.layout.leaves(self.values, point, self.signature.free)

    def at(self, values: Values | None) -> Self:
        """The same function at other values of every parameter."""
        return dataclasses.replace(self, values=values)

    @property
    def directions_at_once(self) -> int:
        """How many derivatives of the moment matrix to hold in memory together."""
        return max(_DERIVATIVE_BYTES // self.signature.matrix_bytes, 1)

    def derivatives(self, function: Callable[[Array], Any], point: Array) -> tuple[Any, Any]:
        """A function's value, and its derivatives with one leading row per element of the point, in bounded memory."""
        directions = jnp.eye(len(point))
        if self.directions_at_once >= len(point):
            return jax.vmap(lambda step: jax.jvp(function, [point], [step]), out_axes=(None, 0))(directions)
        slopes = map_in_chunks(lambda step: jax.jvp(function, [point], [step])[1], directions, self.directions_at_once)
        return function(point), slopes


class Sampling(NamedTuple):
    """How some statistics of a source would vary from one sample to the next."""

    covariance: Float[Array, "statistics statistics"]
    df: Scalar  # the degrees of freedom of that estimate

    def after_weighting(self, weight_df: Scalar, overidentifying: Array | int) -> Sampling:
        """The same after a weight was fitted to these rows, which used up a degree of freedom for each extra moment."""
        left = jnp.maximum(weight_df - overidentifying, 1)
        return Sampling(self.covariance * jnp.maximum(weight_df / left, 1), jnp.minimum(self.df, left))


class Replicates(NamedTuple):
    """G and S with each group of simulations left out in turn."""

    jacobians: Float[Array, "groups moments parameters"]
    covariances: Float[Array, "groups moments moments"]


class Remarks(NamedTuple):
    """What a result should say about its moments."""

    smoothed: Bool[Array, " moments"]  # which jump, so that their slope comes from differences
    dominant_row: Int[Array, " moments"]  # where one or two rows carry most of the variance, the first; or else −1

    def sentences(self, signature: Signature) -> list[str]:
        """The remarks in words."""
        names = signature.moment_names
        found = []
        if smoothed := np.compress(self.smoothed, names).tolist():
            found.append(f"The slope of {listing(smoothed)} is smoothed by differences, because it jumps.")
        if carried := [f"{name!r} (row {row})" for name, row in zip(names, self.dominant_row, strict=True) if row >= 0]:
            found.append(f"One or two rows carry most of the variance of {', '.join(carried)}.")
        return found


class Source(abc.ABC):
    """A pytree that supplies the moments' mean, Jacobian and long-run covariance at any point.

    Call ``near(point)`` before reading them around a new point. Everything else is for use inside compiled code,
    apart from ``require_finite`` and ``explain_singular``, which work out messages on the host.
    """

    moments: Parametrised

    @property
    def signature(self) -> Signature:
        return self.moments.signature

    @property
    def point(self) -> Point:
        return self.moments.point

    def at(self, values: Values | None) -> Self:
        """The same source at other values of every parameter."""
        return dataclasses.replace(self, moments=self.moments.at(values))  # pyright: ignore[reportArgumentType]

    @property
    def size(self) -> Scalar | float:
        """n: the mean has covariance S/n."""
        return self.signature.rows

    @property
    def lane_bytes(self) -> int:
        """The size of the main array behind one evaluation, which sets how many run side by side."""
        return self.signature.matrix_bytes

    @property
    def given_covariance(self) -> Covariance | None:
        """The option behind S, which a fit hands on to later calls."""
        return None

    @property
    def may_jump(self) -> bool:
        """Whether ``near`` could find a jump. The code alone decides this."""
        return False

    def near(self, point: Point) -> Self:
        """The source with whatever it estimates once, such as a smoothed slope, estimated at this point."""
        return self

    @property
    def smoothed(self) -> Bool[Array, " moments"]:
        """Which moments jump near that point, so that their slope comes from differences."""
        return jnp.zeros(len(self.signature.moment_names), bool)

    def remarks(self, point: Point) -> Remarks:
        """What a result at this point should say."""
        return Remarks(self.smoothed, jnp.full(len(self.smoothed), -1, jnp.int32))

    def replicates(self) -> Replicates | None:
        """What gives the Monte Carlo error near that point, or None if nothing is simulated."""
        return None

    def held_at(self, estimate: LongRunCovariance) -> Self:
        """The source with the choices behind this estimate of S held still, so that S is smooth."""
        return self

    @abc.abstractmethod
    def mean(self, point: Point) -> Mean:
        """ḡ."""

    @abc.abstractmethod
    def jacobian(self, point: Point) -> Jacobian:
        """G."""

    @abc.abstractmethod
    def covariance(self, point: Point, choices: Any = UNDECIDED) -> LongRunCovariance:
        """S, with the discrete ``choices`` of an earlier estimate if they are given."""

    def first_order(self, point: Point) -> tuple[LongRunCovariance, Self]:
        """S, and a source whose S has the same first derivatives there and costs less to differentiate."""
        estimate = self.covariance(point)
        return estimate, self.held_at(estimate)

    def estimating_like(self, other: Any) -> Self:
        """These moments, with S estimated as another source estimates it."""
        return self

    def independent_jacobian(self, point: Point, multipliers: Mean) -> Jacobian:
        """G less its regression on ḡ, where the multipliers are S⁻¹ḡ. That is G itself if the data do not enter it."""
        return self.jacobian(point)

    def statistic(self, whitened: Array) -> Scalar:
        """The χ² statistic of a mean that has been whitened by S."""
        return self.size * jnp.sum(whitened**2)

    def noise(self, point: Point, loadings: Float[Array, "sums moments"] | None = None) -> Array:
        """The rough size in one observation of each moment, or of each of these sums of them. It sets only scales."""
        matrix = self.covariance(point).matrix
        return jnp.sqrt(jnp.diag(matrix if loadings is None else loadings @ matrix @ loadings.T))

    def sampling(self, statistics: Callable[[Self], Array], *, serial: bool = False) -> Sampling:
        """The sampling covariance of a smooth vector function of this source.

        With ``serial``, it allows for serial correlation even if the moments themselves have none.
        """
        raise TypeError("A population has no sampling error.")

    @abc.abstractmethod
    def require_finite(self, sample: Sample, where: str = "these parameters") -> None:
        """Raise an error that names the first moment which is not finite at the present values, if any."""

    @abc.abstractmethod
    def explain_singular(self) -> str:
        """Why S cannot be inverted at the present values."""


class SourceModel(Model):
    """A model whose moments are not a matrix of rows, and which therefore makes its own source."""

    @abc.abstractmethod
    def source(
        self, signature: Signature, values: Values, data: Any, covariance: Covariance | None
    ) -> tuple[Source, Sample]:
        """The source for these roles and data. ``values`` may have a leading axis, of starts or of grid points."""
