"""Several economies measured on one annual data set."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
lazy import pandas

from darkmatter_jax.economies.economy import Economy
from darkmatter_jax.inputs.checks import suggests_keywords
from darkmatter_jax.measure.fragility import fragility
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.report import Printable, Report, Table
from darkmatter_jax.runtime.progress import progress_bar


def _row(result: Fragility) -> dict[str, Any]:
    assert result.s_test is not None
    assert result.monte_carlo_error is not None
    return {
        "dark_matter": float(result.dark_matter),
        "monte_carlo_error": float(result.monte_carlo_error),
        "carried_by": result.carried_by,
        "rejected": bool(result.s_test.rejects),
        "s_statistic": float(result.s_test.statistic),
        "statistics": result.s_test.df,
        "pvalue": float(result.s_test.pvalue),
    }


def _rounded(value: float, error: float) -> str:
    """To the first digit of the error."""
    return f"{value:,.{int(np.clip(-np.floor(np.log10(error + 1e-300)), 0, 4))}f}"


class Ranking(Printable):
    """The dark matter of several economies on the same data.

    Attributes:
        results: Each economy's fragility, in the order of ``labels``.
    """

    results: tuple[Fragility, ...]
    labels: tuple[str, ...] = eqx.field(static=True)

    def _scalar(self) -> Array:
        return self.results[0].status

    def rows(self) -> dict[str, dict[str, Any]]:
        """Each economy's row, from the most dark matter to the least."""
        rows = zip(self.labels, map(_row, jax.device_get(self.results)), strict=True)
        return dict(sorted(rows, key=lambda pair: -pair[1]["dark_matter"]))

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """The rows, each with all that its fragility holds, as plain numbers."""
        results = dict(zip(self.labels, self.results, strict=True))
        return {
            label: row | results[label].to_dict() | {"conventions": results[label].conventions}
            for label, row in self.rows().items()
        }

    def to_frame(self) -> pandas.DataFrame:
        """The rows as a pandas frame."""
        return pandas.DataFrame.from_dict(self.rows(), orient="index").rename_axis("economy")

    def report(self) -> Report:
        cells = []
        for label, row in self.rows().items():
            figures = (_rounded(row[name], row["monte_carlo_error"]) for name in ("dark_matter", "monte_carlo_error"))
            verdict = f"{'yes' if row['rejected'] else 'no'} (S = {row['s_statistic']:,.0f} on {row['statistics']})"
            cells.append([label, *figures, ", ".join(row["carried_by"]), verdict])
        table = Table(["economy", "dark matter", "Monte Carlo s.e.", "carried by", "rejected at 5%"], cells)
        meaning = (
            "With a dark matter of x, the fundamentals alone would need 1 + x times as many years to say what the "
            "model's prices claim to. The measure assumes that a model holds, so for a rejected one it describes the "
            "calibration and not the world. The figures depend strongly on the statistics chosen."
        )
        notes = [f"{label}: {result.conventions}" for label, result in zip(self.labels, self.results, strict=True)]
        return Report("Dark matter on annual data", [table, meaning, *notes])


@suggests_keywords
def compare(
    economies: Mapping[str, Economy],
    data: Any,
    statistics: Any = "standard",
    *,
    samples: int | None = None,
    key: Array | None = None,
) -> Ranking:
    """Measure each economy's ``annual_model`` at its calibration, on the same data and statistics.

    Args:
        economies: A dict from labels to economies with dividends.
        data: Annual data with the columns of ``us_annual()``.
        statistics, samples, key: As for ``annual_model``.

    Returns:
        A table of each economy's dark matter, the parameters that carry it, and whether the data reject it.

    Example:
        >>> economies = {"habit": dm.models.Habit(), "long-run risk": dm.models.LongRunRisk()}  # doctest: +SKIP
        >>> print(dm.models.compare(economies, dm.models.us_annual()))  # doctest: +SKIP
    """
    if not (isinstance(economies, Mapping) and economies and all(isinstance(e, Economy) for e in economies.values())):
        raise TypeError('`economies` must be a dict from labels to economies, such as {"habit": dm.models.Habit()}.')
    results = []
    with progress_bar(len(economies), "economies") as bar:
        for label, economy in economies.items():
            bar.set_description(str(label))
            model = economy.annual_model(statistics, samples=samples, key=key)
            results.append(fragility(model, economy.params, data))
            bar.update()
    return Ranking(tuple(results), tuple(map(str, economies)))
