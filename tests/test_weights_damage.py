"""Damaged and oversized files: only `ValueError` comes out, quickly and in little memory."""

import collections
import contextlib
import functools
import gzip
import io
import json
import pickle
import random
import sys
import tarfile
import time
import tracemalloc
import zipfile
from pathlib import Path

import dill
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import core, serialization
from safetensors.numpy import save

import jaxutils as ju

resource = pytest.importorskip("resource")
DATA = Path(__file__).parent / "data"


def npy(shape, data):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header + data


def zipped(member, claimed_size=None):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w.npy", member)
        archive.filelist[0].file_size = claimed_size or len(member)
    return file.getvalue()


def torch_zip(data_pkl):
    "A PyTorch file around this pickle, with 24 bytes of storage."
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", data_pkl)
        archive.writestr("model/data/0", bytes(24))
    return file.getvalue()


def tensor(offset, size, stride, count=6):
    storage = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nI%d\ntQ" % count
    return b"ctorch._utils\n_rebuild_tensor\n(%sI%d\n(I%d\nt(I%d\nttR" % (storage, offset, size, stride)


def oversized():
    "Files that claim more than they hold, each with words of its refusal."
    doubled, loop, terabyte = (), [], (2**40).to_bytes(8, "little")
    for _ in range(60):
        doubled = (doubled, doubled)
    loop.append(loop)
    legacy = pickle.dumps(0x1950A86A20F9469CFC6C, 2) + b"N.N."
    objects = b"cnumpy\ndtype\n(VO8\ntR"
    array = b"cnumpy.core.multiarray\n_reconstruct\n(tR"
    return [
        ("claims", b"\x80\x04\x8e" + terabyte + b"."),
        ("claims", b"\x80\x04\x8d" + terabyte + b"."),
        ("claims", b"\x80\x05\x96" + terabyte + b"."),
        ("claims", b"\x80\x02\x8b\xff\xff\xff\x7f."),
        ("memo index", b"]p99999999999999999999\n."),
        ("repeat", pickle.dumps(doubled)),
        ("repeat", b"\x80\x02}" + pickle.dumps(doubled, 2)[2:-1] + b"Ns."),
        ("repeat", pickle.dumps([np.zeros(2**15)] * 10**4)),
        ("contains itself", pickle.dumps(loop)),
        ("nested", b"\x80\x02)" + b"\x85" * 20_000 + b"."),
        ("nested", b"\x80\x02)" + b"\x85" * 101 + b"."),
        ("nested", b"(" * 10**6),
        ("bytes should be", b"cbuiltins\nbytearray\n(I1000000000000\ntR."),
        ("as many as its shape", array + b"(I1\n(I1000000000\nt" + objects + b"I00\n]tb."),
        ("raw bytes are Python objects", b"cnumpy.core.multiarray\nscalar\n(" + objects + b"C\x08AAAAAAAAtR."),
        ("nested", b"\x91" * 10**6 + b"\x00"),
        ("nested", b"\x91" * 101 + b"\x00"),
        ("claims", b"\xdd\x00\x0f\x00\x00" * 500 + bytes(2**20)),
        ("claims", b"\x81\xa1w\xc9\x7f\xff\xff\x00\x01"),
        ("needs", zipped(npy((10**12,), b"1234"))),
        ("claims", zipped(npy((5 * 10**7,), b"1234"), 2 * 10**8 + len(npy((5 * 10**7,), b"")))),
        ("more bytes than its shape", zipped(npy((1,), b"12345678"))),
        ("unpack", zipped(npy((1,), b"1234"), 2**40)),
        ("nested|recursion", b'{"weight_map":' + b"[" * 10**6),
        ("claims", terabyte + b'{"w":{"dtype":"F32"}}'),
        ("outside its storage", torch_zip(tensor(2**62, 1, 1) + b".")),
        ("outside its storage", torch_zip(tensor(0, 5, 2**62) + b".")),
        ("not counts", torch_zip(tensor(-1, 1, 1) + b".")),
        ("too much", torch_zip(tensor(0, 2**40, 0) + b".")),
        ("too much", torch_zip(b"(" + tensor(0, 2**24, 0) * 5 + b"l.")),
        ("claims", torch_zip(tensor(0, 1, 1, count=2**40) + b".")),
        ("too much", torch_zip(b"(" + tensor(0, 2**24, 0) + b"2" * 4 + b"l.")),
        ("nested", torch_zip(b"\x80\x02)" + b"\x85" * 20_000 + b".")),
        ("claims", legacy + tensor(0, 1, 1, count=2**40) + b".(V0\nl." + terabyte),
        ("cut short", torch_zip(b"}.")[:-30]),
        ("unpacks", gzip.compress(b"\x80\x04") + gzip.compress(bytes(2**22)) * 80),
        ("unpacks", gzip.compress(zipped(npy((1,), b"1234"), 2**28 + 10**5) + bytes(10**4))),
        ("nested", gzip.compress(b"\x91" * 10**6 + b"\x00")),
        ("nested", functools.reduce(lambda data, _: b"\xc7%c\x04\x91" % (len(data) + 1) + data, range(50), b"\x00")),
    ]


def check_refusals(path):
    for words, data in oversized():
        path.write_bytes(data)
        tracemalloc.start()
        with pytest.raises(ValueError, match=words):
            ju.load_weights(path)
        assert tracemalloc.get_traced_memory()[1] < 2**25, data[:40]
        tracemalloc.stop()
    path.write_bytes(b"\x80\x02]r\xff\xff\xff\xff.")  # the standard unpickler sizes its memo by this index
    assert ju.load_weights(path) == []


def sound_files(folder):
    flat = {"w": np.arange(6, dtype=np.float32).reshape(2, 3).T, "b": np.ones(2, jnp.bfloat16)}
    state = [core.freeze(flat), optax.TraceState(jnp.ones(1)), np.float32(1), {1j.imag}, np.array([None, "text"])]
    files = [pickle.dumps(state, protocol) for protocol in (0, 2, 4, 5)]
    files.append(dill.dumps([flat, jax.random.key(0), lambda x: x]))
    for write in (np.savez, np.savez_compressed):
        write(file := io.BytesIO(), **flat)
        files.append(file.getvalue())
    files.append(serialization.to_bytes({"params": flat, "z": 1j, "step": np.int32(1)}))
    files += [(DATA / "pytorch" / name).read_bytes() for name in ("views.legacy.pt", "linear.zip.pt", "linear.pkl")]
    files.append((DATA / "pytorch/linear.tar.pt").read_bytes().rstrip(b"\0").ljust(4608, b"\0"))
    np.save(file := io.BytesIO(b"{}\n"), flat["w"])
    np.save(file, flat)
    files += [b"{}\n" + file.getvalue(), gzip.compress(files[2], mtime=0)]
    (folder / "shard").write_bytes(shard := save({"w": np.ones(2)}))
    return [*files, shard, json.dumps({"weight_map": {"w": "shard"}}).encode()]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        size, new = rng.choice(
            [
                (1, rng.randbytes(1)),
                (1, bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])),
                (4, b"\xff\xff\xff\x7f"),
                (rng.randrange(1, 9), b""),
                (0, data[other : other + rng.randrange(1, 30)]),
                (len(data), b""),
            ]
        )
        data[at : at + size] = new
    return bytes(data)


def outcome(path, save):
    "Whether `path` is opened or refused. It may take no other way out, and no long time."
    start = time.process_time()
    try:
        tree = ju.load_weights(path)
    except ValueError as error:
        assert path.name in str(error) and str(error).isprintable(), error
        tree = error
    else:
        ju.summarize(tree)
        if save:
            ju.save_pytree(tree, path.parent / "converted")
    assert time.process_time() - start < 5
    return "refused" if isinstance(tree, ValueError) else "opened"


def check_mutations(path, files, rounds):
    rng, outcomes = random.Random(0), collections.Counter()
    for sound in files:
        for i in range(rounds):
            path.write_bytes(mutate(sound, rng))
            outcomes[outcome(path, save=i % 10 == 0)] += 1
    assert min(outcomes["opened"], outcomes["refused"]) > rounds // 4, outcomes


def check_pickles_inside_zips(path, rounds):
    "A checksum would stop a mutation of the zip before the pickle is read, so the zip is made again around it."
    rng, outcomes = random.Random(1), collections.Counter()
    for name in ("views.zip.pt", "checkpoint.zip.pt"):
        with zipfile.ZipFile(DATA / "pytorch" / name) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        for i in range(rounds):
            with zipfile.ZipFile(path, "w") as archive:
                for name, data in members.items():
                    archive.writestr(name, mutate(data, rng) if name.endswith("data.pkl") else data)
            outcomes[outcome(path, save=i % 10 == 0)] += 1
    assert len(outcomes) == 2, outcomes


def check_orbax(folder, rounds):
    rng, outcomes = random.Random(2), collections.Counter()
    with tarfile.open(DATA / "old_orbax.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    for path in (folder / "0.2.7/agg", folder / "0.5.3/plain"):
        files = sorted(file for file in path.rglob("*") if file.is_file())
        for _ in range(rounds):
            sound = (file := rng.choice(files)).read_bytes()
            file.write_bytes(mutate(sound, rng))
            outcomes[outcome(path, save=True)] += 1
            file.write_bytes(sound)
    assert len(outcomes) == 2, outcomes


@contextlib.contextmanager
def capped():
    "One more GiB of memory, and 900 more seconds of the processor."
    memory = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**30
    with contextlib.ExitStack() as restore:
        for limit, cap in ((resource.RLIMIT_AS, memory), (resource.RLIMIT_CPU, int(time.process_time()) + 900)):
            restore.callback(resource.setrlimit, limit, before := resource.getrlimit(limit))
            resource.setrlimit(limit, (cap, before[1]))
        yield


ROUNDS = pytest.mark.parametrize("rounds", [100, pytest.param(20_000, marks=pytest.mark.slow)])


@ROUNDS
@pytest.mark.skipif(sys.platform != "linux", reason="reads the size of the process from /proc")
@pytest.mark.filterwarnings("error")
def test_only_value_errors_come_out(tmp_path, monkeypatch, rounds):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 16)
    files, path = sound_files(tmp_path), tmp_path / "mutant.bin"  # this starts JAX's threads, which reserve much
    with capped():
        check_refusals(path)
        check_mutations(path, files, rounds)
        check_pickles_inside_zips(path, rounds // 3)


@ROUNDS
def test_mutations_of_orbax_folders(tmp_path, rounds):
    check_orbax(tmp_path, rounds // 20)  # with no cap, which TensorStore's threads would fill
