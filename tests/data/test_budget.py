import pytest

from engine.data.budget import host_memory


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": "5000\n", "slurm/job/step/memory.max": "max\n"}),
        ("3:cpu:/\n2:memory:/docker/abc", {"memory/memory.limit_in_bytes": "5000\n"}),
    ],
    ids=["a scheduler's job, cgroup v2", "a container, cgroup v1"],
)
def test_the_caches_respect_a_memory_limit(tmp_path, membership, files):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path / "cgroup", tmp_path) == 5000
