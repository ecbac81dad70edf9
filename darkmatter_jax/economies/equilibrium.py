"""The solvers' results inside an economy's equilibrium, which may be any pytree."""

from collections.abc import Callable
from typing import Any

import jax

from darkmatter_jax.solvers.ratios import Claim, Solution
from darkmatter_jax.status import has_failed


def solutions_in(equilibrium: Any) -> list[Solution]:
    """Every result of ``dm.solvers``, in the order in which to blame them."""
    leaves = jax.tree.leaves(equilibrium, is_leaf=lambda part: isinstance(part, Solution))
    # A claim that is priced by a failed solution is not finite. It goes last, so that the cause is the one named.
    return sorted((leaf for leaf in leaves if isinstance(leaf, Solution)), key=lambda leaf: isinstance(leaf, Claim))


def refined_if_coarse[P, T](solve: Callable[[P, tuple[int, ...]], T], p: P, nodes: tuple[int, ...]) -> T:
    """``solve(p, nodes)``, or in a direct call where that fails, the same with half as many again."""
    solved = solve(p, nodes)
    if any(map(has_failed, solutions_in(solved))):
        return solve(p, tuple(count * 3 // 2 for count in nodes))
    return solved
