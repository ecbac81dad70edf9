"""Several fits in one table."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
from jax import Array

from darkmatter_jax.estimators.fit import Fit
from darkmatter_jax.numerics.status import Status
from darkmatter_jax.report import Printable, Report, Table, number

if TYPE_CHECKING:
    import pandas


class Comparison(Printable):
    """Fits side by side: one column each, with standard errors in parentheses."""

    fits: tuple[Fit, ...]
    labels: tuple[str, ...] = eqx.field(static=True)

    def to_frame(self, level: float = 0.95) -> "pandas.DataFrame":
        """The fits' frames, joined under their labels."""
        import pandas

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
        notes = [f"{label}: {fit.title}. {fit.conventions}" for label, fit in zip(self.labels, self.fits, strict=True)]
        return Report("Estimates, with standard errors in parentheses", [Table(["", *self.labels], rows), *notes])


def _summary(fit: Fit) -> dict[str, Any]:
    if not fit.converged:
        return {"failed": Status(int(fit.status)).name}
    summary = {} if fit.log_likelihood is None else {"log-likelihood": f"{float(fit.log_likelihood):.2f}"}
    for test in fit.tests:
        if test.df:
            summary |= {test.name: f"{number(test.statistic)} on {test.df}", f"{test.name} p-value": test.pvalue}
    return summary


def side_by_side(fits: Mapping[str, Fit] | Sequence[Fit]) -> Comparison:
    """Put several fits in one table, which prints, renders in a notebook, and exports to LaTeX and pandas.

    Args:
        fits: A dict from column labels to fits, or a list of fits, which are then numbered.
    """
    labelled = fits if isinstance(fits, Mapping) else {f"({index})": fit for index, fit in enumerate(fits, 1)}
    if not labelled or not all(isinstance(fit, Fit) and not fit.status.ndim for fit in labelled.values()):
        raise TypeError("Give a dict or a list of single results of dm.gmm, dm.gel or dm.mle.")
    return Comparison(jax.device_get(tuple(labelled.values())), tuple(map(str, labelled)))
