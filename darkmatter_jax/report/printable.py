"""What every result can do: print, and become a LaTeX table or a frame, alone or as a batch."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
lazy import pandas

from darkmatter_jax.report.columns import columns_of, frame_of, summary_of
from darkmatter_jax.report.digits import rounded_for_print
from darkmatter_jax.report.latex import Symbols
from darkmatter_jax.report.layout import Report
from darkmatter_jax.status import is_traced


def _for_a_batch_too(to_frame: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(to_frame)
    def of_either(self: Printable, *arguments: Any, **options: Any) -> Any:
        return (Printable.to_frame if self.batch_shape else to_frame)(self, *arguments, **options)

    return of_either


class Printable(eqx.Module):
    """A result that prints as a report. A batch of results prints as a summary, and a traced one as its fields."""

    main_fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        # A subclass lays out one result. Every batch has the same layout, so none needs to think of it.
        super().__init_subclass__(**options)
        if "to_frame" in vars(cls):
            cls.to_frame = _for_a_batch_too(vars(cls)["to_frame"])

    def report(self) -> Report:
        """The tables and notes that ``print`` shows."""
        raise NotImplementedError

    def tidy(self) -> dict[str, Any]:
        """The main fields, which become the columns of a batch's or a sweep's frame."""
        names = self.main_fields or [field.name for field in dataclasses.fields(self) if field.name[0] != "_"]
        return {name: value for name in names if not isinstance(value := getattr(self, name), str | int | tuple)}

    def interval_laws(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The scale and the degrees of freedom of each Student interval, laid out like the estimates in ``tidy``."""
        return {}, {}

    def _scalar(self) -> Any:
        """A field that has no axes unless the result is a batch."""
        return getattr(self, "status")  # noqa: B009

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes that ``vmap``, a sweep or a batched call added. One result has none."""
        return np.shape(self._scalar())

    def to_frame(self) -> pandas.DataFrame:
        """A pandas frame with a column for each main number, and a row for each result of a batch."""
        shape = self.batch_shape
        index = pandas.MultiIndex.from_product(list(map(range, shape))) if len(shape) > 1 else None
        return frame_of(columns_of(jax.device_get(self), len(shape)), index)

    def to_latex(
        self,
        *,
        notes: bool = True,
        symbols: Symbols | None = None,
        digits: int | None = None,
        decimals: int | None = None,
    ) -> str:
        r"""The report as LaTeX for a ``table`` environment. It uses booktabs if that is loaded, and needs no package.

        Args:
            notes: Whether to add the tests and conventions below the tables.
            symbols: The LaTeX that stands for each name, such as ``{"rho": r"$\rho$"}``. Other names stay text.
            digits: How many significant digits to show. The default is four, or more for a precise estimate.
            decimals: How many decimal places to show, in place of ``digits``.

        Returns:
            One ``tabular`` for each table of the report.

        Example:
            >>> result = dm.fragility_from_information(1.0, 26.0, names=["gamma"])
            >>> r"$\gamma$" in result.to_latex(symbols={"gamma": r"$\gamma$"}, digits=3)
            True
        """
        if self.batch_shape:
            raise ValueError("This is a batch of results. Select one with jax.tree.map(lambda leaf: leaf[i], results).")
        with rounded_for_print(digits, decimals):
            return self._shown().latex(notes, symbols)

    def _shown(self) -> Report:
        # On the host, laying out the numbers compiles nothing.
        result = jax.device_get(self)
        if not (shape := result.batch_shape):
            return result.report()
        title = f"{type(self).__name__}: a batch of {' × '.join(f'{length:,}' for length in shape)}"
        advice = "See to_frame() for them all, or select one with jax.tree.map(lambda leaf: leaf[i], results)."
        return Report(title, [*summary_of(columns_of(result, len(shape)), math.prod(shape)), advice])

    def _has_numbers(self) -> bool:
        """Whether this is neither traced, nor a tree of shapes or axes in a result's form."""
        leaves = jax.tree.leaves(self)
        return not is_traced(leaves) and any(isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in leaves)

    def __repr__(self) -> str:
        return self._shown().text() if self._has_numbers() else eqx.tree_pformat(self)

    def _repr_html_(self) -> str | None:
        return self._shown().html() if self._has_numbers() else None
