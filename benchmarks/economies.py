"""Time the population fragility of the built-in economies beside NumPy with finite-difference Jacobians.

Usage: python benchmarks/economies.py
"""

import resource

from timing import contest, print_table  # isort: skip

import jax
import numpy as np

import darkmatter_jax as dm
from darkmatter_jax.reference import economies as reference

KEY, PEER = jax.random.key(0), "NumPy, finite differences"
# Enough for a Monte Carlo error of 2% under the 2012 calibration. NumPy is quickest on paths that stay in the cache.
PATHS, MONTHS = 64, 2**13


def floats(economy):
    return {name: float(value) for name, value in economy.params.items()}


def disaster_map(points=100, rounds=5):
    grid = {"p": np.geomspace(0.002, 0.1, points), "xi": np.linspace(3.2, 12, points)}
    known = floats(dm.models.RareDisaster())

    def ours():
        return dm.sweep(lambda _, point: dm.models.RareDisaster(**point).fragility().worst_case, grid, key=KEY).values

    def peer():
        rows = [[reference.disaster_worst_case(known | {"p": p, "xi": xi}) for xi in grid["xi"]] for p in grid["p"]]
        return np.array(rows)[..., None]

    return contest(f"Disaster fragility map, {points} × {points}", ours, {PEER: peer}, rounds, rtol=1e-5)


def _long_run_contest(work, paths, rounds, /, **options):
    economy = dm.models.LongRunRisk.bansal_kiku_yaron()

    def peer():
        return reference.long_run_worst_case(floats(economy), np.random.default_rng(0), paths, MONTHS)

    worst_case, error = peer()
    work += f", against {paths * MONTHS:,} months with an error of {error / worst_case:.1%}"
    peers = {PEER: lambda: peer()[0]}
    return contest(work, lambda: economy.fragility(**options).worst_case, peers, rounds, atol=5 * error)


def long_run_fragility(paths=PATHS, rounds=5):
    """The default, which has no Monte Carlo error, against a simulation."""
    return _long_run_contest("Long-run risk by quadrature", paths, rounds)


def long_run_simulation(paths=PATHS, rounds=5):
    """The same simulation on both sides, as a user's own economy would be measured."""
    options = {"method": "simulation", "paths": paths, "periods": MONTHS}
    return _long_run_contest("Long-run risk by simulation", paths, rounds, **options)


if __name__ == "__main__":
    print_table([disaster_map(), long_run_fragility(), long_run_simulation()])
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")
