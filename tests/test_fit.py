"""The loop on one device: its history, its run folder, and the steps and batches that it accepts."""

import argparse
import dataclasses
import functools
import itertools
import json
import math
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from line_fitting import BATCHES, DATA, OPTIMIZER, STEP, compilations, failing_at, first_state, logged, loss_fn, untimed

import jaxutils as ju
from jaxutils._privacy.ledger import Ledger
from jaxutils._run.calls import Calls
from jaxutils._run.history import _read
from jaxutils._run.placement import Splitter

pytestmark = pytest.mark.usefixtures("unsynced")


def run(steps, batches=BATCHES, **options):
    return ju.fit(STEP, first_state(), batches, steps, **options)


def counting(state, batch):
    "A step in plain Python, whose batch is its metrics."
    return state._replace(step=state.step + 1), batch


def test_fit_is_the_plain_loop():
    state, each = first_state(), []
    for i in range(7):
        state, metrics = STEP(state, BATCHES(i))
        each.append(jax.device_get(metrics))
    found, history = run(7, log_every=4)
    chex.assert_trees_all_equal(found, state)
    assert [list(row) for row in history] == [["step", "distance", "loss", "steps_per_second"]] * 2
    for row, part in zip(history, (each[:4], each[4:]), strict=True):
        assert row["loss"] == pytest.approx(np.average([m["loss"] for m in part], weights=[m["weight"] for m in part]))


@settings(max_examples=10)
@given(st.sets(st.integers(0, 11), min_size=1, max_size=3), st.integers(1, 7), st.integers(1, 7), st.booleans())
def test_a_resume_from_any_step_changes_nothing(breaks, log_every, checkpoint_every, listed):
    expected, rows = run(12, log_every=log_every)
    with tempfile.TemporaryDirectory() as folder:
        options = dict(run_dir=folder, log_every=log_every, checkpoint_every=checkpoint_every)
        for at in sorted(breaks):
            with pytest.raises(OSError, match="no more data"):
                run(12, failing_at(at), **options)
        found, history = run(12, map(BATCHES, itertools.count()) if listed else BATCHES, **options)
        chex.assert_trees_all_equal(found, expected)
        assert untimed(history) == untimed(rows) and logged(folder) == history


def test_a_finished_run_is_returned_or_extended(tmp_path):
    state, history = run(7, run_dir=tmp_path, log_every=5)
    again, same = run(7, [], run_dir=tmp_path, log_every=5)
    chex.assert_trees_all_equal(again, state)
    longer, extended = run(12, run_dir=tmp_path, log_every=5)
    chex.assert_trees_all_equal(longer, run(12)[0])
    assert same == history == extended[:2] and [row["step"] for row in logged(tmp_path)] == [5, 7, 10, 12]
    with pytest.raises(ValueError, match="step 12, past steps=9"):
        run(9, run_dir=tmp_path)
    with pytest.raises(ValueError, match="state is at step 12, past steps=9"):
        ju.fit(STEP, longer, BATCHES, 9)
    assert logged(tmp_path) == extended


def test_a_run_that_ends_at_its_checkpoint_gets_its_last_row_once(tmp_path):
    with pytest.raises(OSError):
        run(12, failing_at(7), run_dir=tmp_path, log_every=5)
    for steps in (7, 7):
        assert untimed(run(steps, run_dir=tmp_path, log_every=5)[1]) == untimed(run(7, log_every=5)[1])


def test_no_steps_give_no_rows(tmp_path):
    state, history = run(0, run_dir=tmp_path)
    assert (int(state.step), history, ju.Checkpoints(tmp_path / "checkpoints").steps()) == (0, [], [0])


@pytest.mark.parametrize("tail", [b'{"step": 8, "lo', b"\0\0\0\0", b'{"step": 8, "steps_per_second": 1}\n'])
@pytest.mark.filterwarnings("error::UserWarning")
def test_what_a_kill_left_in_the_log_is_dropped(tmp_path, tail):
    run(6, run_dir=tmp_path, log_every=2)
    with open(tmp_path / "metrics.jsonl", "ab") as file:
        file.write(tail)
    run(10, run_dir=tmp_path, log_every=2)
    assert untimed(logged(tmp_path)) == untimed(run(10, log_every=2)[1])


def test_a_damaged_checkpoint_costs_only_its_steps(tmp_path):
    options = dict(run_dir=tmp_path, log_every=3, checkpoint_every=4)
    run(8, **options)
    newest = max((tmp_path / "checkpoints").rglob("*.safetensors"))
    newest.write_bytes(newest.read_bytes()[:-9])
    with pytest.warns(UserWarning):
        found, history = run(12, **options)
    expected, rows = run(12, log_every=3)
    chex.assert_trees_all_equal(found, expected)
    assert untimed(history) == untimed(logged(tmp_path)) == untimed(rows)


def test_another_model_does_not_overwrite_a_run(tmp_path):
    _, history = run(4, run_dir=tmp_path)
    with pytest.raises(ValueError, match="params.w"):
        ju.fit(STEP, first_state(w=jnp.zeros(3)), BATCHES, 8, run_dir=tmp_path)
    assert run(4, run_dir=tmp_path)[1] == history


def test_the_first_release_s_run_folder_resumes(tmp_path):
    "tests/data/run_0.1 was cut at step 7, between two rows. Never write it again."
    folder = shutil.copytree(Path(__file__).parent / "data" / "run_0.1", tmp_path / "run")
    found, history = run(12, failing_at(6), run_dir=folder, log_every=5, config={"rate": 0.1})
    expected, rows = run(12, log_every=5)
    chex.assert_trees_all_close((found.params, found.opt_state), (expected.params, expected.opt_state), atol=1e-5)
    chex.assert_trees_all_close(untimed(history), untimed(rows), rtol=1e-4)


def test_the_log_is_strict_json_and_reads_back(tmp_path):
    extra = {"perplexity": jnp.inf, "gap": np.float32("nan"), "sample": "naïve\ntext", "counts": jnp.arange(2)}
    run(2, run_dir=tmp_path, on_log=lambda state: extra)
    json.loads((tmp_path / "metrics.jsonl").read_text(), parse_constant=pytest.fail)
    [row] = run(2, run_dir=tmp_path)[1]
    assert math.isnan(row["gap"])
    assert (row["perplexity"], row["sample"], row["counts"]) == (math.inf, "naïve\ntext", [0, 1])


@dataclasses.dataclass
class Settings:
    rate: float
    widths: tuple = (8, 1)
    data: Path = Path("data")


class Parsed(ju.BaseParser):
    rate: float
    widths: tuple[int, int] = (8, 1)
    data: Path = Path("data")


def with_objects(**fields):
    return {"adam": fields, "act": jax.nn.relu, "fn": lambda: 0, "thing": object(), "cap": math.nan, 3: {1, 2}}


@pytest.mark.parametrize("make", [dict, Settings, Parsed, argparse.Namespace, with_objects])
def test_a_config_must_be_repeated(tmp_path, monkeypatch, make):
    for job in ("1", "2"):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        run(int(job), run_dir=tmp_path, config=make(rate=0.1))
    recorded = (tmp_path / "config.json").read_text()
    assert json.loads(recorded, parse_constant=pytest.fail)["slurm/job_id"] == "2"
    with pytest.raises(ValueError, match="rate' was 0.1 and is now 0.2"):
        run(3, run_dir=tmp_path, config=make(rate=0.2))
    with pytest.raises(ValueError, match="is now absent"):
        run(3, run_dir=tmp_path)
    assert (tmp_path / "config.json").read_text() == recorded


def test_a_second_fit_on_the_folder_is_refused(tmp_path):
    def intrude(state):
        for _ in range(2):  # the refusal must not release the lock
            with pytest.raises(RuntimeError, match="Another fit"):
                run(4, run_dir=tmp_path)
        return {"refused": 1}

    assert run(2, run_dir=tmp_path, on_log=intrude)[1][0]["refused"]
    assert int(run(4, run_dir=tmp_path)[0].step) == 4


def test_fit_runs_off_the_main_thread(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        chex.assert_trees_all_equal(pool.submit(run, 3, run_dir=tmp_path).result()[0], run(3)[0])


def test_the_first_bad_step_is_named():
    metrics = [{"loss": x} for x in (1.0, 1.0, math.inf, math.nan, 1.0)]
    with pytest.raises(FloatingPointError, match="inf at step 2"):
        ju.fit(counting, first_state(), metrics, 5)


def test_bad_parameters_are_not_saved_even_with_no_loss(tmp_path):
    def step(state, factor):
        return state._replace(step=state.step + 1, params=ju.model_add_scalar(state.params, factor)), {}

    with pytest.raises(FloatingPointError, match="not finite at step 4.*params.b, params.w"):
        ju.fit(step, first_state(), [1.0, 1.0, 1.0, math.nan], 4, run_dir=tmp_path, checkpoint_every=2, keep=1)
    assert ju.Checkpoints(tmp_path / "checkpoints").steps() == [2]


def test_means_follow_the_weights():
    metrics = [{"a": 1, "weight": 3}, {"a": math.nan, "weight": 0}, {"a": 5, "b": {"c": 2}, "weight": 1}]
    _, history = ju.fit(counting, first_state(), [*metrics, metrics[1]], 4, log_every=3)
    assert untimed(history) == [{"step": 3, "a": 2, "b/c": 2}, {"step": 4}]


def test_logs_may_be_far_apart():
    _, history = ju.fit(counting, first_state(), lambda i: {"i": i}, 4200, log_every=10**9)
    assert untimed(history) == [{"step": 4200, "i": 2099.5}]


def test_only_fit_s_copy_is_donated():
    tied = jnp.ones(8)
    first, seen = first_state(w=tied, twin=tied, host=np.ones(3, np.float32)), []
    STEP(first, BATCHES(0))
    last, _ = ju.fit(STEP, first, BATCHES, 4, log_every=2, on_log=seen.append)
    ju.fit(STEP, last, BATCHES, 6)
    assert not any(x.is_deleted() for x in jax.tree.leaves((first, seen, last)))
    assert [int(state.step) for state in seen] == [2, 4] and tied.tolist() == [1] * 8


def test_the_step_writes_over_its_state_and_the_host_does_not_wait(monkeypatch):
    state = jax.tree.map(lambda x: x.copy(), first_state())
    ledger = Ledger(None, start=0, steps=1, resumed=False, stops_early=False)
    Calls(STEP, state, 1, None, Splitter(None)).take(ledger, BATCHES(0))
    assert state.params["w"].is_deleted()

    events = []
    for target, wait in {"jax.block_until_ready": jax.block_until_ready, "jaxutils._run.history._read": _read}.items():
        monkeypatch.setattr(target, lambda x, wait=wait: events.append("wait") or wait(x))
    run(6, lambda i: events.append(i) or BATCHES(i), log_every=3)
    assert [event for event, _ in itertools.groupby(events)] == [0, 1, 2, "wait", 3, 4, 5, "wait"]


def test_steps_of_one_s_own(tmp_path):
    calls = []

    @functools.wraps(STEP)
    def wrapped(state, batch):
        calls.append(int(state.step))
        return STEP(state, batch)

    first, seen = first_state(), []
    for name, step in {"python": wrapped, "donating": jax.jit(STEP, donate_argnums=0)}.items():
        for steps in (2, 4):
            found, _ = ju.fit(step, first, BATCHES, steps, run_dir=tmp_path / name, log_every=1, on_log=seen.append)
        chex.assert_trees_all_close(found.params, run(4)[0].params, atol=1e-6)
    assert calls == [0, 1, 2, 3] and [int(state.step) for state in seen] == [1, 2, 3, 4] * 2


def test_one_compilation_serves_a_run_and_its_resume(tmp_path):
    def weak_loss(params, batch, key, scale):
        return ju.Loss(scale * loss_fn(params, batch, key).values, model_state=0.5)

    def wide_grads(*args):
        found = ju.mean_grad(weak_loss)(*args)
        return found._replace(grads=ju.from_bf16(found.grads))

    step = ju.make_step(wide_grads, OPTIMIZER)
    first = ju.init_state({"w": jnp.zeros(8, jnp.bfloat16), "b": jnp.full((), 0.0)}, OPTIMIZER, model_state=1.0)
    with compilations() as compiled:
        for steps in (3, 6):
            found, _ = ju.fit(step, first._replace(step=0), BATCHES, steps, run_dir=tmp_path)
        chex.assert_trees_all_equal(found, ju.fit(step, first, BATCHES, 6)[0])
    assert compiled.count("jit(_step)") == 1


def test_each_step_has_its_own_key():
    def grad_fn(params, batch, key):
        return ju.Gradient(params, {"draw": jax.random.uniform(key)})

    step, draws = ju.make_step(grad_fn, optax.sgd(0.1)), []
    for key in (jax.random.key(1), jax.random.PRNGKey(1)):
        _, history = ju.fit(step, ju.init_state(1.0, optax.sgd(0.1), key), [None] * 4, 4, log_every=1)
        draws.append([row["draw"] for row in history])
    assert draws[0] == draws[1] and len(set(draws[0])) == 4


def test_a_loader_s_tensors_are_converted_and_no_batch_is_wasted():
    class Tensor:
        def __init__(self, array):
            self._numpy = lambda: array

    loader = (jax.tree.map(Tensor, BATCHES(i)) for i in range(5))
    chex.assert_trees_all_equal(run(3, loader)[0], run(3)[0])
    assert len(list(loader)) == 2
    with pytest.raises(ValueError, match="ended after 2 batches, but steps=5 needs 5, counting the 3"):
        ju.fit(STEP, run(3)[0], [BATCHES(0)] * 2, 5)


def test_the_writer_gets_each_row_s_numbers(capfd):
    class Writer(dict):
        write_scalars = dict.__setitem__

    writer = Writer()
    _, history = run(5, log_every=3, writer=writer, on_log=lambda state: {"extra": 1, "text": "left out"})
    assert writer == {row["step"]: {k: v for k, v in row.items() if k not in ("step", "text")} for row in history}
    assert capfd.readouterr() == ("", "")  # and a file gets no progress bar


def test_private_steps_need_no_loss_and_may_vary_in_size(tmp_path):
    plan = ju.plan_privacy(50, 10, 10, noise_mult=5.0, delta=1e-5, seed=0)
    step, batches = ju.make_step(ju.private_grad(loss_fn, plan, 1.0), OPTIMIZER), ju.poisson_batches(DATA, plan)
    expected, _ = ju.fit(step, first_state(), batches, 10)
    for steps in (4, 10):
        found, history = ju.fit(step, first_state(), batches, steps, run_dir=tmp_path)
    chex.assert_trees_all_equal(found, expected)
    assert untimed(history) == [{"step": 4}, {"step": 10}]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"steps": -1}, ValueError, "steps must be at least 0"),
        ({"steps": 1e3}, TypeError, "steps must be an integer"),
        ({"log_every": 0}, ValueError, "log_every"),
        ({"checkpoint_every": 0}, ValueError, "checkpoint_every"),
        ({"keep": 0}, ValueError, "keep"),
        ({"state": {"w": 1.0}}, TypeError, "state must be a TrainState"),
        ({"batches": DATA}, TypeError, "batches must be"),
        ({"batches": 3}, TypeError, "batches must be"),
        ({"step": None}, TypeError, "step must be a function"),
        ({"on_log": "test"}, TypeError, "on_log"),
        ({"writer": "logs"}, TypeError, "write_scalars"),
        ({"stop_when": 3}, TypeError, "stop_when"),
        ({"keep_best": True}, TypeError, "keep_best"),
        ({"keep_best": "loss", "run_dir": None}, ValueError, "run_dir"),
        ({"best_mode": "low"}, ValueError, "best_mode"),
        ({"max_bad_steps": -1}, ValueError, "max_bad_steps"),
        ({"mesh": 4}, TypeError, "mesh"),
        ({"config": "config.json"}, TypeError, "config must be"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, change, error, message):
    arguments = dict(step=STEP, state=first_state(), batches=BATCHES, steps=2, run_dir=tmp_path / "run")
    with pytest.raises(error, match=message):
        ju.fit(**arguments | change)
    assert not (tmp_path / "run").exists()


def test_float64_stays_float64(tmp_path):
    with jax.enable_x64():
        for steps in (2, 4):
            state, _ = run(steps, run_dir=tmp_path)
        assert {x.dtype for x in jax.tree.leaves((state.params, ju.ema_params(state.opt_state)))} == {np.dtype("f8")}
        assert ju.evaluate(lambda p, x, key: x, None, np.array([1 + 1e-12])) == {"loss": 1 + 1e-12}
