"""Each draw is new, stays a draw, serves once, and is charged to a budget that is a cap."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import chex
import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh

import jaxutils as ju

pytestmark = pytest.mark.usefixtures("quick_compile")

KEY, SGD, DATA = jax.random.key(0), optax.sgd(1.0), np.arange(64, dtype=np.float32)
W = jnp.zeros(4000)
STATE = ju.init_state(W, SGD, KEY)


def noise_only(w, x, key):
    return 0 * x * w[0]


def make_plan(steps=4, batch_size=64, **options):
    return ju.plan_privacy(64, batch_size, steps, noise_mult=9.0, delta=1e-5, **options)


def rows_of(draw):
    return draw.batch[draw.mask].tolist()


def secret_of(draw):
    return jax.tree.leaves(draw)[-1][0, :8]


@pytest.fixture(scope="module")
def job():
    plan = make_plan(1000)
    return ju.poisson_batches(DATA, plan), ju.private_grad(noise_only, plan, 1.0)


def test_only_one_thread_that_asks_twice_in_a_row_gets_the_same_draw():
    batches = ju.poisson_batches(DATA, plan := make_plan(2, 32))
    with ThreadPoolExecutor(1) as pool:
        draws = [batches(0), batches(0), pool.submit(batches, 0).result(), batches(1), batches(0)]
    assert draws[0] is draws[1] and len({str(rows_of(draw)) for draw in draws}) == 4
    assert len({secret_of(draw).tobytes() for draw in draws}) == 4 == ju.privacy_report(plan).steps


def test_a_constant_key_gives_independent_noise_and_loss_keys(job):
    batches, grad_fn = job
    noises = [grad_fn(W, batches(0), KEY).grads for _ in range(3)]  # a draw that has served is replaced
    np.testing.assert_allclose(np.corrcoef(noises), np.eye(3), atol=0.1)
    plan = make_plan()
    keyed = ju.private_grad(lambda w, x, key: w * x * 0 + jax.random.uniform(key), plan, 1.0, report_loss=True)
    assert (
        len({float(keyed(0.0, draw, KEY).metrics["loss"]) for draw in map(ju.poisson_batches(DATA, plan), [0, 1])}) == 2
    )


def test_a_seeded_plan_is_a_pure_function_of_the_step_and_runs_again():
    plan = make_plan(2, 32, seed=3)
    twin = pickle.loads(pickle.dumps(plan))
    assert "seeded" in repr(twin) and "seeded" not in repr(make_plan())
    chex.assert_trees_all_equal(*(jax.tree.leaves(ju.poisson_batches(DATA, p)(1)) for p in (plan, twin)))
    step, batches = ju.make_step(ju.private_grad(noise_only, plan, 1.0), SGD), ju.poisson_batches(DATA, plan)
    chex.assert_trees_all_equal(*(step(STATE, batches(0))[0].params for _ in range(3)))
    assert ju.privacy_report(plan).steps == 2 and ju.privacy_report(plan).to_dict()["epsilon"] is None


def test_nothing_but_a_draw_holds_its_secret(job):
    batches, grad_fn = job
    draw = batches(5)
    secret, jitted = secret_of(draw), jax.jit(grad_fn)
    assert secret.tobytes() in pickle.dumps(draw) and secret.tobytes() not in cloudpickle.dumps((batches, jitted))
    texts = repr(draw), str(jax.tree.structure(draw)), jitted.lower(W, draw, KEY).as_text()
    assert not any(str(word) in text for word in secret for text in texts)


ALTERED = {
    "made by hand": lambda draw: ju.Padded(*draw),
    "padded again": lambda draw: ju.Padded(draw, draw.mask),
    "rebuilt": lambda draw: type(draw)(*draw),
    "another mask": lambda draw: draw._replace(mask=~draw.mask),
    "a mapped mask": lambda draw: jax.tree.map(lambda x: ~x if x.dtype == bool else x, draw),
    "a mapped key": lambda draw: jax.tree.map(lambda x: np.minimum(x, x.dtype.type(1)), draw),
    "cast": lambda draw: jax.tree.map(np.float32, draw),
    "resampled": lambda draw: jax.tree.map(lambda x: x[np.arange(len(x)) // 2], draw),
    "cut": lambda draw: jax.tree.map(lambda x: x[:8], draw),
    "stacked": lambda draw: jax.tree.map(lambda x: jnp.concatenate([x, x]), draw),
    "longer rows": lambda draw: draw._replace(batch=np.tile(draw.batch, 2)),
    "a like plan's": lambda draw: ju.poisson_batches(DATA, make_plan(1000))(0),
}


@pytest.mark.parametrize("name", ALTERED)
def test_a_real_plan_takes_only_its_own_whole_draws(job, name):
    batches, grad_fn = job
    with pytest.raises(ValueError, match="batch"):
        jax.jit(grad_fn)(W, ALTERED[name](batches(0)), KEY)


def test_a_mask_that_was_changed_on_a_device_gives_no_gradient(job):
    batches, grad_fn = job
    changed = ALTERED["a mapped mask"](jax.device_put(batches(0)))
    with pytest.raises(ValueError, match="mask"):
        grad_fn(W, changed, KEY)
    assert np.isnan(jax.jit(grad_fn)(W, changed, KEY).grads).all()


def test_more_padding_does_not_seal_a_mask_that_was_changed_in_place():
    draw = ju.poisson_batches(DATA, make_plan())(0)
    assert isinstance(jax.tree.map(np.copy, draw.padded_to(72)), type(draw))
    draw.mask[0] = False
    assert type(jax.tree.map(np.copy, draw.padded_to(72))) is ju.Padded


def test_a_draw_is_an_ordinary_padded_batch_to_everything_else(job):
    draw, loss_fn = job[0](0), lambda w, x, key: w * x
    assert ju.evaluate(loss_fn, 1.0, draw, 40)["loss"] == ju.mean_grad(loss_fn)(1.0, draw, KEY).grads == DATA.mean()
    assert ju.clipped_grad_sum(loss_fn, 99.0)(1.0, draw, KEY)[0] == DATA.sum()
    assert ju.shard_batches(draw, 4).mask.shape == (4, len(draw.mask) // 4)


def test_a_draw_serves_once_however_it_travels(job):
    batches, grad_fn = job
    step, draw = ju.make_step(grad_fn, SGD), batches(0)
    step(STATE, draw)
    for again in (draw, jax.device_put(draw), pickle.loads(pickle.dumps(draw)), draw._replace(batch=-draw.batch)):
        for use in (step, lambda state, draw: grad_fn(W, draw, KEY)):
            with pytest.raises(ValueError, match="has served"):
                use(STATE, again)
    with pytest.raises(ValueError, match="constant"):
        jax.vmap(lambda w: step(STATE._replace(params=w), batches(1)))(jnp.zeros((2, 4000)))


def test_steps_by_hand_by_fit_and_by_rounds_share_one_cap(tmp_path):
    plan = make_plan(6)
    step, batches = ju.make_step(ju.private_grad(noise_only, plan, 1.0), SGD), ju.poisson_batches(DATA, plan)
    state, _ = step(STATE, batches(0))
    ju.federated_round(STATE, [ju.Client(step, batches, KEY)], 2)
    with pytest.raises(ValueError, match="3 left.*after="):
        ju.fit(step, state, batches, 5)
    ju.fit(step, state, batches, 4, run_dir=tmp_path)
    assert ju.privacy_report(tmp_path).steps == 6 == ju.privacy_report(plan).steps
    with pytest.raises(ValueError, match="0 left"):
        step(STATE, batches(0))


@pytest.mark.parametrize("bands", [1, 2])
def test_a_step_that_raises_after_its_callback_saw_the_gradient_stays_spent(bands, tmp_path):
    def show(params):
        raise OSError("the screen is gone")

    def telling(state, draw):
        state, metrics = step(state, draw)
        jax.debug.callback(show, state.params)
        return state, metrics

    plan = make_plan(4, 32, bands=bands)
    step, batches = ju.make_step(ju.private_grad(noise_only, plan, 1.0), SGD), ju.poisson_batches(DATA, plan)
    draw = batches(0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="screen"), ju.Run(STATE, 4, run_dir=tmp_path) as run:
        for _ in run:
            run.apply(telling, draw)
    assert ju.privacy_report(tmp_path).steps == 1
    for again, message in [(lambda i: draw, "has served"), (batches, "out of turn")][:bands]:
        with pytest.raises(ValueError, match=message):
            ju.fit(step, STATE, again, 1)


def test_threads_cannot_overdraw_a_plan():
    plan = make_plan(5)
    step, batches = ju.make_step(ju.private_grad(noise_only, plan, 1.0), SGD), ju.poisson_batches(DATA, plan)
    with ThreadPoolExecutor(4) as pool:
        tries = [pool.submit(lambda: step(STATE, batches(0))) for _ in range(12)]
    assert sum(found.exception() is None for found in tries) == 5


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, dataclasses.replace])
def test_a_copy_of_a_plan_is_a_new_plan(duplicate):
    twin = duplicate(plan := make_plan())
    assert repr(twin) == repr(plan) and ju.privacy_report(plan, twin).steps == 8
    with pytest.raises(ValueError, match="another"):
        ju.private_grad(noise_only, twin, 1.0)(W, ju.poisson_batches(DATA, plan)(0), KEY)


def test_batches_may_be_drawn_in_a_worker_and_a_whole_job_may_be_sent(job):
    batches, grad_fn = job
    worker = cloudpickle.loads(cloudpickle.dumps(batches))
    sent_batches, sent_grad = cloudpickle.loads(cloudpickle.dumps(job))
    for fn, draw in [(grad_fn, worker(0)), (sent_grad, sent_batches(0))]:
        assert jax.eval_shape(fn, W, draw, KEY).grads.shape == W.shape


def test_a_draw_is_padded_for_a_mesh_that_does_not_divide_it(job):
    batches, grad_fn = job
    mesh = Mesh(np.array(jax.devices()[:3]), ("data",), axis_types=(AxisType.Auto,))
    state, _ = ju.fit(ju.make_step(grad_fn, SGD), STATE, batches, 2, mesh=mesh)
    assert state.params.std() == pytest.approx(2**0.5 * 9 / 64, rel=0.1)
