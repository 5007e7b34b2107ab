"""Clipping the layers of the model libraries, and beside jax_privacy."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import jax_privacy
import numpy as np
import pytest
from flax import nnx
from test_ghost import FAST, KEY, W, X, assert_right, by_definition, materialised, per_row, tokens

import jaxutils as ju


def haiku_model():
    def forward(t):
        x = hk.LayerNorm(-1, True, True)(hk.Embed(40, 32)(t))
        x += hk.MultiHeadAttention(2, 16, w_init=hk.initializers.VarianceScaling())(x, x, x)
        x = hk.experimental.layer_stack(2)(hk.remat(lambda x: jnp.tanh(hk.Linear(32)(x))))(x)
        x = hk.dropout(hk.next_rng_key(), 0.2, hk.Conv1DTranspose(32, 2)(x))
        return hk.dynamic_unroll(lstm := hk.LSTM(16), x, lstm.initial_state(len(x)), time_major=False)[0]

    model = hk.transform(forward)
    return lambda p, t, key: model.apply(p, key, t), jax.jit(model.init)(KEY, tokens(3))


def linen_model():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, t):
            embed = nn.Embed(40, 32)
            x = nn.remat(nn.MultiHeadDotProductAttention)(2)(nn.Conv(32, (3,))(embed(t)))
            return embed.attend(nn.RNN(nn.OptimizedLSTMCell(32))(x))

    return lambda p, t, key: Model().apply(p, t), jax.jit(Model().init)(KEY, tokens(3))


def nnx_model():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Embed(40, 32, rngs=rngs), nnx.LoRALinear(32, 32, lora_rank=8, rngs=rngs))
    graph, params = nnx.split(model)
    return lambda p, t, key: jnp.sin(nnx.merge(graph, p)(t)), params


def equinox_model():
    layers = [
        eqx.nn.Embedding(40, 32, key=KEY),
        eqx.nn.MultiheadAttention(2, 32, key=KEY),
        eqx.nn.Conv1d(32, 32, 2, key=KEY),
    ]
    params, static = eqx.partition(layers, eqx.is_inexact_array)

    def forward(p, t):
        embed, attend, convolve = eqx.combine(p, static)
        x = jax.vmap(embed)(t)
        return jnp.sin(convolve(attend(x, x, x).T))

    return lambda p, t, key: jax.vmap(forward, (None, 0))(p, t), params


@pytest.mark.parametrize(
    "make", [nnx_model, *(pytest.param(m, marks=pytest.mark.slow) for m in (haiku_model, linen_model, equinox_model))]
)
@pytest.mark.usefixtures("quick_compile")
def test_model_libraries_take_the_fast_path(make):
    loss_fn, params = make()
    assert_right(loss_fn, params, tokens(3))
    assert materialised(loss_fn, params, tokens(3)) == []


@pytest.mark.slow
def test_it_agrees_with_jax_privacy():
    fn, params, batch = FAST["tied"]
    clip, _, _ = by_definition(per_row(fn), jnp.asarray(params), batch)
    theirs = jax_privacy.clipped_grad(lambda p, t: per_row(fn)(p, t, None).mean(), l2_clip_norm=clip)
    ours, _ = ju.clipped_grad_sum(per_row(fn), clip)(params, batch, KEY)
    np.testing.assert_allclose(ours, jax.jit(theirs)(params, batch), atol=1e-5 * clip)


@pytest.mark.slow
def test_weight_norm_in_flax():
    def layer(p, x):
        params = {"layer_instance": {"kernel": p[0], "bias": p[1]}, "layer_instance/kernel/scale": p[1]}
        return nn.WeightNorm(nn.Dense(24)).apply({"params": params}, x)

    assert_right(per_row(layer), (W, W[0]), X)
    assert materialised(per_row(layer), (W, W[0]), X) == []
