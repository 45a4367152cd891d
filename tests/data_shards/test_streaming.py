"""Remote sets, read range by range through the disk cache."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from data_shards._remote import remote
from data_shards.errors import ShardError
from data_shards.locate import open_shards
from data_shards.pack import pack
from data_shards.read import read_images
from tests.data_shards.helpers import both_splits, put

TAR = "train-000000.tar"


@pytest.fixture
def packed(server, tmp_path):
    """Ten classes of 20 training images, in three tars."""
    for number in range(200):
        put(tmp_path, f"photos/train/{number % 10}/{number}.png")
    return pack(tmp_path / "photos", server.root / "pets", shard_mb=0.18, progress=False)


def tar_bytes(server):
    return sum(size for name, size in server.sent.items() if name.endswith(".tar"))


def cached_bytes(cache):
    return sum(path.stat().st_size for path in (cache / "nacre" / "ranges").iterdir() if path.is_file())


def test_a_class_costs_its_own_bytes_in_one_request_once(server, packed):
    rows = packed.train[packed.train["label"] == 1]
    for part in (rows[::-1], rows[:3]):
        assert read_images(open_shards(server.url), part) == read_images(packed, part)
    assert (server.requests[TAR], tar_bytes(server)) == (1, rows["size"].sum())


@pytest.mark.parametrize("ranges", [True, False], ids=["ranges", "no ranges"])
def test_faults_on_the_way_and_in_the_cache_are_mended(server, packed, cache, ranges):
    server.ranges, server.faults = ranges, {TAR: ["alter", "endless", "drop unannounced"]}
    assert both_splits(open_shards(server.url)) == both_splits(packed)
    for path in filter(lambda path: path.is_file(), (cache / "nacre" / "ranges").iterdir()):
        path.write_bytes(path.read_bytes()[::-1])
    assert both_splits(open_shards(server.url)) == both_splits(packed)


@pytest.mark.parametrize("ranges", [True, False], ids=["ranges", "no ranges"])
def test_a_set_larger_than_the_cache_is_read_in_any_order(server, packed, cache, ranges):
    total = sum(shard.bytes for shard in packed.shards)
    server.ranges, shards = ranges, open_shards(server.url, disk_cache_gb=total / 4e9)
    for row in np.random.default_rng(0).permutation(200)[: 200 if ranges else 10]:
        assert read_images(shards, shards.train[[row]]) == read_images(packed, packed.train[[row]])
        assert cached_bytes(cache) <= (total / 4 if ranges else packed.shards[0].bytes)
    assert tar_bytes(server) < 3.1 * total or not ranges  # each piece twice, then single samples


@pytest.mark.parametrize("cache_gb", [1, 1e-4], ids=["roomy", "evicting"])
def test_processes_share_the_cache(server, packed, cache_gb):
    code = (
        "import sys, zlib; from data_shards.locate import open_shards;"
        "shards = open_shards(sys.argv[1], disk_cache_gb=float(sys.argv[2])); print(flush=True); input();"
        "shards.remote.prefetch(shards.train);"
        "print(all(list(map(zlib.crc32, shards.remote.records(shards.train))) == shards.train['crc32'].tolist()"
        " for _ in range(5)))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    started = [subprocess.Popen([sys.executable, "-c", code, server.url, str(cache_gb)], **pipes) for _ in range(3)]
    for process in started:
        process.stdout.readline()
    for process in started:
        print(file=process.stdin, flush=True)
    assert [process.communicate(timeout=60)[0] for process in started] == ["True\n"] * 3
    assert (tar_bytes(server) == packed.train["size"].sum()) == (cache_gb == 1)


def test_a_stall_is_reported_and_given_up(server, packed, monkeypatch, caplog):
    monkeypatch.setattr(remote, "SILENCE", 0.2)
    shards, server.faults = open_shards(server.url), {TAR: ["stall"] * 4}
    with pytest.raises(ShardError, match=f"{TAR} .no reply.; tried 4 times"):
        read_images(shards, shards.train[:1])
    assert "no reply); trying again" in caplog.text


@pytest.mark.parametrize("command", ["verify", "train"])
def test_ctrl_c_ends_a_stalled_download(server, packed, small_flags, tmp_path, command):
    """Waiting for the transfers would take four time-outs, which here are longer than the test waits."""
    server.faults = {shard.name: ["stall"] * 99 for shard in packed.shards}
    flags = [server.url] if command == "verify" else ["--shards", server.url, *small_flags, "--out", tmp_path / "run"]
    code = (
        "import signal; from data_shards._remote import remote; from engine.__main__ import main;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); remote.SILENCE = 999; main()"
    )
    with subprocess.Popen([sys.executable, "-c", code, command, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert server.stalled.wait(120)
            process.send_signal(signal.SIGINT)
            assert "interrupted" in process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 130
