"""Two-step GMM on moving windows, against a loop over the slices. The answer is every window's estimates."""

import numpy as np
import regression
from case import Case
from regression import in_statsmodels, moments, start

import darkmatter_jax as dm
from cases.estimators import LOOSER, UNCENTRED


def _size(d):
    """Half of the rows end a window."""
    return len(d["y"]) // 2 + 1


def case(name, expanding):
    def ours(d):
        options = {"method": "two-step", "covariance": UNCENTRED, "errors": "textbook"}
        return dm.windows(moments, start(d), d, _size(d), expanding=expanding, **options).fits.params

    def one_by_one(d):
        spans = [slice(0 if expanding else stop - _size(d), stop) for stop in range(_size(d), len(d["y"]) + 1)]
        return np.array([in_statsmodels({key: rows[span] for key, rows in d.items()})[0] for span in spans])

    return Case(
        name,
        {"small": {"rows": 200}, "usual": {"rows": 1000}},
        regression.sample,
        ours,
        {"statsmodels": one_by_one},
        looser=LOOSER,
        work=len,
        unit="fits",
        interfaces=("direct",),
        targets={"usual": 20},
    )


CASES = [case("windows/rolling", expanding=False), case("windows/expanding", expanding=True)]
