"""Compile the kernels in kernels.py for an H100 with XLA's own compiler, which needs no GPU. Exits 1 on any fault.

Usage: python tests/gpu/check.py [WORD ...], where words choose kernels by name. The last lines of .ci/run install what
this needs. It shows errors, memory and the calls that a program makes, and says nothing of time.
"""

import functools
import importlib.util
import math
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor

(TOOLKIT,) = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations
# Tuning would run the kernels. Nothing else is set, so each is compiled as a user's own jit would be.
os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 --xla_gpu_cuda_data_dir={TOOLKIT}"
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
from jax.experimental.topologies import get_topology_desc
from kernels import KERNELS

MOST_GIGABYTES = 10
H100 = {
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "device_memory_size": 84_942_979_072,
    "fpus_per_core": 128,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "threads_per_warp": 32,
}
# When jaxlib loops over a batch of matrices, given the batch's size and a matrix's rows and columns.
IS_SERIAL = {
    "gesvd": lambda batch, rows, columns: max(rows, columns) > 32,
    "syev": lambda batch, rows, columns: rows > 32,
    "geqrf": lambda batch, rows, columns: rows > 128 * batch,
    "orgqr": lambda batch, rows, columns: True,
}


@functools.cache
def h100():
    figures = " ".join(f"{name}: {value}" for name, value in H100.items())
    config = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info {major: 9 minor: 10} '
        f"gpu_device_info {{{figures}}}"
    )
    (device,) = get_topology_desc(platform="cuda", topology="1x1x1", target_config=config).devices
    return jax.sharding.make_single_device_sharding(device)


def serial_calls(text):
    for shape, target in re.findall(r'= \(?f64\[([\d,]*)\].*custom_call_target="(\w+)"', text):
        *batch, rows, columns = [1, 1, *map(int, filter(None, shape.split(",")))]
        count = math.prod(batch)
        if count > 1 and any(name in target and test(count, rows, columns) for name, test in IS_SERIAL.items()):
            yield f"{target} takes [{shape}] one matrix at a time"


def loops(text):
    """The most launches in one pass of a loop whose length depends on data, and the most passes of any other."""
    bodies = dict(re.findall(r"^(%\S+) \(.*?\{$(.*?)^\}", text, re.MULTILINE | re.DOTALL))

    def of_loops(body):
        for line in re.findall(r".* while\(.*", body):
            passes = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            yield bodies[re.search(r"body=([^\s,]+)", line)[1]], passes and int(passes[1])

    def launches(body):
        own = len(re.findall(r" (?:fusion|custom-call|copy|sort)\(", body))
        return own + sum(passes * launches(inner) for inner, passes in of_loops(body) if passes)

    found = list(of_loops(text))
    return (
        max((launches(body) for body, passes in found if not passes), default=0),
        max((passes for _, passes in found if passes), default=0),
    )


def examine(name):
    """A kernel's figures, and its faults."""
    kernel = KERNELS[name]
    sharding = h100()
    arguments = (jax.ShapeDtypeStruct(shape, float, sharding=sharding) for shape in kernel.shapes)
    try:
        program = jax.jit(lambda *arrays: jax.tree.leaves(kernel.function(*arrays))).lower(*arguments).compile()
    except jax.errors.JaxRuntimeError as error:
        places = re.findall(r"\S+\.py:\d+", str(error))
        return "", [f"does not compile: {str(error)[:100]} at {' '.join(places[:2])}"]
    text = program.as_text()
    gigabytes = program.memory_analysis().temp_size_in_bytes / 1e9
    launches, passes = loops(text)
    faults = sorted(set(serial_calls(text)))
    if gigabytes > MOST_GIGABYTES:
        faults.append(f"needs more than {MOST_GIGABYTES} GB")
    if passes > kernel.most_passes:
        faults.append(f"has a loop of more than {kernel.most_passes} passes")
    if re.search(r'custom_call_target="[^"]*(lapack|callback)', text):
        faults.append("calls the host")
    return f"{gigabytes:8.2f}{launches:10}{passes:8}", faults


def main(words):
    names = [name for name in KERNELS if not words or any(word in name for word in words)]
    failed = []
    print(f"{'kernel':36}{'GB':>8}{'launches':>10}{'passes':>8}")
    # The compiler keeps only one core busy.
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for name, (figures, faults) in zip(names, pool.map(examine, names), strict=True):
            print(f"{name:36}{figures}  {'; '.join(faults)}", flush=True)
            failed += [name] * bool(faults)
    return f"Faults in: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
