"""The rare-disaster posteriors of (p, ξ), with and without the Euler equation."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from darkmatter_jax.bayes.abc import ApproximatePosterior, abc_posterior
from darkmatter_jax.bayes.posterior import posterior
from darkmatter_jax.bayes.result import Posterior
from darkmatter_jax.economies.economy import Values
from darkmatter_jax.economies.rare_disaster.economy import RareDisaster, normal_excess_return
from darkmatter_jax.economies.rare_disaster.likelihood import summarise_history
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, require_choice, require_key
from darkmatter_jax.moments.binding import bind, evaluate
from darkmatter_jax.report import number
from darkmatter_jax.status import is_traced, nan_unless


class DisasterPosteriors(NamedTuple):
    """The posterior from consumption alone, and the one that also imposes the Euler equation."""

    baseline: Posterior | ApproximatePosterior
    full: Posterior | ApproximatePosterior

    def __repr__(self) -> str:
        return f"Without the Euler equation: {self.baseline}\n\nWith the Euler equation: {self.full}"


def _log_prior(p: Values) -> Array:
    """Jeffreys' prior for the baseline, whose information is diag(1/(p(1 − p)), p/ξ²)."""
    return -jnp.log1p(-p["p"]) / 2 - jnp.log(p["xi"])


def _columns(p: Values, d: Values) -> dict[str, Array]:
    """All that the data say about (p, ξ): the disasters, their sizes, and the returns that growth does not explain."""
    disaster = d["disaster"]
    unexplained = d["excess_return"] - p["c"] * p["tau"] * (d["growth"] - p["mu"]) / p["sigma"]
    return {"disaster": disaster, "size": disaster * (-d["growth"] - p["v0"]), "return": (1 - disaster) * unexplained}


def _consumption_density(p: Values, d: Values) -> Array:
    return d["disaster"] * jnp.log(p["p"] * p["xi"]) + (1 - d["disaster"]) * jnp.log1p(-p["p"]) - p["xi"] * d["size"]


def _full_density(p: Values, d: Values) -> Array:
    errors = (1 - d["disaster"]) * (d["return"] - normal_excess_return(p))
    return _consumption_density(p, d) - errors**2 / (2 * (1 - p["c"] ** 2) * p["tau"] ** 2)


def _statistics(with_returns: bool, d: Values) -> list[Array]:
    """The sufficient statistics, on scales where their noise is about the same at all parameters."""
    count, rows = d["disaster"].sum(), len(d["disaster"])
    log_size = jnp.log(jnp.where(count > 0, d["size"].sum() / jnp.maximum(count, 1), 1))
    return [count, log_size, *([d["return"].sum() / jnp.maximum(rows - count, 1)] if with_returns else [])]


def _approximate(known: Values, columns: Values, bounds: Values, key: Array, full: bool, **options: Any) -> Any:
    def prior(key: Array) -> dict[str, Array]:
        roots, logs = jnp.sqrt(1 - bounds["p"]), jnp.log(bounds["xi"])
        first, second = jax.random.uniform(key, (2,))
        return {
            "p": 1 - (roots[0] + first * (roots[1] - roots[0])) ** 2,
            "xi": jnp.exp(logs[0] + second * (logs[1] - logs[0])),
        }

    def simulate(key: Array, params: Values) -> Values:
        return _columns(known, RareDisaster(**{**known, **params}).simulate(key, len(columns["disaster"])))

    return abc_posterior(prior, simulate, lambda d: _statistics(full, d), columns, key=key, **options)


def _checked_bounds(bounds: Values | None, known: Values) -> dict[str, Any]:
    least = jnp.maximum(jnp.maximum(known["gamma"], known["gamma"] - known["b"]), 0)
    for name in bounds or ():
        require_choice("bound", name, ("p", "xi"))
    limits = {"p": (0.001, 0.25), "xi": (least + 0.1, least + 50)} | dict(bounds or {})
    limits = {
        name: as_real(jnp.asarray(pair) if is_traced(pair) else pair, f"The bounds of {name!r}")
        for name, pair in limits.items()
    }
    for name, low, high in (("p", 0, 1), ("xi", least, jnp.finfo(float).max)):
        pair = limits[name]
        require(
            pair.shape == (2,)
            and (low <= pair[0]) & (pair[0] < pair[1]) & (pair[1] <= high) & (pair[0] + (name == "p") > 0),
            f"The bounds of {name!r} must be a finite, ascending pair: within 0 and 1 for p, and above gamma for xi.",
        )
    return limits


def _describe_prior(limits: Values, disasters: Array) -> str:
    if is_traced(limits, disasters):
        return "Prior: Jeffreys', on stated bounds. If the sample has no disaster, the answer depends on them."
    ranges = " and ".join(f"{name} from {number(low)} to {number(high)}" for name, (low, high) in limits.items())
    caution = " The sample has NO DISASTER, so consumption says nothing about xi: the answer depends on these bounds."
    return f"Prior: Jeffreys', with {ranges}." + ("" if disasters else caution)


def disaster_posteriors(
    economy: RareDisaster, data: Any, *, key: Array, bounds: Values | None = None, method: str = "exact", **options: Any
) -> DisasterPosteriors:
    """The posteriors of (p, ξ) under the baseline's Jeffreys prior. A sample with no disaster is allowed.

    Args:
        economy: It gives every other parameter, and those are taken as known.
        data: The columns ``disaster`` (0 or 1), ``growth`` and ``excess_return``.
        key: A JAX random key.
        bounds: Where the prior is cut off. The default is 0.001 to 0.25 for ``p``, and ``gamma`` + 0.1 to
            ``gamma`` + 50 for ``xi``.
        method: ``"exact"`` for the likelihood, or ``"abc"`` for approximate Bayesian computation.
        options: ``draws`` and ``chains`` for ``posterior``, or ``draws`` and ``simulations`` for ``abc_posterior``.
    """
    require_choice("method", method, ("exact", "abc"))
    require(
        isinstance(economy, RareDisaster) and set(economy.free) == {"p", "xi"},
        "Give a RareDisaster with p and xi free.",
    )
    known = {name: value for name, value in economy.params.items() if name not in economy.free}
    limits, (bound, _) = _checked_bounds(bounds, known), bind(_columns, economy.params, data)
    history = summarise_history(data, known["v0"])
    columns = dict(zip(bound.signature.moment_names, nan_unless(history.valid, evaluate(bound)), strict=True))
    note = _describe_prior(limits, history.disasters)

    def sample(key: Array, full: bool) -> Any:
        if method == "abc":
            result = _approximate(known, columns, limits, key, full, **options)
            return dataclasses.replace(result, note=f"{result.note} {note}")
        start, density = (
            {name: pair.mean() for name, pair in limits.items()},
            _full_density if full else _consumption_density,
        )
        result = posterior(
            density,
            start | known,
            columns,
            key=key,
            log_prior=_log_prior,
            bounds=limits,
            fixed=list(known),
            likelihood="exact",
            **options,
        )
        return dataclasses.replace(result, note=f"Likelihood: exact. {note}")

    return DisasterPosteriors(*map(sample, jax.random.split(require_key(key)), (False, True)))
