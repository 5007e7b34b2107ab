"""What `save_pytree` and `load_pytree` keep, refuse and cost."""

import collections
import enum
import json
import os
import tracemalloc
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxutils as ju
from jaxutils._storage import container
from jaxutils._storage.tree_file import read_extra, read_safetensors

VERSION_1 = Path(__file__).parent / "format_v1"
JAX_DTYPES = sorted({np.dtype(x) for x in vars(jnp).values() if isinstance(x, type(jnp.float32))}, key=str)


def on_mesh(shape, *spec):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return jax.NamedSharding(jax.sharding.Mesh(devices, ("x", "y")[: len(shape)]), jax.P(*spec))


def again(tree, folder, like=None):
    ju.save_pytree(tree, folder)
    return ju.load_pytree(folder, like)


def version_1_tree():
    """One node of every kind. The files in format_v1/ hold this tree, and must never be written again."""
    return {
        "params": {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.array([1.5, -2], jnp.bfloat16)},
        "params.w": np.array([-3, 7]).astype(jnp.int4),
        "as bytes": (np.array([1 + 2j]), np.array(["é", "ab"]), np.zeros((0, 2), np.int16)),
        "keys": {10: "ten", 2: "two", ("a", 1): None},
        "ordered": collections.OrderedDict(z=True, a=[]),
        "scalars": [-(2**200), 3, 0.1, float("-inf"), 1j, b"\0\xff", np.float16(0.5)],
        "rng": jax.random.wrap_key_data(np.array([1, 2], np.uint32), impl="threefry2x32"),
    }


def test_a_tree_of_version_1_opens():
    assert repr(ju.load_pytree(VERSION_1 / "tree")) == repr(version_1_tree())


def test_checkpoints_of_version_1_open():
    checkpoints = ju.Checkpoints(VERSION_1 / "checkpoints")
    assert checkpoints.steps() == [9, 10]
    like = optax.ScaleByAdamState(jnp.int32(0), jnp.zeros(2), jnp.asarray(0.0))
    for step in (9, 10):
        _, state = checkpoints.restore(like, step=step)
        assert (state.count, state.mu.tolist(), state.nu, state.nu.weak_type) == (step, [step, -step], 0.5, True)


def test_shards_of_version_1_open():
    """Two processes wrote this step, each holding half of `w`, `q` and `keys`."""
    step, tree = ju.Checkpoints(VERSION_1 / "shards").restore(step=3)
    assert (step, tree["step"], tree["bias"].tolist()) == (3, 3, [1, 1])
    assert tree["w"].tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert (tree["q"].dtype, tree["q"].tolist()) == (jnp.int4, [-3, 7])
    assert jax.random.key_data(tree["keys"]).tolist() == [[0, 1], [2, 3]]


def test_a_step_of_version_2_opens():
    """It has both things that version 2 adds: an object array, and shards that Orbax holds as bytes."""
    tree = ju.Checkpoints(VERSION_1.with_name("format_v2")).restore(step=3)[1]
    assert repr(tree["column"].tolist()) == repr([["é", None, True], [2**70, float("nan"), b"\xff"]])
    assert (tree["codes"].dtype, tree["codes"].tolist()) == (jnp.uint4, [3, 15])


def test_a_tree_of_version_3_opens():
    folder = VERSION_1.with_name("format_v3")
    assert ju.load_pytree(folder)["w"].tolist() == [0, 1, 2]
    assert read_extra(folder) == {"best": float("inf"), "note": "NaN"}
    assert read_extra(VERSION_1 / "tree") is None


def test_an_ordinary_tree_is_still_written_as_version_1(tmp_path):
    def content(folder):
        """All but the header's own checksum, and the optional note that a reader may ignore."""
        data = (folder / "tree.safetensors").read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:end])
        for key in ("jaxutils.header_hash", "jaxutils.classic"):
            header["__metadata__"].pop(key, None)
        return json.dumps(header), data[end:]

    ju.save_pytree(version_1_tree(), tmp_path)
    assert content(tmp_path) == content(VERSION_1 / "tree")


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers()
keys = st.text("ab.#2", max_size=3) | st.integers(-2, 11) | st.just("__metadata__")
trees = st.recursive(
    scalars | st.lists(st.integers(0, 9), max_size=3).map(np.array),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(keys, inner)
        | st.dictionaries(keys, inner).map(collections.OrderedDict)
    ),
    max_leaves=20,
)


@given(trees)
def test_any_tree_comes_back(tmp_path, tree):
    assert repr(again(tree, tmp_path)) == repr(tree)
    safetensors.numpy.load_file(tmp_path / "tree.safetensors")


@given(st.lists(scalars, max_size=6), st.sampled_from([(-1,), (1, -1, 1)]))
def test_object_arrays(tmp_path, items, shape):
    column = np.array(items, object).reshape(shape if items else (0, 3)).T
    for like in (None, {"c": column}, {"c": jax.ShapeDtypeStruct(column.shape, object)}):
        found = again({"c": column}, tmp_path, like)["c"]
        assert (found.dtype, found.shape, repr(found.tolist())) == (object, column.shape, repr(column.tolist()))
    assert read_safetensors(tmp_path / "tree.safetensors", shapes_only=True)["c"] == jax.ShapeDtypeStruct(
        column.shape, object
    )
    save_classic([column, 2**70, column], tmp_path)
    (tmp_path / "tree.safetensors").unlink()
    first, number, second = ju.load_pytree(tmp_path)
    assert repr(first.tolist()) == repr(second.tolist()) == repr(column.tolist()) and number == 2**70


def test_a_long_text_column_does_not_fill_the_header(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "MAX_HEADER", 1000)
    column = np.array([np.str_("word"), np.int64(3), np.float32(0.5)] * 1000, object)
    assert again(column, tmp_path).tolist() == ["word", 3, 0.5] * 1000
    with pytest.raises(TypeError, match="datetime64"):  # `item` would make an integer of it
        ju.save_pytree(np.array([np.datetime64(1, "ns"), None], object), tmp_path)


@pytest.mark.parametrize("dtype", [*JAX_DTYPES, "U3", "S2", "datetime64[s]"], ids=str)
def test_every_dtype_in_every_layout(tmp_path, dtype):
    grid = np.arange(1, 25).reshape(2, 3, 4).astype(dtype)
    tree = [
        grid,
        grid.T,
        grid[::-1, :, ::2],
        grid[:, :0],
        grid[0, 0, :1].reshape(()),
        np.broadcast_to(grid[0], (2, 3, 4)),
    ]
    for found, saved in zip(again(tree, tmp_path), tree, strict=True):
        assert (found.dtype, found.shape, found.tobytes()) == (saved.dtype, saved.shape, saved.tobytes())
        assert found.flags.writeable
    assert len(safetensors.deserialize((tmp_path / "tree.safetensors").read_bytes())) == len(tree)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4, jnp.complex64, bool])
def test_jax_arrays_keep_their_dtype(tmp_path, dtype):
    x = jnp.asarray(np.arange(6).astype(dtype))
    found = again(x, tmp_path, like=x)
    assert isinstance(found, jax.Array) and found.dtype == x.dtype
    assert_array_equal(found, x)


def test_unusual_arrays_and_names(tmp_path):
    tree = {"big": np.arange(6, dtype=">f8").reshape(2, 3).T, "\udc80": np.zeros(3, jax.dtypes.float0), "": np.ones(1)}
    for like in (None, tree):
        found = again(tree, tmp_path, like)
        assert_array_equal(found["big"], tree["big"])
        assert (found["\udc80"].dtype, found["\udc80"].shape) == (jax.dtypes.float0, (3,))
    assert again(10**5000, tmp_path) == 10**5000


@pytest.mark.parametrize("shape", [(3, 2**20 + 5), (2**20 + 5, 3)])
def test_strided_arrays_larger_than_a_batch(tmp_path, shape):
    x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape).T
    assert_array_equal(again(x, tmp_path), x)


@pytest.mark.parametrize("spec", [("x",), (None, "y"), ("y", "x")])
def test_shards_that_end_inside_a_piece(tmp_path, monkeypatch, spec):
    monkeypatch.setattr("jaxutils._storage.arrays.PIECE_BYTES", 3 * 4 * 4)  # three rows
    x = np.arange(40, dtype=np.float32).reshape(10, 4)
    assert_array_equal(again(jax.device_put(x, on_mesh((2, 2), *spec)), tmp_path), x)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_typed_keys(tmp_path, impl):
    keys = jax.device_put(jax.random.split(jax.random.key(1, impl=impl), 4), on_mesh((4,), "x"))
    for like in (None, jax.eval_shape(lambda: keys), keys):
        found = again(keys, tmp_path, like)
        assert found.dtype == keys.dtype
        assert_array_equal(jax.random.key_data(found), jax.random.key_data(keys))
    assert found.sharding.is_equivalent_to(keys.sharding, 1)
    with pytest.raises(ValueError, match="uint32"):
        ju.load_pytree(tmp_path, like=jax.random.key_data(keys))


@pytest.mark.parametrize("spec", [(), ("x",), (None, "y"), ("y", "x"), (("x", "y"),)])
def test_four_devices_load_on_two_and_on_one(tmp_path, spec):
    x = np.arange(32, dtype=np.float32).reshape(4, 8)
    ju.save_pytree(jax.device_put(x, on_mesh((2, 2), *spec)), tmp_path)
    for sharding in (on_mesh((2,), None, "x"), on_mesh((1,))):
        found = ju.load_pytree(tmp_path, like=jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding))
        assert found.sharding == sharding
        assert_array_equal(found, x)


def test_a_template_traced_on_an_explicit_mesh(tmp_path):
    def init():
        return {"w": jnp.ones((4, 2), out_sharding=jax.P("x")), "rng": jax.random.key(0), "lr": jnp.asarray(0.5)}

    with jax.set_mesh(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))):
        found = again(init(), tmp_path, like=jax.eval_shape(init))
    assert found["w"].addressable_shards[0].data.shape == (1, 2) and found["lr"] == 0.5


def test_each_leaf_takes_the_kind_of_the_template(tmp_path):
    saved = [np.ones(2, np.float32), jnp.ones(2), jnp.int32(3), 4, 0.5, jnp.asarray(2.0), jnp.ones(1), jnp.ones(1)]
    pinned = jax.device_put(jnp.zeros(1), jax.devices()[2])
    like = [
        jnp.zeros(2),
        np.zeros(2, np.float32),
        0,
        jnp.int32(0),
        np.float32(0),
        jnp.asarray(0.0),
        pinned,
        jnp.ones(1),
    ]
    found = again(saved, tmp_path, like)
    assert list(map(type, found)) == list(map(type, like)) and found[2:6] == [3, 4, 0.5, 2]
    assert found[5].weak_type and found[6].devices() == pinned.devices() and not found[7].committed


def test_modules_come_back_through_a_template(tmp_path):
    import equinox as eqx
    from flax import nnx
    from flax.core import freeze

    def build(seed):
        mlp = eqx.filter(eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed)), eqx.is_array)
        return mlp, nnx.split(nnx.Linear(2, 2, rngs=nnx.Rngs(seed))), freeze({"w": jnp.full(2, seed)})

    found = again(build(1), tmp_path, like=build(2))
    assert jax.tree.structure(found) == jax.tree.structure(build(1))
    chex.assert_trees_all_equal(jax.tree.leaves(found), jax.tree.leaves(build(1)))


@pytest.mark.parametrize(
    "saved, like, message",
    [
        (np.ones((2, 3)), np.ones((3, 2)), r"\(3, 2\).*\(2, 3\)"),
        (np.ones(2), jnp.ones(2), "float32.*float64"),
        (np.ones(2), jax.ShapeDtypeStruct((2,), np.float64), "jax_enable_x64"),
        (np.ones(1), 0.0, "Python float"),
        (0.5, jnp.int32(0), "Python float"),
        (2**40, jnp.int32(0), str(2**40)),
        ({1: 0}, {"1": 0}, r"(?s)\['1'\].*\[1\]"),
        ({"a": None}, {"a": 1}, "nothing was saved"),
    ],
)
def test_a_template_that_differs(tmp_path, saved, like, message):
    with pytest.raises(ValueError, match=message):
        again(saved, tmp_path, like)


@pytest.mark.parametrize(
    "leaf",
    [object(), {1}, np.array([{}]), np.zeros(1, "i4,f4"), np.ma.ones(2), enum.IntEnum("E", "a").a, {frozenset(): 1}],
)
def test_a_leaf_that_cannot_be_saved_changes_nothing(tmp_path, leaf):
    ju.save_pytree("old", tmp_path)
    with pytest.raises(TypeError, match="model.odd"):
        ju.save_pytree({"fine": np.ones(2), "model": {"odd": leaf}}, tmp_path)
    assert ju.load_pytree(tmp_path) == "old" and os.listdir(tmp_path) == ["tree.safetensors"]


def test_traced_and_deleted_arrays(tmp_path):
    with pytest.raises(TypeError, match="'w'.*traced"):
        jax.jit(lambda x: ju.save_pytree({"w": x}, tmp_path))(1.0)
    ju.save_pytree({"w": (gone := jnp.ones(2))}, tmp_path)
    gone.delete()
    with pytest.raises(ValueError, match="'w'.*deleted"):
        ju.save_pytree({"w": gone}, tmp_path)
    assert_array_equal(ju.load_pytree(tmp_path, like={"w": gone})["w"], [1, 1])


def test_what_saves_at_the_limits_also_loads(tmp_path, monkeypatch):
    deep = np.ones(1)
    for _ in range(200):
        deep = {"a": deep}
    assert jax.tree.leaves(again(deep, tmp_path)) == jax.tree.leaves(ju.load_pytree(tmp_path, deep)) == [1]
    with pytest.raises(ValueError, match="200 levels"):
        ju.save_pytree([deep], tmp_path)
    monkeypatch.setattr(container, "MAX_HEADER", 10_000)
    with pytest.raises(ValueError, match="limit is 10,000"):
        ju.save_pytree("x" * 10_000, tmp_path)


def test_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert again(1, "relative/é") == again(1, ".") == ju.load_pytree("tree.safetensors") == 1
    with pytest.raises(FileNotFoundError, match="relative"):
        ju.load_pytree("relative")
    with pytest.raises(NotADirectoryError):
        ju.save_pytree(1, "tree.safetensors")
    with pytest.raises(TypeError, match="saved_dir"):
        ju.save_pytree("swapped", {"w": 1})


def test_the_home_folder_and_folded_urls(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    ju.Checkpoints(Path("~/run")).save(1, again(1, "~/model"))
    assert ju.load_pytree(f"file://{tmp_path}/model") == 1
    for folded in (Path("gs://bucket") / "run", Path("s3://bucket").absolute(), os.path.normpath("gs://bucket/run")):
        for call in (lambda path: ju.save_pytree(1, path), ju.load_pytree, ju.Checkpoints):
            with pytest.raises(ValueError, match="as a string"):
                call(folded)
    assert sorted(os.listdir()) == ["model", "run"]


def test_four_bit_floats_that_the_safetensors_package_accepts(tmp_path):
    def write(shape):
        entries = {"w": {"dtype": "F4", "shape": shape, "data_offsets": [0, 8]}}
        header = json.dumps(entries | {"b": {"dtype": "U8", "shape": [1], "data_offsets": [8, 9]}}).encode()
        file.write_bytes(len(header).to_bytes(8, "little") + header + bytes.fromhex("1032547698badcfe07"))

    file, magnitudes = tmp_path / "model.safetensors", np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    write([2, 8])
    assert len(safetensors.deserialize(file.read_bytes())) == 2
    found = again(ju.load_weights(file), tmp_path / "ours")
    assert found["w"].dtype == read_safetensors(file, shapes_only=True)["w"].dtype == jnp.float4_e2m1fn
    assert_array_equal(found["w"].astype(np.float32), [magnitudes, -magnitudes])
    write([17])
    with pytest.raises(ValueError, match="whole bytes"):
        read_safetensors(file)


def test_loaded_arrays_outlive_the_file(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "preadv")  # as on Windows
    tree = [np.full(2**19, i) for i in range(3)]
    found = again(tree, tmp_path)
    (tmp_path / "tree.safetensors").write_bytes(b"")
    chex.assert_trees_all_equal(found, tree)


def test_files_of_the_safetensors_package(tmp_path):
    theirs = {"a": np.arange(3, dtype=np.uint8), "b": np.ones((2, 2), jnp.bfloat16), "c": np.ones(0), "d": np.ones(())}
    content = safetensors.numpy.save(theirs, {"format": "np"})
    end = 8 + int.from_bytes(content[:8], "little")
    unaligned = (end - 7).to_bytes(8, "little") + content[8:end] + b" " + content[end:]
    for variant in (content, unaligned):
        (file := tmp_path / "theirs").write_bytes(variant)
        chex.assert_trees_all_equal(read_safetensors(file), theirs, strict=True)
        chex.assert_trees_all_equal_shapes_and_dtypes(read_safetensors(file, shapes_only=True), theirs)


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", [pytest.param("plain", marks=pytest.mark.slow), "transposed", "jax", "sharded"])
def test_no_second_copy(tmp_path, kind):
    x = np.ones((2**12, 2**12), np.float32)
    x = {"plain": x, "transposed": x.T}.get(kind, x)
    if kind in ("jax", "sharded"):
        x = jax.device_put(x, on_mesh((4,), None, "x") if kind == "sharded" else None)
    assert peak_of(lambda: ju.save_pytree(x, tmp_path)) < 0.25 * x.nbytes
    assert peak_of(lambda: ju.load_pytree(tmp_path)) < 1.05 * x.nbytes
    assert peak_of(lambda: read_safetensors(tmp_path / "tree.safetensors", shapes_only=True)) < 2**20
    (tmp_path / "tree.safetensors").unlink()


def save_classic(tree, folder, text=json.dumps):
    with open(folder / "data.npy", "wb") as file:
        for leaf in jax.tree.leaves(tree):
            np.save(file, leaf)
    flags = text(jax.tree.map(lambda leaf: isinstance(leaf, np.ndarray | jax.Array), tree))
    (folder / "treedef.json").write_bytes(flags if isinstance(flags, bytes) else flags.encode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_classic_layout_as_editors_leave_it(tmp_path, encoding):
    grid = np.arange(6, dtype=np.float32).reshape(2, 3)
    tree = {"é": [jnp.ones(2, jnp.bfloat16), grid.T, grid.astype(">f4"), None], "lr": 0.5, "name": "mlp", "on": True}
    save_classic(
        tree, tmp_path, lambda x: json.dumps(x, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    )
    found = ju.load_pytree(tmp_path)
    assert found["é"][0].dtype == jnp.bfloat16 and (found["lr"], found["name"], found["on"]) == (0.5, "mlp", True)
    jax.tree.map(assert_array_equal, found, tree)


def test_the_classic_layout_with_a_template(tmp_path):
    params = {2: jnp.full(2, 2.0), 10: jnp.full(2, 10.0)}
    tree = (params, optax.adam(0.1).init(params), 7)
    save_classic(tree, tmp_path)
    chex.assert_trees_all_equal(ju.load_pytree(tmp_path, like=jax.tree.map(lambda x: 0 * x, tree)), tree)


def test_classic_folders_that_are_refused(tmp_path):
    for leaf, message in [(np.array([{}]), "object array"), (np.ones(2, jnp.float8_e4m3fn), "V1")]:
        save_classic([leaf], tmp_path)
        with pytest.raises(ValueError, match=f"data.npy.*{message}"):
            ju.load_pytree(tmp_path)
    for flags in ("[true]", "[true, true, true]", "[true, 1]", "[true, false]", "[" * 10**5):
        save_classic([np.ones(2), np.ones(2)], tmp_path, lambda _, flags=flags: flags)
        with pytest.raises(ValueError, match="data.npy|treedef.json"):
            ju.load_pytree(tmp_path)
    (tmp_path / "data.npy").unlink()
    with pytest.raises(ValueError, match="data.npy is missing"):
        ju.load_pytree(tmp_path)


@pytest.mark.filterwarnings("error")
def test_saving_over_a_classic_folder(tmp_path):
    save_classic({"w": 1}, tmp_path)
    assert again({"w": 2}, tmp_path) == {"w": 2}
    os.utime(tmp_path / "tree.safetensors", (0, 0))  # as a copy may
    assert ju.load_pytree(tmp_path) == {"w": 2}
    save_classic({"w": 3}, tmp_path)
    os.utime(tmp_path / "tree.safetensors", (2**31, 2**31))
    with pytest.raises(ValueError, match="two trees"):
        ju.load_pytree(tmp_path)
    assert (ju.load_pytree(tmp_path / "tree.safetensors"), ju.load_weights(tmp_path / "data.npy")) == (
        {"w": 2},
        {"w": 3},
    )
    (tmp_path / "tree.safetensors").unlink()
    assert ju.load_pytree(tmp_path) == {"w": 3}


def test_a_classic_save_into_our_folder_is_not_passed_over(tmp_path):
    ju.save_pytree({"w": 1}, tmp_path)
    save_classic({"w": 2}, tmp_path)
    with pytest.raises(ValueError, match="two trees"):
        ju.load_pytree(tmp_path)


def test_a_released_file_opens_beside_classic_ones_of_any_date(tmp_path):
    save_classic({"w": 1}, tmp_path)
    (tmp_path / "tree.safetensors").write_bytes((VERSION_1.with_name("format_v3") / "tree.safetensors").read_bytes())
    os.utime(tmp_path / "tree.safetensors", (0, 0))
    with pytest.warns(UserWarning, match="data.npy beside it"):
        assert ju.load_pytree(tmp_path)["w"].tolist() == [0, 1, 2]
