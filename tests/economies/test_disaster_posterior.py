"""The rare-disaster posteriors, against a grid and against each other."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import darkmatter_jax as dm

KEY, ECONOMY, YEARS = jax.random.key(0), dm.models.RareDisaster(), 60


def sample(disasters):
    years = jax.device_get(ECONOMY.simulate(KEY, 500))
    rows = [
        np.flatnonzero(years["disaster"] == kind)[:count] for kind, count in ((1, disasters), (0, YEARS - disasters))
    ]
    return {name: column[np.concatenate(rows)] for name, column in years.items()}


def on_a_grid(data, full):
    """The mean and deviation of ln p and ln(xi - gamma), from SciPy's densities and the economy's prices."""
    known, disaster = jax.device_get(ECONOMY.params), data["disaster"] == 1
    p, xi = (axis.ravel() for axis in np.meshgrid(np.geomspace(0.001, 0.25, 200), 3 + np.geomspace(0.1, 50, 200)))
    height = np.log(p * (xi - 3) / xi / np.sqrt(1 - p)) + stats.binom.logpmf(disaster.sum(), YEARS, p)
    height += stats.expon.logpdf(-data["growth"][disaster], known["v0"], 1 / xi[:, None]).sum(axis=1)
    if full:
        mean = jax.jit(jax.vmap(lambda p, xi: dm.models.RareDisaster(p=p, xi=xi).prices().normal_excess_return))(p, xi)
        rest = data["excess_return"] - known["c"] * known["tau"] * (data["growth"] - known["mu"]) / known["sigma"]
        deviation = known["tau"] * np.sqrt(1 - known["c"] ** 2)
        height += stats.norm.logpdf(rest[~disaster], np.asarray(mean)[:, None], deviation).sum(axis=1)
    weights, points = special.softmax(height), np.log(np.column_stack([p, xi - 3]))
    return weights @ points, np.sqrt(weights @ (points - weights @ points) ** 2)


@pytest.mark.parametrize("disasters", [3, 0])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 0.07), ({"method": "abc", "simulations": 65_000, "draws": 300}, 0.25)],
    ids=["exact", "abc"],
)
def test_both_methods_match_a_grid_with_and_without_a_disaster(disasters, options, tolerance):
    data = sample(disasters)
    for result, full in zip(
        dm.models.disaster_posteriors(ECONOMY, data, key=KEY, **options), (False, True), strict=True
    ):
        (mean, sd), draws = on_a_grid(data, full), np.log(np.reshape(result.flat_draws, (-1, 2)) - np.array([0, 3]))
        assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=tolerance)
        assert_allclose(draws.std(axis=0), sd, rtol=1.5 * tolerance)
        assert ("NO DISASTER" in result.note) == (disasters == 0)


def test_impossible_data_and_bounds_are_refused():
    data = sample(3)
    with pytest.raises(ValueError, match="less than `v0`"):
        dm.models.disaster_posteriors(ECONOMY, data | {"growth": data["growth"] / 100}, key=KEY)
    with pytest.raises(ValueError, match="above gamma"):
        dm.models.disaster_posteriors(ECONOMY, data, key=KEY, bounds={"xi": (1, 9)})
