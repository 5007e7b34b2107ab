"""The routes that the clipping takes on a CPU, against the primitives that they replace."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from test_ghost import KEY, cases, conv, normal, per_row, weight

import jaxutils as ju
from jaxutils._clipping.interpreter import with_terms
from jaxutils._core.jaxprs import trace_call

SEEDS = cases(range(40), 0, 1)
pytestmark = pytest.mark.usefixtures("quick_compile")


def both_ways(fn, example):
    """`fn(example)` through the interpreter, and as JAX runs it."""
    return jax.jit(lambda x: (with_terms({}, trace_call(lambda x: ([], fn(x)), x), x)[1], fn(x)))(example)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pool_and_its_gradient_are_exact_with_ties_and_padding(seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 4))
    window, strides, padding = (
        rng.integers(*span).tolist() for span in [(1, 4, rank), (1, 5, rank), (0, 3, (rank, 2))]
    )
    start, combine = [(-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add)][seed % 3]
    entries = [0, 1, 1, 2, 2, start, np.nan] if seed % 2 else [0, 1]
    x = rng.choice(entries, (*rng.integers(3, 8, rank), 2)).astype(np.float32)

    def pooled(x):
        y, backward = jax.vjp(
            lambda x: lax.reduce_window(x, start, combine, (*window, 1), (*strides, 1), [*map(tuple, padding), (0, 0)]),
            x,
        )
        return y, backward(jnp.arange(1.0, y.size + 1).reshape(y.shape))[0]

    jax.tree.map(np.testing.assert_array_equal, *both_ways(pooled, x))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_convolution_and_its_gradients_in_any_layout(seed):
    rng = np.random.default_rng(seed)
    rank, groups = int(rng.integers(1, 3)), int(rng.choice([1, 1, 2]))
    window, strides, gaps, steps = (
        rng.choice(c, rank).tolist() for c in ([1, 2, 3, 4], [1, 1, 2, 3], [1, 1, 2], [1, 1, 1, 2, 3])
    )
    padding = [tuple(edges) for edges in rng.integers(-1, 5, (rank, 2)).tolist()]
    inputs = int(rng.choice([1, 5]))
    sizes = {"N": 2, "C": inputs * groups, "I": inputs, "O": 6}
    layouts = ["".join(rng.permutation(list(letters + "HW"[:rank]))) for letters in ("NC", "IO", "NC")]
    x = normal(*[(sizes | {"H": 9, "W": 10})[axis] for axis in layouts[0]])
    w = normal(*[(sizes | dict(zip("HW", window, strict=False)))[axis] for axis in layouts[1]])

    def convolved(x):
        y, backward = jax.vjp(
            lambda x, w: lax.conv_general_dilated(x, w, strides, padding, steps, gaps, tuple(layouts), groups), x, w
        )
        return y, backward(jnp.cos(y))

    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-3), *both_ways(convolved, x))


def test_other_platforms_get_the_program_as_written():
    def forward(w, x):
        return lax.reduce_window(conv(x, w), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    batch = jax.ShapeDtypeStruct((512, 32, 32, 3), jnp.float32)
    traced = jax.jit(ju.clipped_grad_sum(per_row(jax.jit(forward)), 1.0)).trace(weight(3, 3, 3, 8), batch, KEY)
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("select_and_scatter" in text, "stablehlo.while" in text) == (platform != "cpu", platform == "cpu")


def test_attention_over_a_long_sequence():
    def attend(x):
        y, backward = jax.vjp(lambda x: jax.nn.dot_product_attention(x, x[::-1], jnp.sin(x), is_causal=True), x)
        return y, backward(y)

    x = normal(256, 2, 8)
    assert "platform_index" in str(jax.make_jaxpr(lambda x: both_ways(attend, x))(x))
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-4), *both_ways(attend, x))
