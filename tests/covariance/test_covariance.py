import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from arch.covariance import kernel as arch_kernels
from helpers import ar1, central_difference
from numpy.testing import assert_allclose
from statsmodels.stats import sandwich_covariance

import darkmatter_jax as dm
from darkmatter_jax import reference

MACRO = 400 * np.log(sm.datasets.macrodata.load_pandas().data[["realgdp", "realcons", "realinv", "cpi"]]).diff()[1:]
SERIES = MACRO.to_numpy()
N = len(SERIES)


@pytest.mark.parametrize(
    ("kernel", "peer", "shift"),
    [("bartlett", "Bartlett", 1), ("parzen", "Parzen", 1), ("quadratic-spectral", "QuadraticSpectral", 0)],
)
def test_kernels_match_arch(kernel, peer, shift):
    expected = getattr(arch_kernels, peer)(SERIES, bandwidth=6 - shift).cov.long_run
    assert_allclose(dm.long_run_covariance(SERIES, dm.HAC(kernel, 6)).matrix, expected, rtol=1e-10)


@pytest.mark.parametrize("lags", [0, 4, 16, 17, 300])
def test_lags_are_newey_west_as_in_statsmodels(lags):
    expected = sandwich_covariance.S_hac_simple(SERIES, nlags=lags) / N
    assert_allclose(dm.long_run_covariance(SERIES, dm.HAC(lags=lags, center=False)).matrix, expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("kernel", "rule", "prewhiten", "from_r_sandwich"),
    [
        ("bartlett", "andrews", False, 3.5213953720089557),
        ("parzen", "newey-west", False, 8.943848566801188),
        ("bartlett", "newey-west", True, 6.2196154896045766),
        ("quadratic-spectral", "andrews", True, 1.3327876148632647),
    ],
)
def test_automatic_bandwidths_match_r(kernel, rule, prewhiten, from_r_sandwich):
    options = {"prewhiten": prewhiten, "column_weights": np.ones(4)}
    result = dm.long_run_covariance(SERIES, dm.HAC(kernel, rule, **options))
    assert_allclose(result.bandwidth, from_r_sandwich, rtol=1e-7)
    assert_allclose(result.matrix, reference.hac(SERIES, kernel, rule, **options).matrix, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["andrews", "newey-west"])
def test_bic_finds_each_form_of_filter_and_matches_the_reference(rng, rule):
    mixed = ar1(rng, (300, 3), 0.5)
    mixed[1:, 1] += mixed[:-1, 0]
    for form, series in enumerate([rng.normal(size=(300, 3)), ar1(rng, (300, 3), 0.7), mixed]):
        result, expected = dm.long_run_covariance(series, dm.HAC(bandwidth=rule)), reference.hac(series, bandwidth=rule)
        assert result.prewhitening == form
        assert_allclose(result.matrix, expected.matrix, rtol=1e-8)
        assert_allclose([result.bandwidth, result.df], [expected.bandwidth, expected.df], rtol=1e-8)


def test_units_and_order_of_columns_change_nothing():
    units, order = np.array([1e-12, 1.0, -1e9, 10.0]), [2, 0, 3, 1]
    expected = dm.long_run_covariance(SERIES).matrix * np.outer(units, units)
    assert_allclose(dm.long_run_covariance((SERIES * units)[:, order]).matrix, expected[order, :][:, order], rtol=1e-9)


def test_nearly_collinear_columns_keep_their_digits():
    mixing = np.ones((4, 4)) + 1e-4 * np.eye(4)
    hac, unmix = dm.HAC(bandwidth=3, prewhiten=True), np.linalg.inv(mixing)
    recovered = unmix.T @ np.asarray(dm.long_run_covariance(SERIES @ mixing, hac).matrix) @ unmix
    assert_allclose(recovered, dm.long_run_covariance(SERIES, hac).matrix, rtol=1e-3)


def test_a_persistent_series_is_not_capped(rng):
    result = dm.long_run_covariance(ar1(rng, 100_000, 0.99))
    assert_allclose(result.matrix, [[1e4]], rtol=0.2)
    assert not result.capped


@pytest.mark.slow
def test_an_explosive_filter_is_capped_flagged_and_differentiable(rng):
    times = np.arange(100)[:, None]
    series = 1.05**times * np.cos(0.3 * times + np.array([0, 1])) + 0.1 * rng.normal(size=(100, 2))
    hac, change = dm.HAC(prewhiten=True), rng.normal(size=series.shape)
    result = dm.long_run_covariance(series, hac)
    assert "capped" in str(result)
    assert_allclose(result.matrix, reference.hac(series, prewhiten=True).matrix, rtol=1e-7)

    def entry(step):
        return dm.long_run_covariance(series + step * change, hac).matrix[0, 0]

    assert_allclose(jax.grad(entry)(0.0), central_difference(entry, 0.0), rtol=1e-5)


@pytest.mark.slow
def test_constant_and_repeated_columns_do_not_spoil_the_others(rng):
    series = ar1(rng, 2000, 0.9)
    alone = dm.long_run_covariance(series).matrix[0, 0]
    result = dm.long_run_covariance(np.column_stack([series, np.full(2000, 0.1), series]))
    assert_allclose(result.matrix, alone * np.outer([1, 0, 1], [1, 0, 1]), rtol=1e-9)
    assert not result.definite


def test_robust_is_the_sample_covariance():
    assert_allclose(dm.long_run_covariance(SERIES, dm.Robust()).matrix, np.cov(SERIES.T, bias=True), rtol=1e-12)
    assert_allclose(dm.long_run_covariance(SERIES, dm.Robust(center=False)).matrix, SERIES.T @ SERIES / N, rtol=1e-12)


@pytest.mark.parametrize("label", [np.asarray, lambda g: [f"firm {i}" for i in g], lambda g: pd.Series(g * 1.5)])
def test_clustered_matches_statsmodels(rng, label):
    groups = rng.integers(20, size=N)
    result = dm.long_run_covariance(SERIES, dm.Clustered(label(groups)))
    assert_allclose(result.matrix, sandwich_covariance.S_crosssection(SERIES - SERIES.mean(0), groups) / N, rtol=1e-10)
    assert_allclose(result.matrix, reference.clustered(SERIES, groups).matrix, rtol=1e-10)
    assert result.df == 19


def test_a_series_of_cluster_labels_must_be_in_the_order_of_the_data(rng):
    frame = pd.DataFrame(SERIES, pd.date_range("2000-01-01", periods=N))
    groups = pd.Series(rng.integers(20, size=N), frame.index.as_unit("s"))
    shuffled, expected = groups.sample(frac=1, random_state=0), reference.clustered(SERIES, groups.to_numpy()).matrix
    for labels in (groups, shuffled.loc[frame.index], groups.to_numpy()):
        assert_allclose(dm.long_run_covariance(frame, dm.Clustered(labels)).matrix, expected, rtol=1e-10)

    def location(p, d):
        return d[0] - p

    for call in (
        lambda covariance: dm.long_run_covariance(frame, covariance),
        lambda covariance: dm.long_run_covariance(dict(frame), covariance),
        lambda covariance: dm.gmm(location, 0.0, frame, covariance=covariance),
        lambda covariance: dm.information(location, 0.0, frame, covariance),
        lambda covariance: dm.fragility(dm.Model(location, lambda p, d: d[1] - p), 0.0, frame, covariance),
        lambda covariance: dm.mle(location, 0.0, frame, covariance),
        lambda covariance: dm.s_test(location, 0.0, dict(frame), covariance),
        lambda covariance: dm.k_test(location, 0.0, frame, covariance),
        lambda covariance: dm.confidence_set(location, [[0.0, 1.0]], frame, covariance=covariance),
    ):
        with pytest.raises(ValueError, match="different indexes"):
            call(dm.Clustered(shuffled))


def test_a_series_of_cluster_labels_can_lack_the_rows_that_the_moments_drop(rng):
    frame = pd.DataFrame({"x": SERIES[:, 0], "firm": rng.integers(20, size=N)})

    def s_test(labels):
        return dm.s_test(lambda p, d: jnp.diff(d["x"]) - p, 0.0, frame, dm.Clustered(labels))

    changes, groups = np.diff(frame["x"]), frame["firm"].iloc[1:]
    variance = reference.clustered(changes[:, None], groups.to_numpy()).matrix.item()
    assert_allclose(s_test(groups).statistic, (N - 1) * changes.mean() ** 2 / variance, rtol=1e-9)
    with pytest.raises(ValueError, match="different indexes"):
        s_test(groups.sort_values())


def test_cluster_labels_can_be_traced(rng):
    groups = 7 * rng.integers(20, size=N)
    traced = jax.jit(lambda labels: dm.long_run_covariance(SERIES, dm.Clustered(labels)))(groups)
    assert_allclose(traced.matrix, reference.clustered(SERIES, groups).matrix, rtol=1e-10)


@pytest.mark.slow
def test_default_works_under_every_transformation(rng):
    batch = np.stack([ar1(rng, (300, 3), root) for root in (0.0, 0.6, 0.9)])
    spoiled = batch.copy()
    spoiled[1, 5, 0] = np.nan
    result = jax.jit(jax.vmap(dm.long_run_covariance))(spoiled)
    assert result.status.tolist() == [dm.Status.OK, dm.Status.NOT_FINITE, dm.Status.OK]
    assert_allclose(result.matrix[2], reference.hac(batch[2]).matrix, rtol=1e-9)

    def entry(series, step):
        return dm.long_run_covariance(series + step * batch[0, ::-1]).matrix[0, 1]

    for series in batch:
        along = functools.partial(entry, series)
        assert_allclose(jax.grad(along)(0.0), central_difference(along, 0.0), rtol=1e-5)


@pytest.mark.parametrize(("first", "second"), [(2, 4.5), (20, 41.5)])
def test_a_new_bandwidth_of_the_same_kind_does_not_compile(no_compilation, first, second):
    dm.long_run_covariance(SERIES, dm.HAC("bartlett", first))
    with no_compilation():
        result = dm.long_run_covariance(SERIES + 1, dm.HAC("bartlett", second))
    assert_allclose(result.matrix, reference.hac(SERIES, "bartlett", second).matrix, rtol=1e-9)


def test_a_traced_bandwidth_that_is_invalid_is_flagged():
    result = jax.vmap(lambda b: dm.long_run_covariance(SERIES, dm.HAC("bartlett", b)))(jnp.array([3.0, -1.0]))
    assert result.status.tolist() == [dm.Status.OK, dm.Status.INVALID_INPUT]
    assert np.isnan(result.matrix[1]).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dm.HAC(kernel="bartlet"), "Did you mean 'bartlett'"),
        (lambda: dm.HAC(bandwidth="neweywest"), "Did you mean 'newey-west'"),
        (lambda: dm.HAC(bandwith=3), "Did you mean 'bandwidth'"),
        (lambda: dm.HAC(bandwidth=0), "positive"),
        (lambda: dm.HAC(lags=1.5), "whole number"),
        (lambda: dm.HAC(lags=2, bandwidth=3), "not both"),
        (lambda: dm.HAC(prewhiten="yes"), "prewhiten"),
        (lambda: dm.HAC(column_weights=[1, 1]), "one for each"),
        (lambda: dm.HAC(column_weights=[0, 0, 0, 0]), "not all 0"),
        (lambda: dm.Robust(center="no"), "True or False"),
        (lambda: dm.Clustered([1, 2, 3]), "3 labels"),
        (lambda: dm.Clustered(np.zeros(N)), "one cluster"),
        (lambda: dm.Clustered(pd.Series(["a", None, "b"])), "row 1"),
        (lambda: dm.Clustered(pd.array([1, None, 2])), "row 1"),
        (lambda: "robust", "Robust"),
        (lambda: dm.HAC, r"dm\.HAC\(\)"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dm.long_run_covariance(SERIES, make())


def test_bad_series_are_refused():
    with pytest.raises(ValueError, match=r"'realcons' has an infinite value in row 9 \(index 10\)"):
        dm.long_run_covariance(MACRO.assign(realcons=MACRO["realcons"].mask(MACRO.index == 10, np.inf)))
    with pytest.raises(ValueError, match="transpose"):
        dm.long_run_covariance(SERIES.T)
    with pytest.raises(ValueError, match="'realgdp', 'copy' are redundant"):
        dm.long_run_covariance(MACRO.assign(copy=MACRO["realgdp"]), dm.HAC(prewhiten=True))
