"""An economy as a ``SimulatedModel`` of annual data.

Pilot simulations choose the statistics, the parameters' roles and the number of samples. Their key is fixed, so those
choices depend only on the calibration and the list of statistics.
"""

import contextlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.economies.annual_statistics import LISTS
from darkmatter_jax.economies.data.united_states import us_annual
from darkmatter_jax.inputs.checks import listing, require, require_choice
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.moments.problem import pose
from darkmatter_jax.moments.simulated import SimulatedModel, Statistics, by_element
from darkmatter_jax.moments.simulation import SimulatedTangent
from darkmatter_jax.moments.targets import Targets
from darkmatter_jax.runtime.afresh import traced_afresh
from darkmatter_jax.runtime.batching import map_in_chunks
from darkmatter_jax.runtime.compilation import is_direct
from darkmatter_jax.status import is_traced
lazy from darkmatter_jax.economies.economy import Economy

_PILOT_SEED = 1930
_PILOT_SAMPLES = 512
_FEWEST_SAMPLES = 4096
# A simulation is held to so many samples, and to so many periods in each year of all of them together.
_MOST_SAMPLES = 2**17
_MOST_PERIODS = 12 * 24_576
_MOST_OVER_PILOT = 6
# A series counts as constant if its deviation is less than this share of that in the US data.
_CONSTANT = 0.01
# A statistic or a slope is determined by those before it if they leave less than this share of it.
_REDUNDANT = 1e-5
_COLLINEAR = 1e-3
# The Monte Carlo error of a slope beside its size: the most in the longer pilot, and the aim.
_LOST_IN_NOISE = 0.45
_WANTED_NOISE = 0.09


class _Roles(NamedTuple):
    nuisance: list[str]
    unidentified: list[str]
    noise: float  # the largest among the parameters that are left


def _independent(columns: np.ndarray, tolerance: float) -> list[int]:
    """The columns that are finite and that the earlier ones do not determine."""
    kept: list[int] = []
    for index, column in enumerate(columns.T):
        if np.isfinite(column).all() and len(kept) < len(columns):
            left = np.linalg.qr(columns[:, [*kept, index]], mode="r")[-1, -1]
            kept += [index] if abs(left) > tolerance * np.linalg.norm(column) else []
    return kept


def _dropped(economy: Economy, parts: tuple[Statistics, Statistics], years: int) -> list[str]:
    """The statistics that the economy makes constant or redundant."""
    keys = jax.random.split(jax.random.key(_PILOT_SEED), _PILOT_SAMPLES)
    drawn = traced_afresh(lambda: map_in_chunks(lambda key: economy.simulate_annual(key, years), keys, 32))
    real = us_annual()
    # With a constant series made exactly zero, its autocorrelation is undefined and not rounding error.
    samples = {
        name: series * (not series.std(axis=1).mean() < _CONSTANT * real[name].std())
        for name, series in jax.device_get(drawn).items()
    }
    names = []

    def statistics(sample: Any) -> Array:
        found = [by_element(part, sample) for part in parts]
        names[:] = [name for part in found for name in part]
        return jnp.stack([value for part in found for value in part.values()])

    values = np.asarray(traced_afresh(lambda: jax.vmap(statistics)(samples)))
    finite = np.isfinite(values)
    sometimes = np.compress(finite.any(axis=0) & ~finite.all(axis=0), names).tolist()
    require(not sometimes, f"The statistics {listing(sometimes)} are not finite in some simulated samples. Drop them.")
    values = np.where(finite, values, 0)
    varying = values.std(axis=0) > 1e-10 * np.maximum(np.abs(values).max(axis=0), 1e-4)
    kept = _independent(varying * (values - values.mean(axis=0)), _REDUNDANT)
    return [name for index, name in enumerate(names) if index not in kept]


def _identified(slopes: np.ndarray, left_out: np.ndarray, candidates: list[int]) -> tuple[list[int], float]:
    """The parameters whose whitened slopes add something beyond noise, the clearest first, and the largest noise."""
    kept: list[int] = []

    def noise(index: int) -> float:
        trial = [*kept, index]
        if len(_independent(slopes[:, trial], _COLLINEAR)) < len(trial):
            return np.inf
        new = np.linalg.inv(np.linalg.qr(slopes[:, trial], mode="r"))[:, -1]
        return float(np.sqrt((len(left_out) - 1) * (left_out[..., trial] @ new).var(axis=0).sum()))

    largest = 0.0
    while left := {
        index: found for index in candidates if index not in kept and (found := noise(index)) < _LOST_IN_NOISE
    }:
        kept.append(min(left, key=left.__getitem__))
        largest = max(largest, left[kept[-1]])
    return sorted(kept), largest


def _roles(pilot: SimulatedTangent, pricing: Collection[int]) -> _Roles:
    assert pilot.left_out is not None
    signature = pilot.signature
    split = signature.baseline_moments
    white = np.linalg.inv(np.linalg.cholesky(pilot.estimate.matrix))
    slopes = white @ pilot.slopes
    left_out = white @ pilot.left_out.jacobians
    seen = np.asarray(pilot.slopes[:split]).any(axis=0)
    of_prices = [index for index, position in enumerate(signature.free) if position in pricing and not seen[index]]
    theta, noise = _identified(slopes[:split], left_out[:, :split], np.flatnonzero(seen).tolist())
    nuisance, _ = _identified(slopes[split:], left_out[:, split:], of_prices)
    require(bool(theta), "The statistics of the fundamentals identify no parameter. Give other `statistics`.")
    names = signature.free_names
    unidentified = [name for index, name in enumerate(names) if index not in theta + nuisance]
    return _Roles([names[index] for index in nuisance], unidentified, noise)


def _stated_roles(economy: Economy) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The nuisance and the fixed parameters: those of the economy's ``model`` if it has one, with its settings."""
    nuisance = economy.pricing_parameters
    fixed = {}
    with contextlib.suppress(ValueError):
        nuisance = economy.model.nuisance
        fixed = economy.model.fixed_values
    return tuple(name for name in nuisance if name not in economy.settings), dict.fromkeys(economy.settings) | fixed


def _without(statistics: Statistics, names: Collection[str]) -> Statistics:
    return lambda sample: {name: value for name, value in by_element(statistics, sample).items() if name not in names}


def _built(
    economy: Economy, parts: tuple[Statistics, Statistics], years: int, samples: int | None, key: Array | None
) -> SimulatedModel:
    def simulate(key: Array, params: Params, n: int) -> dict[str, Array]:
        return economy.replace(**params).simulate_annual(key, n)

    dropped = _dropped(economy, parts, years)
    baseline, restrictions = (_without(part, dropped) for part in parts)
    nuisance, fixed = _stated_roles(economy)
    names = jax.eval_shape(lambda: baseline(us_annual()) | restrictions(us_annual()))
    targets = Targets(dict.fromkeys(names, 0.0), years)

    def roles_in(count: int) -> _Roles:
        options: dict[str, Any] = {"samples": count, "key": jax.random.key(_PILOT_SEED)}
        model = SimulatedModel(simulate, baseline, restrictions, nuisance, fixed, **options)
        (pilot, *_), sample = pose(model, economy.params, targets)
        pilot.require_finite(sample, "this calibration")
        pricing = pilot.signature.layout.positions([*nuisance, *economy.pricing_parameters])
        # On the host, the many small steps compile nothing.
        found = _roles(jax.device_get(pilot), pricing)
        return found._replace(noise=found.noise * count**0.5)

    most = max(min(_MOST_SAMPLES, _MOST_PERIODS // (economy.periods_per_year or 1)), _FEWEST_SAMPLES)
    roles = roles_in(_PILOT_SAMPLES)
    if roles.unidentified or roles.noise > _WANTED_NOISE * _FEWEST_SAMPLES**0.5:
        roles = roles_in(_PILOT_SAMPLES * (most // _MOST_OVER_PILOT // _PILOT_SAMPLES))
    if samples is None:
        samples = min(_FEWEST_SAMPLES * -(-int((roles.noise / _WANTED_NOISE) ** 2 + 1) // _FEWEST_SAMPLES), most)

    notes = [economy.note]
    if dropped:
        notes.append(
            f"The economy makes these statistics constant or redundant, so they are not used: {', '.join(dropped)}."
        )
    if roles.unidentified:
        notes.append(
            f"The statistics cannot identify {', '.join(roles.unidentified)}, which the model fixes. Fixing a "
            "parameter of the fundamentals can only lower the dark matter."
        )
    fixed |= dict.fromkeys(roles.unidentified)
    note = " ".join(filter(None, notes))
    model = SimulatedModel(simulate, baseline, restrictions, roles.nuisance, fixed, samples=samples, key=key, note=note)
    return model.showing(_without(lambda d: by_element(parts[0], d) | by_element(parts[1], d), names))


def annual_model(
    economy: Economy, statistics: Any, years: int, samples: int | None, key: Array | None
) -> SimulatedModel:
    """See ``Economy.annual_model``."""
    if is_traced(economy):
        raise TypeError("Build `annual_model()` once, outside jit, vmap, grad or sweep, and give it traced `params`.")
    if isinstance(statistics, str):
        require_choice("list of statistics", statistics, LISTS)
        statistics = LISTS[statistics]
    if not (isinstance(statistics, tuple | list) and len(statistics) == 2 and all(map(callable, statistics))):
        raise TypeError(
            f"`statistics` must be one of {listing(LISTS)}, or a pair of functions (baseline, restrictions)."
        )
    arguments = economy, (statistics[0], statistics[1]), years, samples, key
    if is_direct():
        return _built(*arguments)
    # A new thread is outside the caller's trace, so the pilots can run now.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_built, *arguments).result()
