"""Differentiate a solution through the equation that it solves, and not through the solver's steps."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from darkmatter_jax.numerics.linalg import inverse


def implicit[Details](
    solve: Callable[[Any], tuple[Array, Details]],
    residual: Callable[[Array, Any, Details], Array],
    inputs: Any,
    unsolved: Callable[[Details], Array] | None = None,
) -> tuple[Array, Details]:
    """``solve(inputs)``, a root and details, differentiable to every order by ``residual(root, inputs, details) = 0``.

    Neither function may close over a traced value. The details count as constants. Unlike ``lax.custom_root``,
    this traces the residual only when a derivative is asked for, and only in the inputs that vary, so that an
    infinite derivative in any other does no harm. Where ``unsolved(details)`` says that the equation does not
    describe the solution, as at a kink, every derivative is NaN.
    """
    leaves, structure = jax.tree.flatten(inputs)

    @jax.custom_jvp
    def solution(*leaves: Array) -> tuple[Array, Details]:
        return solve(jax.tree.unflatten(structure, leaves))

    def rule(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> Any:
        root, details = solution(*primals)
        moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def at(root: Array, *moved: Array) -> Array:
            leaves = (dict(enumerate(primals)) | dict(zip(moving, moved, strict=True))).values()
            return residual(root, jax.tree.unflatten(structure, leaves), details)

        given = [primals[index] for index in moving]
        slope = jax.jacfwd(at)(root, *given)
        _, shift = jax.jvp(lambda *moved: at(root, *moved), given, [tangents[index] for index in moving])
        scales = jax.lax.stop_gradient(jnp.where(jnp.diag(slope) == 0, 1, jnp.abs(jnp.diag(slope))) ** -0.5)
        change = -scales * (inverse(slope * jnp.outer(scales, scales)) @ (scales * shift))
        if unsolved is not None:
            change += jnp.where(unsolved(details), jnp.nan, 0) * sum(jnp.sum(tangents[index]) for index in moving)
        return (root, details), (change, zero_from_primal(details, symbolic_zeros=True))

    solution.defjvp(rule, symbolic_zeros=True)
    return solution(*leaves)
