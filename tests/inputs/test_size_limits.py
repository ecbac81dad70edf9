"""Problems past a stated size are refused from their shapes alone, and large real ones are not."""

import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import darkmatter_jax as dm
from darkmatter_jax.inputs import size

KEY = jax.random.key(0)


def zeros(*shape):
    """An array that takes no memory until it is converted."""
    return np.broadcast_to(np.float32(0), shape)


def model(split=1):
    return dm.Model(lambda p, d: d[:, :split] - p.sum(), lambda p, d: d[:, split:] - p.sum())


TAKE_MOMENTS = [
    dm.fragility,
    dm.information,
    dm.log_likelihood,
    dm.gmm,
    dm.gel,
    dm.s_test,
    dm.k_test,
    dm.c_test,
    lambda *problem: dm.fragility_interval(*problem, key=KEY),
    lambda *problem: dm.population_fragility(*problem, 1.0),
    lambda moments, params, data: dm.multistart(dm.gmm, moments, params[None], data),
]


@pytest.fixture
def refuses(no_compilation):
    def check(message, call, *arguments):
        tracemalloc.start()
        try:
            with no_compilation(), pytest.raises(ValueError, match=message):
                call(*arguments)
            assert tracemalloc.get_traced_memory()[1] < 10**7
        finally:
            tracemalloc.stop()

    return check


@pytest.mark.parametrize(
    ("parameters", "shape", "message"),
    [
        (1, (9, 10**8), "too many moments: 100,000,000"),
        (1, (10**9, 2), "moment matrix would be too large: 1,000,000,000 x 2"),
        (2001, (9, 2), "too many free parameters: 2,001"),
        (10**9, (9, 2), "too many parameters"),
        (1000, (10**6, 2), "derivatives would be too large"),
        (100, (9000, 4000), "each restriction left out"),
    ],
)
def test_every_function_of_moments_refuses(parameters, shape, message, refuses):
    for call in TAKE_MOMENTS:
        refuses(message, call, model(), zeros(parameters), zeros(*shape))


@pytest.mark.parametrize("call", [dm.tilt, dm.long_run_covariance])
def test_given_matrices_are_refused(call, refuses):
    refuses("transposed", call, zeros(3, 10**8))
    refuses("too large", call, zeros(10**9))
    refuses("too many moments: 6,000", call, {"a": zeros(10**4, 3000), "b": zeros(10**4, 3000)})
    refuses("too many moments", call, [[0.0] * 5001] * 2)


def test_other_entry_points_refuse(refuses):
    def density(p, d):
        return d - p.sum()

    refuses("derivatives would be too large", dm.mle, density, np.zeros(300), zeros(10**6))
    refuses("broadcast", dm.s_test, lambda p, d: d - p * d[:, None], 0.0, zeros(10**5))
    refuses("too many moments", dm.confidence_set, model(), [[0.0, 1.0]], zeros(9, 10**8))
    refuses("grid would be too large", dm.confidence_set, model(), [[0.0, 1.0]] * 23 + [0.0] * 9, zeros(9, 2))
    refuses("too many free parameters", dm.fragility_from_information, 1, zeros(10**5, 10**5))
    refuses("function's values", dm.fragility_from_information, 1, 2, 0.0, lambda p: p * jnp.ones(10**8))
    refuses("too many parameters", dm.limits.overfitting, np.ones(100_001))
    refuses("sample would be too large", dm.limits.Law(np.zeros(3), np.ones((3, 1)), "").sample, KEY, 10**8)
    with pytest.raises(ValueError, match="smaller `lags`"):
        dm.gel(model(), np.zeros(1), zeros(10**6, 2), lags=200)


@pytest.mark.parametrize(("rows", "moments", "parameters"), [(10**6, 16, 12), (2000, 500, 30), (500, 50, 30)])
def test_large_real_problems_are_accepted(rows, moments, parameters):
    def measure(data):
        return dm.fragility(model(parameters), np.zeros(parameters), data, dm.Robust()).eigenvalues

    assert jax.eval_shape(measure, jax.ShapeDtypeStruct((rows, moments), float)).shape == (parameters,)


def test_the_limit_is_on_each_matrix_of_a_batch():
    assert jax.eval_shape(dm.tilt, jax.ShapeDtypeStruct((10**6, 1000, 4), float)).eta.shape == (10**6, 4)


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[2] / "docs" / "size_limits.md").read_text("utf-8")
    limits = [limit for name, limit in vars(size).items() if name.startswith("MOST_")]
    assert len(limits) == 4
    assert all(f"| {limit:,} |" in page for limit in limits)
