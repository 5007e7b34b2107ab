"""A step moves parameters of any dtype as float32 would, and a bad batch leaves no trace in the model's state."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxutils as ju

KEY, ONES = jax.random.key(0), np.ones(2, np.float32)


@functools.cache
def looped(optimizer, slope):
    step = ju.make_step(ju.mean_grad(lambda w, x, key: slope * x * w.sum(dtype=jnp.float32)), optimizer)
    return step, jax.jit(lambda state, steps: jax.lax.fori_loop(0, steps, lambda _, s: step(s, ONES)[0], state))


def trained(optimizer, dtype, steps, slope=1.0, state=None):
    (step, loop), state = looped(optimizer, slope), state or ju.init_state(jnp.ones(4096, dtype), optimizer, KEY)
    if steps > 10:
        return loop(state, steps)
    for _ in range(steps):
        state, _ = step(state, ONES)
    return state


@pytest.mark.parametrize(
    ("dtype", "optimizer"),
    [
        (jnp.bfloat16, optax.adam(1e-4)),
        (jnp.bfloat16, optax.inject_hyperparams(optax.adam)(1e-4)),
        (jnp.bfloat16, optax.apply_if_finite(optax.adam(1e-4, mu_dtype=jnp.bfloat16), 1)),
        (jnp.float16, optax.adam(1e-4)),
    ],
)
def test_half_precision_parameters_learn_and_keep_their_dtypes(dtype, optimizer):
    first, last = (trained(optimizer, dtype, steps, slope=1e-4) for steps in (0, 1000))
    chex.assert_trees_all_equal_dtypes(first[:3], last[:3])
    assert last.params.dtype == dtype and np.float32(last.params).mean() == pytest.approx(0.9, abs=0.003)


def test_rounding_repeats_with_the_key_and_leaves_exact_values():
    sgd = optax.sgd(1e-3, momentum=0.9)
    halfway = trained(sgd, jnp.bfloat16, 3)
    assert halfway.opt_state[0].trace.dtype == jnp.bfloat16
    chex.assert_trees_all_equal(trained(sgd, None, 3, state=halfway), trained(sgd, jnp.bfloat16, 6))
    values = jnp.array([0, -1.5, 1e-20, 3e38, -np.inf, 0.333], jnp.bfloat16).repeat(1000)
    frozen = optax.set_to_zero()
    chex.assert_trees_all_equal(trained(frozen, None, 2, state=ju.init_state(values, frozen)).params, values)


def test_a_float16_optimiser_state_is_widened():
    adam = optax.adam(1e-3)
    state = trained(adam, jnp.float16, 0)
    state = trained(adam, None, 1, 1e-4, state._replace(opt_state=adam.init(state.params)))
    assert state.opt_state[0].nu.dtype == jnp.float32 and state.opt_state[0].nu.min() > 0


@pytest.mark.parametrize(
    "values", [lambda w, x: w * x + jnp.inf, lambda w, x: jnp.sqrt(w * x)], ids=["loss", "gradient"]
)
def test_a_bad_step_leaves_the_model_state(values):
    def loss_fn(w, x, key, state):
        return ju.Loss(values(w, x), model_state={"calls": state["calls"] + 1, "key": key})

    sgd = optax.sgd(1.0)
    state = ju.init_state(0.0, sgd, model_state={"calls": 0, "key": KEY})
    assert ju.make_step(ju.mean_grad(loss_fn), sgd)(state, ONES)[0].model_state == state.model_state


def test_a_stored_integer_that_would_wrap_is_refused():
    with pytest.raises(ValueError, match="model_state leaf 'since'"):
        ju.init_state(0.0, optax.sgd(1.0), model_state={"since": np.int64(2**40)})


def test_a_private_run_refuses_a_wide_integer_only_if_it_is_read():
    def run(leaf):
        plan, sgd = ju.plan_privacy(8, 8, 2, noise_mult=9.0, delta=1e-5), optax.sgd(0.1)
        step = ju.make_step(ju.private_grad(lambda w, batch, key: w * batch[leaf], plan, 1.0), sgd)
        draws = ju.poisson_batches({"id": np.arange(8) + 2**40, "x": np.ones(8)}, plan)
        return ju.fit(step, ju.init_state(1.0, sgd), draws, 2, progress=False)[0]

    with pytest.raises(ValueError, match=r"leaf '.*id' do not fit"):
        run("id")
    assert run("x").step == 2


def test_settings_of_one_name_are_told_apart():
    parts = {name: optax.inject_hyperparams(optax.sgd)(rate) for name, rate in [("body", 0.5), ("head", 0.25)]}
    optimizer = optax.named_chain(*parts.items())
    step = ju.make_step(ju.mean_grad(lambda w, x, key: w * x), optimizer, diagnostics=True)
    _, metrics = step(ju.init_state(1.0, optimizer), ONES)
    assert (metrics["body/learning_rate"], metrics["head/learning_rate"]) == (0.5, 0.25)


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("slope", [1e-9, 1e6])
def test_the_gradient_of_float16_parameters_has_the_range_of_float32(slope, microbatches):
    def loss_fn(w, x, key):
        assert w.dtype == jnp.float16
        return slope * (w * x.astype(w.dtype)).astype(jnp.float32)

    sgd = optax.sgd(0.5 / slope)
    step = ju.make_step(ju.mean_grad(loss_fn, microbatches=microbatches), sgd)
    params = step(ju.init_state(jnp.float16(1), sgd), ONES)[0].params
    assert params.dtype == jnp.float16 and float(params) == pytest.approx(0.5, abs=0.002)


def test_8_bit_parameters_learn():
    state = trained(optax.adam(1e-2), jnp.float8_e4m3fn, 10, slope=1e-2)
    assert np.float32(state.params).mean() == pytest.approx(0.9, abs=0.01)


def test_an_optimiser_s_own_numbers_are_float32():
    optimizer = optax.chain(optax.trace(0.9), optax.contrib.reduce_on_plateau())
    params = {"w": jnp.ones(2, jnp.bfloat16), "gain": jnp.bfloat16(1)}
    momentum, plateau = ju.init_state(params, optimizer).opt_state
    chex.assert_trees_all_equal_dtypes(momentum.trace, params)
    assert plateau.best_value.dtype == plateau.scale.dtype == jnp.float32


@pytest.mark.parametrize(("conjugate", "expected"), [(None, 1j), (True, 1j), (False, -1j)])
def test_complex_gradients_are_conjugated_unless_the_optimiser_does_it(conjugate, expected):
    sgd = optax.sgd(1.0)
    step = ju.make_step(ju.mean_grad(lambda w, x, key: -w.imag * x), sgd, conjugate=conjugate)
    assert step(ju.init_state(jnp.complex64(0), sgd), ONES)[0].params == expected


@pytest.mark.parametrize("renew", [None, "same", "copy", "next"])
def test_a_gradient_function_of_your_own_may_not_draw_from_a_frozen_key(renew):
    def grad_fn(w, x, key, state):
        new = {None: None, "same": state, "copy": jax.tree.map(jnp.copy, state)}
        new["next"] = {"dropout": jax.random.fold_in(state["dropout"], 1)}
        return ju.Gradient(1.0 * jax.random.poisson(state["dropout"], 99.0), {}, new[renew])

    sgd = optax.sgd(1.0)
    step, state = ju.make_step(grad_fn, sgd), ju.init_state(0.0, sgd, model_state={"dropout": KEY})
    if renew == "next":
        assert step(state, ONES)[0].params == -jax.random.poisson(KEY, 99.0)
    else:
        with pytest.raises(ValueError, match="model_state leaf 'dropout'"):
            step(state, ONES)


def test_a_private_step_may_carry_a_key_that_it_does_not_draw_from():
    plan, sgd = ju.plan_privacy(8, 8, 2, noise_mult=9.0, delta=1e-5), optax.sgd(0.1)
    step = ju.make_step(ju.private_grad(lambda w, x, key, state: w * x, plan, 1.0), sgd)
    assert step(ju.init_state(1.0, sgd, model_state=KEY), ju.poisson_batches(np.ones(8), plan)(0))[0].step == 1


def test_a_negative_weight_cannot_pass_under_jit():
    grad_fn = jax.jit(ju.mean_grad(lambda w, x, key: ju.Loss(w * x, weights=x)))
    assert np.isnan(grad_fn(1.0, np.float32([2, -1]), KEY).metrics["loss"])
