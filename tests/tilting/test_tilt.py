import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import central_difference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import darkmatter_jax as dm
from darkmatter_jax import reference

SEEDS = st.integers(0, 2**32 - 1)
FLIPS = (np.arange(40) < 9) * 1.0


def shifted_normals(rng, batch, n, k):
    return rng.normal(size=(batch, n, k)) + rng.normal(size=(batch, 1, k)) * 2 / np.sqrt(n)


def coin(p, flips):
    return {"heads": flips - p["p"]}


def normal_moments(p, x):
    return jnp.stack([x - p[0], (x - p[0]) ** 2 - p[1], (x - p[0]) ** 3], axis=1)


@given(SEEDS, st.floats(-1.2, 1.2))
def test_matches_the_reference_whether_feasible_or_not(seed, shift):
    g = np.random.default_rng(seed).standard_t(3, size=(25, 3)) + shift
    result, expected = dm.tilt(g), reference.tilt(g)
    assert result.converged == reference.tilting.is_feasible(g)
    assert_allclose(result.log_likelihood, expected.log_likelihood, rtol=1e-8)
    assert_allclose(result.eta, expected.eta, rtol=1e-7)


@given(SEEDS)
def test_any_change_of_basis_and_units_leaves_the_likelihood(seed):
    rng = np.random.default_rng(seed)
    g, basis = rng.normal(size=(25, 3)) + 0.2, rng.normal(size=(3, 3)) * 10.0 ** rng.integers(-12, 12, size=3)
    assert_allclose(dm.tilt(g @ basis).log_likelihood, dm.tilt(g).log_likelihood, rtol=1e-8)


def test_zero_on_a_face_of_the_hull_is_infeasible_in_any_orientation(rng):
    g = rng.normal(size=(200, 25, 3))
    g[:, :, 0] = np.abs(g[:, :, 0]) * (np.arange(25) >= 12)
    assert (dm.tilt(g).status == dm.Status.INFEASIBLE).all()
    assert (dm.tilt(g @ rng.normal(size=(200, 3, 3))).log_likelihood == -np.inf).all()


@pytest.mark.parametrize("p", [1e-12, 1e-3, 0.225, 0.9, 1 - 1e-9])
def test_binary_data_gives_the_binomial_likelihood(p):
    expected = stats.binom.logpmf(9, 40, p) - stats.binom.logpmf(9, 40, 9 / 40)
    assert_allclose(dm.log_likelihood(coin, {"p": p}, FLIPS), expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("outlier", [1e4, -1e10])
def test_an_outlier_does_not_defeat_the_line_search(rng, outlier):
    g = np.append(rng.normal(size=99) + 0.3, outlier)[:, None]
    weights = np.exp(g @ dm.tilt(g).eta)
    assert abs(weights @ g[:, 0]) < 1e-8 * weights @ np.abs(g[:, 0])


def test_infeasibility_outranks_redundancy():
    assert dm.tilt(np.column_stack([np.full(30, -0.04), np.zeros(30)])).status == dm.Status.INFEASIBLE


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 30, 2), (37, 30, 2), (1003, 100, 3), (5, 20_000, 3), (0, 30, 2)])
def test_a_batch_equals_a_loop_however_it_is_divided(rng, shape):
    g = shifted_normals(rng, *shape)
    expected = np.reshape([reference.tilt(matrix).eta for matrix in g], (shape[0], shape[2]))
    assert_allclose(dm.tilt(g).eta, expected, atol=1e-9)
    assert_allclose(jax.jit(dm.tilt)(g).eta, expected, atol=1e-9)
    assert_allclose(jax.jit(lambda: dm.tilt(g))().eta, expected, atol=1e-9)


def test_batches_keep_their_axes(rng):
    g = shifted_normals(rng, 6, 30, 2).reshape(2, 3, 30, 2)
    assert_allclose(dm.tilt(g).eta, jax.vmap(jax.vmap(dm.tilt))(g).eta, rtol=1e-12)


@pytest.mark.slow
def test_derivatives_to_fourth_order():
    def solved(mean):
        result = dm.tilt(jnp.array([[-1.0], [1.0]]) - mean)
        return jnp.array([result.eta[0], result.log_normalizer, result.log_likelihood])

    def exact(mean):
        eta = jnp.arctanh(mean)
        return jnp.array([eta, jnp.log(jnp.cosh(eta)) - eta * mean, jnp.log(1 - mean**2)])

    for differentiate in (jax.jacrev, jax.jacfwd, jax.jacrev, jax.jacfwd):
        solved, exact = differentiate(solved), differentiate(exact)
        assert_allclose(jax.jit(solved)(0.5), exact(0.5), rtol=1e-8)


def test_curvature_where_the_moments_hold_is_the_information(rng):
    half = rng.normal(size=50)
    x = np.concatenate([half, -half])
    point = np.array([0.0, x.var()])
    hessian = jax.jit(jax.hessian(lambda p: dm.log_likelihood(normal_moments, p, x)))(point)
    assert_allclose(-hessian / len(x), dm.information(normal_moments, point, x, dm.Robust()).matrix, atol=1e-9)


def test_bad_lanes_spoil_neither_values_nor_gradients():
    x = jnp.arange(1.0, 6.0)[:, None]

    def total(shift):
        result = dm.tilt(jnp.stack([x - 2.5, x - 6.0, x * jnp.nan, 0 * x - shift]) + shift)
        return jnp.where(result.converged, result.log_likelihood, 0).sum(), result.status

    slope, status = jax.jit(jax.grad(total, has_aux=True))(0.0)
    assert status.tolist() == [dm.Status.OK, dm.Status.INFEASIBLE, dm.Status.NOT_FINITE, dm.Status.REDUNDANT_MOMENTS]
    assert_allclose(slope, central_difference(lambda s: dm.tilt(x - 2.5 + s).log_likelihood, 0.0), rtol=1e-7)


def test_likelihood_over_a_batch_of_parameters(rng):
    x = rng.normal(size=500)
    points = np.column_stack([np.linspace(-0.3, 0.3, 300), np.ones(300)])
    points[-1, 0] = 9
    expected = reference.log_likelihood(lambda p, x: np.asarray(normal_moments(p, x)), points, x)
    assert expected[-1] == -np.inf
    assert_allclose(dm.log_likelihood(normal_moments, points, x, batched=True), expected, rtol=1e-8)
    named = {"mean": points[:, 0], "variance": 1.0}
    found = dm.log_likelihood(lambda p, x: normal_moments([p["mean"], p["variance"]], x), named, x, batched=True)
    assert_allclose(found, expected, rtol=1e-8)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad])
def test_a_batch_of_parameters_never_holds_every_moment_matrix(transform):
    def total(points, x):
        return dm.log_likelihood(normal_moments, points, x, batched=True).sum()

    compiled = jax.jit(transform(total)).lower(np.ones((2000, 2)), np.ones(10_000)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 40 * (8 * 10_000 * 3)


def test_bad_input_is_named(rng):
    g = rng.normal(size=(3, 30, 2))
    g[2, 7, 1] = np.nan
    with pytest.raises(ValueError, match=r"'moments\[1\]' has a missing value \(NaN\) in row 7 of matrix \[2\]"):
        dm.tilt(g)
    with pytest.raises(ValueError, match="'a', 'c' are redundant"):
        dm.tilt({"a": g[0, :, 0], "b": g[0, :, 1], "c": 3 * g[0, :, 0]})
    with pytest.raises(ValueError, match="too few rows"):
        dm.tilt(g[0].T)
    with pytest.raises(ValueError, match=r"'log'.*parameter value 1 of the batch"):
        dm.log_likelihood(lambda p, x: {"log": x - jnp.log(p)}, [1.0, -1.0], g[0, :, 0], batched=True)
