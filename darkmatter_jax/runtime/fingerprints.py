"""Keys that are equal for two traces only if they do the same operations."""

import enum
import hashlib
import os
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from darkmatter_jax.runtime.compilation import is_self_contained
from darkmatter_jax.runtime.failures import raises
from darkmatter_jax.runtime.jaxprs import Atom, hidden_steps, is_real_literal
from darkmatter_jax.runtime.pytrees import content
from darkmatter_jax.status import is_traced


class Feature(enum.Enum):
    """What a trace can hold that calls for special handling."""

    REMEMBERED = "a user's function whose earlier trace JAX may have reused"
    FORWARD_RULE = "a derivative rule, which the trace does not show"
    REVERSE_RULE = "a derivative rule for reverse mode only"
    OPEN_LOOP = "a while loop with no derivative rule around it"
    CHECK = "a run-time check that raises"
    CALLBACK = "a result that comes from Python at run time"


_FEATURES = {
    "jit": {Feature.REMEMBERED},
    "scan": {Feature.REMEMBERED},
    "cond": {Feature.REMEMBERED},
    "checkpoint": {Feature.REMEMBERED},
    "remat2": {Feature.REMEMBERED},
    "custom_linear_solve": {Feature.REMEMBERED},
    "while": {Feature.REMEMBERED, Feature.OPEN_LOOP},
    "custom_jvp_call": {Feature.FORWARD_RULE},
    "custom_vjp_call": {Feature.REVERSE_RULE},
    "pure_callback": {Feature.CALLBACK},
    "io_callback": {Feature.CALLBACK},
}
# JAX differentiates these by their own rule, whatever is inside.
_WITH_RULES = ("custom_jvp_call", "custom_linear_solve")
_JAX_PACKAGE = os.path.dirname(jax.__file__) + os.sep


class Fingerprint:
    """The operations of a trace as a key, with the features found among them."""

    def __init__(self, parts: Hashable, features: frozenset[Feature]) -> None:
        self.parts = parts
        self.features = features
        # A tuple would hash all that is nested in it again at every use.
        self._hash = hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, Fingerprint) and self.parts == other.parts)

    def __add__(self, other: Fingerprint) -> Fingerprint:
        return Fingerprint((self, other), self.features | other.features)


_nested: weakref.WeakKeyDictionary[Any, Fingerprint] = weakref.WeakKeyDictionary()


def _digest(value: Any) -> Hashable:
    return id(value) if is_traced(value) else hashlib.blake2b(content(value)).digest()


def _own_features(equation: JaxprEqn) -> set[Feature]:
    name = equation.primitive.name
    if name == "jit" and (equation.params["jaxpr"].debug_info.func_filename or "").startswith(_JAX_PACKAGE):
        return set()  # one of jax.numpy's functions, which JAX cannot mark for us
    if name == "custom_jvp_call" and "custom_root" in equation.params["call_jaxpr"].debug_info.func_name:
        return {Feature.FORWARD_RULE, Feature.REMEMBERED}
    return _FEATURES[name] | ({Feature.CHECK} if raises(equation) else set())


def _comparable_options(equation: JaxprEqn) -> dict[str, Any]:
    """A step's options, less the Python objects that are new in every trace and that its inner trace stands for."""
    name = equation.primitive.name
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return {"call_jaxpr": equation.params["call_jaxpr"]}
    if name == "reduce":
        return equation.params | {"computation": None}
    if raises(equation):
        return equation.params | {"callback": None}
    return equation.params


def _of_option(option: Any, features: set[Feature]) -> Hashable:
    if isinstance(option, tuple | list):
        return tuple(_of_option(part, features) for part in option)
    if not isinstance(option, Jaxpr):
        return option if isinstance(option, Hashable) else id(option)
    if option not in _nested:
        _nested[option] = fingerprint_with_constants(option)
    features |= _nested[option].features
    return _nested[option]


def _of_step(equation: JaxprEqn) -> tuple[list[Hashable], set[Feature]]:
    """Keys for a step's options, and the features of the step and of all that is nested in it."""
    name = equation.primitive.name
    features: set[Feature] = set()
    hidden = hidden_steps(equation)
    options = _comparable_options(equation) if hidden is None else {"steps": hidden}
    keys: list[Hashable] = [(key, _of_option(option, features)) for key, option in options.items()]
    if hidden is not None:
        features |= {Feature.FORWARD_RULE, Feature.REMEMBERED}
    elif name in _FEATURES:
        features |= _own_features(equation)
    if hidden is not None or name in _WITH_RULES:
        features -= {Feature.OPEN_LOOP, Feature.REVERSE_RULE}
    if Feature.REMEMBERED in features and is_self_contained(equation):
        features.remove(Feature.REMEMBERED)
    return keys, features


def fingerprint(jaxpr: Jaxpr, inputs: Sequence[Var], *, with_numbers: bool = True) -> Fingerprint:
    """The fingerprint of a function of these inputs. Real numbers outside any nested trace can be left out of it."""
    numbers = {variable: index for index, variable in enumerate(inputs)}

    def of_atom(atom: Atom) -> Hashable:
        if not isinstance(atom, Literal):
            return numbers.get(atom, atom.aval)
        return atom.aval, _digest(atom.val) if with_numbers or not is_real_literal(atom) else None

    steps = []
    features: set[Feature] = set()
    for equation in jaxpr.eqns:
        options, found = _of_step(equation)
        features |= found
        steps.append((equation.primitive, equation.ctx, *map(of_atom, equation.invars), *options))
        for variable in equation.outvars:
            numbers[variable] = len(numbers)
    parts = tuple(variable.aval for variable in inputs), tuple(steps), tuple(map(of_atom, jaxpr.outvars))
    return Fingerprint(parts, frozenset(features))


def fingerprint_with_constants(jaxpr: Jaxpr) -> Fingerprint:
    """The fingerprint of a trace together with every number and array that it holds."""
    operations = fingerprint(jaxpr, [*jaxpr.constvars, *jaxpr.invars])
    return Fingerprint((operations, *map(_digest, jaxpr.consts)), operations.features)
