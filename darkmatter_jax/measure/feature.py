"""A feature: the function of θ whose fragility is wanted."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from darkmatter_jax.inputs.checks import listing
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.moments.functions import Function, trace_function
from darkmatter_jax.moments.roles import Signature

Feature = Callable[[Params], Any]
"""``feature(params)``: a number, an array, or a dict of them."""


def trace_feature(feature: Feature | None, signature: Signature) -> Function | None:
    """Trace the user's feature afresh."""
    signature.require_theta()
    if feature is None:
        return None
    function, most = trace_function(feature, signature.layout), len(signature.theta)
    if len(function.names) > most:
        raise ValueError(f"The feature has {len(function.names)} values, more than the baseline's {most} parameters.")
    return function


def feature_jacobian(feature: Function | None, signature: Signature, values: Any) -> Array | None:
    """The feature's derivative in θ and then the nuisance parameters."""
    return None if feature is None else feature.linearise(signature, values)[1][:, signature.theta_first]


def explain_feature(jacobian: Any, signature: Signature) -> str:
    """Why a feature with this Jacobian has no fragility."""
    jacobian, size = np.asarray(jacobian), len(signature.theta)
    if not np.isfinite(jacobian).all():
        return "The feature's derivative is not finite at these parameters. Move away from the edge of its domain."
    if jacobian.any():
        if nuisance := np.compress(jacobian[:, size:].any(axis=0), signature.nuisance_names).tolist():
            return (
                f"The feature depends on the nuisance parameter {listing(nuisance)}, about which the baseline says "
                "nothing. Use the baseline's parameters only."
            )
        return "One of the feature's values is constant or a function of the others at these parameters. Drop it."
    return f"The feature is constant at these parameters. Make it depend on {listing(signature.theta_names)}."
