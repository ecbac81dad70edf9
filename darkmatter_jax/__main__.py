"""The ``darkmatter`` command: a report on a built-in economy, or a comparison of the leading ones."""

import argparse
import functools
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

import darkmatter_jax as dm
from darkmatter_jax.economies.annual_statistics import LISTS
from darkmatter_jax.inputs.checks import require, require_choice
from darkmatter_jax.plots.ranking import ranking as plot_ranking
from darkmatter_jax.report import Report, Table, number

_SEED = 0
_PERIODS = 2000
_NEGLIGIBLE = 1e-6  # below this, the worst direction is rounding noise
_ON_ANNUAL_DATA = "== On annual US data, 1930-2018, with hidden states =="
_IN_THE_POPULATION = "== In the population, with observed states and added noise =="
# Prices depend on 1/psi, so a flat prior without bounds would be improper.
_PREFERENCES = {"gamma": (0, 50), "psi": (0.1, 10)}


class _Annual(NamedTuple):
    fragility: dm.Fragility
    statistics: dm.StatisticsTable


class _Study(NamedTuple):
    title: str
    model: dm.Model
    params: dict[str, Any]
    fragility: dm.Fragility
    sample: Callable[[int | None], Any]
    fit: dm.Fit | None = None
    interval: dm.FragilityInterval | None = None
    prices: dict[str, Any] | None = None
    period: str | None = None
    effective_sample: dm.EffectiveSample | None = None
    economy: dm.models.Economy | None = None
    annual: _Annual | None = None


def _bill_rate(settings: dict[str, float]) -> _Study:
    for name in settings:
        require_choice("setting", name, ["gamma"])
    economy = dm.models.BillRate(**settings)
    model, data = economy.model, economy.data
    fit = dm.gmm(model, economy.params, data)
    interval = dm.fragility_interval(model, fit, data)
    title = "US consumption growth and the real bill rate, 1959Q3-2009Q3 (FRED, by way of statsmodels)"

    def sample(periods: int | None) -> Any:
        require(periods is None, "The bill-rate model is measured on US data, so it takes no --periods.")
        return data

    return _Study(title, model, fit.params, interval.fragility, sample, fit, interval)


def _population(title: str, period: str, build: Callable[..., dm.models.Economy], settings: dict[str, Any]) -> _Study:
    for name in settings:
        require_choice("setting", name, build().params)
    economy = build(**settings)
    prices = economy.prices()._asdict()

    def sample(periods: int | None) -> Any:
        return economy.simulate(jax.random.key(_SEED), _PERIODS if periods is None else periods)

    return _Study(
        title, economy.model, economy.params, economy.fragility(), sample, prices=prices, period=period, economy=economy
    )


_POPULATIONS = {
    "disaster": ("Rare disasters, in the population", "year", dm.models.RareDisaster),
    "time-varying-disaster": ("Time-varying disasters, after Wachter (2013)", "year", dm.models.TimeVaryingDisaster),
    "bansal-yaron": ("Long-run risk, after Bansal and Yaron (2004)", "month", dm.models.LongRunRisk.bansal_yaron),
    "bansal-kiku-yaron": (
        "Long-run risk, after Bansal, Kiku and Yaron (2012)",
        "month",
        dm.models.LongRunRisk.bansal_kiku_yaron,
    ),
    "habit": ("External habit, after Campbell and Cochrane (1999)", "month", dm.models.Habit),
}
_POPULATIONS |= {
    f"{name}-global": (f"{title}, solved globally", period, functools.partial(build, solution="global"))
    for name, (title, period, build) in _POPULATIONS.items()
    if name.startswith("bansal")
}
_COMPARED = ("bansal-yaron", "bansal-kiku-yaron", "habit", "time-varying-disaster")
_WITHOUT_DIVIDENDS = ("bill-rate", "disaster")
_ECONOMIES: dict[str, Callable[[dict[str, float]], _Study]] = {"bill-rate": _bill_rate} | {
    name: functools.partial(_population, *entry) for name, entry in _POPULATIONS.items()
}


def _setting(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        if math.isfinite(float(value)):
            return name.strip(), float(value)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not NAME=NUMBER, such as gamma=5")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="darkmatter",
        description="Measure the dark matter of a built-in asset pricing model.",
        epilog="To measure your own model or data, call darkmatter_jax.fragility from Python.",
    )
    parser.add_argument(
        "economy",
        nargs="?",
        default="bill-rate",
        help=f"bill-rate (the default), a consumption model on US data; a calibration: {', '.join(_POPULATIONS)}; "
        "or compare, which ranks the leading calibrations on annual US data",
    )
    parser.add_argument(
        "--set", type=_setting, action="append", default=[], metavar="NAME=NUMBER", help="change a parameter"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the report as JSON")
    form.add_argument("--latex", action="store_true", help="print its main tables as LaTeX")
    parser.add_argument("--statistics", choices=list(LISTS), help="the list of annual statistics (default standard)")
    parser.add_argument("--samples", type=int, metavar="N", help="how many annual samples to simulate")
    parser.add_argument("--seed", type=int, metavar="N", help="another seed for their shocks")
    parser.add_argument("--observed-only", action="store_true", help="leave out the slower measure on annual data")
    parser.add_argument("--effective-sample", action="store_true", help="add how many rows the restrictions are worth")
    parser.add_argument(
        "--periods", type=int, metavar="N", help=f"for that, how long a sample to simulate (default {_PERIODS:,})"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save a figure, as .pdf, .png or .svg")
    parser.add_argument("--no-cache", action="store_true", help="neither keep compiled code nor reuse it")
    return parser


def _keep_compiled_code() -> None:
    """Compiled code gets run, so it is kept only in a folder that no one else can write to."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "darkmatter_jax"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return
    found = folder.stat()
    if sys.platform == "win32" or (found.st_uid == os.getuid() and not found.st_mode & 0o077):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _is_annual(arguments: argparse.Namespace) -> bool:
    return arguments.economy not in _WITHOUT_DIVIDENDS and not arguments.observed_only


def _annual_options(arguments: argparse.Namespace) -> dict[str, Any]:
    key = None if arguments.seed is None else jax.random.key(arguments.seed)
    return {"statistics": arguments.statistics or "standard", "samples": arguments.samples, "key": key}


def _check(arguments: argparse.Namespace) -> None:
    """Refuse what would otherwise fail only after the computing."""
    require_choice("economy", arguments.economy, [*_ECONOMIES, "compare"])
    if arguments.economy == "compare":
        alone = arguments.set or arguments.effective_sample or arguments.observed_only
        require(not alone, "--set, --effective-sample and --observed-only go with one economy, and not with compare.")
    require(
        _is_annual(arguments) or (arguments.statistics, arguments.samples, arguments.seed) == (None, None, None),
        "--statistics, --samples and --seed go with the measure on annual data, which this report does not have.",
    )
    require(0 <= (arguments.seed or 0) < 2**32, "--seed must be a whole number from 0 to 4294967295.")
    require(arguments.effective_sample or arguments.periods is None, "--periods goes with --effective-sample.")
    if arguments.plot is not None:
        require_choice("kind of file", arguments.plot.suffix.lower(), (".pdf", ".png", ".svg"))
        require(arguments.plot.parent.is_dir(), f"There is no folder {str(arguments.plot.parent)!r} for the plot.")


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {number(value)}" for name, value in values.items())


def _floats(values: dict[str, Any] | None) -> dict[str, float] | None:
    return None if values is None else {name: float(value) for name, value in values.items()}


def _answer(study: _Study) -> str:
    """The leading measure, and whether to believe it."""
    result = jax.device_get(study.fragility if study.annual is None else study.annual.fragility)
    precision = ""
    if study.interval is not None:
        precision = f", with a 95% interval of {number(study.interval.low - 1)} to {number(study.interval.high - 1)}"
    elif result.simulated:
        precision = f", with a Monte Carlo standard error of {number(result.monte_carlo_error)}"
    answer = f"The dark matter is {number(result.dark_matter)}{precision}."
    if result.dark_matter > _NEGLIGIBLE:
        answer += f" It is carried by {', '.join(result.carried_by)}."
    if any(test.rejects for test in result.tests):
        answer += " The data reject the model, so this describes the model and not the world."
    return answer


def _as_text(study: _Study, overfitting: dm.limits.Law) -> str:
    notes = [_answer(study)]
    notes += [f"Parameters: {_listed(study.params)}."] if study.fit is None else []
    notes += [f"Prices, in logs per {study.period}: {_listed(study.prices)}."] if study.prices else []
    parts: list[Any] = [Report(study.title, notes).text()]
    if study.fit is not None:
        # The measure below states the same test and conventions as the fit's notes.
        fit = jax.device_get(study.fit)
        tables = [part for part in fit.report().parts if isinstance(part, Table)]
        parts.append(Report(fit.title, [*tables, *fit.cautions()]).text())
    if study.annual is not None:
        parts += _ON_ANNUAL_DATA, *study.annual, _IN_THE_POPULATION
    parts += study.fragility, overfitting, study.effective_sample
    return "\n\n".join(str(part) for part in parts if part is not None)


def _as_json(economy: str, study: _Study, overfitting: dm.limits.Law) -> str:
    c_test = None if study.fit is None else dm.c_test(study.model, study.fit, study.sample(None))
    results = {"fit": study.fit, "c_test": c_test, "interval": study.interval, "overfitting": overfitting}
    results["effective_sample"] = study.effective_sample
    annual = study.annual
    document = {
        "economy": economy,
        "annual": annual
        and annual.fragility.to_dict()
        | {"conventions": annual.fragility.conventions, "statistics": annual.statistics.to_dict()},
        "params": _floats(study.params),
        "prices": _floats(study.prices),
        "period": study.period,
        **study.fragility.to_dict(),
        **{name: None if result is None else result.to_dict() for name, result in results.items()},
    }
    return json.dumps(document, indent=2, allow_nan=False)


def _compare(arguments: argparse.Namespace) -> None:
    economies = {name: _POPULATIONS[name][2]() for name in _COMPARED}
    ranking = dm.models.compare(economies, dm.models.us_annual(), **_annual_options(arguments))
    if arguments.json:
        print(json.dumps(ranking.to_dict(), indent=2, allow_nan=False))
    else:
        print(ranking.to_latex() if arguments.latex else ranking)
    if arguments.plot is not None:
        plot_ranking(ranking).figure.savefig(arguments.plot)  # pyright: ignore


def _report(arguments: argparse.Namespace) -> None:
    study = _ECONOMIES[arguments.economy](dict(arguments.set))
    if study.economy is not None and _is_annual(arguments):
        annual = study.economy.annual_model(**_annual_options(arguments)), study.params, dm.models.us_annual()
        study = study._replace(annual=_Annual(dm.fragility(*annual), dm.statistics_table(*annual)))
    if arguments.effective_sample:
        data = study.sample(arguments.periods)
        bounds = {name: pair for name, pair in _PREFERENCES.items() if name in study.model.nuisance}
        found = dm.effective_sample(study.model, study.params, data, key=jax.random.key(_SEED + 1), bounds=bounds)
        study = study._replace(effective_sample=found)

    leading = study.annual or (study.fragility,)
    if arguments.latex:
        print("\n\n".join(part.to_latex() for part in (study.fit, *leading) if part is not None))
    else:
        overfitting = dm.limits.overfitting(study.fragility.eigenvalues)
        print(_as_json(arguments.economy, study, overfitting) if arguments.json else _as_text(study, overfitting))
    if arguments.plot is not None:
        dm.plots.fragility(leading[0]).figure.savefig(arguments.plot)  # pyright: ignore


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command. Bad arguments and refused calibrations exit with status 2."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    # A call from Python, with its own arguments, leaves the process's settings alone.
    if argv is None and not arguments.no_cache:
        _keep_compiled_code()
    try:
        _check(arguments)
        (_compare if arguments.economy == "compare" else _report)(arguments)
    except (ValueError, OSError, ModuleNotFoundError, dm.EstimationError) as error:
        parser.exit(2, f"darkmatter: {error}\n")


if __name__ == "__main__":
    main()
