"""A local HTTP server of a folder, which can be slow or faulty, for the tests and benchmarks of remote shards."""

import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

BURST = 1 << 16


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, root: Path, latency: float, bandwidth: float) -> None:
        """`bandwidth`, in bytes a second, is shared by all connections."""
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.latency, self.bandwidth = root, latency, bandwidth
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: Counter[str] = Counter()  # by file name
        self.sent: Counter[str] = Counter()  # bytes
        self.faults: dict[str, list[str]] = {}  # what goes wrong with the next requests for a file
        self.access: tuple[str, str] | None = None  # the Authorization header and the query that it demands
        self.ranges, self.missing_status = True, 404
        self.stalled, self.ending, self.counting = threading.Event(), threading.Event(), threading.Lock()
        self._free_at = 0.0

    def take_turn(self, name: str, size: int) -> None:
        with self.counting:
            self.sent[name] += size
            self._free_at = done = max(self._free_at, time.monotonic()) + size / self.bandwidth
        time.sleep(max(0, done - time.monotonic()))


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        server, url = self.server, urlsplit(self.path)
        path = server.root / unquote(url.path).lstrip("/")
        with server.counting:
            server.requests[path.name] += 1
            fault = server.faults[path.name].pop(0) if server.faults.get(path.name) else None
        time.sleep(server.latency)
        if server.access not in (None, (self.headers["Authorization"], url.query)):
            return self.send_error(403)
        if not path.is_file() or fault == "busy":
            return self.send_error(503 if fault else server.missing_status)
        if fault == "stall":
            server.stalled.set()
            server.ending.wait()
            return
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "") if server.ranges else None
        with path.open("rb") as file:
            file.seek(int(span[1]) if span else 0)
            data = file.read(int(span[2]) + 1 - int(span[1]) if span else -1)
        self.send_response(206 if span else 200)
        if fault not in ("drop unannounced", "endless"):
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        data = data[::-1] if fault == "alter" else data[: len(data) // 5] if "drop" in str(fault) else data
        with suppress(ConnectionError):
            for start in range(0, len(data), BURST):
                server.take_turn(path.name, len(burst := data[start : start + BURST]))
                self.wfile.write(burst)
            while fault == "endless" and not server.ending.is_set():
                self.wfile.write(bytes(BURST))

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving(root: Path, latency: float = 0, bandwidth: float = float("inf")) -> Iterator[Server]:
    with Server(root, latency, bandwidth) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.ending.set()
            server.shutdown()
