"""Evaluate a trace so that the run-time errors of Equinox, Lineax and Optimistix become a flag.

Those libraries raise from a Python callback. That would end a whole search at one bad trial step, and a whole sweep at
one bad lane. The result here is plain JAX: right lane by lane under ``vmap``, but without its derivative rules.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from darkmatter_jax.runtime.jaxprs import constants_of, hidden_steps, stand_ins

Outcome = tuple[list[Array], Array]
"""Outputs, and whether a check failed on the way to them."""

# Equinox makes these act on a whole batch at once, so that it can raise. A flag belongs to its own lane.
_LANE_BY_LANE = {
    "unvmap_any": jnp.any,
    "unvmap_all": jnp.all,
    "unvmap_max": jnp.max,
    "nonbatchable": lambda value: value,
    "nontraceable": lambda value: value,
}


def raises(equation: JaxprEqn) -> bool:
    """Whether this is the step that ``equinox.error_if`` takes once its check has failed."""
    if equation.primitive.name != "pure_callback":
        return False
    callback = getattr(equation.params["callback"], "callback_func", None)
    is_from_equinox = str(getattr(callback, "__module__", "")).startswith("equinox.")
    return is_from_equinox and getattr(callback, "__name__", "") in ("raises", "tpu_msg")


def _cond(equation: JaxprEqn, inputs: list[Array]) -> Outcome:
    branches = [functools.partial(evaluate, branch) for branch in equation.params["branches"]]
    return lax.switch(inputs[0], branches, inputs[1:])


def _while(equation: JaxprEqn, inputs: list[Array]) -> Outcome:
    first = equation.params["cond_nconsts"]
    second = first + equation.params["body_nconsts"]

    def checked(carry: list[Array], failed: Any) -> tuple[list[Array], Array, Array]:
        (unfinished,), now_failed = evaluate(equation.params["cond_jaxpr"], [*inputs[:first], *carry])
        return carry, unfinished, failed | now_failed

    def advance(state: tuple[list[Array], Array, Array]) -> tuple[list[Array], Array, Array]:
        carry, unfinished, _ = state
        moved, failed = evaluate(equation.params["body_jaxpr"], [*inputs[first:second], *carry])
        if unfinished.ndim:  # a loop that the user has vectorised, whose finished lanes stand still
            masks = [lax.broadcast_in_dim(unfinished, old.shape, range(unfinished.ndim)) for old in carry]
            moved = list(map(lax.select, masks, moved, carry, strict=True))
        return checked(moved, failed)

    carry, _, failed = lax.while_loop(
        lambda state: state[1].any() & ~state[2], advance, checked(inputs[second:], False)
    )
    return carry, failed


def _scan(equation: JaxprEqn, inputs: list[Array]) -> Outcome:
    body = equation.params["jaxpr"]

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(one.aval.ndim == other.ndim for one, other in zip(outer, inner, strict=True))

    # The inputs are constants, the carry and then stacked arrays. The outputs are the last two.
    carried = unstacked(equation.outvars, body.out_avals)
    whole = unstacked(equation.invars, body.in_avals)

    def advance(state: Outcome, rows: list[Array]) -> tuple[Outcome, list[Array]]:
        outputs, failed = evaluate(body, [*inputs[: whole - carried], *state[0], *rows])
        return (outputs[:carried], state[1] | failed), outputs[carried:]

    start = inputs[whole - carried : whole], jnp.zeros((), bool)
    options = {name: equation.params[name] for name in ("length", "reverse")}
    (carry, failed), stacked = lax.scan(advance, start, inputs[whole:], **options)
    return [*carry, *stacked], failed


_CONTROL_FLOW = {"cond": _cond, "while": _while, "scan": _scan}


def _step(equation: JaxprEqn, inputs: list[Array]) -> tuple[list[Array], Any]:
    name = equation.primitive.name
    if raises(equation):
        return [jnp.zeros(shape.shape, shape.dtype) for shape in stand_ins(equation.outvars)], True
    if name in _LANE_BY_LANE:
        return [_LANE_BY_LANE[name](*inputs)], False
    # A choice among platforms is a cond that must stay one, since only one of its branches can be compiled.
    if name in _CONTROL_FLOW and not equation.params.get("branches_platforms"):
        return _CONTROL_FLOW[name](equation, inputs)
    called = equation.params.get("jaxpr" if name in ("jit", "checkpoint", "remat2") else "call_jaxpr")
    if (called := called or hidden_steps(equation)) is not None:
        return _evaluate(called, inputs)
    with equation.ctx.manager:
        outputs = equation.primitive.bind(*inputs, **equation.params)
    return outputs if equation.primitive.multiple_results else [outputs], False


def _evaluate(jaxpr: Jaxpr, inputs: Sequence[Array]) -> tuple[list[Array], Any]:
    values = constants_of(jaxpr) | dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    failed = False
    for equation in jaxpr.eqns:
        outputs, now_failed = _step(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, outputs, strict=True))
        if now_failed is not False:
            failed = failed | now_failed
    return list(map(read, jaxpr.outvars)), failed


def evaluate(jaxpr: Jaxpr, inputs: Sequence[Array]) -> Outcome:
    """The outputs of a trace, which mean nothing if the flag is set."""
    outputs, failed = _evaluate(jaxpr, inputs)
    return list(map(jnp.asarray, outputs)), jnp.asarray(failed)
