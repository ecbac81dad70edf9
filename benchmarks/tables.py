"""The results as Markdown, with the worst gaps first."""

from tabulate import tabulate


def margin(row):
    """The ratio of speeds over its target, or over parity if there is none. Below 1 is a gap."""
    return row["ratio"] / (row["target"] or 1)


def ranked(rows):
    """The rows that have a ratio, worst first."""
    return sorted((row for row in rows if row.get("ratio")), key=margin)


def label(row):
    return f"{row['case']}, {row['size']}, {row['interface']}"


def figure(value):
    """Three significant digits, with no exponent for a large number."""
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _identity(row):
    shape = [f"{n:,} {dimension}" for dimension, n in row["shape"].items()]
    lanes = f" × {row['lanes']:,}" if row.get("lanes", 1) > 1 else ""
    return {"Case": row["case"], "Size": row["size"], "Interface": row["interface"] + lanes, "Shape": ", ".join(shape)}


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
            "Speed, worst first",
            "Warm, against the fastest peer, or else the reference, on one BLAS thread or on all, whichever is faster. "
            "The gap is the speed-up still needed to reach the "
            "target, or parity where there is none.",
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
