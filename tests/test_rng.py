"""Keys that must never change, and samples at the edges of precision."""

import pickle
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import jaxutils as ju

pytestmark = pytest.mark.usefixtures("quick_compile")
KEY = jax.random.key(0)
data = jax.random.key_data


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_scope_of_a_grid_of_keys(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), (2, 3))
    expected = jax.random.fold_in(keys[1, 2], zlib.crc32("é/-3/7".encode()))
    assert jax.jit(lambda k: ju.rscope(k, "é", -3, np.int64(7)))(keys)[1, 2] == expected


def test_scope_of_a_numpy_key():
    assert_array_equal(ju.rscope(np.asarray(data(KEY)), "a"), data(ju.rscope(KEY, "a")))


@pytest.mark.parametrize("part", [1.5, None, True, ("a", "b")])
def test_scope_refuses_other_parts(part):
    with pytest.raises(TypeError, match="path"):
        ju.rscope(KEY, part)


def first_keys(keys, count=4):
    return [tuple(data(next(keys)).tolist()) for _ in range(count)]


def test_every_seed_has_its_own_keys():
    seeds = [0, 1, 2**31, 2**32, 2**32 + 1, 2**63, 2**64 - 1]
    drawn = [key for seed in seeds for key in first_keys(ju.KeySequence(seed))]
    assert len(set(drawn)) == len(drawn)
    with jax.enable_x64():
        assert first_keys(ju.KeySequence(np.uint64(seeds[-1]))) == drawn[-4:]
    for seed, error in [(2**64, ValueError), (1.0, TypeError), ("1", TypeError), (True, TypeError)]:
        with pytest.raises(error, match="seed"):
            ju.KeySequence(seed)


def test_keys_do_not_depend_on_the_reserve_or_a_pickle(monkeypatch):
    expected = first_keys(ju.KeySequence(KEY), 7)
    keys = ju.KeySequence(data(KEY))
    monkeypatch.setattr(ju.main_config, "rng_reserve_size", 3)
    found = first_keys(keys, 2)
    monkeypatch.setattr(ju.main_config, "rng_reserve_size", 2)
    assert found + first_keys(pickle.loads(pickle.dumps(keys)), 5) == expected


def test_a_sequence_refuses_a_trace_that_would_repeat_its_key():
    def layers(keys):
        return jax.lax.scan(lambda x, _: (x + jax.random.normal(next(keys)), None), 0.0, length=2)[0]

    def slope(keys):
        return jax.grad(lambda x: x * jax.random.normal(next(keys)))(1.0)

    keys = ju.KeySequence(KEY)
    for repeating in [lambda: layers(keys), jax.jit(lambda: slope(keys)), jax.jit(lambda: layers(ju.KeySequence()))]:
        with pytest.raises(ValueError, match="same key"):
            repeating()
    assert slope(keys) == jax.jit(lambda key: slope(ju.KeySequence(key)))(KEY) != slope(keys)


def test_a_sequence_from_a_traced_key():
    assert jax.jit(lambda key: next(ju.KeySequence(key)))(KEY) == next(ju.KeySequence(KEY))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int32])
def test_gumbel_softmax_is_its_formula(dtype):
    logits = (np.arange(24).reshape(2, 3, 4) % 5 + 100).astype(dtype)
    scores = (logits.astype(np.float32) + np.asarray(jax.random.gumbel(KEY, logits.shape))) / np.float32(0.7)
    expected = scipy.special.softmax(scores, (0, -1))
    found = jax.jit(lambda tau: ju.gumbel_softmax(data(KEY), logits, tau, (0, -1)))(0.7)
    assert found.dtype == np.float32
    assert_allclose(found, expected, atol=1e-5)
    hard = jax.jit(lambda key: ju.gumbel_softmax(key, logits, 0.7, (0, -1), hard=True))(KEY)
    assert_array_equal(hard, expected == expected.max((0, -1), keepdims=True))


def test_a_masked_class_is_never_drawn_and_harms_no_gradient():
    logits = jnp.array([0, 1, -jnp.inf])
    sample = jax.jit(ju.gumbel_softmax)(KEY, logits, 0.5)
    grads = jax.jit(jax.grad(lambda z, tau: ju.gumbel_softmax(KEY, z, tau)[0], (0, 1)))(logits, 0.5)
    assert sample[2] == 0 and all(jnp.isfinite(g).all() for g in grads)
