"""Keys that are equal for two traces only if they do the same operations."""

import hashlib
import os
import weakref
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from darkmatter_jax.runtime.compilation import CORES
from darkmatter_jax.runtime.pytrees import content
from darkmatter_jax.status import is_traced

_JAX_FOLDER, _OUR_FOLDER = (str(folder) + os.sep for folder in (Path(jax.__file__).parent, Path(__file__).parents[1]))
_REMEMBERED = ("jit", "scan", "while", "cond", "checkpoint", "remat2")
_nested_fingerprints: weakref.WeakKeyDictionary[Any, tuple[Hashable, frozenset[str]]] = weakref.WeakKeyDictionary()


def is_real_literal(atom: Any) -> bool:
    """Whether this is a number written into a trace, which compiled code can take as an argument instead."""
    return isinstance(atom, Literal) and atom.aval.shape == () and atom.aval.dtype == np.float64  # pyright: ignore


def _digest(value: Any) -> Hashable:
    return id(value) if is_traced(value) else hashlib.blake2b(content(value)).digest()


def _source(closed: Any) -> str:
    return closed.jaxpr.debug_info.func_filename or ""


def _origin(equation: Any) -> str:
    """Whose code a step runs: "jax", "ours" if it reads nothing but its arguments, or else "user"."""
    if body := {"scan": "jaxpr", "while": "body_jaxpr"}.get(equation.primitive.name):
        # The samplers' outer loops are new closures in every call, so JAX remembers nothing of them.
        return (
            "ours"
            if _source(equation.params[body]).startswith((_OUR_FOLDER + "bayes", _OUR_FOLDER + "finite_sample"))
            else "user"
        )
    if equation.primitive.name != "jit":
        return "user"
    path, name = _source(equation.params["jaxpr"]), equation.params["jaxpr"].jaxpr.debug_info.func_name
    # A public function of this package is jitted only by the user, and it calls the user's code.
    is_core = (path, name) in CORES or path.startswith((_OUR_FOLDER + "numerics", _OUR_FOLDER + "runtime"))
    return "jax" if path.startswith(_JAX_FOLDER) else "ours" if path.startswith(_OUR_FOLDER) and is_core else "user"


def _comparable_options(equation: Any) -> dict[str, Any]:
    """A step's options, less the Python callables that are new in every trace and that its inner trace stands for."""
    options, name = equation.params, equation.primitive.name
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return {"call_jaxpr": options["call_jaxpr"]}
    if name == "reduce":
        return options | {"computation": None}
    # Our batching rules only loop over the call. A user's could read anything.
    if name == "custom_vmap_call" and _source(options["call"]).startswith(_OUR_FOLDER):
        return options | {"rule": None}
    return options


class Fingerprinter:
    """Builds keys that are equal for two traces only if they do the same operations."""

    def __init__(self) -> None:
        self.features: set[str] = set()

    def of_jaxpr(self, jaxpr: Any, inputs: Sequence[Any], *, with_numbers: bool = True) -> Hashable:
        numbers = {variable: index for index, variable in enumerate(inputs)}

        def of_atom(atom: Any) -> Hashable:
            if not isinstance(atom, Literal):
                return numbers.get(atom, atom.aval)
            return atom.aval, _digest(atom.val) if with_numbers or not is_real_literal(atom) else None

        steps = []
        for equation in jaxpr.eqns:
            options, name = _comparable_options(equation), equation.primitive.name
            origin = _origin(equation)
            trusted = origin == "ours" and "remembered" not in self.features
            if name in _REMEMBERED and origin == "user":
                self.features.add("remembered")
            if name in ("custom_jvp_call", "custom_vjp_call", "pure_callback", "io_callback"):
                self.features.add(name)
            steps.append((equation.primitive, *map(of_atom, equation.invars), *map(self.of_option, options.items())))
            if trusted:
                self.features.discard("remembered")
            for variable in equation.outvars:
                numbers[variable] = len(numbers)
        return tuple(variable.aval for variable in inputs), tuple(steps), tuple(map(of_atom, jaxpr.outvars))

    def of_option(self, option: Any) -> Hashable:
        if isinstance(option, tuple | list):
            return tuple(map(self.of_option, option))
        if not isinstance(option, ClosedJaxpr | Jaxpr):
            return option if isinstance(option, Hashable) else id(option)
        if option not in _nested_fingerprints:
            nested, jaxpr = Fingerprinter(), getattr(option, "jaxpr", option)
            key = nested.of_jaxpr(jaxpr, [*jaxpr.constvars, *jaxpr.invars])
            constants = tuple(map(_digest, getattr(option, "consts", ())))
            _nested_fingerprints[option] = (key, constants), frozenset(nested.features)
        key, features = _nested_fingerprints[option]
        self.features |= features
        return key
