"""The fragility of a population that is known only through its simulator.

Independent paths are simulated one at a time, and each leaves only its G, S and mean. These are pooled before
the models are compared. Leaving each path out in turn gives the Monte Carlo error.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.covariance.base import Covariance, LongRunCovariance, require_covariance
from darkmatter_jax.covariance.hac import HAC
from darkmatter_jax.inputs.checks import require_64_bit, require_count, require_key, suggests_keywords
from darkmatter_jax.inputs.model import Model
from darkmatter_jax.inputs.moments import BoundMoments, call_with_advice
from darkmatter_jax.inputs.parameters import Params, flatten
from darkmatter_jax.measure.feature import Feature
from darkmatter_jax.measure.information import Information, assemble, mean_jacobian, s_test_of
from darkmatter_jax.measure.jumps import refusing_jumps
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.measure.sample import Problem, checked, fragility_of, pose
from darkmatter_jax.measure.spectrum import compare, information_roots
from darkmatter_jax.numerics.batching import map_lanes
from darkmatter_jax.numerics.compilation import compiled
from darkmatter_jax.numerics.linalg import whitener
from darkmatter_jax.numerics.pytrees import pytree, static
from darkmatter_jax.numerics.status import Status, has_failed, is_traced, nan_unless
from darkmatter_jax.numerics.tracing import Program, trace

PATHS, PERIODS = 32, 2**15
# With fewer, the Monte Carlo error is itself too uncertain to quote.
_FEWEST_PATHS = 8

_Summary = tuple[Array, Array, LongRunCovariance]


@pytree
class _Simulation:
    """A simulator joined to the moments that read its columns."""

    simulator: Program
    moments: BoundMoments  # with None in place of its data
    columns: tuple[int | None, ...] = static()  # which column each array of the moments' program is, if any

    def path(self, key_data: Array) -> BoundMoments:
        columns, program = self.simulator([key_data]), self.moments.program
        pairs = zip(program.arrays, self.columns, strict=True)
        arrays = tuple(array if column is None else columns[column] for array, column in pairs)
        return dataclasses.replace(self.moments, program=dataclasses.replace(program, arrays=arrays))

    def series(self, key_data: Array) -> Array:
        moments = self.path(key_data)
        return moments(moments.point)


def _join(
    model: Model, params: Params, draw: Callable[[Array], Any], key_data: jax.ShapeDtypeStruct, feature: Feature | None
) -> tuple[_Simulation, Problem]:
    """Trace the simulator and the model afresh. The model is traced on stand-ins, which each path replaces."""
    structures = []

    def columns(arguments: list[Array], _: list[Array]) -> list[Array]:
        leaves, structure = jax.tree.flatten(draw(arguments[0]))
        structures.append(structure)
        return [jnp.asarray(leaf, float) for leaf in leaves]

    simulator = call_with_advice(lambda: trace(columns, [key_data], differentiable=False), flatten(params)[0])
    stand_ins = [np.broadcast_to(1.0, shape) for shape, _ in simulator.code.outputs]
    problem, _ = pose(model, params, jax.tree.unflatten(structures[-1], stand_ins), feature)
    program, positions = problem.moments.program, {id(column): index for index, column in enumerate(stand_ins)}
    arrays = tuple(None if id(array) in positions else array for array in program.arrays)
    moments = dataclasses.replace(problem.moments, program=dataclasses.replace(program, arrays=arrays))
    simulation = _Simulation(simulator, moments, tuple(positions.get(id(array)) for array in program.arrays))
    return simulation, problem._replace(moments=moments)


def _summarise(shared: tuple[_Simulation, Covariance], key_data: Array) -> _Summary:
    moments, covariance = shared[0].path(key_data), shared[1]
    pairs = zip(moments.program.arrays, shared[0].columns, strict=True)
    # A comparison in the moments could turn a missing value into a number.
    finite = jnp.array([jnp.isfinite(array).all() for array, column in pairs if column is not None]).all()
    series, signature = nan_unless(finite, moments(moments.point)), moments.signature
    # The branch also keeps XLA from fusing the simulator into the derivatives, which ran four times as slowly.
    jacobian = lax.cond(
        finite,
        lambda moments: mean_jacobian(moments, jnp.asarray(1 / signature.rows)),
        lambda moments: jnp.full((len(series), len(signature.free)), jnp.nan),
        moments,
    )
    return series.mean(axis=1), jacobian, covariance.estimate(series, signature.moment_names)


def _jackknife_error(problem: Problem, jacobians: Array, matrices: Array) -> Array:
    count, feature = len(jacobians), problem.feature_jacobian()

    def worst_case(pair: tuple[Array, Array]) -> Array:
        roots = information_roots(pair[0], whitener(pair[1]), problem.moments.signature)
        return compare(roots, feature).eigenvalues[0]

    others = tuple((each.sum(axis=0) - each) / (count - 1) for each in (jacobians, matrices))
    error = jnp.sqrt((count - 1) * lax.map(worst_case, others).var())
    # If one path holds all of some rare event, the rest say nothing about the error.
    return jnp.where(jnp.isnan(error), jnp.inf, error)


@compiled
def _pool(problem: Problem, summaries: _Summary, valid: Array) -> tuple[Fragility, Information]:
    (means, jacobians, estimates), signature = summaries, problem.moments.signature
    rows = len(means) * signature.rows
    method = estimates.method.replace("{prewhitening} prewhitening", "prewhitening").replace(
        "bandwidth {bandwidth}", "mean bandwidth {bandwidth}"
    )
    pooled = LongRunCovariance.of(
        estimates.matrix.mean(axis=0),
        f"the mean over {len(means)} such paths of {method}",
        signature.moment_names,
        df=estimates.df.sum(),
        bandwidth=estimates.bandwidth.mean(),
        flat_band=estimates.flat_band.max(),
        capped=estimates.capped.any(),
        valid=valid & jnp.all(estimates.status != Status.INVALID_INPUT),
    )
    s_test = s_test_of(rows * jnp.sum((whitener(pooled.matrix) @ means.mean(axis=0)) ** 2), pooled)
    information = assemble(signature.free_names, jacobians.mean(axis=0), pooled, s_test)
    error = _jackknife_error(*lax.stop_gradient((problem, jacobians, estimates.matrix)))
    return fragility_of(problem, information, error), information


@suggests_keywords
def simulated_fragility(
    model: Model,
    params: Params,
    simulate: Callable[[Array, int], Any],
    covariance: Covariance = HAC(),
    feature: Feature | None = None,
    *,
    key: Array,
    paths: int = PATHS,
    periods: int = PERIODS,
    valid: Any = True,
) -> Fragility:
    """Measure the dark matter of a model in the population that a simulator draws from, with its Monte Carlo error.

    Args:
        model: The baseline and its restrictions.
        params: A dict of scalars and arrays, or one flat array.
        simulate: ``simulate(key, n)`` returns n periods of data, starting from the stationary distribution.
        covariance: How each path's long-run covariance is estimated. ``Robust()`` is quicker, but is right only if
            the moments are serially uncorrelated.
        feature: A function of the parameters, to measure the fragility of its value in place of all of θ.
        key: A JAX random key.
        paths: How many independent paths to pool. Memory does not grow with it.
        periods: The length of each path. It must be long beside the memory of the moments, since the bias of a
            short path's covariance is no part of the Monte Carlo error.
        valid: A traced condition. Lanes in which it fails get ``Status.INVALID_INPUT``.
    """
    require_64_bit()
    paths, periods = require_count("paths", paths, _FEWEST_PATHS), require_count("periods", periods, 2)
    key = require_key(key)
    keys, kind = jax.random.key_data(jax.random.split(key, paths)), jax.random.key_impl(key)
    key_data = jax.ShapeDtypeStruct(keys.shape[1:], keys.dtype)

    def draw(key_data: Array) -> Any:
        return simulate(jax.random.wrap_key_data(key_data, impl=kind), periods)

    simulation, problem = _join(model, params, draw, key_data, feature)
    signature = problem.moments.signature
    require_covariance(covariance, signature.rows, len(signature.moment_names))
    if is_traced(simulation):
        simulation = refusing_jumps(_Simulation.series, simulation, key_data)
    summaries = map_lanes(_summarise, (simulation, covariance), keys, signature.matrix_bytes)
    result, information = _pool(problem, summaries, jnp.asarray(valid))
    if not has_failed(result):
        return result
    if not valid:
        raise ValueError("`valid` is False, so there is nothing to measure.")
    # The message is worked out on the first path that failed, if any one did.
    broken = ~np.isfinite(summaries[1]).all(axis=(1, 2)) | (np.asarray(summaries[2].status) != Status.OK)
    return checked(result, information, *pose(model, params, draw(keys[broken.argmax()]), feature), covariance)
