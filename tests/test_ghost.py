"""clipped_grad_sum against its definition, each example's own gradient, and which leaves take the fast path."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxutils as ju

KEY = jax.random.key(0)
ROWS = 3


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def weight(*shape, seed=1):
    return normal(*shape, seed=seed) / 5


def tokens(length, high=4):
    return np.random.default_rng(0).integers(0, high, (ROWS, length))


def cases(table, *quick):
    """The names in a table. Only these few, one of each kind, are in the quick run."""
    return [*quick, *(pytest.param(name, marks=pytest.mark.slow) for name in table if name not in quick)]


def by_definition(loss_fn, params, batch):
    """A bound that clips some examples and not others, the clipped sum and the norms."""

    def one(example, i):
        def mean(p):
            loss = loss_fn(p, jax.tree.map(lambda x: x[None], example), jax.random.fold_in(KEY, i))
            return jnp.average(loss.values, weights=loss.weights) if isinstance(loss, ju.Loss) else loss.mean()

        return jax.grad(mean)(params)

    rows, one = range(len(jax.tree.leaves(batch)[0])), jax.jit(one)  # no `vmap`, which refuses ragged products
    each = [one(jax.tree.map(lambda x, i=i: x[i], batch), i) for i in rows]
    each = jax.tree.map(lambda *grads: np.stack(grads), *each)
    norms = np.sqrt(sum((np.abs(g.reshape(len(g), -1)).astype(float) ** 2).sum(1) for g in jax.tree.leaves(each)))
    clip = float(np.median(norms))
    return clip, jax.tree.map(lambda g: np.tensordot(clip / np.maximum(norms, clip), g, 1), each), norms


def assert_right(loss_fn, params, batch, microbatches=1):
    clip, grads, norms = by_definition(loss_fn, params, batch)
    found = ju.clipped_grad_sum(loss_fn, clip, microbatches=microbatches)(params, batch, KEY)
    chex.assert_trees_all_close(jax.device_get(found), (grads, norms), rtol=2e-4, atol=2e-5 * clip)


def materialised(loss_fn, params, batch):
    """The matrices, kernels and tables that are built for each example."""
    rows = ju.explain_clipping(loss_fn, params, jax.eval_shape(lambda: batch)).rows
    return [name for name, shape, method, *_ in rows if np.prod(shape) >= 256 and "materialised" in method]


def per_row(fn):
    return lambda p, x, key: jnp.sin(fn(p, x)).reshape(len(x), -1)


def scan(step, carry, xs, **options):
    return lax.scan(lambda h, x: (jnp.tanh(step(h, x)), None), carry, xs, **options)[0]


def conv(x, w, strides=(1, 1), padding="SAME", **options):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)


def unit(w, axis):
    return w / jnp.linalg.norm(w, axis=axis, keepdims=True)


def standardised(w, axes):
    return (w - w.mean(axes, keepdims=True)) / (5 * w.std(axes, keepdims=True))


@jax.custom_vjp
def doubled_gradient(x, w):
    return x @ w


doubled_gradient.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, 2 * jnp.einsum("btm,btn->mn", r[0], g)))

X, W, TABLE, STACK = normal(ROWS, 2, 24), weight(24, 24), weight(40, 24), weight(3, 24, 24)
IMAGE = normal(ROWS, 3, 3, 16)
ADAPTER = (weight(48, 16), weight(16, 48))
WILD = np.array([[0, 40, 39], [-1, 39, 77], [-41, 0, -40]])
FAST = {
    "transposed": (lambda w, x: x @ w.T, W, X),
    "used both ways": (lambda w, x: jnp.tanh(x @ w) @ w.T, W, X),
    "heads": (lambda w, x: jnp.einsum("btd,hdk->bthk", x, w), weight(4, 24, 6), X),
    "one matrix a head": (lambda w, x: jnp.einsum("bhd,hdk->bhk", x, w), weight(2, 24, 24), X),
    "reshaped": (lambda w, x: x @ w.reshape(4, 24, 6).swapaxes(0, 1).reshape(24, 24), W, X),
    "scaled": (lambda w, x: x @ (-3 * w / 7), W, X),
    "under vmap": (lambda w, x: jax.vmap(jax.vmap(lambda v: w @ v))(x), W, X),
    "under jit": (lambda w, x: x @ jax.jit(lambda w: 2 * w.T)(w), W, X),
    "custom derivative": (lambda w, x: doubled_gradient(x, w), W, X),
    "split": (lambda w, x: jnp.tanh(x @ jnp.split(w, 2, 1)[0]) * (x @ jnp.split(w, 2, 1)[1]), weight(24, 48), X),
    "sliced": (lambda w, x: x @ w[3:27], TABLE, X),
    "joined": (lambda p, x: x @ jnp.concatenate(p, 1), [W, weight(24, 20)], X),
    "indexed layers": (lambda w, x: jnp.tanh(x @ w[0]) @ w[2], STACK, X),
    "stacked in the loss": (lambda p, x: scan(jnp.matmul, x, jnp.stack(p)), list(STACK), X),
    "scan with remat": (lambda w, x: scan(jax.checkpoint(jnp.matmul), x, w, reverse=True), STACK, X),
    "shared under scan": (lambda w, x: jnp.tanh(scan(lambda h, _: h @ w, x, None, length=3)) @ w, W, X),
    "scan in scan": (lambda s, x: scan(lambda h, w: scan(lambda h, _: h @ w, h, None, length=2), x, s), STACK, X),
    "stack reused": (lambda s, x: scan(lambda h, _: scan(jnp.matmul, h, s), x, None, length=2), STACK, X),
    "adapter": (lambda p, x: x @ weight(48, 48) + x @ p[0] @ p[1], ADAPTER, normal(ROWS, 2, 48)),
    "merged adapter": (lambda p, x: x @ (weight(48, 48) + p[0] @ p[1] / 2), ADAPTER, normal(ROWS, 2, 48)),
    "tied": (lambda e, t: jnp.tanh(e[t]) @ e.T, TABLE, tokens(5)),
    "tied by columns": (lambda e, t: jnp.tanh(jnp.moveaxis(e[:, t], 0, -1)) @ e, TABLE.T, tokens(5)),
    "lookup under scan": (lambda e, t: scan(lambda h, i: h + e[i], jnp.ones(24), t[0])[None], TABLE, tokens(5)),
    "one lookup": (lambda e, t: e[t[0, 0]][None], TABLE, tokens(1)),
    "two indices": (lambda e, t: e[t, t[:, ::-1]], weight(5, 6, 24), tokens(4)),
    "small integers": (lambda e, t: jnp.take(e, t, 0), weight(300, 8), tokens(4).astype(np.uint8)),
    "out of range": (lambda e, t: e[t], TABLE, WILD),
    "out of range, clip": (lambda e, t: e.at[t].get(mode="clip"), TABLE, WILD),
    "out of range, fill": (lambda e, t: e.at[t].get(mode="fill", fill_value=0), TABLE, WILD),
    "convolution": (lambda w, x: conv(x, w, (2, 1), [(1, 0), (0, 2)]), weight(3, 2, 16, 24), IMAGE),
    "dilated": (
        lambda w, x: conv(x, w, (1, 2), [(0, 0)] * 2, lhs_dilation=(2, 2), rhs_dilation=(2, 1)),
        weight(2, 3, 16, 24),
        IMAGE,
    ),
    "grouped": (lambda w, x: conv(x, w, (2, 2), feature_group_count=2), weight(3, 3, 8, 24), IMAGE),
    "flipped kernel": (lambda w, x: conv(x, w[::-1, ::-1]), weight(3, 3, 16, 24), IMAGE),
}
SLOW = {
    "masked": (lambda w, x: x @ jnp.tril(w), W, X),
    "under cond": (lambda w, x: lax.cond(x.sum() > 0, lambda: x @ w, lambda: x @ w.T), W, X),
    "overlapping slices": (lambda w, x: x @ w[:24] * (x @ w[10:34]), TABLE, X),
    "strided": (lambda w, x: x @ w[::2], weight(48, 24), X),
    "odd reshape": (lambda w, x: x @ w.T.reshape(24, 15), weight(18, 20), X),
    "factored two ways": (lambda w, x: (x @ w).sum(-1) * (x[..., :12] @ w.reshape(12, 48)).sum(-1), W, X),
    "changed in the loop": (
        lambda w, x: lax.scan(lambda c, _: ((c[0] @ c[1], c[1] / 2), None), (x, w), length=3)[0][0],
        W,
        X,
    ),
    "window of rows": (lambda e, t: lax.dynamic_slice_in_dim(e, t[0, 0], 3)[None], TABLE, tokens(1)),
    "long sequence": (lambda w, x: x @ w, W, normal(ROWS, 30, 24)),
    "depthwise": (lambda w, x: conv(x, w, feature_group_count=16), weight(3, 3, 1, 32), IMAGE),
    "large image": (lambda w, x: conv(x, w, (2, 1)), weight(3, 3, 4, 8), normal(ROWS, 9, 8, 4)),
    "complex": (lambda w, x: jnp.abs(x @ w), W + 1j * W.T, X),
}


QUICK = ["heads", "split", "joined", "scan with remat", "shared under scan", "merged adapter", "tied", "out of range"]
QUICK += ["convolution", "under cond", "overlapping slices", "long sequence", "complex"]


@pytest.mark.parametrize("name", cases(FAST | SLOW, *QUICK))
@pytest.mark.usefixtures("quick_compile")
def test_each_use_of_a_weight(name):
    fn, params, batch = (FAST | SLOW)[name]
    params = jax.tree.map(jnp.asarray, params)
    assert_right(per_row(fn), params, batch)
    assert bool(materialised(per_row(fn), params, batch)) == (name in SLOW)


LAYERS = [
    lambda p, x: x @ p["w"],
    lambda p, x: x @ p["w"].T * p["gain"],
    lambda p, x: x @ p["stack"][1] + p["gain"],
    lambda p, x: scan(jnp.matmul, x, p["stack"]),
    lambda p, x: jnp.einsum("btd,ldk->btk", x, p["stack"]),
    lambda p, x: jax.nn.softmax(x @ p["table"].T) @ p["table"],
    lambda p, x: x + p["table"][jnp.argmax(x, -1)],
    lambda p, x: x + p["table"][:2],
    lambda p, x: x @ (p["w"] + p["stack"][0]),
    lambda p, x: x @ (p["w"] @ p["stack"][2]),
    lambda p, x: x @ p["w"].reshape(2, 12, 4, 6).transpose(2, 1, 0, 3).reshape(24, 24),
    lambda p, x: lax.conv_general_dilated(x, p["stack"], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")),
    lambda p, x: jax.nn.softmax(x @ p["w"] @ x.mT) @ x,
    lambda p, x: x @ (standardised(p["w"], 0) * p["gain"]),
    lambda p, x: scan(lambda h, w: h @ unit(w, 0), x, p["stack"]),
    lambda p, x: jax.nn.softmax(unit(x, -1) @ unit(p["table"], 1).T) @ p["table"],
    lambda p, x: x + p["table"].at[0].set(0)[jnp.argmax(x, -1) % 3],
    lambda p, x: x @ p["w"] + sum((w**2).mean() for w in p.values()) * x.mean(),
    lambda p, x: conv(x[:, None], standardised(p["stack"], (0, 1))[None])[:, 0],
]
WRAPPERS = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda p, x: scan(lambda h, _: f(p, h), x, None, length=2),
    lambda f: lambda p, x: jax.vmap(lambda h: f(p, h))(jnp.stack([x, -x / 2])).mean(0),
]


@pytest.mark.parametrize("seed", cases(range(150), 2))
def test_randomly_composed_models(seed, request):
    if not request.node.get_closest_marker("slow"):
        request.getfixturevalue("quick_compile")
    rng = np.random.default_rng(seed)
    layers = [rng.choice(WRAPPERS)(rng.choice(WRAPPERS)(rng.choice(LAYERS))) for _ in range(rng.integers(1, 4))]

    def forward(p, x):
        for layer in layers:
            x = jnp.tanh(layer(p, x))
        return x

    params = jax.tree.map(jnp.asarray, {"w": W, "stack": STACK, "table": TABLE, "gain": normal(24)})
    assert_right(per_row(forward), params, X, microbatches=int(rng.integers(1, 3)))


@pytest.mark.parametrize("microbatches", cases([1, 3, 50], 3))
def test_weights_keys_and_any_number_of_microbatches(microbatches):
    def loss_fn(w, batch, key):
        return ju.Loss(jnp.sin(batch[0] @ w + jax.random.normal(key, (24,))).sum(-1), batch[1])

    assert_right(loss_fn, W, (normal(7, 2, 24), abs(normal(7, 2))), microbatches)


def test_an_empty_batch_and_a_row_without_weight_add_nothing():
    clipped = ju.clipped_grad_sum(lambda w, x, key: ju.Loss(jnp.log(x @ w), 0 * x), 1.0)
    for rows in (0, 2):
        grads, norms = clipped(W, normal(rows, 24), KEY)
        assert grads.shape == W.shape and not grads.any() and norms.tolist() == [0] * rows


@pytest.mark.parametrize("rows", [4, 400], ids=["their factors", "their Gram matrices"])
def test_many_small_leaves_are_measured_together(rows):
    def loss_fn(layers, x, key):
        for w, b in layers:
            x = jnp.tanh(x @ w + b)
        return x

    layers = [(weight(24, 24, seed=i), weight(24, seed=i)) for i in range(8)]
    assert_right(loss_fn, layers, x := normal(rows, 2, 24))
    program = str(jax.make_jaxpr(ju.clipped_grad_sum(loss_fn, 1.0))(layers, x, KEY))
    assert program.count("name=_squared_norm") == 2


def test_frozen_weights_come_as_model_state():
    fn = per_row(lambda p, x: x @ p[1] @ p[0])
    clip, grads, _ = by_definition(lambda w, x, key: fn((w, W.T), x, key), W, X)
    found, _ = ju.clipped_grad_sum(lambda w, x, key, frozen: fn((w, frozen), x, key), clip)(W, X, KEY, W.T)
    np.testing.assert_allclose(found, grads, atol=1e-5 * clip)


def test_float64_stays_float64():
    with jax.enable_x64():
        grads, norms = ju.clipped_grad_sum(per_row(jnp.inner), 1.0)(np.float64(W), np.float64(X), KEY)
        assert grads.dtype == norms.dtype == jnp.float64


@pytest.mark.parametrize("kind", cases([AxisType.Auto], AxisType.Explicit))
def test_a_mesh_changes_nothing(kind):
    loss_fn, batch = per_row(FAST["tied"][0]), np.random.default_rng(0).integers(0, 4, (8, 5))
    clip, grads, norms = by_definition(loss_fn, jnp.asarray(TABLE), batch)
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    params, batch = jax.device_put((TABLE, batch), NamedSharding(mesh, P("data")))
    found = ju.clipped_grad_sum(loss_fn, clip, microbatches=2)(params, batch, KEY)
    chex.assert_trees_all_close(jax.device_get(found), (grads, norms), rtol=2e-4, atol=2e-5 * clip)


@pytest.mark.parametrize(
    "rows, length, microbatches",
    [
        (P("data"), 3, 3),
        pytest.param(P("data"), 3, 1, marks=pytest.mark.slow),
        pytest.param(P(), 40, 2, marks=pytest.mark.slow),
    ],
)
def test_a_loss_may_name_explicit_mesh_axes(rows, length, microbatches):
    def loss_fn(params, batch, key, spec=None):
        hidden = jnp.einsum("btc,cd->btd", batch[0], params["w"], out_sharding=spec) + params["b"]
        sine = jnp.sin if spec is None else jax.shard_map(jnp.sin, in_specs=spec, out_specs=spec)
        return sine(jax.nn.relu(hidden)).sum((1, 2)) * batch[1]

    params, batch = {"w": weight(32, 32), "b": weight(32)}, (normal(8, length, 32), normal(8))
    clip, grads, norms = by_definition(loss_fn, params, batch)
    named = partial(loss_fn, spec=P(None, None, "model"))
    plan = ju.plan_privacy(1000, 8, 1, noise_mult=1.0, delta=1e-5, seed=0)
    noisy = ju.private_grad(loss_fn, plan, clip)(params, ju.Padded(batch, np.arange(8) < 7), KEY).grads
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)):
        params, batch = jax.device_put((params, batch), ({"w": P(None, "model"), "b": P("model")}, (rows, P())))
        found = ju.clipped_grad_sum(named, clip, microbatches=microbatches)(params, batch, KEY)
        private = ju.private_grad(named, plan, clip, microbatches=microbatches, report_loss=True)
        found_noisy = private(params, ju.Padded(batch, jax.device_put(np.arange(8) < 7, rows)), KEY).grads
    assert found[0]["w"].sharding == found_noisy["w"].sharding == params["w"].sharding
    chex.assert_trees_all_close(
        *jax.device_get(((found, found_noisy), ((grads, norms), noisy))), rtol=2e-4, atol=2e-5 * clip
    )


@pytest.mark.parametrize("length", [3, 40])
@pytest.mark.slow
def test_a_tensor_parallel_language_model(length):
    def loss_fn(p, tokens, key, spec=lambda *axes: None):
        whole = spec(None, None, None)

        def layer(x, w):
            return x + jnp.einsum("btf,fc->btc", jnp.tanh(x @ w[0]), w[1], out_sharding=whole), None

        x = lax.scan(layer, p["embed"].at[tokens].get(out_sharding=whole), (p["up"], p["down"]))[0]
        return jax.nn.logsumexp(jnp.einsum("btc,vc->btv", x, p["embed"], out_sharding=spec(None, None, "model")), -1)

    params = {"embed": weight(64, 32), "up": weight(2, 32, 64), "down": weight(2, 64, 32)}
    specs = {"embed": P("model"), "up": P(None, None, "model"), "down": P(None, "model")}
    batch, named = np.random.default_rng(0).integers(0, 9, (8, length)), partial(loss_fn, spec=P)
    clip, grads, norms = by_definition(loss_fn, params, batch)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)):
        params, batch = jax.device_put((params, batch), (specs, P("data")))
        found = ju.clipped_grad_sum(named, clip)(params, batch, KEY)
        assert len(materialised(named, params, batch)) == (0 if length == 3 else 3)
    chex.assert_trees_all_close(jax.device_get(found), (grads, norms), rtol=2e-4, atol=2e-5 * clip)


@pytest.mark.parametrize(
    "kernel, rows", [(7, 61), pytest.param(3, 63, marks=pytest.mark.slow), pytest.param(7, 50, marks=pytest.mark.slow)]
)
def test_patches_stay_small_at_any_batch_size(kernel, rows):
    loss_fn = per_row(lambda p, x: conv(jax.nn.relu(conv(x, p[0])), p[1]))
    params, batch = (weight(3, 3, 3, 32), weight(kernel, kernel, 32, 32)), normal(rows, 32, 32, 3)
    ours, ordinary = (
        jax.jit(fn).lower(params, batch, KEY).compile().memory_analysis().temp_size_in_bytes
        for fn in (ju.clipped_grad_sum(loss_fn, 1.0), jax.grad(lambda *args: loss_fn(*args).mean()))
    )
    assert ours <= 2.5 * ordinary


def test_a_merged_adapter_never_builds_the_full_gradient():
    def loss_fn(p, x, key, frozen):
        return jnp.sin(x @ (frozen + p[0] @ p[1]))

    params, frozen = (jnp.ones((512, 4)), jnp.ones((4, 512))), jnp.ones((512, 512))
    compiled = jax.jit(ju.clipped_grad_sum(loss_fn, 1.0)).lower(params, jnp.ones((64, 8, 512)), KEY, frozen).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * frozen.nbytes / 4


def cancelling_examples(length, width):
    """Pairs of nearly equal sequences, in the ways that round worst."""
    for seed, size in enumerate(np.logspace(1, 7, 13)):
        noise = normal(2, length, width, seed=seed)
        yield size * normal(width, seed=seed) + noise
        yield size * normal(width, seed=seed) + noise[:, :1].repeat(length, 1)  # every token rounds alike
        yield size + noise[:, :1, :1] * np.ones((length, width))  # every column rounds alike
        lost = np.full((2, length, width), size * 2**-12.1) * np.array([1, -1])[:, None, None]
        yield np.where(np.arange(width) == 0, size, lost)  # each small square vanishes beside the large one
    yield from (value * noise for value in (1e-20, 1e18, 1e30, np.inf, np.nan))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("length", "width"),
    [(4, 64), *(pytest.param(*size, marks=pytest.mark.slow) for size in [(1, 64), (16, 3000), (48, 256)])],
)
def test_no_example_adds_more_than_the_bound(length, width, dtype):
    w, v = jnp.zeros((width, 256), dtype), normal(256).astype(dtype)

    def loss_fn(w, x, key):
        return (x[:, 0] @ w - x[:, 1] @ w) @ v

    clipped = ju.clipped_grad_sum(loss_fn, 1.0)
    assert materialised(loss_fn, w, np.zeros((1, 2, length, width), dtype)) == []
    others = normal(2, 2, length, width)

    def total(example, kept):
        batch = np.concatenate([others, example[None]]).astype(dtype)
        return np.float64(clipped(w, ju.Padded(batch, np.array([True, True, kept])), KEY)[0])

    absent = total(others[0] * np.nan, False)
    for example in cancelling_examples(length, width):
        assert np.sqrt(np.square(total(example, True) - absent).sum()) <= 1.001


def test_the_bound_holds_when_one_factor_underflows():
    clipped = ju.clipped_grad_sum(lambda w, x, key: 1e17 * (x @ w).sum((1, 2)), 1e-3)
    grads, _ = clipped(W, np.full((1, 2, 24), 1e-20, np.float32), KEY)
    assert np.linalg.norm(grads) <= 1.001e-3
