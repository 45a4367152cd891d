import itertools

import huggingface_hub
import pytest
from hypothesis import settings
from safetensors.torch import save_file

from bench.machine import GPU, KERNELS
from bench.scenario import random_backbone
from data_shards.pack import pack
from engine.train import main
from tests.commands import fitted, write_photos

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.get_closest_marker("kernels") and KERNELS != "triton":
            item.add_marker(pytest.mark.skip(reason="needs an Ampere or newer GPU, or TRITON_INTERPRET=1"))


@pytest.fixture(scope="session", autouse=True)
def no_earlier_verdicts(tmp_path_factory):
    """The kernels' first-use check runs anew, and stays out of the user's cache. Downloaded weights are still found."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Six classes, each with 8 training and 4 test images."""
    return write_photos(tmp_path_factory.mktemp("photos"), ["ant", "bee", "cat", "dog", "eel", "fox"])


@pytest.fixture(scope="session")
def shards(photos, tmp_path_factory):
    return pack(photos, tmp_path_factory.mktemp("shards") / "animals", progress=False).folder


@pytest.fixture(scope="session")
def small_flags(tmp_path_factory):
    """Flags for a run that takes a second on the CPU: a random ViT of width 64 on five tokens."""
    weights = tmp_path_factory.mktemp("weights") / "small.safetensors"
    save_file(random_backbone("test_vit").model.state_dict(), weights)
    return [
        *("--backbone", "test_vit", "--weights", str(weights), "--image-size", "32", "--device", "cpu"),
        *("--ridge-width", "200", "--epochs", "2", "--batch-size", "6"),
    ]


@pytest.fixture
def train(shards, small_flags, tmp_path):
    """`train(*flags)` runs `engine.train` in this process, and returns the run's folder. Later flags win."""

    def run(*flags, out="run"):
        flags = list(map(str, flags))
        after = dict(itertools.pairwise(flags))
        method = after.get("--method", after.get("--recipe", "pearl").partition("-")[0])
        small = fitted(small_flags, method, trains=(method, after.get("--adapter")) != ("ranpac", "none"))
        main(["--shards", str(shards), *small, "--out", str(tmp_path / out), *flags])
        return tmp_path / out

    return run


@pytest.fixture
def refusal(capsys):
    """`refusal(call, *args)` is the one line with which the call ends, with a non-zero status."""

    def run(call, *args, **options):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            call(*args, **options)
        assert stop.value.code not in (0, None)
        (line,) = (line for line in capsys.readouterr().err.splitlines() if not line.startswith("task "))
        assert line.startswith("error: ")
        return line

    return run
