"""Two real processes on loopback train, stop on a signal, lose one to a kill and start again."""

import ipaddress
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import chex
import experiment
import pytest
from line_fitting import BATCHES, DATA, STEP, first_state, logged, loss_fn, untimed

import jaxutils as ju

pytestmark = pytest.mark.slow


def launch(folder, phase):
    "Run both hosts, as a scheduler would: when one fails, the other is ended. Returns their reports."
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, str(Path(__file__).with_name("two_processes.py")), str(folder), str(port)]
    with open(folder / f"{phase}.log", "w") as log:
        hosts = [subprocess.Popen([*command, str(index), phase], stdout=log, stderr=log) for index in range(2)]
    try:
        deadline = time.monotonic() + 900
        while None in (codes := [host.poll() for host in hosts]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        for host in hosts:
            host.kill()
            host.wait()
    assert codes[1] == -9 if phase == "first" else codes == [0, 0], (folder / f"{phase}.log").read_text()
    return [json.loads((folder / f"{phase}{index}.json").read_text()) for index in range(2)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    try:
        addresses = {found[4][0] for found in socket.getaddrinfo(socket.gethostname(), None)}
    except OSError:
        addresses = set()
    if not addresses or not all(ipaddress.ip_address(address).is_loopback for address in addresses):
        pytest.skip("Gloo listens on the host name's address, which is not loopback here")
    folder = tmp_path_factory.mktemp("hosts")
    return folder, launch(folder, "first"), launch(folder, "second")


def test_two_hosts_with_their_own_shares_train_and_evaluate_as_one(job):
    _, first, _ = job
    alone, rows = ju.fit(STEP, first_state(), BATCHES, 12, log_every=3)
    assert first[0]["unbroken"]["w"] + first[1]["unbroken"]["w"] == pytest.approx(alone.params["w"].tolist(), abs=1e-5)
    for host in first:
        chex.assert_trees_all_close(host["unbroken"]["history"], untimed(rows), rtol=1e-4)
        assert host["scores"] == pytest.approx(ju.evaluate(loss_fn, alone.params, DATA), rel=1e-4)


def test_after_a_kill_they_end_as_the_unbroken_run(job):
    _, first, second = job
    for before, after in zip(first, second, strict=True):
        assert after["killed"] == before["unbroken"] and after["asked"] == [8, 9, 10, 11]


def test_they_take_several_steps_in_a_call(job):
    folder, first, _ = job
    for host in first:
        assert host["stacked"]["w"] == pytest.approx(host["unbroken"]["w"], abs=1e-5)
        assert [row["at"] for row in host["stacked"]["history"]] == [3, 6, 9, 12]
    assert first[0]["banded"] == first[1]["banded"] and ju.privacy_report(folder / "banded").steps == 12


def test_logs_are_written_once(job):
    folder, first, _ = job
    assert [host["written"] for host in first] == [[3, 6, 9, 12], []]
    for name in ("unbroken", "killed", "preempted", "private"):
        assert [row["step"] for row in logged(folder / name)] == [3, 6, 9, 12]


def test_a_signal_to_one_stops_both_at_the_next_log(job):
    _, first, second = job
    assert [host["stopped"] for host in first] == [[143, [4, 6]]] * 2
    alone, _ = ju.fit(STEP, first_state(), BATCHES, 12)
    for host in second:
        assert host["preempted"]["w"] == pytest.approx(alone.params["w"].tolist() * 2, abs=1e-5)


def test_every_option_works_and_finished_work_is_saved(job, tmp_path):
    _, first, second = job
    step, batches = experiment.make_job("ordinary", 90)
    alone = experiment.train(step, experiment.Stream(batches), 90, tmp_path, 2)
    assert [host["failed"] for host in first] == [[7, 12]] * 2
    for host in second:
        chex.assert_trees_all_close(host["options"]["history"], alone["history"], rtol=1e-4)
        assert host["options"]["best"] == alone["best"][0] and host["options"]["warnings"] == []
        assert host["predictions"] == list(range(0, 18, 2))


def test_they_agree_on_a_save_by_the_clock(job):
    assert [host["clocked"] for host in job[1]] == [[1, 3, 6, 9, 12]] * 2


def test_buffers_that_one_checkpoint_cannot_hold_are_refused_at_once(job):
    assert [host["buffers"] for host in job[1]] == [[1, True]] * 2


def test_a_refusal_reaches_both(job):
    assert all("'rate' was 1 and is now 2" in host["refusal"] for host in job[1])


def test_a_private_run_shares_its_secret(job):
    one, other = job[1]
    assert one["samples"] == other["samples"]
    assert one["private"]["w"] == other["private"]["w"] == one["private"]["w"][:8] * 2 != [0] * 16


def test_state_that_no_host_can_address_is_saved_in_parts_and_opens_on_one(job):
    folder, first, _ = job
    assert list((folder / "unbroken" / "checkpoints").rglob("ocdbt.process_1"))
    step, state = ju.Checkpoints(folder / "unbroken" / "checkpoints").restore(like=first_state())
    assert step == 12 and state.params["w"].tolist() == first[0]["unbroken"]["w"] + first[1]["unbroken"]["w"]
