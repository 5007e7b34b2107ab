"""Users as examples, half precision, passes that fit the cache, and what explain_clipping finds."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from test_ghost import KEY, TABLE, W, assert_right, cases, materialised, normal, unit, weight

import jaxutils as ju
from jaxutils._core.precision import cast_loss

PARAMS = {"embed": jnp.asarray(weight(64, 48)), "w": jnp.asarray(weight(48, 48)), "bias": jnp.asarray(weight(48))}
MASK = np.array([[1, 1, 1], [0, 1, 0], [0, 0, 0], [1, 0, 1]], bool)
ROWS = np.random.default_rng(0).integers(0, 5, (4, 3, 2)), np.where(MASK[..., None], abs(normal(4, 3, 2)), np.nan)


def language_model(p, batch, key):
    hidden = jnp.tanh(p["embed"][batch[0]] @ unit(p["w"], 0) + p["bias"] + jax.random.normal(key, (48,)))
    return ju.Loss(jax.nn.logsumexp(hidden @ p["embed"].T, -1) * batch[1], batch[1])


@jax.jit
def by_users():
    """The clipped sum at the median norm and the norms, from `vmap(grad)` over users."""

    def mean(p, rows, mask, i):
        loss = language_model(p, (rows[0], jnp.where(mask[:, None], rows[1], 0)), jax.random.fold_in(KEY, i))
        return (loss.values * loss.weights).sum() / jnp.maximum(loss.weights.sum(), 1e-9)

    each = jax.vmap(jax.grad(mean), (None, 0, 0, 0))(PARAMS, ROWS, MASK, jnp.arange(4))
    norms = jnp.sqrt(sum((g.reshape(4, -1) ** 2).sum(1) for g in each.values()))
    clip = jnp.median(norms)
    return clip, jax.tree.map(lambda g: jnp.tensordot(jnp.minimum(1, clip / norms), g, 1), each), norms


@pytest.mark.parametrize(
    ("microbatches", "axes"),
    [
        (3, None),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, AxisType.Auto), (2, AxisType.Explicit)]),
    ],
)
@pytest.mark.usefixtures("quick_compile")
def test_each_user_is_one_example_on_the_fast_path(microbatches, axes):
    clip, grads, norms = jax.device_get(by_users())
    batch = ju.Grouped(ROWS, MASK)
    assert materialised(language_model, PARAMS, batch) == []
    if axes is not None:
        batch = jax.device_put(
            ju.Padded(batch, np.ones(4, bool)), NamedSharding(jax.make_mesh((4,), ("data",), (axes,)), P("data"))
        )
    found = ju.clipped_grad_sum(language_model, clip, microbatches=microbatches)(PARAMS, batch, KEY)
    chex.assert_trees_all_close(jax.device_get(found), (grads, norms), rtol=2e-4, atol=2e-5 * clip)


def test_sums_over_tokens_run_in_float32():
    def loss_fn(p, tokens, key):
        assert p["table"].dtype == jnp.bfloat16
        return (p["table"][tokens] + p["bias"]).astype(jnp.float32)

    params, tokens = {"table": jnp.zeros((4, 2)), "bias": jnp.zeros(2)}, np.zeros((2, 2048), np.int32)
    grads, _ = ju.clipped_grad_sum(cast_loss(loss_fn, jnp.bfloat16), 9.0)(params, tokens, KEY)
    chex.assert_trees_all_close(grads, {"table": jnp.zeros((4, 2)).at[0].set(1), "bias": jnp.ones(2)}, rtol=1e-3)


@pytest.mark.usefixtures("quick_compile")
def test_passes_that_fit_the_cache_change_nothing():
    def loss_fn(w, x, key):
        traces.append(x.shape)
        return jnp.sin(x @ w + jax.random.normal(key, (24,)))

    traces, batch = [], normal(5, 20_000, 24)
    assert "while" in jax.jit(ju.clipped_grad_sum(loss_fn, 1.0)).lower(W, batch, KEY).as_text()
    assert traces == [(1, 20_000, 24)]
    assert_right(loss_fn, W, batch)


def test_the_explanation_counts_intermediates_and_not_the_shared_weight():
    adapter, text = (weight(40, 2), weight(2, 24)), jax.ShapeDtypeStruct((4, 2), jnp.int32)
    table = ju.explain_clipping(lambda p, t, key: (TABLE + p[0] @ p[1])[t], adapter, text)
    assert table.rows[1][-1] == TABLE.nbytes <= int(table.footer.split()[0].replace(",", ""))
    w, x = jax.ShapeDtypeStruct((512, 512), jnp.float32), jax.ShapeDtypeStruct((4, 512), jnp.float32)
    table = ju.explain_clipping(lambda w, x, key: jnp.sin(x @ unit(w, 0)), w, x)
    assert table.rows[0][-1] == 3 * 512 * 4 < int(table.footer.split()[0].replace(",", "")) < 20 * 512 * 4


@pytest.mark.parametrize("axis", cases([1], 0))
@pytest.mark.usefixtures("quick_compile")
def test_the_explanation_tells_whether_users_affect_one_another(axis):
    rows = normal(4, 3, 24)
    rows[3, 0] = np.inf
    footer = ju.explain_clipping(
        lambda w, x, key: (x - x.mean(axis, keepdims=True)) @ w, W, ju.Grouped(rows, MASK)
    ).footer
    assert "1 of 3 examples" in footer and ("affect one another" in footer) == (axis == 0)
