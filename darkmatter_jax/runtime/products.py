"""Keep float64 matrix products clear of a fault in the GPU compiler of JAX 0.10 and 0.11.

To multiply a batch of matrices by one matrix, XLA merges the batch's lanes with its rows. If the batch must first be
transposed, XLA fuses that into the product, and then fails to tile it. ``vmap`` and ``jacfwd`` make such products out
of any code, and no compiler option reaches a caller's own ``jit``. So they are mended as they are lowered for CUDA: the
left factor is merged here, behind a barrier that no fusion crosses. No value changes, and no other product is touched.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core.primitives import dot_general_p
from jax.interpreters import mlir

# The first version that is known to be free of it.
HAS_FAULT = jax.__version_info__ < (0, 12, 2)


def _free_axes(array: Array, *others: tuple[int, ...]) -> list[int]:
    return [axis for axis in range(array.ndim) if not any(axis in group for group in others)]


def merged_product(left: Array, right: Array, **options: Any) -> Array:
    """``dot_general``, with the left factor's free axes merged beforehand if both factors are float64 matrices."""
    (summed, right_summed), (batch, right_batch) = options["dimension_numbers"]
    free = _free_axes(left, summed, batch)
    rows = [left.shape[axis] for axis in free]
    columns = [right.shape[axis] for axis in _free_axes(right, right_summed, right_batch)]
    if left.dtype != np.float64 or not summed or any(set(sizes) <= {1} for sizes in (rows, columns)):
        return dot_general_p.bind(left, right, **options)
    lead = len(batch)
    merged = lax.optimization_barrier(lax.collapse(left.transpose(*batch, *free, *summed), lead, lead + len(free)))
    axes = (tuple(range(lead + 1, merged.ndim)), right_summed), (tuple(range(lead)), right_batch)
    result = dot_general_p.bind(merged, right, **options | {"dimension_numbers": axes})
    return result.reshape(*merged.shape[:lead], *rows, *columns)


def _lower_for_cuda(context: Any, *operands: Any, **options: Any) -> Any:
    # An explicit sharding names the axes as they were.
    product = merged_product if options.get("out_sharding") is None else dot_general_p.bind
    # JAX has one rule for all GPUs, so lowering as if for another kind reaches it and not this one again.
    lower = mlir.lower_fun(lambda *factors: product(*factors, **options), multiple_results=False)
    return lower(context.replace(platforms=("rocm",)), *operands)


@functools.cache
def mend_products() -> None:
    """Install the rule. It is called when a core first enters a caller's trace, so that importing changes nothing."""
    if HAS_FAULT:
        mlir.register_lowering(dot_general_p, _lower_for_cuda, platform="cuda")
