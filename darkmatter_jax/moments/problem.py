"""What every estimator, test and measure starts from: a source of moments, and bounds on its free parameters."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from darkmatter_jax.covariance import HAC, Covariance
from darkmatter_jax.covariance.base import require_covariance
from darkmatter_jax.inputs.checks import listing, require
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Bounds, Fitted, Params, Values, flat_bounds
from darkmatter_jax.moments.binding import bind_roles
from darkmatter_jax.moments.model import Moments, require_model
from darkmatter_jax.moments.roles import Fixed, Signature, assign_roles
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.moments.source import Source, SourceModel
from darkmatter_jax.shapes import Point
from darkmatter_jax.status import is_traced


class Starts(NamedTuple):
    """Many parameter values in place of one, along the leading axis of each parameter."""

    params: Params


class Problem[S: Source](NamedTuple):
    """A source at the given parameters, and the lower and upper bounds of the free ones."""

    source: S
    low: Point
    high: Point

    @property
    def signature(self) -> Signature:
        return self.source.signature

    def at(self, values: Values | None) -> Self:
        """The same problem at other values of every parameter."""
        return self._replace(source=self.source.at(values))

    def near(self, point: Point) -> Self:
        """The same problem, with its source made ready to be read around this point."""
        return self._replace(source=self.source.near(point))

    def holding(self, held: np.ndarray, point: Point) -> Self:
        """The same problem, with bounds that pin some of the free parameters to this point."""
        return self._replace(low=jnp.where(held, point, self.low), high=jnp.where(held, point, self.high))


def _free_bounds(bounds: Bounds, signature: Signature, values: Values) -> tuple[Any, Any]:
    free = np.array(signature.free, dtype=int)
    low, high = (limit[free] for limit in flat_bounds(bounds, signature.layout))
    if bounds is not None and not is_traced(values, low, high):
        inside = np.atleast_2d((low <= values[..., free]) & (values[..., free] <= high)).all(axis=0)
        for wrong, message in (
            (low >= high, "The lower bound of {} is not below the upper. Swap them, or use `fixed`."),
            (~inside, "The start of {} is outside its bounds. Start inside them."),
        ):
            require(not wrong.any(), message.format(listing(np.array(signature.free_names)[wrong].tolist())))
    return low, high


def covariance_for(covariance: Covariance | None, params: Params) -> Covariance | None:
    """The covariance that was given, or else that of a fit in place of the parameters."""
    return params.covariance_estimator if covariance is None and isinstance(params, Fitted) else covariance


def pose(
    moments: Moments,
    params: Params,
    data: Any,
    covariance: Covariance | None = None,
    *,
    bounds: Bounds = None,
    fixed: Fixed = None,
    restrictions: bool = True,
) -> tuple[Problem[Any], Sample]:
    """Trace and check a problem.

    Args:
        params: Parameters; a fit, which brings what it fixed and its covariance; or ``Starts``.
        covariance: None for that of a fit, or else the default.
        restrictions: False for a model's baseline alone, in which the nuisance parameters are fixed too.
    """
    batched = isinstance(params, Starts)
    signature, values = assign_roles(moments, params.params if batched else params, fixed, batched=batched)
    covariance = covariance_for(covariance, params)
    if not restrictions:
        signature = signature.without_nuisance()
        moments = require_model(moments).baseline_alone

    if isinstance(moments, SourceModel):
        source, sample = moments.source(signature, values, data, covariance)
    else:
        bound, sample = bind_roles(moments, signature, values, data)
        source = Rows(bound, HAC() if covariance is None else covariance)
        require_covariance(source.estimator, *bound.signature.shape, sample.indexes)
    return Problem(source, *_free_bounds(bounds, signature, values)), sample


def require_rows_of(problem: Problem[Any], method: str) -> Problem[Rows]:
    """Refuse a source that has no rows, for a method that reweights them."""
    if not isinstance(problem.source, Rows):
        raise TypeError(f"{method} needs moments with one row per period, which this model lacks. Use dm.gmm.")
    return problem
