"""The checks behind `make test` fail when they should."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest

from tools import notebooks
from tools.readme import readme_text


def write_notebook(path, *cells):
    cells = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_the_export_check_finds_every_kind_of_difference_and_changes_nothing(tmp_path):
    (tmp_path / "nbs").mkdir()
    shutil.copy(notebooks.ROOT / "pyproject.toml", tmp_path)
    for name in ("edited", "kept", "lost", "stale"):
        write_notebook(tmp_path / f"nbs/00_{name}.ipynb", f"#| default_exp {name}", f"#| export\ndef {name}(): ...")
    subprocess.run([notebooks.command("nbdev-export")], cwd=tmp_path, check=True)
    assert notebooks.export_problems(tmp_path) == []

    with (tmp_path / "jaxutils/edited.py").open("a") as module:
        module.write("x = 1\n")
    (tmp_path / "jaxutils/lost.py").unlink()
    (tmp_path / "nbs/00_stale.ipynb").unlink()
    (tmp_path / "jaxutils/by_hand.py").write_text("x = 1\n")
    before = contents(tmp_path)
    named = {Path(problem.split()[0]).stem for problem in notebooks.export_problems(tmp_path)}
    assert named == {"edited", "lost", "stale", "by_hand", "_modidx"}
    assert contents(tmp_path) == before

    notebooks.export(tmp_path)
    assert {path.stem for path in tmp_path.glob("jaxutils/[a-z]*.py")} == {"edited", "kept", "lost", "by_hand"}
    assert "stale" not in (tmp_path / "jaxutils/_modidx.py").read_text()


POOL = """
import os, signal, sys
from pathlib import Path
import nbdev.test, pytest  # once, and not in each job
from tools import pool

jobs = pool.file_jobs([Path(name).resolve() for name in sys.argv[2:]], slow=sys.argv[1] == "slow")
jobs["killed"] = lambda: os.kill(os.getpid(), signal.SIGKILL)
print("failed:", sorted(Path(name).name for name in pool.run_all(jobs, 2, Path("seconds.json"))))
"""


@pytest.mark.parametrize(
    ("kind", "failed"),
    [
        ("quick", ["bad.ipynb", "killed", "test_bad.py", "test_broken.py"]),
        pytest.param("slow", ["killed", "slow.ipynb", "test_slow.py"], marks=pytest.mark.slow),
    ],
)
def test_the_pool_reports_every_kind_of_failure(tmp_path, kind, failed):
    shutil.copy(notebooks.ROOT / "pyproject.toml", tmp_path)
    files = {
        "bad.ipynb": "x = 1\nassert x == 2, 'the reason'",
        "slow.ipynb": "#| slow\nassert False, 'the reason'",
        "test_bad.py": "def test_a(): pass\ndef test_b(): assert False",
        "test_broken.py": "import no_such_module",
        "test_slow.py": "import pytest\n@pytest.mark.slow\ndef test_a(): assert False",
    }
    for name, code in files.items():
        (write_notebook if name.endswith(".ipynb") else Path.write_text)(tmp_path / name, code)
    command, env = [sys.executable, "-c", POOL, kind, *files], os.environ | {"PYTHONPATH": str(notebooks.ROOT)}
    printed = subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=600)
    assert printed.endswith(f"failed: {failed}\n") and "the reason" in printed
    assert "killed" in json.loads((tmp_path / "seconds.json").read_text())


def test_an_accelerators_figures_are_kept_beside_the_cpus(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(notebooks.ROOT / "nbs/benchmarks")
    timing = importlib.import_module("timing")
    monkeypatch.setattr(timing, "RESULTS", tmp_path)
    with pytest.raises(FileNotFoundError, match="make bench ONLY=fit"):
        timing.show("fit")
    on_cpu = timing.record("fit", [timing.Figure("A step", 3.0, "a loop", 2.0, target=2)]).data
    monkeypatch.setattr(
        timing.jax, "devices", lambda: [SimpleNamespace(platform="gpu", device_kind="NVIDIA H100 PCIe")]
    )
    both = timing.record("fit", [timing.Figure("A step", 5.0, "a loop", 2.0, target=2)]).data
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fit.json", "fit.nvidia-h100-pcie.json"]
    assert "1.50× | ≤ 2.00×: met" in on_cpu and both.startswith(on_cpu)
    assert "| 2.50× |  |" in both and "on NVIDIA H100 PCIe" in both


def test_an_execution_count_is_unclean(tmp_path):
    (tmp_path / "nbs").mkdir()
    write_notebook(tmp_path / "nbs/clean.ipynb", "1")
    write_notebook(tmp_path / "nbs/counted.ipynb", nbformat.v4.new_code_cell("1", execution_count=3))
    assert notebooks.unclean_notebooks(tmp_path) == [tmp_path / "nbs/counted.ipynb"]


def test_the_readme_shows_what_the_page_shows(tmp_path):
    table = nbformat.v4.new_output("display_data", {"text/markdown": "| a |", "text/plain": "<Markdown>"})
    write_notebook(
        tmp_path / "index.ipynb",
        nbformat.v4.new_markdown_cell("[one](tutorials/one.ipynb#part), [two](https://example.org/two.ipynb)"),
        nbformat.v4.new_code_cell("print(1)", outputs=[nbformat.v4.new_output("stream", text="1\n")]),
        "#| hide\nassert True",
        nbformat.v4.new_code_cell("#| echo: false\ntable", outputs=[table]),
    )
    assert readme_text(tmp_path / "index.ipynb").split("\n\n")[:-1] == [
        "[one](nbs/tutorials/one.ipynb#part), [two](https://example.org/two.ipynb)",
        "```python\nprint(1)\n```",
        "```text\n1\n```",
        "| a |",
    ]


@pytest.mark.slow  # the quick run has the same cell in nbs/index.ipynb
def test_the_readme_example_runs_in_an_empty_folder(tmp_path):
    example = re.search(r"```python\n(.*?)```", (notebooks.ROOT / "README.md").read_text(encoding="utf-8"), re.S)[1]
    printed = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, text=True, timeout=900)
    assert int(re.fullmatch(r"held-out accuracy: (\d+)%\n", printed)[1]) >= 94


def test_the_links_of_the_readme_lead_to_files():
    links = re.findall(r"\]\((?!https?:)([^)#]+)", (notebooks.ROOT / "README.md").read_text(encoding="utf-8"))
    assert links and [link for link in links if not (notebooks.ROOT / link).exists()] == []


def test_the_install_block_only_installs():
    block = re.search(r"```sh\n(.*?)```", (notebooks.ROOT / "README.md").read_text(encoding="utf-8"), re.S)[1]
    assert [line.split()[:2] for line in block.splitlines()] == [["pip", "install"]]
