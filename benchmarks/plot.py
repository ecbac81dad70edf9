"""The results as a picture: speed, compile time and memory for each row, with the worst gaps on top."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter
from tables import label, margin, package, ranked

_SHORT, _MET, _NEUTRAL = "#d55e00", "#0072b2", "#888888"


def _dots(axes, rows, value, name, **style):
    points = [(x, y) for y, row in enumerate(rows) if (x := value(row))]
    if points:
        axes.scatter(*zip(*points, strict=True), label=name, zorder=3, **style)


def _speeds(axes, rows):
    def ratio_if(short):
        return lambda row: row["ratio"] and (margin(row) < 1) == short and row["ratio"]

    def against_a_package(row):
        return row["ratios"].get(package(row))

    axes.set_xscale("log")
    axes.xaxis.set(major_formatter=FuncFormatter(lambda x, _: f"{x:g}×"), minor_formatter=NullFormatter())
    axes.axvline(1, color="black", linewidth=0.8)
    for y, row in enumerate(rows):
        if row["ratio"] and margin(row) < 1:
            axes.hlines(y, row["ratio"], row["target"] or 1, color=_SHORT)
    _dots(axes, rows, ratio_if(True), "short of the target, or of parity", color=_SHORT)
    _dots(axes, rows, ratio_if(False), "meets it", color=_MET)
    _dots(axes, rows, lambda row: row["target"], "target", color="black", marker="|")
    _dots(axes, rows, against_a_package, "against the fastest package", color=_NEUTRAL, marker=".")


def draw(results, path):
    timed = [row for row in results["rows"] if not row["failure"]]
    rows = ranked(timed) + [row for row in timed if not row["ratio"]]
    figure = Figure(figsize=(13, 1.8 + 0.2 * len(rows)), layout="constrained")
    speed, compiling, memory = panels = figure.subplots(1, 3, sharey=True, width_ratios=[3, 1, 1])
    _speeds(speed, rows)
    compiling.barh(range(len(rows)), [row["compile_seconds"] for row in rows], color=_NEUTRAL)
    memory.barh(range(len(rows)), [row["process_mb"] or 0 for row in rows], color=_NEUTRAL)
    speed.set_yticks(range(len(rows)), map(label, rows), fontsize=8)
    speed.set_ylim(max(len(rows), 1) - 0.4, -0.6)
    titles = "Times as fast as the fastest contender", "Compile, s", "Peak of the process, MB"
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title, fontsize=10)
        axes.tick_params(axis="x", labeltop=True)
        axes.grid(alpha=0.25)
    if ranked(timed):
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
    failures = len(results["rows"]) - len(timed)
    title = f"{results['device']}, JAX {results['versions']['jax']}"
    figure.suptitle(title + (f". Failed rows, not shown: {failures}" if failures else ""))
    figure.savefig(path, dpi=110)
