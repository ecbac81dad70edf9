"""The quarterly US series that ship with the package. The data file's header gives their source."""

from importlib import resources

import numpy as np


def us_quarterly() -> dict[str, np.ndarray]:
    """US consumption growth and the real bill rate, 1959Q3 to 2009Q3, as a dict of columns.

    ``dc`` is the log growth of real consumption per head. ``r`` is the log return on a three-month Treasury bill
    bought in the previous quarter, less inflation. Both are per quarter, and ``dc_lag`` and ``r_lag`` are their
    values one quarter earlier. ``year`` and ``quarter`` date each row.

    The series are in the public domain. Skipper Seabold compiled them for statsmodels from FRED, at the Federal
    Reserve Bank of St. Louis.
    """
    lines = resources.files(__package__).joinpath("us_quarterly.csv").read_text("utf-8").splitlines()
    raw = np.genfromtxt([line for line in lines if not line.startswith("#")], delimiter=",", names=True, dtype=None)
    growth = np.diff(np.log(raw["consumption"] / raw["population"]))
    real_rate = np.log1p(raw["bill_rate"][:-1] / 400) - np.diff(np.log(raw["cpi"]))
    columns = {"dc": growth[1:], "dc_lag": growth[:-1], "r": real_rate[1:], "r_lag": real_rate[:-1]}
    return {
        name: column.copy()
        for name, column in ({"year": raw["year"][2:], "quarter": raw["quarter"][2:]} | columns).items()
    }
