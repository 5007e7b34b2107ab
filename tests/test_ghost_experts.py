"""Mixtures of experts and DoRA: right, and at real sizes without a copy of a weight for each example."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from test_ghost import (
    KEY,
    assert_right,
    by_definition,
    cancelling_examples,
    cases,
    materialised,
    normal,
    per_row,
    scan,
    weight,
)

import jaxutils as ju

pytestmark = pytest.mark.usefixtures("quick_compile")


def ragged(w, x, ids, dot=lax.ragged_dot):
    """Tokens `(T, m)` through their experts `(T, k)`, sorted by expert."""
    order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(w))
    return dot(x[order // ids.shape[1]], w, sizes)[jnp.argsort(order)].reshape(*ids.shape, -1)


def gathered(w, x, ids):
    return jnp.einsum("tm,tkmn->tkn", x, w[ids])


def transposed_dot(x, w, sizes):
    return lax.ragged_dot_general(x, w.mT, sizes, lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0]))


@jax.custom_vjp
def custom_dot(x, w, sizes):
    return lax.ragged_dot(x, w, sizes)


custom_dot.defvjp(
    lambda x, w, sizes: (custom_dot(x, w, sizes), (x, w, sizes)),
    lambda r, g: (*jax.vjp(lambda x, w: lax.ragged_dot(x, w, r[2]), *r[:2])[1](g), None),
)


def split_by_columns(x, w, sizes):
    mesh, specs = jax.make_mesh((2,), ("model",), (AxisType.Auto,)), (P(), P(None, None, "model"), P())
    return jax.shard_map(lax.ragged_dot, mesh=mesh, in_specs=specs, out_specs=P(None, "model"))(x, w, sizes)


def halves(w, x, ids):
    return jnp.concatenate([jnp.einsum("tm,tkmn->tkn", x, half) for half in jnp.split(w[ids], 2, -1)], -1)


def in_two_layers(layer):
    def run(w, x, ids):
        return scan(lambda h, w: jax.checkpoint(layer)(w, h, ids).sum(1), x, jnp.stack([w, -w]))[:, None]

    return run


def unit(w):
    return w / jnp.linalg.norm(w, axis=1, keepdims=True)


LAYERS = {
    "ragged": ragged,
    "gathered": gathered,
    "taken under scan": in_two_layers(lambda w, x, ids: jnp.einsum("tknm,tm->tkn", jnp.take(w, ids, 0).mT, x)),
    "ragged, normalised": lambda w, x, ids: ragged(unit(w), x, ids),
    "ragged under scan": in_two_layers(ragged),
    "ragged, transposed": functools.partial(ragged, dot=transposed_dot),
    "ragged, with a derivative of its own": functools.partial(ragged, dot=custom_dot),
    "ragged, twice": lambda w, x, ids: ragged(w, jnp.tanh(ragged(w, x, ids[:, :1])[:, 0]), ids[:, 1:]),
    "ragged, some rows in no group": functools.partial(ragged, dot=lambda x, w, n: lax.ragged_dot(x, w, n // 2)),
    "ragged, decayed": lambda w, x, ids: ragged(w, x, ids) + (w**2).mean(),
    "ragged, of joined experts": lambda w, x, ids: ragged(jnp.concatenate([w[:1], lax.stop_gradient(w[1:])]), x, ids),
    "matmul": lambda w, x, ids: (x[:, None, None] @ w[ids])[:, :, 0],
    "under vmap": lambda w, x, ids: jax.vmap(lambda x, ids: jax.vmap(lambda e: x @ w[e])(ids))(x, ids),
    "jitted expert": lambda w, x, ids: jax.vmap(jax.jit(jnp.matmul))(x, w[ids]),
    "expert under remat": lambda w, x, ids: jax.vmap(jax.checkpoint(jnp.matmul))(x, w[ids]),
    "one choice at a time": lambda w, x, ids: jnp.stack([jnp.einsum("tm,tmn->tn", x, w[i]) for i in ids.T], 1),
    "choices sliced": lambda w, x, ids: jnp.einsum("tm,tmn->tn", x, w[ids][:, 1])[:, None],
    "choices summed": lambda w, x, ids: jnp.einsum("tkm,tkmn->tn", jnp.stack([x, x**2], 1), w[ids])[:, None],
    "split": halves,
    "by broadcasting": lambda w, x, ids: (x[:, None, :, None] * w[ids]).sum(2),
    "gated and scaled": lambda w, x, ids: jnp.einsum("tm,tkmn->tkn", x, x[:, :2, None, None] * w[ids] / 3),
    "flattened": lambda w, x, ids: jnp.einsum("tm,tmn->tn", x.repeat(2, 0), w[ids.ravel()]).reshape(*ids.shape, -1),
    "two indices": lambda w, x, ids: jnp.einsum("tm,tkmn->tkn", x, w.reshape(2, -1, *w.shape[1:])[1, ids // 2]),
    "filled": lambda w, x, ids: jnp.einsum("tm,tkmn->tkn", x, w.at[2 * ids].get(mode="fill", fill_value=0.5)),
    "one expert a sequence": lambda w, x, ids: jnp.einsum("btm,bmn->tbn", x[None], w[ids[0, :1]]),
}


def mixture(layer):
    def forward(p, x):
        tokens = x.reshape(-1, x.shape[-1]) * p["gain"]
        gates, ids = lax.top_k(jax.nn.softmax(tokens @ p["router"]), 2)
        return (jnp.tanh(layer(p["experts"], tokens, ids)) * gates[..., None]).sum(1).reshape(len(x), -1)

    return per_row(forward)


def shapes(**sizes):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in sizes.items()}


PARAMS = {"gain": normal(24), "router": normal(24, 4), "experts": weight(4, 24, 24)}
TOKENS = normal(3, 3, 24)


def explained(loss_fn, params, batch, state=None):
    """The method and the bytes of each leaf, and the bytes of a whole example."""
    table = ju.explain_clipping(loss_fn, params, batch, state)
    return {row[0]: (row[2], row[4]) for row in table.rows}, int(table.footer.split()[0].replace(",", ""))


@pytest.mark.parametrize("name", cases(LAYERS, "ragged", "gathered"))
def test_each_spelling_of_experts(name):
    loss_fn = mixture(LAYERS[name])
    assert_right(loss_fn, PARAMS, TOKENS)
    real = shapes(gain=(4096,), router=(4096, 8), experts=(8, 4096, 4096))
    leaves, total = explained(loss_fn, real, jax.ShapeDtypeStruct((16, 128, 4096), jnp.float32))
    assert leaves["experts"][0] == "ghost" and leaves["experts"][1] < 4 * 4096**2
    assert total < 4 * 4096**2 * (1 + ("scan" in name))


OTHERS = {
    "ragged in a branch": lambda w, x, ids: lax.cond(x.sum() > 0, ragged, lambda *xs: -ragged(*xs), w, x, ids),
    "gathered in a branch": lambda w, x, ids: lax.cond(x.sum() > 0, gathered, lambda *xs: -gathered(*xs), w, x, ids),
    "experts of the example's own": lambda w, x, ids: ragged(w * x[0], x, ids) + gathered(w * x[1], x, ids),
    "gathered through tanh": lambda w, x, ids: jnp.einsum("tm,tkmn->tkn", x, jnp.tanh(w[ids])),
    "ragged under shard_map": functools.partial(ragged, dot=split_by_columns),
    "scaled by column": lambda w, x, ids: jnp.einsum("tm,tkmn->tkn", x, w[ids] * x[0]),
    "gathered flat": lambda w, x, ids: jnp.einsum("tm,tkmn->tkn", x, w.reshape(4, -1)[ids].reshape(-1, 2, 24, 24)),
    "many tokens": lambda w, x, ids: ragged(w, x.repeat(9, 0), ids.repeat(9, 0))[::9],
    "stacked in the loss": lambda w, x, ids: ragged(jnp.stack(list(w)), x, ids),
}


@pytest.mark.parametrize("name", cases(OTHERS))
def test_experts_off_the_fast_path_are_right(name):
    assert_right(mixture(OTHERS[name]), PARAMS, TOKENS, microbatches=2)


@pytest.mark.parametrize("name", cases(["ragged", "ragged under scan", "ragged, normalised"], "ragged"))
def test_long_sequences_are_measured_an_expert_at_a_time(name):
    loss_fn, params = (
        mixture(LAYERS[name]),
        {"gain": normal(24), "router": normal(24, 16), "experts": weight(16, 24, 24)},
    )
    assert_right(loss_fn, params, normal(3, 64, 24))
    real = shapes(gain=(2048,), router=(2048, 64), experts=(64, 2048, 2048))
    leaves, total = explained(loss_fn, real, jax.ShapeDtypeStruct((16, 4096, 2048), jnp.float32))
    assert leaves["experts"][0] == "ghost" and (total < 4 * real["experts"].size or "scan" in name)


@pytest.mark.parametrize("length", cases([4], 64))
def test_no_example_adds_more_than_the_bound_to_experts(length):
    def loss_fn(w, x, key):
        y = lax.ragged_dot(x[0].swapaxes(0, 1).reshape(-1, 32), w, jnp.zeros(16, int).at[2:4].set(length))
        return ((y[::2] - y[1::2]) @ normal(32))[None]

    clipped, w = ju.clipped_grad_sum(loss_fn, 1.0), np.zeros((16, 32, 32), np.float32)
    added = [
        np.linalg.norm(np.float64(clipped(w, np.float32(x[None]), KEY)[0])) for x in cancelling_examples(length, 32)
    ]
    assert 0.9 < max(added) <= 1.001 and np.isfinite(added).all()


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[1, 2, 1], [[1, 2, 1], [0, 5, 0]]])
def test_a_ragged_product_with_batch_axes(sizes):
    numbers = lax.RaggedDotDimensionNumbers((([2], [2]), ([0], [1])), [1], [0])
    loss_fn = per_row(lambda w, x: lax.ragged_dot_general(jnp.sin(x[0]), w, jnp.array(sizes), numbers)[None])
    params, batch = weight(3, 2, 24, 16), normal(3, 2, 5, 24)
    assert_right(loss_fn, params, batch)
    assert materialised(loss_fn, params, batch) == []


@pytest.mark.parametrize("layer", cases([ragged, gathered]))
def test_adapters_merged_into_experts(layer):
    def loss_fn(p, x, key, frozen):
        return mixture(layer)(frozen | {"experts": frozen["experts"] + p["a"] @ p["b"]}, x, key)

    assert_right(lambda *args: loss_fn(*args, PARAMS), {"a": weight(4, 24, 2), "b": weight(4, 2, 24)}, TOKENS)
    frozen = shapes(gain=(4096,), router=(4096, 8), experts=(8, 4096, 4096))
    batch = jax.ShapeDtypeStruct((16, 128, 4096), jnp.float32)
    assert explained(loss_fn, shapes(a=(8, 4096, 8), b=(8, 8, 4096)), batch, frozen)[1] < 4 * 4096**2


@pytest.mark.parametrize("layer", cases([gathered], ragged))
def test_an_example_that_is_not_finite_leaves_the_others_in_its_tiles_alone(layer):
    clipped, spoilt = ju.clipped_grad_sum(mixture(layer), 0.1), TOKENS.copy()
    spoilt[1, 0] = np.nan
    found, _ = clipped(PARAMS, ju.Padded(spoilt, np.ones(3, bool)), KEY)
    chex.assert_trees_all_close(found, clipped(PARAMS, ju.Padded(TOKENS, np.arange(3) != 1), KEY)[0], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("layer", [ragged, gathered])
def test_experts_on_a_mesh(layer, kind):
    clip, grads, norms = by_definition(mixture(layer), PARAMS, batch := normal(8, 3, 24))
    batch = jax.device_put(batch, NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), P("data")))
    found = ju.clipped_grad_sum(mixture(layer), clip)(PARAMS, batch, KEY)
    chex.assert_trees_all_close(jax.device_get(found), (grads, norms), rtol=2e-4, atol=2e-5 * clip)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [ragged, gathered])
def test_a_private_step_of_experts_in_bfloat16(layer):
    plan = ju.plan_privacy(1000, 8, 2, noise_mult=1.0, delta=1e-5, seed=0)
    loss_fn = mixture(lambda w, x, ids: layer(w, x, (np.arange(6) % 4).reshape(3, 2)))
    half, full = (
        ju.private_grad(loss_fn, plan, 1.0, compute_dtype=dtype)(PARAMS, ju.Padded(TOKENS, np.ones(3, bool)), KEY).grads
        for dtype in (jnp.bfloat16, None)
    )
    chex.assert_trees_all_close(half["experts"], full["experts"], atol=2e-3)


def merged(p, x, w, detach):
    v = w + 2 * p["a"] @ p["b"]
    return x @ (p["m"] * v / detach(jnp.linalg.norm(v, axis=0, keepdims=True)))


def as_peft(p, x, w, detach):
    update = (jnp.eye(len(w)) @ p["a"] @ p["b"]).T
    scale = p["m"] / detach(jnp.linalg.norm(w.T + 2 * update, axis=1))
    return (base := x @ w) + (scale - 1) * base + scale * (x @ p["a"] @ p["b"]) * 2


def by_rows(p, x, w, detach):
    v = w.T + (p["b"].T @ p["a"].T) / 4
    return x @ (v * (p["m"] * detach(lax.rsqrt(jnp.square(v).sum(1) + 1e-6)))[:, None]).T


def scaled_after(p, x, w, detach):
    v = w + jnp.einsum("mr,rn->mn", p["a"], p["b"])
    return (x @ v) * p["m"] / detach(jnp.sqrt((v * v).sum(0)))


def direction_first(p, x, w, detach):
    v = w + p["a"] @ p["b"]
    return jnp.einsum("btm,mn->btn", x, v / (detach(jnp.sum(v**2, 0) ** 0.5) + 1e-6) * p["m"])


def scanned(p, x, w, detach):
    stack = jax.tree.map(lambda y: jnp.stack([y, y / 2]), (p, w))
    return scan(jax.checkpoint(lambda h, layer: merged(layer[0], h, layer[1], detach)), x, stack)


def merged_in_a_stack(p, x, w, detach):
    p, w = jax.tree.map(lambda y: jnp.stack([y, y / 2]), (p, w))
    v = w + p["a"] @ p["b"]
    return scan(jnp.matmul, x, p["m"][:, None] * v / detach(jnp.linalg.norm(v, axis=1, keepdims=True)))


DORA = {
    f"{layer.__name__}{', detached' * detached}": functools.partial(
        layer, detach=lax.stop_gradient if detached else abs
    )
    for detached in (False, True)
    for layer in (merged, as_peft, by_rows, scaled_after, direction_first, scanned, merged_in_a_stack)
}


@pytest.mark.parametrize("name", cases(DORA, "merged"))
def test_each_spelling_of_dora(name):
    def loss_fn(p, x, key, frozen):
        return per_row(lambda p, x: DORA[name](p, x, frozen))(p, x, key)

    params = {"a": weight(24, 2), "b": weight(2, 24), "m": normal(24)}
    assert_right(lambda *args: loss_fn(*args, weight(24, 24)), params, TOKENS)
    real, frozen = shapes(a=(4096, 8), b=(8, 4096), m=(4096,)), jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    leaves, total = explained(loss_fn, real, jax.ShapeDtypeStruct((16, 128, 4096), jnp.float32), frozen)
    assert max(size for _, size in leaves.values()) < frozen.size / 2 and total < 4 * frozen.size


def test_dora_builds_no_weight_for_sequences_whose_factors_are_larger():
    real, frozen = shapes(a=(4096, 8), b=(8, 1024), m=(1024,)), jax.ShapeDtypeStruct((4096, 1024), jnp.float32)
    batch = jax.ShapeDtypeStruct((16, 900, 4096), jnp.float32)
    leaves, _ = explained(lambda p, x, key, w: jnp.sin(DORA["merged"](p, x, w)), real, batch, frozen)
    assert max(size for _, size in leaves.values()) <= 4 * 4096 * 8
