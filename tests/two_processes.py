"""One of two hosts, each with two devices: `two_processes.py FOLDER PORT INDEX PHASE`."""

import json
import signal
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import experiment
import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from line_fitting import BATCHES, DATA, OPTIMIZER, STEP, first_state, loss_fn, signalling_at, untimed

import jaxutils as ju

folder, address, index, phase = Path(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}", int(sys.argv[3]), sys.argv[4]
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_compilation_cache", False)  # with it, CPU processes can hang under JAX 0.12.1
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate")
mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
rows = NamedSharding(mesh, PartitionSpec("data"))
report = {}


def own_share(i):
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(rows, np.split(x, 2)[index]), BATCHES(i))


def sharded_state():
    "Its `w` is spread over both hosts, so that neither can address it."
    return first_state(w=jax.make_array_from_process_local_data(rows, np.zeros(4, np.float32)))


def train(name, state, batches, step=STEP, **options):
    options = dict(mesh=mesh, run_dir=folder / name, log_every=3, checkpoint_every=4) | options
    state, history = ju.fit(step, state, batches, 12, **options)
    held = [x for shard in state.params["w"].addressable_shards for x in shard.data.tolist()]
    report[name] = {"w": held, "history": untimed(history)}
    return state


def with_every_option(fail_at=None, **changes):
    step, batches = EVERY_OPTION
    loader = experiment.Stream(batches, fail_at)
    with warnings.catch_warnings(record=True) as caught:
        found = experiment.train(step, loader, 90, folder / "options", 2, mesh=mesh, **changes)
    return {"history": found["history"], "best": found["best"][0], "warnings": [str(w.message) for w in caught]}


EVERY_OPTION = experiment.make_job("ordinary", 90)


class Writer(list):
    def write_scalars(self, step, scalars):
        self.append(step)


if phase == "first":
    report["written"] = Writer()
    state = train("unbroken", sharded_state(), own_share, writer=report["written"], config={"rate": 1})
    report["scores"] = ju.evaluate(loss_fn, state.params, DATA, 7, mesh=mesh)
    try:
        train("unbroken", sharded_state(), own_share, config={"rate": 2})
    except ValueError as error:
        report["refusal"] = str(error)

    plan = ju.plan_privacy(50, 6, 12, noise_mult=1.0, delta=1e-5)
    samples = ju.poisson_batches(DATA, plan)
    report["samples"] = [np.asarray(samples(i).batch["y"]).tolist() for i in range(3)]
    explicit = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Explicit,))
    train(
        "private", first_state(), samples, ju.make_step(ju.private_grad(loss_fn, plan, 1.0), OPTIMIZER), mesh=explicit
    )

    train("stacked", sharded_state(), own_share, steps_per_call=3, on_log=lambda state: {"at": int(state.step)})
    banded = ju.plan_privacy(50, 4, 12, noise_mult=1.0, delta=1e-5, bands=2)
    step = ju.make_step(ju.private_grad(loss_fn, banded, 1.0), OPTIMIZER)
    train("banded", first_state(), ju.poisson_batches(DATA, banded), step, steps_per_call=3)

    try:
        train("preempted", first_state(), signalling_at(4, signal.SIGTERM) if index else BATCHES)
    except SystemExit as stop:
        report["stopped"] = [stop.code, ju.Checkpoints(folder / "preempted" / "checkpoints").steps()]

    # Only the second process's clock says that a save is due.
    train("clocked", first_state(), BATCHES, checkpoint_every=timedelta(microseconds=1 if index else 10**10), keep=None)
    report["clocked"] = ju.Checkpoints(folder / "clocked" / "checkpoints").steps()

    try:
        with ju.Run({"buffer": np.zeros(2)}, 9, run_dir=folder / "buffers") as run:
            for _ in run:
                run.record({"buffer": run.state["buffer"] + index}, {})
    except ValueError as error:
        report["buffers"] = [run.step, "differ between the processes" in str(error)]

    # The loader fails in both processes, and then the writer in the first alone.
    for failure in ({"fail_at": 7}, {"writer": SimpleNamespace(write_scalars=lambda step, scalars: 1 / (step - 12))}):
        try:
            with_every_option(**failure)
        except (ConnectionError, ZeroDivisionError):
            report.setdefault("failed", []).extend(ju.Checkpoints(folder / "options" / "checkpoints").steps()[-1:])
else:
    report["options"] = with_every_option()
    report["predictions"] = ju.predict(lambda p, x, key: p * x, 2.0, np.arange(9.0), 4, mesh=mesh).tolist()
    train("preempted", first_state(), BATCHES)
    asked = report["asked"] = []
    train("killed", sharded_state(), lambda i: asked.append(i) or own_share(i))

(folder / f"{phase}{index}.json").write_text(json.dumps(report))
if phase == "first":
    train("killed", sharded_state(), signalling_at(10, signal.SIGKILL, own_share) if index else own_share)
