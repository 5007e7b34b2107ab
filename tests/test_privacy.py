"""The accountant, the sampler and the noise."""

import math
import re
import socket
import subprocess
import sys

import chex
import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxutils as ju
from jaxutils._privacy import mechanism
from jaxutils._privacy import noise as noises

KEY = jax.random.key(0)
EMPTY = ju.Padded(jnp.ones(8), jnp.zeros(8, bool))


def make_plan(**changes):
    return ju.plan_privacy(**dict(num_examples=200, batch_size=20, steps=50, noise_mult=4.0, delta=1e-5) | changes)


def drawn(plan, steps=range(3)):
    batches = ju.poisson_batches(np.arange(plan.num_examples), plan)
    return [batch.batch[batch.mask].tolist() for batch in map(batches, steps)]


def sum_loss(params, x, key):
    return x * sum(leaf.astype(jnp.float32).sum() for leaf in jax.tree.leaves(params))


@pytest.mark.parametrize(
    ("run", "accountant", "epsilon"),
    [
        ((0.0025, 1.3, 6000, 1e-5), "rdp", 0.7242),  # from TensorFlow Privacy's tests
        ((0.04, 1.5, 2250, 1e-5), "rdp", 7.3291),  # from Opacus's tests
        ((0.04, 1.5, 2250, 1e-5), "pld", 6.777),  # from Opacus's tests of its PRV accountant
    ],
)
def test_published_epsilons(run, accountant, epsilon):
    assert ju.compute_epsilon(*run, accountant=accountant) == pytest.approx(epsilon, rel=3e-3)


def test_full_batches_spend_what_one_gaussian_mechanism_does():
    shift = math.sqrt(16) / 8.0

    def delta(epsilon):
        upper, lower = stats.norm.cdf(np.array([shift, -shift]) / 2 - epsilon / shift)
        return upper - math.exp(epsilon) * lower

    exact = optimize.brentq(lambda epsilon: delta(epsilon) - 1e-6, 0, 20)
    assert exact <= ju.compute_epsilon(1.0, 8.0, 16, 1e-6) <= 1.001 * exact


@pytest.mark.parametrize(
    ("size", "batch_size", "steps", "epsilon"),
    [(60_000, 256, 14_000, 1.0), (500, 500, 1, 0.1), pytest.param(1000, 200, 300, 8.0, marks=pytest.mark.slow)],
)
def test_the_plan_has_the_least_noise_that_meets_its_budget(size, batch_size, steps, epsilon):
    def spent(noise):
        event = dp_accounting.PoissonSampledDpEvent(batch_size / size, dp_accounting.GaussianDpEvent(noise))
        return dp_accounting.pld.PLDAccountant().compose(event, steps).get_epsilon(1e-6)

    plan = ju.plan_privacy(size, batch_size, steps, epsilon=epsilon, delta=1e-6)
    assert plan.epsilon == pytest.approx(spent(plan.noise_mult))
    assert plan.epsilon <= epsilon < spent(plan.noise_mult / 1.01)


@pytest.mark.parametrize(("noise", "delta"), [(1.0, 1e-16), (1e-4, 1e-5)])
def test_rdp_takes_over_where_pld_cannot_be_trusted(noise, delta):
    found = ju.compute_epsilon(0.01, noise, 100, delta)
    assert found == ju.compute_epsilon(0.01, noise, 100, delta, accountant="rdp") < math.inf


@pytest.mark.parametrize(
    ("noise", "steps", "delta"),
    [
        (1107, 10**5, 1e-12),
        (3000, 10**6, 1e-10),
        pytest.param(1000, 10**6, 1e-8, marks=pytest.mark.slow),
        (10, 100, 2e-12),
    ],
)
def test_epsilon_is_an_upper_bound_at_a_tiny_delta_and_never_above_rdp(noise, steps, delta):
    shift = math.sqrt(steps) / noise

    def true_delta(epsilon):
        upper, lower = stats.norm.cdf(np.array([shift, -shift]) / 2 - epsilon / shift)
        return upper - math.exp(epsilon) * lower

    exact = optimize.brentq(lambda epsilon: true_delta(epsilon) - delta, 0, 20)
    rdp = ju.compute_epsilon(1.0, noise, steps, delta, accountant="rdp")
    assert exact <= ju.compute_epsilon(1.0, noise, steps, delta) <= rdp <= 1.1 * exact


@pytest.mark.parametrize("accountant", ["pld", "rdp"])
def test_a_divergence_that_is_lost_in_rounding_is_no_epsilon_of_zero(accountant, caplog):
    assert ju.compute_epsilon(0.5, 1e8, 10**12, 1e-10, accountant=accountant) > 0.02 and not caplog.records


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"epsilon": 1.0}, ValueError, "exactly one"),
        ({"epsilon": 0.0, "noise_mult": None}, ValueError, "epsilon"),
        ({"noise_mult": math.nan}, ValueError, "noise_mult"),
        ({"batch_size": 201}, ValueError, "batch_size must be at most num_examples, 200"),
        ({"steps": 1.5}, TypeError, "steps"),
        ({"delta": 0}, ValueError, "delta"),
        ({"delta": 1}, ValueError, "delta"),
        ({"seed": "secret"}, TypeError, "seed"),
        ({"secure": "no"}, TypeError, "secure"),
    ],
)
def test_a_bad_plan_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        make_plan(**changes)


@pytest.mark.parametrize("secure", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_rows_are_sampled_independently(secure):
    steps, chosen = 4000, np.zeros((4000, 40))
    plan = make_plan(num_examples=40, batch_size=10, steps=steps, noise_mult=0.0, seed=0, secure=secure)
    for step, rows in enumerate(drawn(plan, range(steps))):
        assert len(rows) == len(set(rows))
        chosen[step, rows] = 1
    assert_allclose(chosen.mean(0), 0.25, atol=0.03)
    assert_allclose(np.corrcoef(np.hstack([chosen[1:], chosen[:-1]]).T), np.eye(80), atol=0.07)
    assert chosen.sum(1).var() == pytest.approx(40 * 0.25 * 0.75, rel=0.1)


@pytest.mark.parametrize(("size", "batch_size"), [(1000, 1), (1000, 256), (100_000, 4096), (10, 10)])
def test_batches_come_in_a_few_sizes_that_split_over_devices(size, batch_size):
    plan = make_plan(num_examples=size, batch_size=batch_size, steps=300, noise_mult=0.0, delta=1e-6, seed=0)
    masks = [batch.mask for batch in map(ju.poisson_batches(np.arange(size), plan), range(300))]
    sizes, counts = {len(mask) for mask in masks}, np.array([mask.sum() for mask in masks])
    assert len(sizes) <= 3 and all(n and n % jax.device_count() == 0 for n in sizes)
    assert counts.mean() == pytest.approx(batch_size, abs=0.25 * math.sqrt(batch_size))
    assert (counts.min() == 0) == (batch_size == 1)


@pytest.mark.parametrize(("dtype", "microbatches"), [(jnp.float32, 1), (jnp.bfloat16, 4)])
def test_noise_is_gaussian_added_once_and_independent_across_leaves_and_keys(dtype, microbatches):
    grad_fn = jax.jit(ju.private_grad(sum_loss, make_plan(seed=0), 3.0, microbatches=microbatches))
    params = [jnp.zeros(40_000, dtype)] * 2
    keys = [jax.random.wrap_key_data(np.uint32(words)) for words in ([0, 0], [0, 1], [1, 0])]
    results = [grad_fn(params, EMPTY, key) for key in keys]
    draws = np.stack([leaf for result in results for leaf in result.grads]) / (3.0 * 4.0 / 20)
    assert draws.dtype == np.float32 and results[0].metrics == {}
    assert_allclose(np.cov(draws), np.eye(6), atol=0.03)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 1e-3


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_one_more_example_moves_the_gradient_by_at_most_the_bound(dtype):
    grad_fn = jax.jit(ju.private_grad(lambda w, x, key: (x @ w) ** 2, make_plan(seed=0), 0.5))
    rng = np.random.default_rng(0)
    w, x = jnp.asarray(rng.normal(size=(16, 16)), dtype), jnp.asarray(rng.normal(size=(8, 16)), dtype)
    without = grad_fn(w, ju.Padded(x, np.arange(8) != 3), KEY).grads
    for value, moves in [(1e6, True), (1e30, False), (np.nan, False)]:
        moved = grad_fn(w, ju.Padded(x.at[3].set(value), np.ones(8, bool)), KEY).grads - without
        assert (
            np.linalg.norm(moved) * 20 == pytest.approx(0.5 * moves, abs=0.01) and np.linalg.norm(moved) * 20 <= 0.5005
        )


@pytest.mark.usefixtures("quick_compile")
def test_with_no_noise_and_a_loose_bound_it_is_the_ordinary_gradient():
    def loss_fn(w, x, key, frozen):
        return ju.Loss((x * w - frozen) ** 2, metrics={"size": abs(x)})

    batch = ju.Padded(jnp.arange(24.0).reshape(8, 3) / 10, jnp.arange(8) < 5)
    private = jax.jit(ju.private_grad(loss_fn, make_plan(noise_mult=0.0), 1e3, report_loss=True))(1.0, batch, KEY, 2.0)
    ordinary = jax.jit(ju.mean_grad(loss_fn))(1.0, batch, KEY, 2.0)
    chex.assert_trees_all_close(private, ordinary._replace(grads=ordinary.grads * 5 / 20), rtol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_changes_neither_the_sum_nor_the_noise(kind):
    rng, plan = np.random.default_rng(0), make_plan(seed=0)
    params = {"embed": np.float32(rng.normal(size=(12, 8))), "out": np.float32(rng.normal(size=(8, 8)))}
    batch = ju.poisson_batches(rng.integers(0, 12, (200, 3)), plan)(0)
    grad_fn = jax.jit(ju.private_grad(lambda p, x, key: jnp.sin(p["embed"][x] @ p["out"]), plan, 0.1, microbatches=2))
    sharding = NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), PartitionSpec("data"))
    found = grad_fn(*jax.device_put((params, batch), sharding), KEY)
    chex.assert_trees_all_close(*jax.device_get((found, grad_fn(params, batch, KEY))), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"secure": True}])
def test_every_kind_of_leaf_gets_the_whole_noise_on_the_grid(options):
    def loss_fn(params, x, key):
        return x * sum(leaf.real.sum() for leaf in params)

    with jax.enable_x64():
        params = [jnp.zeros(20_001, jnp.complex64), jnp.zeros(20_001, jnp.float64), jnp.zeros((0, 3)), jnp.float32(0)]
        plan = make_plan(batch_size=1, seed=0, **options)
        found = jax.device_get(ju.private_grad(loss_fn, plan, 0.375)(params, EMPTY, KEY).grads)
    chex.assert_trees_all_equal_shapes_and_dtypes(found, params)
    draws = np.stack([found[0].real, found[0].imag, found[1]])
    assert_allclose(np.cov(draws) / 1.5**2, np.eye(3), atol=0.04)
    assert (draws * 256 % 1 == 0).all() and (draws * 128 % 1 != 0).any()


def test_a_step_draws_each_normal_once_and_those_of_small_leaves_in_one_loop():
    plan, optimizer = make_plan(), optax.sgd(0.1, momentum=0.9)
    step = ju.make_step(ju.private_grad(sum_loss, plan, 1.0), optimizer)
    draw = ju.poisson_batches(np.ones(200, np.float32), plan)(0)
    params = [jnp.zeros((1024, 512)), *(jnp.zeros((3, n)) for n in range(1, 4))]
    text = step.lower(ju.init_state(params, optimizer), draw).compile().as_text()
    assert sum(part.count(" xor(") > 30 for part in text.split("\n\n")) == 2  # the large leaf's, and the stream


def test_a_traced_bound_sets_the_noise_and_its_grid():
    plan = make_plan(batch_size=1, seed=0)
    noise = jax.jit(lambda clip: ju.private_grad(sum_loss, plan, clip)(jnp.zeros(20_000), EMPTY, KEY).grads)
    for clip in (1e-20, 1.0, 1e20):
        values = np.unique(np.float64(noise(clip))) / (4.0 * clip)
        assert 1 / 1024 <= np.diff(values).min() <= 1 / 128 and 3 < values.max() < 6
    assert not noise(0.0).any()


def test_no_leaf_shares_noise_with_another_in_the_stream_or_outside_it():
    def heads(nonce):  # the last two leaves of 1 MiB do not fit into the stream
        shapes = [(2**18 + 1,), (0, 3), (), (2, 4), *[(2**18,)] * 17, (2, 2**18)]
        return jnp.concatenate([x.ravel()[:8] for x in noises.normals(np.arange(8, dtype="u4"), nonce, shapes, False)])

    found = np.concatenate([*map(jax.jit(heads), np.uint32([[0, 0], [0, 1], [1, 0]]))])
    assert len(np.unique(found)) == len(found)


def test_a_leaf_beyond_32_bits_of_entries_repeats_no_noise():
    def corners(nonce):
        large, small = noises._threefry_normals(np.arange(8, dtype=np.uint32), nonce, [(2, 2**16, 2**16), (8,)])
        return jnp.stack([large[0, 0, :8], large[0, 1, :8], large[1, 0, :8], small])

    assert len(np.unique(jax.jit(corners)(np.uint32([0, 0])))) == 32  # only the corners are computed


@pytest.mark.usefixtures("quick_compile")
def test_a_user_is_clipped_as_vmap_of_grad_would():
    def loss_fn(p, tokens, key):
        return ju.Loss(jnp.sin(p["embed"][tokens] @ p["out"]).sum(-1), weights=tokens % 3 + 1.0)

    rng, plan = np.random.default_rng(0), make_plan(num_examples=30, batch_size=6, noise_mult=0.0, seed=0)
    params = {"embed": np.float32(rng.normal(size=(40, 32))), "out": np.float32(rng.normal(size=(32, 32)) / 6)}
    owners = np.repeat(np.arange(30), 1 + np.arange(30) % 4)
    batch = ju.poisson_batches(rng.integers(0, 40, (len(owners), 2)), plan, users=owners, max_rows=3)(0)

    def clipped(rows, mask):
        def mean_loss(p):
            values, weights, *_ = loss_fn(p, rows, None)
            return jnp.average(values, weights=weights * mask[:, None])

        return ju.clip_grads_by_norm(jax.grad(mean_loss)(params), 8.0)

    real = batch.mask.any(1)
    expected = jax.tree.map(lambda g: g.sum(0) / 6, jax.jit(jax.vmap(clipped))(batch.batch[real], batch.mask[real]))
    chex.assert_trees_all_close(ju.private_grad(loss_fn, plan, 8.0)(params, batch, KEY).grads, expected, atol=2e-3)
    assert "materialised" not in str(ju.explain_clipping(loss_fn, params, batch))


@pytest.mark.usefixtures("quick_compile")
def test_half_precision_keeps_the_bound_and_sums_in_float32():
    def loss_fn(table, tokens, key):
        assert table.dtype == jnp.bfloat16
        return table[tokens]

    batch, plan = ju.Padded(np.zeros((1, 4096), int), np.ones(1, bool)), make_plan(batch_size=1, noise_mult=0.0)
    for clip, expected in [(2.0, 1.0), (0.5, 0.5)]:
        grads = ju.private_grad(loss_fn, plan, clip, compute_dtype=jnp.bfloat16)(jnp.ones(2), batch, KEY).grads
        assert grads.dtype == jnp.float32 and grads.tolist() == pytest.approx([expected, 0], rel=1e-3)


@pytest.mark.usefixtures("quick_compile")
def test_the_loss_is_nan_only_if_no_real_example_is_finite():
    grad_fn = ju.private_grad(sum_loss, make_plan(noise_mult=0.0), 1.0, report_loss=True)
    for mask, loss in [([1, 1, 1], 2.0), ([1, 1, 0], math.nan), ([0, 0, 0], 0.0)]:
        found = grad_fn(jnp.float32(1), ju.Padded(np.float32([np.nan, np.inf, 2]), np.array(mask, bool)), KEY)
        assert float(found.metrics["loss"]) == pytest.approx(loss, nan_ok=True) and np.isfinite(found.grads)


@pytest.mark.parametrize(("share", "caught"), [(1.0, False), (0.1, True)])
@pytest.mark.usefixtures("quick_compile")
def test_an_audit_catches_only_a_mechanism_with_too_little_noise(share, caught, monkeypatch):
    """Each canary has a weight of its own, and a gradient far over the bound. A coin says if it is in the data."""
    from jax_privacy.auditing import CanaryScoreAuditor

    inside = np.random.default_rng(0).random(2000) < 0.5
    canaries, optimizer = np.flatnonzero(inside), optax.sgd(1.0)
    plan = ju.plan_privacy(len(canaries), 200, 20, noise_mult=2.2, delta=1e-5, seed=0)
    monkeypatch.setattr(mechanism, "noisy_mean", lambda x, scale, *rest: noises.noisy_mean(x, share * scale, *rest))
    step = ju.make_step(ju.private_grad(lambda w, canary, key: -100 * w[canary], plan, 1.0), optimizer)
    state, _ = ju.fit(step, ju.init_state(jnp.zeros(2000), optimizer), ju.poisson_batches(canaries, plan), 20)
    scores = np.asarray(state.params)
    bound = CanaryScoreAuditor(scores[inside], scores[~inside]).epsilon_clopper_pearson(significance=0.05, delta=1e-5)
    assert bound > 0 and (bound > plan.epsilon) == caught


def test_what_would_break_the_guarantee_is_refused():
    draw = ju.poisson_batches(np.ones(200), plan := make_plan())(0)
    with pytest.raises(ValueError, match="bfloat16"):
        ju.private_grad(sum_loss, plan, 1.0, compute_dtype="float16")
    with pytest.raises(TypeError, match="poisson_batches"):
        ju.private_grad(sum_loss, plan, 1.0)(1.0, jnp.ones(8), KEY)
    with pytest.raises(ValueError, match="model_state"):
        ju.private_grad(lambda w, x, key, s: ju.Loss(w * x, model_state=s + x.sum()), plan, 1.0)(1.0, draw, KEY, 0.0)
    with pytest.raises(ValueError, match="clip"):
        ju.private_grad(sum_loss, plan, math.inf)
    with pytest.raises(TypeError, match="plan_privacy"):
        ju.private_grad(sum_loss, 1.0, plan.noise_mult)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32])
def test_the_classic_helper_follows_its_formula(dtype):
    examples = {"a": jnp.array([[300.0], [0.3], [np.inf]], dtype), "b": jnp.array([400.0, 0.4, 1.0], dtype)}
    found = ju.privatize_grad_hk(examples, jax.random.PRNGKey(0), 1.0, 0.0)
    chex.assert_trees_all_close(found, {"a": np.array([0.6 + 0.3]) / 3, "b": (0.8 + 0.4) / 3}, atol=1e-3)
    chex.assert_trees_all_equal_dtypes(found, examples)


def test_the_classic_helper_s_noise_lies_on_the_grid_and_passes_derivatives():
    def noisy(x):
        return ju.privatize_grad_hk(x, KEY, 1.0, 1.5)

    values = np.asarray(noisy(x := jnp.full((2, 50_000), 1e-4 * np.pi))) * 2
    assert (values * 256 % 1 == 0).all() and values.std() == pytest.approx(1.5, rel=0.02)
    assert_allclose(jax.grad(lambda x: noisy(x).sum())(x), 0.5)


SHARED_PLAN = """
import sys, jax, numpy as np, jaxutils as ju
plan = ju.plan_privacy(1000, 20, 5, noise_mult=0.0, delta=1e-5)  # before the processes meet
address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_enable_compilation_cache", False)  # with it, CPU processes can hang under JAX 0.12.1
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate")
batches = ju.poisson_batches(np.arange(1000), plan)
print("rows", [x.tolist() for step in (0, 1, 0) for x in jax.tree.leaves(batches(step))])
try:
    batches(2 + rank)
except ValueError as error:
    print("rows", ["out of turn" in str(error)])
"""


@pytest.mark.slow
def test_processes_get_the_same_draws_and_one_out_of_turn_is_refused():
    try:
        host = socket.gethostbyname(socket.gethostname())
    except OSError:
        host = ""
    if not host.startswith("127."):
        pytest.skip("Gloo would listen on the host name's address, which is not loopback")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-c", SHARED_PLAN, address]
    processes = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        first, second = (re.findall(r"rows \[.*\]", process.communicate(timeout=300)[0]) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert first == second and first[1] == "rows [True]"
