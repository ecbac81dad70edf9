"""Check that a simulator takes its random numbers from its key.

A function is traced once and its trace is run many times. Whatever it drew from NumPy's generator while it was traced
is a constant of that trace, so every run would repeat it, and a Monte Carlo error would be zero.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from darkmatter_jax.runtime.pytrees import content
from darkmatter_jax.runtime.tracing import Program, arguments_read
from darkmatter_jax.status import is_traced

USE_THE_KEY = "Draw every random number from the key with jax.random, as in jax.random.normal(key, shape)."


def reads_key(function: Callable[[Array], Any], key: Array) -> bool:
    """Whether the output of ``function(key)`` depends on the key."""
    bits = jax.eval_shape(jax.random.key_data, key)

    def of_bits(arguments: list[Array]) -> Any:
        return function(jax.random.wrap_key_data(arguments[0], impl=jax.random.key_impl(key)))

    return arguments_read(of_bits, [bits])[0]


def hold_same_numbers(first: Program, second: Program) -> bool:
    """Whether two traces of one function read the same constants. They do not if it draws from another generator."""
    ours = jax.tree.leaves(first)
    theirs = jax.tree.leaves(second)
    return len(ours) == len(theirs) and all(
        one is other or is_traced(one, other) or content(one) == content(other)
        for one, other in zip(ours, theirs, strict=True)
    )
