"""Nothing piles up from task to task. `bench/scale.py` shows the same in megabytes and milliseconds."""

import json

import pytest

from data_shards.pack import pack
from tests.commands import fitted, write_photos
from tests.runtime.launchers import finish, torchrun


@pytest.fixture(scope="module")
def eighty_classes(tmp_path_factory):
    root = tmp_path_factory.mktemp("eighty")
    return pack(
        write_photos(root / "photos", map(str, range(80)), train=2, test=0), root / "shards", progress=False
    ).folder


@pytest.mark.parametrize("method", ["pearl", "pectp"])
def test_memory_and_work_per_step_are_flat_over_40_tasks(eighty_classes, small_flags, tmp_path, method):
    (tmp_path / "zero.json").write_text('{"zero_optimization": {"stage": 2}}')
    flags = ["--shards", eighty_classes, *fitted(small_flags, method), "--method", method, "--tasks", 40, "--epochs", 1]
    flags += ["--out", tmp_path / "run", "--deepspeed-config", tmp_path / "zero.json"]
    output = finish(torchrun(2, "tests.runtime.footprint", *flags))
    first, *_, last = (
        json.loads(line.partition("footprint ")[2]) for line in output.splitlines() if "footprint {" in line
    )
    assert last["ops"] == first["ops"]
    # PEARL's position table gains two rows a task; one leaked optimiser would be far more.
    assert last["besides the model"] - first["besides the model"] <= 30 * 2 * 64 * 4
