"""A gradient does not depend on how its batch is split, and clipping keeps its bound."""

import contextlib
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxutils as ju

KEY = jax.random.key(0)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def token_problem(size, seed=0):
    rng = np.random.default_rng(seed)
    params = {"embed": np.float32(rng.normal(size=(12, 8))), "out": np.float32(rng.normal(size=(8, 4)))}
    weights = np.float32(rng.random((size, 3)) * (rng.random((size, 3)) < 0.7))
    return params, {"tokens": rng.integers(0, 12, (size, 3)), "y": np.float32(rng.normal(size=(size, 3))), "w": weights}


def token_loss(params, batch, key):
    error = jnp.tanh(params["embed"][batch["tokens"]] @ params["out"]).sum(-1) - batch["y"]
    return ju.Loss(error**2, batch["w"], {"error": error})


@jax.jit
def by_definition(params, batch, mask):
    weights = batch["w"] * mask[:, None]

    def means(params):
        loss = token_loss(params, batch, None)
        mean, error = ((x * weights).sum() / jnp.maximum(weights.sum(), 1e-9) for x in (loss[0], loss[2]["error"]))
        return mean, {"loss": mean, "error": error, "weight": weights.sum()}

    return ju.Gradient(*jax.grad(means, has_aux=True)(params))


def spoil(batch, mask):
    return ju.Padded(batch | {name: np.where(mask[:, None], batch[name], np.nan) for name in ("y", "w")}, mask)


def assert_the_split_changes_nothing(mask, microbatches, padded, seed):
    mask = np.array(mask) | (not padded)
    params, batch = token_problem(len(mask), seed)
    grad_fn = jax.jit(ju.mean_grad(token_loss, microbatches=microbatches))
    found = grad_fn(params, spoil(batch, mask) if padded else batch, KEY)
    chex.assert_trees_all_close(found, by_definition(params, batch, mask), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("microbatches", "padded"), [(1, True), (3, True), (13, False)])
@pytest.mark.usefixtures("quick_compile")
def test_microbatching_changes_no_gradient(microbatches, padded):
    assert_the_split_changes_nothing([False, False, False, True, True, False, True, True], microbatches, padded, 0)


@pytest.mark.slow
@given(st.lists(st.booleans(), min_size=1, max_size=11), st.integers(1, 13), st.booleans(), st.integers(0, 1000))
def test_nor_does_any_other_split(mask, microbatches, padded, seed):
    assert_the_split_changes_nothing(mask, microbatches, padded, seed)


@pytest.mark.parametrize(
    ("kind", "microbatches", "how"),
    [
        slow(AxisType.Auto, 1, "jit"),
        slow(AxisType.Auto, 2, "eager"),
        (AxisType.Auto, 3, "set_mesh"),
        (AxisType.Explicit, 1, "eager"),
        (AxisType.Explicit, 2, "set_mesh"),
        slow(AxisType.Explicit, 3, "jit"),
    ],
)
@pytest.mark.usefixtures("quick_compile")
def test_a_mesh_changes_no_gradient(kind, microbatches, how):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    params, batch = token_problem(8)
    mask = np.arange(8) % 5 > 1
    specs = {"embed": PartitionSpec("data", "model"), "out": PartitionSpec("model")}
    sharded = {name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in params.items()}
    padded = jax.device_put(spoil(batch, mask), NamedSharding(mesh, PartitionSpec("data")))
    grad_fn = ju.mean_grad(token_loss, microbatches=microbatches)
    with jax.set_mesh(mesh) if how == "set_mesh" else contextlib.nullcontext():
        found = (grad_fn if how == "eager" else jax.jit(grad_fn))(sharded, padded, KEY)
    chex.assert_trees_all_close(*jax.device_get((found, by_definition(params, batch, mask))), rtol=1e-4, atol=1e-5)
    if kind == AxisType.Explicit:
        assert all(found.grads[name].sharding.is_equivalent_to(x.sharding, 2) for name, x in sharded.items())


@pytest.mark.parametrize(
    ("kind", "microbatches"),
    [(AxisType.Auto, 4), (AxisType.Explicit, 4), slow(AxisType.Auto, 1), slow(AxisType.Explicit, 1)],
)
def test_devices_share_the_work_of_each_microbatch(kind, microbatches):
    grad_fn = jax.jit(ju.mean_grad(lambda w, x, key: jnp.tanh(x @ w), microbatches=microbatches))
    w, x = np.ones((64, 64), np.float32), np.ones((256, 64), np.float32)
    split = jax.device_put(x, NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), PartitionSpec("data")))
    alone, shared = (grad_fn.lower(w, rows, KEY).compile().cost_analysis()["flops"] for rows in (x, split))
    assert shared < 0.35 * alone


@pytest.mark.parametrize("microbatches", [slow(1), 2])
@pytest.mark.usefixtures("quick_compile")
def test_a_loss_written_for_explicit_axes_runs_on_them(microbatches):
    def loss_fn(params, batch, key):
        hidden = params["embed"].at[batch["tokens"]].get(out_sharding=PartitionSpec("data"))
        error = jnp.tanh(hidden @ params["out"]).sum(-1) - batch["y"]
        return ju.Loss(error**2, batch["w"], {"error": error})

    params, batch = token_problem(8)
    mask = np.arange(8) < 7
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        padded = jax.device_put(spoil(batch, mask), PartitionSpec("data"))
        replicated = jax.device_put(params, PartitionSpec())
        found = jax.jit(ju.mean_grad(loss_fn, microbatches=microbatches))(replicated, padded, KEY)
    chex.assert_trees_all_close(*jax.device_get((found, by_definition(params, batch, mask))), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, rows: x * rows,
        lambda x, rows: jax.sharding.reshard(x, rows.sharding),
        lambda x, rows: jax.shard_map(jnp.abs, out_specs=rows.sharding.spec)(x),
        lambda x, rows: jax.shard_map(jnp.abs, mesh=rows.sharding.mesh, out_specs=rows.sharding.spec)(x),
    ],
)
def test_other_ways_to_need_explicit_axes(use):
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        rows = jax.device_put(np.ones(8, np.float32), PartitionSpec("data"))
        assert ju.mean_grad(lambda w, x, key: w * use(x, rows))(2.0, rows, KEY).grads == 1


@pytest.mark.parametrize(
    "mistake", [lambda x: int("AutoEncoder"), lambda x: x + jnp.ones((2, 3)), lambda x: x.sum(axis=3)]
)
def test_a_loss_that_raises_keeps_its_error_on_explicit_axes(mistake):
    optimizer = optax.sgd(0.1)
    step = ju.make_step(ju.mean_grad(lambda w, x, key: mistake(x[x.astype(int)])), optimizer)
    rows = jax.device_put(np.ones(8, np.float32), NamedSharding(jax.make_mesh((4,), ("data",)), PartitionSpec("data")))
    with pytest.raises(ValueError, match=r"AutoEncoder|broadcasting|axis 3"):
        step(ju.init_state(1.0, optimizer), rows)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_of_users_counts_its_real_rows(kind):
    params, batch = token_problem(8)
    mask = np.array([1, 0, 0, 0, 1, 1, 0, 1], bool)
    users = ju.Grouped(*jax.tree.map(lambda x: x.reshape(4, 2, *x.shape[1:]), spoil(batch, mask)))
    users = jax.device_put(users, NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), PartitionSpec("data")))
    found = jax.jit(ju.mean_grad(token_loss, microbatches=3))(params, users, KEY)
    chex.assert_trees_all_close(*jax.device_get((found, by_definition(params, batch, mask))), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("microbatches", [slow(2), 3, slow(4)])
@pytest.mark.usefixtures("quick_compile")
def test_uneven_microbatches_add_no_row(microbatches):
    def loss_fn(w, x, key, total):
        return ju.Loss(w * x, metrics={"mean": x.mean()}, model_state=total + x.sum())

    found = ju.mean_grad(loss_fn, microbatches=microbatches)(1.0, 2.0 ** np.arange(5), KEY, 0.0)
    assert found.model_state == 31 and found.metrics["mean"] == found.grads == pytest.approx(31 / 5)


@pytest.mark.parametrize("batch", [ju.Padded(np.ones(4), np.arange(4) < 3), ju.Grouped(np.ones((2, 2)), np.eye(2))])
@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.usefixtures("quick_compile")
def test_filler_reaches_no_state_and_no_scalar_metric(batch, microbatches):
    def run(more):
        grad_fn = ju.mean_grad(lambda w, x, key, s: ju.Loss(w * x, **more(w, x, s)), microbatches=microbatches)
        return jax.jit(grad_fn)(2.0, batch, KEY, {"a": 0.0})

    with pytest.raises(ValueError, match="model_state leaf 'a'"):
        run(lambda w, x, s: {"model_state": {"a": jax.lax.fori_loop(0, 2, lambda i, a: a + x[i], s["a"])}})
    with pytest.raises(ValueError, match="scalar metric 'mean'"):
        run(lambda w, x, s: {"metrics": {"mean": x.mean()}})
    found = run(lambda w, x, s: {"metrics": {"w": w, "x": x, "one": 1}, "model_state": {"a": s["a"] + 1}})
    assert (found.metrics["w"], found.metrics["x"], found.model_state["a"]) == (2, 1, microbatches)


@pytest.mark.parametrize("ids", [np.array([0, 2**31]), np.array([-(2**31) - 1, 0]), np.array([0, 2**32], np.uint64)])
@pytest.mark.usefixtures("quick_compile")
def test_integers_that_would_wrap_are_refused_if_they_are_read(ids):
    grad_fn, fitting = ju.mean_grad(lambda w, batch, key, *state: w * batch["id"]), {"id": ids // 4}
    with pytest.raises(ValueError, match="in batch leaf 'id' do not"):
        grad_fn(1.0, {"id": ids, "unread": ids}, KEY)
    with pytest.raises(ValueError, match="model_state leaf 'seen'"):
        grad_fn(1.0, fitting, KEY, {"seen": int(abs(ids).max())})
    with pytest.raises(ValueError, match="batch leaf 'id'"):
        ju.accumulate_gradient(lambda w, batch: jax.debug.callback(id, batch["id"]), 1.0, {"id": ids})
    padded = ju.Padded(fitting | {"unread": ids}, np.ones(2, bool))
    assert grad_fn(1.0, padded, KEY).grads == pytest.approx(fitting["id"].mean())
    with jax.enable_x64():
        assert grad_fn(1.0, {"id": ids}, KEY).grads == pytest.approx(ids.mean())


@pytest.mark.parametrize(
    ("stored", "microbatches"), [(KEY, 1), (jax.random.PRNGKey(0), 2), slow(KEY, 2), slow(jax.random.PRNGKey(0), 1)]
)
@pytest.mark.usefixtures("quick_compile")
def test_a_stored_key_must_be_renewed_if_the_loss_draws_from_it(stored, microbatches):
    def run(pick, renew=lambda state, x: None):
        def loss_fn(w, x, key, state):
            jax.random.normal(state["dropout"])  # a draw that nothing uses
            return ju.Loss(w * x * jax.random.bernoulli(pick(state, key), 1.0, x.shape), model_state=renew(state, x))

        grad_fn = jax.jit(ju.mean_grad(loss_fn, microbatches=microbatches))
        return grad_fn(1.0, np.ones(2), KEY, {"dropout": stored, "count": np.uint32(0), "mean": 0.0}).grads

    def counted(state, key):
        return jax.random.fold_in(state["dropout"], state["count"])

    for renew in (lambda state, x: None, lambda state, x: state, lambda state, x: state | {"mean": x.mean()}):
        with pytest.raises(ValueError, match="model_state leaf 'dropout'"):
            run(counted, renew)
    assert run(counted, lambda state, x: state | {"count": state["count"] + 1}) == 1
    assert run(counted, lambda state, x: state | {"dropout": jax.random.split(state["dropout"])[0]}) == 1
    assert run(lambda state, key: key) == 1
    assert run(lambda state, key: jax.random.fold_in(state["dropout"], jax.random.bits(key))) == 1


def test_a_scalar_metric_stands_for_every_value():
    grad_fn = ju.mean_grad(lambda w, x, key: ju.Loss(w * x, x, {"first": x[0], "constant": 7}), microbatches=2)
    metrics = jax.jit(grad_fn)(1.0, np.float32([1, 1, 3, 3]), KEY).metrics
    assert (metrics["first"], metrics["constant"]) == ((2 * 1 + 6 * 3) / 8, 7)


def test_one_microbatch_costs_what_a_hand_written_gradient_does():
    def loss_fn(w, x, key):
        return jnp.tanh(x @ w).sum(-1)

    def cost(fn):
        return jax.jit(fn).lower(jnp.ones((256, 256)), jnp.ones((8, 256))).compile().cost_analysis()

    ours = cost(lambda w, x: ju.mean_grad(loss_fn)(w, x, KEY))
    by_hand = cost(jax.value_and_grad(lambda w, x: loss_fn(w, x, KEY).mean()))
    assert all(ours[name] <= 1.001 * by_hand[name] for name in ("flops", "bytes accessed"))


@pytest.mark.usefixtures("quick_compile")
def test_each_microbatch_has_its_own_key_and_the_state_of_the_one_before():
    def loss_fn(w, x, key, state):
        seen = state["seen"].at[state["calls"]].set(jnp.stack([x.min(), jax.random.uniform(key)]))
        return ju.Loss(w * x, model_state={"calls": state["calls"] + 1, "seen": seen})

    grad_fn = jax.jit(ju.mean_grad(loss_fn, microbatches=4))
    first, x = {"calls": 0, "seen": jnp.zeros((4, 2))}, jnp.arange(5.0)
    state = grad_fn(1.0, x, jax.random.PRNGKey(0), first).model_state
    assert state["calls"] == 4 and state["seen"][:, 0].tolist() == [0, 2, 3, 4]
    assert len(set(state["seen"][:, 1].tolist())) == 4


def test_a_batch_that_is_all_padding_leaves_the_state():
    grad_fn = ju.mean_grad(lambda w, x, key, calls: ju.Loss(w * x, model_state=calls + 1))
    assert grad_fn(1.0, ju.Padded(np.ones(2), np.zeros(2, bool)), KEY, 0).model_state == 0


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_many_half_precision_microbatches_neither_stall_nor_overflow(dtype):
    grad_fn = ju.mean_grad(lambda w, x, key: w * x, microbatches=512)
    found = grad_fn(jnp.ones((), dtype), jnp.full(1024, 256, dtype), KEY)
    assert (found.grads.dtype, found.metrics["loss"].dtype) == (dtype, jnp.float32)
    assert (found.grads, found.metrics["loss"], found.metrics["weight"]) == (256, 256, 1024)


def test_float64_stays_float64():
    with jax.enable_x64():
        found = ju.mean_grad(lambda w, x, key: w * x, microbatches=2)(1.0, np.full(3, 1 + 1e-12), KEY)
        assert found.grads.dtype == found.metrics["loss"].dtype == np.float64 and found.grads > 1


def test_gradient_functions_compose_with_vmap_and_grad():
    grad_fn = ju.mean_grad(lambda w, x, key: w**3 * x, microbatches=2)
    second = jax.jit(jax.vmap(jax.grad(lambda w: grad_fn(w, jnp.arange(3.0), KEY).grads)))(jnp.array([1.0, 2.0]))
    np.testing.assert_allclose(second, [6, 12], rtol=1e-5)


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (lambda v: v.sum(), ValueError, "unreduced"),
        (lambda v: v[:2], ValueError, r"expected shape \(4, ...\), got \(2,\)"),
        (lambda v: (v, {}), TypeError, "return Loss"),
        (lambda v: ju.Loss(v, jnp.ones((4, 1))), ValueError, r"weights .* \(4,\), got \(4, 1\)"),
        (lambda v: ju.Loss(v, -jnp.ones(4)), ValueError, "weights must be at least 0"),
        (lambda v: ju.Loss(v, metrics={"some": v[:1]}), ValueError, "metric 'some' must be a scalar or"),
        (lambda v: ju.Loss(v, metrics={"step": v}), ValueError, "reserved"),
        (lambda v: ju.Loss(v, metrics=[v]), TypeError, "metrics must be a dict"),
        (lambda v: ju.Loss(v, model_state=v), ValueError, "model_state"),
    ],
)
def test_a_bad_loss_is_explained(result, error, message):
    with pytest.raises(error, match=message):
        ju.mean_grad(lambda w, x, key: result(w * x))(1.0, jnp.ones(4), KEY)


def test_an_integer_parameter_is_named():
    with pytest.raises(TypeError, match="params leaf 'count'"):
        ju.mean_grad(lambda p, x, key: x)({"count": jnp.arange(2)}, jnp.ones(4), KEY)


@pytest.mark.parametrize("kind", [None, slow(AxisType.Auto), AxisType.Explicit])
@pytest.mark.usefixtures("quick_compile")
def test_accumulation_traces_once_and_gives_the_whole_batch_s_gradient(kind):
    params, batch = token_problem(8)
    traces = []

    @jax.value_and_grad
    def value_and_grad(params, batch):
        traces.append(len(batch["y"]))
        return token_loss(params, batch, None).values.mean()

    expected = jax.jit(value_and_grad)(params, batch)
    if kind is not None:
        batch = jax.device_put(batch, NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), PartitionSpec("data")))
    found = jax.jit(functools.partial(ju.accumulate_gradient, value_and_grad, accum_steps=2))(params, batch)
    chex.assert_trees_all_close(*jax.device_get((found, expected)), rtol=1e-4, atol=1e-5)
    assert traces == [8, 4]


@pytest.mark.parametrize(
    "dtype", [jnp.float16, jnp.float32, *map(slow, [jnp.float8_e4m3fn, jnp.bfloat16, jnp.float64])]
)
@given(st.integers(0, 1000), st.floats(0, 1), st.floats(0, 1))
def test_clipping_keeps_its_bound(dtype, seed, magnitude, tightness):
    info = jnp.finfo(jnp.float32 if dtype == jnp.float64 else dtype)
    low, high = np.log(100 * float(info.tiny)), np.log(float(info.max))
    values = np.random.default_rng(seed).uniform(-1, 1, 12) * np.exp(low + magnitude * (high - low))
    bound = float(np.exp(low + tightness * (high - low - 1)))
    with jax.enable_x64(dtype == jnp.float64):
        tree = [jnp.asarray(values[:5], dtype), jnp.asarray(values[5:], dtype)]
        results = tree, ju.clip_grads_by_norm(tree, bound), ju.clip_grads(tree, bound)
    assert all(x.dtype == dtype for x in jax.tree.leaves(results))
    given_, by_norm, by_value = (np.concatenate([np.asarray(x, np.float64) for x in r]) for r in results)
    assert np.linalg.norm(by_norm) <= bound * (1 + 1e-5) and abs(by_value).max() <= bound * (1 + 1e-6)
    close = functools.partial(np.allclose, rtol=max(float(info.eps), 1e-5), atol=float(info.tiny) + 1e-7 * bound)
    assert close(by_norm, given_ * min(1, bound / np.linalg.norm(given_)))
    assert close(by_value, given_.clip(-bound, bound))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_clipping_has_a_gradient_at_zero_and_beyond_the_bound(dtype):
    slope = jax.jit(jax.vmap(jax.grad(lambda x: ju.global_l2_clip(x, 5.0)[0].astype(jnp.float32))))
    found = slope(jnp.array([[0, 0], [6, 8]], dtype))
    np.testing.assert_allclose(np.float32(found), [[1, 0], [0.32, -0.24]], rtol=1e-2)


def test_clipping_other_leaves():
    found = ju.clip_grads_by_norm({"count": np.array([3]), "phase": jnp.array([4j]), "frozen": None}, 1)
    chex.assert_trees_all_close(found, {"count": jnp.array([0.6]), "phase": jnp.array([0.8j]), "frozen": None})
    assert found["count"].dtype == jnp.float32 and ju.clip_grads_by_norm({}, 1.0) == {}
    assert ju.clip_grads_by_norm(jnp.full(4, 3e38), 2.0).tolist() == pytest.approx([1] * 4)
    assert ju.clip_grads_by_norm(jnp.ones(2, jnp.float16), np.inf).tolist() == [1, 1]
    with pytest.raises(TypeError, match="grads leaf 'name'"):
        ju.clip_grads({"name": "mlp"}, 1.0)
