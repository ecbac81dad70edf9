"""A simulation summed into years, and its annual moments, to stand beside those of the data."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from darkmatter_jax.economies.annual_statistics import autocorrelation, deviation
from darkmatter_jax.inference.statistics_table import StatisticsTable
from darkmatter_jax.inputs.checks import listing, require, require_choice, require_count, require_key
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.report import Printable, Report
from darkmatter_jax.runtime.afresh import traced_afresh
from darkmatter_jax.runtime.batching import chunk_size, map_in_chunks
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static

MONTHS = 12
SERIES = ("consumption_growth", "dividend_growth", "market_return", "risk_free_rate", "log_price_dividend")
_FEWEST_YEARS = 3
_YEARS = 1000
_STATISTICS = {"mean": jnp.mean, "sd": deviation, "autocorrelation": autocorrelation}


def _by_series(flat: Mapping[str, Array], series: tuple[str, ...] = SERIES) -> dict[str, dict[str, Array]]:
    return {name: {statistic: flat[f"{name}: {statistic}"] for statistic in _STATISTICS} for name in series}


class AnnualMoments(Printable):
    """The mean, standard deviation and first autocorrelation of annual series, in logs and not in percent.

    Each property is a dict such as ``moments.model["consumption_growth"]["sd"]``.

    Attributes:
        table: The same numbers as a ``StatisticsTable``.
    """

    main_fields = ("model", "monte_carlo_error")

    table: StatisticsTable
    _observed_series: tuple[str, ...] = eqx.field(static=True)

    @property
    def years(self) -> int:
        """The length of each simulated sample."""
        return self.table.rows

    @property
    def model(self) -> dict[str, dict[str, Array]]:
        """The mean of each statistic over the simulated samples."""
        return _by_series(self.table.mean)

    @property
    def monte_carlo_error(self) -> dict[str, dict[str, Array]]:
        """The standard error of ``model``."""
        return _by_series(self.table.monte_carlo_error)

    @property
    def data(self) -> dict[str, dict[str, Array]]:
        """The same statistics of the series that were given."""
        return _by_series(self.table.data, self._observed_series)

    def quantile(self, probability: float) -> dict[str, dict[str, Array]]:
        """A quantile of each statistic over the simulated samples."""
        return _by_series(self.table.quantile(probability))

    def _scalar(self) -> Array:
        return self.table.status

    def report(self) -> Report:
        return self.table.report()._replace(title="Annual moments")


@compiled
def _statistics(columns: dict[str, Array]) -> dict[str, Array]:
    return {
        f"{name}: {statistic}": function(column)
        for name, column in columns.items()
        for statistic, function in _STATISTICS.items()
    }


def _total(values: Float[Array, "years periods"]) -> Array:
    """Each year's sum. As a product, it runs several times as fast on a CPU."""
    return values @ np.ones(values.shape[1])


def _flow(growth: Float[Array, "years periods"]) -> tuple[Array, Array]:
    """The log growth of each year's total, and the log of that total over the flow of its last period."""
    later = np.tri(growth.shape[1], k=-1)
    total = jnp.log(_total(jnp.exp(growth @ -later)))
    return _total(growth)[1:] + jnp.diff(total), total[1:]


@compiled_with_static(1)
def _to_years(columns: dict[str, Array], periods: int) -> dict[str, Array]:
    by_year = {name: column.reshape(-1, periods) for name, column in columns.items()}
    dividend_growth, dividends = _flow(by_year["dividend_growth"])
    return {
        "consumption_growth": _flow(by_year["consumption_growth"])[0],
        "dividend_growth": dividend_growth,
        "market_return": _total(by_year["market_return"])[1:],
        "risk_free_rate": _total(by_year["risk_free_rate"])[1:],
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
    key: Array,
    data: Any,
    years: int | None,
    samples: int,
    note: str,
) -> AnnualMoments:
    """The statistics of many samples of ``simulate(key, years)``, and of the data if there are any."""
    columns = {} if data is None else _columns(data)
    rows = max(map(len, columns.values()), default=_YEARS)
    length = require_count("years", rows if years is None else years, _FEWEST_YEARS)
    keys = jax.random.split(require_key(key), require_count("samples", samples, 2))
    names = tuple(f"{name}: {statistic}" for name in SERIES for statistic in _STATISTICS)

    def statistics(key: Array) -> Array:
        found = _statistics(dict(simulate(key, length)))
        return jnp.stack([found[name] for name in names])

    simulated = traced_afresh(lambda: map_in_chunks(jax.checkpoint(statistics), keys, chunk_size(8 * MONTHS * length)))
    note = f"Consumption and dividends are summed within each year, and the price is that at its end. {note}"
    return AnnualMoments(StatisticsTable.of(simulated, names, length, _statistics(columns), note), tuple(columns))


def _columns(data: Any) -> dict[str, Array]:
    """The user's annual columns."""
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
    return dict(zip(names, columns, strict=True))
