"""Work in other processes: a function in a new Python, a Python command line, and R."""

import json
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from case import Absent, Timed

_NO_PACKAGE = 3
# R times itself, so that starting it and reading the data do not count. Two calls warm its byte compiler.
_R_SCRIPT = """
if (!suppressMessages(require({package}, quietly = TRUE))) quit(status = {no_package})
{reads}
run <- function() {{ {body} }}
timed <- function() {{ start <- Sys.time(); answer <<- run(); as.numeric(Sys.time() - start, units = "secs") }}
if (timed() < 0.2) invisible(timed())
times <- timed()
while (sum(times) < 0.1) times <- c(times, timed())
writeLines(sapply(c(median(times), answer), function(x) paste(sprintf("%.17g", x), collapse = " ")), "reply")
"""


def isolated(function, *arguments):
    """Call a module's function in a new process, which inherits no compiled code and no memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def python(*arguments):
    """Run Python in this folder, and read what it prints as JSON."""
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=Path(__file__).parent)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise (Absent if last_line.startswith("ModuleNotFoundError") else RuntimeError)(last_line)
    return json.loads(done.stdout)


def in_r(package, body):
    """A peer in R. ``body`` sees each array of a dict of data by name, and gives a list of arrays."""

    def peer(data):
        if shutil.which("Rscript") is None:
            raise Absent("Rscript is not installed")
        with tempfile.TemporaryDirectory() as folder:
            reads = []
            for name, array in data.items():
                Path(folder, name).write_bytes(np.asarray(array, float).tobytes("F"))
                values = f'readBin("{name}", "double", {array.size})'
                reads.append(f"{name} <- " + (f"matrix({values}, {len(array)})" if array.ndim == 2 else values))
            script = _R_SCRIPT.format(package=package, no_package=_NO_PACKAGE, reads="\n".join(reads), body=body)
            done = subprocess.run(["Rscript", "-"], input=script, capture_output=True, text=True, cwd=folder)
            if done.returncode == _NO_PACKAGE:
                raise Absent(f"R has no package {package}")
            if done.returncode:
                raise RuntimeError(f"R failed: {done.stderr.strip()}")
            seconds, *answer = (
                np.array(line.split(), float) for line in Path(folder, "reply").read_text().splitlines()
            )
        return Timed(seconds.item(), answer)

    return peer
