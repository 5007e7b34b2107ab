"""Fitting their weights to our tree, and the way back."""

import math
import os

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open

import jaxutils as ju


def test_import_keeps_kinds_and_shardings():
    rows = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    like = {"shape": jax.ShapeDtypeStruct((2,), jnp.bfloat16, sharding=rows), "jax": jax.device_put(np.zeros(2), rows)}
    like |= {"numpy": np.zeros(2), "step": 0, "fn": math.sqrt}
    theirs = {"shape": np.ones(2), "jax": jnp.ones(2, int), "numpy": np.ones(2), "step": np.int32(4)}
    found = ju.import_weights(like, theirs)
    assert found["shape"].sharding == found["jax"].sharding == rows
    assert (found["shape"].dtype, found["jax"].dtype) == (jnp.bfloat16, jnp.float32)
    assert (repr(found["step"]), found["fn"]) == ("4", math.sqrt)
    assert type(found["numpy"]) is np.ndarray and not np.shares_memory(found["numpy"], theirs["numpy"])
    assert jax.jit(ju.import_weights)({"w": jnp.zeros(2)}, {"w": jnp.ones(2, int)})["w"].tolist() == [1, 1]


def test_import_under_jit_pins_no_device_that_like_did_not():
    rows, like = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("x",)), jax.P("x")), jnp.zeros(4)
    found = jax.jit(lambda theirs: ju.import_weights(like, theirs))(jax.device_put(np.ones(4), rows))
    assert found.sharding == rows


def test_import_into_shapes_traced_on_a_mesh():
    rows = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    like = jax.eval_shape(lambda w: {"w": w}, jax.device_put(np.zeros(2), rows))
    assert ju.import_weights(like, {"w": np.ones(2)})["w"].tolist() == [1, 1]
    with jax.set_mesh(rows.mesh):
        assert ju.import_weights(like, {"w": np.ones(2)})["w"].sharding == rows


def test_import_reports_everything():
    like, theirs = {"kept": np.ones(1), "w": np.zeros(2)}, {"w": np.ones(3), "w.scale": np.ones(1)}
    for strict in (True, False):
        with pytest.raises(ValueError, match=r"(?s)'kept'.*'w.scale'.*'w' has shape \(3,\), where like has \(2,\)"):
            ju.import_weights(like, theirs, strict=strict)
    with pytest.warns(UserWarning, match="kept"):
        found = ju.import_weights(like, theirs | {"w": np.ones(2)}, ignore="*.scale", strict=False)
    chex.assert_trees_all_equal(found, {"kept": np.ones(1), "w": np.ones(2)}, strict=True)
    with pytest.raises(ValueError, match="two leaves for 'w'"):
        ju.import_weights(like, theirs, rename=lambda name: "w")
    with pytest.raises(TypeError, match="rename must return a string"):
        ju.import_weights(like, theirs, rename=lambda name: None)


@pytest.mark.parametrize(
    "like, value",
    [
        (jnp.zeros(2, jnp.float16), np.float32([-np.inf, 65520])),
        (jnp.zeros(1, jnp.float16), jnp.array([1e5], jnp.bfloat16)),
        (jnp.zeros(1, jnp.float16), np.int32([70000])),
        (jnp.zeros(1, jnp.bfloat16), np.float32([np.finfo(np.float32).min])),
        (jnp.zeros(2), np.float64([np.nan, 1e39])),
        (jnp.zeros(1, jnp.complex64), np.complex128([1e39j])),
        (jnp.zeros(1, jnp.float8_e4m3fn), np.float32([500])),
        (jnp.zeros(1, jnp.float8_e4m3fn), np.float32([np.inf])),
        (np.zeros(1, jnp.float4_e2m1fn), np.float32([100])),
        (np.zeros(1, jnp.float4_e2m1fn), np.int8([-128])),
        (np.zeros(1, jnp.int4), np.int8([8])),
        (jnp.zeros(1, int), np.int64([2**31])),
        (jnp.zeros(1, int), np.uint32([2**31])),
        (jnp.zeros(1, int), np.float32([2**31])),
        (jnp.zeros(1, int), np.float32([np.nan])),
        (jnp.zeros(1, jnp.uint32), jnp.array([-1])),
        (jax.ShapeDtypeStruct((1,), np.int64), np.int64([2**40])),
        (np.zeros(1, np.int64), np.uint64([2**63])),
        (np.int8(0), 300),
        (jnp.zeros((), int), 2**70),
        (0.0, 10**400),
        (0, np.float32("inf")),
    ],
    ids=lambda x: str(getattr(x, "dtype", type(x).__name__)),
)
def test_a_cast_that_wraps_or_overflows_is_refused(like, value):
    with pytest.raises(ValueError, match="Out of range.*\n.*'leaf'"):
        ju.import_weights({"leaf": like}, {"leaf": value}, strict=False)


@pytest.mark.filterwarnings("error")
def test_casts_that_fit_are_silent():
    pairs = [
        (np.zeros(4, np.float16), np.float32([-np.inf, np.nan, 65504, -65504])),
        (np.zeros(2, np.int32), np.int64([-(2**31), 2**31 - 1])),
        (np.zeros(1, np.int64), np.uint64([2**63 - 1])),
        (np.zeros(2, np.uint8), np.float32([0, 255])),
        (np.zeros(2, bool), np.uint8([0, 1])),
        (np.zeros(2, jnp.bfloat16), np.array([True, False])),
        (np.zeros(0, np.int8), np.zeros(0)),
        (0, 2**70),
        (0, np.uint64(2**63)),
    ]
    likes, values = map(list, zip(*pairs, strict=True))
    for found, value in zip(ju.import_weights(likes, values), values, strict=True):
        np.testing.assert_array_equal(np.asarray(found).astype(np.asarray(value).dtype), value)


@pytest.mark.parametrize("like", [np.zeros((), int), jnp.zeros((), jnp.int4), np.False_, 0, False])
@pytest.mark.parametrize("value", [0.5, np.float16(-1.5), jnp.array(1.5, jnp.bfloat16)])
def test_a_cast_that_truncates_is_refused(like, value):
    with pytest.raises(ValueError, match="'w' has the value -?[01].5"):
        ju.import_weights({"w": like}, {"w": value}, strict=False)
    assert ju.import_weights({"w": like}, {"w": value * 0 + 1})["w"] == 1


def test_a_cast_that_cannot_be_checked_is_refused():
    with pytest.raises(ValueError, match="'w' is float32 and is traced"):
        jax.jit(ju.import_weights)({"w": jnp.int8(0)}, {"w": jnp.float32(0.4)})
    assert jax.jit(ju.import_weights)({"w": jnp.int16(0)}, {"w": jnp.int8(3)})["w"] == 3


def test_fresh_and_transform():
    like, seen = {"body": jnp.zeros((2, 1)), "head": {"w": jnp.full(2, 7.0)}}, []
    theirs = {"BODY": np.float32([[1, 2e5]]), "HEAD.W": np.ones(2), "HEAD.B": np.ones(9)}
    found = ju.import_weights(
        like, theirs, rename=str.lower, fresh="head.*", transform=lambda n, x: seen.append(n) or x.T
    )
    assert (seen, found["body"].tolist(), found["head"]["w"].tolist()) == (["body"], [[1], [2e5]], [7, 7])
    with pytest.raises(ValueError, match="'haed.*matches no leaf.*head.w"):
        ju.import_weights(like, theirs, fresh=["haed.*"])
    with pytest.raises(ValueError, match="only a shape for 'head.w'"):
        ju.import_weights(jax.eval_shape(lambda: like), theirs, fresh=["head.*"])
    with pytest.raises(ValueError, match="'BODY'.* is a NoneType"):
        ju.import_weights(like, theirs, rename=str.lower, fresh="head.*", transform=lambda name, x: None)
    with pytest.raises(IndexError, match="transform, for 'body'"):
        ju.import_weights(like, theirs, rename=str.lower, fresh="head.*", transform=lambda name, x: x[5])


def test_export_writes_values_whatever_their_layout(tmp_path):
    grid, rows = np.arange(8.0).reshape(4, 2), jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    tree = {
        "view": grid.T,
        "big": grid.astype(">f8"),
        "sharded": jax.device_put(grid, rows),
        "step": 3,
        "none": grid[:0],
    }
    tree |= {"half": jnp.ones(2, jnp.bfloat16), "eighth": jnp.ones(2, jnp.float8_e4m3fn), "key": jax.random.key(5)}
    ju.export_weights(tree | {"fn": math.sqrt}, path := tmp_path / "model.safetensors")
    found = ju.load_weights(path)
    chex.assert_trees_all_equal(found, tree | {"key": np.uint32([0, 5]), "big": grid, "sharded": grid})
    with safe_open(path, "np") as file:
        assert (file.metadata(), found["step"].shape, found["half"].dtype) == ({"format": "pt"}, (), jnp.bfloat16)


def test_an_equinox_model_goes_out_and_comes_back(tmp_path):
    saved, blank = (eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(seed)) for seed in (0, 1))
    ju.export_weights(saved, tmp_path / "model.safetensors")
    assert eqx.tree_equal(ju.import_weights(blank, ju.load_weights(tmp_path)), saved)


@pytest.mark.parametrize(
    "error, words, tree, options",
    [
        (TypeError, "'w' has dtype complex128", {"w": np.ones(1, complex)}, {}),
        (TypeError, "'w' must be an array of numbers", {"w": np.array(["text"])}, {}),
        (TypeError, "'w' must be an array of numbers", {"w": jax.ShapeDtypeStruct((1,), "f4")}, {}),
        (TypeError, "transform returns for tree leaf 'w'", {"w": 1}, {"transform": lambda name, x: None}),
        (TypeError, "rename must return", {"w": 1}, {"rename": lambda name: None}),
        (TypeError, "metadata must", {"w": 1}, {"metadata": {"step": 1}}),
        (ValueError, "both be exported as 'a.b'", {"a.b": 1, "a": {"b": 2}}, {}),
        (ValueError, "metadata and", {"__metadata__": 1}, {}),
        (ValueError, "must hold arrays", object(), {}),
    ],
)
def test_a_refused_export_keeps_the_old_file(tmp_path, error, words, tree, options):
    (path := tmp_path / "model.safetensors").write_bytes(b"old")
    with pytest.raises(error, match=words):
        ju.export_weights(tree, path, **options)
    assert (os.listdir(tmp_path), path.read_bytes()) == ([path.name], b"old")


@pytest.mark.parametrize(
    ("dtype", "kept", "lost"),
    [
        ("M8[s]", np.array([2000, "NaT"], "M8[ms]"), np.array([1500, 0], "M8[ms]")),
        ("M8[ns]", np.array(["2000", "2001"], "M8[Y]"), np.array(["3000", "2001"], "M8[Y]")),
        ("m8[s]", np.array([1.0, 2.0]), np.array([1.5, 2.0])),
        ("int32", np.array([1, 2], "m8[ms]"), np.array([2**40, 2], "m8[ms]")),
    ],
)
def test_a_time_is_neither_truncated_nor_wrapped(dtype, kept, lost):
    like = {"at": np.zeros(2, dtype)}
    np.testing.assert_array_equal(ju.import_weights(like, {"at": kept})["at"], kept.astype(dtype))
    with pytest.raises(ValueError, match="Out of range"):
        ju.import_weights(like, {"at": lost})
