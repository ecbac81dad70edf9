"""Several fits, or several measures of fragility, in one table."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
from jax import Array
lazy import pandas

from darkmatter_jax.estimators.fit import Fit
from darkmatter_jax.inference.fragility_interval import FragilityInterval, measure_in
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.report import Printable, Report, Table, number, probability
from darkmatter_jax.status import Status


def _notes(labels: Sequence[str], findings: Sequence[str], conventions: Sequence[str]) -> list[str]:
    """A note for each column, and one for the conventions that they all share."""
    sentences = [re.split(r"(?<=\.) (?=[A-Z])", text) for text in conventions]
    shared = [sentence for sentence in sentences[0] if all(sentence in own for own in sentences)]
    notes = []
    for label, finding, own in zip(labels, findings, sentences, strict=True):
        if text := " ".join([finding, *(sentence for sentence in own if sentence not in shared)]).strip():
            notes.append(f"{label}: {text}")
    return [*notes, " ".join(shared)] if any(shared) else notes


class Comparison(Printable):
    """Fits side by side: one column each, with standard errors in parentheses."""

    fits: tuple[Fit, ...]
    labels: tuple[str, ...] = eqx.field(static=True)

    def to_frame(self, level: float = 0.95) -> pandas.DataFrame:
        """The fits' frames, joined under their labels."""
        return pandas.concat([fit.to_frame(level) for fit in self.fits], axis=1, keys=self.labels)

    def _scalar(self) -> Array:
        return self.fits[0].status

    def report(self) -> Report:
        tables = [fit.rows() if fit.converged else {} for fit in self.fits]
        rows: list[list[Any]] = []
        for name in dict.fromkeys(name for table in tables for name in table):
            cells = [table.get(name) for table in tables]
            rows.append([name, *(number(cell[0], cell[1]) if cell else "" for cell in cells)])
            rows.append(["", *(f"({cell[-1] or number(cell[1])})" if cell else "" for cell in cells)])

        summaries = [_summary(fit) for fit in self.fits]
        labels = dict.fromkeys(label for summary in summaries for label in summary)
        rows += [[label, *(summary.get(label, "") for summary in summaries)] for label in labels]
        cautions = [" ".join(fit.cautions()) if fit.converged else "" for fit in self.fits]
        notes = _notes(self.labels, cautions, [f"{fit.title}. {fit.conventions}" for fit in self.fits])
        return Report("Estimates, with standard errors in parentheses", [Table(["", *self.labels], rows), *notes])


def _summary(fit: Fit) -> dict[str, Any]:
    if not fit.converged:
        return {"failed": Status(int(fit.status)).name}
    summary = {} if fit.log_likelihood is None else {"log-likelihood": f"{float(fit.log_likelihood):.2f}"}
    for test in fit.tests:
        if test.df:
            summary[f"{test.name} [degrees of freedom]"] = f"{number(test.statistic)} [{test.df}]"
            summary[f"{test.name} p-value"] = probability(test.pvalue)
    # A row of the table, since the notes may be left out.
    return summary | ({"weakly identified": ", ".join(fit.weak)} if fit.weak else {})


class FragilityComparison(Printable):
    """Measures of fragility side by side: one column each."""

    results: tuple[Fragility | FragilityInterval, ...]
    labels: tuple[str, ...] = eqx.field(static=True)

    def _rows(self) -> dict[str, list[Any]]:
        columns = [_measures(result) for result in self.results]
        names = dict.fromkeys(name for column in columns for name in column)
        return {name: [column.get(name, math.nan) for column in columns] for name in sorted(names, key=_place)}

    def to_frame(self) -> pandas.DataFrame:
        """The table as a pandas frame, with NaN where a column lacks a row."""
        return pandas.DataFrame.from_dict(self._rows(), orient="index", columns=list(self.labels))

    def _scalar(self) -> Array:
        return self.results[0].status

    def report(self) -> Report:
        rows = []
        for name, row in self._rows().items():
            show = probability if name.endswith(" test p-value") else number
            label = re.sub("^interval,", "worst case,", name)
            rows.append([label, *("" if math.isnan(value) else show(value) for value in row)])
        findings, conventions = [], []
        for result in self.results:
            measured, status = measure_in(result), Status(int(result.status))
            findings.append(measured.validity() if status == Status.OK else status.explanation)
            conventions.append(measured.conventions if status == Status.OK else "")
        notes = _notes(self.labels, findings, conventions)
        return Report("Fragility", [Table(["", *self.labels], rows), *notes])


def _place(row: str) -> int:
    """Where a row goes, so that one which only a later column has still joins its kind."""
    kinds = ("dark matter", "worst case", "Monte Carlo", "interval", "total", "fragility of", "S test", "J test")
    return next(place for place, kind in enumerate(kinds) if row.startswith(kind))


def _measures(result: Fragility | FragilityInterval) -> dict[str, float]:
    measured = measure_in(result)
    rows = {"dark matter": measured.dark_matter, "worst case": measured.worst_case, "total": measured.total}
    if measured.simulated and measured.monte_carlo_error is not None:
        rows["Monte Carlo s.e. of both"] = measured.monte_carlo_error
    if isinstance(result, FragilityInterval):
        rows |= {f"interval, {100 * float(result.level):g}% {end}": getattr(result, end) for end in ("low", "high")}
    rows |= {
        f"fragility of {name}": value for name, value in zip(measured.names, measured.flat_by_parameter, strict=True)
    }
    if measured.s_test is not None and math.isfinite(measured.s_test.covariance_df):
        rows |= {f"{test.name} test p-value": test.pvalue for test in measured.tests}
    return {name: float(value) for name, value in rows.items()}


def side_by_side(fits: Mapping[str, Any] | Sequence[Any]) -> Comparison | FragilityComparison:
    """Put several results in one table, which prints, renders in a notebook, and exports to LaTeX and pandas.

    Args:
        fits: A dict from column labels to results, or a list of results, which are then numbered. They are all
            fits, or all results of ``fragility`` and ``fragility_interval``.

    Returns:
        A table with one column for each result.

    Example:
        >>> results = {"calm": dm.fragility_from_information(1.0, 2.0), "wild": dm.fragility_from_information(1.0, 9.0)}
        >>> list(dm.side_by_side(results).to_frame())
        ['calm', 'wild']
    """
    labelled = fits if isinstance(fits, Mapping) else {f"({index})": fit for index, fit in enumerate(fits, 1)}
    for table, kinds in ((Comparison, Fit), (FragilityComparison, Fragility | FragilityInterval)):
        if labelled and all(isinstance(result, kinds) and not result.status.ndim for result in labelled.values()):
            return table(jax.device_get(tuple(labelled.values())), tuple(map(str, labelled)))
    raise TypeError(
        "Give a dict or a list of single results of dm.gmm, dm.gel or dm.mle; or of dm.fragility and "
        "dm.fragility_interval."
    )
