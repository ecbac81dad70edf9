"""The fragility of a population that is known only through its simulator.

Independent paths are simulated one at a time, and each leaves only its G, S and mean. These are pooled before
the models are compared.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from darkmatter_jax.covariance import Robust
from darkmatter_jax.covariance.base import Covariance, LongRunCovariance, require_covariance
from darkmatter_jax.covariance.hac import HAC
from darkmatter_jax.covariance.pooled import Ladder
from darkmatter_jax.inputs.advice import call_with_advice
from darkmatter_jax.inputs.checks import require_64_bit, require_count, require_key, suggests_keywords
from darkmatter_jax.inputs.parameters import Params, flatten
from darkmatter_jax.measure.feature import Feature, trace_feature
from darkmatter_jax.measure.fragility import checked, fragility_of
from darkmatter_jax.measure.information import Information, information_of
from darkmatter_jax.measure.paths import Doubts, doubts_about
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.moments.binding import BoundMoments, bind
from darkmatter_jax.moments.functions import Function
from darkmatter_jax.moments.model import Model, require_model
from darkmatter_jax.moments.problem import covariance_for, pose
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.moments.source import Parametrised, Remarks, Replicates
from darkmatter_jax.moments.tangent import Tangent
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.runtime.roughness import roughness
from darkmatter_jax.runtime.tracing import Program, trace
from darkmatter_jax.status import Status, first_failure, has_failed, is_traced, nan_unless

PATHS, PERIODS = 32, 2**15
# With fewer, the Monte Carlo error is itself too uncertain to quote.
_FEWEST_PATHS = 8


class _Summary(NamedTuple):
    mean: Array
    first: Array
    smoothed: Array
    jacobian: Array
    covariance: LongRunCovariance
    bands: Array | None  # the candidates for that covariance, if the pool is to choose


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


def _refusing_jumps(simulation: _Simulation, key_data: jax.ShapeDtypeStruct) -> _Simulation:
    """The same, made to raise if differentiated in a value in which it jumps.

    With the shocks held fixed, the draw ``uniform < p`` has derivative zero in p, though its mean does not.
    """
    leaves, structure = jax.tree.flatten(simulation)

    @jax.custom_jvp
    def same(*leaves: Any) -> tuple[Any, ...]:
        return leaves

    def rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        (found,) = roughness(lambda given: structure.unflatten(given[1:]).series(given[0]), [key_data, *primals])
        moving = {position for position, tangent in enumerate(tangents, 1) if not isinstance(tangent, SymbolicZero)}
        if any(0 in step and step & moving for step in found.steps):
            raise TypeError(
                "The simulated moments jump when a differentiated parameter moves, as with a draw such as "
                "`uniform < p` or a table that is interpolated, so their derivative would be wrong. Integrate the "
                "discrete shocks in the economy's `quadrature`. Write a mere kink with jnp.maximum or jnp.abs, and "
                "not with a comparison."
            )
        return primals, tangents

    same.defjvp(rule, symbolic_zeros=True)
    return structure.unflatten(same(*leaves))


def _join(model: Model, params: Params, draw: Callable[[Array], Any], key_data: jax.ShapeDtypeStruct) -> _Simulation:
    """Trace the simulator and the model afresh. The model is traced on stand-ins, which each path replaces."""
    structures = []

    def columns(arguments: list[Array], _: list[Array]) -> list[Array]:
        leaves, structure = jax.tree.flatten(draw(arguments[0]))
        structures.append(structure)
        return [jnp.asarray(leaf, float) for leaf in leaves]

    simulator = call_with_advice(lambda: trace(columns, [key_data], differentiable=False), flatten(params)[0])
    stand_ins = [np.broadcast_to(1.0, shape) for shape, _ in simulator.code.outputs]
    moments, _ = bind(require_model(model), params, jax.tree.unflatten(structures[-1], stand_ins))
    program = moments.program
    positions = {id(column): index for index, column in enumerate(stand_ins)}
    arrays = tuple(None if id(array) in positions else array for array in program.arrays)
    moments = dataclasses.replace(moments, program=dataclasses.replace(program, arrays=arrays))
    return _Simulation(simulator, moments, tuple(positions.get(id(array)) for array in program.arrays))


def _summarise(shared: tuple[_Simulation, Covariance | Ladder], key_data: Array) -> _Summary:
    moments, covariance = shared[0].path(key_data), shared[1]
    pairs = zip(moments.program.arrays, shared[0].columns, strict=True)
    # A comparison in the moments could turn a missing value into a number.
    finite = jnp.array([jnp.isfinite(array).all() for array, column in pairs if column is not None]).all()
    series, signature = nan_unless(finite, moments(moments.point)), moments.signature

    def slopes(moments: BoundMoments) -> tuple[Array, Array]:
        rows = Rows(moments, Robust()).near(moments.point)
        return rows.jacobian(moments.point), rows.smoothed

    def blank(_: BoundMoments) -> tuple[Array, Array]:
        return jnp.full((len(series), len(signature.free)), jnp.nan), jnp.zeros(len(series), bool)

    # The branch also keeps XLA from fusing the simulator into the derivatives, which ran four times as slowly.
    jacobian, smoothed = lax.cond(finite, slopes, blank, moments)
    if isinstance(covariance, Ladder):
        estimate, bands = covariance.estimate(series, signature.moment_names)
    else:
        estimate, bands = covariance.estimate(series, signature.moment_names), None
    return _Summary(series.mean(axis=1), series[:, 0], smoothed, jacobian, estimate, bands)


def _pooled_covariance(
    summaries: _Summary, signature: Signature, valid: Array
) -> tuple[LongRunCovariance, Array, Array]:
    """The pooled estimate, each path's share of it, and whether the paths were too short."""
    estimates, paths = summaries.covariance, len(summaries.mean)
    matrices, df, bandwidth, too_short = estimates.matrix, estimates.df.sum(), estimates.bandwidth.mean(), False
    method = estimates.method.replace("{prewhitening} prewhitening", "prewhitening")
    if summaries.bands is None:
        method = method.replace("bandwidth {bandwidth}", "mean bandwidth {bandwidth}")
    else:
        matrices, frequencies, too_short = Ladder(paths).choose(summaries.bands, signature.rows)
        df, bandwidth = 2 * paths * frequencies, signature.rows / (2 * frequencies)
    pooled = LongRunCovariance.of(
        matrices.mean(axis=0),
        f"the mean over {paths} such paths of {method}",
        signature.moment_names,
        df=df,
        bandwidth=bandwidth,
        flat_band=estimates.flat_band.max(),
        capped=estimates.capped.any(),
        valid=valid & jnp.all(estimates.status != Status.INVALID_INPUT),
    )
    return pooled, matrices, jnp.asarray(too_short)


@compiled
def _pool(
    moments: BoundMoments, feature: Function | None, summaries: _Summary, valid: Array
) -> tuple[Fragility, Information, Doubts]:
    means, jacobians, signature = summaries.mean, summaries.jacobian, moments.signature
    pooled, matrices, too_short = _pooled_covariance(summaries, signature, valid)
    source = Tangent(
        moments=Parametrised(signature, moments.values),
        anchor=moments.point,
        centre=means.mean(axis=0),
        slopes=jacobians.mean(axis=0),
        estimate=pooled,
        count=len(means) * signature.rows,
        found=Remarks(summaries.smoothed.any(axis=0), jnp.full(len(pooled.matrix), -1)),
        left_out=Replicates(*((each.sum(axis=0) - each) / (len(each) - 1) for each in (jacobians, matrices))),
    )
    information = information_of(source)
    marks = jnp.stack([means, summaries.first], axis=1)
    doubts = doubts_about(*lax.stop_gradient((marks, jacobians, pooled.matrix)), too_short, signature)
    status = first_failure((information.status != Status.OK, information.status), (True, doubts.status))
    return fragility_of(source, feature, dataclasses.replace(information, status=status)), information, doubts


@suggests_keywords
def simulated_fragility(
    model: Model,
    params: Params,
    simulate: Callable[[Array, int], Any],
    covariance: Covariance | None = None,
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
        covariance: How the long-run covariance is estimated. The default chooses one bandwidth from all the paths.
            Any other is applied to each path. ``Robust()`` is quicker, but needs serially uncorrelated moments.
        feature: A function of the parameters, to measure the fragility of its value in place of all of θ.
        key: A JAX random key.
        paths: How many independent paths to pool. Memory does not grow with it.
        periods: The length of each path. It must be long beside the memory of the moments.
        valid: A traced condition. Lanes in which it fails get ``Status.INVALID_INPUT``.

    Returns:
        The measure, with its ``monte_carlo_error``.
    """
    require_64_bit()
    paths, periods = require_count("paths", paths, _FEWEST_PATHS), require_count("periods", periods, 2)
    key = require_key(key)
    keys, kind = jax.random.key_data(jax.random.split(key, paths)), jax.random.key_impl(key)
    key_data = jax.ShapeDtypeStruct(keys.shape[1:], keys.dtype)

    def draw(key_data: Array) -> Any:
        return simulate(jax.random.wrap_key_data(key_data, impl=kind), periods)

    simulation = _join(model, params, draw, key_data)
    signature = simulation.moments.signature
    function = trace_feature(feature, signature)
    covariance = covariance_for(covariance, params) or HAC()
    require_covariance(covariance, signature.rows, len(signature.moment_names))
    if is_traced(simulation):
        simulation = _refusing_jumps(simulation, key_data)
    estimator = Ladder(paths) if eqx.tree_equal(covariance, HAC()) else covariance
    summaries = map_lanes(_summarise, (simulation, estimator), keys, signature.matrix_bytes)
    result, information, doubts = _pool(simulation.moments, function, summaries, jnp.asarray(valid))
    if not has_failed(result):
        return result
    if not valid:
        raise ValueError("`valid` is False, so there is nothing to measure.")
    if not has_failed(information) and doubts.status != Status.OK:
        raise ValueError(doubts.explain(signature))
    # The message is worked out on the first path that failed, if any one did.
    broken = ~np.isfinite(summaries.jacobian).all(axis=(1, 2)) | (np.asarray(summaries.covariance.status) != Status.OK)
    problem, sample = pose(model, params, draw(keys[broken.argmax()]), covariance)
    return checked(result, information, problem.source, function, sample)
