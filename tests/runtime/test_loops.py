"""A loop that runs until every lane is done."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.testing import assert_array_equal

from darkmatter_jax.runtime.loops import in_any_lane


def test_lanes_that_stop_together_share_what_no_lane_changes():
    def halvings(x):
        def halve(state):
            x, rounds = state
            return jnp.where(x > 1, x / 2, x), rounds + 1

        return lax.while_loop(lambda state: in_any_lane(state[0] > 1), halve, (x, 0))

    both = jax.vmap(jax.vmap(halvings, out_axes=(0, None)), out_axes=(0, None))
    ends, rounds = both(np.array([[0.5, 3.0], [8.0, 20.0]]))
    assert_array_equal(ends, [[0.5, 0.75], [1.0, 0.625]])
    assert rounds == 5
