"""What every covariance estimator takes and gives, and the simplest of them."""

import abc
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.covariance.rows import Rows
from darkmatter_jax.inputs.checks import dependent_columns, listing, require_choice, require_flag, suggests_keywords
from darkmatter_jax.numerics.linalg import SMALLEST_EIGENVALUE, is_definite, whitener
from darkmatter_jax.report import Printable, Report, Table, failure, number
from darkmatter_jax.shapes import RowWeights, Scalar, Series
from darkmatter_jax.status import Status, first_failure, nan_unless

PREWHITENING = ("no", "diagonal", "full")
UNDECIDED = np.full(2, -1, np.int32)
"""In place of ``LongRunCovariance.choices``, leaves them to the data."""


class LongRunCovariance(Printable):
    """An estimate of S, the covariance of √n times the mean of a series.

    Attributes:
        matrix: S, of shape (k, k).
        bandwidth: The kernel's bandwidth, or 0 without a kernel.
        df: The estimate's equivalent degrees of freedom ν, which p-values allow for.
        prewhitening: The VAR(1) filter that was used: 0 for none, 1 for a diagonal one, 2 for a full one.
        filter: That filter's matrix A, of shape (k, k).
        flat_band: If correlation at a long horizon widened the bandwidth, how many low frequencies it spans; else 0.
        capped: Whether the filter's largest root was cut back to 1 − 1/n.
        definite: Whether the columns are linearly independent, so that S can be inverted.
        status: ``Status.OK``, or why the matrix is NaN.
        names: The columns' names.
    """

    matrix: Array
    bandwidth: Array
    df: Array
    prewhitening: Array
    filter: Array
    flat_band: Array
    capped: Array
    definite: Array
    status: Array
    names: tuple[str, ...] = eqx.field(static=True)
    method: str = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        matrix: Array,
        method: str,
        names: tuple[str, ...],
        df: Any,
        *,
        bandwidth: Any = 0.0,
        prewhitening: Any = 0,
        filter: Array | None = None,
        flat_band: Any = 0,
        capped: Any = False,
        definite: Any = True,
        valid: Any = True,
        fitted: Any = True,
    ) -> LongRunCovariance:
        """Complete an estimate with its rank and status. ``valid`` judges the options, and ``fitted`` the filter."""
        matrix = (matrix + matrix.T) / 2
        status = first_failure(
            (jnp.logical_not(valid), Status.INVALID_INPUT),
            (jnp.logical_not(fitted), Status.REDUNDANT_MOMENTS),
            (~jnp.isfinite(matrix).all(), Status.NOT_FINITE),
        )
        # The same matrix as callers whiten, so that the compiler shares one factorisation.
        matrix = nan_unless(status == Status.OK, matrix)
        return cls(
            matrix=matrix,
            bandwidth=jnp.asarray(bandwidth, float),
            df=jnp.asarray(df, float),
            prewhitening=jnp.asarray(prewhitening, jnp.int32),
            filter=jnp.zeros_like(matrix) if filter is None else filter,
            flat_band=jnp.asarray(flat_band, jnp.int32),
            capped=jnp.asarray(capped),
            definite=definite & is_definite(matrix, whitener(matrix)),
            status=status,
            names=names,
            method=method,
        )

    @property
    def choices(self) -> Array:
        """The discrete choices that were made from the data."""
        return jnp.stack([self.prewhitening, self.flat_band], axis=-1)

    @property
    def status_as_weight(self) -> Array:
        """The status for a use that inverts the matrix."""
        return first_failure((self.status != Status.OK, self.status), (~self.definite, Status.REDUNDANT_MOMENTS))

    @property
    def conventions(self) -> str:
        """How the estimate was made, in words."""
        text = self.method.format(
            bandwidth=number(self.bandwidth), prewhitening=PREWHITENING[int(self.prewhitening)], clusters=self.df + 1
        )
        warning = " The filter's largest root was capped at 1 - 1/n: the moments may not be stationary."
        widened = " The bandwidth was widened for a slow component or an overlap." if self.flat_band else ""
        return f"Covariance: {text}.{widened}" + (warning if self.capped else "")

    def report(self) -> Report:
        if self.status != Status.OK:
            return failure("Long-run covariance", self.status)
        return Report("Long-run covariance", [matrix_table(self.matrix, self.names, self.names), self.conventions])


def matrix_table(matrix: Array, rows: Sequence[str], columns: Sequence[str], corner: str = "") -> Table:
    """A matrix with its row and column names."""
    return Table([corner, *columns], [[name, *row] for name, row in zip(rows, np.asarray(matrix), strict=True)])


class Covariance(eqx.Module):
    """An estimator of the long-run covariance: ``HAC``, ``Robust`` or ``Clustered``."""

    center: eqx.AbstractVar[bool]

    @abc.abstractmethod
    def estimate(self, series: Series, names: tuple[str, ...], weights: RowWeights | None = None) -> LongRunCovariance:
        """The estimate for a (k, n) series, inside compiled code.

        ``weights`` says how many times each row counts. Zeros and ones that mark a window give the estimate on that
        slice alone, and the derivative in a weight at 1 is that row's influence.
        """

    def check_shape(self, rows: int, columns: int) -> None:
        """Refuse a series that these options do not fit."""

    def check_index(self, indexes: Sequence[Any]) -> None:
        """Refuse data whose pandas indexes these options do not fit."""

    def with_choices(self, choices: Any) -> Covariance:
        """This estimator with the discrete choices of an earlier estimate, or ``UNDECIDED``."""
        return self

    def held_at(self, estimate: LongRunCovariance) -> Covariance:
        """This estimator with the choices that it made for an estimate, so that it is smooth in the series."""
        return self

    def first_order(
        self, series: Series, names: tuple[str, ...], weights: RowWeights | None = None
    ) -> tuple[LongRunCovariance, Covariance]:
        """The estimate, and a cheap estimator with its first derivatives there, with any filter held still."""
        return self.estimate(series, names, weights), self

    def rough(self, rows: Scalar | float, columns: int) -> Covariance:
        """A cheap estimator of this kind that chooses nothing from the data, for a correction or a diagnostic."""
        return self

    def for_influences(self) -> Covariance:
        """This estimator for a series with other columns, such as the rows' influences on an estimate."""
        return self

    def quadratic_for(self, series: Array) -> Covariance:
        """The nearest estimator that is a fixed quadratic form, tuned to a (1, n) series."""
        return self

    def explain_singular(self, matrix: np.ndarray, names: Sequence[str]) -> str:
        """Why the estimate for this (n, k) matrix cannot be inverted."""
        return explain_redundant(matrix - matrix[0] if self.center else matrix, names, center=self.center)

    def deviations(self, series: Series, weights: RowWeights | None = None) -> Series:
        """The series less its weighted mean, if this estimator centres, and zero in the rows that have no weight."""
        sample = Rows(series.shape[1], weights)
        if not self.center:
            return sample.masked(series)
        # Shifting first makes a constant column exactly zero, not rounding error that would pass for data.
        shifted = sample.masked(series - series[:, sample.first, None])
        return sample.masked(shifted - sample.mean(shifted)[:, None])

    @property
    def centring(self) -> str:
        """Whether the means are subtracted, in words."""
        return "centred" if self.center else "not centred"


def explain_redundant(matrix: np.ndarray, names: Sequence[str], *, center: bool) -> str:
    """Name the columns of an (n, k) matrix that are constant or linearly dependent."""
    if flat := [name for name, column in zip(names, matrix.T, strict=True) if not column.any()]:
        return (
            f"Moments {listing(flat)} are redundant: they have the same value in every row. Drop them, or check "
            "that the sample holds the events that they describe."
        )
    deviations = matrix - matrix.mean(axis=0) if center else matrix
    if culprits := dependent_columns(deviations, names, 10 * SMALLEST_EIGENVALUE**0.5):
        return f"Moments {listing(culprits)} are redundant: one is a linear combination of the others. Drop one."
    return (
        "The long-run covariance is singular, though no moment is redundant within a period. Drop any moment that "
        "is a lag or a difference of others, or use a smaller bandwidth."
    )


def require_covariance(covariance: Any, rows: int, columns: int, indexes: Sequence[Any] = ()) -> None:
    """Refuse anything but a covariance object that fits a series of this shape, from data with these pandas indexes."""
    if not isinstance(covariance, Covariance):
        if isinstance(covariance, str):
            require_choice("covariance", covariance, ["HAC()", "Robust()", "Clustered(groups)"])
        found = f"an estimate, a {type(covariance).__name__}" if isinstance(covariance, Printable) else repr(covariance)
        raise TypeError(f"`covariance` must be dm.HAC(), dm.Robust() or dm.Clustered(groups), but is {found}.")
    # Through the class, because binding an Equinox method costs a tenth of a small call.
    type(covariance).check_shape(covariance, rows, columns)
    type(covariance).check_index(covariance, indexes)


class Robust(Covariance):
    """For rows that are uncorrelated, though perhaps heteroskedastic: S is the mean of the rows' outer products.

    Args:
        center: Whether to subtract the columns' means first.
    """

    center: bool = eqx.field(static=True)

    @suggests_keywords
    def __init__(self, center: bool = True) -> None:
        self.center = require_flag("center", center)

    def estimate(self, series: Series, names: tuple[str, ...], weights: RowWeights | None = None) -> LongRunCovariance:
        sample = Rows(series.shape[1], weights)
        deviations = self.deviations(series, weights)
        method = f"robust (uncorrelated rows), {self.centring}"
        return LongRunCovariance.of(
            sample.weighted(deviations) @ deviations.T / sample.count, method, names, df=sample.count - 1
        )
