"""The covariance of rows that are serially correlated."""

import copy
import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.covariance.bandwidth import RULES
from darkmatter_jax.covariance.base import Covariance, LongRunCovariance
from darkmatter_jax.covariance.first_order import FirstOrder
from darkmatter_jax.covariance.horizon import Band, flat_band
from darkmatter_jax.covariance.kernels import KERNELS, MOST_DIRECT_LAGS, by_lags, smoothed
from darkmatter_jax.covariance.prewhitening import NONE, Filter, fit_filter, no_filter, refit_filter
from darkmatter_jax.covariance.rows import Rows
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, require_choice, require_flag, suggests_keywords
from darkmatter_jax.shapes import RowWeights, Scalar, Series
from darkmatter_jax.status import Status, is_traced

_FEWEST_ROWS_FOR_A_RULE = 5


def _is_bandwidth(value: Any) -> Any:
    return (value > 0) & (value < np.inf)


def _are_weights(values: Any) -> Any:
    return ((values >= 0) & (values < np.inf)).all() & (values > 0).any()


class HAC(Covariance):
    """For serially correlated rows: a kernel-weighted sum of autocovariances, usually after prewhitening.

    Args:
        kernel: ``"quadratic-spectral"``, ``"bartlett"`` or ``"parzen"``. The default is the first, or Bartlett
            when ``lags`` is given.
        bandwidth: ``"andrews"`` (the default), ``"newey-west"``, or a positive number, which is never rounded.
        lags: In place of ``bandwidth``, the last lag with any weight. ``HAC(lags=L)`` is Newey-West with L lags.
        prewhiten: True for a full VAR(1) filter, False for none, or ``"bic"`` to let BIC choose among none, a
            diagonal one and a full one. The default is ``"bic"`` with an automatic bandwidth and False otherwise.
            With ``"bic"``, an automatic bandwidth is also widened for a slow component or overlapping sums.
        center: Whether to subtract the columns' means first.
        column_weights: The weight of each raw column in an automatic bandwidth. By default the columns are
            standardised instead, so that units do not matter.
    """

    kernel: str = eqx.field(static=True)
    rule: str | None = eqx.field(static=True)
    bandwidth: Any
    prewhiten: bool | str = eqx.field(static=True)
    center: bool = eqx.field(static=True)
    column_weights: Any
    _direct_lags: int | None = eqx.field(static=True, default=None, repr=False)
    _choices: Any = eqx.field(default=None, repr=False)
    _held: LongRunCovariance | None = eqx.field(default=None, repr=False)

    @suggests_keywords
    def __init__(
        self,
        kernel: str | None = None,
        bandwidth: Any = None,
        *,
        lags: Any = None,
        prewhiten: bool | str | None = None,
        center: bool = True,
        column_weights: Any = None,
    ) -> None:
        self.kernel = kernel if kernel is not None else "quadratic-spectral" if lags is None else "bartlett"
        require_choice("kernel", self.kernel, KERNELS)
        if lags is not None:
            if bandwidth is not None or self.kernel == "quadratic-spectral":
                raise ValueError("Give `lags` with the Bartlett or Parzen kernel, or give `bandwidth`, but not both.")
            bandwidth = as_real(lags, "`lags`") + 1
            require((bandwidth >= 1) & (bandwidth % 1 == 0), f"`lags` must be a whole number from 0, but is {lags}.")

        if bandwidth is None or isinstance(bandwidth, str):
            self.rule, self.bandwidth = "andrews" if bandwidth is None else bandwidth, None
            require_choice("bandwidth", self.rule, RULES)
        else:
            self.rule, self.bandwidth = None, as_real(bandwidth, "`bandwidth`")
            valid = self.bandwidth.ndim == 0 and _is_bandwidth(self.bandwidth)
            require(valid, f"`bandwidth` must be one positive number or the name of a rule, but is {bandwidth}.")
            if self.kernel != "quadratic-spectral" and not is_traced(valid) and self.bandwidth <= MOST_DIRECT_LAGS + 1:
                # Rounded up, so that nearby bandwidths share one compilation.
                self._direct_lags = 4 * max(math.ceil((self.bandwidth - 1) / 4), 1)

        if prewhiten is None:
            prewhiten = False if self.rule is None else "bic"
        require_choice("prewhiten option", prewhiten, ("bic", True, False))
        self.prewhiten = "bic" if prewhiten == "bic" else bool(prewhiten)
        self.center = require_flag("center", center)

        self.column_weights = None if column_weights is None else as_real(column_weights, "`column_weights`")
        if self.column_weights is not None:
            require(self.rule is not None, "`column_weights` only affect an automatic bandwidth. Drop one of the two.")
            require(_are_weights(self.column_weights), "`column_weights` must be finite, not negative, and not all 0.")

    def _fewest_rows(self, columns: int) -> int:
        return max(_FEWEST_ROWS_FOR_A_RULE if self.rule else 2, 2 * columns + 1 if self.prewhiten is True else 0)

    def check_shape(self, rows: int, columns: int) -> None:
        if self.column_weights is not None and self.column_weights.shape != (columns,):
            raise ValueError(f"`column_weights` has shape {self.column_weights.shape}. Give one for each of {columns}.")
        if rows < (least := self._fewest_rows(columns)):
            raise ValueError(
                f"{rows} rows are too few to fit this HAC estimator to {columns} moments; it needs {least}. Use more "
                "data, a fixed bandwidth with prewhiten=False, or dm.Robust()."
            )

    def _with(self, **changes: Any) -> HAC:
        """A copy, made without the checks that only a user's options need."""
        changed = copy.copy(self)
        for name, value in changes.items():
            object.__setattr__(changed, name, value)
        return changed

    def with_choices(self, choices: Any) -> HAC:
        return self._with(_choices=choices)

    def held_at(self, estimate: LongRunCovariance) -> HAC:
        return self._with(_held=estimate, _choices=None)

    def for_influences(self) -> HAC:
        return self._with(column_weights=None, _choices=None, _held=None)

    def quadratic_for(self, series: Series) -> HAC:
        plain = self.for_influences()._with(prewhiten=False)
        if self.prewhiten:
            # A bandwidth meant for prewhitened residuals would be too short.
            plain = plain._with(rule=self.rule or "andrews")
        return plain.held_at(plain.estimate(series, ()))

    def filtered(self, series: Series, weights: RowWeights | None = None) -> tuple[Filter, Array]:
        """The filter fitted to the standardised deviations of a (k, n) series, and the scale of each column."""
        size, rows = series.shape
        sample = Rows(rows, weights)
        deviations = self.deviations(series, weights)
        scales = jnp.ones(size)
        if self.prewhiten or self.rule:
            # No result depends on the scales, so no derivative need pass through them.
            squares = lax.stop_gradient(sample.mean(deviations**2))
            scales = jnp.sqrt(jnp.where(squares > 0, squares, 1))
        standard = deviations / scales[:, None]
        if not self.prewhiten:
            return no_filter(standard, sample), scales
        if (held := self._held) is not None:
            matrix = held.filter * scales / scales[:, None]
            return refit_filter(standard, sample, matrix, held.prewhitening, held.capped, held.definite), scales
        chosen = None if self._choices is None else self._choices[0]
        return fit_filter(standard, sample, choose=self.prewhiten == "bic", chosen=chosen), scales

    def _band(self, residuals: Series, sample: Rows, bandwidth: Scalar) -> Band:
        """The flat band, if it calls for more than a rule's bandwidth, or the band that was chosen earlier."""
        # The series is standardised, so the residuals' variance is the filter's gain.
        band = flat_band(residuals, sample, gain=jnp.sum(residuals**2, axis=1).max() / sample.count)
        wider = band.frequencies * KERNELS[self.kernel].width * bandwidth < sample.span
        frequencies = band.frequencies * wider
        if self._choices is None:
            return Band(frequencies, band.overlapping & wider)
        form, earlier = self._choices
        return Band(jnp.where(earlier < 0, frequencies, earlier), band.overlapping & wider & (form < 0))

    def estimate(self, series: Series, names: tuple[str, ...], weights: RowWeights | None = None) -> LongRunCovariance:
        return self.first_order(series, names, weights)[0]

    def rough(self, rows: Scalar | float, columns: int) -> Covariance:
        if self.rule is None and not self.prewhiten:
            return self
        return HAC("bartlett", jnp.clip(rows / (2 * columns + 1), 1, rows**0.5), center=self.center)

    def first_order(
        self, series: Series, names: tuple[str, ...], weights: RowWeights | None = None
    ) -> tuple[LongRunCovariance, Covariance]:
        size, rows = series.shape
        sample = Rows(rows, weights)
        kernel = KERNELS[self.kernel]
        fitted, scales = self.filtered(series, weights)
        residuals = fitted.recoloured() if self.prewhiten else fitted.residuals

        band = 0
        kept = True
        if self._held is not None:
            bandwidth = self._held.bandwidth
            band = self._held.flat_band
            valid = self._held.status != Status.INVALID_INPUT
        elif self.rule is None:
            bandwidth = self.bandwidth
            valid = _is_bandwidth(bandwidth)
        else:
            columns = fitted.residuals if self.column_weights is None else fitted.residuals * scales[:, None]
            bandwidth = RULES[self.rule](columns, self.column_weights, jnp.int32(fitted.form != NONE), kernel, sample)
            valid = self.column_weights is None or _are_weights(self.column_weights)
            if self.prewhiten == "bic":
                band, overlapping = self._band(residuals, sample, bandwidth)
                bandwidth = jnp.where(band > 0, sample.span / (kernel.width * jnp.maximum(band, 1)), bandwidth)
                kept = ~overlapping
                residuals = jnp.where(kept, residuals, fitted.series)

        most = self._direct_lags if self.rule is None else None
        lags = jnp.arange(rows if most is None else min(most + 1, rows))
        window = kernel.weight(lags / bandwidth)
        window = window if weights is None else jnp.where(lags < sample.span, window, 0)
        neighbours = smoothed(residuals, window)
        total = neighbours @ residuals.T if most is None else by_lags(residuals, window)
        valid &= most is None or bandwidth <= most + 1
        # Centring removes the lowest frequency, which is much of a narrow band.
        lost = (self.center & (band > 0)) * (2 * window.sum() - 1) / sample.span
        estimate = LongRunCovariance.of(
            total * jnp.outer(scales, scales) / (sample.count * (1 - lost)),
            self._method,
            names,
            df=sample.count / (2 * window @ window - 1),
            bandwidth=bandwidth,
            prewhitening=jnp.where(kept, fitted.form, NONE),
            filter=kept * fitted.matrix * scales[:, None] / scales,
            flat_band=band,
            capped=kept & fitted.capped,
            definite=fitted.definite,
            valid=valid & (weights is None or sample.span >= self._fewest_rows(size)),
            fitted=self.prewhiten == "bic" or fitted.definite | ~jnp.isfinite(series).all(),
        )
        return estimate, FirstOrder(
            known=estimate, neighbours=neighbours * scales[:, None] / (1 - lost), count=sample.count, center=self.center
        )

    @property
    def _method(self) -> str:
        rule = f" ({self.rule.title()})" if self.rule else ""
        choice = " (chosen by BIC)" if self.prewhiten == "bic" else ""
        return (
            f"HAC, {self.kernel} kernel, bandwidth {{bandwidth}}{rule}, {{prewhitening}} prewhitening{choice}, "
            f"{self.centring}"
        )
