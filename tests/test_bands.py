"""Correlated noise: its strategy and accounting beside jax_privacy, the noise that a run adds, and its past."""

import subprocess
import sys

import chex
import cloudpickle
import dp_accounting as dp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jax_privacy.experimental import accounting
from jax_privacy.matrix_factorization import toeplitz

import jaxutils as ju
from jaxutils._privacy.bands import coefficients
from jaxutils._privacy.draws import budget_of

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.filterwarnings("error::UserWarning")]

KEY, SGD, ZEROS, SIZE = jax.random.key(0), optax.sgd(1.0), np.zeros(24, np.float32), 20_000


def make_plan(steps=8, **options):
    return ju.plan_privacy(24, 1, steps, **{"noise_mult": 8.0, "delta": 1e-5, "bands": 3} | options)


def noise_only(w, x, key):
    return 0 * x * w.real.sum()


def job(plan, params=None):
    "A step that adds its noise to the parameters, in units of its deviation; a state; the batches."
    state = ju.init_state(jnp.zeros(SIZE) if params is None else params, SGD, KEY)
    return ju.make_step(ju.private_grad(noise_only, plan, 1 / 8), SGD), state, ju.poisson_batches(ZEROS, plan)


def assert_banded(sums, plan):
    "Undoing the filter must give independent standard normals."
    noise = np.diff(np.reshape(sums, (len(sums), -1)), axis=0, prepend=0)
    strategy = sum(c * np.eye(len(noise), k=-k) for k, c in enumerate(coefficients(plan.steps, plan.bands)[0]))
    np.testing.assert_allclose(np.cov(strategy @ noise), np.eye(len(noise)), atol=0.06)


@pytest.mark.parametrize(("steps", "bands"), [pytest.param(1000, 16, marks=pytest.mark.slow), (6, 6)])
def test_the_strategy_is_as_good_as_jax_privacy_s(steps, bands):
    ours, error = coefficients(steps, bands)
    with jax.enable_x64():
        theirs = toeplitz.optimize_banded_toeplitz(steps, bands)
        errors = [toeplitz.per_query_error(strategy_coef=jnp.asarray(c), n=steps).mean() ** 0.5 for c in (ours, theirs)]
        assert error == pytest.approx(float(errors[0])) and error <= 1.0001 * errors[1] * jnp.linalg.norm(theirs)
    assert np.linalg.norm(ours) == pytest.approx(1)


def test_the_accounting_is_jax_privacy_s():
    event = accounting.amplified_bandmf_event(8.0, 8, num_bands=3, sampling_prob=3 / 24)
    assert make_plan().epsilon == pytest.approx(dp.pld.PLDAccountant().compose(event).get_epsilon(1e-5))
    assert [make_plan().spent(steps) > make_plan().spent(steps - 1) for steps in (3, 4, 5)] == [False, True, False]


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"bands": 25}, ValueError),
        ({"bands": 0}, ValueError),
        ({"bands": "auto"}, ValueError),
        ({"bands": "x"}, TypeError),
    ],
)
def test_bad_bands_are_refused(changes, error):
    with pytest.raises(error, match="bands"):
        make_plan(**changes)


def test_auto_counts_what_the_plan_comes_after():
    first = ju.privacy_report(make_plan())
    plan = make_plan(2, noise_mult=None, epsilon=0.12, bands="auto", after=first)
    assert 0.119 < plan.epsilon <= 0.12 and ju.privacy_report(plan).epsilon == plan.epsilon and 1 <= plan.bands <= 2


@pytest.mark.parametrize("secure", [False, True])
def test_users_keep_to_their_groups_in_all_of_a_plan_s_batches(secure):
    plan = ju.plan_privacy(900, 300, 6, noise_mult=9.0, delta=1e-5, bands=3, secure=secure)
    owners = np.arange(1800) // 2
    first, second = (ju.poisson_batches(owners, plan, users=owners, max_rows=2) for _ in range(2))
    groups = [set(rows[mask].tolist()) for rows, mask in [*map(first, range(3)), *map(second, range(3, 6))]]
    assert groups[:3] == groups[3:] and sorted(user for group in groups[:3] for user in group) == list(range(900))


FORKED = """
import multiprocessing, jax, numpy as np, jaxutils as ju
jax.device_count = lambda: 1  # so that no worker starts a backend
batches = ju.poisson_batches(np.arange(90), ju.plan_privacy(90, 30, 3, noise_mult=0.0, delta=1e-5, bands=3))
def rows(step):
    return batches(step).batch[batches(step).mask].tolist()
with multiprocessing.get_context("fork").Pool(3, maxtasksperchild=1) as workers:
    assert sorted(sum(workers.map(rows, range(3), 1), [])) == list(range(90))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot fork")
def test_forked_workers_share_their_groups():
    subprocess.run([sys.executable, "-c", FORKED], check=True, timeout=120)


def test_fit_and_rounds_carry_one_noise_on_and_store_none_of_it(tmp_path):
    step, state, batches = job(plan := make_plan())
    sums, options = [], dict(log_every=1, on_log=lambda state: sums.append(np.array(state.params)))
    state, _ = ju.fit(step, state, batches, 2, **options)
    state, _ = ju.federated_round(state, [ju.Client(step, batches, KEY, step=2)], 1)
    sums.append(np.array(state.params))
    with ju.Run(state, 5, **options) as run:
        for i in run:
            run.apply(lambda state, draw: step(state, jax.tree.map(halve_floats, draw)), batches(i))
    assert np.array(budget_of(plan).past.noise[0][0]).tobytes()[:64] not in cloudpickle.dumps((plan, step, batches))
    ju.fit(step, run.state, batches, 8, run_dir=tmp_path, keep=1, **options)
    assert_banded(sums, plan)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1.9 * 4 * SIZE and not budget_of(plan).past.noise
    report = ju.privacy_report(tmp_path)
    assert report.epsilon == plan.epsilon and report.to_dict()["runs"][0]["bands"] == 3 and "3 bands" in str(report)


def halve_floats(x):
    return x / 2 if x.dtype == np.float32 else x


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_past_noise_is_sharded_like_the_parameters(kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    sharding, sums = NamedSharding(mesh, PartitionSpec(None, "data")), []
    params = jax.device_put(jnp.zeros((2, SIZE // 2), jnp.complex64), sharding)
    ju.fit(
        *job(plan := make_plan(), params), 4, mesh=mesh, log_every=1, on_log=lambda s: sums.append(np.array(s.params))
    )
    assert_banded(np.array(sums).view(np.float32), plan)
    past = jax.tree.leaves(budget_of(plan).past.noise)
    assert len(past) == 2 * 2 and all(x.sharding.is_equivalent_to(sharding, 2) for x in past)


@pytest.mark.slow
def test_secure_noise_for_whole_clients():
    plan, sums = make_plan(secure=True), []
    step = ju.make_step(ju.federated_grad(noise_only, SGD, plan=plan, clip=1 / 8), SGD)
    batches = ju.poisson_batches(ZEROS, plan, users=np.arange(24), max_rows=1)
    ju.fit(step, job(plan)[1], batches, 5, log_every=1, on_log=lambda state: sums.append(np.array(state.params)))
    assert_banded(sums, plan)


def test_a_draw_out_of_turn_or_elsewhere_is_refused():
    step, state, batches = job(make_plan())
    with pytest.raises(ValueError, match="only fit"):
        step(state, batches(0))
    with pytest.raises(ValueError, match="another"):
        ju.fit(step, state, cloudpickle.loads(cloudpickle.dumps(batches)), 1)
    with pytest.raises(ValueError, match="step 3 is out of turn"):
        ju.fit(step, state, lambda i: batches(3 * i), 2)
    with pytest.raises(ValueError, match="step 0 is out of turn"):
        ju.fit(step, state, batches, 2)


def test_a_step_may_move_its_draw_s_noise_and_not_change_it():
    step, state, batches = job(make_plan(), jnp.zeros((2, 2, 2)))

    def after(change):
        return lambda state, draw: step(state, jax.tree.map(lambda x: change(x) if x.ndim == 3 else x, draw))

    for change in (jnp.flip, lambda x: x / 255, lambda x: jax.lax.cond(True, jnp.flip, jnp.copy, x)):
        with pytest.raises(ValueError, match="changes the key or the noise"):
            ju.fit(after(change), state, batches, 2)
    assert ju.fit(after(lambda x: jax.device_put(x.copy())), state, batches, 2)[0].step == 2


def test_a_resume_counts_the_unfinished_cycle_whole(tmp_path):
    ju.fit(*job(make_plan()), 4, run_dir=tmp_path)
    with pytest.raises(ValueError, match="bands was 3"):
        ju.fit(*job(make_plan(bands=2)), 8, run_dir=tmp_path)
    with pytest.warns(UserWarning, match="cycle.*ends at step 7"):
        state, _ = ju.fit(*job(plan := make_plan()), 8, run_dir=tmp_path)
    assert state.step == 7 and ju.privacy_report(tmp_path).epsilon == plan.epsilon


def test_a_seeded_run_resumes_bit_for_bit(tmp_path):
    parts = job(make_plan(seed=0))
    straight, _ = ju.fit(*parts, 8)
    ju.fit(*parts, 4, run_dir=tmp_path)
    chex.assert_trees_all_equal(ju.fit(*parts, 8, run_dir=tmp_path)[0].params, straight.params)
