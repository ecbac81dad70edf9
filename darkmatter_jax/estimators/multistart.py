"""Many starts in one batch, and the distinct minima that they reach."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from darkmatter_jax.estimators.fit import Fit
from darkmatter_jax.estimators.gel import gel
from darkmatter_jax.estimators.gmm import gmm
from darkmatter_jax.estimators.mle import mle
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.moments.problem import Starts
from darkmatter_jax.moments.simulation import SimulationRemarks
from darkmatter_jax.report import Printable, Report, Table
from darkmatter_jax.status import Status

# Two estimates are one minimum if they differ by less than this many standard errors.
_SAME = 1e-3
_SAME_IF_SIMULATED = 0.4


class Minima(Printable):
    """The fits from many starts. None is chosen for you, because the lowest minimum can be absurd.

    Attributes:
        fits: A batch of fits, one for each start, with failures marked by their status.
    """

    fits: Fit

    def _groups(self) -> list[list[int]]:
        """The starts that reached each minimum, lowest first."""
        fits = jax.device_get(self.fits)
        points = fits.last_values[:, fits.signature.free]
        same = _SAME_IF_SIMULATED if isinstance(fits.remarks, SimulationRemarks) else _SAME
        widths = same * np.sqrt(np.nan_to_num(np.diagonal(fits.cov, axis1=1, axis2=2))) + 1e-12 * np.abs(points)
        groups: list[list[int]] = []
        for lane in sorted(np.flatnonzero(fits.converged).tolist(), key=lambda lane: fits.objective[lane]):
            reached = (group for group in groups if np.all(np.abs(points[lane] - points[group[0]]) <= widths[lane]))
            if (group := next(reached, None)) is None:
                groups.append([lane])
            else:
                group.append(lane)
        return groups

    @property
    def distinct(self) -> list[Fit]:
        """One fit for each distinct minimum, lowest objective first."""
        return [jax.tree.map(lambda leaf, lane=group[0]: leaf[lane], self.fits) for group in self._groups()]

    @property
    def counts(self) -> list[int]:
        """How many starts reached each of them."""
        return [len(group) for group in self._groups()]

    @property
    def failures(self) -> dict[Status, int]:
        """How many starts failed, by status."""
        return dict(collections.Counter(Status(code) for code in self.fits.status.tolist() if code != Status.OK))

    def _scalar(self) -> Array:
        return self.fits.status[..., 0]

    def report(self) -> Report:
        fits, parts = self.fits, []
        rows = [
            [rank, fits.objective[group[0]], len(group), *fits.last_values[group[0], np.array(fits.signature.free)]]
            for rank, group in enumerate(self._groups(), 1)
        ]
        if rows:
            parts.append(Table(["minimum", "objective", "starts", *fits.names], rows))
        if len(rows) > 1:
            parts.append("The lowest minimum need not be the plausible one. Choose from `.distinct`.")
        parts += [f"{count} failed with {status.name}. {status.explanation}" for status, count in self.failures.items()]
        return Report(f"{fits.title} from {len(fits.status)} starts", parts)


def multistart(estimator: Callable[..., Fit], function: Any, starts: Params, data: Any, **options: Any) -> Minima:
    """Run ``gmm``, ``gel`` or ``mle`` from many starts as one batch.

    The continuously updated and GEL estimators begin at each start itself here, and not at a GMM estimate. Their
    bandwidth or filter comes from the first start whose GMM fit succeeds, so that
    all minimise one objective.

    Args:
        estimator: ``dm.gmm``, ``dm.gel`` or ``dm.mle``.
        function: Its moment function or log-density.
        starts: Parameters whose leading axis runs over the starts. In a dict, a scalar is shared. Fixed parameters
            take their values from the first start.
        data: The sample.
        **options: The estimator's other options.

    Returns:
        Every fit, and the distinct minima among them. None is chosen for you.
    """
    if estimator not in (gmm, gel, mle):
        raise TypeError("The first argument must be dm.gmm, dm.gel or dm.mle itself. Give its options as keywords.")
    return Minima(estimator(function, Starts(starts), data, **options))
