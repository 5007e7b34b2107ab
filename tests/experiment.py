"""Jobs with every option of `fit` and `Run` on. `experiment.py FOLDER KIND KILLS` kills one again and again."""

import os
import random
import signal
import sys
import threading
import traceback
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import chex
import jax
import numpy as np
import optax

import jaxutils as ju

_rng = np.random.RandomState(0)
X = _rng.normal(size=(64, 4)).astype(np.float32)
Y = (X @ [1, -2, 3, 0] + _rng.normal(size=64)).astype(np.float32)
TRAIN, VALIDATION = (X[:48], Y[:48]), (X[48:], Y[48:])
FROZEN = np.float32(np.eye(4) + 0.1 * _rng.normal(size=(4, 4)))
OPTIMIZER = optax.apply_if_finite(optax.sgd(0.05, momentum=0.5), 3)


def loss_fn(w, batch, key, frozen):
    return (batch[0] * jax.random.bernoulli(key, 0.9, batch[0].shape) @ frozen @ w - batch[1]) ** 2


def validate(state):
    predictions = VALIDATION[0] @ FROZEN @ np.asarray(state.params)
    return {"val": {"loss": np.mean((predictions - VALIDATION[1]) ** 2)}}


class Stream:
    "A loader whose batches depend on all before, and which hands out its state."

    def __init__(self, batches, fail_at=None):
        self.batches, self.fail_at, self.at, self.order = batches, fail_at, 0, 1

    def __iter__(self):
        return self

    def __next__(self):
        self.at, self.order = self.at + 1, self.order * 48271 % (2**31 - 1)
        if self.at - 1 == self.fail_at:
            raise ConnectionError
        return self.batches(self.at - 1, self.order)

    def get_state(self):
        return {"at": self.at, "order": self.order}

    def set_state(self, state):
        vars(self).update(state)


def make_job(kind, steps):
    "A step, and the function that its `Stream` reads. Every seventh ordinary batch holds NaN."
    if kind == "private":
        plan = ju.plan_privacy(48, 8, steps, noise_mult=2.5, delta=1e-5, seed=0)
        samples = ju.poisson_batches(TRAIN, plan)
        return ju.make_step(ju.private_grad(loss_fn, plan, 2.0), OPTIMIZER, diagnostics=True), lambda i, _: samples(i)

    def batches(i, order):
        rows = np.random.RandomState(order).choice(48, 8)
        return TRAIN[0][rows], TRAIN[1][rows] * (np.nan if i % 7 == 6 else 1)

    return ju.make_step(ju.mean_grad(loss_fn), OPTIMIZER, diagnostics=True), batches


def train(step, loader, steps, run_dir, patience, **changes):
    "All that a break must not change."
    first = ju.init_state(np.zeros(4, np.float32), OPTIMIZER, jax.random.key(0), model_state=FROZEN)
    options = dict(checkpoint_every=5, log_every=3, keep=1, on_log=validate, max_bad_steps=1, background=True)
    options |= dict(stop_when=ju.plateaued("val/loss", patience), keep_best="val/loss", save_model_state=False)
    state, history = ju.fit(step, first, loader, steps, run_dir=run_dir, **options | changes)
    best = ju.Checkpoints(f"{run_dir}/best")
    return {
        "state": ju.npify(state),
        "history": [row | {"steps_per_second": 0} for row in history],
        "best": (best.steps(), best.restore()[1]["params"]),
    }


def own_loop(step, batches, steps, run_dir, patience):
    "The same job under a `Run`, with a buffer on the host, a counter that becomes an array, and saves by the clock."
    inner = ju.init_state(np.zeros(4, np.float32), OPTIMIZER, jax.random.key(0))
    first = {"inner": inner, "model_state": FROZEN, "seen": np.zeros(7, np.int64), "order": 1, "trend": 0.0}
    options = dict(checkpoint_every=timedelta(milliseconds=15), log_every=3, keep=1, max_bad_steps=1, background=True)
    options |= dict(stop_when=ju.plateaued("val/loss", patience), keep_best="val/loss", save_model_state=False)
    options |= dict(on_log=lambda state: validate(state["inner"]), config={"rate": optax.linear_schedule(1, 0, 9)})
    with ju.TensorBoardWriter(f"{run_dir} board") as writer:
        with ju.Run(first, steps, run_dir=run_dir, writer=writer, **options) as run:
            for i in run:
                order = run.state["order"] * 48271 % (2**31 - 1)
                run.state["seen"][order % 7] += order
                inner, metrics = step(run.state["inner"]._replace(model_state=FROZEN), batches(i, order))
                changes = {"inner": inner._replace(model_state=None), "order": order}
                changes["trend"] = 0.9 * run.state["trend"] + 0.1 * inner.params[0]
                run.record(run.state | changes, {"a": metrics, "order": ju.Mean(order, i % 2)})
    return {
        "state": ju.npify(run.state | {"step": run.step}),
        "history": [row | {"steps_per_second": 0} for row in run.history],
        "best": (ju.Checkpoints(f"{run_dir}/best").steps(), ju.load_run(run_dir).best(part="seen")),
    }


def in_a_child(job):
    "The exit status of `job` in a forked process. This one never starts a backend, so forking is safe."
    if (pid := os.fork()) == 0:
        try:
            job()
            os._exit(0)
        except SystemExit as stop:
            os._exit(stop.code)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def attempt(kind, run_dir, kill=None):
    "Train, unless `kill = (signal, batches, seconds)` comes first: that long after that many batches."
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", ".*no checkpoint is left")  # after a kill between the first row and its save
    (step, batches), seen = make_job(kind, 600), []

    def counted(*args):
        seen.append(args)
        if kill and len(seen) == kill[1]:
            threading.Timer(kill[2], os.kill, (os.getpid(), kill[0])).start()
        return batches(*args)

    job = partial(own_loop, step, counted) if kind == "own" else partial(train, step, Stream(counted))
    ju.save_pytree(job(600, run_dir, patience=25), f"{run_dir} outcome")


if __name__ == "__main__":
    folder, kind, wanted = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    assert in_a_child(lambda: attempt(kind, folder / "unbroken")) == 0
    expected, rng, kills, runs = ju.load_pytree(folder / "unbroken outcome"), random.Random(0), 0, 0
    assert expected["best"][0][0] < expected["state"]["step"] < 600
    while kills < wanted:
        run_dir, status, runs = folder / str(runs), None, runs + 1
        while status != 0:
            kill = rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]), rng.randint(5, 12), rng.uniform(0, 0.05)
            status = in_a_child(partial(attempt, kind, run_dir, kill if kills < wanted else None))
            assert status in (0, -signal.SIGKILL, -signal.SIGTERM, 143), status
            kills += status != 0
        chex.assert_trees_all_equal(ju.load_pytree(f"{run_dir} outcome"), expected)
    print(f"{kills} kills in {runs} runs, each of which stopped at step {expected['state']['step']}")
