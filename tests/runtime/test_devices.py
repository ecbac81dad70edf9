"""One policy for devices, cores and memory."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import run_python
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax.numerics import linalg
from darkmatter_jax.runtime import allowance, batching
from darkmatter_jax.runtime.batching import map_in_chunks, map_lanes
from darkmatter_jax.runtime.loops import long_scan


def lowered(function, platform, *shapes):
    traced = jax.jit(function).trace(*(jax.ShapeDtypeStruct(shape, float) for shape in shapes))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_the_width_follows_the_platform_that_a_trace_is_compiled_for():
    def mapped(lanes):
        return map_in_chunks(lambda lane: jnp.exp(jnp.outer(lane, lane)).sum(), lanes, 4)

    def width(platform):
        return int(re.search(r"exponential.*tensor<(\d+)x", lowered(mapped, platform, (4096, 512)))[1])

    assert width("cpu") == 4
    assert 8 * 512**2 * width("cuda") == 2**28


def test_a_long_scan_is_unrolled_for_a_gpu_only():
    def path(shocks):
        return long_scan(lambda level, shock: (level / 2 + shock, level), 0.0, shocks)[1]

    assert_allclose(path(np.ones(4)), [0, 1, 1.5, 1.75])
    assert ["x32xf64" in lowered(path, platform, (999,)) for platform in ("cuda", "cpu")] == [True, False]


def test_a_cpu_factorises_one_matrix_at_a_time_whatever_the_default_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    twice = jax.vmap(jax.vmap(linalg.whitener))
    assert re.search(r"potrf.*\(tensor<3x3xf64>\)", lowered(twice, "cpu", (5, 7, 3, 3)))
    assert "while" not in lowered(twice, "cuda", (5, 7, 3, 3))


def test_a_tall_matrix_is_reduced_without_losing_its_small_rows(rng):
    tall = rng.normal(size=(2, 50, 3)) * np.geomspace(1, 1e-12, 50)[:, None]
    tall[1, :, 1] = 0
    left, values, right = jax.vmap(linalg.singular_factors)(tall)
    assert_allclose(values, np.linalg.svd(tall, compute_uv=False), atol=1e-14)
    assert_allclose(left.mT @ left, [np.eye(3)] * 2, atol=1e-14)
    assert_allclose(left[0] * values[0] @ right[0], tall[0], rtol=1e-10)
    assert_allclose(linalg.gram_spectrum(tall[0])[0], values[0, ::-1] ** 2)


def double(_, lane):
    return 2 * lane


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_batch_that_runs_out_of_memory_is_narrowed(monkeypatch, on_cpu):
    def limited(function, shared, piece, *options, run=batching._run_on_one_core):
        if len(piece) > room:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")
        return run(function, shared, piece, *options)

    monkeypatch.setattr(batching, "_run_on_one_core", limited)
    monkeypatch.setattr(batching, "is_cpu", lambda _: on_cpu)
    lanes, room = jnp.arange(1001.0), 100
    assert_allclose(map_lanes(double, None, lanes, 2**12), 2 * lanes)
    room = 0
    with pytest.raises(MemoryError, match="does not fit"):
        map_lanes(double, None, lanes, 2**12)


@pytest.mark.parametrize(
    "files",
    [
        {
            "cgroup": "0::/job/step",
            "job/cpu.max": "150000 100000",
            "job/step/cpu.max": "max 100000",
            "job/memory.max": "9000",
            "job/memory.current": "5000",
            "job/memory.stat": "anon 4000\ninactive_file 1000",
        },
        {
            "cgroup": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n1:name=systemd:/",
            "cpu,cpuacct/cpu.cfs_quota_us": "200000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "9000",
            "memory/memory.usage_in_bytes": "4000",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_the_limits_of_a_container(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(allowance, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(allowance, "_GROUPS", tmp_path)
    assert allowance._quota.__wrapped__() in (1.5, 2)
    assert allowance.free_host_memory() == 5000


def test_the_limits_of_a_slurm_job(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    assert allowance.cores() == 1
    with pytest.raises(ValueError, match="of memory is free"):
        dm.sweep(lambda key, _: jax.random.normal(key), {"a": [0]}, key=jax.random.key(0), replications=10**8)


@pytest.mark.slow
def test_every_device_gets_work_unless_one_is_chosen_and_results_do_not_change():
    run_python("""
import darkmatter_jax as dm, jax, numpy as np
from darkmatter_jax.runtime import batching
from darkmatter_jax.sweeps import kernel
jax.config.update("jax_num_cpu_devices", 4)
used = set()
def watched(run):
    def call(*arguments):
        results = run(*arguments)
        used.update(device.id for device in jax.tree.leaves(results)[0].devices())
        return results
    return call
batching._run_on_one_core, kernel._run_lanes = watched(batching._run_on_one_core), watched(kernel._run_lanes)
key, g = jax.random.key(0), np.random.default_rng(0).normal(size=(403, 200, 2))
for call in (
    lambda: dm.tilt(g).eta,
    lambda: dm.log_likelihood(lambda p, x: x - p, g[:, 0] / 9, g[0], batched=True),
    lambda: dm.limits.overfitting([2.0, 3.0]).sample(key, 10**5),
    lambda: dm.sweep(lambda key, _: jax.random.normal(key), {"a": [0]}, key=key, replications=99).values,
):
    used.clear()
    shared = call()
    assert used == {0, 1, 2, 3}, used
    used.clear()
    with jax.default_device(jax.devices()[2]):
        np.testing.assert_allclose(call(), shared, rtol=1e-10)
    assert used == {2}, used
assert dm.tilt(jax.device_put(g, jax.devices()[3])).eta.devices() == {jax.devices()[3]}
""")
