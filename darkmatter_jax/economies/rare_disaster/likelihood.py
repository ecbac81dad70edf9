"""What consumption alone says about rare disasters, by the exact likelihood.

Tests built on the sample covariance of the moments fail when a sample holds few disasters or none. The likelihood
ratio needs only their number and their total size.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlogy

from darkmatter_jax.economies.economy import Values
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inference.confidence_sets import ConfidenceSet
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, require_level, unknown
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static
from darkmatter_jax.status import Status, first_failure, nan_unless

_GRID_POINTS = 200
# With no disaster the set has no ends in ξ, nor a lower one in p. The default grid stops at these.
_XI_WITHOUT_DISASTERS = (1.0, 100.0)
_FEWEST_EXPECTED_DISASTERS = 1e-3


class History(NamedTuple):
    """The sufficient statistics of consumption."""

    years: Array
    disasters: Array
    excess_size: Array  # the sum over disasters of v − v₀
    normal_mean: Array
    normal_variance: Array
    valid: Array


@compiled
def _summarise(disaster: Array, growth: Array, v0: Array) -> History:
    years, count = len(disaster), disaster.sum()
    shares = (1 - disaster) / jnp.maximum(years - count, 1)
    mean = shares @ growth
    valid = jnp.all(((disaster == 0) | ((disaster == 1) & (-growth >= v0))) & jnp.isfinite(growth * v0))
    return History(jnp.asarray(years), count, disaster @ (-growth - v0), mean, shares @ (growth - mean) ** 2, valid)


def summarise_history(data: Any, v0: Any) -> History:
    """The sufficient statistics of consumption, from data that the model allows."""
    sample = Sample(data)
    for name in ("disaster", "growth"):
        if name not in sample.keys:
            raise unknown("column", name, sample.keys)
    positions = sample.assemble(range(len(sample.shapes)))
    disaster, growth = (sample.load(positions[name]) for name in ("disaster", "growth"))
    sample.require_finite(lambda *_: True)
    same_shape = disaster.ndim == 1 and disaster.shape == growth.shape and disaster.size > 0
    require(same_shape, "The columns 'disaster' and 'growth' must each have one number for every year.")
    require((disaster == 0) | (disaster == 1), "Column 'disaster' must hold only 0 and 1.")
    history = _summarise(disaster, growth, v0)
    require(
        history.valid,
        "Consumption falls by less than `v0` in a year marked as a disaster, which the model rules out. Give "
        "'growth' in logs, and lower `v0` or unmark the year.",
    )
    return history


def _frequency_ratio(history: History, p: Array) -> Array:
    years, count = history.years, history.disasters
    best = xlogy(count, count / years) + xlogy(years - count, 1 - count / years)
    return 2 * (best - count * jnp.log(p) - (years - count) * jnp.log1p(-p))


def _size_ratio(history: History, xi: Array) -> Array:
    count = history.disasters
    relative = jnp.where(count > 0, xi * history.excess_size, 1) / jnp.maximum(count, 1)
    return 2 * count * (relative - 1 - jnp.log(relative))


@compiled_with_static(1)
def _test(p: Values, free: tuple[str, ...], history: History) -> HypothesisTest:
    normal_years, variance = history.years - history.disasters, history.normal_variance
    shift = (history.normal_mean - p["mu"]) ** 2
    relative = (variance + (0 if "mu" in free else shift)) / p["sigma"] ** 2
    ratios = {
        "p": _frequency_ratio(history, p["p"]),
        "xi": _size_ratio(history, p["xi"]),
        "mu": normal_years * shift / p["sigma"] ** 2,
        "sigma": normal_years * (relative - 1 - jnp.log(relative)),
    }
    tested = jnp.stack([ratio for name, ratio in ratios.items() if name in free])
    status = first_failure((~history.valid, Status.INVALID_INPUT))
    null = "consumption follows the calibration"
    return HypothesisTest.of("LR", null, jnp.maximum(tested.sum(), 0), len(tested), np.inf, status)


def likelihood_ratio_test(p: Values, free: tuple[str, ...], data: Any) -> HypothesisTest:
    """The test of those of ``p``, ``xi``, ``mu`` and ``sigma`` that are free."""
    return _test(p, free, summarise_history(data, p["v0"]))


@compiled
def _default_axes(history: History, level: Array) -> tuple[Array, Array]:
    """Axes that span the set. Each parameter's ratio is at least 2k(x − 1 − ln x) at x times its estimate."""
    half_critical, count, some = -jnp.log1p(-level), jnp.maximum(history.disasters, 1), history.disasters > 0
    room = half_critical / count
    span = jnp.exp(1.05 * jnp.stack([-room - jnp.sqrt(2 * room), jnp.sqrt(2 * room)]))
    expected = jnp.where(some, count * span, jnp.stack([_FEWEST_EXPECTED_DISASTERS, 1.2 * half_critical]))
    p = jnp.minimum(expected / history.years, 1 - 1e-6)
    xi = jnp.where(some, span * count / history.excess_size, np.array(_XI_WITHOUT_DISASTERS))
    return jnp.geomspace(p[0], p[1], _GRID_POINTS), jnp.geomspace(xi[0], xi[1], _GRID_POINTS)


@compiled
def _set(history: History, p: Array, xi: Array, level: Array) -> ConfidenceSet:
    valid = history.valid & ((p > 0) & (p < 1))[:, None] & (xi > 0)
    statistics = nan_unless(valid, jnp.maximum(_frequency_ratio(history, p)[:, None] + _size_ratio(history, xi), 0))
    status = first_failure((~valid, Status.INVALID_INPUT))
    # The tail of χ² with two degrees of freedom.
    return ConfidenceSet((p, xi), statistics, jnp.exp(-statistics / 2), status, level, ("p", "xi"), "likelihood-ratio")


def likelihood_ratio_set(v0: Any, data: Any, p: Any, xi: Any, level: Any) -> ConfidenceSet:
    """The set of (p, ξ) that the test does not reject. An axis that is None is chosen to span it."""
    history, level = summarise_history(data, v0), require_level(as_real(level, "`level`"))
    require(
        xi is not None or (history.disasters == 0) | (history.excess_size != 0),
        "Every disaster is exactly of size `v0`, so the estimate of `xi` is infinite. Lower `v0`.",
    )
    defaults = _default_axes(history, level)
    p, xi = (
        default if given is None else as_real(given, f"`{name}`")
        for name, given, default in zip(("p", "xi"), (p, xi), defaults, strict=True)
    )
    require(p.ndim == xi.ndim == 1 and p.size * xi.size > 0, "`p` and `xi` must each be a list of values to try.")
    require((p > 0) & (p < 1), "Every value of `p` must lie strictly between 0 and 1.")
    require((xi > 0) & (xi < np.inf), "Every value of `xi` must be positive and finite.")
    return _set(history, p, xi, level)
