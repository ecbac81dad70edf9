"""What is fixed, and at what value, is the same in every call; and a fit stands for its parameters."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import noise
from numpy.testing import assert_allclose

import darkmatter_jax as dm

DATA = noise()
ROBUST = dm.Robust()
PARTS = (lambda p, d: {"x": d["x"] - p["theta"]}), (lambda p, d: {"y": d["y"] - p["slope"] * p["theta"]})
START = {"theta": 0.1, "slope": 1.0}
STATED = {"theta": 0.1, "slope": 5.0}


@pytest.mark.parametrize(
    "number",
    [
        lambda *given: dm.fragility(*given, DATA, ROBUST).worst_case,
        lambda *given: dm.k_test(*given, DATA, ROBUST).statistic,
        lambda *given: dm.log_likelihood(*given, DATA),
        lambda model, params: dm.confidence_set(model, params | {"theta": [0, 0.1]}, DATA, "s", ROBUST).statistics,
    ],
)
def test_a_value_that_a_model_fixes_counts_everywhere(number):
    assert_allclose(
        number(dm.Model(*PARTS, fixed={"slope": 5}), START), number(dm.Model(*PARTS, fixed="slope"), STATED)
    )


@pytest.mark.slow
def test_a_fit_brings_what_it_fixed_and_its_covariance():
    fit = dm.gmm(dm.Model(*PARTS), START, DATA, covariance=ROBUST, fixed={"slope": 5})
    expected = dm.fragility(dm.Model(*PARTS, fixed="slope"), fit.params, DATA, ROBUST)
    for model in (dm.Model(*PARTS, nuisance="slope"), dm.Model(*PARTS, fixed={"slope": 2})):
        assert_allclose(dm.fragility(model, fit, DATA).worst_case, expected.worst_case)
    assert_allclose(expected.j_test.statistic, fit.j_test.statistic)
    assert_allclose(dm.gmm(dm.Model(*PARTS), fit, DATA).cov, fit.cov, rtol=1e-6)
    assert dm.k_test(dm.Model(*PARTS), fit, DATA).df == 1
    assert_allclose(dm.fragility_from_information(1, 3, fit, lambda p: p["theta"]).worst_case, 3)
    with pytest.raises(ValueError, match="batch of fits"):
        dm.s_test(dm.Model(*PARTS), jax.tree.map(lambda leaf: leaf[None], fit), DATA)


def test_labels_of_a_series_name_its_elements(rng):
    x = rng.normal(size=(50, 2))
    start = {"b": pd.Series([1.0, 2.0], ["market", "value"])}
    for name in ("b[value]", "b[1]"):
        assert dm.information(
            dm.Model(lambda p, x: x[:, :1] - p["b"][0], lambda p, x: x[:, 1:] - p["b"][1], fixed=name), start, x, ROBUST
        ).names == ("b[market]",)
    reordered = pd.Series([0.25, -0.5], ["value", "market"])
    model = dm.Model(lambda p, x: x[:, :1] - p["b"][0], lambda p, x: x[:, 1:] - p["b"][1], fixed={"b": reordered})
    assert_allclose(
        dm.s_test(model, start, x, ROBUST).statistic, dm.s_test(lambda p, x: x - p, [-0.5, 0.25], x, ROBUST).statistic
    )


@pytest.mark.parametrize("wrap", [lambda series: series, lambda series: {"b": series}])
def test_a_repeated_label_is_refused(wrap):
    with pytest.raises(ValueError, match="'a' more than once"):
        dm.s_test(lambda p, x: x, wrap(pd.Series(np.zeros(2), ["a", "a"])), np.ones((9, 2)))
