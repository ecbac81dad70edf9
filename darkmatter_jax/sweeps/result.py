"""The results of a sweep, as arrays, as a tidy table and as Monte Carlo summaries."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from darkmatter_jax.inputs.arrays import row_labels
from darkmatter_jax.inputs.checks import listing, require_level
from darkmatter_jax.inputs.parameters import element_names
from darkmatter_jax.status import Status
from darkmatter_jax.sweeps.grid import Grid
from darkmatter_jax.sweeps.intervals import NO_INTERVALS, Intervals
from darkmatter_jax.sweeps.table import paper_table
from darkmatter_jax.sweeps.trees import named

if TYPE_CHECKING:
    import pandas


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep:
    """What a function returned in every cell and replication.

    Attributes:
        values: The function's pytree. Each array gains the grid's axes, in your order, and then the replications.
            If its structure differs between cells, as a fit's does with the sample size, this equals ``tidy``.
        tidy: The same as plain dicts and lists of arrays, with each result object reduced to its main fields.
        grid: The cells.
        replications: How many times each cell was run.
        intervals: What the fits' confidence intervals are made from.
    """

    values: Any
    tidy: Any
    grid: Grid
    replications: int
    intervals: Intervals = NO_INTERVALS

    def _columns(self, tree: Any) -> dict[str, np.ndarray]:
        """Each element of each array, with shape (cells, replications)."""
        columns, axes = {}, len(self.grid.shape) + 1
        for path, leaf in named(tree):
            flat = np.reshape(np.asarray(leaf), (self.grid.cells, leaf.shape[axes - 1], -1))
            _joined(
                columns,
                dict(zip(element_names(path or "value", leaf.shape[axes:]), np.moveaxis(flat, 2, 0), strict=True)),
            )
        return columns

    def _points(self, repeats: int) -> dict[str, np.ndarray]:
        points = self.grid.point(np.repeat(np.arange(self.grid.cells), repeats))
        return {
            element: column
            for name, values in points.items()
            for element, column in zip(
                element_names(name, values.shape[1:]), values.reshape(len(values), -1).T, strict=True
            )
        }

    def _statuses(self) -> dict[str, np.ndarray]:
        """The status of each result in the output, with shape (cells, replications), under its fields' prefix."""
        lanes = self.grid.cells, self.replications
        return {
            path.removesuffix("status"): codes.reshape(*lanes, -1).max(axis=2)
            for path, codes in named(self.tidy)
            if _is_status(path, codes)
        }

    def _first_failure(self) -> np.ndarray:
        none = np.zeros((self.grid.cells, self.replications), np.int32)
        return functools.reduce(
            lambda first, codes: np.where(first == Status.OK, codes, first), self._statuses().values(), none
        )

    def successes(self) -> dict[str, np.ndarray]:
        """Each number in the output, with shape (cells, replications), and NaN where its run failed."""
        statuses, overall, columns = self._statuses(), self._first_failure(), {}
        for name, column in self._columns(self.tidy).items():
            if not _is_status(name, column):
                # A number outside every result may derive from any of them, so it counts only if all succeeded.
                owner = max(filter(name.startswith, statuses), key=len, default=None)
                columns[name] = np.where((overall if owner is None else statuses[owner]) == Status.OK, column, np.nan)
        return columns

    @property
    def failures(self) -> dict[Status, int]:
        """How many runs failed, by the first status in their output that is not OK."""
        counts = np.bincount(self._first_failure().ravel()).tolist()
        return {Status(code): count for code, count in enumerate(counts) if code != Status.OK and count}

    def to_frame(self) -> "pandas.DataFrame":
        """One row for each cell and replication, and one column for each number."""
        import pandas

        table: dict[str, Any] = self._points(self.replications)
        table = _joined(table, {"replication": np.tile(np.arange(self.replications), self.grid.cells)})
        for name, column in self._columns(self.tidy).items():
            column = column.ravel()
            labels = [status.name for status in Status]
            table = _joined(
                table, {name: pandas.Categorical.from_codes(column, labels) if _is_status(name, column) else column}
            )
        return pandas.DataFrame(table)

    def _true_columns(self, truth: Any) -> dict[str, np.ndarray]:
        """Each true value, with shape (cells, 1)."""

        def at(cell: int) -> Any:
            values: Any = truth(self.grid.point(cell)) if callable(truth) else truth
            values = values if row_labels(values) is None else values.to_dict()
            return jax.tree.map(np.asarray, values, is_leaf=lambda node: isinstance(node, list | tuple))

        def stack(*leaves: np.ndarray) -> np.ndarray:
            return np.stack(leaves).reshape(*self.grid.shape, 1, *leaves[0].shape)

        return self._columns(jax.tree.map(stack, *map(at, range(self.grid.cells))))

    def _outcomes(self, truth: Any, level: float) -> Iterator[tuple[str, str, np.ndarray]]:
        """Each quantity and measure, with its (cells, replications) outcomes. NaN marks a lane that does not count."""
        columns, widths = self._columns(self.tidy), self._columns(self.intervals.half_widths(level))
        true = {} if truth is None else self._true_columns(truth)
        unused, successes = set(true), self.successes()
        for name, column in columns.items():
            if _is_status(name, column):
                yield from ((name, Status(code).name, column == code) for code in np.unique(column).tolist() if code)
                continue
            column = successes[name]
            yield name, "mean", column
            if re.search(r"(^|\.)pvalue(\[.*\])?$", name):
                yield name, "rejection rate", np.where(np.isnan(column), np.nan, column < 1 - level)
            if (match := _truth_for(name, true)) is None:
                continue
            unused.discard(match)
            yield name, "bias", (error := column - true[match])
            if name in widths:
                lacking = np.isnan(widths[name]) | np.isnan(column)
                yield name, "coverage", np.where(lacking, np.nan, np.abs(error) <= widths[name])
                if np.any(lacking & ~np.isnan(column)):
                    yield name, "no interval", np.where(np.isnan(column), np.nan, lacking)
        if unused:
            raise ValueError(f"`truth` names {listing(sorted(unused))}, but the results are {listing(columns)}.")

    def summary(self, truth: Any | Callable[[dict[str, Any]], Any] = None, level: float = 0.95) -> "pandas.DataFrame":
        """For each cell: means, failure rates and rejection rates; with ``truth``, bias and coverage too.

        Each row has a Monte Carlo standard ``error``, and the ``count`` of replications that it rests on. A failed
        fit counts towards its failure rate and nothing else.

        Args:
            truth: The true parameters, in the structure of a fit's ``params`` or of the function's output; or a
                function from a grid point to them.
            level: The intervals' coverage, and one less the tests' size.
        """
        import pandas

        tables = []
        for quantity, measure, outcomes in self._outcomes(truth, require_level(level)):
            lanes = pandas.DataFrame(outcomes.T, dtype=float)
            statistics = {"estimate": lanes.mean(), "error": lanes.sem(), "count": lanes.count()}
            tables.append(
                pandas.DataFrame(_joined(self._points(1), {"quantity": quantity, "measure": measure} | statistics))
            )
        return pandas.concat(tables).sort_index(kind="stable").reset_index(drop=True)

    def to_latex(
        self,
        truth: Any | Callable[[dict[str, Any]], Any] = None,
        level: float = 0.95,
        *,
        quantities: Sequence[str] | None = None,
        notes: bool = True,
    ) -> str:
        """The summary as a paper prints it, for a LaTeX ``table`` environment. No package is needed.

        Args:
            truth: As for ``summary``.
            level: As for ``summary``.
            quantities: The columns of ``to_frame()`` to show. By default, those that have a true value, the tests and
                the failures; or all, if nothing has a true value and there is no test.
            notes: Whether to add a note on the replications and the errors.

        Returns:
            A table with a row for each cell, and Monte Carlo errors in parentheses.
        """
        report = paper_table(self.summary(truth, level), self.grid.cells, self.replications, level, quantities)
        return report.latex(notes)

    def __repr__(self) -> str:
        failures = ", ".join(f"{count:,} {status.name}" for status, count in self.failures.items()) or "none"
        return (
            f"Sweep of {self.grid.cells:,} cells over {', '.join(self.grid.names)}, with {self.replications:,} "
            f"replications each. Failures: {failures}. See .values, .to_frame() and .summary()."
        )


def _is_status(name: str, values: np.ndarray) -> bool:
    if name.rpartition(".")[2] != "status" or values.dtype != np.int32:
        return False
    return bool(values.min() >= 0 and values.max() <= max(Status))


def _joined(table: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    """Add columns, marking any whose name is taken so that neither is lost."""
    for name, column in more.items():
        while name in table:
            name += "_"
        table[name] = column
    return table


def _truth_for(name: str, true: dict[str, np.ndarray]) -> str | None:
    """The true value that a column estimates: one of its own name, or that of a fit's parameter."""
    _, found, parameter = f".{name}".partition(".params")
    candidates = [name, parameter[1:] if parameter.startswith(".") else f"value{parameter}"] if found else [name]
    return next((candidate for candidate in candidates if candidate in true), None)
