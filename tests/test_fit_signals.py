"""Ctrl-C, SIGTERM and SIGKILL, each sent by a job to itself."""

import faulthandler
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import chex
import line_fitting
import pytest
from line_fitting import BATCHES, STEP, first_state, logged, signalling_at, untimed

import jaxutils as ju


@pytest.mark.parametrize(
    ("name", "status", "saved"),
    [
        pytest.param("SIGINT", -2, 8, marks=pytest.mark.slow),
        pytest.param("SIGTERM", 143, 8, marks=pytest.mark.slow),
        ("SIGKILL", -9, 5),
    ],
)
def test_a_stopped_job_resumes(tmp_path, name, status, saved):
    command = [sys.executable, line_fitting.__file__, str(tmp_path / "run"), name]
    with (
        open(tmp_path / "job.log", "w") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log) as job,
    ):
        assert job.wait(timeout=600) == status, (tmp_path / "job.log").read_text()
        assert ju.Checkpoints(tmp_path / "run" / "checkpoints").steps()[-1] == saved
        # The job's forked worker is still alive here, and must not hold the lock.
        found, history = ju.fit(STEP, first_state(), BATCHES, 12, run_dir=tmp_path / "run", log_every=3)
    expected, rows = ju.fit(STEP, first_state(), BATCHES, 12, log_every=3)
    chex.assert_trees_all_equal(found, expected)
    assert untimed(history) == untimed(logged(tmp_path / "run")) == untimed(rows)
    assert "step/s" not in (tmp_path / "job.log").read_text()


@pytest.fixture
def own_handlers():
    "Handlers that fit must put back, and that keep a stray signal from ending the tests."

    def handler(number, frame):
        pytest.fail(f"signal {number} was not held back")

    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    assert [signal.signal(number, old) for number, old in before.items()] == [handler, handler]


@pytest.mark.parametrize("at", [0, 5])
def test_a_signal_is_raised_even_from_the_first_or_last_step(tmp_path, own_handlers, at):
    twice = signalling_at(at, signal.SIGINT, signalling_at(at, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        ju.fit(STEP, first_state(), twice, 6, run_dir=tmp_path)
    assert ju.Checkpoints(tmp_path / "checkpoints").steps() == [at + 1]


def test_a_loader_that_dies_of_the_signal_does_not_prevent_the_save(tmp_path, own_handlers):
    with pytest.raises(SystemExit, match="143"):
        ju.fit(STEP, first_state(), signalling_at(3, signal.SIGTERM, line_fitting.failing_at(3)), 6, run_dir=tmp_path)
    assert ju.Checkpoints(tmp_path / "checkpoints").steps() == [3]


def test_ctrl_c_hands_over_the_state_and_the_history(own_handlers):
    with pytest.raises(KeyboardInterrupt) as caught:
        ju.fit(STEP, first_state(), signalling_at(4, signal.SIGINT), 9, log_every=2)
    chex.assert_trees_all_equal(caught.value.state, ju.fit(STEP, first_state(), BATCHES, 5)[0])
    assert [row["step"] for row in caught.value.history] == [2, 4]


def test_a_signal_ends_the_skipping(tmp_path, own_handlers):
    batches = map(signalling_at(3, signal.SIGTERM, line_fitting.failing_at(5)), range(99))
    with pytest.raises(SystemExit, match="143"):
        ju.fit(STEP, first_state()._replace(step=50), batches, 60, run_dir=tmp_path)
    assert ju.Checkpoints(tmp_path / "checkpoints").steps() == [50] and len(next(batches)) == 3


@pytest.mark.parametrize(("terminated", "outcome"), [(True, SystemExit), (False, ChildProcessError)])
def test_an_error_from_a_dead_worker_waits_for_the_end_of_the_step(tmp_path, own_handlers, terminated, outcome):
    def on_child(number, frame):
        raise ChildProcessError

    def step(state, batch):
        for number in [signal.SIGCHLD] + [signal.SIGTERM] * terminated if state.step == 2 else []:
            signal.raise_signal(number)
        return STEP(state, batch)

    before = signal.signal(signal.SIGCHLD, on_child)
    with pytest.raises(outcome):
        try:
            ju.fit(step, first_state(), BATCHES, 6, run_dir=tmp_path)
        finally:
            assert signal.signal(signal.SIGCHLD, before) is on_child
    assert ju.Checkpoints(tmp_path / "checkpoints").steps() == [3]


def test_a_handler_that_python_cannot_see_works_again(tmp_path):
    with open(tmp_path / "trace", "w") as file:
        faulthandler.register(signal.SIGTERM, file)  # from C, as `jax.distributed` does
        try:
            ju.fit(STEP, first_state(), BATCHES, 1)
            signal.raise_signal(signal.SIGTERM)
        finally:
            faulthandler.unregister(signal.SIGTERM)
    assert "most recent call first" in (tmp_path / "trace").read_text()


def test_a_second_ctrl_c_stops_a_hang(own_handlers):
    def hanging(i):
        for pause in (1.1, 60):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(pause)
        pytest.fail("still hanging")

    with pytest.raises(KeyboardInterrupt):
        ju.fit(STEP, first_state(), hanging, 6)


@pytest.mark.parametrize("progress", [True, False])
def test_a_terminal_gets_a_bar(monkeypatch, capsys, progress):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    ju.fit(STEP, first_state(), BATCHES, 6, progress=progress)
    drawn = capsys.readouterr().err
    assert "6/6" in drawn and "loss=" in drawn if progress else drawn == ""


def test_a_kernel_gets_its_bar_on_standard_output(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None)))
    ju.fit(STEP, first_state(), BATCHES, 6)
    assert "6/6" in capsys.readouterr().out


@pytest.mark.slow
def test_jupyter_gets_a_bar_and_no_warning():
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))

    source = "from jaxutils._run.signals import progress_bar\nwith progress_bar(2, 6, True) as bar: bar.update(4)"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    outputs = nbclient.execute(notebook, timeout=600, startup_timeout=600).cells[0].outputs
    assert {output.name for output in outputs} == {"stdout"} and "6/6" in "".join(output.text for output in outputs)
