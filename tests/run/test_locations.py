"""Training on shards that are remote, or that another tool wrote."""

import functools

import pytest
import webdataset

from bench.server import serving
from tests.commands import read_results
from tests.models import assert_same_tensors


@pytest.mark.parametrize(("method", "ranges"), [("pearl", True), ("nacre", True), ("pectp", False)])
def test_a_flaky_server_and_a_tiny_cache_give_the_local_result(train, shards, tmp_path, monkeypatch, method, ranges):
    """The cache holds a tenth of the set. PEARL keeps nothing in memory either."""
    train = functools.partial(train, "--method", method)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    flags = ["--disk-cache-gb", sum(tar.stat().st_size for tar in shards.glob("*.tar")) / 1e10]
    with serving(shards) as server:
        server.ranges, server.faults = ranges, {tar.name: ["drop"] for tar in shards.glob("*.tar")}
        url = server.url.replace("//", "//me:secret@")
        remote = train("--shards", url, *flags, *["--cache-gb", 0] * (method == "pearl"), out="remote")
    assert not any(server.faults.values())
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
