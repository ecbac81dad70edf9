"""Each statistic in the data, beside its distribution in samples simulated from a model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
lazy import pandas

from darkmatter_jax.inputs.checks import listing, require, require_count, suggests_keywords
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.moments.roles import assign_roles
from darkmatter_jax.moments.simulated import SimulatedModel
from darkmatter_jax.moments.simulator import prepare
from darkmatter_jax.report import Printable, Report, Table, failure, number
from darkmatter_jax.shapes import Code, Mean
from darkmatter_jax.status import Status, first_failure, has_failed

# Quantiles need every sample's statistics at once. So many leave an error of under 1% of a standard deviation.
_MOST_SAMPLES = 2**16
_BAND = (0.05, 0.95)
_CONSTANT = 1e-12
_HEADINGS = {"baseline": "Baseline", "restriction": "Restrictions", "not used": "Not used"}


class StatisticsTable(Printable):
    """Statistics in the data and in a model. Each property is a dict by the statistics' names.

    Attributes:
        simulated: The statistics of each simulated sample, with a column for each of ``names``.
        roles: For each statistic, ``"baseline"``, ``"restriction"`` or ``"not used"``.
        rows: The length of each sample.
        status: ``Status.OK``, or why the numbers are NaN.
    """

    main_fields = ("data", "mean", "t_ratio", "status")

    simulated: Float[Array, "samples moments"]
    _observed: Mean
    _variances: Mean  # those of the targets, or NaN
    status: Code
    names: tuple[str, ...] = eqx.field(static=True)
    roles: tuple[str, ...] = eqx.field(static=True)
    rows: int = eqx.field(static=True)
    note: str = eqx.field(static=True)

    @classmethod
    def of(
        cls, simulated: Array, names: tuple[str, ...], rows: int, observed: Mapping[str, Any], note: str
    ) -> StatisticsTable:
        """The table of statistics that have no roles. The data may lack some."""
        values = jnp.array([observed.get(name, np.nan) for name in names])
        status = first_failure((jnp.isnan(simulated).all(), Status.NOT_FINITE))
        return cls(simulated, values, np.nan * values, status, names, ("",) * len(names), rows, note.strip())

    @property
    def _xp(self) -> Any:
        return np if isinstance(self.simulated, np.ndarray) else jnp

    def _by_name(self, values: Mean) -> dict[str, Array]:
        return {name: values[..., index] for index, name in enumerate(self.names)}

    @property
    def data(self) -> dict[str, Array]:
        """The value in the data, or NaN if it has none."""
        return self._by_name(self._observed)

    @property
    def mean(self) -> dict[str, Array]:
        """The mean over the simulated samples."""
        return self._by_name(self.simulated.mean(axis=-2))

    @property
    def monte_carlo_error(self) -> dict[str, Array]:
        """The standard error of ``mean``."""
        return self._by_name(self.simulated.std(axis=-2, ddof=1) / self.simulated.shape[-2] ** 0.5)

    def quantile(self, probability: float) -> dict[str, Array]:
        """A quantile over the simulated samples."""
        require(0 <= probability <= 1, "`probability` must lie between 0 and 1.")
        return self._by_name(self._xp.quantile(self.simulated, probability, axis=-2))

    @property
    def t_ratio(self) -> dict[str, Array]:
        """The data less the model's mean, in standard errors, at known parameters. NaN for a constant."""
        xp = self._xp
        mean = self.simulated.mean(axis=-2)
        own = self.simulated.var(axis=-2, ddof=1)
        error = xp.sqrt(xp.where(xp.isnan(self._variances), own, self._variances) + own / self.simulated.shape[-2])
        return self._by_name((self._observed - mean) / xp.where(error > _CONSTANT * xp.abs(mean), error, np.nan))

    def _columns(self) -> dict[str, dict[str, Array]]:
        columns = {"data": self.data, "model": self.mean, "Monte Carlo s.e.": self.monte_carlo_error}
        return columns | {f"{end:.0%}": self.quantile(end) for end in _BAND} | {"t": self.t_ratio}

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """For each statistic, its role and its row as plain numbers, with None for a blank."""
        keys = "data", "model", "monte_carlo_error", "low", "high", "t_ratio"
        columns = dict(zip(keys, jax.device_get(self)._columns().values(), strict=True))
        return {
            name: {"role": role}
            | {key: float(column[name]) if np.isfinite(column[name]) else None for key, column in columns.items()}
            for name, role in zip(self.names, self.roles, strict=True)
        }

    def to_frame(self) -> pandas.DataFrame:
        """The table as a pandas frame."""
        return pandas.DataFrame.from_dict(self.to_dict(), orient="index").rename_axis("statistic")

    def report(self) -> Report:
        title = "Statistics in the data and in the model"
        if self.status != Status.OK:
            return failure(title, self.status)
        columns = self._columns()
        del columns["Monte Carlo s.e."]
        columns = {header: column for header, column in columns.items() if np.isfinite(list(column.values())).any()}

        def cell(header: str, value: Any) -> str:
            return "" if np.isnan(value) else f"{value:z.1f}" if header == "t" else number(value)

        rows: list[list[str]] = []
        for index, (name, role) in enumerate(zip(self.names, self.roles, strict=True)):
            if role and (not index or role != self.roles[index - 1]):
                rows.append([f"{_HEADINGS[role]}:", *[""] * len(columns)])
            rows.append([name, *(cell(header, column[name]) for header, column in columns.items())])
        samples = len(self.simulated)
        note = f"The model's figures are means and quantiles over {samples:,} samples of {self.rows:,} periods."
        note += f" The Monte Carlo error of each mean is {samples**-0.5:.1%} of its statistic's standard deviation."
        note += " The t ratios take the parameters as known." if "t" in columns else ""
        return Report(title, [Table(["", *columns], rows), f"{note} {self.note}".strip()])


@suggests_keywords
def statistics_table(
    model: SimulatedModel, params: Params, data: Any = None, *, rows: int | None = None
) -> StatisticsTable:
    """Each statistic in the data, its mean and 5–95% band in the model, and its t ratio.

    Args:
        model: A ``SimulatedModel``.
        params: A dict of scalars and arrays, one flat array, or a fit.
        data: A sample or ``Targets``. Without it, the table has only the model's columns.
        rows: The length of each simulated sample, if there is no ``data``.

    Returns:
        A table that prints, and has ``to_latex()`` and ``to_frame()``.

    Example:
        >>> import jax
        >>> def simulate(key, p, n):
        ...     return p["sigma"] * jax.random.normal(key, (n,))
        >>> model = dm.SimulatedModel(simulate, lambda x: {"sd": x.std()}, lambda x: {"mean": x.mean()})
        >>> table = dm.statistics_table(model, {"sigma": 1.0}, dm.Targets({"sd": 1.0, "mean": 0.2}, rows=100))
        >>> round(float(table.t_ratio["mean"]))
        2
    """
    if not isinstance(model, SimulatedModel):
        raise TypeError(f"`model` must be a dm.SimulatedModel, but is a {type(model).__name__}.")
    require((data is None) != (rows is None), "Give either `data`, or `rows` for the length of a simulated sample.")
    signature, values = assign_roles(model, params)
    targets = None if data is None else model.observe(data, signature.layout, with_shown=True)[0]
    length = require_count("rows", rows, 1) if targets is None else targets.rows
    simulator, names = model.trace(dataclasses.replace(signature, free=()), length, with_shown=True)
    numbers = np.arange(min(model.samples, _MOST_SAMPLES), dtype=np.uint32)
    simulated = simulator.read(prepare(simulator, values, jax.device_put(np.zeros(0))), numbers)[:, 0]

    observed = variances = jnp.full(len(names.all), jnp.nan)
    if targets is not None:
        known = names.used + tuple(name for name in names.shown if name in targets.names)
        places = np.array([names.all.index(name) for name in known])
        given, cov = targets.in_order(known)
        observed = observed.at[places].set(given)
        variances = variances if cov is None else variances.at[places].set(cov.diagonal())
    finite = jnp.isfinite(simulated[:, : len(names.used)]).all(axis=0)
    status = first_failure((~finite.all(), Status.NOT_FINITE))
    roles = tuple(role for role, part in zip(_HEADINGS, names, strict=True) for _ in part)
    table = StatisticsTable(simulated, observed, variances, status, names.all, roles, length, model.note)
    if has_failed(table):
        raise ValueError(
            f"The statistics {listing(np.compress(~finite, names.used).tolist())} are not finite in some simulated "
            "samples. Check that the parameters are valid, and that each statistic is defined in every sample."
        )
    return table
