"""Less usual ways of arranging a weight that still take the fast path."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from test_ghost import ROWS, TABLE, WILD, W, X, assert_right, cases, materialised, normal, per_row, scan, tokens, weight

from jaxutils._clipping.factors import NotFactored, Product
from jaxutils._clipping.interpreter import Term
from jaxutils._clipping.rules import _reshaped_term


def two_layers(x, first, second):
    return jnp.tanh(x @ first) @ second


@jax.custom_vjp
def symmetrised(w):
    return w


symmetrised.defvjp(lambda w: (w, None), lambda _, g: (g + lax.broadcast_in_dim(g, (1, 24, 24), (2, 1))[0],))

CASES = {
    "a broadcast that transposes": (lambda w, x: x @ symmetrised(w), W, X),
    "fused, then indexed": (lambda w, x: two_layers(x, *w.reshape(24, 2, 24).swapaxes(0, 1)), weight(24, 48), X),
    "scaled, then sliced": (lambda w, x: two_layers(x, *jnp.split(w / 2, 2)), weight(48, 24), X),
    "placed": (lambda w, x: x @ lax.optimization_barrier((x, jax.device_put(w)))[1], W, X),
    "tied to some rows": (lambda e, t: jnp.tanh(e[t]) @ e[2:30].T, TABLE, tokens(3)),
    "joined tables": (lambda e, t: jnp.concatenate(e)[t], [TABLE[:20], TABLE[20:]], WILD),
    "padded table": (lambda e, t: jnp.pad(e, [(2, 6), (1, 0)])[t], TABLE, WILD),
    "reversed table": (lambda e, t: e[::-1][t, t % 3], weight(40, 3, 8), abs(WILD)),
    "a table for each token": (lambda e, t: jax.vmap(lambda e, t: e[t], (0, 1), 1)(e, t), weight(3, 40, 24), WILD),
    "adapters merged into a stack": (
        lambda p, x: scan(jnp.matmul, x, weight(2, 48, 48) + p[0] @ p[1]),
        (weight(2, 48, 16), weight(2, 16, 48)),
        normal(ROWS, 2, 48),
    ),
}


@pytest.mark.parametrize("name", cases(CASES, "fused, then indexed", "tied to some rows", "joined tables"))
@pytest.mark.usefixtures("quick_compile")
def test_each_arrangement(name):
    fn, params, batch = CASES[name]
    params = jax.tree.map(jnp.asarray, params)
    assert_right(per_row(fn), params, batch)
    assert materialised(per_row(fn), params, batch) == []


def test_a_block_survives_a_reshape_exactly_if_it_stays_a_block():
    shapes = [(12,), (3, 4), (4, 3), (2, 6), (2, 1, 6), (2, 3, 2), (1, 12, 1)]
    for before, after in itertools.product(shapes, shapes):
        for box in itertools.product(*(itertools.combinations(range(size + 1), 2) for size in before)):
            mask = np.zeros(before, bool)
            mask[tuple(slice(*edges) for edges in box)] = True
            places = np.argwhere(mask.reshape(after))
            start, block = tuple(places.min(0)), tuple(np.ptp(places, axis=0) + 1)
            term = Term(Product(None, None, (), tuple(j - i for i, j in box), ""), tuple(i for i, _ in box))
            if np.prod(block) == len(places):
                found = _reshaped_term(term, before, after)
                assert (found.start, found.part.shape) == (start, block)
            else:
                with pytest.raises(NotFactored):
                    _reshaped_term(term, before, after)
