"""Light pytrees for the values that every call builds. Results and options are Equinox modules, which cost more."""

import dataclasses
from typing import Any, dataclass_transform

import jax
import numpy as np


def static(**options: Any) -> Any:
    """A field that is part of the pytree's structure, and so of the key of compiled code."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass that JAX can flatten."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def is_key(leaf: Any) -> bool:
    """Whether a leaf is a typed random key, which NumPy cannot read."""
    return isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def content(leaf: Any) -> bytes:
    """The bytes of a concrete leaf, for a digest."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf).tobytes()
