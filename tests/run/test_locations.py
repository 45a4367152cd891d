"""Training on shards that are remote, or that another tool wrote."""

import functools
import http.server
import threading

import pytest
import webdataset

from tests.commands import read_results
from tests.models import assert_same_tensors


@pytest.mark.parametrize("method", ["pearl", "pectp"])
def test_a_server_that_drops_connections_gives_the_local_result(train, shards, tmp_path, monkeypatch, method):
    train, dropped = functools.partial(train, "--method", method), set()

    class Flaky(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, target):
            data = source.read()
            first = self.path.endswith(".tar") and self.path not in dropped
            dropped.update([self.path] * first)
            target.write(data[: len(data) // 2] if first else data)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Flaky, directory=shards)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            remote = train("--shards", f"http://me:secret@127.0.0.1:{server.server_port}/", out="remote")
        finally:
            server.shutdown()
    assert len(dropped) == 2
    assert_same_tensors(remote, train(out="local"))
    assert not any(b"secret" in path.read_bytes() for path in remote.rglob("*") if path.is_file())


def test_clip_benchmarks_layout_gives_the_packed_result(train, refusal, photos, tmp_path):
    folder, names = tmp_path / "foreign", sorted(path.name for path in (photos / "train").iterdir())
    for split in ("train", "test"):
        (folder / split).mkdir(parents=True)
        (folder / split / "nshards.txt").write_text("1")
        with webdataset.TarWriter(str(folder / split / "0.tar")) as writer:
            for n, path in enumerate(sorted((photos / split).glob("*/*.png"))):
                writer.write({"__key__": f"s{n:07}", "png": path.read_bytes(), "cls": names.index(path.parent.name)})
    (folder / "classnames.txt").write_text("\n".join(names))
    foreign, packed = train("--shards", folder, out="foreign-run"), train(out="packed")
    assert_same_tensors(foreign, packed)
    assert read_results(foreign)["matrix"] == read_results(packed)["matrix"]

    tar = folder / "train" / "0.tar"
    tar.write_bytes(tar.read_bytes()[:20480])
    assert "0.tar" in refusal(train, "--shards", folder, out="cut")
