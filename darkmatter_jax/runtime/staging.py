"""Split a program that is run for many lanes into the steps that all lanes share, and the rest.

A simulator first solves its economy, which no random number enters. XLA would repeat that in every chunk of a loop.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxpr_as_fun

from darkmatter_jax.runtime import jaxprs
from darkmatter_jax.runtime.rewriting import flattened, stored
from darkmatter_jax.runtime.tracing import Code, Program


class Shared(NamedTuple):
    """What the lanes read of the shared steps."""

    moving: list[Array]  # those that depend on the arguments which are varied
    still: list[Array]


class _Stages(NamedTuple):
    early: Jaxpr
    shocks: Jaxpr  # the lane's steps that read no varied argument
    late: Jaxpr
    moving: int


def _downstream(equations: Sequence[JaxprEqn], sources: Sequence[Var]) -> set[Var]:
    reached = set(sources)
    for equation in equations:
        if any(isinstance(atom, Var) and atom in reached for atom in equation.invars):
            reached.update(equation.outvars)
    return reached


@functools.lru_cache(maxsize=64)
def whole(code: Code, literals: int) -> Jaxpr:
    """The code as one function of its inputs and then of its literals."""

    def run(*inputs: Array) -> list[Array]:
        return [output for (output,) in code.run(inputs[:-1], inputs[-1])]

    return flattened(jax.make_jaxpr(run)(*jaxprs.stand_ins(code.inputs), jax.ShapeDtypeStruct((literals,), float)))


@functools.lru_cache(maxsize=64)
def _stages(code: Code, literals: int, varied: tuple[int, ...]) -> _Stages:
    jaxpr = whole(code, literals)
    lane, *inputs = jaxpr.invars
    of_lane = _downstream(jaxpr.eqns, [lane])
    moved = _downstream(jaxpr.eqns, [inputs[position] for position in varied])
    early, shocks, late = [], [], []
    for equation in jaxpr.eqns:
        made = equation.outvars
        (early if of_lane.isdisjoint(made) else shocks if moved.isdisjoint(made) else late).append(equation)

    def read_by(equations: list[JaxprEqn]) -> list[Var]:
        read = [*(atom for equation in equations for atom in equation.invars), *jaxpr.outvars]
        return list(dict.fromkeys(atom for atom in read if isinstance(atom, Var)))

    handed = [variable for variable in read_by(shocks + late) if variable not in of_lane]
    moving = [variable for variable in handed if variable in moved]
    still = [variable for variable in handed if variable not in moved]
    drawn = [variable for variable in read_by(late) if variable in of_lane and variable not in moved]
    return _Stages(
        jaxprs.part(jaxpr, inputs, moving + still, early, jaxprs.constants_of(jaxpr)),
        jaxprs.part(jaxpr, [lane, *still], drawn, shocks),
        jaxprs.part(jaxpr, drawn + moving + still, jaxpr.outvars, late),
        len(moving),
    )


def run_early(program: Program, varied: tuple[int, ...], arguments: Sequence[Array]) -> Shared:
    """Run the steps that do not read the program's first argument, given the others, of which some are ``varied``."""
    stages = _stages(program.code, len(program.scalars), varied)
    handed = jaxpr_as_fun(stages.early)(*arguments, *program.arrays, program.scalars)
    return Shared(handed[: stages.moving], handed[stages.moving :])


def run_late(program: Program, varied: tuple[int, ...], shared: Shared, lane: Array) -> list[Array]:
    """The program's outputs for this first argument."""
    stages = _stages(program.code, len(program.scalars), varied)
    drawn = jaxpr_as_fun(stages.shocks)(lane, *shared.still)
    return jaxpr_as_fun(stages.late)(*map(stored, drawn), *shared.moving, *shared.still)


def lane_bytes(program: Program) -> int:
    """The size of the largest array that one lane makes."""
    return jaxprs.largest_bytes(_stages(program.code, len(program.scalars), ()).shocks)
