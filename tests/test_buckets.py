"""Trees and checkpoints at URLs: on fsspec's `memory://`, and on an S3 server of the tests' own, on loopback."""

import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from line_fitting import BATCHES, STEP, first_state, untimed
from numpy.testing import assert_array_equal

import jaxutils as ju
from jaxutils._files.paths import as_location, local_copy

FILE = "tree.safetensors"


class Server:
    """moto's S3. Its objects outlive a stop. `before` is called with each request's method, and may refuse it."""

    def __init__(self):
        from moto.server import create_backend_app

        self.app, self.port, self.methods, self.before = create_backend_app("s3"), 0, [], None

    def __call__(self, environ, respond):
        self.methods.append(method := environ["REQUEST_METHOD"])
        if self.before and (status := self.before(method)):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond(status, [("Content-Length", "0")])
            return []
        return self.app(environ, respond)

    def start(self):
        from werkzeug.serving import make_server

        self.http = make_server("127.0.0.1", self.port, self, threaded=True)
        self.port = self.http.port
        self.thread = threading.Thread(target=self.http.serve_forever, args=(0.02,))
        self.thread.start()

    def stop(self):
        self.http.shutdown()
        self.thread.join()


@pytest.fixture(scope="module")
def server():
    """While it lasts, s3fs has this endpoint and made-up keys, here and in child processes, and looks for no others."""
    (running := Server()).start()
    endpoint = f"http://127.0.0.1:{running.port}"
    options = {"endpoint_url": endpoint, "key": "made-up", "secret": "made-up"}
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name, value in {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_MAX_ATTEMPTS": "1",
            "FSSPEC_S3": json.dumps(options),
        }.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", options)
        fsspec.filesystem("s3").mkdir("bucket")
        yield running
    running.stop()


@pytest.fixture
def s3(server, tmp_path):
    yield f"s3://bucket/{tmp_path.name}"
    server.before = None


@pytest.fixture(params=["memory", "s3"])
def url(request, tmp_path, monkeypatch):
    """A fresh URL, with characters that a careless call would take for a pattern. Nothing may stay on the disk."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.chdir(scratch)
    root = (
        request.getfixturevalue("s3") if request.param == "s3" else f"memory://{tmp_path.parent.name}/{tmp_path.name}"
    )
    yield f"{root}/lr=[0.1] é"
    assert not os.listdir(scratch)


def at(url):
    return as_location("url", url)


def python(program, *arguments, **options):
    return subprocess.Popen([sys.executable, "-c", program, *map(str, arguments)], text=True, **options)


def test_a_tree(url, tmp_path):
    with pytest.raises(FileNotFoundError) as absent:
        ju.load_pytree(url)
    for value in (1, 2):
        ju.save_pytree({"w": np.full(3, value)}, url + "/")
    assert at(url).files() == [FILE] and url in str(absent.value)
    at(f"{url}/{FILE}").download(tmp_path / "copy" / FILE)
    for source in (url, f"{url}/{FILE}", tmp_path / "copy"):
        assert ju.load_pytree(source)["w"].tolist() == [2, 2, 2]
    with pytest.raises(ValueError) as mismatch:
        ju.load_pytree(url, like={"w": np.ones(2)})
    assert f"{url}/{FILE}" in str(mismatch.value)


def test_the_classic_layout(url, tmp_path):
    np.save(tmp_path / "data.npy", np.arange(2))
    at(f"{url}/data.npy").upload(tmp_path / "data.npy")
    at(f"{url}/treedef.json").write_bytes(b"[true]")
    assert ju.load_pytree(url)[0].tolist() == [0, 1]
    with pytest.raises(ValueError, match="must be a folder"):
        ju.load_pytree(f"{url}/data.npy")


def test_checkpoints_prune_and_fall_back(url):
    checkpoints = ju.Checkpoints(url, keep=2)
    assert checkpoints.steps() == []
    at(f"{url}/step_00000001/notes.txt").write_bytes(b"mine")
    for step in (1, 2, 3):
        checkpoints.save(step, np.full(3, step), wait=step != 3)
    assert checkpoints.steps() == [2, 3] and checkpoints.restore(step=2)[1][0] == 2
    newest = at(f"{url}/step_00000003/{FILE}")
    newest.write_bytes(cut := newest.read_bytes()[:-1])
    with pytest.warns(UserWarning, match="step 3 aside") as caught:
        assert checkpoints.restore()[0] == 2
    assert str(newest) in str(caught[0].message)
    assert at(url).files() == ["step_00000001/notes.txt", f"step_00000002/{FILE}", f"step_00000003.damaged/{FILE}"]
    assert at(f"{url}/step_00000003.damaged/{FILE}").read_bytes() == cut


def test_shards_that_were_copied_to_a_url(url):
    fixture = Path(__file__).parent / "format_v1/shards"
    for file in filter(Path.is_file, fixture.rglob("*")):
        (at(url) / file.relative_to(fixture).as_posix()).upload(file)
    checkpoints = ju.Checkpoints(url, keep=2)
    checkpoints.save(4, "four")
    assert checkpoints.restore(step=3)[1]["w"].ravel().tolist() == list(range(8))
    checkpoints.save(5, "five")
    assert at(url).files() == [f"step_00000004/{FILE}", f"step_00000005/{FILE}"]


def test_an_upload_that_stops_half_way_on_any_file_system(monkeypatch, tmp_path):
    def half(self, source, path):
        self.pipe_file(path, Path(source).read_bytes()[:100])
        raise RuntimeError("the link went down")

    ju.save_pytree("old", url := f"memory://half/{tmp_path.name}")
    monkeypatch.setattr(MemoryFileSystem, "put_file", half)
    with pytest.raises(OSError, match=f"{url}.*link went down"):
        ju.save_pytree("new", url)
    assert ju.load_pytree(url) == "old" and at(url).files() == [FILE]


def test_a_short_download_is_not_damage(monkeypatch, tmp_path):
    (checkpoints := ju.Checkpoints(f"memory://short/{tmp_path.name}")).save(1, "one")
    with monkeypatch.context() as patch:
        patch.setattr(
            MemoryFileSystem, "get_file", lambda self, path, to: Path(to).write_bytes(self.cat_file(path)[:9])
        )
        with pytest.raises(OSError, match="cut short"):
            checkpoints.restore()
    assert checkpoints.restore() == (1, "one")


def test_a_name_that_leads_out_of_the_download(tmp_path):
    fsspec.filesystem("memory").pipe_file(f"/odd/{tmp_path.name}/../x", b"")
    with pytest.raises(ValueError, match="leads out"), local_copy(at(f"memory://odd/{tmp_path.name}")):
        pass


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match="cloud"):
        ju.Checkpoints("memory://bucket/run")


def test_no_listing_is_stale(s3):
    checkpoints, elsewhere = ju.Checkpoints(s3), fsspec.filesystem("s3", skip_instance_cache=True)
    checkpoints.save(1, "one")
    assert checkpoints.steps() == [1] and len(list(at(s3).iterdir())) == len(fsspec.filesystem("s3").ls(s3)) == 1
    elsewhere.cp_file(f"{s3}/step_00000001/{FILE}", f"{s3}/step_00000002/{FILE}")
    elsewhere.rm_file(f"{s3}/step_00000001/{FILE}")
    assert [entry.name for entry in at(s3).iterdir()] == ["step_00000002"] and checkpoints.restore() == (2, "one")


def test_the_server_goes_away_and_comes_back(server, s3):
    checkpoints = ju.Checkpoints(s3, keep=1)
    checkpoints.save(1, "one")
    server.stop()
    try:
        checkpoints.save(2, "two", wait=False)
        for call in (checkpoints.wait, checkpoints.steps, checkpoints.restore, lambda: ju.load_pytree(s3)):
            with pytest.raises(OSError, match=s3) as error:
                call()
            assert not isinstance(error.value, FileNotFoundError)
    finally:
        server.start()
    assert checkpoints.restore() == (1, "one")
    checkpoints.save(2, "two")
    assert checkpoints.steps() == [2]


@pytest.mark.parametrize("status", ["403 Forbidden", "500 Internal Server Error"])
def test_a_refused_upload(server, s3, status):
    checkpoints = ju.Checkpoints(s3, keep=1)
    checkpoints.save(1, "one")
    server.before = lambda method: method == "PUT" and status
    for step in (1, 2):
        with pytest.raises(OSError, match=f"{s3}/step_0000000{step}"):
            checkpoints.save(step, "new")
    assert checkpoints.restore() == (1, "one")


def test_a_misspelt_bucket_is_not_made(server):
    with pytest.raises(OSError, match="s3://buckett/run"):
        ju.save_pytree(1, "s3://buckett/run")
    assert fsspec.filesystem("s3").ls("", refresh=True) == ["bucket"]


def test_an_upload_is_part_of_a_background_save(server, s3):
    checkpoints, go = ju.Checkpoints(s3), threading.Event()
    server.before = lambda method: method == "PUT" and not go.wait(60) and "500 Internal Server Error"
    checkpoints.save(1, "one", wait=False)
    assert at(s3).files() == []
    go.set()
    assert checkpoints.restore() == (1, "one")


@pytest.mark.slow
def test_an_upload_outlasts_the_program(server, s3):
    server.before = lambda method: threading.Event().wait(0.2)
    child = python("import sys, jaxutils as ju; ju.Checkpoints(sys.argv[1]).save(1, 'one', wait=False)", s3)
    assert child.wait(120) == 0
    server.before = None
    assert ju.Checkpoints(s3).restore() == (1, "one")


@pytest.mark.slow
def test_more_steps_than_one_page_of_a_listing(server, s3):
    checkpoints, system = ju.Checkpoints(s3, keep=1100), fsspec.filesystem("s3")
    checkpoints.save(0, "old")
    content = system.cat_file(f"{s3}/step_00000000/{FILE}")
    system.pipe({f"{s3}/step_{step:08d}/{FILE}": content for step in range(1, 1100)}, batch_size=4)
    checkpoints.save(1100, "new")
    assert checkpoints.steps() == list(range(1, 1101)) and checkpoints.restore() == (1100, "new")
    server.methods.clear()
    checkpoints.save(1101, "newer")
    assert len(server.methods) < 20
    ju.Checkpoints(s3, keep=1090).save(1102, "newest")
    assert checkpoints.steps() == list(range(13, 1103))


SAVER = """
import itertools, sys, numpy as np, jaxutils as ju
checkpoints, size = ju.Checkpoints(sys.argv[1], keep=1), int(sys.argv[2])
for step in itertools.count(max(checkpoints.steps()) + int(sys.argv[3])):
    checkpoints.save(step, np.full(size, step, np.uint8))
    print(step, flush=True)
"""


@pytest.mark.slow
def test_twenty_kills_during_uploads(server, s3, tmp_path):
    """The server kills the saver as a request arrives. A tree of 101 MiB goes up in three parts, between two POSTs."""
    rng, checkpoints, env = random.Random(0), ju.Checkpoints(s3, keep=1), os.environ | {"TMPDIR": str(tmp_path)}
    checkpoints.save(0, np.zeros(1, np.uint8))
    for turn in range(20):
        size, writes = (101 * 2**20, iter(range(turn // 2 % 6))) if turn % 2 else (2**23, iter(range(rng.randrange(4))))
        confirmed = max(checkpoints.steps())
        with python(SAVER, s3, size, rng.randrange(2), stdout=subprocess.PIPE, env=env) as child:
            server.before = lambda method, left=writes, child=child: (
                method in ("PUT", "POST") and next(left, None) is None and child.kill()
            )
            confirmed = max([confirmed, *map(int, child.stdout)])
        server.before = None
        step, tree = checkpoints.restore()
        assert child.returncode == -9 and confirmed <= step <= confirmed + 1 and (tree == step).all()
        assert len(list(tmp_path.glob("*.partial"))) == 1, "each saver removes the last one's file, and leaves its own"
    checkpoints.save(200, "last")
    assert at(s3).files() == [f"step_00000200/{FILE}"]


@pytest.mark.slow
def test_a_run_resumes_with_nothing_on_the_disk(server, s3, tmp_path):
    options = dict(log_every=2, checkpoint_every=3, keep=2, background=True)
    expected, history = ju.fit(STEP, first_state(), BATCHES, 12, run_dir=tmp_path / "local", **options)

    def outage(step):
        if step == 8:
            ju.Checkpoints(f"{s3}/checkpoints").wait()
            server.before = lambda method: "503 Service Unavailable"
        return BATCHES(step)

    with pytest.raises(OSError, match=s3):
        ju.fit(STEP, first_state(), outage, 12, run_dir=s3, **options)
    server.before = None
    assert ju.Checkpoints(f"{s3}/checkpoints").steps() == [3, 6]
    state, resumed = ju.fit(STEP, first_state(), BATCHES, 12, run_dir=s3, **options)
    assert_array_equal(state.params["w"], expected.params["w"])
    assert untimed(resumed) == untimed(ju.load_history(s3)) == untimed(history)
    fsspec.filesystem("s3", skip_instance_cache=True).get(f"{s3}/", str(tmp_path / "copy"), recursive=True)
    assert ju.fit(STEP, first_state(), BATCHES, 12, run_dir=tmp_path / "copy", **options)[1] == resumed


@pytest.mark.parametrize("password", ["hunter2", "a@hunter2", "a/hunter2", "a:hunter2"])
def test_a_password_reaches_the_store_and_no_error(monkeypatch, password):
    url, asked = f"memory://me:{password}@host/run", []

    def refusing(self, path, **options):
        asked.append(path)
        raise RuntimeError(f"no way into {url}")

    def message(kind, call, *args):
        with pytest.raises(kind) as caught:
            call(*args)
        assert "***@host" in str(caught.value)
        return "".join(traceback.format_exception(caught.value))

    shown = [repr(ju.Checkpoints(url)), message(FileNotFoundError, ju.load_pytree, url)]
    shown += [message(ValueError, ju.load_pytree, bad) for bad in (Path(url), url.replace("memory", "nowhere"))]
    monkeypatch.setattr(MemoryFileSystem, "info", refusing)
    shown += [message(OSError, call, url) for call in (ju.load_pytree, ju.load_weights)]
    assert "hunter2" not in "".join(shown) and password in asked[0]


@pytest.mark.parametrize("url", ["memory://host:80/a@b", "memory://bucket/a:b@c", "zip://run::memory://bucket/a@b.zip"])
def test_what_is_no_password_is_shown(url):
    assert str(as_location("url", url)) == url
