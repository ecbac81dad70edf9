"""Whole processes, from their start to their answer."""

import numpy as np
from case import Case
from processes import python

import darkmatter_jax as dm

_FIRST_FIT = (
    "import numpy as np, regression as r; print(np.array(r.{}(r.sample(np.random.default_rng(0), {}))).tolist())"
)


def first_fit(function):
    return lambda rows: tuple(np.array(python("-c", _FIRST_FIT.format(function, rows))))


def bill_rate_eigenvalues():
    economy = dm.models.BillRate()
    fit = dm.gmm(economy.model, economy.params, economy.data)
    return dm.fragility(economy.model, fit.params, economy.data).eigenvalues


def command(economy, eigenvalues):
    return Case(
        f"darkmatter/{economy}",
        {"usual": {}},
        lambda rng: None,
        lambda _: np.array(python("-m", "darkmatter_jax", economy, "--json")["eigenvalues"]),
        truth=lambda _: eigenvalues(),
        interfaces=("command",),
    )


CASES = [
    Case(
        "gmm/first-fit",
        {"usual": {"rows": 1000}},
        lambda rng, rows: rows,
        first_fit("two_step"),
        {"statsmodels": first_fit("in_statsmodels")},
        tolerance=2e-3,
        interfaces=("process",),
        targets={"usual": 0.5},
    ),
    command("bill-rate", bill_rate_eigenvalues),
    command("disaster", lambda: dm.models.RareDisaster().fragility().eigenvalues),
]
