"""Every test sees four simulated devices, and every property test draws the same examples on each run."""

import os

import pytest
from hypothesis import HealthCheck, settings

from tools.pool import set_up_jax

set_up_jax()
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", int(os.environ["JAX_NUM_CPU_DEVICES"]))  # the pool imports JAX before this

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_pause_between_writes(monkeypatch):
    """A test may rewrite an object at a URL as often as it likes. `test_absence.py` tests the pause itself."""
    monkeypatch.setattr("jaxutils._files.paths._REWRITE_SECONDS", 0.0)


@pytest.fixture
def unsynced(monkeypatch):
    """For tests that save often, and would mostly wait for the disk. Only a power cut could tell."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture
def quick_compile():
    """For tests of tracing that compile a large program to run it once. Rounding and memory need the real compiler."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
