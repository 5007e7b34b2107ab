"""`Run` under loops that are not `fit`'s, and reading runs back."""

import errno
import fcntl
import functools
import json
import math
import os
import signal
import socket
import time
from collections import UserDict, defaultdict
from datetime import timedelta
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from line_fitting import BATCHES, STEP, first_state, untimed

import jaxutils as ju

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def loop(state, steps, step=lambda state, i: (state, {}), **options):
    with ju.Run(state, steps, **options) as run:
        for i in run:
            run.apply(step, i)
    return run


def count(state, i):
    return {"n": state["n"] + 1}, {"loss": abs(i - 3.0)}


def saved_steps(run_dir, name="checkpoints"):
    return ju.Checkpoints(f"{run_dir}/{name}").steps()


class Agent(NamedTuple):
    baseline: float
    weights: np.ndarray
    episodes: list
    phase: str
    best: object


def test_leaves_that_change_their_types_resume_as_they_were(tmp_path):
    def step(state, i):
        baseline, weights = 0.9 * state.baseline + 0.1 * jnp.float32(i), jnp.sin(state.weights + 1)
        return Agent(baseline, weights, [*state.episodes, np.int8(i)], f"phase {i}", {"w": weights, "at": 0.5}), {}

    first = Agent(0, np.zeros(2), [], "", None)
    for steps in (2, 5):
        found = loop(first, steps, step, run_dir=tmp_path).state
    expected = loop(first, 5, step).state
    for state in (found, loop(first, 5, run_dir=tmp_path).state, ju.load_run(tmp_path).last(first)):
        assert jax.tree.map(type, state) == jax.tree.map(type, expected)
        jax.tree.map(np.testing.assert_array_equal, state, expected)
    with pytest.raises(ValueError, match="does not match"):
        loop(first._replace(weights=np.zeros(3)), 6, step, run_dir=tmp_path)


def test_the_caller_s_state_is_left_alone_and_the_run_s_is_writable(tmp_path):
    double = jax.jit(lambda w: 2 * w, donate_argnums=0)

    def step(state, i):
        state["seen"][i] = 2**40
        state["w"] = double(state["w"])
        return state, {"w": state["w"]}  # which the next step donates

    first, kept = (
        {"seen": np.zeros(4, np.int64), "w": jnp.float32(1), "other": jax.device_put(1.0, jax.devices()[1])},
        [],
    )
    for steps in (2, 4):
        run = loop(first, steps, step, run_dir=tmp_path, log_every=2, on_log=kept.append)
    assert (first["seen"].sum(), first["w"]) == (0, 1) and [row["w"] for row in run.history] == [3, 12]
    assert [state["seen"].sum() // 2**40 for state in kept] == [2, 4]


def test_metrics_that_are_reused_count_as_they_were():
    metrics = {"x": np.zeros(())}

    def step(state, i):
        metrics["x"] += 1
        return state, metrics

    assert loop({}, 3, step).history[0]["x"] == 2


@pytest.mark.parametrize(("harm", "saved"), [("container", [3]), ("buffer", [2]), ("donation", [2])])
def test_an_error_saves_only_a_state_that_is_whole(tmp_path, harm, saved):
    def step(state, i):
        if i == 3:
            state["a"].delete() if harm == "donation" else state.update(a=state["a"] + 1)
            raise ConnectionError
        return {name: x + 1 for name, x in state.items()}, {}

    first = {"a": jnp.zeros(1), "b": np.zeros(1) if harm == "buffer" else 0}
    with pytest.raises(ConnectionError):
        loop(first, 9, step, run_dir=tmp_path, checkpoint_every=2, keep=1)
    state = ju.load_run(tmp_path).last()
    assert saved_steps(tmp_path) == saved == [state["a"]] == [state["b"]]


@pytest.mark.parametrize("harm", ["buffer", "donation"])
def test_a_break_in_the_middle_of_a_pass_saves_no_half_of_it(tmp_path, harm):
    add = jax.jit(lambda x: x + 1, donate_argnums=0)

    def train(until, **options):
        with ju.Run(np.zeros(1) if harm == "buffer" else jnp.zeros(1), 5, **options) as run:
            for i in run:
                state = np.add(run.state, 1, out=run.state) if harm == "buffer" else add(run.state)
                if i == until:
                    break
                run.record(state, {"loss": i})
        return run

    with pytest.warns(UserWarning, match="Step 3 was not saved"):
        train(3, run_dir=tmp_path, checkpoint_every=2)
    assert train(2, run_dir=tmp_path).step == 2 and train(3).step == 3  # with nothing to lose, no warning
    assert train(None, run_dir=tmp_path).state == 5


def test_a_break_before_the_pass_has_touched_a_small_buffer_saves_it(tmp_path):
    with ju.Run({"visits": np.zeros(9)}, 9, run_dir=tmp_path) as run:
        for i in run:
            if i == 3:
                break
            run.state["visits"][i] = 1
            run.record(run.state, {})
    assert ju.load_run(tmp_path).last()["visits"].sum() == 3


def test_a_state_that_has_grown_keeps_its_classes(tmp_path):
    def step(state, i):
        state["visits"][i] += 1
        return state, {}

    first = {"visits": defaultdict(int), "optimizer": optax.adam(0.1).init(jnp.ones(1))}
    for steps in (1, 2):
        found = loop(first, steps, step, run_dir=tmp_path).state
    assert jax.tree.structure(found) == jax.tree.structure(loop(first, 2, step).state)


def test_a_class_that_the_first_state_lacks_never_comes_back_as_a_dict(tmp_path):
    later = {"optimizer": optax.adam(0.1).init(jnp.ones(1))}
    with pytest.warns(UserWarning, match="present structure"):
        loop({"optimizer": None}, 1, lambda state, i: (later, {}), run_dir=tmp_path)
    with pytest.raises(ValueError, match="does not match"):
        loop({"optimizer": None}, 2, run_dir=tmp_path)
    for steps in (2, 3):
        chex.assert_trees_all_equal(loop(later, steps, run_dir=tmp_path).state, later)
    with pytest.raises(ValueError, match="does not match"):
        loop({"optimizer": None}, 4, run_dir=tmp_path)


def test_a_run_of_no_steps_misses_no_name(tmp_path):
    assert loop({}, 0, run_dir=tmp_path, keep_best="loss", stop_when=ju.plateaued("loss", 1)).history == []


def test_a_ledger_that_cannot_be_written_does_not_cost_the_state(tmp_path):
    plan = ju.plan_privacy(10, 2, 2, noise_mult=5.0, delta=1e-5)
    step = ju.make_step(ju.private_grad(lambda w, x, key: w * x, plan, 1.0), optax.sgd(1.0))
    batches = ju.poisson_batches(np.ones(10, np.float32), plan)
    with pytest.raises(OSError, match="ledger.json") as caught:
        with ju.Run(ju.init_state(1.0, optax.sgd(1.0)), 2, run_dir=tmp_path) as run:
            (tmp_path / "ledger.json").mkdir()
            for i in run:
                run.apply(step, batches(i))
    assert caught.value.state.step == 2 and saved_steps(tmp_path) == []


def test_a_buffer_is_saved_when_on_log_fails(tmp_path):
    with pytest.raises(ZeroDivisionError):
        loop({"n": np.zeros(1)}, 9, count, run_dir=tmp_path, log_every=3, on_log=lambda state: 1 / 0)
    assert saved_steps(tmp_path) == [3]


def test_a_signal_is_raised_by_the_loop_once_the_pass_is_saved(tmp_path):
    with pytest.raises(SystemExit, match="143"), ju.Run({"n": np.zeros(1)}, 9, run_dir=tmp_path) as run:
        for i in run:
            if i == 4:
                signal.raise_signal(signal.SIGTERM)
            run.apply(count, i)
        pytest.fail("the block went on as if the run had ended")
    assert saved_steps(tmp_path) == [5]


def test_a_break_and_a_resume_leave_the_history_as_it_would_be(tmp_path):
    with ju.Run(first_state(), 9, run_dir=tmp_path, log_every=3) as run:
        for i in run:
            if i == 4:
                break
            run.apply(STEP, BATCHES(i))
    found, history = ju.fit(STEP, first_state(), BATCHES, 9, run_dir=tmp_path, log_every=3)
    expected, rows = ju.fit(STEP, first_state(), BATCHES, 9, log_every=3)
    chex.assert_trees_all_equal(found, expected)
    assert untimed(history) == untimed(rows) == untimed(loop(first_state(), 9, run_dir=tmp_path).history)


def test_a_run_that_is_misused_says_so():
    run = ju.Run({}, 3)
    with pytest.raises(RuntimeError, match="inside its block"):
        list(run)
    with pytest.raises(RuntimeError, match="one record"), run:
        for _ in run:
            run.record({}, {})
            run.record({}, {})
    with pytest.raises(RuntimeError, match="once"), run:
        pass


@pytest.mark.parametrize(
    ("state", "options", "error", "message"),
    [
        ({"f": len}, {}, TypeError, "Cannot save"),
        ({}, {"checkpoint_every": timedelta(0)}, ValueError, "above zero"),
        ({}, {"checkpoint_every": 2, "run_dir": None}, ValueError, "run_dir"),
        ({}, {"keep_best": "accuracy"}, ValueError, "best_mode"),
        ({}, {"save_model_state": False}, TypeError, "model_state"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, state, options, error, message):
    with pytest.raises(error, match=message):
        loop(state, 2, **{"run_dir": tmp_path / "run"} | options)
    assert not (tmp_path / "run").exists()


def test_by_default_a_run_saves_every_ten_minutes(tmp_path, monkeypatch):
    minutes, clock = [], time.monotonic
    monkeypatch.setattr("time.monotonic", lambda: clock() + 60 * sum(minutes))
    loop({}, 8, lambda state, i: minutes.append(4) or (state, {}), run_dir=tmp_path)
    assert saved_steps(tmp_path) == [3, 6, 8]


def test_a_mean_has_its_own_weight_in_a_compiled_step_and_from_on_log():
    def grad_fn(params, batch, key):
        hits = ju.Mean(jnp.where(batch > 0, batch**2, jnp.nan), batch)
        return ju.Gradient(params, {"a": {"loss": hits}, "weight": 1 - batch.astype(bool)})

    step, state = ju.make_step(grad_fn, optax.sgd(0.1)), ju.init_state(1.0, optax.sgd(0.1))
    extra = {"val": {"some": ju.Mean(6, 2), "none": ju.Mean(0, 0)}}
    _, history = ju.fit(step, state, np.int32([1, 3, 0, 0]), 4, log_every=2, on_log=lambda state: extra)
    assert untimed(history) == [{"step": 2, "a/loss": 2.5, "val": {"some": 3}}, {"step": 4, "val": {"some": 3}}]


def test_on_log_cannot_erase_a_step_s_metric():
    with pytest.warns(UserWarning, match="train/"):
        (row,) = loop({"n": 0}, 1, count, on_log=lambda state: {"loss": 9}).history
    assert (row["loss"], row["train/loss"]) == (9, 3)


@pytest.mark.parametrize("value", [jnp.float32(jnp.nan), np.array([np.inf]), math.nan])
def test_a_state_that_diverges_is_an_error_without_a_folder(value):
    with pytest.raises(FloatingPointError, match="kept: w"):
        loop({"w": 1.0}, 1, lambda state, i: ({"w": value}, {}))


def test_a_name_with_no_finite_value_is_an_error_once_the_run_is_saved(tmp_path):
    with pytest.raises(ValueError, match="not finite in any row") as caught:
        loop({"n": 0}, 2, count, run_dir=tmp_path, keep_best="val_loss", on_log=lambda state: {"val_loss": math.nan})
    assert saved_steps(tmp_path) == [2] and caught.value.state == {"n": 2}


def test_plateaued_reads_each_row_once():
    class Row(UserDict):
        reads = 0

        def __getitem__(self, name):
            Row.reads += 1
            return super().__getitem__(name)

    rule, history = ju.plateaued("loss", 3), []
    for i in range(100):
        history.append(Row(step=i, loss=float(abs(i - 97))))
        assert not rule(history)
    assert Row.reads == 100 and rule([*history, history[0]]) and not rule(history[:2])


CLOSURES = {
    "schedule": lambda x: optax.warmup_cosine_decay_schedule(0, x, 5, 10),
    "optimizer": lambda x: [optax.chain(optax.clip(1), optax.adamw(optax.constant_schedule(x)))],
    "partial": lambda x: functools.partial(max, lambda: x),
    "default": lambda x: lambda step, rate=x: rate,
    "literal": lambda x: eval(f"lambda step: {x} / step"),
    "global": lambda x: eval("lambda step: RATE / step", {"RATE": x}),
    "table": lambda x: (lambda table: jax.jit(lambda step: table[step]))(np.full(100, x)),
    "text": lambda x: (lambda name, ours: lambda: (name, ours))(str(x), ju.Checkpoints(os.urandom(4).hex())),
}


@pytest.mark.parametrize("name", CLOSURES)
def test_a_closure_in_the_config_is_compared(tmp_path, name):
    for steps in (1, 2):
        loop({}, steps, run_dir=tmp_path, config={"rate": CLOSURES[name](0.5)})
    with pytest.raises(ValueError, match="'rate.* was "):
        loop({}, 3, run_dir=tmp_path, config={"rate": CLOSURES[name](0.25)})


def test_a_folder_that_has_only_a_closure_s_name_resumes_and_then_has_its_numbers(tmp_path):
    loop({}, 1, run_dir=tmp_path, config={"rates": ["polynomial_schedule.<locals>.schedule"]})
    loop({}, 2, run_dir=tmp_path, config={"rates": [optax.linear_schedule(1, 0, 9)]})
    with pytest.raises(ValueError, match="init_value' was 1 and is now 2"):
        loop({}, 3, run_dir=tmp_path, config={"rates": [optax.linear_schedule(2, 0, 9)]})


@pytest.mark.parametrize("name", ["checkpoints", "best", "loader", "metrics.jsonl/file"])
def test_a_folder_that_cannot_be_written_is_found_before_the_first_step(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("in the way")
    with pytest.raises(OSError, match=name.partition("/")[0]):
        loop({}, 1, lambda state, i: pytest.fail("a step was taken"), run_dir=tmp_path)


@pytest.mark.parametrize(("allowed", "file"), [(0, "metrics.jsonl"), (1, "tree.safetensors")])
def test_an_error_in_saving_names_its_file_and_carries_the_state(tmp_path, monkeypatch, allowed, file):
    def step(state, i):
        calls = iter(range(99))
        monkeypatch.setattr("os.fsync", lambda descriptor: next(calls) < allowed or full(descriptor))
        return count(state, i)

    def full(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:  # not a folder's
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=f"No space.*{file}") as caught:
        loop({"n": 0}, 2, step, run_dir=tmp_path)
    assert caught.value.state == {"n": 2}


def without_flock(monkeypatch, number):
    def missing(*args):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", missing)
    monkeypatch.setattr("jaxutils._run.folder._LEASE_SECONDS", 0.5)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_second_run_is_still_refused(tmp_path, monkeypatch, number):
    without_flock(monkeypatch, number)
    with ju.Run({}, 0, run_dir=tmp_path), pytest.raises(RuntimeError, match="Another"):
        loop({}, 1, run_dir=tmp_path)
    assert loop({}, 1, run_dir=tmp_path).step == 1


def test_without_flock_a_run_that_was_killed_on_another_host_is_taken_over(tmp_path, monkeypatch):
    without_flock(monkeypatch, errno.ENOLCK)
    with ju.Run({}, 0, run_dir=tmp_path):
        lease = (tmp_path / ".lease").read_text()
    assert f"={socket.gethostname()}" in lease
    (tmp_path / ".lease").write_text(lease.replace(f"={socket.gethostname()}", "=elsewhere"))
    assert loop({}, 1, run_dir=tmp_path).step == 1


def test_the_best_state_keeps_its_score_when_the_history_is_lost(tmp_path):
    options = dict(run_dir=tmp_path, log_every=1, keep_best="loss", keep=1)
    loop({"n": 0}, 6, count, **options)
    (tmp_path / "metrics.jsonl").unlink()
    with pytest.warns(UserWarning, match="gap"):
        loop({"n": 0}, 8, count, **options)
    assert ju.load_run(tmp_path).best() == {"n": 4}


@pytest.mark.parametrize("keep_best", ["loss", None])
def test_a_damaged_best_state_is_mended_before_its_checkpoint_is_pruned(tmp_path, keep_best):
    options = dict(run_dir=tmp_path, log_every=1, checkpoint_every=1)
    loop({"n": jnp.int32(0)}, 5, count, keep_best="loss", **options)
    (file,) = tmp_path.glob("best/*/*")
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert ju.load_run(tmp_path).best() == {"n": 4} and file.exists()
    with pytest.warns(UserWarning, match="best"):
        loop({"n": jnp.int32(0)}, 9, count, keep_best=keep_best, **options)
    assert saved_steps(tmp_path) == [7, 8, 9] and ju.load_run(tmp_path).best() == {"n": 4}


def test_a_best_state_by_another_rule_is_set_aside(tmp_path):
    options = dict(run_dir=tmp_path, log_every=1, keep_best="loss", keep=None, checkpoint_every=1)
    loop({"n": 0}, 5, count, **options)
    with pytest.warns(UserWarning, match="set-aside"):
        loop({"n": 0}, 5, count, best_mode="max", **options)
    assert saved_steps(tmp_path, "best") == [1] and ju.load_pytree(tmp_path / "best/step_00000004.set-aside-1") == {
        "n": 4
    }


def test_no_object_in_a_bucket_is_rewritten_for_each_row_and_no_row_is_lost(tmp_path, monkeypatch):
    from fsspec.implementations.memory import MemoryFileSystem

    url, pipe_file, sent = f"memory://{tmp_path.name}", MemoryFileSystem.pipe_file, []

    def refusing(self, path, data, **options):
        if "metrics" in path and sent.append(data) is None and data:
            raise ConnectionError
        return pipe_file(self, path, data, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="metrics.jsonl"):
        patch.setattr(MemoryFileSystem, "pipe_file", refusing)
        loop({"n": 0}, 20, count, run_dir=url, log_every=1)
    assert len(sent) <= 3
    history = loop({"n": 0}, 20, count, run_dir=url, log_every=1).history
    assert history == ju.load_run(url).history and [row["step"] for row in history] == list(range(1, 21))


def test_a_live_run_is_read_and_its_frozen_weights_are_verified(tmp_path):
    first = {"n": 0, "model_state": jnp.ones(3)}
    options = dict(run_dir=tmp_path, checkpoint_every=1, save_model_state=False, config={"cap": math.inf})
    with ju.Run(first, 3, **options) as run:
        saved = ju.load_run(tmp_path)
        with pytest.raises(FileNotFoundError, match="no checkpoint yet"):
            saved.last()
        for i in run:
            run.record(run.state | {"n": i + 1}, {})
            assert saved.last(part="n") == i + 1
    assert saved.config == {"cap": math.inf} and saved.last(first)["model_state"].tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="model_state differs"):
        saved.last(first | {"model_state": jnp.zeros(3)})
    with pytest.raises(ValueError, match="save_model_state"):
        saved.last(part="model_state")
    with pytest.raises(FileNotFoundError, match="keep_best"):
        saved.best()
    for wrong in (ju.Checkpoints(tmp_path).restore, ju.Checkpoints(tmp_path).steps, lambda: ju.load_weights(tmp_path)):
        with pytest.raises(ValueError, match="load_run"):
            wrong()


def test_runs_are_compared_whatever_their_configs_hold(tmp_path):
    configs = [{"step": "<b>", "adam": {"b1": 0.9}}, {"step": "x", "adam": {"b1": 0.5}, "new": 1}, {}]
    for steps, config in zip((2, 4, 0), configs, strict=True):
        loop({"n": 0}, steps, count, run_dir=tmp_path / str(steps), config=config | {"cap": math.nan}, log_every=1)
    table = ju.compare_runs(sorted(tmp_path.iterdir()), "loss")
    assert json.loads(json.dumps(table)) == [
        {"run": str(tmp_path / "4"), "config/step": "x", "adam/b1": 0.5, "new": 1, "step": 4, "loss": 0},
        {"run": str(tmp_path / "2"), "config/step": "<b>", "adam/b1": 0.9, "new": None, "step": 2, "loss": 2},
        {"run": str(tmp_path / "0"), "config/step": None, "adam/b1": None, "new": None, "step": None, "loss": None},
    ]
    assert "<b>" not in table._repr_html_()
    with pytest.raises(TypeError, match="list of folders"):
        ju.compare_runs(tmp_path, "loss")
