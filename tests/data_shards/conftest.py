import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from data_shards._remote import remote


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The user's cache, empty."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Handler(BaseHTTPRequestHandler):
    """Serves `server.root`. `server.faults` lists what goes wrong with the next requests for each file."""

    def do_GET(self):
        url = urlsplit(self.path)
        path = self.server.root / unquote(url.path).lstrip("/")
        self.server.requests[path.name] += 1
        if self.server.access not in (None, (self.headers["Authorization"], url.query)):
            return self.send_error(403)
        if not path.is_file():
            return self.send_error(404)
        data, faults = path.read_bytes(), self.server.faults.get(path.name)
        fault = faults.pop(0) if faults else None
        if fault == "busy":
            return self.send_error(503)
        self.send_response(200)
        if fault != "drop unannounced":
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data if fault is None else data[::-1] if fault == "alter" else data[: len(data) // 5])

    def do_HEAD(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.requests, server.faults, server.access = tmp_path / "served", Counter(), {}, None
        server.url = f"http://127.0.0.1:{server.server_port}/pets"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
