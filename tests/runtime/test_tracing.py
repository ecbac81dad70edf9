"""Answers are never stale, and new values of the same shape never compile."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import AT_ZERO, noise, two_signals, two_signals_worst_case
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.loops import collect, repeat
from darkmatter_jax.runtime.tracing import trace

DATA = noise()
KEY = jax.random.key(0)


def check(scale, slope):
    """``scale`` must have this derivative at zero."""
    model = dm.Model(two_signals().baseline, lambda p, d: {"y": d["y"] - scale(p["theta"])})
    assert_allclose(dm.fragility(model, AT_ZERO, DATA, dm.Robust()).worst_case, two_signals_worst_case(DATA, slope))


def through_a_custom_rule(x, slope):
    function = jax.custom_jvp(lambda x: 0 * x)
    function.defjvps(lambda dx, _, x: slope * dx)
    return function(x)


def through_a_root(x, slope):
    return jax.lax.custom_root(lambda y: y - slope * x, 0.0, lambda f, y: y - f(y), lambda line, y: y / line(1.0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "scale",
    [
        lambda x, slope: slope * x,
        lambda x, slope: np.array([0.0, slope]) @ jnp.array([x, x]),
        lambda x, slope: sum([x] * int(slope)),
        lambda x, slope: (x * jnp.arange(9))[int(slope)],
        lambda x, slope: jax.lax.fori_loop(0, 2, lambda _, total: total + slope * x / 2, 0.0),
        lambda x, slope: jax.jit(lambda x: (np.array([0.0, slope]) * x).sum())(x),
        lambda x, slope: jnp.logaddexp(2 * slope * x, 0),
        through_a_custom_rule,
        through_a_root,
    ],
)
def test_a_changed_outside_value_is_seen_wherever_it_is_read(scale):
    outside = {}

    def reads_outside(x):
        return scale(x, outside["slope"])

    for outside["slope"] in (2.0, 6.0):
        check(reads_outside, outside["slope"])


def test_an_array_changed_in_place_is_seen():
    slopes = np.array([2.0, 0.0])
    for slopes[0] in (2.0, 6.0):
        check(lambda x: (slopes * x).sum(), slopes[0])


def test_a_changed_feature_is_seen(rng):
    data, model = rng.normal(size=(50, 3)), dm.Model(lambda p, d: d[:, :2] - p, lambda p, d: d[:, 2:] - 3 * p[0])
    expected, weights = dm.fragility(model, [0, 0], data, dm.Robust()).by_parameter, np.zeros(2)
    for index in range(2):
        weights[:] = np.eye(2)[index]
        assert_allclose(dm.fragility(model, [0, 0], data, dm.Robust(), lambda p: weights @ p).total, expected[index])


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda model, params, data: dm.fragility(model, params, data, dm.Robust(), lambda p: p["theta"]),
        lambda model, params, data: dm.information(model, params, data, dm.Robust()),
        lambda model, params, data: dm.log_likelihood(model, params, data),
        lambda model, params, data: dm.fragility_interval(model, params, data, dm.Robust(), key=KEY, replications=39),
        lambda model, params, data: dm.tilt(np.column_stack([data["x"], data["y"]])),
        lambda model, params, data: dm.limits.overfitting([2 + params["theta"]]).quantile(0.5 + params["theta"]),
        lambda model, params, data: dm.models.RareDisaster(p=0.02 + params["theta"]).fragility(),
    ],
)
def test_new_values_new_lambdas_and_extra_columns_do_not_compile(no_compilation, call):
    call(two_signals(2.0), {"theta": 0}, DATA)
    with no_compilation():
        call(two_signals(3.5), {"theta": 0.01}, pd.DataFrame({"a": 1, **noise(seed=1)}))


def test_functions_with_custom_derivatives_do_not_compile_again(no_compilation):
    check(lambda x: 4.0 * jnp.logaddexp(x, 0), 2.0)
    with no_compilation():
        check(lambda x: 10.0 * jnp.logaddexp(x, 0), 5.0)


def test_the_compilation_check_can_fail(no_compilation):
    with pytest.raises(AssertionError), no_compilation():
        jax.jit(lambda x: x + 1)(0.0)


def test_values_that_the_function_closes_over_can_be_transformed():
    def worst_case(slope):
        return dm.fragility(two_signals(slope), AT_ZERO, DATA, dm.Robust()).worst_case

    slopes = np.array([1.0, 3.0])
    values, derivatives = jax.vmap(jax.value_and_grad(worst_case))(slopes)
    assert_allclose(values, [two_signals_worst_case(DATA, slope) for slope in slopes])
    exact = [
        (two_signals_worst_case(DATA, slope + 1) - two_signals_worst_case(DATA, slope - 1)) / 2 for slope in slopes
    ]
    assert_allclose(derivatives, exact)


def test_a_model_and_a_covariance_pass_through_jit():
    result = jax.jit(dm.fragility)(two_signals(), AT_ZERO, DATA, dm.Robust())
    assert_allclose(result.worst_case, two_signals_worst_case(DATA))


def in_a_jitted_rule(step):
    function = jax.custom_jvp(lambda x: 0 * x)
    jitted = jax.jit(step)
    function.defjvps(lambda dx, *_: jitted(1.0) * dx)
    return function


def in_a_linear_solve(step):
    def product(y):
        return y / step(1.0)

    def solve(_, x):
        return step(x)

    return lambda x: jax.lax.custom_linear_solve(product, x, solve, symmetric=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda step: lambda x, body=lambda carry, _: (step(carry), None): jax.lax.scan(body, x, length=1)[0],
        lambda step: lambda x, body=lambda _, carry: step(carry): jax.lax.fori_loop(0, 1, body, x),
        lambda step: lambda x: jax.lax.cond(x < 1, step, step, x),
        jax.checkpoint,
        jax.jit,
        in_a_jitted_rule,
        in_a_linear_solve,
    ],
)
def test_a_changed_value_is_seen_in_a_body_that_jax_has_traced_before(wrap, no_compilation):
    outside = {}
    scale = wrap(lambda x: outside["slope"] * x)
    for outside["slope"] in (2.0, 6.0):
        check(scale, outside["slope"])
    with no_compilation():
        check(scale, 6.0)


def test_a_changed_value_is_seen_in_a_root_that_jax_has_traced_before():
    outside = {}

    def gap(y):
        return y - outside["root"]

    def root(*_):
        return [jax.lax.custom_root(gap, 0.0, lambda f, y: y - f(y), lambda line, y: y / line(1.0))]

    for outside["root"] in (2.0, 6.0):
        assert trace(root, [])([]) == [outside["root"]]


def test_a_changed_setting_of_jax_is_seen():
    def draw(key, point):
        return jax.random.normal(key, (3,))

    def draws():
        return dm.sweep(draw, {"a": [0]}, key=KEY).values

    usual = draws()
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
        assert not np.allclose(draws(), usual)


def test_cores_and_loops_mark_themselves_wherever_they_are_written():
    traced = []

    @compiled
    def core(x):
        traced.append("core")
        return jax.lax.fori_loop(0, 2, lambda _, y: 2 * y, x)

    def marked(arguments, _):
        traced.append("function")
        x = repeat(lambda x: x < 9, core, arguments[0], ())
        return [collect(lambda x, _: (core(x), None), x, 2, ())[0]]

    trace(marked, [()], differentiable=False)
    assert traced == ["function", "core"]
    # A user's loop needs a second trace, but the core inside it does not.
    trace(lambda *arrays: jax.lax.cond(True, marked, marked, *arrays), [()], differentiable=False)
    assert traced.count("core") == 1
