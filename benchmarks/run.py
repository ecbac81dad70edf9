"""Time each feature through each interface, beside the NumPy reference and the peers at hand.

Each row runs in a new process and checks its answers first. The exit status is 1 if a row fails. A missed target is
only reported. To add a case, put a `Case` in the `CASES` of any module in cases/.
"""

import argparse
import importlib.util
import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

import timing  # noqa: F401  # isort: skip

import setting
import tables
from cases import CASES
from catalogue import QUICK
from interfaces import INTERFACES
from processes import isolated
from row import heading, measure

_FOLDER = Path(__file__).parent / "results"


def _parser():
    features = sorted({name.partition("/")[0] for name in CASES})
    sizes = list(dict.fromkeys(size for case in CASES.values() for size in case.sizes))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the main rows only, in under five minutes")
    some = {"nargs": "+", "metavar": "NAME"}
    parser.add_argument("--only", **some, help=f"cases such as gmm/cue, or features: {', '.join(features)}")
    parser.add_argument("--sizes", **some, choices=sizes, help="of %(choices)s")
    parser.add_argument("--interfaces", **some, choices=list(INTERFACES), help="of %(choices)s")
    parser.add_argument("--out", type=Path, default=_FOLDER, metavar="DIR", help="by default benchmarks/results")
    parser.add_argument("--list", action="store_true", help="name the rows and run nothing")
    return parser


def _belongs(name, feature):
    return f"{name}/".startswith(f"{feature}/")


def _selected(parser, options):
    for feature in options.only or ():
        if not any(_belongs(name, feature) for name in CASES):
            parser.error(f"there is no {feature!r}. The cases are {', '.join(CASES)}")
    rows = [
        (name, size, interface)
        for name in (QUICK if options.quick else CASES)
        if any(_belongs(name, feature) for feature in options.only or [name])
        for size, interface in CASES[name].rows()
        if not options.quick or (size == "usual" and interface in QUICK[name])
        if size in (options.sizes or [size]) and interface in (options.interfaces or [interface])
    ]
    return rows or parser.error("no row fits all these options. See --list")


def _measure_cold(name, size, interface):
    # A compilation cache that an earlier run had filled would hide the cost of the first call.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        return measure(CASES[name], size, interface)


def _row(name, size, interface):
    try:
        return isolated(_measure_cold, name, size, interface)
    except Exception as error:  # one broken row must not cost the others
        return heading(CASES[name], size, interface) | {"failure": " ".join(f"{type(error).__name__}: {error}".split())}


def _progress(row):
    if row["failure"]:
        return f"FAILED, {row['failure']}"
    ratio = f", {tables.figure(row['ratio'])}× {row['against']}" if row["ratio"] else ""
    return f"{tables.figure(1e3 * row['warm_seconds'])} ms{ratio}"


def main(argv):
    parser = _parser()
    options = parser.parse_args(argv)
    selected = _selected(parser, options)
    if options.list:
        print(*(" ".join(row) for row in selected), sep="\n")
        return 0
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    # Several processes hold the accelerator at once, so none may claim most of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    options.out.mkdir(parents=True, exist_ok=True)
    command = shlex.join(["python", "benchmarks/run.py", *argv])
    results = {"command": command, "device": setting.device(), "versions": setting.versions(), "rows": []}
    for count, names in enumerate(selected, 1):
        results["rows"].append(row := _row(*names))
        print(f"[{count}/{len(selected)}] {tables.label(row)}: {_progress(row)}", file=sys.stderr)
        # Saved as they come, so that an interrupted run keeps its rows.
        (options.out / "results.json").write_text(json.dumps(results, indent=2, allow_nan=False))
        (options.out / "results.md").write_text(tables.markdown(results), encoding="utf-8")
    print(tables.markdown(results))
    if importlib.util.find_spec("matplotlib"):
        import plot

        plot.draw(results, options.out / "results.png")
    else:
        print("There is no plot, because matplotlib is not installed.", file=sys.stderr)
    return int(any(row["failure"] for row in results["rows"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
