"""Summaries, event files and plots beyond the ordinary case."""

import io
import json
import logging
import re
import sys
from pathlib import Path
from unittest import mock

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from line_fitting import BATCHES, STEP, first_state

import jaxutils as ju
from jaxutils._files.json_text import decode_json, encode_json
from jaxutils.reporting import _read_events as read_events


def test_summary_of_half_precision_and_nested_metrics():
    rows = [{"loss": jnp.full(2, 60_000, jnp.float16), "head": {"n": jnp.array(i, jnp.bfloat16)}} for i in (256, 1)]
    assert ju.log_summary(jnp.array(3), iter(rows), prefix="") == {"loss": 60_000, "head/n": 128.5}


@pytest.mark.parametrize("process", [0, 1])
def test_only_process_0_reports(monkeypatch, caplog, process):
    monkeypatch.setattr(jax, "process_index", lambda: process)
    writer = mock.Mock()
    with caplog.at_level(logging.INFO, "jaxutils"):
        assert ju.log_summary(7, [{"loss": 2}], {"lr": np.float32(0.5)}, writer) == {"lr": 0.5, "train/loss": 2}
    calls = [mock.call.write_scalars(7, {"lr": 0.5, "train/loss": 2}), mock.call.flush()]
    assert (writer.mock_calls, caplog.messages) == (([], []) if process else (calls, ["[7] lr=0.5 train/loss=2"]))


@pytest.mark.parametrize(
    "arguments, error, words",
    [
        (([],), ValueError, "at least one dict"),
        (({"loss": 1},), TypeError, "metrics must be a list of dicts"),
        (([{"loss": "low"}],), TypeError, "metrics[0]['loss']"),
        (([{"loss": 1}], {"train/loss": 2}), ValueError, "train/loss"),
        (([{"loss": 1}], {"lr": np.ones(2)}), ValueError, "extra_logs['lr']"),
        (([{"loss": 1}], None, "runs/a"), TypeError, "writer"),
    ],
)
def test_summary_refusals(arguments, error, words):
    with pytest.raises(error, match=re.escape(words)):
        ju.log_summary(0, *arguments)


def test_writers_never_overwrite_each_other(tmp_path):
    for name in ("first", "second"):
        with ju.TensorBoardWriter(tmp_path / "new" / "run") as writer:
            writer.write_scalars(1, {name: 1e300, f"{name}/nan": np.nan})
    ju.TensorBoardWriter(tmp_path / "new" / "run").close()
    files = [file.read_bytes() for file in tmp_path.glob("new/run/*tfevents*")]
    assert sorted(b"first" in data for data in files) == [False, True]


@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning:matplotlib")  # an old one, with a new pyparsing
def test_plot_of_an_untidy_history(tmp_path):
    history = [{"step": 1, "loss": np.nan, "sample": "text", "a": None}, {"step": 2, "loss": jnp.array(0.0), "$^$": 1}]
    figure = ju.plot_history(history)
    figure.savefig(tmp_path / "curves.png")
    assert [axes.get_title() for axes in figure.axes] == ["loss", "$^$"]


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    for module in ("matplotlib.figure", "tensorboardX"):
        monkeypatch.setitem(sys.modules, module, None)
    for call in (lambda: ju.plot_history([{"step": 1, "loss": 1}]), lambda: ju.TensorBoardWriter(tmp_path)):
        with pytest.raises(ImportError, match=r"pip install .*\[plot\]"):
            call()


def shown(logdir):
    """TensorBoard's rule: every START but the first hides the points from its step on."""
    points, starts = [], 0
    for event in read_events(logdir):
        if event.session_log.status == event.session_log.START and (starts := starts + 1) > 1:
            points = [point for point in points if point[0] < event.step]
        points += [(event.step, value.tag, value.simple_value) for value in event.summary.value]
    return sorted(points)


@pytest.mark.parametrize("reopened", [False, True])
@pytest.mark.parametrize(
    "writes, hidden",
    [
        ([(1, "a"), (2, "a"), (3, "a"), (2, "a")], [1, 2]),  # a resume
        ([(1, "a"), (2, "a"), (2, "a"), (3, "a")], [1]),  # of the last step alone
        ([(1, "a"), (3, "a"), (3, "b"), (2, "a"), (3, "a"), (3, "b")], [1, 2]),
        ([(5, "a"), (5, "b"), (5, "b")], [1]),  # another curve keeps its point
        ([(100, "a"), (1, "epoch"), (200, "a"), (2, "epoch")], []),  # two clocks are no resume
    ],
)
def test_tensorboard_shows_each_step_once(tmp_path, writes, hidden, reopened):
    with ju.TensorBoardWriter(tmp_path) as writer:
        for i, (step, name) in enumerate(writes):
            writer.write_scalars(step, {name: i})
            if reopened:
                writer.close()
    assert shown(tmp_path) == sorted((step, name, i) for i, (step, name) in enumerate(writes) if i not in hidden)


def test_records_are_framed_as_tensorboardx_frames_them(tmp_path):
    from tensorboardX import RecordWriter

    ju.TensorBoardWriter(tmp_path).write_scalars(3, {"loss": 1.5})
    (ours,) = tmp_path.iterdir()
    theirs = RecordWriter(str(tmp_path / "theirs"))
    for event in read_events(tmp_path):
        theirs.write(event.SerializeToString())
    theirs.close()
    assert b"loss" in ours.read_bytes() == (tmp_path / "theirs").read_bytes()


def test_a_writer_resumes_after_torn_and_foreign_files(tmp_path):
    from tensorboardX import SummaryWriter

    with SummaryWriter(tmp_path) as theirs:
        for step in (1, 2, 3):
            theirs.add_scalar("loss", 9, step)
    (file,) = tmp_path.iterdir()
    file.rename(tmp_path / "events.out.tfevents.1").write_bytes((tmp_path / "events.out.tfevents.1").read_bytes()[:-3])
    (tmp_path / "events.out.tfevents.2").write_bytes(b"\x04" + bytes(11) + b"\xff" * 30)
    with ju.TensorBoardWriter(tmp_path) as writer:
        writer.write_scalars(2, {"loss": 5})
    assert shown(tmp_path) == [(1, "loss", 9), (2, "loss", 5)]


@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning:matplotlib")
def test_names_stay_text_in_logs_titles_and_legends(caplog):
    with caplog.at_level(logging.INFO, "jaxutils"):
        assert list(ju.log_summary(1, [{"a\x1b[2J\nb": 1}], {"\r": 2}, prefix="")) == ["\r", "a\x1b[2J\nb"]
    assert caplog.messages == [r"[1] \r=2 a\x1b[2J\nb=1"]
    row = {"step": 1, "$5_$/x": 1, "_hidden/x": 2, "a\nb": 3}
    for history, labels in [([row], ["$5_$/x", "_hidden/x"]), ({"_$^$\0": [{"step": 1, "x": 1}]}, [r"_$^$\x00"])]:
        figure = ju.plot_history(history)
        figure.savefig(io.BytesIO())
        assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == labels
    assert ju.plot_history([row]).axes[1].get_title() == r"a\nb"


def test_a_run_keeps_its_colour_in_every_panel():
    runs = {0: [{"step": 1, "loss": 1}], 1: [], 2: iter([{"step": 1, "loss": 2, "val": {"top": {"1": 3}}}])}
    loss, top = ju.plot_history(runs).axes
    assert (top.get_title(), [line.get_label() for line in loss.lines]) == ("val/top/1", ["0", "2"])
    assert loss.lines[0].get_color() != loss.lines[1].get_color() == top.lines[0].get_color()


@pytest.mark.parametrize(
    "history, error, words",
    [
        ({}, ValueError, "a metric besides 'step'"),
        ({"step": 1, "loss": 2}, TypeError, "history['step'] must be a list of dicts"),
        ({"a": "runs/a"}, TypeError, "history['a'] must be a list of dicts"),
        ({"a": [{"loss": 1}]}, ValueError, "history['a'][0] must have a number under 'step'"),
    ],
)
def test_plot_refusals(history, error, words):
    with pytest.raises(error, match=re.escape(words)):
        ju.plot_history(history)


def test_paths_expand_the_home_and_refuse_a_mangled_url(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert ju.TensorBoardWriter("~/run").logdir == tmp_path / "run"
    (tmp_path / "run/metrics.jsonl").write_text('{"step": 1}')
    assert ju.load_history("~/run") == [{"step": 1}]
    for call in (ju.TensorBoardWriter, ju.load_history):
        with pytest.raises(ValueError, match="gs:"):
            call(Path("gs://bucket") / "run")
    with pytest.raises(ValueError, match="logdir must be a local path"):
        ju.TensorBoardWriter("memory://bucket/run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_the_history_loads_from_a_url(tmp_path):
    url = f"memory://bucket/{tmp_path.name}"
    with pytest.raises(FileNotFoundError, match=url):
        ju.load_history(url)
    fsspec.filesystem("memory").pipe(f"{url}/metrics.jsonl", b'{"step": 1, "loss": "Infinity"}\n')
    assert ju.load_history(url) == [{"step": 1, "loss": np.inf}]


def test_the_history_loads_while_fit_runs(tmp_path):
    seen = []
    _, history = ju.fit(
        STEP,
        first_state(),
        BATCHES,
        3,
        run_dir=tmp_path,
        log_every=1,
        on_log=lambda state: seen.append(len(ju.load_history(tmp_path))) or {"val": {"said": "NaN", "loss": np.inf}},
    )
    assert seen == [0, 1, 2] and ju.load_history(tmp_path) == history


WORDS = st.lists(st.sampled_from(["NaN", "Infinity", "-", '"', "\\", ":", " ", "u004e", "é"]), max_size=3).map("".join)
VALUES = st.recursive(WORDS | st.floats() | st.none(), lambda x: st.lists(x) | st.dictionaries(WORDS, x), max_leaves=9)


@given(VALUES, st.sampled_from([None, 2]))
def test_any_value_survives_strict_json(value, indent):
    encoded = encode_json(value, indent)
    json.loads(encoded, parse_constant=pytest.fail)
    assert repr(decode_json(encoded)) == repr(value)


def test_the_history_of_the_first_release_loads():
    folder = Path(__file__).parent / "data/run_0.1"
    assert ju.load_history(folder) == [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
