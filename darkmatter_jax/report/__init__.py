"""How results are shown: as text, HTML, LaTeX and frames. Users' names stay text in all of them."""

from darkmatter_jax.report.digits import number, probability
from darkmatter_jax.report.layout import Report, Table, failure
from darkmatter_jax.report.printable import Printable

__all__ = ["Printable", "Report", "Table", "failure", "number", "probability"]
