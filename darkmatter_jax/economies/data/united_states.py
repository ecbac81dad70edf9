"""The US series that ship with the package. Each data file's header gives its source."""

from importlib import resources

import numpy as np


def _read(name: str) -> np.ndarray:
    lines = resources.files(str(__package__)).joinpath(name).read_text("utf-8").splitlines()
    return np.genfromtxt([line for line in lines if not line.startswith("#")], delimiter=",", names=True, dtype=None)


def us_annual() -> dict[str, np.ndarray]:
    """US consumption, dividends and returns from 1930 to 2018, real and in logs.

    Two cautions apply. Consumption includes durables, so it is more volatile than the nondurables and services that
    most papers use. The bill rate is net of realised inflation, whose surprises make it far more volatile than any
    model's rate, so match only its mean.

    Consumption is from the Bureau of Economic Analysis, and bills from the Federal Reserve and the NBER Macrohistory
    database, all by way of FRED and in the public domain. The stock market series are built from Robert Shiller's
    monthly data, which the Open Knowledge Foundation's ``s-and-p-500`` data set dedicates to the public domain.

    Returns:
        A dict with ``year`` and the columns of ``Economy.simulate_annual``: ``consumption_growth`` per head,
        ``dividend_growth``, ``market_return``, ``risk_free_rate``, and ``log_price_dividend``, which is December's
        price over the year's dividends.

    Example:
        >>> len(dm.models.us_annual()["market_return"])
        89
    """
    raw = _read("us_annual.csv")
    return {name: raw[name].copy() for name in raw.dtype.names or ()}


def us_quarterly() -> dict[str, np.ndarray]:
    """US consumption growth and the real bill rate, 1959Q3 to 2009Q3, as a dict of columns.

    ``dc`` is the log growth of real consumption per head. ``r`` is the log return on a three-month Treasury bill
    bought in the previous quarter, less inflation. Both are per quarter, and ``dc_lag`` and ``r_lag`` are their
    values one quarter earlier. ``year`` and ``quarter`` date each row.

    The series are in the public domain. Skipper Seabold compiled them for statsmodels from FRED, at the Federal
    Reserve Bank of St. Louis.
    """
    raw = _read("us_quarterly.csv")
    growth = np.diff(np.log(raw["consumption"] / raw["population"]))
    real_rate = np.log1p(raw["bill_rate"][:-1] / 400) - np.diff(np.log(raw["cpi"]))
    columns = {"dc": growth[1:], "dc_lag": growth[:-1], "r": real_rate[1:], "r_lag": real_rate[:-1]}
    return {
        name: column.copy()
        for name, column in ({"year": raw["year"][2:], "quarter": raw["quarter"][2:]} | columns).items()
    }
