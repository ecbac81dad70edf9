"""A function is traced again whenever anything that it reads may have changed, and otherwise not."""

import functools
import math
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import darkmatter_jax as dm
from darkmatter_jax.moments import binding
from darkmatter_jax.runtime.recognition import recognise

X = np.linspace(-1, 1, 30)


def shift_found(function, data=X):
    return float(dm.information(function, 0.0, data, dm.Robust()).jacobian[0, 0])


@pytest.mark.parametrize(
    ("setup", "expression", "change"),
    [
        ("a = 1.0", "a", "a = 2.0"),
        ("a = [1.0]", "a[0]", "a[0] = 2.0"),
        ("a = {'b': np.ones(2)}", "a['b'][1]", "a['b'][1] = 2"),
        ("a = np.ones(5000)", "a[-1]", "a[-1] = 2"),
        ("a = jnp.ones(1)", "a[0]", "a = a + 1"),
        ("a = lambda: b\nb = 1", "a()", "b = 2"),
        ("a = lambda b=[1]: b[0]", "a()", "a.__defaults__[0][0] = 2"),
        ("a = lambda: 0\na.b = 1", "a.b", "a.b = 2"),
        ("b = [1.0]\na = functools.partial(lambda c: c[0], b)", "a()", "b[0] = 2.0"),
        ("a = types.SimpleNamespace(b=1)", "a.b", "a.b = 2"),
        ("a = types.ModuleType('mine')\na.b = 1", "a.b", "a.b = 2"),
        ("b = 1.0\na = jax.vmap(functools.partial(lambda c: c * b))", "a(jnp.ones(1))[0]", "b = 2.0"),
        ("b = 1", "globals()['b']", "b = 2"),
        ("b = 1", "sum(b for _ in range(1))", "b = 2"),
        ("", "abs(1)", "abs = lambda _: 2"),
    ],
)
def test_a_change_is_seen_wherever_it_hides(setup, expression, change):
    scope = {"np": np, "jnp": jnp, "jax": jax, "functools": functools, "types": types}
    exec(f"{setup}\nfunction = lambda p, x: x + p * ({expression})", scope)
    assert [shift_found(scope["function"]) for _ in range(2)] == pytest.approx([1, 1])
    exec(change, scope)
    assert shift_found(scope["function"]) == pytest.approx(2)


def test_a_plain_value_in_the_data_counts_too():
    def function(p, d):
        return d["x"] + p * d["scale"]

    assert [shift_found(function, {"x": X, "scale": scale}) for scale in (1, 2, 1)] == pytest.approx([1, 2, 1])


def test_a_kept_trace_does_not_share_the_users_array():
    def given(array):
        return lambda p, x: x + (p * array).sum()

    first = np.ones(2)
    shift_found(given(first))
    first[:] = 5
    assert shift_found(given(np.ones(2))) == pytest.approx(2)


@pytest.mark.parametrize(
    "function", [lambda: np.random.normal(), lambda: time.time(), lambda: np.loadtxt("a"), lambda: print(1)]
)
def test_impure_code_is_never_recognised(function):
    assert recognise(function) is None


def test_a_plain_function_is_traced_once(monkeypatch):
    def function(p, x):
        return jnp.exp(x) + p * math.sqrt(4) * np.log(np.e)

    shift_found(function)
    monkeypatch.setattr(binding, "trace", None)
    assert shift_found(function, X + 1) == pytest.approx(2)
