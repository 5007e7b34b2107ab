"""`steps_per_call` changes the speed of a run, and nothing else."""

import functools
import gc
import itertools
import signal
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from line_fitting import (
    BATCHES,
    DATA,
    STEP,
    compilations,
    failing_at,
    first_state,
    loss_fn,
    noisy_loss_fn,
    signalling_at,
    untimed,
)

import jaxutils as ju
from jaxutils._run import calls

SGD = optax.sgd(0.05)
fit = functools.partial(ju.fit, log_every=10, progress=False)


@pytest.fixture
def lengths(monkeypatch):
    "The number of steps in each call."
    found, run = [], calls.Calls._run
    monkeypatch.setattr(calls.Calls, "_run", lambda self, batches: (found.append(len(batches)), run(self, batches))[1])
    return found


def assert_same(found, expected, atol=1e-5):
    chex.assert_trees_all_close(jax.device_get(found[0].params), jax.device_get(expected[0].params), atol=atol)
    assert untimed(found[1]) == [pytest.approx(row, rel=1e-3) for row in untimed(expected[1])]


def saved(folder):
    return ju.Checkpoints(folder / "checkpoints").steps()


def private(steps=12, **options):
    plan = ju.plan_privacy(50, 2, steps, noise_mult=2.0, delta=1e-5, **options)
    step = ju.make_step(ju.private_grad(noisy_loss_fn, plan, 1.0, report_loss=True), SGD)
    return plan, step, ju.poisson_batches(DATA, plan)


def test_a_call_ends_at_a_row_a_save_or_another_shape_and_compiles_once_for_each_shape(tmp_path, lengths):
    def batches(i):
        return jax.tree.map(lambda x: x[: 3 if i in (16, 17) else 8], BATCHES(i))

    options = dict(checkpoint_every=7, keep=None)
    with compilations() as names:
        found = fit(STEP, first_state(), batches, 23, run_dir=tmp_path, steps_per_call=4, **options)
        assert lengths == [1, 4, 2, 3, 4, 2, 1, 1, 2, 1, 2] and saved(tmp_path) == [7, 14, 21, 23]
        fit(STEP, first_state(), batches, 9, steps_per_call=4)
    assert sum("_steps" in name for name in names) == 2
    assert_same(found, fit(STEP, first_state(), batches, 23))


@pytest.mark.parametrize(
    ("batches", "error"), [(failing_at(6), OSError), (signalling_at(5, signal.SIGINT), KeyboardInterrupt)]
)
def test_steps_that_wait_are_saved_and_the_resume_is_bit_for_bit(tmp_path, batches, error):
    with pytest.raises(error):
        fit(STEP, first_state(), batches, 13, run_dir=tmp_path, steps_per_call=4)
    assert saved(tmp_path) == [6]
    state, rows = fit(STEP, first_state(), BATCHES, 13, run_dir=tmp_path, steps_per_call=4)
    whole, whole_rows = fit(STEP, first_state(), BATCHES, 13, steps_per_call=4)
    chex.assert_trees_all_equal(state.params, whole.params)
    assert untimed(rows) == untimed(whole_rows)


def test_a_batch_that_the_step_refuses_fails_at_its_own_step(tmp_path):
    with pytest.raises(KeyError, match="y"):
        fit(
            STEP,
            first_state(),
            lambda i: BATCHES(i) if i < 4 else {"x": DATA["x"]},
            9,
            run_dir=tmp_path,
            steps_per_call=4,
        )
    assert saved(tmp_path) == [4]


def test_a_loader_may_refill_its_arrays_and_is_never_ahead_of_a_checkpoint(tmp_path):
    class Loader:
        def __init__(self):
            self.index, self.read, self.buffer = 0, [], jax.tree.map(np.copy, BATCHES(0))

        def __iter__(self):
            while True:
                jax.tree.map(np.copyto, self.buffer, BATCHES(self.index))
                self.read.append(self.index)
                self.index += 1
                yield self.buffer

        def state_dict(self):
            return {"index": self.index}

        def load_state_dict(self, state):
            self.index = state["index"]

    fit(STEP, first_state(), Loader(), 7, run_dir=tmp_path, steps_per_call=4)
    state, _ = fit(STEP, first_state(), loader := Loader(), 13, run_dir=tmp_path, steps_per_call=4)
    assert loader.read == list(range(7, 13))
    chex.assert_trees_all_equal(state.params, fit(STEP, first_state(), BATCHES, 13, steps_per_call=4)[0].params)


def test_a_step_of_ones_own_with_text_weak_numbers_device_arrays_and_a_state_that_fills_in(lengths):
    def step(state, batch):
        x, rate = batch
        kept = {"name": "text", "total": (state.model_state or {"total": 0})["total"] + x.sum() * rate}
        metrics = {"d": {"loss": kept["total"]}, "mean": ju.Mean(state.step, state.step % 2)}
        return state._replace(step=state.step + 1, model_state=kept), metrics

    rows = jnp.arange(24, dtype=jnp.bfloat16).reshape(12, 2)
    batches = [(x, 0.5) for x in rows]
    found, expected = (fit(step, first_state(SGD), batches, 12, steps_per_call=n) for n in (4, 1))
    assert_same(found, expected)
    assert found[0].model_state == expected[0].model_state and found[0].model_state["total"].dtype == jnp.bfloat16
    assert lengths == [1, 1, 4, 4, 2]


@pytest.mark.parametrize("label", [str, lambda i: np.array([str(i)] * 8), lambda i: 2**40 + i])
def test_batches_that_cannot_be_stacked_take_single_steps_and_do_not_compile_each_time(lengths, label):
    def step(state, batch):
        return STEP(state, batch[0])

    found = fit(step, first_state(), lambda i: (BATCHES(i), label(i) if i > 2 else 0), 9, steps_per_call=4)
    assert lengths == [1, 2]
    assert_same(found, fit(STEP, first_state(), BATCHES, 9))


def test_a_loader_may_donate_each_batch_to_make_the_next():
    refill = jax.jit(lambda old, new: jax.tree.map(lambda a, b: 0 * a + b, old, new), donate_argnums=0)
    batches = itertools.accumulate(map(BATCHES, range(1, 9)), refill, initial=jax.device_put(BATCHES(0)))
    assert_same(fit(STEP, first_state(), batches, 9, steps_per_call=4), fit(STEP, first_state(), BATCHES, 9))


def test_bad_steps_are_counted_one_by_one():
    def batches(i):
        return BATCHES(i) | {"y": BATCHES(i)["y"] * (np.nan if i in (3, 4) else 1)}

    guarded = optax.apply_if_finite(SGD, 5)
    job = ju.make_step(ju.mean_grad(loss_fn), guarded), first_state(guarded), batches, 10
    assert fit(*job, max_bad_steps=2, steps_per_call=8)[1][0]["bad_steps"] == 2
    with pytest.raises(FloatingPointError, match="at step 4.*from step 3"):
        fit(*job, max_bad_steps=1, steps_per_call=8)


@pytest.mark.parametrize("most", [1, 4, 10])
@pytest.mark.parametrize(("bad", "allowed"), [((13,), 0), ((10, 11, 12), 2)])
def test_a_run_that_diverges_is_not_saved_and_a_rerun_stops_there_again(tmp_path, most, bad, allowed):
    def step(state, x):  # its parameters stay finite, as under `apply_if_finite`
        return state._replace(step=state.step + 1), {"loss": x, "weight": 2.0}

    def batches(i):
        return np.float32(np.nan if i in bad else i)

    options = {"run_dir": tmp_path, "checkpoint_every": 10, "max_bad_steps": allowed, "steps_per_call": most}
    for _ in range(2):
        with pytest.raises(FloatingPointError, match=f"at step {bad[-1]},") as caught:
            fit(step, first_state(SGD), batches, 30, **options)
        assert saved(tmp_path) == [10] and not hasattr(caught.value, "__notes__")


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (2.0, TypeError), (None, TypeError)])
def test_it_must_be_a_positive_integer(value, error):
    with pytest.raises(error, match="steps_per_call"):
        fit(STEP, first_state(), BATCHES, 3, steps_per_call=value)


@functools.cache
def seeded(bands):
    _, step, batches = private(seed=0, bands=bands)
    return step, batches, fit(step, first_state(SGD), batches, 12)


@pytest.mark.parametrize("bands", [1, 3])
def test_a_private_run_has_the_same_noise_and_resumes_bit_for_bit(tmp_path, lengths, bands):
    step, batches, expected = seeded(bands)
    found = fit(step, first_state(SGD), batches, 12, steps_per_call=5)
    assert_same(found, expected, atol=1e-3)  # a rounding may move a sum to the next point of the noise's grid
    assert max(lengths) == 5
    with pytest.raises(OSError):
        fit(step, first_state(SGD), failing_at(4, batches), 12, run_dir=tmp_path, steps_per_call=5)
    state, _ = fit(step, first_state(SGD), batches, 12, run_dir=tmp_path, steps_per_call=5)
    chex.assert_trees_all_equal(state.params, found[0].params)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
def test_a_mesh_keeps_its_layout_and_gives_the_same_banded_run(kind, lengths):
    step, batches, expected = seeded(3)
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind,) * 2)
    w = jax.device_put(np.zeros(8, np.float32), NamedSharding(mesh, PartitionSpec("model")))
    with compilations() as names:
        found = fit(step, first_state(SGD, w=w), batches, 12, mesh=mesh, steps_per_call=5)
    assert_same(found, expected, atol=1e-3)
    assert found[0].params["w"].sharding == w.sharding and max(lengths) == 5
    assert sum("_steps" in name for name in names) == 1


def test_a_real_plan_is_charged_step_by_step(tmp_path):
    plan, step, batches = private(bands=3)
    with pytest.raises(ValueError, match="step 6 is out of turn"):
        fit(step, first_state(SGD), [batches(i + (i > 4)) for i in range(11)], 11, run_dir=tmp_path, steps_per_call=8)
    assert saved(tmp_path) == [5] and ju.privacy_report(tmp_path).steps == 5
    draws = [batches(i) for i in (5, 6, 7)]
    with pytest.raises(ValueError, match="has served"):
        fit(step, first_state(SGD), [None] * 5 + draws + draws, 11, run_dir=tmp_path, steps_per_call=8)
    assert saved(tmp_path) == [5, 8] and ju.privacy_report(tmp_path).steps == 8

    _, rows = fit(step, first_state(SGD), batches, 12, run_dir=tmp_path, steps_per_call=8)
    assert ju.privacy_report(tmp_path).epsilon == plan.epsilon and "steps_per_second" not in rows[-1]
    budget = weakref.ref(plan._budget)
    del plan, step, batches, draws
    gc.collect(), gc.collect(), gc.collect()
    assert budget() is None


def test_a_turn_that_another_run_takes_while_its_step_waits_is_not_taken_twice():
    plan, step, batches = private(bands=3)

    def interleaved(i):  # as another thread might, while step 1 waits
        if i == 2:
            fit(step, first_state(SGD)._replace(step=np.int32(1)), batches, 2)
        return batches(i)

    with pytest.raises(ValueError, match="step 1 is out of turn"):
        fit(step, first_state(SGD), interleaved, 6, steps_per_call=4)
    assert plan._budget.past.turn == 2


def test_the_step_is_checked_as_the_loop_traces_it():
    _, step, batches = private()

    def leaky(state, draw):
        return step(state, draw)[0], {"rows": draw.mask.sum()}

    with pytest.raises(ValueError, match="metric 'rows' depends on the batch"):
        fit(leaky, first_state(SGD), batches, 4, steps_per_call=4)
