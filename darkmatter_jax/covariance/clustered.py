"""The covariance of rows that are correlated within groups."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from pandas.util import hash_pandas_object

from darkmatter_jax.covariance.base import Covariance, LongRunCovariance
from darkmatter_jax.covariance.rows import Rows
from darkmatter_jax.inputs.arrays import row_labels
from darkmatter_jax.inputs.checks import require_flag, suggests_keywords
from darkmatter_jax.shapes import RowWeights, Series
from darkmatter_jax.status import is_traced


def _codes(groups: Any) -> Any:
    """Labels of any type as 0, 1, 2, …. A traced label that is missing becomes −1."""
    if np.ndim(groups) != 1:
        raise ValueError(f"`groups` must hold one label per row, but has shape {np.shape(groups)}.")
    if is_traced(groups):
        return jnp.where(jnp.isnan(groups), -1, jnp.unique(groups, return_inverse=True, size=len(groups))[1])
    labels = np.asarray(groups, dtype=object if isinstance(groups, list | tuple) else None)
    if labels.dtype == object:
        missing = np.array([label is None or str(label != label) != "False" for label in labels])
        labels = labels.astype(str)
    else:
        missing = labels != labels
    if missing.any():
        raise ValueError(f"`groups` has a missing label in row {np.argmax(missing)}. Label that row or drop it.")
    return np.unique(labels, return_inverse=True)[1]


def _digests(index: Any) -> np.ndarray:
    """One number for each label of a pandas index, which compiled code can carry where the index cannot go."""
    # Equal dates may be stored at different resolutions.
    index = index.as_unit("us") if index.dtype.kind == "M" and hasattr(index, "as_unit") else index
    return hash_pandas_object(index, index=False).to_numpy()  # pyright: ignore[reportCallIssue]


def _is_selection(part: np.ndarray, whole: np.ndarray) -> bool:
    """Whether dropping entries from ``whole`` can leave ``part``."""
    if len(part) == len(whole):
        return np.array_equal(part, whole)
    remaining = iter(whole.tolist())
    return all(entry in remaining for entry in part.tolist())


class Clustered(Covariance):
    """For rows that are correlated within a group and independent between groups.

    Args:
        groups: One label per row of the moments, in the same order: numbers, text or dates. If this is a pandas
            series and the data has an index too, the two must agree, apart from rows that the moments drop.
        center: Whether to subtract the columns' means first.
    """

    codes: Any
    _index: Any
    center: bool = eqx.field(static=True)

    @suggests_keywords
    def __init__(self, groups: Any, center: bool = True) -> None:
        self.codes, self.center = _codes(groups), require_flag("center", center)
        self._index = None if (index := row_labels(groups)) is None else _digests(index)
        if not is_traced(self.codes) and not self.codes.any():
            raise ValueError("`groups` has only one cluster, which leaves no variation to measure. Use finer groups.")

    @property
    def count(self) -> Array:
        """The number of clusters."""
        return jnp.max(self.codes) + 1

    def check_shape(self, rows: int, columns: int) -> None:
        if len(self.codes) != rows:
            raise ValueError(
                f"`groups` has {len(self.codes)} labels, but the moments have {rows} rows. Give one label per row."
            )

    def check_index(self, indexes: Sequence[Any]) -> None:
        if self._index is None or is_traced(self._index):
            return
        rows = len(self._index)
        rivals = [index for index in indexes if len(index) == rows] or [index for index in indexes if len(index) > rows]
        if rivals and not any(_is_selection(np.asarray(self._index), _digests(index)) for index in rivals):
            raise ValueError(
                "`groups` and the data have different indexes, so the pairing of their rows is unclear. Put the "
                "labels in the data's order with groups.loc[data.index], or call .to_numpy() on them to pair them by "
                "position."
            )

    def explain_singular(self, matrix: np.ndarray, names: Sequence[str]) -> str:
        if (count := self.codes.max() + 1) < len(names) + self.center:
            return f"{count} clusters are too few for {len(names)} moments. Use more clusters or fewer moments."
        sums = np.zeros((count, len(names)))
        np.add.at(sums, self.codes, matrix - matrix.mean(axis=0) if self.center else matrix)
        return super().explain_singular(sums, names)

    def sums(self, series: Array) -> Array:
        """The sums of a (k, n) series by cluster. Zeros fill it to (k, n), so that no shape depends on the labels."""
        return jax.ops.segment_sum(series.T, self.codes, num_segments=len(self.codes)).T

    def estimate(self, series: Series, names: tuple[str, ...], weights: RowWeights | None = None) -> LongRunCovariance:
        sample = Rows(series.shape[1], weights)
        sums = self.sums(sample.scaled(self.deviations(series, weights)))
        clusters = self.count if weights is None else jnp.count_nonzero(self.sums(weights[None]))
        method = f"clustered ({{clusters:.0f}} clusters), {self.centring}"
        valid = (jnp.min(sample.masked(self.codes)) >= 0) & (clusters > 1)
        return LongRunCovariance.of(sums @ sums.T / sample.count, method, names, df=clusters - 1, valid=valid)
