"""`Checkpoints` in two real processes on loopback, with two devices each. They run this file as a script."""

import ipaddress
import os
import socket
import subprocess
import sys
from pathlib import Path

import fsspec
import jax
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from numpy.testing import assert_array_equal

import jaxutils as ju
from jaxutils._files.processes import on_first
from jaxutils._storage.tree_file import read_safetensors

GRID = np.arange(32, dtype=np.float32).reshape(4, 8)
KEY_DATA = np.arange(8, dtype=np.uint32).reshape(4, 2)


def put(x, *spec):
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("hosts", "local"))
    return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, jax.P(*spec)), x.__getitem__)


def state(step, axis):
    return {
        "w": put(GRID + step, axis),
        "half": put(GRID.astype(jax.numpy.bfloat16), None, axis),
        "codes": put((GRID % 16).astype(jax.numpy.uint4), axis),
        "keys": jax.random.wrap_key_data(put(KEY_DATA, axis)),
        "rng": jax.random.wrap_key_data(put(KEY_DATA[step % 4])),
        "own": jax.numpy.full(2, step),
        "step": step,
    }


def assert_same(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        if not isinstance(b, jax.Array):
            assert a == b
            continue
        assert a.dtype == b.dtype and a.sharding.is_equivalent_to(b.sharding, b.ndim)
        if jax.dtypes.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        for ours, theirs in zip(a.addressable_shards, b.addressable_shards, strict=True):
            assert_array_equal(ours.data, theirs.data)


def cut_largest(folder):
    largest = max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-1])


class Shared(LocalFileSystem):
    """A store that both processes reach by URL."""

    protocol = "shared"


def worker(index, address, folder):
    jax.config.update("jax_enable_compilation_cache", False)  # with it, CPU processes can hang under JAX 0.12.1
    jax.distributed.initialize(
        address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    whole, spread = ju.Checkpoints(folder / "whole", keep=2), ju.Checkpoints(folder / "spread", keep=2)
    with pytest.raises(FileNotFoundError):
        whole.restore()

    for step in (1, 2, 3):  # split within each host only
        whole.save(step, state(step, "local"))
    assert whole.steps() == [2, 3] and "orbax.checkpoint" not in sys.modules
    assert_same(whole.restore(state(0, "hosts"))[1], state(3, "hosts"))
    on_first(lambda: cut_largest(folder / "whole/step_00000003"))
    with pytest.warns(UserWarning, match="step 3 aside"):
        assert whole.restore()[0] == 2

    for step in (5, 6):  # on several processes, a background save is done when it returns
        whole.save(step, state(step, "local"), wait=False)
        assert ju.load_pytree(folder / f"whole/step_{step:08d}")["step"] == step
    fsspec.register_implementation("shared", Shared)
    far = ju.Checkpoints(f"shared://{folder}/far", keep=2)
    with pytest.raises(ValueError, match="spread over several hosts.*shared://"):
        far.save(1, state(0, "hosts"))
    for step in (1, 2, 3):
        far.save(step, state(step, "local"))
    on_first(lambda: cut_largest(folder / "far/step_00000003"))
    with pytest.warns(UserWarning, match="shared://.*step 3 aside"):
        assert_same(far.restore(state(0, "hosts")), (2, state(2, "hosts")))

    with pytest.raises(TypeError, match="odd"):
        whole.save(4, {"odd": object() if index else 1})
    with pytest.raises(ValueError, match="same in every process"):
        whole.save(4 + index, 1)
    with pytest.raises(ValueError, match="Checkpoints"):
        ju.save_pytree(state(0, "hosts"), folder / "refused")

    for step, value in ((1, 1), (2, 0), (2, 2), (3, 3)):
        spread.save(step, state(value, "hosts"))
    assert spread.steps() == [2, 3] and len(list(folder.glob("spread/*/shards-*"))) == 2
    for axis in ("hosts", ("hosts", "local"), None):
        assert_same(spread.restore(state(0, axis))[1], state(3, axis))
    assert_array_equal(spread.restore()[1]["w"], GRID + 3)
    assert_same(ju.Checkpoints(f"shared://{folder}/spread").restore(state(0, "hosts")), (3, state(3, "hosts")))
    if index == 1:  # one process alone can look at a step
        assert_array_equal(ju.load_pytree(folder / "spread/step_00000003")["w"], GRID + 3)
    with pytest.raises(ValueError, match="like does not match"):
        spread.restore(state(0, "hosts") | ({"w": put(GRID[:2])} if index else {}))
    on_first(lambda: cut_largest(next(folder.glob("spread/step_00000003/shards-*"))))
    with pytest.warns(UserWarning, match="step 3 aside"):
        assert_same(spread.restore(state(0, "hosts")), (2, state(2, "hosts")))
    jax.distributed.shutdown()


def host_name_is_loopback():
    try:
        found = socket.getaddrinfo(socket.gethostname(), None)
    except OSError:
        return False
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


@pytest.mark.skipif(not host_name_is_loopback(), reason="Gloo would listen on the host name's address")
def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    workers = []
    try:
        for index in "01":
            with open(tmp_path / f"{index}.log", "w") as log:
                command = [sys.executable, __file__, index, address, tmp_path]
                workers.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
        codes = [process.wait(timeout=300) for process in workers]
    finally:
        for process in workers:
            process.kill()
    assert codes == [0, 0], "\n".join(log.read_text() for log in tmp_path.glob("*.log"))

    step, tree = ju.Checkpoints(tmp_path / "spread").restore()  # and afterwards on one machine
    assert step == tree["step"] == 2 and read_safetensors(tmp_path / "spread/step_00000002/tree.safetensors", True)[
        "w"
    ].shape == (4, 8)
    assert_array_equal(tree["w"], GRID + 2)
    assert_array_equal(jax.random.key_data(tree["keys"]), KEY_DATA)
    assert_same(ju.Checkpoints(tmp_path / "spread").restore(state(0, "hosts"))[1], state(2, "hosts"))


if __name__ == "__main__":
    try:
        worker(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
    except BaseException:  # an ordinary exit would wait for the other process
        sys.excepthook(*sys.exc_info())
        os._exit(1)
