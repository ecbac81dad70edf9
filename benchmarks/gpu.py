"""The table for a GPU: wide batches on JAX's default devices, beside the NumPy reference on a small part of the work.

Each row first checks its answers against the reference. The exit status is 1 if one fails. On a CPU the batches are
smaller, so that the command can be tried anywhere.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from timing import race  # isort: skip

import jax
import numpy as np
import setting
from case import REFERENCE
from cases import CASES
from tables import figure
from tabulate import tabulate

import darkmatter_jax as dm

AIM = 100
_CPU_DIVISOR = 64
_SAMPLES = 16


class Row(NamedTuple):
    """A case whose ``dimension`` is ``few`` for the reference and ``many`` for us. With none, it is swept."""

    title: str
    case: str
    size: str
    dimension: str | None
    few: int
    many: int


ROWS = [
    Row("Tilts, 200 × 4", "tilt/batch", "small", "problems", 512, 2**18),
    Row("Tilts, 1,000 × 8", "tilt/batch", "usual", "problems", 128, 2**15),
    Row("Likelihoods, 500 × 5", "log_likelihood/batch", "usual", "points", 256, 2**17),
    Row("Sweep of two-step fits", "gmm/two-step", "usual", None, _SAMPLES, 2**17),
    Row("Sweep of default fits", "gmm/default", "usual", None, _SAMPLES, 2**15),
    Row("Sweep of exponential tilting fits", "gel/et", "usual", None, _SAMPLES, 2**15),
    Row("Simulated long-run risk paths", "long_run_risk/simulation", "usual", "paths", 64, 2**12),
    Row("Limit draws", "limits/draws", "usual", "draws", 2**21, 2**27),
]


class Runs(NamedTuple):
    ours: Callable
    reference: Callable
    agree: Callable  # of their outputs


def _close(case, data, found, expected):
    tolerance = case.tolerance_for(REFERENCE, data)
    pairs = zip(*(jax.tree.leaves(case.digest(answer)) for answer in (found, expected)), strict=True)
    return all(np.abs(one - other).max() <= tolerance * np.abs(other).max() for one, other in pairs)


def _batched(case, row, count, rng):
    small, large = (case.data(rng, **case.sizes[row.size] | {row.dimension: n}) for n in (row.few, count))
    # Copying the data to the device is not timed.
    large = jax.tree.map(lambda leaf: jax.device_put(leaf) if np.ndim(leaf) else leaf, large)
    return Runs(
        lambda: case.ours(large),
        lambda: case.peers[REFERENCE](small),
        lambda _, expected: _close(case, small, jax.device_get(case.ours(small)), expected),
    )


def _swept(case, row, count, rng):
    samples = [case.data(rng, **case.sizes[row.size]) for _ in range(row.few)]
    stacked = jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *samples)

    def study(key, _):
        chosen = jax.random.randint(key, (), 0, row.few)
        return chosen, case.ours(jax.tree.map(lambda leaf: leaf[chosen], stacked))

    def agree(values, expected):
        lanes = (jax.tree.map(lambda leaf, lane=lane: leaf[0, lane], values) for lane in range(0, count, count // 64))
        return all(_close(case, samples[chosen], found, expected[chosen]) for chosen, found in lanes)

    return Runs(
        lambda: dm.sweep(study, {"unused": [0]}, key=jax.random.key(0), replications=count).values,
        lambda: [case.peers[REFERENCE](sample) for sample in samples],
        agree,
    )


def measure(row, divisor):
    count = max(row.many // divisor, 64)
    runs = (_batched if row.dimension else _swept)(CASES[row.case], row, count, np.random.default_rng(0))
    (first, _), (warm, reference), outputs = race(runs.ours, runs.reference, rounds=3)
    if not runs.agree(*outputs):
        raise ValueError("the answers differ from the reference's")
    ratio = (count / warm) / (row.few / reference)
    return {
        "Count": f"{count:,}",
        "Compile, s": f"{max(first - warm, 0):.1f}",
        "Warm, ms": figure(1e3 * warm),
        "Times the reference": figure(ratio),
        f"Aim of {AIM}": "met" if ratio >= AIM else "missed",
    }


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows whose titles have one of these")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "gpu.md", metavar="FILE")
    options = parser.parse_args(argv)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    divisor = _CPU_DIVISOR if jax.devices()[0].platform == "cpu" else 1
    heading = f"On {setting.device()}, with JAX {jax.__version__}.\n\n"
    lines = []
    for row in ROWS:
        if options.words and not any(word.lower() in row.title.lower() for word in options.words):
            continue
        try:
            lines.append({"Work": row.title} | measure(row, divisor))
        except Exception as error:  # one broken row must not cost the others
            lines.append({"Work": row.title, "Failure": " ".join(f"{type(error).__name__}: {error}".split())[:200]})
        print(*lines[-1].values(), sep=" | ", file=sys.stderr)
        # Saved as they come, so that an interrupted run keeps its rows.
        options.out.write_text(heading + tabulate(lines, "keys", "github", disable_numparse=True) + "\n", "utf-8")
    print(options.out.read_text("utf-8") if lines else "No row has such a title.")
    return int(not lines or any("Failure" in line for line in lines))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
