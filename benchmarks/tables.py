"""The results as Markdown: a summary, and then the details with the worst gaps first."""

from catalogue import TITLES
from tabulate import tabulate

_PACKAGES = ("statsmodels", "linearmodels", "arch", "R ")
_HEADINGS = {"jit": "`jit`", "vmap": "`vmap`", "sweep": "`sweep`", "device": "Direct, JAX arrays"}


def margin(row):
    """The ratio of speeds over its target, or over parity if there is none. Below 1 is a gap."""
    return row["ratio"] / (row["target"] or 1)


def ranked(rows):
    """The rows that have a ratio, worst first."""
    return sorted((row for row in rows if row.get("ratio")), key=margin)


def package(row):
    """The fastest contender that is a published package, and not NumPy written for the occasion."""
    return min((name for name in row["ratios"] if name.startswith(_PACKAGES)), key=row["ratios"].get, default=None)


def label(row):
    return f"{row['case']}, {row['size']}, {row['interface']}"


def figure(value):
    """Three significant digits, with no exponent for a large number."""
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _shape(row):
    return ", ".join(f"{n:,} {dimension}" for dimension, n in row["shape"].items())


def _identity(row):
    lanes = f" × {row['lanes']:,}" if row.get("lanes", 1) > 1 else ""
    return {"Case": row["case"], "Size": row["size"], "Interface": row["interface"] + lanes, "Shape": _shape(row)}


def _ratio(value):
    """Two significant digits, since ratios vary by more than that from run to run."""
    return "" if value is None else f"{value:,.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def _summary(rows):
    """One line for each case and size, with a column for each interface."""
    interfaces = dict.fromkeys(row["interface"] for row in rows if row["ratio"])
    groups = {}
    for row in rows:
        groups.setdefault((row["case"], row["size"]), []).append(row)
    for first, *others in groups.values():
        group = {row["interface"]: row for row in (first, *others)}
        name = package(first)
        yield {
            "Work": TITLES.get(first["case"], first["case"]),
            "Size": _shape(first),
            "Compile, s": f"{first['compile_seconds']:.1f}",
            "Warm, ms": figure(1e3 * first["warm_seconds"]),
            "Fastest contender": "; ".join(dict.fromkeys(row["against"] or "" for row in group.values())),
            **{_HEADINGS.get(way, way.capitalize()): _ratio(group.get(way, {}).get("ratio")) for way in interfaces},
            "Fastest package": name or "",
            "Against it": " / ".join(_ratio(row["ratios"].get(name)) for row in group.values()) if name else "",
        }


def _speed(row):
    others = [f"{name} {figure(ratio)}" for name, ratio in row["ratios"].items() if name != row["against"]]
    return _identity(row) | {
        "Times faster": figure(row["ratio"]),
        "Target": figure(row["target"]),
        "Gap": f"**{1 / margin(row):.2f}×**" if margin(row) < 1 else "",
        "Against": row["against"],
        "Others": "; ".join(others),
    }


def _cost(row):
    columns = {
        "Compile, s": f"{row['compile_seconds']:.2f}",
        "Warm, ms": figure(1e3 * row["warm_seconds"]),
        "A second": f"{figure(row['rate'])} {row['unit']}",
        "Process, MB": figure(row["process_mb"]),
        "Call, MB": "" if row["call_mb"] is None else f"{row['call_mb']:,.1f}",
        "Result, MB": f"{row['result_mb']:,.1f}",
    }
    return _identity(row) | columns | ({"Device, MB": figure(row["device_mb"])} if row["device_mb"] else {})


def _growth(row, base):
    def times(name, floor=0.0):
        return "" if row[name] is None else figure(max(row[name], floor) / max(base[name], floor))

    # Below a megabyte, the resident size says more about the allocator than about the call.
    columns = {
        "Warm": times("warm_seconds"),
        "Compile": times("compile_seconds", 0.01),
        "Call memory": times("call_mb", 1),
    }
    return _identity(row) | columns


def _section(title, note, lines):
    return [f"## {title}", note, tabulate(lines, "keys", "github", disable_numparse=True)] if lines else []


def markdown(results):
    rows = [row for row in results["rows"] if not row["failure"]]
    bases = {row["case"]: row for row in rows if row["size"] == "base"}
    grown = [_growth(row, bases[row["case"]]) for row in rows if row["case"] in bases and row["size"] != "base"]
    absent = {name: reason for row in results["rows"] for name, reason in row.get("absent", {}).items()}
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [
        "# Benchmarks",
        f"`{results['command']}` on {results['device']}. {versions}.",
        *_section(
            "Failures",
            "These rows have no figures.",
            [_identity(row) | {"Why": row["failure"]} for row in results["rows"] if row["failure"]],
        ),
        *_section(
            "Summary",
            "Under each interface is how many times as fast we are as the fastest contender, so below 1 we are slower. "
            "The last column has the same ratios against the fastest package. Times are those of a line's first "
            "interface, which is the direct call where there is one.",
            list(_summary(rows)),
        ),
        *_section(
            "Speed, worst first",
            "Warm, against the fastest contender, on one BLAS thread or on all, whichever is faster. The gap is the "
            "speed-up still needed to reach the target, or parity where there is none.",
            [_speed(row) for row in ranked(rows)],
        ),
        *_section(
            "Time and memory",
            "Each row has a process of its own. Compile is its first call less a warm one. Process is its peak up to "
            "the end of that call, and Call is what a warm call adds, with its result.",
            [_cost(row) for row in rows],
        ),
        *_section("Growth", "Multiples of the base size's figures. Memory counts as at least 1 MB.", grown),
        *_section("Absent peers", "These were skipped.", [{"Peer": name, "Why": why} for name, why in absent.items()]),
        *_section("Unchecked", "No peer was at hand.", [_identity(row) for row in rows if not row["checked"]]),
    ]
    return "\n\n".join(parts) + "\n"
