"""The lists of statistics on which economies meet annual data. Each is defined in a sample with no disaster."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, Float

from darkmatter_jax.moments.simulated import Statistics
from darkmatter_jax.shapes import Scalar

Years = Float[Array, " years"]
Columns = Mapping[str, Years]

# Added to a squared innovation before its logarithm, as a share of their mean, so that one near 0 has no great weight.
_OFFSET = 0.1


def _centred(series: Years) -> Years:
    return series - series.mean()


def deviation(series: Years) -> Scalar:
    """The standard deviation, with n − 1 as the divisor."""
    return series.std(ddof=1)


def correlation(now: Years, earlier: Years, lag: int = 0) -> Scalar:
    """The correlation of one series with another, ``lag`` years before."""
    now = _centred(now)
    earlier = _centred(earlier)
    return jnp.sum(now[lag:] * earlier[: len(now) - lag]) / jnp.sqrt(jnp.sum(now**2) * jnp.sum(earlier**2))


def autocorrelation(series: Years, lags: int | range = 1) -> Scalar:
    """The autocorrelation at one lag, or its mean over several."""
    lags = range(lags, lags + 1) if isinstance(lags, int) else lags
    centred = _centred(series)
    # Adding the lags first leaves one sum over the years, which compiles far sooner than one for each lag.
    earlier = sum(jnp.pad(centred, (lag, 0))[: len(series)] for lag in lags)
    return jnp.sum(centred * earlier) / (len(lags) * jnp.sum(centred**2))


def _volatility(series: Years) -> Years:
    """The log of each squared innovation of a first-order autoregression."""
    centred = _centred(series)
    squares = (centred[1:] - autocorrelation(series) * centred[:-1]) ** 2
    return jnp.log(squares / squares.mean() + _OFFSET)


def _growth(d: Columns) -> dict[str, Years]:
    return {"consumption": d["consumption_growth"], "dividend": d["dividend_growth"]}


def _excess_return(d: Columns) -> Years:
    return d["market_return"] - d["risk_free_rate"]


def _short_fundamentals(d: Columns) -> dict[str, Scalar]:
    found = {}
    for name, series in _growth(d).items():
        found[f"{name}_mean"] = series.mean()
        found[f"{name}_log_sd"] = jnp.log(deviation(series))
        found[f"{name}_ac1"] = autocorrelation(series)
        found[f"{name}_ac2"] = autocorrelation(series, 2)
    consumption, dividends = _growth(d).values()
    return found | {"growth_correlation": correlation(consumption, dividends)}


def fundamentals(d: Columns) -> dict[str, Scalar]:
    """The level, persistence, comovement and changing volatility of growth, and the skewness of consumption's."""
    consumption, dividend = _growth(d).values()
    found = _short_fundamentals(d)
    found["dividend_on_past_consumption"] = correlation(dividend, consumption, 1)
    found["consumption_on_past_dividend"] = correlation(consumption, dividend, 1)
    for name, series in _growth(d).items():
        volatility = _volatility(series)
        found[f"{name}_ac3to5"] = autocorrelation(series, range(3, 6))
        found[f"{name}_volatility_ac1to3"] = autocorrelation(volatility, range(1, 4))
        found[f"{name}_volatility_ac4to12"] = autocorrelation(volatility, range(4, 13))
    found["consumption_peakedness"] = -_volatility(consumption).mean()
    return found | {"consumption_skewness": jnp.mean((_centred(consumption) / consumption.std()) ** 3)}


def prices(d: Columns) -> dict[str, Scalar]:
    """The excess return's mean and deviation, the mean bill rate, and the price ratio's level and dynamics."""
    ratio = d["log_price_dividend"]
    return {
        "excess_return_mean": _excess_return(d).mean(),
        "excess_return_log_sd": jnp.log(deviation(_excess_return(d))),
        "risk_free_mean": d["risk_free_rate"].mean(),
        "price_dividend_mean": ratio.mean(),
        "price_dividend_log_sd": jnp.log(deviation(ratio)),
        "price_dividend_ac1": autocorrelation(ratio),
    }


def _prices_and_forecasts(d: Columns) -> dict[str, Scalar]:
    forecast = {"excess_return": _excess_return(d)} | _growth(d)
    return prices(d) | {
        f"{name}_on_past_price": correlation(series, d["log_price_dividend"], 1) for name, series in forecast.items()
    }


LISTS: dict[str, tuple[Statistics, Statistics]] = {
    "standard": (fundamentals, prices),
    "short": (_short_fundamentals, prices),
    "forecasts": (fundamentals, _prices_and_forecasts),
}
"""Each list's statistics of the fundamentals and of prices."""
