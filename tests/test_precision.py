"""In half precision the loss function sees half precision, and the sums in its gradient run in float32."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxutils as ju

KEY, ROWS = jax.random.key(0), 3000
BATCH = {"ids": np.zeros(ROWS, np.int32), "x": np.ones((ROWS, 3), np.float32)}


def lookup(table, ids, x):
    return table[ids]


def with_backward(backward):
    @jax.custom_vjp
    def custom(table, ids, x):
        return table[ids]

    custom.defvjp(lambda t, ids, x: (t[ids], (t, ids)), lambda kept, g: (backward(*kept, g), None, None))
    return custom


def row_by_row(table, ids, g):
    return lax.fori_loop(0, ROWS, lambda i, sums: sums + jnp.zeros_like(table).at[ids[i]].set(g[i]), 0 * table)


@jax.custom_jvp
def with_tangent(table, ids, x):
    return table[ids]


with_tangent.defjvp(lambda primals, tangents: (lookup(*primals), tangents[0][primals[1]]))


def nested(table, ids, x):
    inner = jax.checkpoint(lambda rows: lax.map(jax.jit(lambda row: row * table[0]), rows))
    return lax.map(inner, x.reshape(2, -1, 3)).reshape(x.shape)


def carry_on(table, row):
    return table, row * table[0]


def on_each_device(table, ids, x):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    rows = jax.P("data")
    return jax.shard_map(lookup, mesh=mesh, in_specs=(jax.P(), rows, rows), out_specs=rows)(table, ids, x)


USES = {
    "lookup": lookup,
    "take": lambda table, ids, x: jnp.take(table, ids, 0),
    "vmap of a slice": lambda table, ids, x: jax.vmap(lambda i: lax.dynamic_index_in_dim(table, i, 0, False))(ids),
    "bias": lambda table, ids, x: x + table[0],
    "gain": lambda table, ids, x: x * table[0],
    "jit": jax.jit(lookup),
    "remat": jax.checkpoint(lookup),
    "cond": lambda table, ids, x: lax.cond(table[0, 0] > 0, lookup, lambda *_: x, table, ids, x),
    "shared under scan": lambda table, ids, x: lax.map(lambda row: row * table[0], x),
    "carried by scan": lambda table, ids, x: lax.scan(carry_on, table, x)[1],
    "carried through remat": lambda table, ids, x: lax.scan(jax.checkpoint(carry_on), table, x)[1],
    "carried through jit": lambda table, ids, x: lax.scan(lambda *args: jax.jit(carry_on)(*args), table, x)[1],
    "scans in remat": nested,
    "custom_jvp": with_tangent,
    "custom_vjp": with_backward(lambda table, ids, g: jnp.zeros_like(table).at[ids].add(g)),
    "a loop in custom_vjp": with_backward(row_by_row),
    "shard_map": on_each_device,
}


def loss_of(use, dtype):
    def loss_fn(table, batch, key):
        rows = use(table, batch["ids"], batch["x"])
        assert table.dtype == batch["x"].dtype == rows.dtype == dtype
        return rows.sum(-1)

    return loss_fn


ALIKE = {"take", "gain", "jit", "carried through jit", "custom_jvp", "vmap of a slice"}  # each has kin in the quick run


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in ALIKE)) for name in USES])
def test_a_weight_that_every_row_uses_keeps_its_gradient(name):
    grad_fn = jax.jit(ju.mean_grad(loss_of(USES[name], jnp.bfloat16), compute_dtype=jnp.bfloat16))
    grads = grad_fn(jnp.ones((2, 3)), BATCH, KEY).grads
    assert grads.dtype == jnp.float32
    np.testing.assert_allclose(grads, [[1] * 3, [0] * 3], rtol=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "microbatches"), [(jnp.float16, 1), (jnp.bfloat16, 1), (jnp.bfloat16, 7)])
def test_also_eagerly_in_microbatches_and_on_explicit_axes(dtype, microbatches):
    grad_fn = ju.mean_grad(loss_of(lookup, dtype), compute_dtype=dtype, microbatches=microbatches)
    split = jax.device_put(BATCH, jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data")))
    for batch in (BATCH, split):
        np.testing.assert_allclose(np.asarray(grad_fn(np.ones((2, 3), np.float32), batch, KEY).grads)[0], 1, rtol=0.005)


@pytest.mark.parametrize("stored", [jnp.float32, jnp.bfloat16])
def test_a_model_that_casts_for_itself(stored):
    grad_fn = jax.jit(ju.mean_grad(lambda table, ids, key: table.astype(jnp.bfloat16)[ids]))
    grads = grad_fn(jnp.ones(2, stored), BATCH["ids"], KEY).grads
    assert grads.dtype == stored and abs(grads[0] - 1) < 0.005


@pytest.mark.slow
def test_a_weight_used_in_many_places():
    def loss_fn(w, x, key):
        return jnp.stack([w * x[0] for _ in range(400)], -1)[None]

    grads = jax.jit(ju.mean_grad(loss_fn, compute_dtype=jnp.bfloat16))(jnp.ones(()), jnp.ones(1), KEY).grads
    np.testing.assert_allclose(grads, 1, rtol=0.005)


def test_a_derivative_that_reads_values_still_runs_eagerly():
    use = with_backward(lambda table, ids, g: jnp.zeros_like(table).at[0].set(np.asarray(g).sum(0)))
    grads = ju.mean_grad(loss_of(use, jnp.float32))(jnp.ones((2, 3)), BATCH, KEY).grads
    np.testing.assert_allclose(grads[0], 1, rtol=1e-3)


@functools.partial(jax.jit, static_argnums=0)
def half_gradient(microbatches, x, target, factor):
    def loss_fn(w, x, key):
        return factor * ((x @ w).astype(jnp.float32) - target) ** 2

    return ju.mean_grad(loss_fn, microbatches=microbatches, compute_dtype=jnp.float16)(jnp.ones((1, 64)), x, KEY)


@pytest.mark.parametrize(("target", "factor"), [(0.99, 1.0), (0.99, 1e-12), (-99.0, 1e4), (1.0, 1.0)])
@pytest.mark.parametrize("microbatches", [1, 3])
def test_float16_gradients_neither_vanish_nor_overflow(target, factor, microbatches):
    found = half_gradient(microbatches, np.ones((16384, 1), np.float32), target, factor)
    np.testing.assert_allclose(found.grads, 2 * (1 - target) * factor / 64, rtol=0.01)
    assert found.model_state is None and list(found.metrics) == ["loss", "weight"]


def test_float16_scaling_serves_a_model_that_casts_and_hides_no_nan():
    grad_fn = jax.jit(
        ju.mean_grad(lambda w, x, key: 1e-9 * jax.jit(jnp.multiply)(*map(jnp.float16, (w, x))).astype(float))
    )
    np.testing.assert_allclose(grad_fn(1.0, np.ones(4), KEY).grads, 1e-9, rtol=0.01)
    assert np.isnan(grad_fn(1.0, np.full(4, np.nan), KEY).grads)


def test_float16_scaling_composes_with_grad_vmap_and_meshes():
    grad_fn = ju.mean_grad(lambda w, x, key: (w**3 * x)[np.arange(len(x))], compute_dtype=jnp.float16)
    x, mesh = np.ones(8, np.float32), jax.make_mesh((4,), ("data",))
    second = jax.jit(jax.vmap(jax.grad(lambda w: grad_fn(w, x, KEY).grads)))(jnp.array([1.0, 2.0]))
    np.testing.assert_allclose(second, [6, 12], rtol=0.01)
    split = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
    assert grad_fn(2.0, split, KEY).grads == 12
    each = jax.shard_map(lambda x: grad_fn(x[0], x, KEY).grads[None], mesh=mesh, out_specs=jax.P("data"))
    assert jax.jit(each)(split).tolist() == [3] * 4


@pytest.mark.parametrize("wrap", [lambda fn: lambda *args: fn(*args), jax.jit])
def test_a_step_gets_the_float32_gradient_of_float16_parameters_through_any_wrapper(wrap):
    grad_fn, w, x = wrap(ju.mean_grad(lambda w, x, key: w * x)), jnp.float16(0), np.full(2, 2.0**-30, np.float32)
    assert grad_fn(w, x, KEY).grads.dtype == jnp.float16
    optimizer = optax.sgd(2.0**30)
    assert ju.make_step(grad_fn, optimizer)(ju.init_state(w, optimizer), x)[0].params == -1


def decoder_loss(params, text, key):
    "GPT-2's architecture, with its layers under `scan` and `remat` and its head tied to the embedding."

    def norm(x, p):
        return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype) * p["gain"] + p["shift"]

    def dense(x, p):
        return x @ p["w"] + p["b"]

    @jax.checkpoint
    def block(x, p):
        q, k, v = jnp.split(dense(norm(x, p["first"]), p["qkv"])[:, :, None], 3, -1)
        x += dense(jax.nn.dot_product_attention(q, k, v, is_causal=True)[:, :, 0], p["out"])
        return x + dense(jax.nn.gelu(dense(norm(x, p["second"]), p["up"])), p["down"]), None

    x = lax.scan(block, params["embed"][text[:, :-1]] + params["position"], params["layers"])[0]
    return ju.softmax_cross_entropy(norm(x, params["last"]) @ params["embed"].T, text[:, 1:], "none")


@pytest.mark.slow
def test_a_decoder_on_zipf_tokens_is_within_two_percent_leaf_by_leaf():
    rng, width, vocabulary = np.random.default_rng(0), 32, 512
    normal = functools.partial(rng.normal, 0, 0.02)

    def norm(*layers):
        return {"gain": np.ones((*layers, width)), "shift": np.zeros((*layers, width))}

    sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = {
        name: {"w": normal((2, m * width, n * width)), "b": normal((2, n * width))} for name, (m, n) in sizes.items()
    }
    params = {"embed": normal((vocabulary, width)), "position": normal((1024, width)), "last": norm()}
    params = jax.tree.map(np.float32, params | {"layers": layers | {"first": norm(2), "second": norm(2)}})
    frequencies = 1 / np.arange(1, vocabulary + 1)
    text = rng.choice(vocabulary, (64, 1025), p=frequencies / frequencies.sum())

    exact = jax.jit(ju.mean_grad(decoder_loss, microbatches=8))(params, text, KEY).grads
    half = jax.jit(ju.mean_grad(decoder_loss, compute_dtype=jnp.bfloat16))(params, text, KEY).grads
    errors = jax.tree.map(lambda a, b: float(np.linalg.norm(a - b) / np.linalg.norm(b)), half, exact)
    chex.assert_trees_all_close(errors, jax.tree.map(lambda _: 0.0, errors), atol=0.02)
