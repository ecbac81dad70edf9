"""Names for the arrays that the numerical code passes around. Inside compiled code, time is the last axis."""

from jaxtyping import Array, Bool, Float, Int

Scalar = Float[Array, ""]
Flag = Bool[Array, ""]
Code = Int[Array, ""]
"""A ``Status``, as compiled code holds it."""

Point = Float[Array, " parameters"]
"""The free parameters, in the user's order."""
ParameterMask = Bool[Array, " parameters"]
ParameterMatrix = Float[Array, "parameters parameters"]

Mean = Float[Array, " moments"]
Jacobian = Float[Array, "moments parameters"]
MomentMatrix = Float[Array, "moments moments"]

Series = Float[Array, "moments rows"]
RowWeights = Float[Array, " rows"]
"""How many times each row counts: 1 in a whole sample, and 0 outside a window."""
