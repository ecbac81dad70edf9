"""The results of a sweep, as arrays, as a tidy table and as Monte Carlo summaries."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
lazy import pandas

from darkmatter_jax.inputs.arrays import row_labels
from darkmatter_jax.inputs.checks import listing, require_level
from darkmatter_jax.report.columns import columns_of, frame_of, is_status, joined, named
from darkmatter_jax.status import Status
from darkmatter_jax.sweeps.grid import Grid
from darkmatter_jax.sweeps.intervals import NO_INTERVALS, Intervals
from darkmatter_jax.sweeps.table import paper_table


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
        columns = columns_of(tree, len(self.grid.shape) + 1)
        return {name: column.reshape(self.grid.cells, -1) for name, column in columns.items()}

    def _points(self, repeats: int) -> dict[str, Any]:
        return columns_of(self.grid.point(np.repeat(np.arange(self.grid.cells), repeats)), 1)

    def _statuses(self) -> dict[str, np.ndarray]:
        """The status of each result in the output, with shape (cells, replications), under its fields' prefix."""
        lanes = self.grid.cells, self.replications
        return {
            path.removesuffix("status"): codes.reshape(*lanes, -1).max(axis=2)
            for path, codes in named(self.tidy)
            if is_status(path, codes)
        }

    def _first_failure(self) -> np.ndarray:
        none = np.zeros((self.grid.cells, self.replications), np.int32)
        return functools.reduce(
            lambda first, codes: np.where(first == Status.OK, codes, first), self._statuses().values(), none
        )

    def successes(self) -> dict[str, np.ndarray]:
        """Each number in the output, with shape (cells, replications), and NaN where its run failed."""
        statuses = self._statuses()
        overall = self._first_failure()
        columns = {}
        for name, column in self._columns(self.tidy).items():
            if not is_status(name, column):
                # A number outside every result may derive from any of them, so it counts only if all succeeded.
                owner = max(filter(name.startswith, statuses), key=len, default=None)
                columns[name] = np.where((overall if owner is None else statuses[owner]) == Status.OK, column, np.nan)
        return columns

    @property
    def failures(self) -> dict[Status, int]:
        """How many runs failed, by the first status in their output that is not OK."""
        counts = np.bincount(self._first_failure().ravel()).tolist()
        return {Status(code): count for code, count in enumerate(counts) if code != Status.OK and count}

    def to_frame(self) -> pandas.DataFrame:
        """One row for each cell and replication, and one column for each number."""
        replication = np.tile(np.arange(self.replications), self.grid.cells)
        table = joined(self._points(self.replications), {"replication": replication})
        return frame_of(joined(table, columns_of(self.tidy, len(self.grid.shape) + 1)))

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
        columns = self._columns(self.tidy)
        widths = self._columns(self.intervals.half_widths(level))
        true = {} if truth is None else self._true_columns(truth)
        unused = set(true)
        successes = self.successes()
        for name, column in columns.items():
            if is_status(name, column):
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

    def summary(self, truth: Any | Callable[[dict[str, Any]], Any] = None, level: float = 0.95) -> pandas.DataFrame:
        """For each cell: means, failure rates and rejection rates; with ``truth``, bias and coverage too.

        Each row has a Monte Carlo standard ``error``, and the ``count`` of replications that it rests on. A failed
        fit counts towards its failure rate and nothing else.

        Args:
            truth: The true parameters, in the structure of a fit's ``params`` or of the function's output; or a
                function from a grid point to them.
            level: The intervals' coverage, and one less the tests' size.
        """
        tables = []
        for quantity, measure, outcomes in self._outcomes(truth, require_level(level)):
            lanes = pandas.DataFrame(outcomes.T, dtype=float)
            statistics = {"estimate": lanes.mean(), "error": lanes.sem(), "count": lanes.count()}
            tables.append(
                pandas.DataFrame(joined(self._points(1), {"quantity": quantity, "measure": measure} | statistics))
            )
        return pandas.concat(tables).sort_index(kind="stable").reset_index(drop=True)

    def to_latex(
        self,
        truth: Any | Callable[[dict[str, Any]], Any] = None,
        level: float = 0.95,
        *,
        quantities: Sequence[str] | None = None,
        notes: bool = True,
        symbols: Mapping[str, str] | None = None,
    ) -> str:
        """The summary as a paper prints it, for a LaTeX ``table`` environment. No package is needed.

        Args:
            truth: As for ``summary``.
            level: As for ``summary``.
            quantities: The columns of ``to_frame()`` to show. By default, those that have a true value, the tests and
                the failures; or all, if nothing has a true value and there is no test.
            notes: Whether to add a note on the replications and the errors.
            symbols: LaTeX to set in place of names, such as ``{"mu": "$\\mu$"}``.

        Returns:
            A table with a row for each cell, and Monte Carlo errors in parentheses.
        """
        report = paper_table(self.summary(truth, level), self.grid.cells, self.replications, level, quantities)
        return report.latex(notes, symbols)

    def __repr__(self) -> str:
        failures = ", ".join(f"{count:,} {status.name}" for status, count in self.failures.items()) or "none"
        return (
            f"Sweep of {self.grid.cells:,} cells over {', '.join(self.grid.names)}, with {self.replications:,} "
            f"replications each. Failures: {failures}. See .values, .to_frame() and .summary()."
        )


def _truth_for(name: str, true: dict[str, np.ndarray]) -> str | None:
    """The true value that a column estimates: one of its own name, or that of a fit's parameter."""
    _, found, parameter = f".{name}".partition(".params")
    candidates = [name, parameter[1:] if parameter.startswith(".") else f"value{parameter}"] if found else [name]
    return next((candidate for candidate in candidates if candidate in true), None)
