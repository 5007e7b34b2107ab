"""A private run is killed at random moments, and its report is compared with its plan and the steps that it showed."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jaxutils as ju

LOG_EVERY, STEPS = 3, 1500


def launch(folder, witness, steps, hosts, compiled, log):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, Path(__file__).with_name("private_job.py"), folder, witness, steps]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "COMPILED": str(int(compiled))}
    places = [[port, index] for index in range(hosts)] if hosts > 1 else [[]]
    return [subprocess.Popen(list(map(str, command + place)), env=env, stdout=log, stderr=log) for place in places]


def attempt(folder, number, hosts, how, rng):
    """Resume the run, and end it by the signal `how`, or let it finish. Returns the steps that were seen outside."""
    witness, log = folder.parent / f"seen{number}", folder.parent / f"log{number}"
    saved = ju.Checkpoints(folder / "checkpoints").steps
    start = max(saved(), default=0)
    witness.touch()
    with open(log, "w") as file:
        processes = launch(folder, witness, STEPS, hosts, number % 3 != 2, file)
    try:
        if how:
            deadline = time.monotonic() + 600
            while not witness.stat().st_size:
                assert time.monotonic() < deadline and all(p.poll() is None for p in processes), log.read_text()
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.15))
            (victim := rng.choice(processes)).send_signal(how)
        if how == signal.SIGKILL:
            victim.wait()
            time.sleep(0.3)  # whatever a survivor still releases must be counted too
        else:
            assert [p.wait(600) for p in processes] == [143 if how else 0] * hosts, log.read_text()
    finally:
        for process in processes:
            process.kill()
            process.wait()
    rows = [row["step"] for row in ju.load_history(folder)]
    return max([*map(int, witness.read_text().split()), *saved(), *rows]) - start


@pytest.mark.slow
@pytest.mark.parametrize(("hosts", "kills"), [(1, 30), (2, 6)])
def test_the_report_stays_between_the_steps_shown_and_the_plan(hosts, kills, tmp_path):
    if hosts > 1 and not all(found[4][0].startswith("127.") or found[4][0] == "::1" for found in host_addresses()):
        pytest.skip("Gloo listens on the host name's address, which is not loopback here")
    rng, folder, counted = random.Random(hosts), tmp_path / "run", 0
    for number, how in enumerate([*([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM] * kills)[:kills], None]):
        left = attempt(folder, number, hosts, how, rng)
        added = ju.privacy_report(folder).steps - counted
        assert left <= added <= left + (LOG_EVERY if how == signal.SIGKILL else 0), (number, how)
        counted += added
    assert counted == STEPS and ju.privacy_report(folder).epsilon == ju.compute_epsilon(0.01, 5.0, STEPS, 1e-5)
    assert ju.Checkpoints(folder / "checkpoints").steps()[-1] >= STEPS - LOG_EVERY * kills


def host_addresses():
    try:
        return socket.getaddrinfo(socket.gethostname(), None)
    except OSError:
        pytest.skip("The host name has no address for Gloo to listen on")
