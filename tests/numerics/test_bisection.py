import jax.numpy as jnp
import numpy as np

from darkmatter_jax.numerics.bisection import bisect


def test_each_element_finds_its_own_root():
    squares = np.array([2.0, 3.0, 0.25])
    found = bisect(lambda x: x**2 - squares, np.zeros(3), 2.0, rounds=52)
    np.testing.assert_allclose(found, np.sqrt(squares), rtol=1e-14)


def test_many_cells_find_the_lowest_of_several_roots():
    np.testing.assert_allclose(bisect(lambda x: -jnp.cos(x), 0.0, 20.0, rounds=7, cells=256), np.pi / 2, rtol=1e-14)


def test_without_a_root_the_result_is_an_end():
    found = bisect(lambda x: x * 0 + np.array([1, -1, np.nan]), np.zeros(3), 1.0, rounds=40)
    assert found[0] == 0
    np.testing.assert_allclose(found[1:], 1)
