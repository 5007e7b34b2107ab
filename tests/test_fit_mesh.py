"""Four devices give the result of one, on automatic and explicit meshes."""

import functools

import chex
import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from line_fitting import BATCHES, DATA, compilations, failing_at, first_state, loss_fn, untimed

import jaxutils as ju

OPTIMIZER = optax.sgd(0.05, momentum=0.9)
AXIS_TYPES = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])


def make_mesh(kind, *shape):
    return jax.make_mesh(shape, ("data", "model")[: len(shape)], axis_types=(kind,) * len(shape))


def start(mesh=None, spec=None):
    sharded = {"w": jax.device_put(np.zeros(8, np.float32), NamedSharding(mesh, PartitionSpec(spec)))} if spec else {}
    return first_state(OPTIMIZER, **sharded)


def padded_batches(i):
    "Ten rows, which four devices do not divide. The first device's are all padding, and hold NaN."
    mask = np.arange(10) >= 3
    return ju.Padded(jax.tree.map(lambda x: np.where(mask, x[i : i + 10].T, np.nan).T, DATA), mask)


@functools.cache
def job(name):
    "A step, its batches, and the state and history that one device gives."
    if name == "private":
        plan = ju.plan_privacy(50, 6, 6, noise_mult=3.0, delta=1e-5, seed=0)
        grad_fn, batches = ju.private_grad(loss_fn, plan, 1.0, report_loss=True), ju.poisson_batches(DATA, plan)
    elif name == "padded":
        grad_fn, batches = ju.mean_grad(loss_fn), padded_batches
    else:
        grad_fn, batches = ju.mean_grad(loss_fn, microbatches=2), BATCHES
    step = ju.make_step(grad_fn, OPTIMIZER)
    return step, batches, *ju.fit(step, start(), batches, 6, log_every=4)


def assert_as_on_one_device(name, state, history):
    *_, alone, rows = job(name)
    chex.assert_trees_all_close(jax.device_get(state.params), jax.device_get(alone.params), atol=1e-5)
    chex.assert_trees_all_close(untimed(history), untimed(rows), rtol=1e-4)


@AXIS_TYPES
@pytest.mark.parametrize(
    ("name", "shape", "spec"),
    [
        ("weighted", (4,), None),
        ("weighted", (2, 2), "model"),
        ("padded", (4,), "data"),
        ("private", (4,), "data"),
        pytest.param("private", (3,), None, marks=pytest.mark.slow),
    ],
)
def test_training_and_resuming(tmp_path, kind, name, shape, spec):
    mesh, (step, batches, *_) = make_mesh(kind, *shape), job(name)
    first, options = start(mesh, spec), dict(mesh=mesh, log_every=4)
    straight, history = ju.fit(step, first, batches, 6, **options)
    assert_as_on_one_device(name, straight, history)

    with compilations() as compiled:
        with pytest.raises(OSError):
            ju.fit(step, first, failing_at(4, batches), 6, run_dir=tmp_path, checkpoint_every=3, **options)
        resumed, rows = ju.fit(step, first, batches, 6, run_dir=tmp_path, **options)
    chex.assert_trees_all_equal(ju.npify(resumed), ju.npify(straight))
    assert untimed(rows) == untimed(history) and "jit(_step)" not in compiled
    assert all(x.sharding.mesh == mesh for x in jax.tree.leaves(resumed))
    for tree in (resumed.params, resumed.opt_state[0].trace):
        assert tree["b"].is_fully_replicated and tree["w"].is_fully_replicated == (spec is None)
    assert not any(x.is_deleted() for x in jax.tree.leaves(first))


@pytest.mark.parametrize("kind", [pytest.param(AxisType.Auto, marks=pytest.mark.slow), AxisType.Explicit])
def test_evaluation(kind):
    mesh, params = make_mesh(kind, 4), {"w": np.ones(8, np.float32), "b": 0.5}
    sharded = params | {"w": jax.device_put(params["w"], NamedSharding(mesh, PartitionSpec("data")))}
    for data in (DATA, padded_batches(0)):
        expected = pytest.approx(ju.evaluate(loss_fn, params, data), rel=1e-5)
        assert ju.evaluate(loss_fn, params, data, 7, mesh=mesh) == expected
        assert ju.evaluate(loss_fn, sharded, data, 7, mesh=mesh) == expected
        assert ju.evaluate(loss_fn, sharded, data, 7) == expected


@AXIS_TYPES
def test_a_step_of_one_s_own_sees_split_batches(kind):
    mesh, (step, batches, *_), shapes = make_mesh(kind, 4), job("weighted"), set()

    def own(state, batch):
        shapes.add(batch["x"].addressable_shards[0].data.shape)
        return step(state, batch)

    state, history = ju.fit(own, start(mesh, "data"), batches, 6, mesh=mesh, log_every=4)
    assert_as_on_one_device("weighted", state, history)
    assert shapes == {(2, 8)} and not state.params["w"].is_fully_replicated


@pytest.mark.parametrize("steps_per_call", [1, 2])
def test_a_step_of_one_s_own_may_fill_in_the_state(steps_per_call):
    def own(state, x):
        return state._replace(step=state.step + 1, model_state={"mean": x.mean()}), {}

    mesh = make_mesh(AxisType.Auto, 4)
    state, _ = ju.fit(own, start(mesh, "data"), np.ones((3, 4)), 3, mesh=mesh, steps_per_call=steps_per_call)
    assert state.model_state == {"mean": 1} and not state.params["w"].is_fully_replicated


def test_a_batch_that_does_not_split_is_right_and_warned_of():
    step, batches, *_ = job("weighted")
    with pytest.warns(UserWarning, match="8 rows does not split over the 3 devices"):
        found = ju.fit(step, start(), batches, 6, mesh=make_mesh(AxisType.Auto, 3), log_every=4)
    assert_as_on_one_device("weighted", *found)


def test_a_run_moves_between_layouts(tmp_path):
    (step, batches, *_), mesh = job("weighted"), make_mesh(AxisType.Explicit, 4)
    options = dict(run_dir=tmp_path, log_every=4)
    state, _ = ju.fit(step, start(mesh, "data"), batches, 4, **options)  # sharded, with no mesh named
    assert not state.params["w"].is_fully_replicated
    assert_as_on_one_device("weighted", *ju.fit(step, start(), batches, 6, **options))


def test_evaluating_at_each_log_compiles_once_under_the_caller_s_mesh():
    (step, batches, *_), mesh, counts = job("weighted"), make_mesh(AxisType.Explicit, 4), []

    def on_log(state):
        ju.evaluate(loss_fn, state.params, DATA, 16, mesh=mesh)
        counts.append(len(compiled))

    with jax.set_mesh(mesh), compilations() as compiled:
        state, _ = ju.fit(step, start(mesh, "data"), batches, 6, mesh=mesh, log_every=2, on_log=on_log)
    assert counts == [counts[0]] * 3
    chex.assert_trees_all_close(jax.device_get(state.params), jax.device_get(job("weighted")[2].params), atol=1e-5)
