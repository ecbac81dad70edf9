"""A simulation summed into years, and its annual moments, to stand beside those of the data."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from darkmatter_jax.inputs.checks import listing, require, require_choice, require_count, require_key
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.report import Printable, Report, Table
from darkmatter_jax.runtime.afresh import traced_afresh
from darkmatter_jax.runtime.batching import chunk_size, map_in_chunks
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static

MONTHS = 12
SERIES = ("consumption_growth", "dividend_growth", "market_return", "risk_free_rate", "log_price_dividend")
_FEWEST_YEARS = 3
_YEARS = 1000
_STATISTICS = ("mean", "sd", "autocorrelation")
_BAND = (0.05, 0.95)


def _by_name(table: Array, series: tuple[str, ...] = SERIES) -> dict[str, dict[str, Array]]:
    return {
        name: {statistic: table[..., row, column] for column, statistic in enumerate(_STATISTICS)}
        for row, name in enumerate(series)
    }


class AnnualMoments(Printable):
    """The mean, standard deviation and first autocorrelation of annual series, in logs and not in percent.

    Each property is a dict such as ``moments.model["consumption_growth"]["sd"]``.

    Attributes:
        years: The length of each simulated sample.
        note: How the economy was solved.
    """

    main_fields = ("model", "monte_carlo_error")

    _samples: Array  # (samples, series, statistics)
    _observed: Array | None
    _observed_series: tuple[str, ...] = eqx.field(static=True)
    years: int = eqx.field(static=True)
    note: str = eqx.field(static=True)

    @property
    def model(self) -> dict[str, dict[str, Array]]:
        """The mean of each statistic over the simulated samples."""
        return _by_name(self._samples.mean(axis=-3))

    @property
    def monte_carlo_error(self) -> dict[str, dict[str, Array]]:
        """The standard error of ``model``."""
        return _by_name(self._samples.std(axis=-3, ddof=1) / self._samples.shape[-3] ** 0.5)

    @property
    def data(self) -> dict[str, dict[str, Array]]:
        """The same statistics of the series that were given."""
        return {} if self._observed is None else _by_name(self._observed, self._observed_series)

    def quantile(self, probability: float) -> dict[str, dict[str, Array]]:
        """A quantile of each statistic over the simulated samples."""
        require(0 <= probability <= 1, "`probability` must lie between 0 and 1.")
        xp: Any = np if isinstance(self._samples, np.ndarray) else jnp
        return _by_name(xp.quantile(self._samples, probability, axis=-3))

    def _scalar(self) -> Array:
        return self._samples[..., 0, 0, 0]

    def report(self) -> Report:
        columns = {"data": self.data} if self.data else {}
        columns |= {"model": self.model, "Monte Carlo s.e.": self.monte_carlo_error}
        columns |= {f"{probability:.0%}": self.quantile(probability) for probability in _BAND}
        rows = [
            [f"{name}: {statistic}", *(table[name][statistic] if name in table else "" for table in columns.values())]
            for name in SERIES
            for statistic in _STATISTICS
        ]
        note = (
            f"The model's figures are means and quantiles over {len(self._samples):,} samples of {self.years:,} years. "
            "Consumption and dividends are summed within each year, and the price is that at its end."
        )
        return Report("Annual moments", [Table(["", *columns], rows), f"{note} {self.note}".strip()])


@compiled
def _statistics(series: Array) -> Array:
    """From rows of years to rows of statistics."""
    deviations = series - series.mean(axis=1, keepdims=True)
    squares = jnp.sum(deviations**2, axis=1)
    autocorrelation = jnp.sum(deviations[:, 1:] * deviations[:, :-1], axis=1) / squares
    return jnp.stack([series.mean(axis=1), jnp.sqrt(squares / (series.shape[1] - 1)), autocorrelation], axis=1)


def _flow(growth: Float[Array, "years periods"]) -> tuple[Array, Array]:
    """The log growth of each year's total, and the log of that total over the flow of its last period."""
    later = np.tri(growth.shape[1], k=-1)
    total = jnp.log(jnp.exp(-growth @ later).sum(axis=1))
    return growth[1:].sum(axis=1) + jnp.diff(total), total[1:]


@compiled_with_static(1)
def _to_years(columns: dict[str, Array], periods: int) -> dict[str, Array]:
    by_year = {name: column.reshape(-1, periods) for name, column in columns.items()}
    dividend_growth, dividends = _flow(by_year["dividend_growth"])
    return {
        "consumption_growth": _flow(by_year["consumption_growth"])[0],
        "dividend_growth": dividend_growth,
        "market_return": by_year["market_return"][1:].sum(axis=1),
        "risk_free_rate": by_year["risk_free_rate"][1:].sum(axis=1),
        "log_price_dividend": by_year["log_price_dividend"][1:, -1] - dividends,
    }


def to_years(columns: Any, periods: int) -> dict[str, Array]:
    """The annual ``SERIES``, from columns of those names with ``periods`` rows a year. Year one is only a base."""
    missing = [name for name in SERIES if not isinstance(columns, Mapping) or name not in columns]
    require(not missing, f"Annual data need an economy with dividends, but `simulate` gives no {listing(missing)}.")
    rows = jnp.broadcast_arrays(*(jnp.asarray(columns[name], float) for name in SERIES))
    require(rows[0].ndim == 1, f"`simulate` must give one number a period for each of {listing(SERIES)}.")
    return _to_years(dict(zip(SERIES, rows, strict=True)), periods)


def annual_moments(
    simulate: Callable[[Array, int], Mapping[str, Array]],
    periods: int,
    key: Array,
    data: Any,
    years: int | None,
    samples: int,
    note: str,
) -> AnnualMoments:
    """The statistics of many samples of ``simulate(key, years)``, and of the data if there are any."""
    observed, names, rows = (None, (), _YEARS) if data is None else _observed_statistics(data)
    length = require_count("years", rows if years is None else years, _FEWEST_YEARS)
    keys = jax.random.split(require_key(key), require_count("samples", samples, 2))

    def statistics(key: Array) -> Array:
        sample = simulate(key, length)
        return _statistics(jnp.stack([sample[name] for name in SERIES]))

    chunk = chunk_size(8 * periods * length)
    simulated = traced_afresh(lambda: map_in_chunks(jax.checkpoint(statistics), keys, chunk))
    return AnnualMoments(simulated, observed, names, length, note)


def _observed_statistics(data: Any) -> tuple[Array, tuple[str, ...], int]:
    """The statistics of the user's annual columns, the names of those, and the number of years."""
    sample = Sample(data)
    positions = sample.assemble(range(len(sample.shapes)))
    require(isinstance(positions, Mapping) and bool(positions), f"`data` needs columns among {listing(SERIES)}.")
    if not (names := tuple(name for name in SERIES if name in positions)):
        require_choice("column", next(iter(positions)), SERIES)
    columns = [sample.load(positions[name]) for name in names]
    sample.require_finite(lambda *_: True)
    require(
        all(column.shape == (len(columns[0]),) for column in columns) and len(columns[0]) >= _FEWEST_YEARS,
        f"The columns of `data` must each have one number a year, for the same {_FEWEST_YEARS} or more years.",
    )
    return _statistics(jnp.stack(columns)), names, len(columns[0])
