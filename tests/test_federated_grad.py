"""A round as a gradient, against its definition, `mean_grad` and `federated_round`."""

import functools
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxutils as ju

KEY, SGD = jax.random.key(0), optax.sgd(0.1)
RNG = np.random.default_rng(0)
PARAMS = {"w": np.float32(RNG.normal(size=3)), "b": np.float32(0.5)}
MASK = np.array([[1, 1, 1, 1, 1], [0, 1, 0, 0, 0], [0, 0, 0, 0, 0], [1, 0, 1, 1, 0], [1, 1, 0, 0, 0]], bool)
ROWS = np.where(MASK[..., None], np.float32(RNG.normal(size=(5, 5, 4))), np.nan)
COHORT = ju.Grouped(ROWS, MASK)
close = functools.partial(chex.assert_trees_all_close, rtol=1e-4, atol=1e-6)


def loss_fn(params, rows, key):
    error = jnp.tanh(rows[:, :3] @ params["w"]) + params["b"] - rows[:, 3]
    return ju.Loss(error**2, metrics={"error": error})


@pytest.mark.usefixtures("quick_compile")
def test_one_step_on_all_rows_is_the_mean_gradient_times_the_rate():
    found = ju.federated_grad(loss_fn, optax.sgd(1e-6))(PARAMS, COHORT, KEY)
    expected = jax.jit(ju.mean_grad(loss_fn))(PARAMS, ROWS[MASK], KEY)
    close(found._replace(grads=ju.model_multiply_scalar(found.grads, 1e6)), expected)


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize(
    ("size", "microbatches"), [(2, 2), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(None, 1), (4, 9)])]
)
def test_it_agrees_with_federated_round(size, microbatches):
    optimizer = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, momentum=0.9))
    step_fn = ju.make_step(ju.mean_grad(loss_fn), optimizer)

    def client(rows):
        taken = min(size or len(rows), len(rows))
        return ju.Client(step_fn, lambda i: rows[(i * taken + np.arange(taken)) % len(rows)], KEY, len(rows))

    clients = [client(rows[mask]) for rows, mask in zip(ROWS, MASK, strict=True) if mask.any()]
    expected, _ = ju.federated_round(ju.init_state(PARAMS, optimizer), clients, 3)
    grad_fn = ju.federated_grad(loss_fn, optimizer, local_steps=3, local_batch_size=size, microbatches=microbatches)
    close(ju.model_subtract(PARAMS, grad_fn(PARAMS, COHORT, KEY).grads), expected.params)


@pytest.mark.slow
def test_a_client_that_fails_is_as_if_absent_and_an_empty_cohort_gives_zero():
    grad_fn = ju.federated_grad(loss_fn, SGD, local_steps=2)
    first = np.arange(5)[:, None] == 0
    broken = np.where(first[..., None], np.nan, ROWS)
    close(grad_fn(PARAMS, ju.Grouped(broken, MASK), KEY), grad_fn(PARAMS, ju.Grouped(ROWS, MASK & ~first), KEY))
    zeros = ju.Gradient(ju.model_zeros_like(PARAMS), {"loss": 0, "error": 0, "weight": 0})
    for empty in (ju.Grouped(ROWS, MASK & False), ju.Grouped(ROWS[:0], MASK[:0])):
        chex.assert_trees_all_equal(grad_fn(PARAMS, empty, KEY), zeros)
    all_failed = grad_fn(PARAMS, ju.Grouped(broken, MASK & first), KEY)
    chex.assert_trees_all_equal(all_failed.grads, zeros.grads)
    assert np.isnan(all_failed.metrics["loss"]) and all_failed.metrics["weight"] == 0


@pytest.mark.usefixtures("quick_compile")
def test_each_client_and_step_has_its_own_key_whatever_the_microbatches():
    def drawing(w, places, key):  # each client and step leaves its draw in a place of its own
        return w[places] * jax.random.uniform(key)

    cohort = ju.Grouped(np.arange(6).reshape(3, 2), np.ones((3, 2), bool))
    whole, parts = (
        ju.federated_grad(drawing, SGD, local_steps=2, local_batch_size=1, microbatches=count)(np.zeros(6), cohort, KEY)
        for count in (1, 2)
    )
    assert len(set(whole.grads.tolist())) == 6
    close(whole, parts)


@pytest.mark.slow
def test_small_updates_to_half_precision_parameters_and_huge_ones_survive():
    grad_fn, cohort = ju.federated_grad(lambda w, x, key: w * x, optax.sgd(1.0)), np.ones((2, 4), np.float32)
    small = grad_fn(jnp.bfloat16(1), ju.Grouped(cohort * 2.0**-12, cohort > 0), KEY).grads
    assert (small, small.dtype) == (2.0**-12, jnp.bfloat16)
    close(grad_fn(jnp.float32(0), ju.Grouped(cohort * 3e38, cohort > 0), KEY).grads, 3e38)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "microbatches"), [(AxisType.Auto, 1), (AxisType.Explicit, 2)])
def test_devices_share_the_clients(kind, microbatches):
    grad_fn = jax.jit(ju.federated_grad(loss_fn, SGD, local_steps=2, microbatches=microbatches))
    cohort = jax.tree.map(lambda x: np.concatenate([x] * 8), COHORT)
    split = jax.device_put(cohort, jax.NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), jax.P("data")))
    alone, shared = (grad_fn.lower(PARAMS, batch, KEY).compile() for batch in (cohort, split))
    close(*jax.device_get((shared(PARAMS, split, KEY), alone(PARAMS, cohort, KEY))))
    assert shared.cost_analysis()["flops"] < 0.4 * alone.cost_analysis()["flops"]


@pytest.mark.slow
def test_a_loss_may_name_explicit_axes():
    def grads(w, cohort, spec):
        def layer(w, x, key):
            return jnp.tanh(jnp.einsum("bc,cd->bd", x, w, out_sharding=spec))

        return ju.federated_grad(layer, SGD, local_steps=2, microbatches=2)(w, cohort, KEY).grads

    w, cohort = np.eye(4, dtype=np.float32), ju.Grouped(ROWS[:4], MASK[:4])
    expected, columns = grads(w, cohort, None), jax.P(None, "model")
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        found = grads(jax.device_put(w, columns), jax.device_put(cohort, jax.P("data")), columns)
    close(*jax.device_get((found, expected)))


@pytest.mark.slow
def test_microbatches_bound_the_memory():
    def temporary_bytes(clients, microbatches):
        grad_fn = ju.federated_grad(lambda w, x, key: jnp.tanh(x @ w), SGD, local_steps=2, microbatches=microbatches)
        cohort = ju.Grouped(np.ones((clients, 8, 64), np.float32), np.ones((clients, 8), bool))
        return jax.jit(grad_fn).lower(np.ones((64, 64)), cohort, KEY).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(400, 20) < 1.05 * temporary_bytes(20, 1)


@pytest.mark.parametrize("value", [1e3, 1e37, np.inf, np.nan])
def test_one_client_moves_the_private_sum_by_at_most_the_bound(value, private_sum):
    first = np.arange(5)[:, None] == 0
    rows = np.where(first[..., None], np.float32(value), ROWS)
    with_it, without = (private_sum(ju.Grouped(rows, mask)) for mask in (MASK, MASK & ~first))
    moved = float(ju.global_norm(ju.model_subtract(with_it, without)))
    assert moved == pytest.approx(0.25 if np.isfinite(value) else 0, abs=1e-5)


@pytest.fixture(scope="module")
def private_sum():
    plan = ju.plan_privacy(100, 4, 1, noise_mult=0.0, delta=1e-4)
    grad_fn = ju.federated_grad(loss_fn, SGD, local_steps=2, microbatches=2, plan=plan, clip=0.25)
    return lambda cohort: ju.model_multiply_scalar(grad_fn(PARAMS, cohort, KEY).grads, 4)


@pytest.mark.slow
def test_a_private_run_has_the_plan_s_noise_checks_and_ledger(tmp_path):
    def new_plan(cohort):
        return ju.plan_privacy(40, cohort, 4, noise_mult=2.0, delta=1e-3)

    def cohorts(plan):
        return ju.poisson_batches(np.ones(120, np.float32), plan, users=np.arange(120) // 3, max_rows=2)

    plan, server = new_plan(5), optax.sgd(1.0)
    step = ju.make_step(ju.federated_grad(lambda w, x, key: 0 * x * w.sum(), SGD, plan=plan, clip=3.0), server)
    start = ju.init_state(jnp.zeros(4000), server)
    with pytest.raises(ValueError, match="17"):
        ju.fit(step, start, cohorts(new_plan(17)), 4)
    state, history = ju.fit(step, start, cohorts(plan), 4, run_dir=tmp_path)
    assert float(state.params.std()) == pytest.approx(2.0 * 3.0 / 5 * 4**0.5, rel=0.06) and "loss" not in history[-1]
    report = ju.privacy_report(tmp_path)
    assert report.steps == 4 and report.epsilon == pytest.approx(plan.epsilon, rel=0.01) and "user" in str(report)


@pytest.mark.usefixtures("quick_compile")
def test_a_state_is_read_and_an_optimiser_gets_the_loss():
    grad_fn = ju.federated_grad(lambda w, x, key, scale: scale * (w - x) ** 2, optax.polyak_sgd())
    with warnings.catch_warnings(action="error"):
        found = grad_fn(jnp.float32(0), ju.Grouped(np.float32([[4]]), np.ones((1, 1), bool)), KEY, jnp.float32(3))
    assert (found.grads, found.model_state) == (-2, 3)


def returns_state(params, rows, key, state):
    return loss_fn(params, rows, key)._replace(model_state=rows.mean())


def no_noise():
    return ju.plan_privacy(100, 4, 1, noise_mult=0.0, delta=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ju.federated_grad(loss_fn, optax.sgd), TypeError, "optimizer"),
        (lambda: ju.federated_grad(loss_fn, SGD, local_steps=0), ValueError, "local_steps"),
        (lambda: ju.federated_grad(loss_fn, SGD, local_batch_size=0), ValueError, "local_batch_size"),
        (lambda: ju.federated_grad(loss_fn, SGD, clip=1.0), ValueError, "plan and clip"),
        (lambda: ju.federated_grad(loss_fn, SGD, plan=no_noise()), ValueError, "plan and clip"),
        (lambda: ju.federated_grad(loss_fn, SGD, plan=no_noise(), clip=-1.0), ValueError, "clip"),
        (lambda: ju.federated_grad(loss_fn, SGD)(PARAMS, ROWS[0], KEY), TypeError, "Grouped"),
        (lambda: ju.federated_grad(loss_fn, SGD)(PARAMS, ju.Grouped(ROWS, MASK[0]), KEY), ValueError, "max_rows"),
        (lambda: ju.federated_grad(loss_fn, SGD)({"z": jnp.complex64(1)}, COHORT, KEY), TypeError, "'z' is complex"),
        (lambda: ju.federated_grad(returns_state, SGD)(PARAMS, COHORT, KEY, 0.0), ValueError, "federated_round"),
        (
            lambda: ju.federated_grad(returns_state, SGD, plan=no_noise(), clip=1.0)(PARAMS, COHORT, KEY, 0.0),
            ValueError,
            "model_state.*noise",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_small_gradient_of_float16_parameters_reaches_a_client_s_optimiser():
    grad_fn = ju.federated_grad(lambda w, x, key: 1e-9 * x * w.astype(jnp.float32), optax.sgd(1e9))
    cohort = ju.Grouped(np.ones((1, 2), np.float32), np.ones((1, 2), bool))
    assert float(grad_fn(jnp.float16(1), cohort, jax.random.key(0)).grads) == pytest.approx(1, rel=0.01)
