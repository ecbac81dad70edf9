"""Split a program that is run for many lanes into the steps that all lanes share, and the rest.

A simulator first solves its economy, which no random number enters. XLA would repeat that in every chunk of a loop.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxpr_as_fun

from darkmatter_jax.runtime import jaxprs
from darkmatter_jax.runtime.tracing import Code, Program


class Shared(NamedTuple):
    """What the lanes read of the shared steps."""

    moving: list[Array]  # those that depend on the arguments which are varied
    still: list[Array]


class _Stages(NamedTuple):
    early: ClosedJaxpr
    late: ClosedJaxpr
    moving: int


def _downstream(equations: Sequence[JaxprEqn], sources: Sequence[Var]) -> set[Var]:
    reached = set(sources)
    for equation in equations:
        if any(isinstance(atom, Var) and atom in reached for atom in equation.invars):
            reached.update(equation.outvars)
    return reached


@functools.lru_cache(maxsize=64)
def whole(code: Code, literals: int) -> ClosedJaxpr:
    """The code as one function of its inputs and then of its literals."""

    def run(*inputs: Array) -> list[Array]:
        return [output for (output,) in code.run(inputs[:-1], inputs[-1])]

    return jax.make_jaxpr(run)(*jaxprs.stand_ins(code.inputs), jax.ShapeDtypeStruct((literals,), float))


@functools.lru_cache(maxsize=64)
def _stages(code: Code, literals: int, varied: tuple[int, ...]) -> _Stages:
    closed = whole(code, literals)
    jaxpr = closed.jaxpr
    lane, *inputs = jaxpr.invars
    of_lane = _downstream(jaxpr.eqns, [lane])
    early = [equation for equation in jaxpr.eqns if of_lane.isdisjoint(equation.outvars)]
    late = [equation for equation in jaxpr.eqns if not of_lane.isdisjoint(equation.outvars)]

    read = [*(atom for equation in late for atom in equation.invars), *jaxpr.outvars]
    handed = dict.fromkeys(atom for atom in read if isinstance(atom, Var) and atom not in of_lane)
    moved = _downstream(early, [inputs[position] for position in varied])
    ordered = sorted(handed, key=lambda variable: variable not in moved)

    def part(constants: Any, inputs: Any, outputs: Any, equations: list[JaxprEqn]) -> Jaxpr:
        effects = set().union(*(equation.effects for equation in equations))
        names = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
        return Jaxpr(constants, inputs, outputs, equations, effects, names)

    return _Stages(
        ClosedJaxpr(part(jaxpr.constvars, inputs, ordered, early), closed.consts),
        ClosedJaxpr(part([], [lane, *ordered], jaxpr.outvars, late), []),
        len(moved.intersection(ordered)),
    )


def run_early(program: Program, varied: tuple[int, ...], arguments: Sequence[Array]) -> Shared:
    """Run the steps that do not read the program's first argument, given the others, of which some are ``varied``."""
    stages = _stages(program.code, len(program.scalars), varied)
    handed = jaxpr_as_fun(stages.early)(*arguments, *program.arrays, program.scalars)
    return Shared(handed[: stages.moving], handed[stages.moving :])


def run_late(program: Program, varied: tuple[int, ...], shared: Shared, lane: Array) -> list[Array]:
    """The program's outputs for this first argument."""
    stages = _stages(program.code, len(program.scalars), varied)
    return jaxpr_as_fun(stages.late)(lane, *shared.moving, *shared.still)


def lane_bytes(program: Program) -> int:
    """The size of the largest array that one lane makes."""
    return jaxprs.largest_bytes(_stages(program.code, len(program.scalars), ()).late.jaxpr)
