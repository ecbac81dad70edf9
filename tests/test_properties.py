"""What must hold for any model, on random nonlinear ones. All have one shape, so that each call compiles once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ar1, assert_fit
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax import reference

pytestmark = pytest.mark.slow

SEEDS = st.integers(0, 2**32 - 1)
ROBUST = dm.Robust()
ZERO = np.zeros(4)


class Case(NamedTuple):
    """Four baseline moments and three restrictions, in three parameters and then a nuisance parameter."""

    x: np.ndarray
    loadings: np.ndarray
    bend: np.ndarray
    units: np.ndarray


def moments(p, case):
    """Each ``bend`` is another smooth parametrisation of one model, which is linear at 0."""
    xp = np if isinstance(p, np.ndarray) else jnp
    return (case.x - case.loadings @ (p + case.bend * xp.sinh(p))) * case.units


MODEL = dm.Model(lambda p, case: moments(p, case)[:, :4], lambda p, case: moments(p, case)[:, 4:], nuisance=3)


def random_case(rng):
    loadings = np.eye(7, 4, dtype=float) + 0.3 * rng.normal(size=(7, 4))
    loadings[:4, 3], loadings[4, 3] = 0, 1
    loadings[4:, :3] *= 10 ** rng.uniform(-3, 2)
    x = ar1(rng, (150, 7), rng.uniform(0, 0.8)) @ (np.eye(7) + 0.2 * rng.normal(size=(7, 7)))
    return Case(x, loadings, rng.uniform(size=4), np.ones(7))


def shuffled(case, rng):
    """The same model with its moments in other units and order, and the new order of its parameters."""
    rows, columns = np.append(rng.permutation(4), 4 + rng.permutation(3)), np.append(rng.permutation(3), 3)
    units = rng.choice([-1, 1], 7) * 10 ** rng.uniform(-9, 9, 7)
    return Case(case.x[:, rows], case.loadings[rows][:, columns], case.bend[columns], units), rows, columns


def by_restriction(result):
    return np.array(list(result.by_restriction.values()))


@jax.jit
def in_one_batch(cases):
    return jax.vmap(lambda case: dm.fragility(MODEL, ZERO, case).eigenvalues)(cases)


@given(SEEDS)
def test_fragility_equals_the_reference_and_lies_between_one_and_the_worst_case(seed):
    case, point = random_case(rng := np.random.default_rng(seed)), rng.normal(size=4)
    result, expected = dm.fragility(MODEL, point, case), reference.fragility(moments, point, case, 4, 1)
    assert_allclose(result.eigenvalues, expected.eigenvalues, rtol=1e-7)
    assert_allclose(result.by_parameter[:3], expected.by_parameter, rtol=1e-7)
    assert_allclose(by_restriction(result), expected.by_restriction, rtol=1e-7)
    assert_allclose(result.s_test.statistic, expected.s_statistic, rtol=1e-7)
    # The reference rounds nothing up to 1, so there the bound is no artefact.
    ratios = np.concatenate([expected.eigenvalues, expected.by_parameter, expected.by_restriction])
    assert ((ratios > 1 - 1e-8) & (ratios < result.worst_case * (1 + 1e-7))).all()


@given(SEEDS)
def test_each_part_of_fragility_follows_its_parameter_or_moment_through_any_order_and_units(seed):
    case, point = random_case(rng := np.random.default_rng(seed)), rng.normal(size=4)
    other, rows, columns = shuffled(case, rng)
    result, expected = dm.fragility(MODEL, point[columns], other), dm.fragility(MODEL, point, case)
    assert_allclose(result.by_parameter, np.asarray(expected.by_parameter)[columns], rtol=1e-7)
    assert_allclose(result.direction, np.asarray(expected.direction)[columns], atol=1e-6)
    assert_allclose(by_restriction(result), by_restriction(expected)[rows[4:] - 4], rtol=1e-7)


@given(SEEDS)
def test_a_nonlinear_reparametrisation_changes_only_the_direction_and_by_the_chain_rule(seed):
    case, point = random_case(rng := np.random.default_rng(seed)), rng.normal(size=4)
    bent = dm.fragility(MODEL, point, case)
    straight = dm.fragility(MODEL, point + case.bend * np.sinh(point), case._replace(bend=ZERO))
    assert_allclose(bent.eigenvalues, straight.eigenvalues, rtol=1e-7)
    assert_allclose(bent.by_parameter, straight.by_parameter, rtol=1e-7)
    assert_allclose(bent.direction, np.asarray(straight.direction) * (1 + case.bend * np.cosh(point)), atol=1e-6)


@given(SEEDS)
@settings(max_examples=8)
def test_a_batch_of_fragilities_equals_a_loop(seed):
    rng = np.random.default_rng(seed)
    cases = [random_case(rng) for _ in range(3)]
    looped = [dm.fragility(MODEL, ZERO, case).eigenvalues for case in cases]
    assert_allclose(in_one_batch(jax.tree.map(lambda *leaves: np.stack(leaves), *cases)), looped, rtol=1e-8)


@given(SEEDS)
def test_gmm_equals_the_reference_in_any_order_units_and_parametrisation(seed):
    case = random_case(rng := np.random.default_rng(seed))
    expected = reference.gmm(moments, ZERO, case, covariance=reference.robust)
    other, _, columns = shuffled(case, rng)
    point, se = expected.params[columns], expected.se[columns]
    assert_fit(fit := dm.gmm(MODEL, ZERO, other, covariance=ROBUST, errors="textbook"), point, se)
    straight = dm.gmm(MODEL, ZERO, other._replace(bend=ZERO), covariance=ROBUST, errors="textbook")
    assert_fit(straight, point + other.bend * np.sinh(point), se * (1 + other.bend * np.cosh(point)))
    assert_allclose([fit.j_test.statistic, straight.j_test.statistic], expected.statistic, rtol=1e-6)
