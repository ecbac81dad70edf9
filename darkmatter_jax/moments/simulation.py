"""ḡ, G and S from simulated samples of the data's length.

With m and V the mean and covariance of the statistics s over N samples, ḡ = s(data) − m and G = −∂m/∂θ. S is n times
the covariance of ḡ, which is V for the data, or that of the targets, and V/N for the simulation.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool

from darkmatter_jax.covariance import LongRunCovariance
from darkmatter_jax.covariance.base import UNDECIDED
from darkmatter_jax.inputs.checks import listing, require
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Values
from darkmatter_jax.moments.ensemble import Leeway, Summary, reach, steps_within, summarise
from darkmatter_jax.moments.noise import lost_in_noise
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.moments.simulator import Simulator
from darkmatter_jax.moments.source import Parametrised, Replicates, Sampling, Source
from darkmatter_jax.moments.tangent import Tangent
from darkmatter_jax.runtime.compilation import compiled, is_direct
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.runtime.staging import lane_bytes
from darkmatter_jax.shapes import Jacobian, Mean, MomentMatrix, ParameterMask, Point

# A given covariance counts as known. Infinite degrees of freedom would mark a population.
_KNOWN_DF = 1e6


@pytree
class SimulationRemarks:
    """What a result should say about its simulation. It stands in for ``Remarks``."""

    smoothed: Bool[Array, " moments"]
    swamped: ParameterMask  # with θ first
    note: str = static()

    def sentences(self, signature: Signature) -> list[str]:
        """The remarks in words."""
        found = [self.note] if self.note else []
        if lost := np.compress(self.swamped, signature.theta_names + signature.nuisance_names).tolist():
            found.append(
                f"Simulation NOISE swamps the weak slope of the statistics in {listing(lost)}, so the dark matter may "
                "be far larger than it seems. Raise `samples`, add statistics, or fix a parameter."
            )
        return found


@pytree
class Simulation(Source):
    """A simulator and the data's statistics. It is read through its tangents, each of which costs a simulation."""

    moments: Parametrised
    simulator: Simulator
    observed: Mean
    given: MomentMatrix | None  # the covariance of the observed statistics, if the targets bring it
    samples: int = static()
    note: str = static()

    @property
    def lane_bytes(self) -> int:
        return self.samples * lane_bytes(self.simulator.program)

    def without_slopes(self) -> Self:
        """The same with every parameter fixed, which is far cheaper to simulate."""
        signature = dataclasses.replace(self.signature, free=(), nuisance=())
        moments = Parametrised(signature, self.moments.values)
        return dataclasses.replace(self, moments=moments, simulator=self.simulator.with_free(()))

    def near(self, point: Point) -> SimulatedTangent:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.tangent(self.moments.values_at(point)).near(point)

    def tangent(self, values: Values, guess: Point | None = None, *, quiet: bool = False) -> SimulatedTangent:
        """Simulate at these values of every parameter. ``guess`` is the ``reach`` of a tangent nearby."""
        simulator, still = (self.simulator, values) if is_direct() else lax.stop_gradient((self.simulator, values))
        guess = np.zeros(len(simulator.free)) if guess is None else guess  # pyright: ignore[reportAssignmentType]
        found = reach(simulator, self.samples, still, self.leeway, guess)  # pyright: ignore
        summary = summarise(simulator, self.samples, still, steps_within(simulator, found), quiet=quiet)
        return _tangent(self.at(values), summary, found)

    @property
    def leeway(self) -> Leeway:
        """How far a step of differences may change the statistics."""
        variances: Any = np.zeros(len(self.observed)) if self.given is None else self.given.diagonal()
        return Leeway.of(self.signature.rows, variances)

    @property
    def multiple(self) -> float:
        """How many times V enters the covariance of ḡ."""
        return (self.given is None) + 1 / self.samples

    def long_run(self, covariance: MomentMatrix) -> MomentMatrix:
        """S, given V."""
        return self.size * (self.multiple * covariance + (0 if self.given is None else self.given))

    def mean(self, point: Point) -> Mean:
        return self.near(point).mean(point)

    def jacobian(self, point: Point) -> Jacobian:
        return self.near(point).jacobian(point)

    def covariance(self, point: Point, choices: Any = UNDECIDED) -> LongRunCovariance:
        return self.near(point).estimate

    def require_finite(self, sample: Sample, where: str = "these parameters") -> None:
        self.near(self.point).require_finite(sample, where)

    def explain_singular(self) -> str:
        return self.near(self.point).explain_singular()


@pytree
class SimulatedTangent(Tangent):
    """A simulation's ḡ, G and S at one point."""

    simulation: Simulation = dataclasses.field(kw_only=True)
    reach: Point = dataclasses.field(kw_only=True)
    broken: Mean = dataclasses.field(kw_only=True)

    def near(self, point: Point) -> Self:
        """The same numbers, with the derivatives that they would have if they were simulated again at this point."""
        if is_direct():
            return self
        simulation = self.simulation
        anchor = lax.stop_gradient(simulation.moments)
        moving = anchor.values + _drift(self.moments.values), anchor.point + _drift(point)
        change = _change(simulation.samples, simulation.simulator, *moving, simulation.leeway, self.reach)
        matrix = self.estimate.matrix + self.size * simulation.multiple * change.covariance
        # The slopes already move the mean with the free parameters.
        shift = change.mean + lax.stop_gradient(self.slopes) @ _drift(point)
        return dataclasses.replace(
            self,
            centre=self.centre - shift,
            slopes=self.slopes - change.slopes,
            estimate=dataclasses.replace(self.estimate, matrix=matrix),
        )

    def following(self, simulation: Simulation) -> Self:
        """The same numbers, with derivatives in the data and the fixed values of a simulation that this came from."""
        simulation = simulation.at(simulation.moments.values_at(self.anchor))
        matrix = self.estimate.matrix + (0 if simulation.given is None else self.size * _drift(simulation.given))
        return dataclasses.replace(
            self,
            moments=simulation.moments,
            centre=self.centre + _drift(simulation.observed),
            estimate=dataclasses.replace(self.estimate, matrix=matrix),
            simulation=simulation,
        )

    def sampling(self, statistics: Any, *, serial: bool = False) -> Sampling:
        """The delta method in the data's statistics."""
        slopes = jax.jacrev(lambda centre: statistics(dataclasses.replace(self, centre=centre)))(self.centre)
        return Sampling(slopes @ self.estimate.matrix @ slopes.T / self.size, self.estimate.df)

    def require_finite(self, sample: Sample, where: str = "these parameters") -> None:
        names = np.compress(np.asarray(self.broken) > 0, self.signature.moment_names).tolist()
        require(
            not names,
            f"The statistics {listing(names)} are not finite in up to {int(np.max(self.broken)):,} of "
            f"{self.simulation.samples:,} samples simulated at {where}. Check that the parameters are valid, and that "
            "each statistic is defined in every sample, even one without any rare event.",
        )

    def explain_singular(self) -> str:
        names = np.compress(np.diag(self.estimate.matrix) == 0, self.signature.moment_names).tolist()
        if not names:
            return super().explain_singular()
        return (
            f"The statistics {listing(names)} are redundant: they are the same in every simulated sample. Drop them, "
            "or give dm.Targets with a `cov`."
        )


def _drift(values: Array) -> Array:
    """Zero, with the derivative of the values."""
    return jnp.nan_to_num(values - lax.stop_gradient(values))


@compiled
def _tangent(simulation: Simulation, summary: Summary, reach: Point) -> SimulatedTangent:
    signature = simulation.signature
    samples = simulation.samples
    matrix = simulation.long_run(summary.covariance)
    origin = "the statistics' own" if simulation.given is None else "that of the targets, with the noise"
    noise = ", with their noise" if simulation.given is None else ""
    swamped = jnp.zeros(len(signature.free), bool)
    if signature.theta and len(signature.theta) <= signature.baseline_moments:
        groups = len(summary.slopes_without)
        by_group = groups * summary.slopes - (groups - 1) * summary.slopes_without
        swamped = lost_in_noise(by_group, lax.stop_gradient(matrix), signature)
    return SimulatedTangent(
        moments=simulation.moments,
        anchor=lax.stop_gradient(simulation.point),
        centre=simulation.observed - summary.mean,
        slopes=-summary.slopes,
        estimate=LongRunCovariance.of(
            matrix,
            f"{origin} in {samples:,} simulated samples{noise}",
            signature.moment_names,
            df=samples - 1 if simulation.given is None else _KNOWN_DF,
            valid=jnp.isfinite(simulation.observed).all(),
        ),
        count=float(signature.rows),
        found=SimulationRemarks(jnp.zeros(len(matrix), bool), swamped, simulation.note),  # pyright: ignore
        left_out=Replicates(-summary.slopes_without, jax.vmap(simulation.long_run)(summary.covariance_without)),
        simulation=simulation,
        reach=reach,
        broken=summary.broken,
    )


class _Change(NamedTuple):
    mean: Mean
    covariance: MomentMatrix
    slopes: Jacobian


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _change(samples: int, simulator: Simulator, values: Values, point: Point, leeway: Leeway, reach: Point) -> _Change:
    """Zero, with the derivative of a summary. So the further simulations run only if something is differentiated."""
    size = len(leeway.variances)
    return _Change(jnp.zeros(size), jnp.zeros((size, size)), jnp.zeros((size, len(reach))))


def _change_jvp(samples: int, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[_Change, _Change]:
    zero = _change(samples, *primals)
    simulator, values, point, leeway, found = primals
    free = np.array(simulator.free, dtype=int)
    leaves, structure = jax.tree.flatten(primals[:3])
    changes = jax.tree.leaves(tangents[:3])
    moving = [index for index, change in enumerate(changes) if not isinstance(change, SymbolicZero)]

    def summary(simulator: Simulator, values: Values) -> _Change:
        return _Change(*summarise(simulator, samples, values, steps_within(simulator, found))[:3])

    def of_moving(*moved: Array) -> _Change:
        given = dict(enumerate(leaves)) | dict(zip(moving, moved, strict=True))
        simulator, values, point = structure.unflatten(given.values())
        return summary(simulator, jnp.asarray(values).at[free].set(point))

    if not moving:
        return zero, zero
    if not simulator.rough:
        return zero, jax.jvp(of_moving, [leaves[index] for index in moving], [changes[index] for index in moving])[1]
    if moving[0] < len(leaves) - 2:
        raise TypeError(
            "The simulator has a jump or a kink, so it can be differentiated only in its parameters. Put the value in "
            "`params`, and name it in `fixed`."
        )

    # Each parameter that moves costs two more simulations, so the fixed ones are left out unless they do.
    positions = np.arange(len(values)) if moving[0] == len(leaves) - 2 else free
    pairs = zip(changes[-2:], (values, point), strict=True)
    in_values, in_point = (jnp.zeros(len(at)) if isinstance(change, SymbolicZero) else change for change, at in pairs)
    outer = simulator.with_free(tuple(positions.tolist()), by_differences=True)
    guess = jnp.zeros(len(values)).at[free].set(found)[positions]
    steps = steps_within(outer, reach(outer, samples, values, leeway.for_curvature, guess))

    def difference(move: Array) -> _Change:
        sides = lax.map(lambda side: summary(simulator, values + side * move), jnp.array([1.0, -1.0]))
        return jax.tree.map(lambda pair: (pair[0] - pair[1]) / (2 * move.sum()), sides)

    slopes = lax.map(difference, steps[:, None] * np.eye(len(values))[positions])
    change = in_values.at[free].set(in_point, unique_indices=True)[positions]
    return zero, jax.tree.map(lambda slope: jnp.tensordot(change, slope, 1), slopes)


_change.defjvp(_change_jvp, symbolic_zeros=True)
