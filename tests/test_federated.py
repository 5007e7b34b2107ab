"""Federated rounds against their definition, and what they promise about memory, compilation and noise."""

import gc
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxutils as ju

SGD = optax.sgd(0.1)


def distance(w, x, key):
    return (w - x) ** 2


def make_clients(step_fn, count, width=3, size=12):
    rng = np.random.default_rng(0)
    data = [rng.normal(i, size=(size, width)).astype(np.float32) for i in range(count)]
    return [ju.Client(step_fn, ju.shuffled_batches(x, 4, i), jax.random.key(i), i + 1) for i, x in enumerate(data)]


def constant(value, weight=1.0):
    "A client that sends back `value` as its parameters."
    return ju.Client(lambda state, _: (state._replace(params=value), {}), lambda step: None, jax.random.key(0), weight)


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.integers(-1, 6), min_size=24, max_size=80),
    st.integers(1, 8),
    st.sampled_from([1e-6, 0.1, 1, 1e6]),
    st.integers(0, 3),
    st.integers(0, 2**64 - 1),
)
def test_a_partition_uses_each_example_once(labels, clients, alpha, min_size, seed):
    parts, again = (ju.dirichlet_partition(labels, clients, alpha, min_size=min_size, seed=seed) for _ in range(2))
    assert len(parts) == clients and min(map(len, parts)) >= min_size
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    chex.assert_trees_all_equal(parts, again)


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_shares_have_the_variance_of_a_dirichlet(alpha):
    labels = np.repeat(np.arange(300), 500)
    parts = ju.dirichlet_partition(labels, 4, alpha, seed=0)
    shares = np.stack([np.bincount(labels[part], minlength=300) for part in parts]) / 500
    assert shares.var() == pytest.approx(0.25 * 0.75 / (4 * alpha + 1), rel=0.2)


@pytest.mark.parametrize(
    ("labels", "clients", "alpha", "message"),
    [
        (np.eye(4), 2, 1, "argmax"),
        ([0.5, 1.0], 2, 1, "bins"),
        ([0, 1], 0, 1, "num_clients"),
        ([0, 1], 2, 0, "alpha"),
        ([], 1, 1, "too few"),
    ],
)
def test_bad_partitions(labels, clients, alpha, message):
    with pytest.raises(ValueError, match=message):
        ju.dirichlet_partition(labels, clients, alpha)


def test_rounds_match_their_definition_and_compile_once():
    traces = []

    def noisy(w, x, key):
        traces.append(1)
        return (w - x + jax.random.normal(key, w.shape)) ** 2

    step_fn = ju.make_step(ju.mean_grad(noisy), SGD)
    state, clients, steps = ju.init_state(jnp.zeros(3), SGD), make_clients(step_fn, 3), [1, 2, 3]
    by_hand = [ju.init_state(state.params, SGD, client.key) for client in clients]
    step_fn(by_hand[0], clients[0].batches(0))
    traced_once = len(traces)
    for _ in range(3):
        for i, client in enumerate(clients):
            by_hand[i] = by_hand[i]._replace(params=state.params)
            for _ in range(steps[i]):
                by_hand[i], _ = step_fn(by_hand[i], client.batches(int(by_hand[i].step)))
        state, clients = ju.federated_round(state, iter(clients), steps)
        expected = np.average([local.params for local in by_hand], 0, [1, 2, 3])
        chex.assert_trees_all_close(state.params, expected, atol=1e-6)
    assert [client.step for client in clients] == [3, 6, 9] and state.step == 3
    assert len(traces) == traced_once


def test_memory_does_not_grow_with_the_clients():
    width, step_fn = 4099, ju.make_step(ju.mean_grad(distance), optax.adam(0.1))

    def most_models_alive(count):
        alive = []

        def watched(state, batch):
            alive.append(sum(x.shape == (width,) for x in jax.live_arrays()))
            return step_fn(state, batch)

        gc.collect()
        state, clients = ju.init_state(jnp.zeros(width), optax.adam(0.1)), make_clients(watched, count, width, 4)
        for _ in range(2):
            state, clients = ju.federated_round(state, clients, 2)
        return max(alive)

    assert most_models_alive(30) == most_models_alive(3)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_client_that_is_not_finite_is_left_out(bad, place):
    clients = [constant(jnp.full(2, 1.0), 1), constant(jnp.full(2, 5.0), 3)]
    clients.insert(place, constant(jnp.array([0, bad]), 100))
    with pytest.warns(UserWarning, match=f"Client {place} is left out of round 1.*'params'") as caught:
        state, clients = ju.federated_round(ju.init_state(jnp.zeros(2), SGD), clients, 2)
    assert [(issubclass(w.category, UserWarning), w.filename) for w in caught] == [(True, __file__)]
    assert state.params.tolist() == [4, 4] and [client.step for client in clients] == [2, 2, 2]


def test_a_round_with_no_client_left_is_an_error():
    clients = [constant(jnp.full(2, jnp.nan)), constant(jnp.zeros(2), 0)]
    with pytest.raises(ValueError, match="No client is left.*Client 0"):
        ju.federated_round(ju.init_state(jnp.ones(2), SGD), clients, 1)


def test_half_precision_is_averaged_in_float32():
    clients = [constant(jnp.full(1, value, jnp.bfloat16)) for value in [1] * 300 + [2] * 300]
    state, _ = ju.federated_round(ju.init_state(jnp.zeros(1, jnp.bfloat16), SGD), clients, 1)
    assert state.params.dtype == jnp.bfloat16 and state.params[0] == 1.5


def test_statistics_are_averaged_and_frozen_leaves_stay_exact():
    def loss_fn(w, x, key, old):
        return ju.Loss((w - x) ** 2, model_state=old | {"mean": x.mean(), "calls": old["calls"] + 1})

    frozen = jnp.append(jax.random.normal(jax.random.key(0), (50,)), -jnp.inf)
    model_state = {"mean": jnp.zeros(()), "calls": jnp.zeros((), int), "frozen": frozen, "key": jax.random.key(0)}
    clients = make_clients(ju.make_step(ju.mean_grad(loss_fn), SGD), 3)
    state, _ = ju.federated_round(ju.init_state(jnp.zeros(3), SGD, model_state=model_state), clients, 2)
    assert state.model_state["calls"] == 2 and state.model_state["calls"].dtype == jnp.int32
    assert state.model_state["mean"] == pytest.approx(np.average([c.batches(1).mean() for c in clients], 0, [1, 2, 3]))
    chex.assert_trees_all_equal(state.model_state["frozen"], frozen)


def test_the_order_of_the_clients_changes_nothing():
    def loss_fn(w, x, key, old):
        own = {"seen": old["seen"] + (x > 1).sum(), "high": (x > 2.5).any(), "key": key}
        return ju.Loss((w - x) ** 2, model_state=own)

    optimizer = optax.adam(optax.linear_schedule(0.1, 0, 20))
    model_state = {"seen": jnp.zeros((), int), "high": jnp.zeros((), bool), "key": jax.random.key(0)}
    clients, results = make_clients(ju.make_step(ju.mean_grad(loss_fn), optimizer), 3), []
    for order in ([0, 1, 2], [2, 0, 1], [1, 2, 0]):
        state, listed = ju.init_state(jnp.zeros(3), optimizer, model_state=model_state), [clients[i] for i in order]
        for _ in range(2):
            state, listed = ju.federated_round(state, listed, [[1, 5, 2][i] for i in order])
        results.append(ju.npify(state))
    chex.assert_trees_all_close(*results, rtol=1e-5)
    assert results[0].opt_state[0].count == 10


def test_clients_that_send_other_dtypes_give_one_result_in_any_order():
    clients = [constant(jnp.array([1, 3], jnp.bfloat16)), constant(jnp.array([1, 3.001]))]
    one, other = (
        ju.federated_round(ju.init_state(jnp.zeros(2), SGD), c, 1)[0].params for c in (clients, clients[::-1])
    )
    assert one.dtype == other.dtype == jnp.float32 and one.tolist() == other.tolist() == pytest.approx([1, 3.0005])


def test_integers_that_would_wrap_are_refused_if_a_client_reads_them():
    def silo(name):
        def step(state, batch):
            return state._replace(params=state.params + batch[name]), {}

        return ju.Client(step, lambda i: {"time": np.array([2**40]), "x": np.ones(1)}, jax.random.key(0))

    state = ju.init_state(jnp.zeros(1), SGD)
    assert ju.federated_round(state, [silo("x")], 2)[0].params == 2
    with pytest.raises(ValueError, match="'time'"):
        ju.federated_round(state, [silo("time")], 2)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_silo_cannot_borrow_the_step_of_another_plan(wrapped):
    small, large = (ju.plan_privacy(size, 4, 2, noise_mult=0.0, delta=1e-4) for size in (40, 4000))
    step_fn = ju.make_step(ju.private_grad(lambda w, x, key: w * x, large, 1.0), SGD)
    own = (lambda state, batch: step_fn(state, batch)) if wrapped else step_fn
    client = ju.Client(own, ju.poisson_batches(np.ones(40, np.float32), small), jax.random.key(0))
    with pytest.raises(ValueError, match=r"=40,.*=4000,"):
        ju.federated_round(ju.init_state(0.0, SGD), [client], 1)


def test_forgetful_silos_share_no_noise_and_none_trains_in_a_round_that_another_cannot():
    def silo(steps):  # Its loss has no gradient, so each update is pure noise. Even the silos' keys are the same.
        plan = ju.plan_privacy(40, 40, steps, noise_mult=9.0, delta=1e-3)
        step_fn = ju.make_step(ju.private_grad(lambda w, x, key: 0 * x * w.sum(), plan, 1.0), SGD)
        return ju.Client(lambda *args: step_fn(*args), ju.poisson_batches(np.ones(40, np.float32), plan), key)

    state, key = ju.init_state(jnp.zeros(5000), SGD), jax.random.key(0)
    rich, poor = silo(6), silo(4)
    updates = [ju.federated_round(state, [client], 2)[0].params for client in (rich, poor) * 2]
    with pytest.raises(ValueError, match=r"clients\[1\].*0 left"):
        ju.federated_round(state, [rich, poor], 2)
    updates.append(ju.federated_round(state, [rich], 2)[0].params)
    assert max(abs(np.corrcoef(a, b)[0, 1]) for a, b in itertools.combinations(updates, 2)) < 0.1


@pytest.mark.parametrize(
    ("change", "steps", "error", "message"),
    [
        ({"weight": -1}, 1, ValueError, r"clients\[1\].weight"),
        ({"weight": np.nan}, 1, ValueError, r"clients\[1\].weight"),
        ({"batches": [1, 2]}, 1, TypeError, r"clients\[1\].batches"),
        ({"key": 0}, 1, TypeError, r"clients\[1\].key"),
        ({"step": -1}, 1, ValueError, r"clients\[1\].step"),
        ({}, 0, ValueError, "local_steps"),
        ({}, [1, 1.5], TypeError, "local_steps"),
    ],
)
def test_bad_input_is_refused_before_anyone_trains(change, steps, error, message):
    client = ju.Client(lambda state, batch: pytest.fail("trained"), lambda step: None, jax.random.key(0))
    with pytest.raises(error, match=message):
        ju.federated_round(ju.init_state(jnp.zeros(1), SGD), [client, client._replace(**change)], steps)


def test_a_round_needs_a_state_and_some_weight():
    state = ju.init_state(jnp.zeros(1), SGD)
    for clients in ([], [constant(state.params, 0)]):
        with pytest.raises(ValueError, match="weight is above 0"):
            ju.federated_round(state, clients, 1)
    with pytest.raises(TypeError, match="init_state"):
        ju.federated_round(state.params, [constant(state.params)], 1)
