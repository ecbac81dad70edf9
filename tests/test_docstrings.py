"""Every public name says what it is."""

import doctest
import functools
import importlib
import inspect

import jax
import numpy as np
import pytest

MODULES = ["", ".limits", ".models", ".plots", ".solvers", ".reference", ".reference.limits"]
MEMBERS = (property, functools.cached_property, classmethod, staticmethod)


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("darkmatter_jax")


def has_text(thing):
    """Dataclasses and named tuples get their signature as a docstring, which explains nothing."""
    text = (thing.__doc__ or "").strip()
    return bool(text) and not text.startswith(f"{getattr(thing, '__name__', '')}(")


def undocumented_members(kind):
    """A method that overrides a documented one inherits its text, as `help` shows."""
    bases = [base for base in kind.__mro__ if is_ours(base)]
    for base in bases:
        for name, member in vars(base).items():
            if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, MEMBERS)):
                versions = [getattr(other, name) for other in bases if name in vars(other)]
                if not any(map(has_text, versions)):
                    yield f"{base.__name__}.{name}"


@pytest.mark.parametrize("suffix", MODULES)
def test_every_public_name_has_a_docstring(suffix):
    module = importlib.import_module(f"darkmatter_jax{suffix}")
    names = getattr(module, "__all__", None) or [name for name, thing in vars(module).items() if is_ours(thing)]
    public = {name: getattr(module, name) for name in names if not name.startswith("_")}
    missing = {name for name, thing in public.items() if not has_text(thing)}
    missing |= {name for thing in public.values() if inspect.isclass(thing) for name in undocumented_members(thing)}
    assert public
    assert has_text(module)
    assert not missing, sorted(missing)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["", ".limits", ".models", ".plots", ".solvers"])
def test_the_examples_in_docstrings_give_what_they_show(suffix):
    module = importlib.import_module(f"darkmatter_jax{suffix}")
    scope = {"dm": importlib.import_module("darkmatter_jax"), "jax": jax, "jnp": jax.numpy, "np": np}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for name in module.__all__:
        if not inspect.ismodule(thing := getattr(module, name)):
            for example in doctest.DocTestFinder().find(thing, name, module=False, globs=dict(scope)):
                runner.run(example)
    assert not runner.failures
