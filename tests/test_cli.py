"""The `jaxutils` command: what it prints, what it writes, and how it fails."""

import importlib
import pickle
import runpy
import sys
import tracemalloc
from pathlib import Path

import fsspec
import numpy as np
import pytest

import jaxutils as ju
from jaxutils.cli import main


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_inspect_reads_no_array_of_safetensors(capsys):
    header = b'{"embed":{"dtype":"BF16","shape":[8192,8192],"data_offsets":[0,134217728]}}'
    with open("model.bin", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + 2**27)
    Path("index.json").write_text('{"weight_map": {"embed": "model.bin"}}')
    tracemalloc.start()
    statuses = [main(["inspect", name]) for name in ("model.bin", "index.json")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert statuses == [0, 0] and peak < 2**25
    assert capsys.readouterr().out.count("embed  (8192, 8192)  bfloat16") == 2


@pytest.mark.parametrize("source", ["run", "run/checkpoints"])
def test_a_run_folder_stands_for_its_newest_step(capsys, source):
    for step in (9, 10):
        ju.Checkpoints("run/checkpoints").save(step, {"params": {"w": np.full(2, step)}})
    assert main(["inspect", source]) == main(["convert", source, "out"]) == 0
    assert "Step 10" in capsys.readouterr().out and ju.load_pytree("out")["params"]["w"][0] == 10


def test_a_run_folder_that_cannot_be_read_as_weights_says_why(capsys):
    Path("run").mkdir()
    Path("run/metrics.jsonl").touch()
    assert main(["inspect", "run"]) == 1
    assert "has no checkpoint yet" in capsys.readouterr().err
    ju.Checkpoints("run/checkpoints").save(1, {"w": np.ones(2)})
    with pytest.raises(ValueError, match="is a run folder. Use load_run"):
        ju.load_weights("run")


def test_inspect_shows_any_key_harmlessly(capsys):
    Path("a.pkl").write_bytes(pickle.dumps({"\x1b[2J": np.ones(1), 0: 1.5, "\ud800": "text"}))
    assert main(["inspect", "a.pkl"]) == 0
    assert "\\x1b[2J" in capsys.readouterr().out


@pytest.mark.parametrize("content", [None, b"", b"<html>", b"\x80\x04\x95", b"cos\ngetpid\n(tR."])
@pytest.mark.parametrize("command", [["inspect", "model.bin"], ["convert", "model.bin", "out"]])
def test_a_failure_is_one_line(capsys, command, content):
    if content is not None:
        Path("model.bin").write_bytes(content)
    assert main(command) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and "model.bin" in err and not Path("out").exists()


@pytest.mark.parametrize("command", [[], ["train"], ["inspect"], ["convert", "a"], ["plot"], ["demo", "--steps", "3"]])
def test_wrong_usage_is_one_line(capsys, command):
    with pytest.raises(SystemExit) as stop:
        main(command)
    assert (stop.value.code, capsys.readouterr().err.count("\n")) == (2, 1)


def test_demo_gets_its_folder(monkeypatch):
    monkeypatch.setattr("jaxutils.demo.run_demo", (folders := []).append)
    assert main(["demo"]) == main(["demo", "--run-dir", "mine"]) == 0
    assert folders == ["runs/demo", "mine"]


def test_python_m_gives_the_status(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["jaxutils", "inspect", "absent"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module("jaxutils", run_name="__main__")
    assert (stop.value.code, capsys.readouterr().err.count("\n")) == (1, 1)


@pytest.mark.parametrize("command", [["--help"], ["--version"], ["plot", "--help"]])
def test_help_and_version(capsys, command):
    assert main(command) == 0 and "jaxutils" in capsys.readouterr().out


def test_every_command_takes_urls_and_the_home_folder(capsys, tmp_path, monkeypatch):
    importlib.import_module("matplotlib.figure")  # first, or it would build its cache of fonts in the new home
    monkeypatch.setenv("HOME", str(tmp_path))
    url = f"memory://bucket/{tmp_path.name}"
    ju.Checkpoints(f"{url}/run/checkpoints").save(3, {"w": np.ones(2)})
    fsspec.filesystem("memory").pipe(f"{url}/run/metrics.jsonl", b'{"step": 3, "loss": 1.0}\n')
    assert main(["inspect", f"{url}/run"]) == 0 and "Step 3" in capsys.readouterr().out
    assert main(["convert", f"{url}/run", f"{url}/copy"]) == main(["convert", f"{url}/copy", "~/out"]) == 0
    assert main(["plot", f"{url}/run", "--out", "~/plots/a.png"]) == 0
    assert ju.load_pytree("out")["w"].tolist() == [1, 1] and Path("plots/a.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(path.name for path in Path().glob("[!.]*")) == ["out", "plots"]


@pytest.mark.parametrize("words, command", [("absent", ["absent"]), ("no row", ["new"]), ("xyz", ["--out", "a.xyz"])])
def test_a_failed_plot_writes_nothing(capsys, words, command):
    for run, rows in {"run": '{"step": 1, "loss": 1.0}\n', "new": ""}.items():
        Path(run).mkdir()
        Path(run, "metrics.jsonl").write_text(rows)
    assert main(["plot", "run", *command]) == 1 and words in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["new", "run"]
