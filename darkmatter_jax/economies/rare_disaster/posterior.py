"""The rare-disaster posteriors of (p, ξ), with and without the Euler equation."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.bayes.abc import ApproximatePosterior, abc_posterior
from darkmatter_jax.bayes.posterior import posterior
from darkmatter_jax.bayes.result import Posterior
from darkmatter_jax.economies.economy import Values
from darkmatter_jax.economies.rare_disaster.economy import RareDisaster, normal_excess_return
from darkmatter_jax.economies.rare_disaster.likelihood import History, summarise_history
from darkmatter_jax.finite_sample.effective_sample import EffectiveSample, effective_sample
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, require_choice, require_key
from darkmatter_jax.measure.feature import Feature
from darkmatter_jax.moments.binding import bind, evaluate
from darkmatter_jax.moments.model import Model
from darkmatter_jax.report import number
from darkmatter_jax.runtime.namespace import namespace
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


def _return_density(p: Values, d: Values) -> Array:
    errors = (1 - d["disaster"]) * (d["return"] - normal_excess_return(p))
    return -(errors**2) / (2 * (1 - p["c"] ** 2) * p["tau"] ** 2)


def _outcomes(p: Values) -> tuple[Values, Array]:
    nodes, probabilities = RareDisaster(**p).quadrature()
    return _columns(p, nodes), probabilities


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


def _default_bounds(history: History, least: Any) -> dict[str, Any]:
    """Wide enough not to bind. With k disasters, p and ξ have about the Gamma(k) law over the years and the sizes."""
    xp = namespace(history, least)
    years, count, size = map(xp.asarray, (history.years, history.disasters, history.excess_size))
    reach = count + 6 * xp.sqrt(count) + 10
    # The Euler equation can pull ξ far above the estimate from consumption.
    highest_xi = xp.maximum(least + 50, 2 * reach / xp.where(size > 0, size, np.inf))
    return {
        "p": xp.where(count > 0, xp.stack([0.0, xp.clip(reach / years, 0.25, 1)]), np.array([0.001, 0.25])),
        "xi": xp.stack([least + xp.where(count > 0, 1e-6, 0.1), highest_xi]),
    }


def _checked_bounds(bounds: Values | None, known: Values, history: History) -> dict[str, Any]:
    xp = namespace(known)
    least = xp.maximum(known["gamma"] - xp.minimum(known["b"], 0), 0)
    for name in bounds or ():
        require_choice("bound", name, ("p", "xi"))
    limits = _default_bounds(history, least) | dict(bounds or {})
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


def _describe_prior(limits: Values, history: History) -> str:
    if is_traced(limits, history):
        return "Prior: Jeffreys', on stated bounds. If the sample has no disaster, the answer depends on them."
    ranges = " and ".join(f"{name} from {number(low)} to {number(high)}" for name, (low, high) in limits.items())
    lack = "NO DISASTER" + (" larger than v0" if history.disasters else "")
    caution = f" The sample has {lack}, so consumption does not identify xi: the answer depends on these bounds."
    return f"Prior: Jeffreys', with {ranges}." + ("" if history.excess_size else caution)


class _Study(NamedTuple):
    """The arguments that both posteriors share."""

    known: Values
    columns: Values
    limits: Values
    note: str

    def exact[T](self, sampler: Callable[..., T], key: Array, **options: Any) -> T:
        """Call ``posterior`` or ``effective_sample`` on the exact likelihood."""
        model = Model(_consumption_density, _return_density, fixed=list(self.known))
        start = {name: pair.mean() for name, pair in self.limits.items()} | dict(self.known)
        prior = {"log_prior": _log_prior, "bounds": self.limits}
        return sampler(model, start, self.columns, key=key, likelihood="exact", outcomes=_outcomes, **prior, **options)

    def noted(self, result: Posterior) -> Posterior:
        return dataclasses.replace(result, note=f"Likelihood: exact. {self.note}")


def _study(economy: RareDisaster, data: Any, bounds: Values | None) -> _Study:
    require(
        isinstance(economy, RareDisaster) and set(economy.free) == {"p", "xi"},
        "Give a RareDisaster with p and xi free.",
    )
    known = {name: value for name, value in economy.params.items() if name not in economy.free}
    bound, _ = bind(_columns, economy.params, data)
    history = summarise_history(data, known["v0"])
    limits = _checked_bounds(bounds, known, history)
    columns = dict(zip(bound.signature.moment_names, nan_unless(history.valid, evaluate(bound)), strict=True))
    return _Study(known, columns, limits, _describe_prior(limits, history))


def disaster_posteriors(
    economy: RareDisaster, data: Any, *, key: Array, bounds: Values | None = None, method: str = "exact", **options: Any
) -> DisasterPosteriors:
    """The posteriors of (p, ξ) under the baseline's Jeffreys prior. A sample with no disaster is allowed.

    Args:
        economy: It gives every other parameter, and those are taken as known.
        data: The columns ``disaster`` (0 or 1), ``growth`` and ``excess_return``.
        key: A JAX random key.
        bounds: Where the prior is cut off. With a disaster in the sample, the default is wide enough not to bind.
            With none, it is 0.001 to 0.25 for ``p``, and ``gamma`` + 0.1 to ``gamma`` + 50 for ``xi``.
        method: ``"exact"`` for the likelihood, or ``"abc"`` for approximate Bayesian computation.
        options: ``draws`` and ``chains`` for ``posterior``, or ``draws`` and ``simulations`` for ``abc_posterior``.

    Returns:
        ``baseline``, from consumption alone, and ``full``, which imposes the Euler equation.
    """
    require_choice("method", method, ("exact", "abc"))
    study = _study(economy, data, bounds)

    def sample(key: Array, full: bool) -> Posterior | ApproximatePosterior:
        if method == "exact":
            return study.noted(study.exact(posterior, key, restrictions=full, **options))
        result = _approximate(study.known, study.columns, study.limits, key, full, **options)
        return dataclasses.replace(result, note=f"{result.note} {study.note}")

    return DisasterPosteriors(*map(sample, jax.random.split(require_key(key)), (False, True), strict=True))


def disaster_effective_sample(
    economy: RareDisaster,
    data: Any,
    *,
    key: Array,
    feature: Feature | None = None,
    bounds: Values | None = None,
    **options: Any,
) -> EffectiveSample:
    """How many more years of consumption the Euler equation is worth, by the exact likelihood of (p, ξ).

    The other arguments, and the prior, are those of ``disaster_posteriors``.

    Args:
        feature: A scalar function of the parameters. The default is the worst direction.

    Returns:
        What ``effective_sample`` returns.
    """
    study = _study(economy, data, bounds)
    result = study.exact(effective_sample, key, feature=feature, **options)
    return dataclasses.replace(result, baseline=study.noted(result.baseline), full=study.noted(result.full))
