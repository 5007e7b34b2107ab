"""`fit` gives no wrong number without a word, and destroys nothing that it cannot make again."""

import json
import logging
import os
import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from line_fitting import BATCHES, STEP, failing_at, first_state, logged, untimed

import jaxutils as ju

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.usefixtures("unsynced")]


def run(steps, batches=BATCHES, **options):
    return ju.fit(STEP, first_state(), batches, steps, **{"log_every": 2} | options)


def saved_steps(run_dir):
    return ju.Checkpoints(run_dir / "checkpoints").steps()


def set_aside(run_dir):
    return [path.read_bytes() for path in sorted(run_dir.glob("*.set-aside-*"))]


def toy(loss_fn, optimizer, **options):
    return ju.make_step(ju.mean_grad(loss_fn), optimizer), ju.init_state({"w": 1.0}, optimizer, **options)


@pytest.mark.parametrize("iterable", [False, True])
def test_a_refilled_buffer_is_copied(iterable):
    buffer, seen = np.zeros(2), []

    def refill(i):
        buffer[:] = i
        return {"x": buffer}

    def step(state, batch):
        seen.append(batch["x"])
        return state._replace(step=state.step + 1), {}

    ju.fit(step, first_state(), map(refill, range(3)) if iterable else refill, 3)
    assert [x[0] for x in seen] == [0, 1, 2]


def test_integers_that_would_wrap_are_refused_if_the_step_reads_them():
    big, sgd = {"time": np.array([1, 5_000_000_000])}, optax.sgd(0.1)
    step, state = toy(lambda p, batch, key, *_: p["w"] * batch["time"], sgd)
    for call in (
        lambda: ju.fit(step, state, lambda i: big, 3),
        lambda: ju.fit(step, state._replace(model_state=big), lambda i: {"time": np.arange(2)}, 1),
        lambda: step(state, big),
        lambda: toy(lambda p, x, key, frozen: p["w"] * frozen["time"], sgd)[0](
            state._replace(model_state=big), np.ones(2)
        ),
    ):
        with pytest.raises(ValueError, match="time"):
            call()
    assert ju.fit(step, state, lambda i: {"time": np.arange(2), "id": big["time"]}, 2)[0].step == 2


def test_a_history_without_checkpoints_is_set_aside_each_time(tmp_path):
    histories = []
    run(4, run_dir=tmp_path)
    for steps in (2, 6):
        histories.append((tmp_path / "metrics.jsonl").read_bytes())
        shutil.rmtree(tmp_path / "checkpoints")
        with pytest.warns(UserWarning, match="no checkpoint is left"):
            assert run(steps, run_dir=tmp_path)[1] == logged(tmp_path)
    assert set_aside(tmp_path) == histories


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda rows: json.dumps(rows).encode(),
        lambda rows: json.dumps(rows, indent=2).encode(),
        lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode("utf-16"),
        lambda rows: b'{"step": 1, "reward": 3}\n{"step": 900, "reward": 4}\n',
        lambda rows: b"step,loss\n2,0.5\n",
    ],
)
def test_a_history_that_fit_did_not_write_is_set_aside(tmp_path, rewrite):
    (tmp_path / "metrics.jsonl").write_bytes(text := rewrite(run(4, run_dir=tmp_path)[1]))
    with pytest.warns(UserWarning, match="metrics.jsonl"):
        run(6, run_dir=tmp_path)
    assert set_aside(tmp_path) == [text] and logged(tmp_path)[-1]["step"] == 6


def test_a_history_that_windows_saved_again_is_whole(tmp_path):
    _, history = run(4, run_dir=tmp_path)
    log = tmp_path / "metrics.jsonl"
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().strip().replace(b"\n", b"\r\n"))
    assert run(6, run_dir=tmp_path)[1][:2] == history and not set_aside(tmp_path)


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_gap_in_the_history_is_named_once(tmp_path, lost):
    run(6, run_dir=tmp_path)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "metrics.jsonl").write_text("".join(lines[:lost] + lines[lost + 1 :]))
    with pytest.warns(UserWarning, match="gap"):
        run(8, run_dir=tmp_path)
    run(10, run_dir=tmp_path)


@pytest.mark.parametrize("text", ["", "[]", '{"7": {"steps": 2, "seconds": 1, "sums": {"a": 1}}}'])
def test_an_older_folder_whose_sums_are_damaged_has_a_gap(tmp_path, text):
    folder = shutil.copytree(Path(__file__).parent / "data" / "run_0.1", tmp_path / "run")
    (folder / ".unlogged.json").write_text(text)
    with pytest.warns(UserWarning, match="gap"):
        assert run(10, failing_at(6), run_dir=folder, log_every=5, config={"rate": 0.1})[0].step == 10


def test_an_older_checkpoint_s_optimiser_state_is_widened(tmp_path):
    adam = optax.adam(0.1)
    first = ju.init_state(jnp.ones(2, jnp.float16), adam)
    moments = jax.tree.map(lambda x: x + 1, adam.init(first.params))
    ju.Checkpoints(tmp_path / "checkpoints").save(1, first._replace(step=first.step + 1, opt_state=moments))
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "steps_per_second": 1}\n')
    found, _ = ju.fit(ju.make_step(ju.mean_grad(lambda w, x, key: w * x), adam), first, [], 1, run_dir=tmp_path)
    for state in (found, ju.load_run(tmp_path).last(first)):
        assert state.opt_state[0].nu.dtype == jnp.float32 and state.opt_state[0].nu.tolist() == [1, 1]


def test_a_second_resume_from_one_checkpoint_has_the_same_sums(tmp_path):
    for at in (2, 4):
        with pytest.raises(OSError):
            run(6, failing_at(at), run_dir=tmp_path, log_every=6)
    shutil.rmtree(tmp_path / "checkpoints/step_00000004")  # as if killed while it was written
    assert untimed(run(6, run_dir=tmp_path, log_every=6)[1]) == untimed(run(6, log_every=6)[1])


def test_another_program_s_config_is_kept(tmp_path):
    (tmp_path / "config.json").write_text(text := '{"model_type": "gpt2"}')
    with pytest.warns(UserWarning, match="config.json"):
        run(2, run_dir=tmp_path)
    assert set_aside(tmp_path) == [text.encode()]


@pytest.mark.parametrize("culprit", ["on_log", "writer", "stop_when", "step"])
def test_finished_work_is_saved_and_the_due_row_is_made(tmp_path, culprit):
    class Writer(list):
        failing = False

        def write_scalars(self, step, scalars):
            if self.failing:
                fail(step)
            self.append(step)

    def fail(step):
        if step == 4:
            raise ConnectionError

    writer, step = (
        Writer(),
        (lambda state, batch: fail(state.step) or STEP(state, batch)) if culprit == "step" else STEP,
    )
    writer.failing = culprit == "writer"
    hooks = {"on_log": lambda state: fail(state.step), "stop_when": lambda rows: fail(rows[-1]["step"])}
    with pytest.raises(ConnectionError):
        options = {name: hook for name, hook in hooks.items() if name == culprit}
        ju.fit(step, first_state(), BATCHES, 6, run_dir=tmp_path, log_every=2, writer=writer, **options)
    assert saved_steps(tmp_path) == [4]
    writer.failing = False
    assert untimed(run(6, run_dir=tmp_path, writer=writer)[1]) == untimed(run(6)[1]) and writer == [2, 4, 6]


def test_a_diverged_state_is_not_saved_when_the_loader_fails(tmp_path):
    batches = failing_at(3, lambda i: BATCHES(i) | {"y": BATCHES(i)["y"] * (np.nan if i == 2 else 1)})
    with pytest.raises(OSError, match="no more data") as caught:
        run(9, batches, run_dir=tmp_path, log_every=50, checkpoint_every=2)
    assert saved_steps(tmp_path) == [2] and "Step 3 was not saved" in caught.value.__notes__[0]


@pytest.mark.parametrize("steps_per_call", [1, 4])
def test_a_loader_s_error_carries_the_state(steps_per_call):
    with pytest.raises(OSError, match="no more data") as caught:
        run(9, failing_at(3), log_every=50, steps_per_call=steps_per_call)
    assert caught.value.state.step == 3


def test_an_overflowed_moment_is_named(tmp_path):
    step, state = toy(lambda p, x, key: p["w"] * x, optax.adam(0.1))
    batches = [np.float32([x]) for x in (1, 1, 1e30, 1)]
    with pytest.raises(FloatingPointError, match="opt_state.0.nu.w"):
        ju.fit(step, state, batches, 4, run_dir=tmp_path, checkpoint_every=1, keep=1)
    assert saved_steps(tmp_path) == [2]


def test_nan_behind_a_weight_of_zero_is_named(tmp_path):
    step, state = toy(lambda p, x, key: ju.Loss(p["w"] * x, jnp.float32([1, 0])), optax.sgd(0.1))
    batches = [np.float32([1, np.nan])] * 2
    for steps in (1, 2):
        with pytest.raises(FloatingPointError, match="weight of 0"):
            ju.fit(step, state, batches, steps, run_dir=tmp_path / str(steps))
    with pytest.raises(FloatingPointError, match="params.w.*weight of 0"):
        ju.fit(step, state, batches, 1)


def test_a_resume_is_announced_and_an_equal_state_is_no_surprise(tmp_path, caplog, monkeypatch, capsys):
    state, _ = run(4, run_dir=tmp_path)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with caplog.at_level(logging.INFO, "jaxutils"):
        ju.fit(STEP, state, BATCHES, 6, run_dir=tmp_path)
    assert caplog.messages[0] == "Resuming from step 4" and "Resuming from step 4" in capsys.readouterr().err
    later, _ = ju.fit(STEP, state, BATCHES, 6, run_dir=tmp_path)  # the same cell, run again
    for ahead in (later._replace(params=state.params), ju.fit(STEP, later, BATCHES, 7)[0]):
        with pytest.raises(ValueError, match="differs from the checkpoint of step 6"):
            ju.fit(STEP, ahead, BATCHES, 9, run_dir=tmp_path)


def test_text_stays_text(tmp_path, caplog):
    extra = {"note": "NaN", "a\x1b[2J\nb": 1.0}
    with caplog.at_level(logging.INFO, "jaxutils"):
        run(2, run_dir=tmp_path, on_log=lambda state: extra)
    assert caplog.messages[0].isprintable()
    assert run(2, run_dir=tmp_path)[1][0].items() >= extra.items()


def test_run_dir_expands_home_and_refuses_a_mangled_url(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="gs:"):
        run(2, run_dir=Path("gs://bucket") / "run")
    run(2, run_dir="~/run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_any_kept_checkpoint_resumes_with_its_unlogged_sums(tmp_path):
    options = dict(run_dir=tmp_path, keep=None, checkpoint_every=1, log_every=4)
    _, whole = run(24, **options)
    for step in range(7, 25):
        shutil.rmtree(tmp_path / f"checkpoints/step_{step:08d}")
    assert untimed(run(12, **options)[1]) == untimed(whole[:3])


def test_checkpoints_on_a_disk_that_is_not_mounted_stop_the_run_untouched(tmp_path):
    for name in ("run", "disk"):
        (tmp_path / name).mkdir()
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "disk")
    _, history = run(4, run_dir=tmp_path / "run", config={"rate": 1})
    (tmp_path / "disk").rename(tmp_path / "away")
    with pytest.raises(NotADirectoryError, match="Mount"):
        run(6, failing_at(0), run_dir=tmp_path / "run", config={"rate": 2})
    (tmp_path / "away").rename(tmp_path / "disk")
    assert run(6, run_dir=tmp_path / "run", config={"rate": 1})[1][:2] == history


@pytest.mark.parametrize(
    ("extra", "kept"),
    [
        (lambda: np.random.default_rng(0).bit_generator.state, True),
        (lambda: jax.random.key(1), True),
        (lambda: jnp.arange(2), True),
        (lambda: {0: 1, "a": 2}, False),
        (lambda: np.array([{}], object), False),
        (lambda: (loop := [], loop.append(loop)), False),
    ],
)
def test_no_loader_state_holds_up_a_checkpoint(tmp_path, extra, kept):
    restored = []

    class Loader:
        at = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.at += 1
            return BATCHES(self.at - 1)

        def get_state(self):
            return {"at": self.at, "extra": extra()}

        def set_state(self, state):
            self.at = state["at"]
            restored.append(state["extra"])

    run(4, Loader(), run_dir=tmp_path)
    chex.assert_trees_all_equal(run(6, Loader(), run_dir=tmp_path)[0], run(6)[0])
    if kept:
        assert type(restored[0]) is type(extra()) and np.all(restored[0] == extra())


def test_a_chain_whose_part_takes_no_loss_is_not_given_it():
    sam = optax.contrib.sam(optax.sgd(1.0), optax.sgd(0.5))
    grad_fn, found = ju.mean_grad(lambda w, x, key: w * x), []
    for optimizer in (sam, optax.chain(sam)):
        found.append(ju.make_step(grad_fn, optimizer)(ju.init_state(1.0, optimizer), np.ones(2))[0].params)
    assert found[0] == found[1] != 1


def test_an_optimiser_that_checks_for_the_loss_itself_gets_the_remedy():
    momo = optax.contrib.momo()
    step = ju.make_step(lambda w, x, key: ju.Gradient(w, {}, None), momo)
    with pytest.raises(TypeError, match="must return the metric 'loss'"):
        step(ju.init_state(1.0, momo), np.ones(2))


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_run_forked_by_linking_leaves_the_first_untouched(tmp_path, link):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "first").rglob("*") if path.is_file()}

    run(4, run_dir=tmp_path / "first")
    before = contents()
    shutil.copytree(tmp_path / "first", tmp_path / "fork", copy_function=link)
    assert run(8, run_dir=tmp_path / "fork", keep=1)[1] == logged(tmp_path / "fork")
    assert contents() == before
