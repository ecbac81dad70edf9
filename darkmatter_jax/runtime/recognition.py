"""Recognise a plain function whose trace cannot have changed, so that tracing it again can be skipped.

The key holds the function's code and the present value of all that the code can reach: globals, closures and defaults,
through any helper functions. Whatever is not known to be harmless gives no key, and is then traced afresh. That covers
objects, large arrays, users' modules, imports inside the function, and NumPy's random numbers and files.
"""

import builtins
import dis
import functools
import sys
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from darkmatter_jax.status import is_traced

_MOST_VALUES = 500
_MOST_BYTES = 2**13
_PURE_PACKAGES = ("jax", "math", "darkmatter_jax")
_IMPURE = ("load", "fromfile", "config", "debug")
_PURE_BUILTINS = frozenset(
    [
        "abs",
        "all",
        "any",
        "bool",
        "dict",
        "enumerate",
        "float",
        "int",
        "isinstance",
        "len",
        "list",
        "map",
        "max",
        "min",
        "pow",
        "range",
        "reversed",
        "round",
        "slice",
        "sorted",
        "str",
        "sum",
        "tuple",
        "zip",
    ]
)
_PURE_NUMPY = frozenset(
    [
        "arange",
        "array",
        "asarray",
        "column_stack",
        "concatenate",
        "diag",
        "dot",
        "e",
        "eye",
        "float64",
        "full",
        "inf",
        "linspace",
        "mean",
        "nan",
        "newaxis",
        "ones",
        "outer",
        "pi",
        "reshape",
        "shape",
        "size",
        "stack",
        "std",
        "sum",
        "var",
        "where",
        "zeros",
    ]
)


class _Unknown(Exception):
    """Something was reached that could change unseen."""


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]] | None:
    """The globals that code reads and every name that it uses, or None if it may reach anything else."""
    steps = list(dis.get_instructions(code))
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    forbidden = ("IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "LOAD_NAME", "LOAD_BUILD_CLASS")
    hidden = any(name in _IMPURE or (name[:2] == "__" and name != "__array_namespace__") for name in code.co_names)
    if hidden or None in inner or any(step.opname in forbidden for step in steps):
        return None
    read = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    read += [name for part in filter(None, inner) for name in part[0]]
    return tuple(dict.fromkeys(read)), frozenset(code.co_names).union(*(part[1] for part in filter(None, inner)))


@functools.lru_cache(maxsize=1024)
def _is_pure_with_numpy(names: frozenset[str]) -> bool:
    known = vars(np)
    return all(name in _PURE_NUMPY or isinstance(known[name], np.ufunc) for name in names if name in known) and (
        names.isdisjoint({"random", "ma", "lib", "testing", "ctypeslib"})
    )


def _in_pure_package(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _PURE_PACKAGES


class _Recogniser:
    def __init__(self) -> None:
        self.values, self.names, self.uses_numpy = 0, frozenset[str](), False

    def __call__(self, value: Any) -> Hashable:
        self.values, kind = self.values + 1, type(value)
        if self.values > _MOST_VALUES:
            raise _Unknown
        if (
            value is None
            or kind in (bool, int, str, bytes)
            or (kind is np.ufunc and vars(np).get(value.__name__) is value)
        ):
            return kind, value
        if kind is float:
            return kind, value.hex()
        if kind in (tuple, list, dict):
            return kind, *map(self, value.items() if kind is dict else value)
        if kind is functools.partial:
            return kind, self((value.func, value.args, value.keywords))
        if kind is types.ModuleType and (value is np or _in_pure_package(value.__name__)):
            self.uses_numpy |= value is np
            return value
        if kind is np.ndarray or isinstance(value, np.number | jax.Array):
            if is_traced(value) or getattr(value.dtype, "kind", "V") not in "biuf" or value.nbytes > _MOST_BYTES:
                raise _Unknown
            return kind, value.shape, value.dtype, getattr(value, "weak_type", None), np.asarray(value).tobytes()
        return self._callable(value)

    def _callable(self, value: Any) -> Hashable:
        module, name = getattr(value, "__module__", ""), getattr(value, "__name__", None)
        # A transformation such as vmap can give its result JAX's module too, but no name in it.
        if _in_pure_package(module) and isinstance(name, str) and getattr(sys.modules.get(module), name, None) is value:
            return module, name
        if type(value) is not types.FunctionType or vars(value):
            raise _Unknown
        held = value.__defaults__, value.__kwdefaults__, [cell.cell_contents for cell in value.__closure__ or ()]
        if value.__globals__.get("__name__", "").startswith("darkmatter_jax."):
            return value.__code__, self(held)
        if (names := _names(value.__code__)) is None:
            raise _Unknown
        self.names |= names[1]
        return value.__code__, self(held), *(self._global(value.__globals__, name) for name in names[0])

    def _global(self, scope: dict[str, Any], name: str) -> Hashable:
        if name in scope:
            return self(scope[name])
        if name not in _PURE_BUILTINS:
            raise _Unknown
        return getattr(builtins, name)


def recognise(*values: Any) -> Hashable | None:
    """A key that is equal for two calls only if these functions and plain values are sure to act alike, or None."""
    recogniser = _Recogniser()
    try:
        key = recogniser(values)
    except (_Unknown, ValueError, RecursionError):  # an empty closure cell raises the second
        return None
    return None if recogniser.uses_numpy and not _is_pure_with_numpy(recogniser.names) else key
