"""Long-run covariances. Every contender subtracts the means itself."""

from case import REFERENCE, Case
from processes import in_r

import darkmatter_jax as dm
from darkmatter_jax import reference

SIZES = {
    "small": {"rows": 200, "moments": 5},
    "usual": {"rows": 5000, "moments": 10},
    "large": {"rows": 50_000, "moments": 10},
}
WITH_HUGE = SIZES | {"huge": {"rows": 1_000_000, "moments": 16}}
LAGS, BANDWIDTH = 6, 5


def series(rng, rows, moments):
    """Moving averages, which give the bandwidth rules and the filter something to find."""
    shocks = rng.normal(size=(rows + 1, moments))
    return {"g": shocks[1:] + 0.4 * shocks[:-1]}


def panel(rng, rows, moments):
    return series(rng, rows, moments) | {"groups": rng.integers(rows // 10, size=rows)}


def ours(covariance):
    return lambda d: dm.long_run_covariance(d["g"], covariance).matrix


def in_statsmodels(name, arguments=lambda d: ()):
    def peer(d):
        from statsmodels.stats import sandwich_covariance

        return getattr(sandwich_covariance, name)(d["g"] - d["g"].mean(axis=0), *arguments(d)) / len(d["g"])

    return peer


def in_arch(name, bandwidth):
    def peer(d):
        from arch.covariance import kernel

        return getattr(kernel, name)(d["g"], bandwidth=bandwidth).cov.long_run

    return peer


def andrews(d):
    covariance = dm.HAC(prewhiten=True, column_weights=[1] * d["g"].shape[1])
    return dm.long_run_covariance(d["g"], covariance).matrix


CASES = [
    Case(
        "long_run_covariance/robust",
        SIZES,
        series,
        ours(dm.Robust()),
        {"statsmodels": in_statsmodels("S_white_simple"), REFERENCE: lambda d: reference.robust(d["g"]).matrix},
    ),
    Case(
        "long_run_covariance/clustered",
        SIZES,
        panel,
        lambda d: dm.long_run_covariance(d["g"], dm.Clustered(d["groups"])).matrix,
        {
            "statsmodels": in_statsmodels("S_crosssection", lambda d: [d["groups"]]),
            REFERENCE: lambda d: reference.clustered(d["g"], d["groups"]).matrix,
        },
    ),
    Case(
        "long_run_covariance/newey-west",
        WITH_HUGE,
        series,
        ours(dm.HAC(lags=LAGS)),
        {
            "statsmodels": in_statsmodels("S_hac_simple", lambda d: [LAGS]),
            "arch": in_arch("Bartlett", LAGS),
            REFERENCE: lambda d: reference.hac(d["g"], "bartlett", LAGS + 1).matrix,
        },
    ),
    Case(
        "long_run_covariance/quadratic-spectral",
        SIZES,
        series,
        ours(dm.HAC(bandwidth=BANDWIDTH)),
        {
            "arch": in_arch("QuadraticSpectral", BANDWIDTH),
            REFERENCE: lambda d: reference.hac(d["g"], bandwidth=BANDWIDTH).matrix,
        },
        lanes=8,
    ),
    Case(
        "long_run_covariance/andrews",
        SIZES,
        series,
        andrews,
        {
            "R sandwich": in_r(
                "sandwich",
                "means <- lm(g ~ 1); weights <- weightsAndrews(means, prewhite = 1, weights = rep(1, ncol(g)));"
                "list(meatHAC(means, prewhite = 1, weights = weights, adjust = FALSE))",
            ),
            REFERENCE: lambda d: reference.hac(d["g"], prewhiten=True, column_weights=[1] * d["g"].shape[1]).matrix,
        },
        # It drops lags whose weight is below 1e-7.
        looser={"R sandwich": 1e-5},
        interfaces=("direct", "jit"),
    ),
    DEFAULT := Case(
        "long_run_covariance/default",
        WITH_HUGE,
        series,
        ours(dm.HAC()),
        {REFERENCE: lambda d: reference.hac(d["g"]).matrix},
        lanes=32,
    ),
]
