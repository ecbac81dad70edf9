"""Long loops that run on the host in a direct call, to use every core and show progress, and compile otherwise.

Their bodies are our own closures, which reach a user's code only through a traced ``Program``.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from darkmatter_jax.runtime.compilation import self_contained
from darkmatter_jax.status import is_traced

_FUSED_STEPS = 32


def repeat[State](
    unfinished: Callable[[State], Any], advance: Callable[[State], State], state: State, reads: Any
) -> State:
    """``lax.while_loop``, or a Python loop if neither the state nor what the body ``reads`` is traced."""
    if is_traced(state, reads):
        with self_contained():
            return lax.while_loop(unfinished, advance, state)
    while unfinished(state):
        state = advance(state)
    return state


def collect[State](
    advance: Callable[[State, Any], tuple[State, Any]], state: State, count: int, reads: Any
) -> tuple[State, Any]:
    """``lax.scan`` over ``range(count)``, or a Python loop, as for ``repeat``."""
    steps = np.arange(count)
    if is_traced(state, reads):
        with self_contained():
            return lax.scan(advance, state, steps)
    outputs = []
    for step in steps:
        state, output = advance(state, step)
        outputs.append(output)
    return state, jax.tree.map(lambda *leaves: np.stack(leaves), *outputs)


def long_scan[State](
    advance: Callable[[State, Any], tuple[State, Any]], state: State, inputs: Any
) -> tuple[State, Any]:
    """``lax.scan`` for many cheap steps, as in a simulation.

    A GPU takes longer to launch such a step than to run it, so there many steps are fused into each launch.
    """
    rolled = functools.partial(lax.scan, advance)
    return lax.platform_dependent(state, inputs, cpu=rolled, default=functools.partial(rolled, unroll=_FUSED_STEPS))


@custom_vmap
def in_any_lane(flags: Any) -> Any:
    """Whether any flag is set, under ``vmap`` in any lane.

    A loop that stops on this keeps its random numbers shared among lanes. It must leave a finished lane as it is.
    """
    return flags.any()


in_any_lane.def_vmap(lambda _, __, flags: (in_any_lane(flags), False))


@jax.custom_jvp
def _refuse_derivative(values: Any) -> Any:
    return values


@_refuse_derivative.defjvp
def _refuse_derivative_jvp(*_: Any) -> Any:
    raise TypeError("A Monte Carlo estimate that accepts and rejects draws has no derivative. Use finite differences.")


def without_derivative[State](inputs: State) -> State:
    """The inputs of a sampler. Differentiating through them raises, since the answer would be wrong."""
    return jax.tree.map(lambda leaf: _refuse_derivative(leaf) if is_traced(leaf) else leaf, inputs)
