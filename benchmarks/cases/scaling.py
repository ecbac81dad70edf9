"""Growth from a base size to ten times each dimension in turn, and compile time at 50 moments and 30 parameters."""

from dataclasses import replace

from case import REFERENCE

from cases import covariance, estimators, measure, sweeps, tilting

_BASE = {"rows": 2000, "moments": 24, "parameters": 2}
_WIDE = {"moments": 50, "parameters": 30}


def scaled(case, base):
    sizes = {"base": base} | {f"{dimension}-x10": base | {dimension: 10 * n} for dimension, n in base.items()}
    if "parameters" in base:
        sizes["50x30"] = {dimension: _WIDE.get(dimension, n) for dimension, n in base.items()}
    return replace(
        case,
        name=f"scaling/{case.name}",
        sizes=sizes,
        peers={name: peer for name, peer in case.peers.items() if name in (REFERENCE, estimators.BARE)},
        interfaces=("direct",),
    )


CASES = [
    scaled(tilting.BATCH, {"problems": 128, "rows": 2000, "moments": 6}),
    scaled(covariance.DEFAULT, {"rows": 20_000, "moments": 10}),
    scaled(measure.FRAGILITY, _BASE),
    scaled(measure.INTERVAL, _BASE),
    scaled(estimators.TWO_STEP, _BASE),
    scaled(estimators.DEFAULT, _BASE),
    scaled(estimators.TILTED, _BASE),
    scaled(estimators.LOGIT, {"rows": 20_000, "parameters": 6}),
    scaled(sweeps.SCALAR, {"replications": 10**5}),
]
