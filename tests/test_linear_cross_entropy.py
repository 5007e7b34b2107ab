"""The fused loss against the same loss on full logits: values, gradients, memory, meshes and clipping."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxutils as ju
from jaxutils._losses import logits as tiles

TOKEN_TILE, VOCAB_TILE = tiles.CPU_TILING[:2]
VOCAB = 2 * VOCAB_TILE + 37


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def problem(rows, vocab=VOCAB, dtype=np.float32, width=4):
    """Hidden states, weight, bias, labels of which some are ignored, and a scale for each loss."""
    rng = np.random.default_rng(0)
    layer = [rng.normal(size=shape).astype(dtype) for shape in [(*rows, width), (width, vocab), (vocab,)]]
    labels = np.where(rng.random(rows) < 0.2, -100, rng.integers(0, vocab, rows)).astype(np.int32)
    return *layer, labels, np.asarray(rng.normal(size=rows), np.float32)


def fused(hidden, weight, bias, labels):
    return ju.linear_cross_entropy(hidden, weight, labels, bias=bias)


def on_logits(hidden, weight, bias, labels):
    return ju.softmax_cross_entropy(jnp.float32(hidden) @ jnp.float32(weight) + jnp.float32(bias), labels, "none")


def with_gradients(loss):
    def run(hidden, weight, bias, labels, scale):
        losses, pullback = jax.vjp(lambda *layer: loss(*layer, labels), hidden, weight, bias)
        return losses, pullback(scale)

    return jax.jit(run)


OURS, PLAIN = with_gradients(fused), with_gradients(on_logits)


def assert_same(found, expected, rtol=1e-4):
    chex.assert_trees_all_equal_shapes_and_dtypes(found, expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(np.float32(ours), np.float32(theirs), rtol=rtol, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(
    ("rows", "vocab"),
    [
        ((), 5),
        ((0,), 5),
        slow((3,), 1),
        slow((2, TOKEN_TILE), 2 * VOCAB_TILE),
        ((3, 347), VOCAB),
        slow((1031,), VOCAB_TILE + 1),
    ],
)
@pytest.mark.usefixtures("quick_compile")
def test_any_sizes(rows, vocab):
    arguments = problem(rows, vocab)
    assert_same(OURS(*arguments), PLAIN(*arguments))


@pytest.mark.usefixtures("quick_compile")
def test_every_label_is_found_once():
    hidden, weight, bias, _, scale = problem((3, 347))
    for labels in np.arange(3 * 3 * 347, dtype=np.int32).reshape(3, 3, 347) % VOCAB:
        assert_same(OURS(hidden, weight, bias, labels, scale), PLAIN(hidden, weight, bias, labels, scale))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, slow(jnp.float16)])
def test_half_precision_is_rounded_once(dtype):
    arguments = problem((3, 347), dtype=dtype)
    found, expected = OURS(*arguments), PLAIN(*arguments)
    assert_same(found[0], expected[0])
    assert_same(found[1], expected[1], rtol=float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("dtype", [jnp.float16, slow(jnp.bfloat16)])
def test_an_accelerators_arithmetic_keeps_small_gradients(dtype, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILING", tiles.ACCELERATOR_TILING._replace(tokens=16, words=1024))
    hidden, weight, bias, labels, scale = problem((37,), dtype=dtype, width=6)  # a shape that is not traced yet
    # Scaled as in a mean over many tokens. The weight's gradient then fits float16 only thanks to large states.
    arguments = hidden * 2**10, weight / 2**10, np.float32(bias), labels, scale / 2**16
    arguments = *(x.astype(dtype) for x in arguments[:2]), *arguments[2:]
    (losses, (_, *grads)), (expected, (_, *wanted)) = OURS(*arguments), PLAIN(*arguments)
    assert_same(losses, expected)
    unlabelled = np.setdiff1d(np.arange(VOCAB), labels)
    for found, right in zip(grads, wanted, strict=True):
        found, right = (np.float32(x)[..., unlabelled] for x in (found, right))
        assert np.linalg.norm(found - right) < 0.01 * np.linalg.norm(right)
    arguments = hidden, weight, np.float32(bias), labels, scale
    for found, right in zip(OURS(*arguments)[1], PLAIN(*arguments)[1], strict=True):
        assert np.linalg.norm(np.float32(found) - np.float32(right)) < 0.01 * np.linalg.norm(np.float32(right))


@pytest.mark.parametrize(
    ("platform", "hidden", "weight", "factor", "trips"),
    [
        ("cuda", "bfloat16", "bfloat16", "bf16", [2, 2, 16, 16]),
        ("cuda", "float16", "float16", "f16", [2, 2, 16, 16]),
        ("cuda", "bfloat16", "float32", "f32", [2, 2, 16, 16]),
        ("tpu", "bfloat16", "bfloat16", "bf16", [2, 2, 16, 16]),
        ("cpu", "bfloat16", "bfloat16", "f32", [16, 16, 126, 126]),
    ],
)
def test_each_platform_gets_its_tiles_and_dtype(platform, hidden, weight, factor, trips):
    shapes = [((8192, 64), hidden), ((64, 128_256), weight), ((8192,), "int32")]
    gradient = jax.jit(jax.value_and_grad(lambda *a: ju.linear_cross_entropy(*a).mean(), (0, 1)))
    text = gradient.trace(*(jax.ShapeDtypeStruct(*s) for s in shapes)).lower(lowering_platforms=(platform,)).as_text()
    products = re.findall(r"dot_general.* : \(\S+x(\w+)>, \S+x(\w+)>\) -> \S+x(\w+)>", text)
    assert products == [(factor, factor, "f32")] * 4
    assert sorted(map(int, re.findall(r"cond \{\s*\S+ = stablehlo.constant dense<(\d+)>", text))) == trips


@pytest.mark.parametrize("masked", [slice(0, VOCAB_TILE + 5), slice(7, None), slice(None)])
@pytest.mark.usefixtures("quick_compile")
def test_whole_tiles_of_masked_classes(masked):
    hidden, weight, bias, labels, scale = problem((3, 347))
    bias[masked] = -np.inf
    arguments = hidden, weight, bias, np.where(np.isinf(bias[labels]), -1, labels), scale
    assert_same(OURS(*arguments), PLAIN(*arguments))


def test_large_logits_lose_no_precision():
    hidden, weight, bias, labels, scale = problem((3, 347))
    losses, _ = OURS(0 * hidden, weight, np.full_like(bias, 1e8), labels, scale)
    assert_allclose(losses, np.log(VOCAB) * (labels >= 0), rtol=1e-6)


@pytest.mark.usefixtures("quick_compile")
def test_ignored_rows_may_hold_anything_and_a_large_class_is_nan():
    hidden, weight, bias, labels, scale = problem((3, 347))
    dirty = np.where(labels[..., None] < 0, np.nan, hidden)
    assert_same(OURS(dirty, weight, bias, labels, scale), PLAIN(hidden, weight, bias, labels, scale))
    losses, _ = OURS(hidden, weight, bias, np.where(labels < 0, VOCAB, labels), scale)
    assert np.array_equal(np.isnan(losses), labels < 0)


@pytest.mark.parametrize(
    "axes",
    [(0, None, None, 0, 0), slow((None, 0, None, None, None))],
    ids=["examples", "heads"],
)
@pytest.mark.usefixtures("quick_compile")
def test_vmap(axes):
    pairs = zip(problem((5,)), axes, strict=True)
    arguments = [x if axis is None else np.stack([x, x[::-1]]) for x, axis in pairs]
    assert_same(jax.vmap(OURS, axes)(*arguments), jax.vmap(PLAIN, axes)(*arguments))


@pytest.mark.slow
def test_second_derivatives_are_right_or_refused():
    hidden, weight, bias, labels, _ = problem((5,))

    def curvature(loss, weight):
        gradient = jax.grad(lambda w: loss(hidden, w, bias, labels).sum())
        return jax.jit(jax.grad(lambda w: jnp.sum(gradient(w) ** 2)))(weight)

    assert_same(curvature(fused, weight), curvature(on_logits, weight))
    with pytest.raises(TypeError, match="cast it to float32"):
        curvature(fused, jnp.bfloat16(weight))


@pytest.mark.parametrize(
    ("tokens", "vocab", "dtype", "mebibytes"),
    [
        slow(4096, 32768, "float32", 16),
        (4099, 32771, "float32", 16),
        slow(40960, 32768, "float32", 16),
        (4096, 32768, "bfloat16", 32),
    ],
)
def test_temporary_memory(tokens, vocab, dtype, mebibytes):
    shapes = [((tokens, 256), dtype), ((256, vocab), dtype), ((tokens,), "int32")]
    gradient = jax.jit(jax.value_and_grad(lambda *a: ju.linear_cross_entropy(*a).mean(), (0, 1)))
    compiled = gradient.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= mebibytes * 2**20


def place(arguments, mesh, weight_spec):
    specs = P("data"), weight_spec, P(), P("data"), P("data")
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arguments, specs, strict=True)]


@pytest.mark.parametrize("kind", [AxisType.Auto, slow(AxisType.Explicit)])
@pytest.mark.usefixtures("quick_compile")
def test_tokens_stay_on_their_devices(kind):
    arguments = problem((4, TOKEN_TILE + 88))
    placed = place(arguments, jax.make_mesh((4,), ("data",), (kind,)), P())
    compiled = OURS.lower(*placed).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    found = compiled(*placed)
    assert not found[0].is_fully_replicated
    assert_same(found, PLAIN(*arguments))


@pytest.mark.parametrize("kind", [AxisType.Explicit, slow(AxisType.Auto)])
@pytest.mark.usefixtures("quick_compile")
def test_a_sharded_weight_and_padded_tokens(kind):
    arguments, mesh = problem((2, 1031), VOCAB + 1), jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    with jax.set_mesh(mesh):
        found = OURS(*place(arguments, mesh, P(None, "model")))
    assert_same(found, PLAIN(*arguments))


@pytest.mark.usefixtures("quick_compile")
def test_inside_shard_map():
    arguments, mesh = problem((4, 5)), jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    sharded = jax.shard_map(fused, mesh=mesh, in_specs=(P("data"), P(), P(), P("data")), out_specs=P("data"))
    assert_same(with_gradients(sharded)(*place(arguments, mesh, P())), PLAIN(*arguments))


def language_model(head, tied):
    def loss_fn(params, tokens, key):
        hidden = jnp.tanh(params["embed"][jnp.maximum(tokens[:, :-1], 0)])
        weight, labels = params["embed"].T if tied else params["head"], tokens[:, 1:]
        return ju.Loss(head(hidden, weight, params["bias"], labels), labels >= 0)

    return loss_fn


@pytest.mark.parametrize("tied", [True, slow(False)])
@pytest.mark.usefixtures("quick_compile")
def test_clipping_does_not_materialise_the_head(tied):
    _, weight, bias, tokens, _ = problem((3, 5), width=64)
    params = {"embed": weight.T[::-1] / 4, "bias": bias} | ({} if tied else {"head": weight / 4})
    tokens[0, :3] = 7  # a token that repeats, as input and as label
    loss_fn, key = language_model(fused, tied), jax.random.key(0)

    def one_example(params, row):
        loss = language_model(on_logits, tied)(params, row[None], key)
        return loss.values.sum() / loss.weights.sum()

    each = jax.device_get(jax.jit(jax.vmap(jax.grad(one_example), (None, 0)))(params, tokens))
    norms = np.sqrt(sum((g.reshape(3, -1) ** 2).sum(1) for g in each.values()))
    expected = jax.tree.map(lambda g: np.tensordot(np.minimum(1, 0.5 / norms), g, 1), each)
    assert_same(jax.jit(ju.clipped_grad_sum(loss_fn, 0.5))(params, tokens, key), (expected, norms), rtol=1e-3)
    assert max(row[-1] for row in ju.explain_clipping(loss_fn, params, tokens).rows) < weight.nbytes / 4


@pytest.mark.parametrize(
    ("error", "words", "change"),
    [
        (ValueError, "weight", {"weight": np.ones((5, 4))}),
        (ValueError, "bias", {"bias": np.ones((1, 5))}),
        (ValueError, "labels", {"labels": np.zeros((3, 1), int)}),
        (ValueError, "labels.*got 5", {"labels": np.array([0, 1, 5])}),
        (TypeError, "labels", {"labels": np.zeros(3)}),
    ],
)
def test_refusals(error, words, change):
    with pytest.raises(error, match=words):
        ju.linear_cross_entropy(
            **{"hidden": np.ones((3, 4)), "weight": np.ones((4, 5)), "labels": np.arange(3)} | change
        )
