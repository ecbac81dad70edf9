"""The divergence, mutual information, effective sample size, overfitting and Chernoff information."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import AT_ZERO, noise, two_signals
from numpy.testing import assert_allclose
from scipy import special, stats

import darkmatter_jax as dm
from darkmatter_jax import reference

pytestmark = pytest.mark.slow

KEY, CELLS = jax.random.key(0), [1, 1, 28, 10]


def dirichlet(counts):
    """Under a flat prior, the tilt of cell indicators gives exactly a Dirichlet posterior."""
    cells = np.repeat(np.eye(4), counts, axis=0)[:, :3]
    return dm.posterior(lambda p, x: x - p, np.full(3, 0.2), cells, key=KEY, bounds=[(0, 1)] * 3, lags=0)


def first_two(p):
    return jnp.log(p[0] + p[1])


@pytest.fixture(scope="module")
def skewed():
    return dirichlet(CELLS)


def test_mutual_information_for_a_skewed_feature_of_several_parameters(skewed):
    def exact(m):
        k = np.arange(m + 1)
        a, b = 4 + k, 40 + m - k
        after = (
            special.betaln(a, b)
            - (a - 1) * special.psi(a)
            - (b - 1) * special.psi(b)
            + (a + b - 2) * special.psi(a + b)
        )
        return stats.beta(4, 40).entropy() - stats.betabinom(m, 4, 40).pmf(k) @ after

    sizes = [0, 4, 40, 400, 4_000_000]
    result = dm.mutual_information(skewed, sizes, key=KEY, feature=first_two)
    assert np.all(np.abs(result.value - np.array(list(map(exact, sizes)))) <= 4 * result.se + 0.003)
    assert result.se.max() < 0.02 < (result.limit[-1] - exact(sizes[-1])) / 2


@pytest.mark.parametrize("counts", [[1, 2, 17, 20], [10, 10, 10, 10]])
def test_divergence_near_and_far_in_the_tail(skewed, counts):
    full = stats.beta(counts[0] + counts[1] + 2, counts[2] + counts[3] + 2)
    exact = full.expect(lambda x: full.logpdf(x) - stats.beta(4, 40).logpdf(x))
    result = dm.kl_divergence(full=dirichlet(counts), baseline=skewed, feature=first_two)
    assert abs(result.value - exact) < 4 * result.se + 0.005 * exact < 0.1 * (1 + exact)


@pytest.mark.parametrize(
    ("feature", "words"), [(lambda p: 0 * p[0], "constant"), (lambda p: p[:2], "must be a scalar"), (None, "several")]
)
def test_a_feature_must_be_a_scalar_that_varies(skewed, feature, words):
    with pytest.raises(ValueError, match=words):
        dm.mutual_information(skewed, 10, key=KEY, feature=feature)


def test_a_feature_that_oscillates_is_refused(skewed):
    with pytest.raises(ValueError, match="oscillates"):
        dm.kl_divergence(full=skewed, baseline=skewed, feature=lambda p: jnp.sin(60 * p[2]) + 15 * p[2])


def test_divergence_of_a_feature_with_a_turning_point():
    def normal(mean, sd):
        data = np.tile([*mean, sd], (4, 1))
        return dm.posterior(
            lambda p, d: -jnp.sum((p - d[:, :2]) ** 2, 1) / d[:, 2] ** 2 / 8,
            np.zeros(2),
            data,
            key=KEY,
            likelihood="exact",
        )

    for mean in ([0, 0], [4, 0]):
        full = stats.ncx2(2, mean[0] ** 2 / 0.04, scale=0.04)
        draws = full.ppf(np.linspace(0, 1, 2001)[1::2])
        exact = np.mean(full.logpdf(draws) - stats.chi2(2).logpdf(draws))
        result = dm.kl_divergence(full=normal(mean, 0.2), baseline=normal([0, 0], 1), feature=lambda p: p @ p)
        assert abs(result.value - exact) < 3 * result.se + 0.02 < 0.9


def test_steps_and_several_modes_are_refused():
    x = noise()["x"]
    median = dm.posterior(lambda p, x: (x < p) - 0.5, 0.0, x, key=KEY, lags=0, bounds=[(-1, 1)])
    assert abs(median.mean - np.median(x)) < 0.1
    with pytest.raises(ValueError, match="jumps"):
        dm.mutual_information(median, 100, key=KEY)
    centred = dm.posterior(lambda p, x: x - p, 1.0, x - x.mean(), key=KEY, lags=0)
    with pytest.raises(ValueError, match="several modes"):
        dm.mutual_information(centred, 100, key=KEY, feature=lambda p: jnp.tanh(40 * p))


def test_mutual_information_from_an_exact_likelihood_needs_its_outcomes():
    def flips(**options):
        return dm.posterior(
            lambda p, x: x * jnp.log(p) + (1 - x) * jnp.log1p(-p),
            0.5,
            1.0 * (np.arange(40) < 2),
            key=KEY,
            bounds=[(0, 1)],
            likelihood="exact",
            **options,
        )

    with pytest.raises(ValueError, match="Give `outcomes`"):
        dm.mutual_information(flips(), 10, key=KEY)
    found = dm.mutual_information(flips(outcomes=lambda p: (jnp.arange(2.0), jnp.stack([1 - p, p]))), 400, key=KEY)
    k = np.arange(401)
    exact = stats.beta(3, 39).entropy() - stats.betabinom(400, 3, 39).pmf(k) @ stats.beta(3 + k, 439 - k).entropy()
    assert_allclose(found.value, exact, atol=0.025)


def tilted_on(grid, data, loadings):
    g = np.column_stack(list(data.values())[: len(loadings)]) - grid[:, None, None] * loadings
    tilts = reference.tilt(g)
    return tilts.log_likelihood, special.softmax(np.einsum("gnk,gk->gn", g, tilts.eta), axis=1)


def test_effective_sample_solves_its_definition_on_skewed_data(rng):
    data = dict(zip("xy", rng.exponential(size=(2, 120)) - 1, strict=True))
    result = dm.effective_sample(two_signals(), AT_ZERO, data, key=KEY, lags=0)
    grid = np.linspace(-0.45, 0.55, 400)
    (baseline, weights), (full, _) = tilted_on(grid, data, np.ones(1)), tilted_on(grid[50:320], data, np.array([1, 2]))
    kl = reference.bayes.kl_divergence(
        np.pad(np.nan_to_num(full, nan=-np.inf), (50, 80), constant_values=-np.inf), baseline
    )
    assert_allclose(result.kl, kl, atol=0.02)
    assert_allclose(reference.bayes.mutual_information(baseline, weights, int(result.extra), rng), kl, atol=0.03)
    assert result.ratio == (120 + result.extra) / 120
    assert "more rows" in str(result)
    assert_allclose(dm.kl_divergence(full=result.full, baseline=result.baseline).value, result.kl, atol=0.01)


def test_a_very_fragile_model_has_the_gaussian_answer_and_overfitting_its_definition():
    data = {name: column - column.mean() for name, column in noise().items()}
    model = two_signals(300.0)
    result = dm.effective_sample(model, AT_ZERO, data, key=KEY, lags=0)
    assert_allclose(np.log(result.ratio), np.log(result.fragility.worst_case) - 1, atol=0.08)
    assert_allclose(result.limit_kl, result.kl, atol=0.04)

    # J is exactly quadratic here, with its minimum at zero.
    found = dm.overfitting(model, AT_ZERO, data, key=KEY, lags=0)
    curvature = 120 * result.fragility.full_information[0, 0]
    assert_allclose(found.value, curvature * np.mean(result.baseline.draws["theta"] ** 2), rtol=0.03)
    assert_allclose(found.limit, 2 * result.fragility.worst_case - 1)


NUISANCE = dm.Model(
    lambda p, d: d[:, :1] - p["theta"], lambda p, d: d[:, 1:] - p["a"] - p["theta"] * np.array([0, 3.0]), nuisance="a"
)


def test_a_nuisance_parameter_is_integrated_out_inside_a_sweep():
    def run(key, point):
        data = jax.random.normal(key, (300, 3)) + point["shift"] * np.array([0, 0, 1])
        data = data.at[0, 0].multiply(1 / (point["shift"] < 1))
        return dm.effective_sample(NUISANCE, {"theta": 0.0, "a": 0.0}, data, key=key, lags=0, draws=400)

    result = dm.sweep(run, {"shift": [0.0, 2.0]}, key=KEY, replications=2)
    values = result.values
    assert result.failures == {dm.Status.NOT_FINITE: 2}
    assert_allclose(values.kl[0], values.limit_kl[0], atol=0.12)
    assert_allclose(np.log(values.ratio[0]), 2 * values.kl[0], atol=0.06)
    assert np.isnan(result.to_frame()["ratio"][2:]).all()


def test_chernoff_information_matches_the_reference_and_profiles_out_the_nuisance(rng):
    data, params = rng.exponential(size=(400, 3)), {"theta": 0.0, "a": 0.0}
    data -= data.mean(axis=0)
    result = dm.chernoff(NUISANCE, params, data, {"theta": 0.2}, lags=0)
    weights = tilted_on(np.array([0, 0.2]), {"x": data[:, 0]}, np.ones(1))[1]
    assert_allclose(result.baseline, reference.bayes.chernoff(*weights), rtol=1e-5)
    assert_allclose(result.detection_error(100)["baseline"], np.exp(-100 * result.baseline) / 2)
    rho = dm.fragility(NUISANCE, params, data, dm.Robust()).worst_case
    assert_allclose(dm.chernoff_ratio(NUISANCE, params, data, {"theta": 1e-6}, lags=0), rho, rtol=1e-4)
    with pytest.raises(dm.EstimationError, match="smaller `step`"):
        dm.chernoff(NUISANCE, params, data, {"theta": 50.0}, lags=0)
    with pytest.raises(ValueError, match="'a', which is nuisance"):
        dm.chernoff(NUISANCE, params, data, {"a": 0.1})
