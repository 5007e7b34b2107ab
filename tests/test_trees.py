"""Tree arithmetic in every dtype and under every transformation, and what it refuses."""

import collections
import math
import re
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jaxutils as ju

f8, f16, bf16, f32 = jnp.float8_e4m3fn, jnp.float16, jnp.bfloat16, jnp.float32
Point = collections.namedtuple("Point", "x y")
ONE = jnp.ones(1)

NAMES = st.text("abc/é", min_size=1, max_size=2)
SHAPES = st.sampled_from([(), (0,), (3,), (2, 1), (1, 0, 2)])
LEAVES = st.builds(
    lambda values, dtype: jnp.asarray(values.astype(dtype)),
    hnp.arrays(np.float32, SHAPES, elements=st.floats(0, 100, width=32, allow_subnormal=False)),
    st.sampled_from([f32, bf16, f16, f8, np.int32, np.uint8, np.int8, bool, np.complex64]),
)
TREES = st.recursive(
    LEAVES | st.none(),
    lambda sub: st.lists(sub, max_size=3) | st.dictionaries(NAMES, sub, max_size=3) | st.builds(Point, sub, sub),
    max_leaves=5,
)
DICTS = st.recursive(st.integers(), lambda sub: st.dictionaries(NAMES, sub, min_size=1, max_size=3), max_leaves=8)


@pytest.mark.usefixtures("quick_compile")
@settings(max_examples=15)
@given(TREES)
def test_a_tree_survives_its_vector(tree):
    vector = ju.model_flatten(tree)
    assert vector.shape == (ju.num_params(tree),)
    back = ju.model_unflatten(vector, jax.eval_shape(lambda: tree))
    assert jax.tree.structure(back) == jax.tree.structure(tree)
    for found, expected in zip(jax.tree.leaves(back), jax.tree.leaves(tree), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert np.asarray(found).tobytes() == np.asarray(expected).tobytes()


@given(st.integers(-(2**31), 2**31 - 1) | st.integers(-3000, 3000), st.sampled_from([f32, bf16, f16]))
def test_an_integer_comes_back_or_is_refused(number, dtype):
    tree = [jnp.ones(1, dtype), np.int32(number)]
    with np.errstate(over="ignore"):
        fits = float(np.float64(number).astype(dtype)) == number
    if fits:
        assert ju.model_unflatten(ju.model_flatten(tree), tree)[1] == number
    else:
        with pytest.raises(ValueError, match=f"leaf '1' holds {number}"):
            ju.model_flatten(tree)


@given(st.dictionaries(NAMES, DICTS), st.sampled_from([".", "::", " "]))
def test_nested_dicts_survive_their_paths(tree, sep):
    flat = ju.flatten_tree(tree, sep)
    assert ju.recover_tree(flat.keys(), flat.values(), sep) == tree


@pytest.mark.parametrize(
    "dtype", [bf16, f32, *(pytest.param(d, marks=pytest.mark.slow) for d in (f8, f16, np.float64))]
)
@given(data=st.data())
def test_norm_and_its_gradient_over_the_whole_range(dtype, data):
    info = jnp.finfo(dtype)
    exponent = data.draw(st.integers(info.minexp + 3, info.maxexp - 4) | st.sampled_from([info.minexp + 3, 0]))
    digits = np.array(data.draw(st.lists(st.integers(-4, 4), min_size=3, max_size=3)), np.float64)
    values = np.ldexp(digits, exponent).astype(dtype)
    length = math.hypot(*digits)
    with jax.enable_x64(dtype == np.float64):
        norm, grads = jax.value_and_grad(ju.global_norm)([values[:2], values[2:]])
        assert norm.dtype == (np.float64 if dtype == np.float64 else f32) and grads[0].dtype == dtype
        assert_allclose(float(norm), math.ldexp(length, exponent), rtol=1e-6)
        assert_allclose(np.concatenate(grads).astype(float), digits / (length or 1), atol=2 * float(info.eps))


@given(st.lists(st.sampled_from([0, 1e-60, 0.3, 1, 7, 1e60]), min_size=1, max_size=9).filter(any), st.integers(0, 99))
def test_average_agrees_with_numpy(weights, seed):
    rows = np.random.default_rng(seed).normal(size=(len(weights), 3)).astype(np.float32)
    assert_allclose(ju.model_average(iter(rows), iter(weights)), np.average(rows, 0, weights), atol=1e-6)


def arr(values, dtype=f32):
    return jnp.asarray(np.array(values).astype(dtype))


def averaged(weights):
    return ju.model_average([arr([1.0]), arr([3.0]), arr([8.0])], weights)[0]


RIGHT = {  # the call, its value and its dtype
    "norm of nothing": (lambda: ju.global_norm({}), 0, f32),
    "norm of Python numbers": (lambda: ju.global_norm([3, 4.0, True, False, 1j, 3]), 6, f32),
    "norm of NumPy int64": (lambda: ju.global_norm(np.array([3, 4]) * 2**40), 5 * 2**40, f32),
    "norm of a huge Python integer": (lambda: ju.global_norm(10**30), 1e30, f32),
    "norm of the least int8": (lambda: ju.global_norm(arr([-128], np.int8)), 128, f32),
    "norm of big-endian": (lambda: ju.global_norm(np.array([3, 4], ">f4")), 5, f32),
    "norm of large complex": (lambda: ju.global_norm(jnp.array([3e30 + 4e30j])), 5e30, f32),
    "norm at the top": (lambda: ju.global_norm(arr([1.8e38, 2.4e38])), 3e38, f32),
    "norm past the top": (lambda: ju.global_norm(arr([3e38, 3e38])), np.inf, f32),
    "gradient past the top": (lambda: jax.grad(ju.global_norm)(arr([3e38, 3e38])), [0.5**0.5] * 2, f32),
    "slope of a tiny square": (lambda: jax.grad(lambda x: ju.global_norm(x) ** 2)(arr([1e-15, 0])), [2e-15, 0], f32),
    "norm of inf": (lambda: ju.global_norm(arr([np.inf, 1])), np.inf, f32),
    "norm of NaN": (lambda: ju.global_norm(arr([np.nan, 1])), np.nan, f32),
    "norm of constants": (lambda: jax.jit(lambda: ju.global_norm(np.float32([3e30, 4e30])))(), 5e30, f32),
    "norm by rows": (lambda: jax.vmap(ju.global_norm)(arr([[3e30], [0], [3e-30]])), [3e30, 0, 3e-30], f32),
    "gradient by rows": (lambda: jax.vmap(jax.grad(ju.global_norm))(arr([3e30, 0, -3e-30])), [1, 0, -1], f32),
    "gradient of complex": (lambda: jax.grad(ju.global_norm)(jnp.array(3 + 4j)), 0.6 - 0.8j, np.complex64),
    "gradient beside an integer": (lambda: jax.grad(lambda x: ju.global_norm([x, 4]))(3.0), 0.6, f32),
    "gradient of an integer": (lambda: ju.global_norm(jax.grad(lambda p: p[0] * 2, allow_int=True)([1.0, 1])), 2, f32),
    "Hessian of the norm": (lambda: jax.hessian(ju.global_norm)(arr([2, 0])), [[0, 0], [0, 0.5]], f32),
    "Hessian at 0": (lambda: jnp.isfinite(jax.hessian(ju.global_norm)(jnp.zeros(2))).all(), True, bool),
    "square in float16": (lambda: ju.global_l2_norm_sq(arr([300], f16)), 90_000, f32),
    "square of integers": (lambda: ju.global_l2_norm_sq(jnp.array([50_000])), 2.5e9, f32),
    "square of complex": (lambda: ju.global_l2_norm_sq(jnp.array([3 + 4j])), 25, f32),
    "add float8": (lambda: ju.model_add(arr([1], f8), arr([2], f8)), [3], f8),
    "add two widths": (lambda: ju.model_add(arr([1], bf16), arr([2])), [3], f32),
    "add a Python leaf": (lambda: ju.model_add(arr([1], bf16), 2.0), [3], bf16),
    "add integers": (lambda: ju.model_add(np.array([2**30]), np.array([1])), [2**30 + 1], np.int32),
    "broadcast either way": (lambda: ju.model_subtract(arr([5]), jnp.ones((2, 2))), [[4, 4], [4, 4]], f32),
    "divide integers": (lambda: ju.model_divide(np.array([2**40]), np.array([2**41])), [0.5], f32),
    "divide by a large count": (lambda: ju.model_divide(arr([1024], f16), jnp.array([2**17])), [2**-7], f16),
    "root of integers": (lambda: ju.model_sqrt(np.array([2**40])), [2**20], f32),
    "scale by a tiny factor": (lambda: ju.model_multiply_scalar(arr([2**15], f16), 2.0**-28), [2**-13], f16),
    "scale by a NumPy float": (lambda: ju.model_multiply_scalar(arr([1], bf16), np.float64(2)), [2], bf16),
    "scale integers": (lambda: ju.model_multiply_scalar(jnp.array([257]), bf16(0.5)), [128.5], f32),
    "scale by a huge integer": (lambda: ju.model_multiply_scalar(ONE, 2**40), [2**40], f32),
    "scale by i": (lambda: ju.model_multiply_scalar(ONE, 1j), [1j], np.complex64),
    "add a traced scalar": (lambda: jax.jit(ju.model_add_scalar)(arr([1], f16), f32(2)), [3], f16),
    "zeros from a shape": (lambda: ju.model_zeros_like(jax.ShapeDtypeStruct((2,), bf16)), [0, 0], bf16),
    "zeros from NumPy": (lambda: ju.model_zeros_like(np.ones(2)), [0, 0], f32),
    "average many in bfloat16": (lambda: ju.model_average([arr([1], bf16)] * 400), [1], bf16),
    "average at the top": (lambda: ju.model_average([arr([3e38])] * 5), [3e38], f32),
    "average integers": (lambda: ju.model_average([np.array([2**40]), np.array([0])]), [2**39], f32),
    "average two widths": (lambda: ju.model_average([arr([1], bf16), arr([1.001])]), [1.0005], f32),
    "average complex": (lambda: ju.model_average([1.0, 1j]), 0.5 + 0.5j, np.complex64),
    "average without the first": (lambda: ju.model_average([arr([np.inf]), ONE], [0, 1e-50]), [1], f32),
    "average with a mask": (lambda: averaged(jnp.array([True, True, False])), 2, f32),
    "average with half weights": (lambda: averaged(arr([6e4, 6e4, 6e4], f16)), 4, f32),
    "average with traced weights": (lambda: jax.jit(averaged)(jnp.array([0, 4, 1])), 4, f32),
    "average with one traced weight": (lambda: jax.jit(lambda w: averaged([1, w, 1]))(1.0), 4, f32),
    "average by rows": (lambda: jax.vmap(averaged)(jnp.eye(3)), [1, 3, 8], f32),
    "gradient in the weights": (lambda: jax.grad(averaged)(arr([1, 1, 0])), [-0.5, 0.5, 3], f32),
    "gradient in the trees": (lambda: jax.grad(lambda x: ju.model_average([x, 2 * x], [3, 1]))(1.0), 1.25, f32),
    "traced weight 0": (lambda: jax.jit(ju.model_average)([ONE, ONE * np.nan], arr([2, 0])), [1], f32),
    "ema near 1": (lambda: ju.ema(0.0, 1.0, 0.999999, None), 1e-6, f32),
    "ema from a scalar": (lambda: ju.ema(0, arr([2, 4], f16), 0.5, 0), [1, 2], f32),
    "ema traced": (lambda: jax.jit(ju.tf1_ema)(ONE, 0 * ONE, bf16(0.5), 0), [0.1], f32),
    "ema at the last step": (lambda: jax.jit(ju.tf1_ema)(ONE, 0 * ONE, 0.5, 2**31 - 1), [0.5], f32),
    "flatten nothing": (lambda: ju.model_flatten({}), [], f32),
    "flatten bfloat16": (lambda: ju.model_flatten([arr([1], bf16)] * 2), [1, 1], bf16),
    "unflatten rounds": (lambda: ju.model_unflatten(arr([2.999]), jnp.array(0)), 3, np.int32),
    "unflatten traced": (lambda: jax.jit(ju.model_unflatten)(arr([2]), jnp.array(0)), 2, np.int32),
    "concat a generator": (lambda: ju.model_concat({"w": ONE * i} for i in range(2)), [0, 1], f32),
    "cast NumPy": (lambda: ju.to_bf16(np.ones(1, f32)), [1], bf16),
    "cast leaves float16": (lambda: ju.from_bf16(ju.to_bf16(arr([1], f16))), [1], f16),
}


# Each of these compiles programs of its own, and has kin in the quick run.
KIN = re.compile(
    "Hessian at|gradient (by|of|beside)|norm of (Python|NumPy|a huge|big|the least)|average (by|with (one|half))"
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", [pytest.param(c, marks=[pytest.mark.slow] * bool(KIN.match(c))) for c in RIGHT])
def test_right_value(case):
    call, expected, dtype = RIGHT[case]
    found = call()
    assert (found.shape, found.dtype) == (np.shape(expected), dtype)
    assert_allclose(np.asarray(found).astype(complex), expected, rtol=1e-5)


REFUSED = [  # the call, the error and a part of its message
    (lambda: ju.model_divide({"b": jnp.ones(3)}, {"b": jnp.ones((3, 1))}), ValueError, "b: expected shape (3,)"),
    (lambda: ju.model_add(jnp.ones((1, 3)), jnp.ones((3, 1))), ValueError, "(3, 1)"),
    (lambda: ju.model_add({"w": ONE}, {"v": ONE}), ValueError, "v: only params_2 has it\n  w: only params_1 has it"),
    (lambda: ju.recover_tree(["a\x1b", "a\x1b"], [1, 2]), ValueError, "x1b' twice"),
    (lambda: ju.model_add([ONE], (ONE,)), ValueError, "params_2 must have the structure of params_1"),
    (lambda: ju.model_add({"n": np.array(2**40)}, {"n": 1}), ValueError, "leaf 'n' holds an integer too large"),
    (lambda: ju.model_sqrt({"name": "run"}), TypeError, "leaf 'name'"),
    (lambda: ju.model_add_scalar(ONE, "1"), TypeError, "value must be a number"),
    (lambda: ju.ema({"w": jnp.ones(3)}, {"w": jnp.ones((3, 1))}, 0.9, 0), ValueError, "w: expected shape"),
    (lambda: ju.tf1_ema(ONE, ONE, -0.1, 0), ValueError, "decay"),
    (lambda: ju.tf1_ema(ONE, ONE, 0.9, -10), ValueError, "step"),
    (lambda: ju.model_average([]), ValueError, "at least one tree"),
    (lambda: ju.model_average({"w": ONE}), TypeError, "params_list"),
    (lambda: ju.model_average([ONE], 1.0), TypeError, "weights"),
    (lambda: ju.model_average([ONE], [1, 1]), ValueError, "weights must have one entry for each tree"),
    (lambda: ju.model_average([ONE, ONE], [1, None]), TypeError, "weights[1]"),
    (lambda: ju.model_average([ONE, ONE], [1, np.nan]), ValueError, "weights[1]"),
    (lambda: ju.model_average([ONE, ONE], jnp.ones((2, 2))), ValueError, "weights[0] must be a scalar"),
    (
        lambda: ju.model_average([{"w": jnp.ones(2)}, {"w": ONE}]),
        ValueError,
        "params_list[1] must have the shapes of params_list[0]:\n  w: ",
    ),
    (lambda: ju.model_flatten([ONE, jax.random.split(jax.random.PRNGKey(0))]), ValueError, "cannot hold exactly"),
    (lambda: ju.model_flatten([np.uint32(2**31), np.int32(0)]), ValueError, "2147483648"),
    (lambda: ju.model_concat([ONE, jnp.array(2**31 - 1)]), ValueError, "params_list leaf '1'"),
    (lambda: ju.model_unflatten(ONE, jnp.ones(2)), ValueError, "got (1,)"),
    (lambda: ju.model_unflatten(jnp.ones((2, 1)), jnp.ones(2)), ValueError, "got (2, 1)"),
    (lambda: ju.model_unflatten(ONE * np.nan, {"n": 1}), ValueError, "nan for params_template leaf 'n'"),
    (lambda: ju.model_unflatten(ONE * 300, np.uint8(0)), ValueError, "300"),
    (lambda: ju.model_unflatten(ONE, jax.random.key(0)), TypeError, "params_template"),
    (lambda: ju.split_tree({"w": (1,)}, {"w": 0}, 2), ValueError, "leaf 'w' must have 2 items, got 1"),
    (lambda: ju.split_tree({"v": (1, 2)}, {"w": 0}, 2), ValueError, "structure of base_tree"),
    (lambda: ju.flatten_haiku_tree({"w": ONE}), TypeError, "'w'"),
    (lambda: ju.flatten_tree({"a": 1, "a.b": 2}), ValueError, "'a' both as a leaf and as a branch"),
    (lambda: ju.recover_tree(["a.b.c", "a.b"], [1, {}]), ValueError, "'a.b' both as a leaf and as a branch"),
    (lambda: ju.recover_tree(["a", "a"], [1, 2]), ValueError, "'a' twice"),
    (lambda: ju.recover_tree(["a", "b"], [1]), ValueError, "each of the 2 keys, got 1"),
    (lambda: ju.recover_tree(["a"], [1], sep=""), ValueError, "sep"),
    (lambda: ju.stack_trees([]), ValueError, "at least one tree"),
    (lambda: ju.unstack_tree({"a": ONE, "b": jnp.ones(2)}), ValueError, "leaf 'b' has 2 rows, but"),
    (lambda: ju.unstack_tree({"a": ONE[0]}), ValueError, "leaf 'a' must have a first axis"),
]


@pytest.mark.parametrize("call, error, words", REFUSED, ids=[words for *_, words in REFUSED])
@pytest.mark.usefixtures("quick_compile")
def test_refusal(call, error, words):
    with pytest.raises(error, match=re.escape(words)):
        call()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [pytest.param(f32, marks=pytest.mark.slow), np.float64])
def test_64_bit_mode_keeps_each_width(dtype):
    x = np.array([1 + 2.0**-40], dtype)
    with jax.enable_x64():
        results = [
            ju.model_average([x, x], [0.1, 0.3]),
            jax.jit(ju.model_average)([x, x], np.array([0.1, 0.3])),
            ju.model_multiply_scalar(x, np.float64(1)),
            ju.tf1_ema(x, x, 0.3, 5),
            ju.model_unflatten(ju.model_flatten(x), x),
            ju.global_norm(x),
            jax.jvp(ju.global_norm, (x,), (x,))[1],
        ]
        for result in results:
            assert result.dtype == dtype
            assert_allclose(result, x[0], rtol=4 * np.finfo(dtype).eps)
        assert ju.model_average([np.array(1), np.array(2)]).dtype == f32
        with pytest.raises(ValueError, match="cannot hold exactly"):
            ju.model_flatten([x, np.array(2**53 + 1)])


def test_average_holds_one_tree_at_a_time():
    made = []

    def make(i):
        assert not any(ref() is not None for ref in made)
        made.append(weakref.ref(leaf := jnp.full(4, i, f32)))
        return {"w": leaf}

    assert_allclose(ju.model_average(map(make, range(5)), range(5))["w"], 3)


def test_average_leaves_its_inputs_alone():
    def refilled(buffer):
        for i in range(20):
            buffer[:] = i
            yield buffer

    assert_array_equal(ju.model_average(refilled(np.empty(2**18, f32))), 9.5)
    mine = jnp.ones(3)
    ju.model_average([mine] * 3)
    assert_array_equal(mine, 1)


def test_average_compiles_nothing_for_another_count(caplog):
    tree = {"w": jnp.ones(7)}
    with jax.log_compiles():
        ju.model_average([tree] * 2)
        assert "Compiling" in caplog.text
        caplog.clear()
        ju.model_average([tree] * 30, np.arange(30))
    assert "Compiling" not in caplog.text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("axis_type", [pytest.param(AxisType.Auto, marks=pytest.mark.slow), AxisType.Explicit])
@pytest.mark.usefixtures("quick_compile")
def test_sharded_leaves(axis_type):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (axis_type,))
    values = np.arange(32, dtype=f32).reshape(4, 8)
    tree = {"w": jax.device_put(values, NamedSharding(mesh, P(None, "x"))), "b": np.ones(3, f32)}
    for same in (ju.model_average([tree, tree]), ju.ema(tree, tree, 0.5, 0), ju.model_multiply_scalar(tree, 1.0)):
        assert same["w"].sharding.is_equivalent_to(tree["w"].sharding, 2)
        assert_array_equal(same["w"], values)
    assert_allclose(ju.global_norm(tree), np.sqrt(3 + (values**2).sum()), rtol=1e-6)
    assert_allclose(ju.global_norm([tree] * 36), 6 * ju.global_norm(tree), rtol=1e-5)
    assert "all-gather" not in jax.jit(ju.global_norm).lower([tree] * 36).compile().as_text()
    assert_array_equal(ju.model_unflatten(ju.model_flatten(tree), tree)["w"], values)
    assert_array_equal(ju.unstack_tree(ju.stack_trees([tree, tree]))[1]["w"], values)
    assert_array_equal(ju.unstack_tree(tree["w"].T)[1], values[:, 1])


def test_norm_makes_no_copy_of_its_leaves():
    leaves = [jax.ShapeDtypeStruct((1024, 1024), f32)] * 4
    memory = jax.jit(ju.global_norm).lower(leaves).compile().memory_analysis()
    # The second, scaled sum may reserve room for one leaf, to broadcast the scale into.
    assert memory.temp_size_in_bytes <= 1.1 * 4 * 2**20


@pytest.mark.usefixtures("quick_compile")
def test_containers_and_keys():
    tree = {"layers": [Point(ONE, None)], "key": jax.random.key(1)}
    assert list(ju.flatten_tree(tree, "/")) == ["key", "layers/0/x"]
    assert ju.unstack_tree(ju.stack_trees([tree] * 2))[1]["key"] == tree["key"]
    assert ju.split_tree({"a": (1, 2), "b": None}, {"a": 0, "b": None}, 2) == [{"a": 1, "b": None}, {"a": 2, "b": None}]
    assert ju.split_tree({"a": ([1, 2], None)}, {"a": 0}, 2) == [{"a": [1, 2]}, {"a": None}]
    assert ju.unstack_tree({"a": np.ones((0, 2))}) == []
    mine = np.ones(2)
    assert not np.shares_memory(ju.npify(mine), mine)
    chex.assert_trees_all_equal(ju.model_zeros_like(Point(1, 2.0)), Point(0, 0.0))


def test_summary_of_odd_leaves():
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 3))
    table = ju.summarize({"<b>": keys, "act": jax.nn.relu, "flag": True, "kind": np.float32, "text": np.str_("ab")})
    assert [row[-1] for row in table.rows] == [24, 0, 1, 0, 2]
    assert "<b>" not in table._repr_html_()
    assert str(ju.summarize({})).endswith("0 leaves, 0 values, 0 bytes")


@pytest.mark.usefixtures("quick_compile")
def test_integer_results_do_not_wrap():
    assert ju.model_add({"seen": np.array(2**30)}, {"seen": 2**30 - 1})["seen"] == 2**31 - 1
    for call in [
        lambda: ju.model_add({"seen": np.array(2**30)}, {"seen": 2**30}),
        lambda: ju.model_add({"seen": np.uint8(200)}, {"seen": np.uint8(100)}),
        lambda: ju.model_subtract({"seen": jnp.uint32(1)}, {"seen": jnp.uint32(2)}),
        lambda: ju.model_multiply_scalar({"seen": jnp.array([1, 2**20]), "w": 1.0}, 2**11),
    ]:
        with pytest.raises(ValueError, match="'seen' would wrap round"):
            call()
    with jax.enable_x64():
        assert ju.model_add(np.array(2**63 - 2), 1) == 2**63 - 1
        with pytest.raises(ValueError, match="would wrap round in int64"):
            ju.model_add(np.array(2**63 - 1), 1)


@pytest.mark.usefixtures("quick_compile")
def test_norm_of_many_leaves():
    kinds = [np.ones((), bf16), np.ones((2, 2), f32), np.ones(0, f32), np.full(1, 2j, np.complex64), 4]
    tree = [*kinds * 14, np.ones((150, 150), f32)]
    norm, grads = jax.jit(jax.value_and_grad(ju.global_norm, allow_int=True))(tree)
    assert_allclose([norm**2, ju.global_l2_norm_sq(tree)], 14 * 25 + 150**2, rtol=1e-5)
    assert_allclose([grads[1][0, 0], grads[-1][0, 0]], 1 / norm, rtol=1e-5)
    grads = jax.grad(ju.global_l2_norm_sq, allow_int=True)(tree[:5])
    assert (grads[0], grads[3][0]) == (2, -4j)


@pytest.mark.usefixtures("quick_compile")
def test_many_leaves_survive_their_vector():
    tree = [np.full((i % 2, 2), i, [f32, np.int32][i % 3 == 0]) for i in range(70)]
    chex.assert_trees_all_equal(ju.model_unflatten(ju.model_flatten(tree), tree), tree, strict=True)


def test_unsigned_and_signed_integers_do_not_wrap_into_one_another():
    large, negative = np.uint32([[2**32 - 1]]), np.int32([[-1]])
    with pytest.raises(ValueError, match="'id' is uint32"):
        ju.stack_trees([{"id": large}, {"id": negative}])
    assert not ju.any_in(large, negative).any() and ju.any_in(large, large).all()
