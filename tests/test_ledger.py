"""What `fit` records of private runs, what it refuses, and what `privacy_report` makes of it."""

import dataclasses
import functools
import gc
import importlib.metadata
import json
import pickle
import shutil
import weakref
from pathlib import Path
from types import SimpleNamespace

import dp_accounting as dp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxutils as ju

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.usefixtures("quick_compile")]

DATA, SGD = np.random.default_rng(0).normal(size=(100, 2)).astype(np.float32), optax.sgd(1.0)
USERS = {"users": np.arange(200) // 2, "max_rows": 2}
FIXTURES = Path(__file__).parent / "data"


def loss_fn(w, x, key):
    return x @ w


def make_plan(steps=10, noise_mult=5.0, batch_size=1, **options):
    return ju.plan_privacy(100, batch_size, steps, noise_mult=noise_mult, **{"delta": 1e-5} | options)


def private_step(plan):
    return ju.make_step(ju.private_grad(loss_fn, plan, 1.0), SGD)


def train(plan, steps=None, step=None, batches=None, state=None, **options):
    state = ju.init_state(jnp.zeros(2), SGD) if state is None else state
    batches = batches or ju.poisson_batches(DATA, plan)
    return ju.fit(step or private_step(plan), state, batches, steps or plan.steps, **options)[0]


ORDINARY = ju.make_step(ju.mean_grad(loss_fn), SGD)


def train_ordinary(steps, **options):
    return train(None, steps, ORDINARY, ju.shuffled_batches(DATA, 8), **options)


def in_python(step, calls=None):
    @functools.wraps(step)
    def plain(state, batch):
        (calls if calls is not None else []).append(state.step)
        return step(state, batch)

    return plain


def lose_checkpoint(folder, step):
    shutil.rmtree(folder / "checkpoints" / f"step_{step:08d}")


@pytest.fixture(scope="module")
def shared():
    """A plan and its step, compiled once. It is seeded, so that it may be run again."""
    plan = make_plan(seed=0)
    return plan, private_step(plan)


@pytest.fixture
def folder(shared, tmp_path):
    """Six steps of the shared plan, saved at 3 and 6."""
    train(shared[0], 6, shared[1], run_dir=tmp_path / "run", checkpoint_every=3)
    return tmp_path / "run"


@pytest.mark.parametrize("wrap", [lambda step: step, lambda step: jax.jit(lambda *args: step(*args)), in_python])
def test_the_plan_is_found_in_a_step_that_was_compiled_earlier(shared, wrap, tmp_path):
    plan, step = shared[0], wrap(shared[1])
    step(ju.init_state(jnp.zeros(2), SGD), ju.poisson_batches(DATA, plan)(0))
    for steps in (4, 7, 7):
        train(plan, steps, step, run_dir=tmp_path)
        assert ju.privacy_report(tmp_path).steps == steps
    with pytest.raises(ValueError, match="needs 4 more of the plan's 10 steps.*3 left"):
        train(plan, 11, step, run_dir=tmp_path)
    with pytest.raises(ValueError, match="batch_size=50.*batch_size=1"):
        train(plan, 2, step, ju.poisson_batches(DATA, make_plan(batch_size=50, noise_mult=0.0)))
    assert ju.privacy_report(tmp_path).steps == 7


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_plan_is_found_on_a_mesh(shared, kind, tmp_path):
    step = shared[1] if kind == AxisType.Explicit else in_python(shared[1])
    train(shared[0], 3, step, run_dir=tmp_path, mesh=jax.make_mesh((4,), ("data",), (kind,)))
    assert ju.privacy_report(tmp_path).steps == 3


def test_an_ordinary_step_is_run_and_traced_no_more_than_it_would_be(shared):
    traces, calls = [], []
    compiled = jax.jit(lambda *args: traces.append(1) or ORDINARY(*args))
    for step in (compiled, compiled):
        train(None, 2, step, lambda i: DATA[:8])
    train(None, 3, in_python(ORDINARY, calls), lambda i: DATA[:8])
    assert (traces, calls) == ([1], [0, 1, 2])


def test_steps_are_written_down_and_saved_before_they_are_shown_without_timing(shared, tmp_path):
    def on_log(state):
        seen.append((ju.privacy_report(tmp_path).steps, ju.Checkpoints(tmp_path / "checkpoints").steps()[-1]))

    seen, written = [], []
    writer = SimpleNamespace(write_scalars=lambda step, scalars: written.extend(scalars))
    train(shared[0], 6, shared[1], run_dir=tmp_path, log_every=2, on_log=on_log, writer=writer, background=True)
    assert seen == [(2, 2), (4, 4), (6, 6)] and not written
    assert not any(b"second" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_an_error_releases_the_steps_before_it(shared, tmp_path):
    batches = ju.poisson_batches(DATA, shared[0])
    with pytest.raises(ZeroDivisionError):
        train(shared[0], 9, shared[1], lambda i: batches(i) if i < 5 else 1 / 0, run_dir=tmp_path)
    assert ju.privacy_report(tmp_path).steps == 5


def test_lost_steps_shorten_a_real_run_and_copies_count_once(tmp_path):
    folder, plan = tmp_path / "run", make_plan()
    step = private_step(plan)
    train(plan, 6, step, run_dir=folder, checkpoint_every=3)
    shutil.copytree(folder, tmp_path / "copy")
    lose_checkpoint(folder, 6)
    for again in (plan, make_plan()):
        with pytest.warns(UserWarning, match="ends at step 7"):
            assert train(again, 10, step if again is plan else None, run_dir=folder).step == 7
        assert ju.privacy_report(folder, tmp_path / "copy", folder).epsilon == plan.epsilon
    assert ju.load_history(folder)[-1]["step"] == 7 and "same noise" not in statement(folder)
    with pytest.raises(ValueError, match="0 left"):  # the new plan has taken the folder's steps over
        train(again, 1)


def test_a_seeded_run_takes_lost_steps_again(shared, folder):
    lose_checkpoint(folder, 6)
    assert train(shared[0], 10, shared[1], run_dir=folder).step == 10 == ju.privacy_report(folder).steps


def test_a_run_that_may_stop_early_counts_its_whole_plan_once(tmp_path):
    options = dict(step=private_step(plan := make_plan()), run_dir=tmp_path, log_every=1)
    for stop in (2, 4):
        assert train(plan, 8, stop_when=lambda rows, stop=stop: len(rows) >= stop, **options).step == stop
        assert ju.privacy_report(tmp_path).steps == 10
    lose_checkpoint(tmp_path, 4)
    assert train(plan, 6, **options).step == 6 and ju.privacy_report(tmp_path).steps == 10


@pytest.mark.parametrize("wrap", [lambda step: step, in_python])
@pytest.mark.parametrize(("changes", "steps"), [({"noise_mult": 6.0}, 8), ({"batch_size": 2}, 6)])
def test_a_resume_under_other_numbers_changes_nothing(folder, wrap, changes, steps):
    before, plan = (folder / "ledger.json").read_bytes(), make_plan(**changes)
    with pytest.raises(ValueError, match=f"{next(iter(changes))} was .*after="):
        train(plan, steps, wrap(private_step(plan)), run_dir=folder)
    assert (folder / "ledger.json").read_bytes() == before


@pytest.mark.parametrize("wrap", [lambda step: step, in_python])
def test_ordinary_steps_do_not_pass_for_private_ones(shared, wrap, tmp_path):
    plan, step = shared[0], wrap(shared[1])
    train_ordinary(4, run_dir=tmp_path)
    with pytest.raises(ValueError, match="not private"):
        train(plan, 4, step, run_dir=tmp_path)
    with pytest.warns(UserWarning, match="No plan covers the steps from 0 to 4"):
        train(plan, 6, step, run_dir=tmp_path)
    with pytest.raises(ValueError, match="no plan covers"):
        ju.privacy_report(tmp_path)


def test_an_ordinary_run_is_refused_in_a_private_run_s_folder(shared, folder):
    train_ordinary(6, run_dir=folder)  # only reads the result
    for batches in (ju.shuffled_batches(DATA, 8), ju.poisson_batches(DATA, shared[0])):
        with pytest.raises(ValueError, match="holds a private run"):
            train(None, 7, ORDINARY, batches, run_dir=folder)
    assert ju.privacy_report(folder).steps == 6


@pytest.mark.parametrize("ordinary_steps", [range(2), range(3, 4)])
def test_a_run_that_is_private_only_at_times_gets_no_report(shared, ordinary_steps, tmp_path):
    def step(state, batch):
        return (shared[1] if isinstance(batch, ju.Padded) else ORDINARY)(state, batch)

    batches = ju.poisson_batches(DATA, shared[0])
    with pytest.warns(UserWarning, match="No plan covers"):
        train(shared[0], 5, step, lambda i: DATA[:8] if i in ordinary_steps else batches(i), run_dir=tmp_path)
    with pytest.raises(ValueError, match=f"no plan covers, from step {ordinary_steps[0]}"):
        ju.privacy_report(tmp_path)


def test_a_plan_is_followed_across_calls(tmp_path):
    step = private_step(plan := make_plan())
    train(plan, 7, step, state=train(plan, 4, step), run_dir=tmp_path)
    assert (ju.privacy_report(tmp_path).steps, ju.privacy_report(tmp_path, plan).steps) == (7, 10)


def test_a_warm_start_on_the_same_plan_counts_the_steps_that_it_came_from(tmp_path):
    step = private_step(plan := make_plan())
    first = train(plan, 4, step, run_dir=tmp_path / "head")
    train(plan, 3, step, state=ju.init_state(first.params, SGD), run_dir=tmp_path / "all")
    assert ju.privacy_report(tmp_path / "all").steps == 7 == ju.privacy_report(*tmp_path.iterdir()).steps
    train(plan, 6, step, run_dir=tmp_path / "all")
    assert ju.privacy_report(tmp_path / "all").epsilon == plan.epsilon


def test_a_resume_that_stops_before_its_first_step_counts_its_whole_plan(shared, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    train(shared[0], 10, shared[1], run_dir=folder, stop_when=lambda rows: True)
    assert ju.privacy_report(folder).steps == 10 == ju.privacy_report(folder, copy).steps
    with ju.Run(ju.init_state(jnp.zeros(2), SGD), 10, run_dir=copy) as run:
        next(iter(run))  # and then a break
    assert (run.step, ju.privacy_report(copy).steps) == (6, 10)


def test_a_seeded_sample_gives_no_guarantee(shared, tmp_path):
    train(make_plan(noise_mult=0.0), 2, batches=ju.poisson_batches(DATA, shared[0]), run_dir=tmp_path)
    assert "a plan is seeded" in statement(tmp_path)


def statement(*sources):
    return " ".join(str(ju.privacy_report(*sources)).split())


@pytest.mark.parametrize("wrap", [lambda step: step, in_python])
def test_an_ordinary_run_that_stopped_early_is_not_handed_back(shared, wrap, tmp_path):
    plan, step, options = shared[0], wrap(shared[1]), dict(log_every=2, stop_when=lambda rows: True)
    assert train_ordinary(10, run_dir=tmp_path / "ordinary", **options).step == 2
    with pytest.raises(ValueError, match="not private"):
        train(plan, 10, step, run_dir=tmp_path / "ordinary", **options)
    for _ in range(2):
        assert train(plan, 10, step, run_dir=tmp_path / "private", **options).step == 2
        assert ju.privacy_report(tmp_path / "private").steps == 10


def test_a_plan_that_a_resumed_script_makes_again_counts_once(tmp_path):
    def script(steps, earlier):
        train(make_plan(after=ju.privacy_report(*(make_plan() for _ in range(earlier)))), steps, run_dir=tmp_path)
        return ju.privacy_report(tmp_path).steps

    assert [script(2, 1), script(2, 1), script(2, 2)] == [12, 12, 22]


def test_steps_that_the_ledger_lacks_are_not_taken_on_trust(shared, folder):
    (folder / "ledger.json").unlink()
    with pytest.raises(ValueError, match="no ledger.json"):
        ju.privacy_report(folder)
    for steps in (8, 9):
        with pytest.warns(UserWarning, match="No plan covers"):
            assert train(shared[0], steps, shared[1], run_dir=folder).step == steps
        with pytest.raises(ValueError, match="no plan covers, from step 0"):
            ju.privacy_report(folder)


def test_a_ledger_that_is_older_than_the_history_is_noticed(shared, folder):
    old = (folder / "ledger.json").read_bytes()
    train(shared[0], 8, shared[1], run_dir=folder)
    (folder / "ledger.json").write_bytes(old)
    lose_checkpoint(folder, 8)  # its row still shows it
    with pytest.raises(ValueError, match="no plan covers, from step 6"):
        ju.privacy_report(folder)


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_a_damaged_ledger_is_named_and_kept(shared, folder, stride):
    good = (folder / "ledger.json").read_bytes()
    flipped = [good[:i] + bytes([good[i] ^ 1]) + good[i + 1 :] for i in range(0, len(good), stride)]
    for bad in [b"", b"[]", b"null", b"\xff", b"[" * 100_000, good[:-9], *flipped]:
        (folder / "ledger.json").write_bytes(bad)
        with pytest.raises(ValueError, match="ledger.json"):
            ju.privacy_report(folder)
    with pytest.raises(ValueError, match="ledger.json is damaged"):
        train(shared[0], 8, shared[1], run_dir=folder)
    assert (folder / "ledger.json").read_bytes() == bad


def test_the_ledger_depends_on_neither_the_data_nor_the_secret(tmp_path):
    def ledger(name, data, seed):
        plan = make_plan(seed=seed)
        train(plan, batches=ju.poisson_batches(data, plan), run_dir=tmp_path / name)
        (segment,) = json.loads((tmp_path / name / "ledger.json").read_text())["segments"]
        return (segment.pop("id"), segment["terms"].pop("plan")), segment

    (ids, first), (other_ids, second) = ledger("a", DATA, 1), ledger("b", 2 * DATA, 2)
    assert first == second and len({*ids, *other_ids}) == 4


def test_rows_and_users_do_not_add_up(folder, tmp_path):
    def by_user(plan, name):
        train(plan, 8, batches=ju.poisson_batches(np.tile(DATA, (2, 1)), plan, **USERS), run_dir=tmp_path / name)

    by_user(plan := make_plan(), "users")
    assert "one user" in str(ju.privacy_report(tmp_path / "users"))
    for attempt in (
        lambda: ju.privacy_report(folder, tmp_path / "users"),
        lambda: ju.privacy_report(folder, plan),
        lambda: by_user(make_plan(after=ju.privacy_report(folder)), "after"),
        lambda: by_user(make_plan(), "run"),
    ):
        with pytest.raises(ValueError, match="rows and another users"):
            attempt()


@pytest.mark.parametrize("share", [1.05, pytest.param(2.0, marks=pytest.mark.slow)])
def test_a_plan_that_follows_has_the_least_noise_for_the_total(share):
    def spent(noise):
        accountant = dp.pld.PLDAccountant()
        for rate, noise_mult, steps in [(0.2, 5.0, 10), (0.1, noise, 20)]:
            accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise_mult)), steps)
        return accountant.get_epsilon(1e-5)

    first = make_plan(batch_size=20)
    plan = make_plan(20, None, 10, epsilon=share * first.epsilon, after=ju.privacy_report(first))
    assert plan.epsilon == pytest.approx(spent(plan.noise_mult)) and plan.spent(0) == first.epsilon
    assert plan.epsilon <= share * first.epsilon < spent(plan.noise_mult / 1.01)
    assert ju.privacy_report(plan, first, plan).steps == 30


def test_a_copy_of_a_plan_keeps_what_it_came_after():
    plan = make_plan(after=ju.privacy_report(make_plan(delta=1e-7)), secure=True)
    for twin in (dataclasses.replace(plan), pickle.loads(pickle.dumps(plan))):
        assert (twin.epsilon, twin.secure, twin.after) == (plan.epsilon, True, plan.after)
        report = ju.privacy_report(plan, twin)
        assert (report.steps, report.delta) == (30, 1e-7)
    assert list(dataclasses.asdict(plan)) == ["num_examples", "batch_size", "steps", "noise_mult", "delta", "epsilon"]


def test_a_plan_does_not_outlive_its_use():
    train(plan := make_plan(1, 0.0))
    plan = weakref.ref(plan)
    for _ in range(4):  # each pass frees what one of JAX's weak caches held
        gc.collect()
    assert plan() is None


def test_bad_sources_are_refused(tmp_path):
    spent = make_plan(noise_mult=None, batch_size=20, epsilon=0.5)
    for error, message, attempt in [
        (ValueError, "at least one", ju.privacy_report),
        (TypeError, "source", lambda: ju.privacy_report(3)),
        (FileNotFoundError, "missing", lambda: ju.privacy_report(tmp_path / "missing")),
        (ValueError, "delta", lambda: ju.privacy_report(spent, delta=1)),
        (TypeError, "after=privacy_report", lambda: make_plan(after=spent)),
        (ValueError, "used up", lambda: make_plan(noise_mult=None, epsilon=0.5, after=ju.privacy_report(spent))),
    ]:
        with pytest.raises(error, match=message):
            attempt()


def test_a_run_at_a_url_has_a_report(shared, tmp_path):
    for steps in (3, 5):
        train(shared[0], steps, shared[1], run_dir=f"memory://{tmp_path.name}/run")
    assert ju.privacy_report(f"memory://{tmp_path.name}/run").steps == 5


@pytest.mark.parametrize(("name", "steps"), [("ledger_v2", 23), ("ledger_v3", 20)])
def test_stored_ledgers_keep_opening(name, steps):
    report = ju.privacy_report(FIXTURES / name)
    assert (report.steps, report.delta) == (steps, 1e-5) and "one row" in str(report)


def test_a_private_run_of_version_2_gives_the_report_that_it_gave_and_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "private_run_0.2", tmp_path / "run")
    gave = (FIXTURES / "private_run_0.2.report.txt").read_text(encoding="utf-8")
    assert statement(folder) == " ".join(gave.replace("0.6.0", importlib.metadata.version("dp-accounting")).split())
    with pytest.warns(UserWarning, match="ends at step 8"):  # it had taken two steps twice
        assert train(make_plan(), run_dir=folder).step == 8
    assert ju.privacy_report(folder).steps == 10 and "same noise" in statement(folder)


def test_a_report_as_plain_values(folder):
    report = ju.privacy_report(make_plan(secure=True))
    card = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert isinstance(report, ju.PrivacyReport) and (card["epsilon"], card["steps"]) == (report.epsilon, 10)
    assert card["runs"] == [dict(num_examples=100, batch_size=1, noise_mult=5.0, secure=True, bands=1, steps=10)]
    assert ju.privacy_report(make_plan(noise_mult=0.0)).to_dict()["epsilon"] is None
