"""Messages that name the moment behind a failed Jacobian. They are worked out on the host."""

from typing import Any

import numpy as np

from darkmatter_jax.inputs.checks import listing
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.moments.source import Source
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.shapes import Jacobian


@compiled
def slopes_at(source: Source) -> Jacobian:
    """G at the source's own point, by automatic differentiation alone."""
    return source.jacobian(source.point)


def explain_jumps(smoothed: Any, signature: Signature) -> str:
    """The refusal of a method that cannot take these moments, which jump."""
    names = listing(np.compress(smoothed, signature.moment_names).tolist()) or "a moment"
    return (
        f"The value of {names} jumps as the parameters move, as an indicator or a bisection "
        "does, and has no slope that serves here. Smooth the step, for example with jax.nn.sigmoid; solve with "
        "lax.custom_root; or, for many small jumps, use iterated dm.gmm from a near start."
    )


def explain_derivative(jacobian: Jacobian | np.ndarray, signature: Signature) -> str | None:
    """Name a derivative that is not finite, if there is one."""
    jacobian = np.asarray(jacobian)
    if (finite := np.isfinite(jacobian)).all():
        return None
    # One infinite derivative turns the others in its row to NaN.
    rows, columns = np.nonzero(np.isinf(jacobian) if np.isinf(jacobian).any() else ~finite)
    return (
        f"The derivative of moment {signature.moment_names[rows[0]]!r} is not finite in "
        f"{listing(dict.fromkeys(signature.free_names[column] for column in columns))}. Move away from the edge of "
        "the parameter space, or look for a root or logarithm of zero, even in the unused branch of a jnp.where."
    )
