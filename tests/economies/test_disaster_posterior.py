"""The rare-disaster posteriors, against a grid and against each other."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import darkmatter_jax as dm

pytestmark = pytest.mark.slow

KEY, ECONOMY, YEARS = jax.random.key(0), dm.models.RareDisaster(), 60


def sample(disasters):
    years = jax.device_get(ECONOMY.simulate(KEY, 500))
    rows = [
        np.flatnonzero(years["disaster"] == kind)[:count] for kind, count in ((1, disasters), (0, YEARS - disasters))
    ]
    return {name: column[np.concatenate(rows)] for name, column in years.items()}


BOUNDS = {"p": (0.001, 0.25), "xi": (3.1, 53)}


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
    results = dm.models.disaster_posteriors(ECONOMY, data, key=KEY, bounds=BOUNDS if disasters else None, **options)
    for result, full in zip(results, (False, True), strict=True):
        (mean, sd), draws = on_a_grid(data, full), np.log(np.reshape(result.flat_draws, (-1, 2)) - np.array([0, 3]))
        assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=tolerance)
        assert_allclose(draws.std(axis=0), sd, rtol=1.5 * tolerance)
        assert ("NO DISASTER" in result.note) == (disasters == 0)


@pytest.fixture(scope="module")
def two_small_disasters():
    """Their sizes put the estimate of xi at 46, so that its posterior is Gamma(2) with rate 2/46."""
    data = sample(2)
    data["growth"][:2] = -0.07 - np.array([0.5, 1.5]) / 46
    return data


def test_the_default_prior_does_not_bind_and_further_years_have_the_gamma_information(two_small_disasters):
    baseline = dm.models.disaster_posteriors(ECONOMY, two_small_disasters, key=KEY).baseline
    law = stats.gamma(2, scale=23)
    levels = law.sf(np.quantile(baseline.draws["xi"], [0.05, 0.5, 0.95])) / law.sf(3)
    assert_allclose(levels, [0.95, 0.5, 0.05], atol=0.02)

    def entropy_of_log(shape):
        return special.gammaln(shape) - shape * special.psi(shape) + shape

    years = np.array([60, 600, 60_000])
    found = dm.mutual_information(baseline, years, key=KEY, feature=lambda p: jax.numpy.log(p["xi"]))
    more = np.arange(60_001)
    exact = [entropy_of_log(2) - stats.betabinom(m, 3, 58.5).pmf(more) @ entropy_of_log(2 + more) for m in years]
    # The bound at gamma, which the closed form ignores, takes a little of the entropy.
    assert_allclose(found.value, exact, atol=0.12)


def test_the_effective_sample_of_a_long_history_is_near_its_limit():
    result = dm.models.disaster_effective_sample(ECONOMY, ECONOMY.simulate(KEY, 8000), key=KEY)
    assert_allclose(result.fragility.worst_case, ECONOMY.fragility().worst_case, rtol=0.35)
    assert_allclose(result.kl, result.limit_kl, atol=0.2)
    assert_allclose(np.log(result.ratio), 2 * result.kl, atol=0.1)
    assert "Jeffreys" in str(result)


def test_episodes_run_from_peak_to_trough():
    growth = np.array([2, -4, 1, -5, 9, -3, 4, -8, 1, 1, -4, -4]) / 100
    rows = dm.models.disaster_episodes(growth, np.ones(12))
    assert rows["first"].tolist() == [0, 1, 4, 5, 6, 7, 8, 9, 10]
    assert rows["first"][rows["disaster"] == 1].tolist() == [1, 7, 10]
    assert_allclose(rows["growth"][rows["disaster"] == 1], -0.08)
    assert_allclose(rows["excess_return"], rows["years"])
    for bad, words in ((100 * growth, "in logs"), (np.append(growth, np.nan), "missing"), (np.eye(2), "every year")):
        with pytest.raises(ValueError, match=words):
            dm.models.disaster_episodes(bad)


def test_impossible_data_and_bounds_are_refused():
    data = sample(3)
    with pytest.raises(ValueError, match="less than `v0`"):
        dm.models.disaster_posteriors(ECONOMY, data | {"growth": data["growth"] / 100}, key=KEY)
    with pytest.raises(ValueError, match="above gamma"):
        dm.models.disaster_posteriors(ECONOMY, data, key=KEY, bounds={"xi": (1, 9)})
