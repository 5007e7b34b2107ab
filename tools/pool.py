"""Lint, notebooks and tests in one pool of processes: python -m tools.pool [--slow | --lint] [FILE ...].

Each notebook and each test file gets a process of its own, because JAX fixes the number of devices when a process
makes its first array. They are forked from this one, which has imported the large packages and started no backend.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from tools import notebooks
from tools.notebooks import ROOT

CACHE = ROOT / ".cache"
PRELOADED = """jax optax chex equinox flax.linen flax.nnx haiku dp_accounting matplotlib.figure sklearn.datasets
    hypothesis pytest nbdev.test""".split()

Job = Callable[[], object]  # It fails by raising, or by exiting with a status.


def set_up_jax() -> None:
    """Test on the CPU, and keep what XLA compiles. JAX reads this when it is imported, in subprocesses too."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # Python 3.14 compresses entries with zstd, which earlier ones cannot read.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(CACHE / "jax" / sys.implementation.cache_tag))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")  # tests compile many small programs


def _execute(name: str, *arguments: str) -> None:
    os.execvp(notebooks.command(name), [name, *arguments])


def _test_notebook(path: Path, slow: bool) -> None:
    from nbdev.test import test_nb

    passed, _ = test_nb(path, skip_flags=[] if slow else ["slow"], basepath=ROOT, cell_timeout=3600 if slow else 600)
    sys.exit(not passed)


def _test_file(path: Path, slow: bool) -> None:
    import pytest

    options = ["--disable-plugin-autoload", "-p", "no:cacheprovider", f"--basetemp={tempfile.gettempdir()}/pytest"]
    status = pytest.main([str(path), "--quiet", *options, *(["-m", "slow"] if slow else [])])
    sys.exit(0 if status == pytest.ExitCode.NO_TESTS_COLLECTED else int(status))  # all are of the other kind


def lint_jobs() -> dict[str, Job]:
    """The export check, ruff and mypy."""
    commands = {line: partial(_execute, *line.split()) for line in ("mypy", "ruff check", "ruff format --check")}
    return commands | {"export check": notebooks.check}


def _code(path: Path) -> str:
    text = path.read_text(encoding="utf-8")
    cells = json.loads(text)["cells"] if path.suffix == ".ipynb" else [{"cell_type": "code", "source": text}]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def file_jobs(paths: list[Path], slow: bool) -> dict[str, Job]:
    """A job for each notebook or test file, those with the most code first. With `slow`, for those with slow parts."""
    code = {path: _code(path) for path in paths}
    return {
        os.path.relpath(path, ROOT): partial(_test_notebook if path.suffix == ".ipynb" else _test_file, path, slow)
        for path in sorted(code, key=lambda path: -len(code[path]))
        if not slow or re.search(r"^#\| *slow\b|\bmark\.slow\b", code[path], re.MULTILINE)
    }


def _work(job: Job, folder: str) -> None:
    """Run `job` with its output and its temporary files in `folder`."""
    with open(Path(folder, "output"), "ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    tempfile.tempdir = os.environ["TMPDIR"] = folder
    job()


def run_jobs(jobs: Mapping[str, Job], workers: int) -> Iterator[tuple[str, int, float, str]]:
    """Start the jobs in order, `workers` at a time. As each ends, give its name, exit status, seconds and output."""
    waiting, running = list(jobs), {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                name, folder = waiting.pop(0), tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                process = multiprocessing.get_context("fork").Process(target=_work, args=(jobs[name], folder.name))
                process.start()
                running[process] = name, folder, time.monotonic()
            # A job's own children can keep its sentinel open, so look at the processes too.
            multiprocessing.connection.wait([process.sentinel for process in running], timeout=1)
            for process in [process for process in running if not process.is_alive()]:
                name, folder, start = running.pop(process)
                with folder:
                    output = Path(folder.name, "output").read_text(encoding="utf-8", errors="replace")
                yield name, process.exitcode, time.monotonic() - start, output
    finally:
        for process in running:
            process.kill()


def run_all(jobs: Mapping[str, Job], workers: int, record: Path) -> list[str]:
    """Report on each job, and give those that failed. The longest in `record` go first, after any that are new."""
    seconds = json.loads(record.read_bytes()) if record.exists() else {}
    order, failed = sorted(jobs, key=lambda name: -seconds.get(name, float("inf"))), []
    for name, status, seconds[name], output in run_jobs({name: jobs[name] for name in order}, workers):
        tally = re.findall(r"^(\d+ (?:passed|failed|skipped).*) in [\d.]+s", output, re.MULTILINE)[-1:]  # pytest's
        details = ", ".join([f"{seconds[name]:.0f} s", *tally, *([f"exit status {status}"] if status else [])])
        print(f"{'FAILED' if status else 'ok':6} {name} ({details})", flush=True)
        if status:
            failed.append(name)
            print(output, flush=True)
    record.parent.mkdir(exist_ok=True)
    record.write_text(json.dumps(seconds, indent=1), encoding="utf-8")
    return failed


def main() -> None:
    """Run the files that the command line names, or else everything."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="notebooks and test files; by default all, and the lint")
    parser.add_argument("--slow", action="store_true", help="run what is flagged slow, one file at a time")
    parser.add_argument("--lint", action="store_true", help="run the lint alone")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8), help="jobs at a time")
    given, start = parser.parse_args(), time.monotonic()
    if wrong := [str(path) for path in given.files if path.suffix not in (".ipynb", ".py") or not path.is_file()]:
        parser.error(f"no such notebook or test file: {', '.join(wrong)}")
    if given.workers < 1:
        parser.error("--workers must be at least 1")
    pages = [path for path in notebooks.notebooks() if ROOT / "nbs/benchmarks" not in path.parents]
    paths = [path.resolve() for path in given.files] or [*pages, *(ROOT / "tests").rglob("test_*.py")]
    os.chdir(ROOT)
    jobs = {} if given.files or given.slow else lint_jobs()
    if not given.lint:
        jobs |= file_jobs(paths, given.slow)
        set_up_jax()
        for entry in CACHE.glob("jax/*/*"):
            if not entry.stat().st_size:  # its writer was killed, and JAX would warn of it for ever
                entry.unlink()
        for module in PRELOADED:
            importlib.import_module(module)
        gc.freeze()  # or each job's collector would walk all that, and so copy its memory
    record = CACHE / ("slow_seconds.json" if given.slow else "seconds.json")
    if failed := run_all(jobs, 1 if given.slow else given.workers, record):
        sys.exit(f"{len(failed)} of {len(jobs)} jobs failed: {', '.join(failed)}")
    print(f"{len(jobs)} jobs passed in {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
