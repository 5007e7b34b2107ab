"""The package installs outside the checkout, imports lightly, and names the extra that a feature needs."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import jaxutils

ROOT = Path(__file__).parents[1]
SOURCES = ["LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "settings.ini", "setup.py"]
OPTIONAL = (
    "chex dill dp_accounting equinox flax haiku IPython ipywidgets jax_privacy matplotlib msgpack nbdev orbax "
    "sklearn tensorboardX tensorflow torch"
).split()


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "JAX_NUM_CPU_DEVICES")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


# Prints what the import starts and loads, and then hides the optional packages.
IMPORT = f"""
import json, sys
import jax, optax
before = set(sys.modules)
import jaxutils
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
print(json.dumps([jax.device_count("cpu"), sorted(set(sys.modules) - before), sorted(sys.modules)]))
sys.modules.update(dict.fromkeys({OPTIONAL}))
"""

# Runs the core from end to end, then prints what each optional feature says.
CORE_ONLY = """
import json, pickle
import numpy as np, optax
import jaxutils as ju
from jaxutils.demo import run_demo

optimizer, data = optax.sgd(0.1), np.ones(8, np.float32)
step = ju.make_step(ju.mean_grad(lambda w, x, key: (w * x - 1) ** 2), optimizer)
state, history = ju.fit(step, ju.init_state(np.zeros(()), optimizer), ju.shuffled_batches(data, 4), 2, run_dir="run")
assert ju.Checkpoints("run/checkpoints").restore()[0] == 2
with open("weights.pkl", "wb") as file:
    pickle.dump({"w": data}, file)
assert ju.load_haiku_file("weights.pkl")["w"].shape == (8,)
with open("weights.msgpack", "wb") as file:
    file.write(b"\\x81\\xa6params\\x81\\xa1w\\x01")

said = {}
for feature in [
    "ju.compute_epsilon(0.01, 1.0, 10, 1e-5)",
    "ju.plan_privacy(1000, 10, 10, epsilon=3.0, delta=1e-5)",
    "ju.plot_history(history)",
    "ju.TensorBoardWriter('logs')",
    "ju.load_weights('weights.msgpack')",
    "ju.load_haiku_file('weights.pkl', trusted=True)",
    "run_demo('demo')",
]:
    try:
        eval(feature)
    except ImportError as error:
        said[feature] = str(error)
print(json.dumps(said))
"""


def assert_extras_are_named(printed):
    extras = [re.search(r'pip install "\.\[(\w+)\]"', message)[1] for message in json.loads(printed).values()]
    assert extras == ["privacy", "privacy", "plot", "plot", "weights", "haiku", "demo"], printed


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    return run(sys.executable, "-c", IMPORT + CORE_ONLY, cwd=tmp_path_factory.mktemp("core")).splitlines()


def test_importing_starts_no_backend_and_loads_nothing_optional(printed):
    devices, added, loaded = json.loads(printed[0])
    assert devices == 3
    assert {name.partition(".")[0] for name in added} & {"fastcore", "scipy", "tqdm"} == set()
    assert set(loaded) & set(OPTIONAL) == set()


def test_each_feature_names_its_extra_when_optional_packages_are_hidden(printed):
    assert_extras_are_named(printed[1])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of what a build reads, so that building leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("source")
    for name in SOURCES:
        shutil.copy(ROOT / name, folder)
    for name in ("jaxutils", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


@pytest.fixture(scope="module")
def dist(source, tmp_path_factory):
    """A source distribution, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, source, cwd=folder)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


def install(requirement, folder):
    """Make a new environment in `folder`, and give the place of its commands."""
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    commands = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
    run(commands / "python", "-m", "pip", "install", "--quiet", "--no-compile", requirement, cwd=folder)
    return commands


@pytest.mark.slow
def test_the_wheel_holds_the_typed_package_and_nothing_else(dist):
    names = {name for name in zipfile.ZipFile(dist["wheel"]).namelist() if ".dist-info/" not in name}
    assert names == {
        "jaxutils/py.typed",
        *(path.relative_to(ROOT).as_posix() for path in ROOT.glob("jaxutils/**/*.py")),
    }


@pytest.mark.slow
def test_each_feature_names_its_extra_in_a_core_install(dist, tmp_path):
    commands = install(dist["wheel"], tmp_path)
    assert_extras_are_named(run(commands / "python", "-c", CORE_ONLY, cwd=tmp_path))
    shutil.rmtree(tmp_path / "env")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_runs_the_demo(kind, source, dist, tmp_path):
    if kind == "git":
        run("git", "init", cwd=source)
        run("git", "add", *SOURCES, "jaxutils", "tools", cwd=source)
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Test", cwd=source)
    # The pip that Python 3.11 ships refuses a git URL without a host.
    url = f"git+file://localhost{source.as_posix()}" if kind == "git" else dist[kind].as_uri()
    commands = install(f"jaxutils-nb[demo] @ {url}", tmp_path)
    place = run(commands / "python", "-c", "import jaxutils; print(jaxutils.__file__)", cwd=tmp_path)
    assert Path(place.strip()).is_relative_to(tmp_path)
    assert run(commands / "jaxutils", "--version", cwd=tmp_path) == f"jaxutils {jaxutils.__version__}\n"
    result = run(commands / "jaxutils", "demo", cwd=tmp_path).splitlines()[-1]
    assert float(re.fullmatch(r"test accuracy: (\d+\.\d) %", result)[1]) >= 97
    shutil.rmtree(tmp_path / "env")
