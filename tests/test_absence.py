"""Refusals, failing disks and missing locks, none of which may pass for "not there". All servers are on loopback."""

import errno
import fcntl
import http.server
import os
import threading
import time
import traceback
from urllib.parse import unquote, urlsplit

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import jaxutils as ju
from jaxutils._files import paths
from jaxutils._files.atomic import replacing, sync


@pytest.fixture
def web(monkeypatch):
    """A server that answers each path from `web.pages`, or else with `web.status`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            server.asked.append((self.command, self.path))
            status, body, headers = server.pages.get(urlsplit(self.path).path, (server.status, b"", {}))
            self.send_response(status, f"about {unquote(self.path.rpartition('=')[2])}" if server.echoes else None)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = answer

        def log_message(self, *arguments):
            pass

    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages, server.asked, server.status, server.echoes = {}, [], 404, False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def shown(caught):
    return "".join(traceback.format_exception(caught.value, limit=0))


@pytest.mark.parametrize("status", [404, 401, 403, 429, 503])
def test_only_not_found_is_absent(web, status):
    web.status, web.echoes = status, True
    for load in (ju.load_pytree, ju.load_weights, lambda url: ju.Checkpoints(url).restore()):
        for url in (f"{web.url}/run?expires=1&sig=made%2Fup/key", web.url.replace("//", "//made-up@") + "/run"):
            with pytest.raises(OSError, match="/run") as caught:
                load(url)
            assert isinstance(caught.value, FileNotFoundError) == (status == 404) and "made" not in shown(caught)


def test_a_server_s_failure_is_not_damage(web):
    web.status = 503
    with pytest.raises(OSError, match="503"):
        ju.Checkpoints(f"{web.url}/run").extra(1)


def test_a_connection_that_fails_is_not_absence(web):
    web.RequestHandlerClass.do_GET = web.RequestHandlerClass.do_HEAD = lambda handler: None
    with pytest.raises(OSError, match="Cannot use") as caught:
        ju.load_pytree(f"{web.url}/run")
    assert not isinstance(caught.value, FileNotFoundError)


def test_a_signed_link_opens_and_a_redirect_s_signature_is_hidden(web, tmp_path):
    ju.save_pytree("kept", tmp_path)
    web.pages["/run/tree.safetensors"] = 200, (tmp_path / "tree.safetensors").read_bytes(), {}
    assert (
        ju.load_pytree(f"{web.url}/run?sig=a/b") == ju.load_weights(f"{web.url}/run/tree.safetensors?sig=a/b") == "kept"
    )
    assert {path for _, path in web.asked} == {"/run/tree.safetensors?sig=a/b"}
    web.pages["/model"], web.status = (302, b"", {"Location": f"{web.url}/store?sig=made-up"}), 403
    with pytest.raises(PermissionError, match="403") as caught:
        ju.load_weights(f"{web.url}/model")
    assert "made-up" not in shown(caught)


@pytest.mark.parametrize("answers", ["layout", "info"])
def test_a_zonal_bucket_is_not_written(monkeypatch, answers):
    class Google(MemoryFileSystem):
        """Stands in for gcsfs, which may look for a metadata server. A bucket is named after its `locationType`."""

        protocol = "gs"
        _strip_protocol = classmethod(lambda cls, path: "/" + path.removeprefix("gs://").strip("/"))

        def call(self, method, path, bucket, json_out):
            assert (method, path, answers) == ("GET", "b/{}/storageLayout", "layout")
            return {"locationType": bucket.strip("/")}

        def info(self, path):
            return {"storageClass": "RAPID"} if (path, answers) == ("/zone", "info") else super().info(path)

    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda protocol: Google)
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url, **options: (Google(), Google._strip_protocol(url)))
    paths._is_zonal.cache_clear()
    with pytest.raises(ValueError, match="gs://zone/run.*zonal bucket"):
        ju.save_pytree(1, "gs://zone/run")
    ju.save_pytree(1, "gs://region/run")
    assert ju.load_pytree("gs://region/run") == 1 and not Google().find("/zone")


def test_an_object_is_rewritten_once_a_second(monkeypatch, tmp_path):
    monkeypatch.undo()
    moments, put, url = [], MemoryFileSystem.put_file, f"memory://paced/{tmp_path.name}"
    monkeypatch.setattr(MemoryFileSystem, "put_file", lambda *given: moments.append(time.monotonic()) or put(*given))
    ju.save_pytree(1, url)
    ju.save_pytree(2, url)
    assert moments[1] - moments[0] >= 1 and ju.load_pytree(url) == 2
    monkeypatch.setattr(time, "sleep", (waited := []).append)
    ju.save_pytree(3, f"{url}/other")
    assert not any(waited)


def test_a_failing_disk_is_not_an_empty_one(monkeypatch, tmp_path):
    def failing(path, **options):
        if "tree.safetensors" in str(path):
            raise OSError(errno.EIO, "Input/output error")
        return stat(path, **options)

    ju.save_pytree(1, tmp_path)
    stat = os.stat
    monkeypatch.setattr(os, "stat", failing)
    monkeypatch.setattr(type(tmp_path), "is_file", os.path.isfile)  # as from Python 3.14 on
    for load in (ju.load_pytree, ju.load_weights):
        with pytest.raises(OSError, match="Input/output"):
            load(tmp_path)


def test_without_locks_only_an_old_temporary_file_is_removed(monkeypatch, tmp_path):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    (old := tmp_path / ".notes.0123456789abcdef.partial").touch()
    os.utime(old, (1, 1))
    with replacing(tmp_path / "notes") as slow:
        slow.write(b"slow")
        ju.save_pytree(1, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["notes", "tree.safetensors"]


def test_at_a_url_only_an_old_temporary_file_is_removed(monkeypatch, tmp_path):
    run = paths.as_location("url", f"memory://leftovers/{tmp_path.name}")
    (partial := run / "step_00000007/.tree.safetensors.0123456789abcdef.partial").write_bytes(b"")
    ju.Checkpoints(run).save(1, "one")
    assert paths.exists(partial)
    later = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    ju.Checkpoints(run).save(2, "two")
    assert not paths.exists(partial)


def test_a_file_is_synced_through_a_descriptor_that_can_write(monkeypatch, tmp_path):
    modes = []
    monkeypatch.delattr(fcntl, "F_FULLFSYNC", raising=False)
    monkeypatch.setattr(os, "fsync", lambda file: modes.append(fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE))
    (tmp_path / "rows").write_bytes(b"kept")
    sync(tmp_path / "rows")
    assert modes == [os.O_WRONLY] and (tmp_path / "rows").read_bytes() == b"kept"
