import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

import pytest
import webdataset

from data_shards import cli
from data_shards.errors import ShardError
from data_shards.index import ShardSet
from data_shards.pack import pack
from tests.data_shards.helpers import command, encode, noise, put


@pytest.fixture
def source(tmp_path):
    for number in range(3):
        put(tmp_path, f"photos/train/a/{number}.png", encode(noise(64, 64, number)))
    return tmp_path / "photos"


def test_bad_files_are_listed_then_skipped_and_the_set_verifies(source, tmp_path):
    put(source, "train/a/empty.jpg", b"")
    put(source, "train/a/cut.jpg", encode(noise(64, 64), "JPEG")[:1500])
    out = tmp_path / "new/parents/set"
    refused = command("pack", source, out)
    assert (refused.returncode, len(refused.stderr.splitlines())) == (1, 3)
    assert "--skip-bad" in refused.stderr
    assert list(tmp_path.iterdir()) == [source]

    skipped = command("pack", source, out, "--skip-bad")
    assert skipped.returncode == 0
    assert "1 class, 3 train and 0 test images" in skipped.stdout
    assert "evaluate nothing" in skipped.stdout
    for result in (refused, skipped):
        assert f"{source}/train/a/empty.jpg: empty file" in result.stderr
        assert f"{source}/train/a/cut.jpg: damaged image" in result.stderr
    assert list(out.parent.iterdir()) == [out]
    assert out.stat().st_mode == source.stat().st_mode

    assert command("verify", out).returncode == 0
    tar = out / "train-000000.tar"
    tar.write_bytes(tar.read_bytes()[:-1] + b"x")
    damaged = command("verify", out)
    assert (damaged.returncode, len(damaged.stderr.splitlines())) == (1, 1)
    assert str(tar) in damaged.stderr


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--skipbad"], "--skipbad"),
        (["--holdout", "20"], "--holdout"),
        (["--workers", "0"], "--workers"),
        (["--shard-mb", "0"], "--shard-mb"),
    ],
)
def test_a_wrong_flag_is_named(source, tmp_path, flags, named):
    result = command("pack", source, tmp_path / "out", *flags)
    assert result.returncode != 0
    assert named in result.stderr
    assert "Traceback" not in result.stderr


def test_nothing_is_overwritten(source, tmp_path):
    digest = pack(source, tmp_path / "set", progress=False).digest
    data = put(tmp_path, "other/thesis.txt", b"years of work")
    for name in ("set", "other", "other/thesis.txt", "photos"):
        with pytest.raises(ShardError, match="never overwritten"):
            pack(source, tmp_path / name, progress=False)
    assert ShardSet.open(tmp_path / "set").digest == digest
    assert (tmp_path / "other/thesis.txt").read_bytes() == data


@pytest.mark.parametrize("event", ["interrupt", "source changes", "out appears"])
def test_trouble_while_writing_leaves_no_set(source, tmp_path, monkeypatch, event):
    write = webdataset.TarWriter.write

    def troubled(self, sample):
        write(self, sample)
        if event == "interrupt":
            raise KeyboardInterrupt
        put(tmp_path, "photos/train/a/2.png" if event == "source changes" else "shards/out/mine.png")

    monkeypatch.setattr(webdataset.TarWriter, "write", troubled)
    with pytest.raises({"interrupt": KeyboardInterrupt, "source changes": ShardError, "out appears": OSError}[event]):
        pack(source, tmp_path / "shards/out", progress=False)
    left = [path.name for path in (tmp_path / "shards").rglob("*")]
    assert left == (["out", "mine.png"] if event == "out appears" else [])


def test_the_commands_start_and_open_a_local_set_without_torch_or_fsspec(source, tmp_path):
    code = (
        "import sys, data_shards.pack, data_shards.verify, data_shards.adopt;"
        "data_shards.locate.open_shards(sys.argv[1]); sys.exit('torch' in sys.modules or 'fsspec' in sys.modules)"
    )
    folder = pack(source, tmp_path / "set", progress=False).folder
    assert subprocess.run([sys.executable, "-c", code, folder]).returncode == 0


@dataclass(frozen=True)
class Options:
    mode: Literal["fast", "slow"] = "fast"
    tasks: int = 1

    def __post_init__(self):
        if self.tasks < 1:
            raise ValueError("--tasks must be positive")


@pytest.mark.parametrize(
    ("args", "error", "status", "text"),
    [
        (["--mode", "quick"], None, 2, "quick"),
        (["--tasks", "x"], None, 2, "--tasks"),
        (["--tasks", "0"], None, 2, "--tasks must be positive"),
        (["--task-s", "2"], None, 2, "--task-s"),
        ([], ArithmeticError("the loss is not finite"), 1, "the loss is not finite"),
        ([], OSError(28, "No space left on device"), 1, "No space left"),
        ([], KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_run_ends_in_a_plain_message(capsys, args, error, status, text):
    def main(options):
        raise error

    with pytest.raises(SystemExit) as stop:
        cli.run(Options, main, prog="demo", errors=(ArithmeticError,), args=args)
    message = capsys.readouterr().err
    assert stop.value.code == status
    assert text in message
    assert error is None or message.splitlines() == [message.strip()]  # tyro lays out its own
