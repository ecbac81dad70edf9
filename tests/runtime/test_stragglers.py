import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from darkmatter_jax.runtime.stragglers import while_loop


def steps_with(rng, count):
    steps = rng.integers(0, 9, count)
    steps[[0, count // 2, -1]] = 300, 500, 40
    return steps


def compound(loop, steps, rate, start):
    def advance(state):
        return {"step": state["step"] + 1, "value": state["value"] * (1 + rate)}

    return loop(lambda state: state["step"] < steps, advance, {"step": 0, "value": start})


@pytest.mark.parametrize("count", [5, 400])
@pytest.mark.parametrize("rates_differ", [False, True])
def test_every_lane_takes_its_own_steps(rng, count, rates_differ):
    steps = steps_with(rng, count)
    rate = rng.uniform(0, 0.01, (count, 2)) if rates_differ else np.array([0.01, 0.02])
    found = jax.vmap(compound, (None, 0, 0 if rates_differ else None, None))(while_loop, steps, rate, np.ones(2))
    assert_array_equal(found["step"], steps)
    assert_allclose(found["value"], (1 + rate) ** steps[:, None], rtol=1e-12)


def test_finished_lanes_do_not_wait(rng):
    def lane_steps(loop):
        lanes = []

        @jax.custom_batching.custom_vmap
        def counted(step):
            return step + 1

        @counted.def_vmap
        def rule(count, _, step):
            jax.debug.callback(lambda: lanes.append(count))
            return step + 1, True

        jax.vmap(lambda steps: loop(lambda step: step < steps, counted, 0))(steps_with(rng, 320)).block_until_ready()
        jax.effects_barrier()
        return sum(lanes)

    assert lane_steps(lax.while_loop) == 320 * 500
    assert lane_steps(while_loop) == 320 * 8 + 20 * 492


def test_forward_derivatives_and_nested_batches(rng):
    def value(rate, steps):
        return compound(while_loop, steps, rate, jnp.ones(2))["value"]

    steps, rate = steps_with(rng, 260).reshape(2, 130), np.array([0.001, 0.002])
    slopes = jax.vmap(jax.vmap(jax.jacfwd(value), (None, 0)), (None, 0))(rate, steps)
    assert_allclose(slopes[..., 1, 1], steps * 1.002 ** (steps - 1.0), rtol=1e-12)
