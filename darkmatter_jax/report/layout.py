"""Lay out a title, tables and notes as plain text, HTML or LaTeX."""

import html
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

lazy from tabulate import tabulate

from darkmatter_jax.report import latex
from darkmatter_jax.report.digits import number
from darkmatter_jax.status import Status

_WIDTH = 88


class Table(NamedTuple):
    """Rows that start with a label and go on with numbers."""

    headers: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def _cells(self) -> list[list[str]]:
        return [[str(label), *map(number, values)] for label, *values in self.rows]

    def render(self, style: str) -> str:
        cells = self._cells()
        alignment = ["left", *["right"] * (len(cells[0]) - 1)]
        return tabulate(cells, list(map(str, self.headers)), style, disable_numparse=True, colalign=alignment)

    def latex(self, symbols: latex.Symbols) -> str:
        return latex.tabular(list(map(str, self.headers)), self._cells(), symbols)


class Report(NamedTuple):
    """A title, followed by tables and paragraphs."""

    title: str
    parts: Sequence[Table | str]

    def text(self) -> str:
        parts = (part.render("simple") if isinstance(part, Table) else _wrap(part) for part in self.parts)
        return "\n\n".join([self.title, *parts])

    def html(self) -> str:
        parts = (part.render("html") if isinstance(part, Table) else _tag("p", part) for part in self.parts)
        return "\n".join([_tag("h4", self.title), *parts])

    def latex(self, notes: bool = True, symbols: latex.Symbols | None = None) -> str:
        if not isinstance(symbols, Mapping | None):
            raise TypeError(f"`symbols` must be a dict from names to LaTeX, but is a {type(symbols).__name__}.")
        symbols = {str(name): symbol for name, symbol in (symbols or {}).items()}
        # A result that is only a sentence, as a test or a failure is, must not vanish with the notes.
        shown = [part for part in self.parts if notes or isinstance(part, Table)] or self.parts
        return latex.joined(
            [part.latex(symbols) if isinstance(part, Table) else latex.paragraph(part, symbols) for part in shown]
        )


def _wrap(paragraph: str) -> str:
    return textwrap.fill(paragraph, _WIDTH, break_on_hyphens=False)


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(text)}</{name}>"


def failure(title: str, status: Any) -> Report:
    """What a lane that failed prints in place of its numbers."""
    code = Status(int(status))
    return Report(title, [f"No result ({code.name}). {code.explanation}"])
