"""Kills, full disks, rivals and damaged files.

The jobs that fork or cap their resources run this file as a script, in a process where JAX has started no threads.
"""

import errno
import fcntl
import itertools
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import xxhash

import jaxutils as ju
from jaxutils import checkpoints as checkpoints_module
from jaxutils._storage import container
from jaxutils._storage.tree_file import read_safetensors

FILE = "tree.safetensors"
HASHED_FROM = len('{"__metadata__":{"jaxutils.header_hash":"') + 16


def tree_of(step):
    return {"step": step, "arrays": [np.full(2**14, step)] * 3}


def step_of(tree):
    assert all((array == tree["step"]).all() for array in tree["arrays"])
    return tree["step"]


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def with_header(content, change):
    """A file whose header has been changed, and whose length and checksum are right again."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = change(content[8:end])
    if b"jaxutils.header_hash" in header[:HASHED_FROM]:
        rest = header[HASHED_FROM:]
        header = header[: HASHED_FROM - 16] + xxhash.xxh3_64_hexdigest(rest).encode() + rest
    return len(header).to_bytes(8, "little") + header + content[end:]


def kills(folder, size):
    rng, checkpoints, confirmed, leftovers = random.Random(0), ju.Checkpoints(folder / "run", keep=1), 0, 0
    for turn in range(120):
        if turn >= 8 * size and leftovers:
            break
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                for step in itertools.count(confirmed + 1):
                    checkpoints.save(step, tree_of(step))
                    ju.save_pytree(tree_of(step), folder / "one")
                    os.write(writer, step.to_bytes(8, "little"))
            finally:
                os._exit(1)
        os.close(writer)
        with open(reader, "rb") as reports:
            start, first = time.monotonic(), reports.read(8)
            time.sleep(rng.uniform(0, min(time.monotonic() - start, 0.03)))
            os.kill(child, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
            confirmed = int.from_bytes((first + reports.read())[-8:], "little")
        step, tree = checkpoints.restore()
        assert confirmed <= step == step_of(tree) <= confirmed + 1
        assert confirmed <= step_of(ju.load_pytree(folder / "one")) <= confirmed + 1
        leftovers += any(folder.rglob("*.partial"))
        confirmed = step + 1
        checkpoints.save(confirmed, tree_of(confirmed))
        ju.save_pytree(tree_of(confirmed), folder / "one")
        name = f"run/step_{confirmed:08d}"
        assert files_in(folder) == ["one", f"one/{FILE}", "run", name, f"{name}/{FILE}"]
    assert leftovers, "no kill came in the middle of a write"


def full_disk(folder):
    checkpoints = ju.Checkpoints(folder, keep=1)
    checkpoints.save(1, tree_of(1))
    before, (soft, hard) = files_in(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    size = (folder / before[1]).stat().st_size
    for room, step in itertools.product((0, 100, size // 2, size - 1), (1, 2)):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, hard))
        with pytest.raises(OSError):
            checkpoints.save(step, tree_of(2))
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
        assert files_in(folder) == before and step_of(checkpoints.restore()[1]) == 1


def mutate(rng, content):
    """A few changes: to bytes, and to whole numbers and words, which gets further into a parser."""
    words = b"-1 0 1e999 NaN 4294967296 99999999999999999999 null true [] {} [[ O V2 U9 U8 F64 dict key int".split()
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content) + 1)
        stop, new = start + rng.choice((0, 1, 1, 8, 10**6)), rng.randbytes(rng.choice((0, 1, 1, 8)))
        if rng.random() < 0.7 and (tokens := list(re.finditer(rb'\w+|\[[^][]*\]|"\w+"', content))):
            (start, stop), new = rng.choice(tokens).span(), rng.choice([*words, *rng.choices(tokens, k=20)])
        content = content[:start] + (new if isinstance(new, bytes) else new[0]) + content[stop:]
    return content


def fuzz(folder, size):
    arrays = {"a": np.arange(6.0).reshape(2, 3), "b": np.ones(0, np.int8), "c": np.array(True)}
    extras = {"z": np.array([1j]), 3: (1, 0.5, 2j, b"x", None, np.float32(1)), ("k", 1): ["text"]}
    extras["column"] = np.array([["a", None], [np.float32(1), 2]], object)
    ju.save_pytree(arrays | extras, folder / "ours")
    safetensors.numpy.save_file(arrays, folder / "theirs", {"format": "np"})
    (folder / "treedef.json").write_text('{"a": true, "b": [true, null, true, false], "c": false}')
    with open(folder / "data.npy", "wb") as file:
        for leaf in (arrays["a"].T, arrays["b"], extras["column"], "text", 0.5):
            np.save(file, leaf)

    if sys.platform == "linux":
        cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**28
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    rng = random.Random(0)
    for path, load in [
        (folder / "ours" / FILE, lambda: ju.load_pytree(folder / "ours")),
        (folder / "theirs", lambda: read_safetensors(folder / "theirs")),
        (folder / "data.npy", lambda: ju.load_pytree(folder)),
        (folder / "treedef.json", lambda: ju.load_pytree(folder)),
    ]:
        good, refused = path.read_bytes(), 0
        with open(path, "r+b", buffering=0) as file:
            for i in range(100 * size):
                resealed = i % 3 and path.suffix in ("", ".safetensors")
                file.seek(0)
                file.truncate(
                    file.write(with_header(good, lambda h: mutate(rng, h)) if resealed else mutate(rng, good))
                )
                signal.setitimer(signal.ITIMER_PROF, 2)  # seconds of processor time; it ends the process
                try:
                    load()
                except ValueError as error:
                    assert str(folder) in str(error), error
                    refused += 1
        assert 0 < refused < 100 * size
        path.write_bytes(good)
    signal.setitimer(signal.ITIMER_PROF, 0)


@pytest.mark.parametrize("size", ["2", pytest.param("15", marks=pytest.mark.slow)])
def test_kills_a_full_disk_and_mutations(tmp_path, size):
    done = subprocess.run([sys.executable, __file__, tmp_path, size], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


def test_every_flipped_bit_and_every_cut_is_noticed(tmp_path):
    ju.save_pytree({"w": np.arange(2, dtype=np.float32), 1: 0.25}, tmp_path)
    good = (tmp_path / FILE).read_bytes()
    flips = (good[:i] + bytes([good[i] ^ 1 << bit]) + good[i + 1 :] for i in range(len(good)) for bit in range(8))
    with open(tmp_path / FILE, "r+b", buffering=0) as file:
        for bad in itertools.chain(flips, [good + b"\0"], (good[:n] for n in range(len(good)))):
            file.seek(0)
            file.truncate(file.write(bad))
            with pytest.raises(ValueError, match=f"{FILE} is damaged"):
                ju.load_pytree(tmp_path)
            with pytest.raises(ValueError, match=FILE):
                read_safetensors(tmp_path / FILE)


@pytest.mark.parametrize(
    "header, message",
    [
        (b"[" * 10**6, "nested more than 200 levels"),
        (b'{"w":{"dtype":"F32","shape":[1099511627776],"data_offsets":[0,4398046511104]}}', "header describes"),
        (b'{"w":{"dtype":"F32","shape":[0,4611686018427387904],"data_offsets":[0,0]}}', "no array can have"),
        (json.dumps({"w": {"dtype": "U8", "shape": [9] * 10**5, "data_offsets": [0, 0]}}).encode(), "at most 64"),
    ],
    ids=["deep", "terabytes", "empty but vast", "axes"],
)
def test_headers_past_the_limits(tmp_path, header, message):
    (tmp_path / FILE).write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ValueError, match=message):
        read_safetensors(tmp_path / FILE)


def test_a_header_too_long_is_not_read(tmp_path):
    (tmp_path / FILE).write_bytes((100_000_001).to_bytes(8, "little"))
    with pytest.raises(ValueError, match="limit is 100,000,000"):
        ju.load_pytree(tmp_path)


def test_a_failed_sync_keeps_the_old_tree(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    ju.save_pytree(1, tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        ju.save_pytree(2, tmp_path)
    assert ju.load_pytree(tmp_path) == 1 and files_in(tmp_path) == [FILE]


@pytest.mark.filterwarnings("error")
def test_savers_and_readers_at_once(tmp_path):
    checkpoints, steps = ju.Checkpoints(tmp_path / "run", keep=1), itertools.count()

    def save(times):
        for step in itertools.islice(steps, times):
            ju.save_pytree(tree_of(step), tmp_path / "one")
            checkpoints.save(step, tree_of(step))

    save(1)
    with ThreadPoolExecutor(3) as pool:
        savers = [pool.submit(save, 20) for _ in range(3)]
        while not all(saver.done() for saver in savers):
            step, tree = checkpoints.restore()
            assert step == step_of(tree) and step_of(ju.load_pytree(tmp_path / "one")) <= 60
        for saver in savers:
            saver.result()
    save(1)
    assert files_in(tmp_path) == ["one", f"one/{FILE}", "run", "run/step_00000061", f"run/step_00000061/{FILE}"]


def test_a_step_pruned_under_a_reader(tmp_path, monkeypatch):
    checkpoints, load = ju.Checkpoints(tmp_path, keep=1), checkpoints_module._load_step
    checkpoints.save(1, "one")

    def overtaken(folder, like):
        if checkpoints.steps() == [1]:
            checkpoints.save(2, "two")
        return load(folder, like)

    monkeypatch.setattr(checkpoints_module, "_load_step", overtaken)
    assert checkpoints.restore() == (2, "two")


def test_a_step_pruned_as_soon_as_it_has_its_name(tmp_path, monkeypatch):
    checkpoints, replace = ju.Checkpoints(tmp_path, keep=1), os.replace

    def overtaken(source, target):
        replace(source, target)
        if checkpoints.steps() == [1]:
            checkpoints.save(2, "two")

    monkeypatch.setattr(os, "replace", overtaken)
    checkpoints.save(1, "one")
    assert checkpoints.steps() == [2] and checkpoints.restore() == (2, "two")


def test_damaged_steps_are_kept_aside(tmp_path):
    checkpoints = ju.Checkpoints(tmp_path)
    for _ in range(2):
        checkpoints.save(0, "zero")
        (tmp_path / "step_00000000" / FILE).write_bytes(b"")
        with pytest.warns(UserWarning, match="step 0 aside"), pytest.raises(FileNotFoundError, match="damaged"):
            checkpoints.restore()
    assert sorted(os.listdir(tmp_path)) == ["step_00000000.damaged", "step_00000000.damaged-2"]


def test_a_later_version_is_not_damage(tmp_path):
    checkpoints, file = ju.Checkpoints(tmp_path), tmp_path / "step_00000002" / FILE
    for step in (1, 2):
        checkpoints.save(step, step)
    file.write_bytes(with_header(file.read_bytes(), lambda header: header.replace(b'version":"1"', b'version":"4"')))
    with pytest.raises(ValueError, match="version '4'.*upgrade"):
        checkpoints.restore()
    assert checkpoints.steps() == [1, 2]


def test_pruning_spares_other_files(tmp_path):
    checkpoints = ju.Checkpoints(tmp_path, keep=1)
    checkpoints.save(np.int32(1), "one")
    for name in ("step_00000001/notes.txt", "step_00000005", "7"):
        (tmp_path / name).write_text("mine")
    checkpoints.save(10**9, "two")
    assert checkpoints.steps() == [10**9] and (tmp_path / "step_00000001/notes.txt").exists()
    for bad, kind in ((-1, ValueError), (1.0, TypeError), (True, TypeError)):
        with pytest.raises(kind, match="step"):
            checkpoints.save(bad, "three")
    with pytest.raises(ValueError, match="keep"):
        ju.Checkpoints(tmp_path, keep=0)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("saved", [3, 4], ids=["saved over", "pruned"])
@pytest.mark.parametrize("linked", ["step", "files"])
def test_another_runs_step_is_not_changed_through_links(tmp_path, linked, saved):
    theirs, ours = tmp_path / "theirs/step_00000003", tmp_path / "ours/step_00000003"
    shutil.copytree(Path(__file__).parent / "format_v1/shards", theirs.parent)
    (theirs / f".{FILE}.0123456789abcdef.partial").write_bytes(b"theirs to tidy")
    (theirs / "shards-0123456789abcdef").mkdir()
    before = contents(theirs)
    (ours.parent if linked == "step" else ours).mkdir(parents=True)
    for path in [theirs] if linked == "step" else theirs.iterdir():
        (ours.parent / path.relative_to(theirs.parent)).symlink_to(path)

    ju.Checkpoints(ours.parent, keep=1).save(saved, "ours")
    assert contents(theirs) == before
    assert files_in(ours.parent) == [f"step_{saved:08d}", f"step_{saved:08d}/{FILE}"]


def test_a_failed_save_over_a_linked_step_keeps_it(tmp_path, monkeypatch):
    ju.Checkpoints(tmp_path / "theirs").save(1, "theirs")
    (tmp_path / "step_00000001").symlink_to("theirs/step_00000001")
    (tmp_path / "step_00000002").symlink_to("a disk that is not mounted")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="limit"):
        patch.setattr(container, "MAX_HEADER", 10)
        ju.Checkpoints(tmp_path).save(1, "ours")
    assert ju.Checkpoints(tmp_path).restore() == (1, "theirs")
    ju.Checkpoints(tmp_path).save(2, "ours")
    assert ju.Checkpoints(tmp_path).restore() == (2, "ours")


def fill_with_steps(folder, steps):
    ju.save_pytree("old", folder / "model")
    for step in steps:
        (folder / f"step_{step:08d}").mkdir()
        os.link(folder / "model" / FILE, folder / f"step_{step:08d}" / FILE)


@pytest.mark.parametrize("keeps_all", [True, False])
def test_a_save_does_not_look_at_every_step(tmp_path, monkeypatch, keeps_all):
    looks, listed = {}, []
    for name in ("listdir", "scandir", "stat"):
        call = getattr(os, name)
        monkeypatch.setattr(
            os, name, lambda *args, call=call, **kwargs: listed.append(args[0]) or call(*args, **kwargs)
        )
    for count in (3, 500):
        fill_with_steps(folder := tmp_path / str(count), range(count))
        for step in range(count, count + 6):
            ju.Checkpoints(folder, None if keeps_all else count).save(step, "new")
            if step == count:
                listed.clear()
        looks[count] = len(listed)
        assert ju.Checkpoints(folder).steps() == list(range(0 if keeps_all else 6, count + 6))
    assert looks[500] <= looks[3]


def test_a_large_folder_that_was_emptied_is_not_pruned_from_memory(tmp_path):
    checkpoints = ju.Checkpoints(tmp_path / "run", keep=40)
    fill_with_steps(tmp_path / "run", range(100, 140))
    checkpoints.save(140, "old")
    shutil.rmtree(tmp_path / "run")
    for step in range(3):
        checkpoints.save(step, "new")
    assert checkpoints.steps() == [0, 1, 2]


@pytest.mark.parametrize("answer", [None, errno.ENOTSUP, errno.EIO])
def test_macos_is_asked_to_flush_the_drive(tmp_path, monkeypatch, answer):
    calls = []

    def control(descriptor, request):
        calls.append(request)
        if answer:
            raise OSError(answer, os.strerror(answer))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    if answer == errno.EIO:
        with pytest.raises(OSError, match="Input/output"):
            ju.save_pytree(1, tmp_path)
    else:
        ju.save_pytree(1, tmp_path)
    assert calls == {None: [51, 51], errno.ENOTSUP: [51, "fsync"] * 2, errno.EIO: [51]}[answer]  # file, then folder


def test_a_read_may_give_less_than_was_asked_for(tmp_path, monkeypatch):
    read, tree = os.preadv, [np.arange(2**18, dtype=np.int32), np.arange(2**22, dtype=np.int32)]
    ju.save_pytree(tree, tmp_path)
    monkeypatch.setattr(os, "preadv", lambda file, to, start: read(file, [to[0][: 2**20 - 1]], start))
    assert all(map(np.array_equal, ju.load_pytree(tmp_path), tree))


@pytest.mark.slow
def test_an_array_of_more_than_2_gib(tmp_path, monkeypatch):
    asked, read = [], os.preadv
    (x := np.zeros(2**31 + 8, np.uint8))[-1] = 7
    ju.save_pytree(x, tmp_path)
    monkeypatch.setattr(os, "preadv", lambda file, to, start: asked.append(sum(map(len, to))) or read(file, to, start))
    assert ju.load_pytree(tmp_path)[-1] == 7 and max(asked) < 2**31
    (tmp_path / FILE).unlink()


@pytest.mark.parametrize("metadata", ["dropped", "kept"])
def test_a_file_that_the_safetensors_package_edited(tmp_path, metadata):
    ju.save_pytree(like := {"dense": {"w": np.ones(2)}}, tmp_path)
    with safetensors.safe_open(path := tmp_path / FILE, "np") as file:
        kept = file.metadata() if metadata == "kept" else None
    safetensors.numpy.save_file({"dense.w": np.full(2, 5.0)}, path, kept)
    for load in [ju.load_pytree, ju.load_weights][: 1 + bool(kept)]:
        with pytest.raises(ValueError, match=r"edited.*import_weights\(like, safetensors.numpy.load_file\(path\)\)"):
            load(path)
    assert ju.import_weights(like, safetensors.numpy.load_file(path))["dense"]["w"].tolist() == [5, 5]


def test_names_stay_text_in_errors(tmp_path):
    name, folder = "a\x1b[2J\nb", tmp_path / "c\x1b[2J\nd"
    (checkpoints := ju.Checkpoints(folder)).save(1, {name: np.ones(2)})
    ju.save_pytree({name: np.ones(2)}, folder / "cut")
    (folder / "cut" / FILE).write_bytes((folder / "cut" / FILE).read_bytes()[:-1] + b"x")
    for call, lines in [
        (lambda: ju.save_pytree({name: len}, folder), 1),
        (lambda: ju.load_pytree(folder), 1),
        (lambda: ju.load_pytree(folder / "cut"), 1),
        (lambda: checkpoints.restore(step=2), 1),
        (lambda: checkpoints.restore({name: len}), 1),
        (lambda: checkpoints.restore({name: np.ones(3)}), 2),
    ]:
        with pytest.raises((TypeError, ValueError, FileNotFoundError)) as error:
            call()
        assert [line.isprintable() for line in str(error.value).split("\n")] == [True] * lines


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    kills(Path(sys.argv[1], "kills"), int(sys.argv[2]))
    full_disk(Path(sys.argv[1], "full"))
    fuzz(Path(sys.argv[1], "fuzz"), int(sys.argv[2]))
