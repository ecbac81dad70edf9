"""Published statistics that stand for a sample."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from darkmatter_jax.inputs.arrays import as_real, is_frame, row_labels
from darkmatter_jax.inputs.checks import listing, require, require_count, suggests_keywords, with_unit_diagonal
from darkmatter_jax.inputs.parameters import element_names
from darkmatter_jax.numerics.linalg import SMALLEST_EIGENVALUE
from darkmatter_jax.shapes import Mean, MomentMatrix
from darkmatter_jax.status import is_traced


class Targets(eqx.Module):
    """A table of statistics, to give a ``SimulatedModel`` in place of the data.

    Args:
        values: A dict or a pandas series, with one entry for each of the model's statistics.
        rows: The length of the sample that they come from.
        cov: The covariance of the values themselves, in their order, or as a frame labelled with their names. For
            standard errors alone, give ``np.diag(se**2)``. By default it is that of the model's simulated samples.

    Example:
        >>> dm.Targets({"mean": 0.018, "sd": 0.029}, rows=70).names
        ('mean', 'sd')
    """

    values: Mean
    cov: MomentMatrix | None
    names: tuple[str, ...] = eqx.field(static=True)
    rows: int = eqx.field(static=True)

    @suggests_keywords
    def __init__(self, values: Any, rows: int, cov: Any = None) -> None:
        if row_labels(values) is not None and not is_frame(values):
            require(values.index.is_unique, "A target appears twice. Drop one.")
            values = values.to_dict()
        if not isinstance(values, Mapping) or not values:
            raise TypeError('`values` must be a dict from the statistics\' names to numbers, such as {"sd": 0.03}.')
        arrays = {name: as_real(value, f"Target {name!r}") for name, value in values.items()}
        for name, array in arrays.items():
            require(is_traced(array) or np.isfinite(array), f"Target {name!r} is missing or infinite.")

        xp: Any = jnp if is_traced(list(arrays.values())) else np
        self.values = xp.concatenate([array.reshape(-1) for array in arrays.values()])
        self.names = tuple(each for name, array in arrays.items() for each in element_names(name, array.shape))
        self.rows = require_count("rows", rows, 1)
        self.cov = None if cov is None else _checked_covariance(cov, self.names)

    def in_order(self, names: tuple[str, ...], others: tuple[str, ...] = ()) -> tuple[Mean, MomentMatrix | None]:
        """The values and their covariance for these statistics. The table may also hold the ``others``."""
        missing = [name for name in names if name not in self.names]
        extra = [name for name in self.names if name not in names + others]
        faults = [f"The targets lack {listing(missing)}."] if missing else []
        faults += [f"The model has no statistic {listing(extra)}."] if extra else []
        require(not faults, f"{' '.join(faults)} Give one value for each of {listing(names, len(names))}.")
        order = np.array([self.names.index(name) for name in names])
        return self.values[order], None if self.cov is None else self.cov[order][:, order]


def _checked_covariance(cov: Any, names: tuple[str, ...]) -> MomentMatrix:
    size = len(names)
    if row_labels(cov) is not None and is_frame(cov) and any(isinstance(label, str) for label in cov.columns):
        labelled = set(cov.columns) == set(cov.index) == set(names)
        require(labelled, f"The rows and columns of `cov` must be labelled {listing(names, size)}.")
        cov = cov.loc[list(names), list(names)]
    cov = as_real(cov, "`cov`")
    require(
        cov.shape == (size, size),
        f"`cov` has shape {cov.shape}. Give {size} × {size}. For standard errors alone, give np.diag(se**2).",
    )
    if not is_traced(cov):
        require(np.isfinite(cov), "`cov` has a missing or infinite entry.")
        scaled = with_unit_diagonal(np.asarray(cov))
        require(np.abs(scaled - scaled.T) < 1e-6, "`cov` is not symmetric.")
        require(
            np.linalg.eigvalsh(scaled)[0] > SMALLEST_EIGENVALUE,
            "`cov` is singular or not positive definite. Drop a target that the others determine.",
        )
    return cov
