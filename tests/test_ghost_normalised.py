"""Weights that are normalised, masked by row or decayed: right, on the fast path, and within the bound."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from test_ghost import (
    IMAGE,
    KEY,
    STACK,
    TABLE,
    WILD,
    W,
    X,
    assert_right,
    cases,
    conv,
    materialised,
    normal,
    per_row,
    scan,
    standardised,
    tokens,
    unit,
    weight,
)

import jaxutils as ju

KERNEL, REAL = weight(3, 3, 16, 24), np.arange(40)[:, None] > 0


def flat_standardised(w, x):
    return lax.conv(x.transpose(0, 3, 1, 2), standardised(w.reshape(24, -1), 1).reshape(w.shape), (1, 1), "SAME")


def spectral(w, x):
    return x @ (w / (W[0] @ w @ W[1] + 2))


FAST = {
    "standardised kernel with a gain": (
        lambda p, x: conv(x, standardised(p[0], (0, 1, 2)) * p[1]),
        (KERNEL, W[0]),
        IMAGE,
    ),
    "normalised in a stack": (lambda s, x: scan(lambda h, w: h @ unit(w, 0), x, s), STACK, X),
    "tied cosine head": (lambda e, t: jnp.tanh(e[t]) @ unit(e, 1).T, TABLE, tokens(3)),
    "cosine head by broadcasting": (lambda e, x: optax.losses.cosine_similarity(x[:, :, None], e), TABLE, X),
    "padding row, decayed": (lambda e, t: e.at[0].set(0)[t] + t.sum() * jnp.vdot(e, e) / 99, TABLE, tokens(3)),
    "broadcast by columns": (lambda w, x: (x[..., None] * unit(w, 0)).sum(-2), W, X),
    "normalised": (lambda w, x: x @ unit(w, 0), W, X),
    "standardised flat": (flat_standardised, weight(24, 16, 3, 3), IMAGE),
    "standardised in groups": (
        lambda w, x: conv(x, standardised(w, (0, 1, 2)), (2, 2), feature_group_count=2),
        KERNEL[:, :, :8],
        IMAGE,
    ),
    "standardised whole": (lambda w, x: x @ standardised(w, None), W, X),
    "standardised under remat": (jax.checkpoint(lambda w, x: x @ standardised(w, 0)), W, X),
    "standardised under jit": (jax.jit(lambda w, x: jnp.tanh(x @ standardised(w, 1))), W, X),
    "normalised on every trip": (lambda w, x: scan(lambda h, _: h @ unit(w, 0), x, None, length=2), W, X),
    "normalised, then split": (lambda w, x: jnp.tanh(x @ unit(w, 0)[:, :24]) @ unit(w, 0)[:, 24:], weight(24, 48), X),
    "normalised heads": (lambda w, x: jnp.einsum("btd,hdk->bthk", x, unit(w, 1)), weight(4, 24, 6), X),
    "normalised table": (lambda e, t: unit(e, 1)[t], TABLE, WILD),
    "table normalised by column": (lambda e, t: unit(e, 0)[t], TABLE, WILD),
    "spectral norm": (spectral, W, X),
    "noisy": (lambda w, x: x @ unit(w + jnp.outer(x[0, 0], x[0, 1]), 0), W, X),
    "scaled by the example": (lambda w, x: x @ (w * x[0, 0]), W, X),
    "decayed": (lambda w, x: x @ w + (w**2).mean(), W, X),
    "decayed, and partly used": (lambda e, x: x + e[:2] + (e**2).mean(), TABLE, X),
    "decayed stack": (lambda s, x: scan(jnp.matmul, x, s) + jnp.linalg.norm(s.ravel()), STACK, X),
    "padding row by where": (lambda e, t: jnp.where(REAL, e, 0)[t], np.where(REAL, TABLE, np.nan), tokens(3)),
    "padding row by product": (lambda e, t: jnp.tanh((e * REAL)[t]) @ (e * REAL).T, TABLE, tokens(3)),
    "padding row by update": (
        lambda e, t: lax.dynamic_update_slice(e, jnp.zeros((1, 24)), (1, 0))[t],
        TABLE,
        tokens(3),
    ),
}
SLOW = {
    "both ways": (lambda w, x: x @ unit(unit(w, 0), 1), W, X),
    "through tanh": (lambda w, x: x @ unit(jnp.tanh(w), 0), W, X),
    "noisy through tanh": (lambda w, x: x @ unit(w + jnp.tanh(jnp.outer(x[0, 0], x[0, 1])), 0), W, X),
}


@pytest.mark.parametrize("name", cases(FAST | SLOW, "standardised kernel with a gain", "padding row, decayed"))
@pytest.mark.usefixtures("quick_compile")
def test_each_kind(name):
    fn, params, batch = (FAST | SLOW)[name]
    params = jax.tree.map(jnp.asarray, params)
    assert_right(per_row(fn), params, batch)
    assert bool(materialised(per_row(fn), params, batch)) == (name in SLOW)


def assert_bounded(loss_fn, w, examples):
    clipped = ju.clipped_grad_sum(loss_fn, 1.0)
    assert materialised(loss_fn, w, examples[0][None]) == []
    added = [np.linalg.norm(np.float64(clipped(w, x[None].astype(w.dtype), KEY)[0])) for x in examples]
    assert max(added) <= 1.001 and max(added) > 0.9 and np.isfinite(added).all()


SIZES = np.logspace(0, 8, 9)
SHAPES = [
    (64, 1, jnp.float32),
    *(pytest.param(*s, marks=pytest.mark.slow) for s in [(5000, 4, jnp.float32), (64, 4, jnp.bfloat16)]),
]


@pytest.mark.parametrize(("width", "length", "dtype"), SHAPES)
@pytest.mark.parametrize("normalise", cases([unit], standardised))
def test_the_bound_holds_for_inputs_that_the_projection_removes(normalise, width, length, dtype):
    column, noise = normal(width), normal(length, width)
    w = jnp.asarray(column[:, None] * (1 + normal(64) ** 2), dtype)
    along = [size * direction + k * noise for size in SIZES for direction in (column, 1, column + 1) for k in (0, 1)]
    extreme = [value * noise for value in (1e-20, 1e18, 1e30, np.inf, np.nan)]
    assert_bounded(lambda w, x, key: 100 * x @ normalise(w, 0), w, along + extreme)


@pytest.mark.parametrize("rows", [64, pytest.param(60_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scale", [0.1, 1e-22])
def test_the_bound_holds_when_the_decay_cancels_the_gradient(rows, scale):
    def loss_fn(w, x, key):
        return (x[:, 1:] @ w).sum(1) - x[:, 0] * (w * jax.lax.stop_gradient(w)).sum()

    w = jnp.full((rows, 32), scale)
    examples = [
        np.r_[size / scale, np.full(rows, size * (1 + gap))] for size in SIZES / 100 for gap in (0, 1e-6, 1e-3, 1)
    ]
    assert_bounded(loss_fn, w, [*examples, np.r_[0, np.ones(rows)]])


def test_a_weight_that_is_not_finite_adds_nothing():
    grads, norms = ju.clipped_grad_sum(lambda w, x, key: x @ w + (w**2).sum(), 1.0)(W * np.nan, X, KEY)
    assert not np.any(grads) and np.isnan(norms).all()
