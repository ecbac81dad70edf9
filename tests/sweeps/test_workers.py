import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor

import jax
import pytest
from helpers import run_python
from numpy.testing import assert_allclose, assert_array_equal

import darkmatter_jax as dm
from darkmatter_jax.runtime import devices
from darkmatter_jax.sweeps import kernel, remote
from darkmatter_jax.sweeps.kernel import Work, width_for


def run(fn=lambda key, point: jax.random.normal(key), **options):
    return dm.sweep(fn, {"a": [0.0, 1.0]}, **{"key": jax.random.key(0), "replications": 300} | options)


class Copying(Executor):
    """Runs a copy of each task at once, and counts the bytes."""

    sent = 0

    def submit(self, *task):
        message = pickle.dumps(task)
        self.sent += len(message)
        function, *arguments = pickle.loads(message)
        future = Future()
        future.set_result(function(*arguments))
        return future


def test_an_executor_gets_the_data_only_with_its_first_tasks(rng, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(remote, "cores", lambda: 1)
    data, executor = rng.normal(size=100_000), Copying()

    def pick(key, point):
        return jax.random.choice(key, data)

    assert_array_equal(run(pick, executor=executor, chunk_size=10).values, run(pick).values)
    assert data.nbytes < executor.sent < 2.2 * data.nbytes


def test_the_width_follows_the_work_and_the_devices():
    assert width_for(1600, Work(6000, 1, None), on_cpu=False) == 1024
    assert width_for(1600, Work(6000, 4, None), on_cpu=False) == 256
    assert width_for(1600, Work(10**9, 4, None), on_cpu=False) == 2**28 // 1600
    assert width_for(1600, Work(6000, 1, 50), on_cpu=False) == 50
    assert width_for(1600, Work(6000, 1, None), on_cpu=True) == 64


def test_a_sweep_that_runs_out_of_memory_goes_on_narrower(monkeypatch):
    def limited(inputs, start, count, width, capacity, run=kernel._run_lanes):
        if width > 20:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")
        return run(inputs, start, count, width, capacity)

    expected = run().values
    monkeypatch.setattr(kernel, "_run_lanes", limited)
    assert_allclose(run().values, expected, rtol=1e-13)


def test_an_accelerator_s_width_follows_the_compiled_program_s_memory(monkeypatch):
    def median(key, point):
        return jax.numpy.sort(jax.random.normal(key, (1000,)))[500]

    def watched(*arguments, run=kernel._run_lanes):
        widths.add(arguments[3])
        return run(*arguments)

    widths, watched.lower = set(), kernel._run_lanes.lower
    monkeypatch.setattr(kernel, "_run_lanes", watched)
    monkeypatch.setattr(kernel, "is_cpu", lambda _: False)
    monkeypatch.setattr(devices, "free_memory", lambda _: 10**6)
    run(median)
    assert 1 < min(widths) <= max(widths) < 10**6 / 2 / 8000


def test_a_checkpoint_resumes_with_an_accelerator_s_policy(tmp_path, monkeypatch):
    def study(key, point):
        return dm.tilt(jax.random.normal(key, (20, 1))).eta

    expected = run(study, checkpoint=tmp_path, chunk_size=200).values
    max(tmp_path.glob("lanes-*")).unlink()
    monkeypatch.setattr(kernel, "is_cpu", lambda _: False)
    assert_allclose(run(study, checkpoint=tmp_path).values, expected, rtol=1e-10)


@pytest.mark.skipif(sys.platform == "win32", reason="JAX has no GPU there")
def test_workers_claim_different_cards_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    orders = ["012", "012", "120", "120"]
    assert [order[remote.claim(list(order))] for order in orders] == ["0", "1", "2", "1"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:os.fork")
def test_process_pools_work_or_are_refused():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool, pytest.raises(ValueError, match="spawn"):
        run(executor=pool)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_array_equal(run(executor=pool).values, run().values)


@pytest.mark.slow
def test_ctrl_c_stops_a_chunk_that_would_take_hours():
    source = """
import signal, darkmatter_jax as dm, jax
from darkmatter_jax.sweeps.kernel import Kernel
signal.signal(signal.SIGINT, signal.default_int_handler)
run = Kernel.run
Kernel.run = lambda *task: (run(*task), print(flush=True))[0]
draw = lambda key, _: jax.random.normal(key, (100_000,)).mean()
dm.sweep(draw, {"a": [0]}, key=jax.random.key(0), replications=10**7, chunk_size=10**7)
"""
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()


@pytest.mark.slow
def test_dask_gets_the_data_once_and_each_worker_takes_its_own_device(tmp_path):
    run_python(f"""
import os, pickle
os.environ.update(JAX_NUM_CPU_DEVICES="2", TMPDIR={str(tmp_path)!r})
import darkmatter_jax as dm, jax, numpy as np
from darkmatter_jax.sweeps.remote import own_device
from distributed import Client
data, sent = np.random.default_rng(0).normal(size=10**6), []
def run(**options):
    pick = lambda key, point: jax.random.choice(key, data)
    return dm.sweep(pick, {{"a": [0]}}, key=jax.random.key(0), replications=600, chunk_size=10, **options).values
with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
    executor = client.get_executor()
    submit = executor.submit
    executor.submit = lambda *task: sent.append(len(pickle.dumps(task))) or submit(*task)
    np.testing.assert_array_equal(run(executor=executor), run())
    assert data.nbytes < sum(sent) < 1.1 * data.nbytes
    assert not client.list_datasets()
    assert sorted(client.run(lambda: own_device().id).values()) == [0, 1]
    assert set(client.run(os.getenv, "XLA_PYTHON_CLIENT_PREALLOCATE").values()) == {{"false"}}
""")


@pytest.mark.slow
def test_a_dask_cluster_survives_the_loss_of_a_worker(tmp_path):
    run_python(f"""
import os, pathlib, threading, time
import darkmatter_jax as dm, jax, numpy as np, psutil
from distributed import Client
folder, killed = pathlib.Path({str(tmp_path)!r}), []
def run(**options):
    draw = lambda key, point: point["scale"] * jax.random.normal(key, (100_000,)).mean()
    grid = {{"scale": [1.0, 2.0]}}
    return dm.sweep(draw, grid, key=jax.random.key(0), replications=300, chunk_size=10, **options).values
def kill(pid):
    while not (saved := len(list(folder.glob("lanes-*")))):
        time.sleep(0.005)
    psutil.Process(pid).kill()
    killed.append(saved)
with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
    threading.Thread(target=kill, args=[min(client.run(os.getpid).values())], daemon=True).start()
    values = run(executor=client.get_executor(), checkpoint=folder)
assert killed[0] < 30
np.testing.assert_allclose(values, run(), rtol=1e-11)
""")
