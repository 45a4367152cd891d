"""A run's folder keeps what is not Nacre's, and notices damage to what is."""

import errno
import json
import os
import shutil
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from data_shards.files import replacing
from engine import Learner, NacreError, predict
from engine.run.checkpoints import Checkpoints
from engine.store import files
from tests.commands import read_results
from tests.models import CPU, contents, weights_of

NAMES = ["results.json", "model.json", "model.safetensors", "progress.safetensors", "backbone.safetensors"]


@pytest.fixture
def paused(train, refusal, monkeypatch, tmp_path):
    """Within its second task."""
    keep = Checkpoints.keep
    with monkeypatch.context() as patch:
        patch.setattr(
            Checkpoints, "keep", lambda self, state: (setattr(self, "stopping", state.task), keep(self, state))
        )
        refusal(train, "--method", "pectp")
    return tmp_path / "run"


def test_weights_in_the_folder_are_used_where_they_lie(train, small_flags, tmp_path):
    (tmp_path / "run").mkdir()
    mine = shutil.copy(weights_of(small_flags), tmp_path / "run" / "backbone.safetensors")
    before = contents(mine.parent)
    assert len(Learner.load(train("--weights", mine), hardware=CPU).classes) == 6
    assert contents(mine.parent)[mine] == before[mine]


@pytest.mark.parametrize("name", [*NAMES, "events.out.tfevents.nacre"])
def test_a_strangers_file_is_never_replaced(train, refusal, small_flags, tmp_path, name):
    (tmp_path / "run").mkdir()
    mine = shutil.copy(weights_of(small_flags), tmp_path / "run" / name)
    (lock := tmp_path / "run" / ".lock").write_text("also mine")
    before = contents(mine.parent)
    assert name in refusal(train)
    assert contents(mine.parent) == before
    assert lock.read_text() == "also mine"


def test_nor_is_one_that_was_put_into_a_runs_folder(train, refusal, paused):
    (paused / "results.json").write_text('{"mine": 1}')
    assert "results.json was not written by Nacre" in refusal(train, "--method", "pectp")
    assert read_results(paused) == {"mine": 1}


@pytest.mark.parametrize("name", ["model.safetensors", "progress.safetensors"])
@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(in_header=st.booleans(), place=st.integers(0, 2**30), bit=st.integers(0, 7))
def test_any_flipped_bit_is_refused(paused, name, in_header, place, bit):
    data = bytearray((paused / name).read_bytes())
    header = 8 + int.from_bytes(data[:8], "little")
    data[place % header if in_header else header + place % (len(data) - header)] ^= 1 << bit
    (damaged := paused.with_name(name)).write_bytes(data)
    with pytest.raises(NacreError, match=f"{name} is damaged"):
        files.read(damaged)


def test_the_commands_name_a_damaged_file(train, refusal, paused, photos):
    def flip_last_bit(name):
        data = (paused / name).read_bytes()
        (paused / name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))

    for name in ("progress.safetensors", "model.safetensors"):
        flip_last_bit(name)
        assert f"{name} is damaged" in refusal(train, "--method", "pectp")
        flip_last_bit(name)
    train("--method", "pectp")
    flip_last_bit("model.safetensors")
    assert "model.safetensors is damaged" in refusal(train, "--method", "pectp")
    assert "model.safetensors is damaged" in refusal(predict.main, [str(paused), str(photos)])


@pytest.mark.parametrize("kept", [0, 5, 1000])
def test_cut_results_are_rebuilt(train, kept):
    path = train("--method", "simplecil") / "results.json"
    whole = path.read_bytes()
    path.write_bytes(whole[:kept])
    train("--method", "simplecil")
    assert json.loads(path.read_bytes()) == json.loads(whole)


def test_a_finished_run_in_a_read_only_folder_prints_its_results(train, capsys):
    """Permissions do not bind root, so the refusals come from an audit hook."""
    run = train("--method", "simplecil")
    final, frozen = read_results(run)["final_accuracy"], [str(run)]
    (run / "results.json").unlink()

    def refuse_writes(event, args):
        writes = event == "os.mkdir" or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
        if frozen and writes and str(args[0]).startswith(f"{frozen[0]}/"):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), args[0])

    sys.addaudithook(refuse_writes)
    capsys.readouterr()
    train("--method", "simplecil")
    frozen.clear()
    assert f"final {final:.2f}%" in capsys.readouterr().out
    assert not (run / "results.json").exists()


def test_a_write_removes_what_a_killed_one_left_but_not_what_a_live_one_has(tmp_path):
    (left := tmp_path / ".file.12345678.nacre-partial").mkdir()
    with replacing(tmp_path / "file") as first:
        first.write_text("first")
        with replacing(tmp_path / "file") as second:
            second.write_text("second")
        assert not left.exists()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "first")]
