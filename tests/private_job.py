"""A private run to be killed: `private_job.py FOLDER WITNESS STEPS [PORT INDEX]`."""

import os
import sys
import time

import jax
import numpy as np
import optax
from jax.sharding import AxisType

import jaxutils as ju

folder, witness, steps, *host = sys.argv[1:]
if host:
    address = f"127.0.0.1:{host[0]}"
    jax.config.update("jax_enable_compilation_cache", False)  # with it, CPU processes can hang under JAX 0.12.1
    jax.distributed.initialize(
        address, 2, int(host[1]), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
outside = os.open(witness, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
plan, optimizer = ju.plan_privacy(100, 1, int(steps), noise_mult=5.0, delta=1e-5), optax.sgd(0.1)
samples = ju.poisson_batches(np.ones((100, 2), np.float32), plan)


def batches(step):
    time.sleep(0.001)
    return samples(step)


def on_log(state):
    os.write(outside, b"%d\n" % int(state.step))
    time.sleep(0.002)  # so that some kills come just after a release


step = ju.make_step(ju.private_grad(lambda w, x, key: x @ w, plan, 1.0), optimizer)
ju.fit(
    step if int(os.environ["COMPILED"]) else lambda state, batch: step(state, batch),
    ju.init_state(np.zeros(2, np.float32), optimizer),
    batches,
    int(steps),
    run_dir=folder,
    log_every=3,
    checkpoint_every=10,
    on_log=on_log,
    mesh=jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,)) if host else None,
)
