import errno
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import location, run_python
from numpy.testing import assert_allclose, assert_array_equal

import darkmatter_jax as dm
from darkmatter_jax.sweeps.kernel import Kernel

KEY, GRID, DATA = jax.random.key(0), {"scale": [1.0, 2.0]}, np.arange(3.0)


def draw(key, point, data=DATA):
    return {"x": point["scale"] * jax.random.normal(key, (3,)) + data}


def run(folder, fn=draw, grid=GRID, **options):
    return dm.sweep(fn, grid, **{"key": KEY, "replications": 20, "chunk_size": 8, "checkpoint": folder} | options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def computed(monkeypatch):
    """The lanes that have been run."""
    lanes, original = [], Kernel.run
    monkeypatch.setattr(Kernel, "run", lambda self, *task: lanes.extend(range(*task[:2])) or original(self, *task))
    return lanes


def test_only_missing_and_torn_tasks_are_run_again(tmp_path, computed):
    expected = run(tmp_path).values["x"]
    first, second, third, *_ = sorted(tmp_path.glob("lanes-*"))
    first.unlink()
    second.write_bytes(second.read_bytes()[:100])
    damaged = bytearray(third.read_bytes())
    damaged[250] ^= 1
    third.write_bytes(damaged)
    (tmp_path / "sweep.json").write_text('{"form')
    computed.clear()
    assert_array_equal(run(tmp_path, chunk_size=5).values["x"], expected)
    assert sorted(computed) == list(range(24))


def test_more_and_fewer_replications_reuse_what_is_there(tmp_path, computed):
    expected = run(None, replications=30).values["x"]
    run(tmp_path)
    computed.clear()
    assert_array_equal(run(tmp_path, replications=7).values["x"], expected[:, :7])
    assert_array_equal(run(tmp_path, replications=30).values["x"], expected)
    assert sorted(computed) == list(range(40, 60))
    assert_array_equal(dm.load_sweep(tmp_path).values["x"], expected)


@pytest.mark.parametrize("interruption", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interruption_keeps_what_was_saved(tmp_path, monkeypatch, computed, interruption):
    def failing(file, *arrays, save=np.savez, **named):
        if len(list(tmp_path.glob("lanes-*"))) == 2:
            file.write(b"half")
            raise interruption
        save(file, *arrays, **named)

    with monkeypatch.context() as patch, pytest.raises(type(interruption)):  # noqa: PT012
        patch.setattr(np, "savez", failing)
        run(tmp_path)
    assert not list(tmp_path.glob("*.partial"))
    with pytest.raises(ValueError, match="unfinished"):
        dm.load_sweep(tmp_path)
    computed.clear()
    resumed = run(tmp_path)
    assert len(computed) == 24
    assert_array_equal(resumed.values["x"], run(None).values["x"])


@pytest.mark.parametrize("torn", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        {"key": jax.random.key(1)},
        {"common_random_numbers": True},
        {"grid": {"scale": [1.0, 3.0]}},
        {"fn": lambda key, point: draw(key, point, DATA + 1e-12)},
        {"fn": lambda key, point: {"y": draw(key, point)["x"]}},
        {"fn": lambda key, point: {"x": -draw(key, point)["x"]}},
    ],
)
def test_another_sweep_is_refused_and_changes_nothing(tmp_path, change, torn):
    run(tmp_path)
    if torn:
        (tmp_path / "sweep.json").write_text("")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="from another sweep"):
        run(tmp_path, **change)
    assert contents(tmp_path) == before


def test_two_writers_leave_one_sound_checkpoint(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda size: run(tmp_path, replications=300, chunk_size=size).values["x"], [7, 11])
    assert_array_equal(first, second)
    assert_array_equal(dm.load_sweep(tmp_path).values["x"], first)


@pytest.mark.slow
def test_another_process_resumes_a_study_of_fits_and_it_loads_without_its_function(tmp_path, computed):
    source = 'lambda key, p: dm.gmm(location, {"m": 0.0}, jax.random.normal(key, (30, 2)), "one-step", dm.Robust())'
    run_python(f"""
import darkmatter_jax as dm, jax
location = lambda p, x: dict(mean=x - p["m"])
dm.sweep({source}, {GRID}, key=jax.random.key(0), replications=20, checkpoint={str(tmp_path)!r})
""")
    resumed, loaded = run(tmp_path, eval(source, {"dm": dm, "jax": jax, "location": location})), dm.load_sweep(tmp_path)
    assert not computed
    assert_array_equal(loaded.values["params"]["m"], resumed.values.params["m"])
    assert loaded.to_frame().equals(resumed.to_frame())


def test_a_version_1_checkpoint_opens(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "checkpoint_v1", tmp_path / "copy")
    loaded = dm.load_sweep(folder)
    assert loaded.grid.to_dict()["columns"] == {"a": [1.0, 2.0], "n": [0, 1, 2]}
    assert_allclose(loaded.values["sum"], np.add.outer([1, 2], [0, 1, 2])[..., None] * np.ones(2))
    assert loaded.values["draws"][0].shape == (2, 3, 2, 2)
    manifest = json.loads((folder / "sweep.json").read_text())
    (folder / "sweep.json").write_text(json.dumps(manifest | {"version": 99}))
    with pytest.raises(ValueError, match="newer release"):
        dm.load_sweep(folder)


def test_a_file_of_the_user_s_is_never_replaced(tmp_path):
    (tmp_path / "sweep.json").write_text("// my settings")
    with pytest.raises(ValueError, match="another file"):
        run(tmp_path)
    assert contents(tmp_path) == {"sweep.json": b"// my settings"}


def test_a_function_that_cannot_be_identified_gets_no_checkpoint(tmp_path):
    with pytest.raises(ValueError, match="calls back into Python"):
        run(
            tmp_path,
            lambda key, p: jax.pure_callback(np.sqrt, p["scale"], jax.random.uniform(key), vmap_method="sequential"),
        )


@pytest.fixture(params=["version 1", "new"])
def finished(request, tmp_path):
    """A folder with a finished sweep, and its frame."""
    if request.param == "new":
        return tmp_path, run(tmp_path).to_frame()
    folder = shutil.copytree(Path(__file__).parent / "checkpoint_v1", tmp_path / "copy")
    return folder, dm.load_sweep(folder).to_frame()


def test_a_lost_marker_loses_nothing(finished):
    folder, frame = finished
    next(folder.glob("replications-*")).unlink()
    assert dm.load_sweep(folder).to_frame().equals(frame)
    max(folder.glob("lanes-*")).unlink()
    with pytest.raises(ValueError, match="unfinished"):
        dm.load_sweep(folder)


def test_an_altered_grid_is_noticed(finished):
    path = finished[0] / "sweep.json"
    path.write_text(path.read_text().replace("[1.0, 2.0]", "[1.0, 3.0]"))
    with pytest.raises(ValueError, match="altered"):
        dm.load_sweep(path.parent)


def test_the_same_call_mends_an_altered_manifest(tmp_path, computed):
    expected = run(tmp_path).to_frame()
    path = tmp_path / "sweep.json"
    path.write_text(path.read_text().replace('"x"', '"y"'))
    with pytest.raises(ValueError, match="altered"):
        dm.load_sweep(tmp_path)
    computed.clear()
    run(tmp_path)
    assert not computed
    assert dm.load_sweep(tmp_path).to_frame().equals(expected)


def test_a_disk_without_hard_links_will_do(tmp_path, monkeypatch):
    monkeypatch.delattr("os.link")
    assert_array_equal(run(tmp_path).values["x"], dm.load_sweep(tmp_path).values["x"])
