"""Stopping early, the best state, background saves and frozen weights, alone and all at once."""

import errno
import functools
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import chex
import experiment
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from experiment import Stream, train
from hypothesis import given, settings
from hypothesis import strategies as st
from line_fitting import BATCHES, DATA, STEP, failing_at, first_state, loss_fn, signalling_at, untimed

import jaxutils as ju

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.usefixtures("unsynced")]
make_job = functools.cache(experiment.make_job)


def scored(scores):
    "Options under which the row of step `i + 1` has `scores[i]`."
    return dict(log_every=1, on_log=lambda state: {"val": {"score": scores[int(state.step) - 1]}})


def best_steps(run_dir):
    return ju.Checkpoints(run_dir / "best").steps()


@functools.cache
def unbroken(kind):
    step, batches = make_job(kind, 90)
    with tempfile.TemporaryDirectory() as folder:
        return train(step, Stream(batches), 90, folder, 2)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.sampled_from(["ordinary", "private"]),
    st.sets(st.integers(0, 45), min_size=1, max_size=3),
    st.sampled_from(["loader", "on_log"]),
)
def test_with_every_option_a_resume_from_any_step_changes_nothing(kind, breaks, culprit):
    test_with_every_option_a_resume_changes_nothing(kind, breaks, culprit)


@pytest.mark.parametrize(
    ("kind", "breaks", "culprit"),
    [("ordinary", {0, 7, 15}, "loader"), ("ordinary", {4, 11}, "on_log"), ("private", {5, 13}, "on_log")],
)
def test_with_every_option_a_resume_changes_nothing(kind, breaks, culprit):
    (step, batches), expected = make_job(kind, 90), unbroken(kind)
    assert expected["best"][0] == [expected["state"].step - 6] and expected["state"].step < 90

    def failing_from(at, state):
        if state.step >= at:
            raise ConnectionError
        return experiment.validate(state)

    with tempfile.TemporaryDirectory() as folder:
        for at in sorted({at % expected["state"].step for at in breaks}):
            changes = {"on_log": functools.partial(failing_from, at)} if culprit == "on_log" else {}
            with pytest.raises(ConnectionError):
                train(step, Stream(batches, None if changes else at), 90, folder, 2, **changes)
        for _ in range(2):
            chex.assert_trees_all_equal(train(step, Stream(batches), 90, folder, 2), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ordinary", "private", "own"])
def test_with_every_option_kills_change_nothing(tmp_path, kind, kills=30):
    command = [sys.executable, experiment.__file__, tmp_path, kind, str(kills)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith(f"{kills} kills"), done.stderr


def test_with_every_option_a_loop_of_one_s_own_resumes(tmp_path):
    step, batches = make_job("ordinary", 90)
    with pytest.raises(SystemExit):
        stopping = signalling_at(10, signal.SIGTERM, id)
        experiment.own_loop(step, lambda i, order: stopping(i) and batches(i, order), 90, tmp_path / "cut", 2)
    chex.assert_trees_all_equal(*(experiment.own_loop(step, batches, 90, tmp_path / to, 2) for to in ("cut", "whole")))


@pytest.mark.parametrize("where", ["mesh", "bucket"])
def test_every_option_on_a_mesh_and_in_a_bucket(tmp_path, where):
    (step, batches), expected = make_job("ordinary", 90), unbroken("ordinary")
    changes = {"mesh": jax.make_mesh((4,), ("data",))} if where == "mesh" else {}
    run_dir = tmp_path if changes else f"memory://{uuid.uuid4().hex}/run"
    with pytest.raises(ConnectionError):
        train(step, Stream(batches, 10), 90, run_dir, 2, **changes)
    found = train(step, Stream(batches), 90, run_dir, 2, **changes)
    chex.assert_trees_all_close(found, expected, rtol=1e-4)
    assert [row | {"steps_per_second": 0} for row in ju.load_history(run_dir)] == found["history"]


@pytest.mark.parametrize("name", ["run_0.2", "run_0.3"])
def test_stored_run_folders_open_and_resume(tmp_path, name):
    "Each was cut at step 10, between two rows. Never write them again."
    folder = shutil.copytree(Path(__file__).parent / "data" / name, tmp_path / "run")
    saved = ju.load_run(folder)
    assert (saved.config, len(saved.history), saved.best(part="step"), saved.last()["step"]) == ({}, 3, 9, 10)
    step, batches = make_job("ordinary", 90)
    chex.assert_trees_all_close(train(step, Stream(batches, 9), 90, folder, 2), unbroken("ordinary"), rtol=1e-3)


def test_frozen_weights_that_cannot_be_verified_are_refused(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "data" / "run_0.2", tmp_path / "run")
    digest = (folder / "model_state.digest").read_text().strip()
    (folder / "model_state.digest").unlink()
    step, batches = make_job("ordinary", 90)
    with pytest.raises(ValueError, match=f"write {digest}"):
        train(step, Stream(batches), 90, folder, 2)


@pytest.mark.parametrize(
    ("scores", "options", "stops"),
    [
        ([3, 2, 2, 2], {}, True),
        ([3, 2, 2, 1], {}, False),
        ([3, 2.95, 2.92], {"min_delta": 0.1}, True),
        ([1, 2, 3], {"mode": "max"}, False),
        ([math.nan, 5, math.nan], {}, False),
        ([1, None, None, 2], {}, False),
        ([np.float32(1), jnp.float32(2), 3], {}, True),
        ([], {}, False),
    ],
)
def test_plateaued(scores, options, stops):
    for row in (lambda x: {"a/b": x}, lambda x: {"a": {"b": x}}):
        history = [{"step": i} | ({} if x is None else row(x)) for i, x in enumerate(scores)]
        assert ju.plateaued("a/b", 2, **{"mode": "min"} | options)(history) == stops


@pytest.mark.parametrize(("mode", "best"), [("min", 3), ("max", 2)])
def test_the_best_is_the_earliest_and_never_nan(tmp_path, mode, best):
    options = scored([math.nan, 5, 1, 1, 5, math.nan]) | dict(keep_best="val/score", best_mode=mode)
    ju.fit(STEP, first_state(), BATCHES, 6, run_dir=tmp_path, **options)
    found = ju.Checkpoints(tmp_path / "best").restore(first_state())
    chex.assert_trees_all_equal(found, (best, ju.fit(STEP, first_state(), BATCHES, best)[0]))


def test_a_replacement_of_the_best_that_was_cut_short_is_completed(tmp_path):
    options = scored([3, 2, 4]) | dict(keep_best="val/score", best_mode="min", run_dir=tmp_path / "run", keep=1)
    ju.fit(STEP, first_state(), BATCHES, 1, **options)
    shutil.copytree(tmp_path / "run/best", tmp_path / "old")
    ju.fit(STEP, first_state(), BATCHES, 2, **options)
    for written in (True, False):
        if not written:
            shutil.rmtree(tmp_path / "run/best")
        shutil.copytree(tmp_path / "old", tmp_path / "run/best", dirs_exist_ok=True)
        ju.fit(STEP, first_state(), BATCHES, 2 if written else 3, **options)
        assert best_steps(tmp_path / "run") == [2]


def test_keep_best_added_later_says_what_it_missed(tmp_path):
    options = scored([1, 5, 4, 6]) | dict(run_dir=tmp_path)
    ju.fit(STEP, first_state(), BATCHES, 2, **options)
    with pytest.warns(UserWarning, match="step 1, whose state was not kept"):
        ju.fit(STEP, first_state(), BATCHES, 4, keep_best="val/score", best_mode="min", **options)
    assert best_steps(tmp_path) == [3]


@pytest.mark.parametrize("rule", [{"keep_best": "val/loss"}, {"stop_when": ju.plateaued("val/loss", 2)}])
def test_a_misspelt_name_lists_the_others_and_loses_nothing(tmp_path, rule):
    with pytest.raises(ValueError, match="'loss'.*'val/score'"):
        ju.fit(STEP, first_state(), BATCHES, 3, run_dir=tmp_path, **scored([1, 2, 3]), **rule)
    assert ju.Checkpoints(tmp_path / "checkpoints").steps() == [3]


def test_without_a_folder_a_misspelt_name_hands_over_the_result():
    with pytest.raises(ValueError, match="'loss'") as caught:
        ju.fit(STEP, first_state(), BATCHES, 3, stop_when=ju.plateaued("accuracy", 2, mode="max"))
    assert caught.value.state.step == caught.value.history[-1]["step"] == 3


@pytest.mark.parametrize("bad", [2, 6])
def test_a_failed_background_save_is_raised(tmp_path, monkeypatch, bad):
    def replace(source, target, replace=os.replace):
        if f"checkpoints/step_{bad:08d}" in str(target):
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    monkeypatch.setattr("os.replace", replace)
    with pytest.raises(OSError, match="No space"):
        ju.fit(STEP, first_state(), BATCHES, 6, run_dir=tmp_path, checkpoint_every=2, background=True)
    assert ju.Checkpoints(tmp_path / "checkpoints").steps()[-1] == 4


def test_bad_steps_in_a_row_are_counted_across_rows_and_resumes(tmp_path):
    def run(steps):
        losses = [{"loss": x} for x in (1.0, math.nan, math.inf, math.nan)]
        options = dict(run_dir=tmp_path, log_every=2, max_bad_steps=2)
        return ju.fit(
            lambda state, x: (state._replace(step=state.step + 1), x), first_state(), losses, steps, **options
        )

    assert untimed(run(3)[1]) == [{"step": 2, "loss": 1, "bad_steps": 1}, {"step": 3, "bad_steps": 1}]
    with pytest.raises(FloatingPointError, match="nan at step 3.*from step 1"):
        run(4)


def test_save_model_state_may_change_between_calls(tmp_path):
    step, batches = make_job("ordinary", 90)
    first = ju.init_state(np.zeros(4, np.float32), experiment.OPTIMIZER, model_state=jnp.asarray(experiment.FROZEN))
    for steps, whole in enumerate([True, False, False, True], 1):
        found, _ = ju.fit(step, first, Stream(batches), steps, run_dir=tmp_path, save_model_state=whole)
        assert (ju.Checkpoints(tmp_path / "checkpoints").restore()[1]["model_state"] is not None) == whole
    chex.assert_trees_all_equal(found, ju.fit(step, first, Stream(batches), 4)[0])


def test_a_model_state_that_changes_cannot_be_left_out(tmp_path):
    sgd = optax.sgd(0.1)
    step = ju.make_step(ju.mean_grad(lambda w, x, key, count: ju.Loss(w * x, model_state=count + 1)), sgd)
    first, batches = ju.init_state(1.0, sgd, model_state=0.0), failing_at(2, lambda i: np.ones(2))
    with pytest.raises(ValueError, match="changed model_state"):
        ju.fit(step, first, batches, 100, run_dir=tmp_path, save_model_state=False)


def test_private_diagnostics_come_from_the_noisy_gradient():
    plan, sgd = ju.plan_privacy(50, 10, 1, noise_mult=5.0, delta=1e-5, seed=0), optax.sgd(1.0)
    grad_fn, batch = ju.private_grad(loss_fn, plan, 1.0, report_loss=True), ju.poisson_batches(DATA, plan)(0)
    state, metrics = ju.make_step(grad_fn, sgd, diagnostics=True)(first_state(sgd), batch)
    assert metrics["grad_norm"] == metrics["update_norm"] == pytest.approx(ju.global_norm(state.params))
    with pytest.raises(TypeError, match="private"):
        ju.make_step(lambda *args: jax.jit(grad_fn)(*args), optax.polyak_sgd())(first_state(optax.polyak_sgd()), batch)


def test_the_step_is_still_a_jitted_function():
    assert "stablehlo" in STEP.lower(first_state(), BATCHES(0)).as_text() and STEP.__name__ == "step"
