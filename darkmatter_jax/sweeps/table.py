"""A Monte Carlo summary as papers print it: a row for each cell, and a column for each measure."""

import math
from collections.abc import Sequence
from typing import Any

lazy import pandas

from darkmatter_jax.inputs.checks import require, require_choice
from darkmatter_jax.report import Report, Table, number

# A summary ends with these, after the grid's columns. One whose name the grid has taken is marked, so go by position.
_COLUMNS = ["quantity", "measure", "estimate", "error", "count"]


def _entry(estimate: float, error: float) -> str:
    """An estimate and its error, both to the error's second digit."""
    if math.isnan(estimate):
        return ""
    if not 1e-9 < error < 1e9:
        return number(estimate) if math.isnan(error) else f"{number(estimate)} ({number(error)})"
    decimals = max(1 - math.floor(math.log10(error)), 0)
    return f"{estimate:.{decimals}f} ({error:.{decimals}f})"


def _shown(rows: pandas.DataFrame, quantities: Sequence[str] | None) -> Any:
    if quantities is None:
        is_mean = rows["measure"] == "mean"
        return rows[~is_mean] if {"bias", "rejection rate"} & set(rows["measure"]) else rows
    quantities = [quantities] if isinstance(quantities, str) else list(quantities)
    require(bool(quantities), "`quantities` is empty. Name at least one, or leave it out.")
    for quantity in quantities:
        require_choice("quantities", quantity, rows["quantity"].unique().tolist())
    return rows.set_index("quantity").loc[list(dict.fromkeys(quantities))].reset_index()


def paper_table(
    summary: pandas.DataFrame, cells: int, replications: int, level: float, quantities: Sequence[str] | None
) -> Report:
    """The table of a summary, whose rows run through the same measures in each cell."""
    points = summary.iloc[:: len(summary) // cells, : -len(_COLUMNS)]
    rows = _shown(summary.iloc[:, -len(_COLUMNS) :].set_axis(_COLUMNS, axis=1), quantities)
    columns = {name: list(points[name]) for name in points if cells == 1 or points[name].nunique(dropna=False) > 1}
    columns = columns or {"cell": list(range(cells))}
    headers = list(columns)
    entries = [
        [f"{value:.10g}" if isinstance(value, float) else str(value) for value in one] for one in columns.values()
    ]
    for (quantity, measure), found in rows.groupby(["quantity", "measure"], sort=False):
        headers.append(f"{quantity.replace('params.', '').removesuffix('.pvalue')} {measure}")
        entries.append(list(map(_entry, found["estimate"], found["error"], strict=True)))
    note = (
        f"Each cell has {replications:,} replications, and Monte Carlo standard errors are in parentheses. Intervals "
        f"have the level {100 * level:g}%, and tests the size {100 * (1 - level):g}%. A failed run counts only towards "
        "its failure rate."
    )
    return Report("Monte Carlo study", [Table(headers, list(zip(*entries, strict=True))), note])
