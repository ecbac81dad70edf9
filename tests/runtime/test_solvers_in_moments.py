"""Solvers inside the moments work in every estimator, compile once, and fail only in their own lane."""

import os
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest
from helpers import noise, two_signals
from jax import lax
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax.runtime.tracing import trace

DATA = {name: column + shift for (name, column), shift in zip(noise().items(), (2, 1.4), strict=True)}
START = {"theta": 1.5}
KEY = jax.random.key(0)
OUTSIDE = {"scale": 1.0}
slow = pytest.mark.slow


# Each solver returns the square root of theta times an outside value, and each but two checks its answer.
def by_iteration(theta):
    target = OUTSIDE["scale"] * theta

    def advance(pair):
        return (pair[0] + target / pair[0]) / 2, pair[0]

    return lax.while_loop(lambda pair: jnp.abs(pair[0] - pair[1]) > 1e-14, advance, (1 + target, 0.0))[0]


def gap(root, theta):
    return root**2 - OUTSIDE["scale"] * theta


def by_root_find(theta):
    return optx.root_find(gap, optx.Newton(1e-12, 1e-12), jnp.ones(()), theta).value


def by_fixed_point(theta):
    solver = optx.FixedPointIteration(1e-13, 1e-13)
    return optx.fixed_point(lambda root, a: root - gap(root, a) / (2 * root), solver, jnp.ones(()), theta).value


def by_minimise(theta):
    def height(root, theta):
        return root**3 / 3 - OUTSIDE["scale"] * theta * root

    return optx.minimise(height, optx.BFGS(1e-10, 1e-10), jnp.ones(()), theta).value


def by_linear_solve(theta):
    operator = lx.MatrixLinearOperator(jnp.eye(2) / jnp.sqrt(OUTSIDE["scale"] * theta))
    return lx.linear_solve(operator, jnp.ones(2)).value[0]


def by_custom_root(theta):
    def solve(*_):
        return by_iteration(theta)

    return lax.custom_root(lambda root: gap(root, theta), 1.0, solve, lambda line, y: y / line(1.0))


def with_a_check(theta):
    return jnp.sqrt(OUTSIDE["scale"] * jnp.abs(eqx.error_if(theta, theta < 0, "theta is negative")))


CHECKED = [
    with_a_check,
    by_linear_solve,
    by_root_find,
    *(pytest.param(f, marks=slow) for f in (by_fixed_point, by_minimise)),
]


def program_of(function):
    program = trace(lambda arguments, _: [function(*arguments)], [()])
    return program, lambda theta: program([theta])[0]


def model_of(root):
    return dm.Model(two_signals().baseline, lambda p, d: {"y": d["y"] - root(p["theta"])})


@pytest.mark.parametrize("solver", [by_iteration, by_custom_root, *CHECKED])
def test_equal_code_is_recognised_and_a_changed_value_is_seen(solver, monkeypatch):
    first, _ = program_of(solver)
    assert program_of(solver)[0].code == first.code
    assert_allclose(first([4.0]), [2], rtol=1e-6)
    monkeypatch.setitem(OUTSIDE, "scale", 4.0)
    assert_allclose(program_of(solver)[1](4.0), 4, rtol=1e-6)


@pytest.mark.parametrize("solver", [by_iteration, pytest.param(by_root_find, marks=slow)])
def test_reverse_derivatives_of_every_order(solver):
    _, root = program_of(solver)
    assert_allclose(jax.grad(root)(4.0), 1 / 4)
    assert_allclose(jax.grad(jax.grad(root))(4.0), -1 / 32)


@pytest.mark.parametrize("solver", CHECKED)
def test_a_failure_stays_in_its_lane_even_behind_a_comparison(solver):
    _, shifted = program_of(lambda theta: theta + (solver(theta) > 0))
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(shifted)))(jnp.array([4.0, -3.0]))
    assert_allclose(values, [5, np.nan])
    assert_allclose(slopes, [1, np.nan])


@pytest.mark.parametrize(
    "around",
    [
        lambda f, x: lax.scan(lambda total, row: (total + row * f(x), row), 0.0, jnp.ones(2) / 2, reverse=True)[0],
        lambda f, x: lax.cond(x < 9, f, jnp.sin, x),
        lambda f, x: jax.checkpoint(f)(x),
        lambda f, x: jax.vmap(lambda end: lax.while_loop(lambda v: v < end, lambda v: v + f(x), 0.0))(
            jnp.array([1.0, 5.0])
        )[0],
    ],
)
def test_a_check_is_followed_through_loops_and_branches(around):
    _, root = program_of(lambda theta: around(with_a_check, theta))
    assert_allclose(jax.vmap(root)(jnp.array([4.0, -4.0])), [2, np.nan])


def test_a_product_keeps_its_factors_and_the_data_their_derivative():
    def moments(arguments, data):
        return [data[0] * (data[0][:, 0] - by_iteration(arguments[0]))[:, None]]

    def total(theta, instruments):
        ((matrix, column),) = trace(moments, [()], [(3, 2)], lambda _: instruments).factors([theta])
        return (column[:, 0] @ matrix).sum()

    z = np.arange(6.0).reshape(3, 2)
    expected = jax.grad(lambda theta, z: (z * (z[:, :1] - jnp.sqrt(theta))).sum(), (0, 1))(4.0, z)
    for found, right in zip(jax.grad(total, (0, 1))(4.0, z), expected, strict=True):
        assert_allclose(found, right, atol=1e-12)


def summary(fit):
    return [fit.params["theta"], fit.se["theta"]]


def mle(root):
    return summary(dm.mle(lambda p, d: -((d["y"] - root(p["theta"])) ** 2) / 2, START, DATA))


def posterior(root):
    return dm.posterior(model_of(root), START, DATA, key=KEY, lags=0, bounds={"theta": (0.5, 5)}).mean["theta"]


def gradient(root):
    return jax.grad(lambda theta: dm.fragility(model_of(root), {"theta": theta}, DATA, dm.Robust()).worst_case)(2.0)


def sweep(root):
    def fit(key, point):
        return summary(dm.gmm(model_of(root), START, DATA | {"x": DATA["x"] + point["shift"]}, covariance=dm.Robust()))

    return dm.sweep(fit, {"shift": [0.0, 0.1]}, key=KEY).values


CALLS = {
    **{
        method: lambda root, method=method: summary(
            dm.gmm(model_of(root), START, DATA, method=method, covariance=dm.Robust())
        )
        for method in ("iterated", "two-step", "one-step", "cue")
    },
    "gel": lambda root: summary(dm.gel(model_of(root), START, DATA, lags=0)),
    "k_test": lambda root: dm.k_test(model_of(root), START, DATA, covariance=dm.Robust()).statistic,
    **{call.__name__: call for call in (mle, posterior, gradient, sweep)},
}


@slow
@pytest.mark.parametrize(
    ("call", "solver"), [*((call, by_iteration) for call in CALLS), ("cue", by_root_find), ("sweep", by_root_find)]
)
def test_every_estimator_takes_a_solver_and_compiles_once(call, solver, no_compilation):
    assert_allclose(CALLS[call](solver), CALLS[call](jnp.sqrt), rtol=1e-3 if call == "posterior" else 1e-6)
    with no_compilation():
        CALLS[call](solver)


@slow
def test_a_sweep_of_a_solver_compiles_once_and_raises_if_it_fails(no_compilation):
    def roots(thetas):
        return dm.sweep(lambda key, point: by_root_find(point["theta"]), {"theta": thetas}, key=KEY).values

    roots([1.0, 4.0])
    with no_compilation():
        assert_allclose(np.ravel(roots([9.0, 16.0])), [3, 4])
    with pytest.raises(Exception, match=r"[Nn]onlinear solve|maximum number of steps"):
        roots([1.0, -3.0])


def checkpointed(folder):
    def measure(key, point):
        return dm.information(model_of(by_root_find), point, DATA, dm.Robust()).matrix

    return dm.sweep(measure, {"theta": [2.0, -2.0]}, key=KEY, checkpoint=folder).values


@slow
def test_another_process_resumes_a_sweep_with_a_failed_lane(tmp_path):
    assert np.isnan(np.ravel(checkpointed(tmp_path))).tolist() == [False, True]
    script = f"import {Path(__file__).stem} as tests; tests.checkpointed({str(tmp_path)!r})"
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": paths})
