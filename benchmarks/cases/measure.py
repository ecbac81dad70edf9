"""The information, the fragility and its interval."""

import numpy as np
import regression
from case import REFERENCE, Case, tenfold
from regression import baseline_moments, moments, truth

import darkmatter_jax as dm
from darkmatter_jax import reference

MODEL = dm.Model(regression.baseline, regression.restrictions)
SIZES = tenfold("rows", 200, 1000, moments=10, parameters=4)


def numpy_information(d):
    g = reference.jacobian(lambda p: moments(p, d).mean(axis=0), truth(d))
    return g.T @ np.linalg.solve(reference.hac(moments(truth(d), d)).matrix, g)


def shared_fields(result):
    if isinstance(result, reference.Fragility):
        others = result.by_restriction, result.s_pvalue
    else:
        others = np.array(list(result.by_restriction.values())), result.s_test.pvalue
    return result.eigenvalues, result.direction, result.by_parameter, *others


def numpy_fragility(d):
    return reference.fragility(moments, truth(d), d, baseline_moments(d))


def interval(d):
    result = dm.fragility_interval(MODEL, truth(d), d)
    return result.estimate, result.low, result.high


CASES = [
    Case(
        "information",
        SIZES,
        regression.sample,
        lambda d: dm.information(moments, truth(d), d).matrix,
        {REFERENCE: numpy_information},
    ),
    FRAGILITY := Case(
        "fragility",
        SIZES
        | {
            "huge": {"rows": 100_000, "moments": 10, "parameters": 4},
            "million": {"rows": 1_000_000, "moments": 16, "parameters": 8},
        },
        regression.sample,
        lambda d: dm.fragility(MODEL, truth(d), d),
        {REFERENCE: numpy_fragility},
        digest=shared_fields,
        lanes=32,
    ),
    # Nothing else computes this interval, so it has no ratio. Its estimate is checked, and that its ends are in order.
    INTERVAL := Case(
        "fragility_interval",
        tenfold("rows", 200, 500, moments=6, parameters=3),
        regression.sample,
        interval,
        truth=lambda d: (numpy_fragility(d).eigenvalues[0], 1.0),
        digest=lambda answer: (answer[0], float(1 <= answer[1] < answer[2] < np.inf)),
        lanes=2,
    ),
]
