"""Lay out a title, tables and notes as plain text, HTML or LaTeX. Users' names stay text in all three."""

import dataclasses
import html
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax

from darkmatter_jax.status import Status, is_traced

_WIDTH = 88
# A bracket or star that opens a row would be read as an option of the line break before it.
_LATEX = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {character: "{" + character + "}" for character in "[*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " "}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


class Table(NamedTuple):
    """Rows that start with a label and go on with numbers."""

    headers: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def render(self, style: str, escape: Callable[[str], str] = str) -> str:
        from tabulate import tabulate  # slow to import, and only printing needs it

        cells = [[escape(str(label)), *(escape(number(value)) for value in values)] for label, *values in self.rows]
        alignment = ["left", *["right"] * (len(cells[0]) - 1)]
        return tabulate(
            cells, [escape(str(header)) for header in self.headers], style, disable_numparse=True, colalign=alignment
        )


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

    def latex(self, notes: bool = True) -> str:
        parts = (
            part.render("latex_raw", _escape) if isinstance(part, Table) else f"{{\\footnotesize {_escape(part)}\\par}}"
            for part in self.parts
            if notes or isinstance(part, Table)
        )
        return "\n\n".join(parts)


def _escape(text: str) -> str:
    return text.translate(_LATEX)


def _wrap(paragraph: str) -> str:
    return textwrap.fill(paragraph, _WIDTH, break_on_hyphens=False)


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(text)}</{name}>"


def number(value: Any, error: Any = 0.0) -> str:
    """Four significant digits, or as many as show two of the standard ``error``. Text is kept as it is."""
    if isinstance(value, str):
        return value
    value, digits = float(value), 4
    if 0 < error < abs(value) < math.inf:
        digits = min(max(math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 2, 4), 15)
    if 1e3 <= abs(value) < 1e9:
        return f"{value:,.{max(digits - len(str(int(abs(value)))), 0)}f}"
    return f"{value:.{digits}g}"


def failure(title: str, status: Any) -> Report:
    """What a lane that failed prints in place of its numbers."""
    code = Status(int(status))
    return Report(title, [f"No result ({code.name}). {code.explanation}"])


class Printable(eqx.Module):
    """A result that prints as a report. A batch of results, or a traced one, prints as its fields."""

    main_fields: ClassVar[tuple[str, ...]] = ()

    def report(self) -> Report:
        """The tables and notes that ``print`` shows."""
        raise NotImplementedError

    def tidy(self) -> dict[str, Any]:
        """The main fields, which become the columns of a sweep's table."""
        names = self.main_fields or [field.name for field in dataclasses.fields(self) if field.name[0] != "_"]
        return {name: value for name in names if not isinstance(value := getattr(self, name), str | int | tuple)}

    def interval_laws(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The scale and the degrees of freedom of each Student interval, laid out like the estimates in ``tidy``."""
        return {}, {}

    def to_latex(self, *, notes: bool = True) -> str:
        """The report's tables, and its ``notes``, as LaTeX for a ``table`` environment. No package is needed."""
        if not self._is_single():
            raise ValueError("This is a batch of results. Select one with jax.tree.map(lambda leaf: leaf[i], results).")
        return jax.device_get(self).report().latex(notes)

    def _scalar(self) -> Any:
        """A field that has no axes unless the result is a batch."""
        return getattr(self, "status")  # noqa: B009

    def _is_single(self) -> bool:
        return not is_traced(self) and getattr(self._scalar(), "shape", None) == ()

    def __repr__(self) -> str:
        # On the host, laying out the numbers compiles nothing.
        return jax.device_get(self).report().text() if self._is_single() else eqx.tree_pformat(self)

    def _repr_html_(self) -> str | None:
        return jax.device_get(self).report().html() if self._is_single() else None
