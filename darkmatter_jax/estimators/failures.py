"""The error for a fit that failed in a direct call, which names its cause and a remedy."""

import jax.numpy as jnp
import numpy as np

from darkmatter_jax.estimators.fit import Fit
from darkmatter_jax.inputs.checks import dependent_columns, listing
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.moments.diagnosis import explain_derivative, explain_jumps, slopes_at
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.moments.source import Source
from darkmatter_jax.numerics.linalg import SMALLEST_SINGULAR_VALUE
from darkmatter_jax.status import EstimationError, Status


def _restrictions_on_parameters(source: Source, stopped: Source) -> list[str]:
    """The moments that depend on the parameters but not on the row."""
    if not isinstance(source, Rows):
        return []
    point = np.asarray(stopped.point)
    # A residual that is zero in every row at the estimate varies again beside it.
    here, beside = (
        np.asarray(source.series(jnp.asarray(at)))
        for at in (point, 1.001 * point + 1e-6 * np.cos(np.arange(len(point))))
    )
    constant = (np.ptp(here, axis=1) == 0) & (np.ptp(beside, axis=1) == 0) & (here[:, 0] != beside[:, 0])
    return [] if constant.all() else np.compress(constant, source.signature.moment_names).tolist()


def explain_failure(fit: Fit, source: Source, sample: Sample) -> Exception:
    """The error for this fit of a source that is still at its start."""
    status = Status(int(fit.status))
    source.require_finite(sample, "the start")
    stopped = source.at(np.asarray(fit.last_values))
    if status == Status.NOT_FINITE and (message := explain_derivative(slopes_at(stopped), source.signature)):
        return ValueError(message)

    reached = dict(zip(fit.names, np.asarray(stopped.point).tolist(), strict=True))
    culprits = np.compress(fit.culprits, fit.names).tolist()
    if status == Status.JUMPS or np.any(fit.remarks.smoothed):
        message = explain_jumps(fit.remarks.smoothed, source.signature)
    elif constant := _restrictions_on_parameters(source, stopped):
        message = (
            f"The moments {listing(constant)} have the same value in every row, so they restrict the parameters alone "
            "and have no variance to weight them by. Solve each for one parameter and substitute it into the others."
        )
    elif status == Status.RUNAWAY:
        message = (
            f"The estimate of {listing(culprits)} runs off to infinity: the objective keeps improving as it grows. "
            "Try a nearer start (for a score, the estimate of dm.mle), give `bounds`, or check for a regressor that "
            "predicts the outcome perfectly."
        )
    elif status == Status.NOT_IDENTIFIED:
        rows = np.asarray(stopped.noise(stopped.point))[:, None]
        design = np.nan_to_num(np.asarray(fit.jacobian) / np.where(rows > 0, rows, 1))
        culprits = culprits or dependent_columns(design, fit.names, 1e3 * SMALLEST_SINGULAR_VALUE) or fit.names
        message = (
            f"The parameters {listing(culprits)} are not identified where the search ended: the objective is flat in "
            "them, or in a combination of them. Name one in `fixed`, add moments, or try another start. If a regressor "
            "is far from zero beside its spread, as calendar years are, centre it before taking powers or products."
        )
    elif status == Status.REDUNDANT_MOMENTS:
        message = f"The weight matrix is singular. {fit.estimator.explain_singular(stopped)}"
    elif status == Status.TOO_FEW_ROWS:
        message = (
            "No standard error can be computed: each estimate rests on one row or cluster that it fits exactly, so "
            "its noise never shows. Use more clusters or fewer parameters."
        )
    elif status == Status.INFEASIBLE:
        message = (
            "Even at the GMM estimate, no positive weights on the rows satisfy the moments, so the data reject "
            "them outright. Use dm.gmm, or fewer moments."
        )
    elif status == Status.NO_CONVERGENCE and culprits:
        message = (
            f"Iterated GMM did not settle: each new weight moves the estimate of {listing(culprits)} again. That "
            'happens when the moments are weak or the data reject them. Use method="two-step", and read its J test.'
        )
    elif status == Status.NO_CONVERGENCE:
        message = (
            "The fit did not converge: the search ran out of steps, or the objective was lost in rounding error. If a "
            "parameter is heading for the edge of its range, give `bounds`. Otherwise try another start."
        )
    else:
        message = f"The fit did not converge. {status.explanation}"
    where = ", ".join(f"{name} = {value:.6g}" for name, value in list(reached.items())[:12])
    return EstimationError(f"{message}{fit.estimator.advice(source)} The search ended at {where}.", fit)
