"""`Checkpoints.save(..., wait=False)`: its own copy, one at a time, and no error lost."""

import errno
import os
import subprocess
import sys
import threading
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxutils as ju
from jaxutils._storage import tree_file


@pytest.fixture
def disk(monkeypatch):
    """Nothing is written until this is set."""
    free, write = threading.Event(), tree_file.write_tensors
    monkeypatch.setattr(tree_file, "write_tensors", lambda *arguments: free.wait(60) and write(*arguments))
    yield free
    free.set()


def test_the_tree_may_be_overwritten_donated_and_deleted(tmp_path, disk):
    grid = np.arange(2**16, dtype=np.float32).reshape(256, 256)
    columns = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("x",)), jax.P(None, "x"))
    on_host = [grid.copy(), grid.copy().T, np.array(["a", None], object)]
    on_devices = [
        jnp.asarray(grid) + 0,
        jax.device_put(grid, columns) + 0,
        jnp.ones(3, jnp.bfloat16),
        jnp.ones(3, "int4"),
    ]
    expected = [grid, grid.T, ["a", None], grid, grid, [1, 1, 1], [1, 1, 1]]
    tree = {"arrays": on_host + on_devices, "key": jax.random.key(3)}

    (checkpoints := ju.Checkpoints(tmp_path)).save(1, tree, wait=False)
    for x in on_host:
        x[...] = 0
    for x in on_devices[:2]:
        jax.jit(jnp.negative, donate_argnums=0)(x).block_until_ready()
    for x in [*on_devices, tree.pop("key")]:
        x.delete()
    disk.set()
    found = checkpoints.restore()[1]
    assert found["key"] == jax.random.key(3)
    for x, y in zip(found["arrays"], expected, strict=True):
        assert_array_equal(x.tolist(), y)


def test_one_more_copy_and_no_more(tmp_path):
    tree, folders = [np.ones(2**21) for _ in range(2)], [ju.Checkpoints(tmp_path / name, keep=1) for name in "ab"]
    tracemalloc.start()
    try:
        for step in range(4):
            folders[step // 3].save(step, tree, wait=False)
        folders[1].wait()
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 2**20 and 2**25 <= peak < 1.1 * 2**25
    assert [folder.steps() for folder in folders] == [[2], [3]]


def test_any_handle_on_the_folder_waits(tmp_path, disk, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (checkpoints := ju.Checkpoints("run")).save(1, "one", wait=False)
    monkeypatch.chdir(tmp_path.parent)
    threading.Timer(0.05, disk.set).start()
    assert ju.Checkpoints(tmp_path / "run").steps() == [1]
    monkeypatch.chdir(tmp_path)
    disk.clear()
    checkpoints.save(2, "two", wait=False)
    monkeypatch.chdir(tmp_path.parent)
    threading.Timer(0.05, disk.set).start()
    checkpoints.wait()
    assert ju.load_pytree(tmp_path / "run/step_00000002") == "two"


@pytest.mark.parametrize("call", ["wait", "steps", "restore", "save", "background save"])
def test_the_next_call_raises_the_error_once(tmp_path, monkeypatch, caplog, call):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    (checkpoints := ju.Checkpoints(tmp_path / "run", keep=1)).save(1, "one")
    with monkeypatch.context() as patch:
        patch.setattr(tree_file, "write_tensors", lambda file, *rest: "step_00000002" in file.name and full())
        checkpoints.save(2, "two", wait=False)
        (other := ju.Checkpoints(tmp_path / "other")).save(1, "waits for it, and does not take its error", wait=False)
        other.wait()
    assert "step 2" in caplog.text and "No space" in caplog.text
    with pytest.raises(OSError, match="No space"):
        checkpoints.save(3, "three", wait=call == "save") if "save" in call else getattr(checkpoints, call)()
    assert checkpoints.restore() == (1, "one") and os.listdir(tmp_path / "run") == ["step_00000001"]


def test_bad_input_is_refused_at_once(tmp_path):
    for step, tree in ((1, [len]), (0.5, "half")):
        with pytest.raises(TypeError):
            ju.Checkpoints(tmp_path).save(step, tree, wait=False)
    assert ju.Checkpoints(tmp_path).steps() == []


ENDING = """
import atexit, logging, os, sys, time, numpy as np, jaxutils as ju
from jaxutils._storage import tree_file
os.chdir(sys.argv[1])
logging.disable()
write = tree_file.write_tensors
tree_file.write_tensors = lambda *arguments: time.sleep(0.2) or write(*arguments)
tree = [np.ones(2**20)] * 2
atexit.register(lambda: ju.Checkpoints("late").save(1, ju.Checkpoints("slow").restore()[1], wait=False))
open("file", "w").close()
ju.Checkpoints("file").save(7, tree, wait=False)
ju.Checkpoints("slow").save(1, tree, wait=False)
if os.fork() == 0:
    ju.Checkpoints("slow").wait()
    os._exit(0)
os.wait()
(log := open("log", "w")).write("never closed")
"""


def test_the_end_of_a_program(tmp_path):
    """A running save finishes, a failed one is reported, a forked child waits for neither, and `atexit` can save."""
    done = subprocess.run([sys.executable, "-c", ENDING, tmp_path], capture_output=True, text=True, timeout=120)
    assert "NotADirectoryError" in done.stderr and "step 7" in done.stderr and "atexit" not in done.stderr
    assert all(ju.Checkpoints(tmp_path / name).restore()[1][1].all() for name in ("slow", "late"))
    assert done.returncode == 120 and (tmp_path / "log").read_text() == "never closed"
