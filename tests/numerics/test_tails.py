import jax
import numpy as np
from numpy.testing import assert_allclose

from darkmatter_jax.numerics.tails import hotelling_tail, student_critical_value

FREEDOM = np.array([-1, 0, 0.5, 1, 1.5, 30, 1e5, np.inf, np.nan])


def test_plain_and_traced_numbers_have_the_same_tails():
    statistics = np.array([0, 0.3, 7, 200, np.inf, np.nan])[:, None]
    traced = jax.jit(hotelling_tail, static_argnums=1)(statistics, 2, FREEDOM)
    assert_allclose(hotelling_tail(statistics, 2, FREEDOM), traced, rtol=1e-7)


def test_plain_and_traced_numbers_have_the_same_critical_values():
    assert_allclose(student_critical_value(0.95, FREEDOM), jax.jit(student_critical_value)(0.95, FREEDOM), rtol=1e-8)
