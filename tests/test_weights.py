"""Other people's files: pickles of any age, NumPy's and Equinox's files, msgpack, and what is only named."""

import argparse
import collections
import dataclasses
import datetime
import enum
import gzip
import io
import json
import math
import os
import pickle
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import chex
import cloudpickle
import dill
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import optax
import pytest
from flax import core, nnx, serialization
from safetensors.numpy import save_file

import jaxutils as ju

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture
def load(tmp_path):
    "Load these bytes from a file, and check that what loads can be saved."

    def load(data, **kwargs):
        (path := tmp_path / "weights.bin").write_bytes(data)
        if kwargs:
            return ju.load_haiku_file(path, **kwargs)
        tree = ju.load_weights(path)
        ju.save_pytree(tree, tmp_path / "converted")
        return tree

    return load


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), map(np.asarray, jax.tree.leaves(expected)), strict=True):
        assert type(a) is np.ndarray and a.flags.writeable and a.dtype.isnative
        assert (a.dtype.name, a.shape, a.tolist()) == (b.dtype.name, b.shape, b.tolist())


@pytest.mark.parametrize("dumps", [pickle.dumps, dill.dumps])
@pytest.mark.parametrize("protocol", range(6))
def test_arrays_in_every_protocol(load, dumps, protocol):
    arrays = [GRID, GRID.T, GRID.transpose(1, 0, 2), GRID[:, ::2], GRID[:0], np.array(2.5), GRID.astype(">f8")]
    arrays += [GRID.astype(d) for d in (bool, np.int64, np.complex64, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2)]
    arrays += [jnp.asarray(GRID), jnp.ones(2, jnp.bfloat16), np.array(["é", "bc"]), np.ones(3, jnp.int4)]
    arrays += [np.array(["2021-02-03"], "M8[D]"), np.array([5], "m8[10ms]")]
    assert_same(load(dumps(arrays, protocol)), arrays)


@dataclasses.dataclass(frozen=True)
class Schedule:
    peak: float
    steps: int


class Colour(enum.Enum):
    RED = 1


class Attributes(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


class Slotted:
    __slots__ = ("a",)


@pytest.mark.parametrize("dumps", [pickle.dumps, dill.dumps])
@pytest.mark.parametrize("protocol", range(6))
def test_standard_objects_become_plain(load, dumps, protocol):
    same = [b"", b"\xff" * 300, 2**70, 1j, np.float32(2), {("a", 1): 2, 3: 4}, collections.OrderedDict(z=1, a=2)]
    cases = [(x, x) for x in same] + [
        (Schedule(0.1, 5), {"peak": 0.1, "steps": 5}),
        (optax.TraceState(1), (1,)),
        (optax.EmptyState(), ()),
        (Attributes(a=1), {"a": 1}),
        (collections.defaultdict(list, a=[1]), {"a": [1]}),
        (collections.deque([1, 2], 5), [1, 2]),
        (types.SimpleNamespace(a=1), {"a": 1}),
        (argparse.Namespace(a=1), {"a": 1}),
        ({3}, [3]),
        (frozenset({3}), [3]),
        (bytearray(b"ab"), b"ab"),
        (Path("/runs/a"), "/runs/a"),
        (datetime.datetime(2021, 2, 3, 4), "2021-02-03T04:00:00"),
        (jnp.bfloat16, "bfloat16"),
        (np.dtype("float32"), "float32"),
        (np.array([{"a": 1}, None]), [{"a": 1}, None]),
        (math.sqrt, None),
        ([range(3), range(5, -1, -2), ...], [(0, 3, 1), (5, -1, -2), None]),
        (datetime.timedelta(2), (2, 0, 0)),
    ]
    found = load(dumps([given for given, _ in cases], protocol))
    assert repr(found) == repr([expected for _, expected in cases])


def test_slots_enums_and_generators(load):
    (slotted := Slotted()).a = 1
    found = load(pickle.dumps([slotted, {Colour.RED: 2}, np.random.default_rng(0), np.random.RandomState(0)]))
    assert found[:2] == [{"a": 1}, {(1,): 2}] and found[3][-1]["state"]["key"].shape == (624,)


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("protocol", [0, 2, 3])
def test_names_of_old_versions(load, protocol, trusted):
    params = {"net/linear": {"w": jnp.asarray(GRID), "b": jnp.ones(2, jnp.bfloat16)}}
    tree = [hk.data_structures.to_immutable_dict(params), core.freeze(params), Schedule(jnp.ones(1), jnp.ones(2))]
    data = pickle.dumps(tree, protocol)
    for new, old in {
        b"jax._src.array\n_reconstruct_array": b"jax._src.device_array\nreconstruct_device_array",
        b"numpy._core": b"numpy.core",
        b"ml_dtypes\n": b"jaxlib.xla_extension\n",
        f"{__name__}\n".encode(): b"project_that_is_gone\n",
    }.items():
        assert new in data
        data = data.replace(new, old)
    assert_same(load(data, trusted=trusted), [params, params, {"peak": jnp.ones(1), "steps": jnp.ones(2)}])


@pytest.mark.parametrize("trusted", [False, True])
def test_a_frozen_dict_from_before_it_had_reduce(load, trusted):
    data = b"\x80\x02cflax.core.frozen_dict\nFrozenDict\n)\x81N}(V_dict\n}Va\nK\x01sV_hash\nNu\x86b."
    assert load(data, trusted=trusted) == {"a": 1}


@pytest.mark.parametrize("spelling", ["looked up", "named"])
def test_functions_named_by_their_compiled_module(load, spelling):
    "Older dill wrote a compiled function as an attribute of the module that it was compiled in."
    old = {
        "looked up": b"cdill._dill\n_get_attr\n(cdill._dill\n_import_module\n(Vnumpy.core._multiarray_umath\ntRV%s\ntR",
        "named": b"cnumpy.core._multiarray_umath\n%s\n",
    }[spelling]
    data = pickle.dumps([GRID, jnp.ones(2), np.float32(3)], 3)
    for name in (b"_reconstruct", b"scalar"):
        assert (new := b"cnumpy._core.multiarray\n%s\n" % name) in data
        data = data.replace(new, old % name)
    chex.assert_trees_all_equal(load(data), [GRID, np.ones(2), 3])
    assert load(b"cdill._dill\n_get_attr\n(Vbuiltins\nVgetattr\ntR(cjax.numpy\nfloat32\nVdtype\ntR.") is None


@pytest.mark.parametrize("raw", [b"U\x04\x00\x00\x80?", rb"S'\x00\x00\x80?'" + b"\n"])
def test_python_2_strings(load, raw):
    dtype = b"cnumpy\ndtype\n(S'f4'\nI0\nI1\ntR(I3\nS'<'\nNNNI-1\nI-1\nI0\ntb"
    array = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR(I1\n(L1L\nt" + dtype
    assert_same(load(b"(dU\x02\xc3\xa9" + array + b"I00\n" + raw + b"tbs."), {"é": np.ones(1, np.float32)})


WRITE_STATES = """
import collections, dataclasses, enum, pickle, sys, typing, warnings
import chex, cloudpickle, dill, flax, flax.linen as nn, jax, jax.numpy as jnp, optax
from flax.training import train_state
warnings.simplefilter("ignore")
Pair = collections.namedtuple("Pair", "a b")
class Typed(typing.NamedTuple):
    a: int
    def twice(self): return 2 * self.a
@dataclasses.dataclass
class Plain:
    a: int
    b: list = dataclasses.field(default_factory=list)
@flax.struct.dataclass
class Struct:
    a: int
class Mode(enum.Enum):
    TRAIN = 1
class State(train_state.TrainState):
    key: typing.Any
params, tx = {"w": jnp.arange(3.0)}, optax.chain(optax.clip(1.0), optax.adam(optax.cosine_decay_schedule(0.1, 9)))
state = State.create(apply_fn=nn.Dense(2).apply, params=params, tx=tx, key=jax.random.key(7))
tree = [state, Pair(1, 2), Typed(3), Plain(4), Struct(5), Mode.TRAIN, jax.jit(lambda x: x), jax.nn.relu]
for name, dumps in {"dill": dill.dumps, "dill5": lambda x: dill.dumps(x, 5), "cloud": cloudpickle.dumps}.items():
    open(f"{sys.argv[1]}/{name}.pkl", "wb").write(dumps(tree[:7] if name == "cloud" else tree[:6] + tree[7:]))
"""


def test_whole_training_states_of_a_script(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-c", WRITE_STATES, tmp_path], check=True, timeout=600)
    for name in [name for name in sys.modules if name.partition(".")[0] in ("flax", "haiku", "dill", "cloudpickle")]:
        monkeypatch.setitem(sys.modules, name, None)  # none of them is needed
    assert len(paths := list(tmp_path.glob("*.pkl"))) == 3
    for path in paths:
        state, *others = tree = ju.load_haiku_file(path)
        assert others == [(1, 2), (3,), {"a": 4, "b": []}, {"a": 5}, (1,), None]
        assert (state["apply_fn"], state["tx"], state["key"].tolist()) == (None, (None, None), [0, 7])
        assert_same([state["params"], state["opt_state"][1][0][1]], [{"w": jnp.arange(3.0)}, {"w": jnp.zeros(3)}])
        ju.save_pytree(tree, tmp_path / "converted")


@pytest.mark.parametrize("dumps", [pickle.dumps, dill.dumps, cloudpickle.dumps])
def test_modules_and_keys_go_back_into_their_own_kind(load, dumps):
    def make(seed):
        linear = nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(seed)))
        return [linear, eqx.nn.Linear(2, 3, key=jax.random.key(seed)), jax.random.key(seed, impl="rbg")]

    found = ju.import_weights(make(0), load(dumps(make(1))), ignore=["1.*_features", "1.use_bias"])
    chex.assert_trees_all_equal(found[:2], make(1)[:2])
    assert found[2] == make(1)[2]
    assert load(dumps(jax.random.key(5)), trusted=True).tolist() == [0, 5]


@pytest.mark.parametrize(
    "program, name",
    [
        (b"cos\nmkdir\n(Vmade\ntR.", "mkdir"),
        (b"(Vmade\nios\nmkdir\n.", "mkdir"),
        (b"(cos\nmkdir\nVmade\no.", "mkdir"),
        (b"cos\nmkdir\n(Vmade\ntR0}.", "mkdir"),
        (b"cbuiltins\ngetattr\n(cdill._dill\n_import_module\n(Vos\ntRVmkdir\ntR(Vmade\ntR.", "mkdir"),
        (b"cfunctools\npartial\n(cos\nmkdir\nVmade\ntR(tR.", "partial"),
        (b"cdill._dill\n_eval_repr\n(Vopen('made', 'w')\ntR.", "_eval_repr"),
        (b"cdill._dill\n_eval_repr\n(Vopen('made', 'w')\ntR0}.", "_eval_repr"),
        (b"cjax._src.array\n_reconstruct_array\n(cos\nmkdir\n(Vmade\ntN}tR.", "mkdir"),
        (b"cdill._dill\n_create_array\n(cos\nmkdir\n(Vmade\ntNtR.", "mkdir"),
        (b"(ios\ngetcwd\n.", "getcwd"),
        (b"crandom\nseed\n(tR.", "seed"),
        (b"cio\nFileIO\n(Vmade\nVw\ntR.", "FileIO"),
    ],
)
def test_unknown_calls_are_refused(load, tmp_path, monkeypatch, program, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=f"weights.bin.*{name}.*trusted=True"):
        load(program)
    assert not os.path.exists("made")


def test_a_named_module_is_imported_only_if_trusted(load, tmp_path, monkeypatch):
    (tmp_path / "their_project.py").write_text("class State: pass")
    monkeypatch.syspath_prepend(tmp_path)
    data = b"\x80\x02ctheir_project\nState\n)\x81}Va\nK\x01sb."
    assert load(data) == {"a": 1} and "their_project" not in sys.modules
    assert isinstance(load(data, trusted=True), sys.modules.pop("their_project").State)


def npz(save=np.savez, **arrays):
    save(file := io.BytesIO(), **arrays)
    return file.getvalue()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(load, save):
    arrays = {"a/b": GRID.T, "half": GRID.astype(jnp.bfloat16), "big": GRID.astype(">i4"), "none": GRID[:0]}
    arrays |= {"step": np.array(3), "zeros": np.zeros(2**21 + 1, np.float32)[:: 1 if save is np.savez else 64]}
    chex.assert_trees_all_equal(found := load(npz(save, **arrays)), arrays | {"big": GRID.astype("i4")}, strict=True)
    assert all(array.flags.writeable for array in found.values())
    assert load(npz(save)) == {}


def test_flax_msgpack(load, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 40)
    arrays = {"chunked": GRID, "inner": {"half": jnp.ones(2, jnp.bfloat16), "empty": GRID[:0]}}
    assert_same(load(serialization.to_bytes(arrays)), arrays)
    assert_same(load(serialization.to_bytes(GRID[0, 0])), GRID[0, 0])
    others = {"list": [1, None, "text"], "scalar": np.float16(2), "z": 1 + 2j}
    assert repr(load(serialization.msgpack_serialize(others))) == repr(others)
    assert load(serialization.to_bytes({})) == {}


def test_sharded_safetensors(tmp_path):
    save_file({"a": GRID}, tmp_path / "1.safetensors")
    save_file({"b": GRID + 1}, tmp_path / "2.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}))
    for path in (index, tmp_path):
        assert_same(ju.load_weights(path), {"a": GRID, "b": GRID + 1})
    (tmp_path / "3.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    for shard, words in {
        "2.safetensors": "not there: 'a'",
        "3.safetensors": "Git LFS",
        "4.safetensors": "not beside it: 4",
        "../1.safetensors": "own folder",
        str(tmp_path / "1.safetensors"): "own folder",
    }.items():
        index.write_text(json.dumps({"weight_map": {"a": shard}}))
        with pytest.raises(ValueError, match=words):
            ju.load_weights(index)


@pytest.mark.parametrize("length", [0x280, 0x7B, 0x3C, 0x82, 0x4B50, 0x8B1F])
def test_safetensors_whose_length_looks_like_another_format(load, length):
    header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(length)
    assert load(length.to_bytes(8, "little") + header + b"\x07")["w"].tolist() == [7]


def test_npy_files_and_their_objects(load):
    np.save(file := io.BytesIO(), GRID.T)
    assert_same(load(file.getvalue()), GRID.T)
    np.save(file := io.BytesIO(), tree := {"conv": [GRID, jnp.ones(2)]})
    assert_same(load(file.getvalue()), tree)
    assert_same(load(gzip.compress(npz(np.savez_compressed, params=tree))), {"params": tree})
    with pytest.raises(ValueError, match="os.mkdir"):
        load(file.getvalue()[:128] + b"cos\nmkdir\n(Vmade\ntR.")


@pytest.mark.parametrize(
    "first", [b"", b'{"note": "%s"}\n' % (b"long " * 999), b'{\n "a": 1\n}\n', b"[2, 3]\n"], ids=len
)
def test_equinox_files(load, tmp_path, first):
    leaves = [jnp.ones((2, 3), jnp.bfloat16), np.arange(2), jnp.array(True)]
    (file := io.BytesIO()).write(first)
    eqx.tree_serialise_leaves(file, [*leaves, jax.nn.relu, 3])
    assert_same(load(file.getvalue()), [*leaves, np.array(3)])
    eqx.tree_serialise_leaves(tmp_path / "one.eqx", leaves[:1])
    assert_same(ju.load_weights(tmp_path / "one.eqx"), leaves[:1])


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), pickle.dumps({}, 2))
    return file.getvalue()


def by_joblib(compress):
    joblib.dump({"w": GRID}, file := io.BytesIO(), compress)
    return file.getvalue()


@pytest.mark.parametrize("loader", [ju.load_weights, ju.load_haiku_file])
@pytest.mark.parametrize(
    "words, data",
    [
        ("is a Git LFS", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"),
        ("is an HTML", b"\n\n<!DOCTYPE html><html></html>"),
        ("is empty", b""),
        ("is a TorchScript", zipped("model/data.pkl", "model/constants.pkl")),
        ("is a Keras", zipped("metadata.json", "config.json", "model.weights.h5")),
        ("Keras", b"\x89HDF\r\n\x1a\n"),
        ("other files .policy.pth", zipped("policy.pth", "data")),
        ("gzip, is in no format", gzip.compress(b"data", mtime=0)),
        ("gzip of a gzip", gzip.compress(gzip.compress(b"data", mtime=0), mtime=0)),
        ("Entry not found", b"Entry not found"),
        *[("joblib", by_joblib(compress)) for compress in (0, 3, "gzip", "bz2", "lzma")],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(tmp_path, loader, words, data):
    (tmp_path / "model.bin").write_bytes(data)
    with pytest.raises(ValueError, match=f"model.bin.*{words}") as error:
        loader(tmp_path / "model.bin")
    assert "damaged" not in str(error.value)


def test_load_haiku_file_sends_pytorch_files_on(load):
    for data in (zipped("pytorch_model/data.pkl"), pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(1001, 2)):
        with pytest.raises(ValueError, match="PyTorch checkpoint.*which load_weights opens"):
            load(data, trusted=False)


def test_saved_trees_and_absent_files(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError):
            ju.load_weights(path)
    ju.save_pytree({"a": [GRID]}, tmp_path)
    for path in (tmp_path, *tmp_path.glob("*.safetensors")):
        assert_same(ju.load_weights(path), {"a": [GRID]})


@pytest.mark.slow
def test_distilgpt2_opens():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    path = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    found = ju.load_weights(path)
    assert found["transformer.wte.weight"].shape == (50257, 768)
    chex.assert_trees_all_equal(found, load_file(path))
