"""Moments whose ḡ, G and S have been worked out at one point, as by a long simulation."""

from typing import Any

import numpy as np

from darkmatter_jax.covariance import LongRunCovariance
from darkmatter_jax.covariance.base import UNDECIDED, explain_redundant
from darkmatter_jax.inputs.checks import listing, require
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.moments.source import Parametrised, Remarks, Replicates, Source
from darkmatter_jax.runtime.pytrees import pytree
from darkmatter_jax.shapes import Jacobian, Mean, Point, Scalar


@pytree
class Tangent(Source):
    """A source whose mean is linear in the parameters around ``anchor``, and whose S is constant."""

    moments: Parametrised
    anchor: Point
    centre: Mean
    slopes: Jacobian
    estimate: LongRunCovariance
    count: Scalar | float
    found: Remarks
    left_out: Replicates | None = None

    @property
    def size(self) -> Scalar | float:
        return self.count

    def mean(self, point: Point) -> Mean:
        return self.centre + self.slopes @ (point - self.anchor)

    def jacobian(self, point: Point) -> Jacobian:
        return self.slopes

    def covariance(self, point: Point, choices: Any = UNDECIDED) -> LongRunCovariance:
        return self.estimate

    def remarks(self, point: Point) -> Remarks:
        return self.found

    def replicates(self) -> Replicates | None:
        return self.left_out

    def require_finite(self, sample: Sample, where: str = "these parameters") -> None:
        broken = np.compress(~np.isfinite(np.asarray(self.centre)), self.signature.moment_names).tolist()
        require(not broken, f"The mean of {listing(broken)} is not finite at {where}. Check the model's domain.")

    def explain_singular(self) -> str:
        values, vectors = np.linalg.eigh(np.nan_to_num(self.estimate.matrix))
        root = np.sqrt(np.maximum(values, 0))[:, None] * vectors.T * (np.diag(self.estimate.matrix) > 0)
        return explain_redundant(root, self.signature.moment_names, center=False)
