"""A feature: the function of θ whose fragility is wanted."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.inputs.checks import listing
from darkmatter_jax.inputs.moments import Signature, call_with_advice
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.numerics.tracing import Program, trace

Feature = Callable[[Params], Any]
"""``feature(params)``: a number, or an array or pytree of them."""


def trace_feature(feature: Feature | None, signature: Signature) -> Program | None:
    """Trace the user's feature afresh."""
    if feature is None:
        return None
    if not callable(feature):
        raise TypeError(f"`feature` must be a function of the parameters, such as lambda p: p[{feature!r}].")

    def values(leaves: list[Array], _: list[Array]) -> list[Array]:
        outputs = jax.tree.leaves(feature(signature.layout.structure(leaves)))
        if not 0 < (size := sum(map(np.size, outputs))) <= len(signature.theta):
            raise ValueError(
                f"The feature has {size} values. It needs at least one, and no more than the baseline's "
                f"{len(signature.theta)} parameters."
            )
        return outputs

    return call_with_advice(lambda: trace(values, signature.layout.shapes), signature.layout)


@jax.jit(static_argnums=1)
def feature_jacobian(feature: Program | None, signature: Signature, values: Array) -> Array | None:
    """The feature's derivative in the free parameters."""
    if feature is None:
        return None

    def flat(free: Array) -> Array:
        outputs = feature(signature.layout.leaves(values, free, signature.free))
        return jnp.concatenate([jnp.ravel(output) for output in outputs], dtype=float)

    return jax.jacfwd(flat)(values[np.array(signature.free)])


def explain_feature(jacobian: Any, signature: Signature) -> str:
    """Why a feature with this Jacobian has no fragility."""
    jacobian, size = np.asarray(jacobian), len(signature.theta)
    if not np.isfinite(jacobian).all():
        return "The feature's derivative is not finite at these parameters. Move away from the edge of its domain."
    if used := [name for name, column in zip(signature.free_names, jacobian.T, strict=True) if column.any()]:
        if nuisance := [name for name in used if name in signature.free_names[size:]]:
            return (
                f"The feature depends on the nuisance parameter {listing(nuisance)}, about which the baseline says "
                "nothing. Use the baseline's parameters only."
            )
        return "One of the feature's values is constant or a function of the others at these parameters. Drop it."
    return f"The feature is constant at these parameters. Make it depend on {listing(signature.free_names[:size])}."
