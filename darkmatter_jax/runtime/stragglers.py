"""A loop in which the finished lanes of a wide batch do not wait for the slowest.

Under ``vmap``, ``lax.while_loop`` steps every lane until the last one stops, and a hard problem can take twenty times
the usual number of steps. Here the whole batch runs only until a small share of it is unfinished. Those lanes are
gathered into a narrow batch, which runs to the end. Each lane takes the same steps either way.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.extend.core import jaxpr_as_fun

# The narrow loop is compiled too, which a batch as small as a CPU's chunk would not repay.
_FEWEST_LANES = 128
_NARROWING = 16


def _opened(function: Callable[[Any], Any], state: Any) -> tuple[Callable[[list[Any], Any], Any], list[Any]]:
    """The function with all that it closes over as a first argument, and that argument."""
    # Through the jit, each later use costs one step of tracing and not the whole function.
    jaxpr, shapes = jax.make_jaxpr(jax.jit(lambda state: function(state)), return_shape=True)(state)
    structure = jax.tree.structure(shapes)

    def call(inputs: list[Any], state: Any) -> Any:
        return structure.unflatten(jaxpr_as_fun(jaxpr.with_consts(inputs))(*jax.tree.leaves(state)))

    return call, list(jaxpr.consts)


def while_loop[State](unfinished: Callable[[State], Array], advance: Callable[[State], State], state: State) -> State:
    """``lax.while_loop``, with the same results under ``vmap`` for less work."""
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
    test, read_by_test = _opened(unfinished, state)
    step, read_by_step = _opened(advance, state)

    def loop(inputs: tuple[list[Any], list[Any]], state: State) -> State:
        return lax.while_loop(functools.partial(test, inputs[0]), functools.partial(step, inputs[1]), state)

    batchable = custom_vmap(loop)

    @batchable.def_vmap
    def rule(count: int, is_batched: list[Any], inputs: Any, state: State) -> tuple[State, Any]:
        if not any(jax.tree.leaves(is_batched)):
            return loop(inputs, state), is_batched[1]
        axes = jax.tree.map(lambda batched: 0 if batched else None, is_batched[0])
        state = jax.tree.map(
            lambda leaf, batched: leaf if batched else lax.broadcast(leaf, (count,)), state, is_batched[1]
        )
        finish = jax.vmap(loop, (axes, 0))
        everything = jax.tree.map(lambda _: True, state)
        if count < _FEWEST_LANES:
            return finish(inputs, state), everything

        def step_if_unfinished(inputs: Any, state: State) -> State:
            going = test(inputs[0], state)
            return jax.tree.map(lambda new, old: jnp.where(going, new, old), step(inputs[1], state), state)

        few = count // _NARROWING
        going = functools.partial(jax.vmap(test, (axes[0], 0)), inputs[0])
        step_all = functools.partial(jax.vmap(step_if_unfinished, (axes, 0)), inputs)
        state = lax.while_loop(lambda state: going(state).sum() > few, step_all, state)

        # Spare places go to lane 0, which then runs more than once with the same result.
        (rest,) = jnp.nonzero(going(state), size=few)
        inputs = jax.tree.map(lambda leaf, batched: leaf[rest] if batched else leaf, inputs, is_batched[0])
        finished = finish(inputs, jax.tree.map(lambda leaf: leaf[rest], state))
        return jax.tree.map(lambda leaf, ends: leaf.at[rest].set(ends), state, finished), everything

    return batchable((read_by_test, read_by_step), state)
