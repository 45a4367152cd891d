"""Machines without Triton, GPUs that PyTorch cannot use, old GPUs, and threads."""

import contextlib
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch.overrides import TorchFunctionMode

from engine import Hardware, Learner, NacreError, Settings
from engine.data import images
from engine.runtime.device import Runtime
from engine.runtime.kernels import OPS, Choice
from tests.commands import environment, read_results
from tests.models import CPU, small_learner, weights_of

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


def test_training_and_prediction_need_no_triton(shards, photos, small_flags, tmp_path):
    script = (
        "import sys; sys.modules['triton'] = None\n"  # as if it were not installed
        "from engine import predict, train\n"
        "train.main(sys.argv[2:]); predict.main([sys.argv[-1], sys.argv[1], '--json', '--device', 'cpu'])"
    )
    flags = [photos / "test" / "cat" / "000.png", "--shards", shards, *small_flags, "--out", tmp_path]
    done = subprocess.run([sys.executable, "-c", script, *flags], env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1])["label"] == "cat"
    assert set(read_results(tmp_path)["kernels"].values()) == {"library: on a CPU"}


def test_triton_on_a_cpu_is_refused(train, refusal):
    assert "--kernels triton needs a GPU" in refusal(train, "--kernels", "triton")


@no_gpu
@pytest.mark.parametrize(
    ("vendor", "kind", "visible", "device", "said"),
    [
        ("0x10de", "0x030200", None, "auto", True),
        ("0x10de", "0x030200", None, "cpu", False),
        ("0x10de", "0x030200", "", "auto", False),
        ("0x10de", "0x040300", None, "auto", False),  # NVIDIA's, but for sound
        ("0x8086", "0x030000", None, "auto", False),
    ],
)
def test_a_gpu_that_pytorch_cannot_use_is_named(
    train, tmp_path, monkeypatch, capsys, vendor, kind, visible, device, said
):
    (card := tmp_path / "bus" / "0000:01:00.0").mkdir(parents=True)
    (card / "vendor").write_text(f"{vendor}\n")
    (card / "class").write_text(f"{kind}\n")
    monkeypatch.setattr("engine.runtime.gpus.PCI_DEVICES", card.parent)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert read_results(train("--device", device, "--method", "simplecil"))["config"]["device"] == "cpu"
    assert ("there is an NVIDIA GPU, but PyTorch" in capsys.readouterr().err) == said


def test_a_gpu_without_bf16_keeps_pectp_out_of_fp16(monkeypatch):
    monkeypatch.setattr("engine.runtime.device.find_device", lambda *_: torch.device("cuda", 0))
    monkeypatch.setattr("engine.runtime.device.choose_kernels", lambda *_: Choice(dict.fromkeys(OPS, "old")))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert [Runtime.choose(Hardware(), own).precision for own in ("fp16", "bf16")] == ["fp16", "fp32"]
    assert Runtime.choose(Hardware(), "fp16").graphed
    with pytest.raises(NacreError, match="--precision bf16 needs"):
        Runtime.choose(Hardware(precision="bf16"), "fp16")


@pytest.fixture
def selection(monkeypatch):
    """Whether this thread is inside `Runtime.selected`."""
    local = threading.local()

    @contextlib.contextmanager
    def selected(_):
        local.depth = getattr(local, "depth", 0) + 1
        yield
        local.depth -= 1

    monkeypatch.setattr(Runtime, "selected", selected)
    return lambda: getattr(local, "depth", 0) > 0


def test_the_decoding_and_checkpoint_threads_select_the_device(train, selection, monkeypatch):
    seen = set()
    for module, name in [(images, "decode_samples"), (safetensors.torch, "save_file")]:

        def watched(*args, name=name, call=getattr(module, name)):  # noqa: B008
            if threading.current_thread() is not threading.main_thread():
                seen.add((name, selection()))
            return call(*args)

        monkeypatch.setattr(module, name, watched)
    train("--tasks", 2, "--method", "pectp")  # which keeps its test images too
    assert seen == {("decode_samples", True), ("save_file", True)}


def test_a_callers_own_thread_selects_the_device(shards, photos, small_flags, selection, tmp_path):
    class OnlyWhenSelected(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert selection() or function.__name__ not in ("linear", "matmul", "cpu"), function
            return function(*args, **(kwargs or {}))

    learner = small_learner(small_flags)
    with OnlyWhenSelected():
        learner.learn(shards, progress=False)
        learner.evaluate(shards, progress=False)
        learner.save(tmp_path / "model")
    loaded = Learner.load(tmp_path / "model", hardware=CPU)
    with OnlyWhenSelected():
        assert len(loaded.predict(photos / "test" / "cat")) == 4


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_learner_on_gpu_1_allocates_nothing_on_gpu_0(shards, photos, small_flags):
    settings, hardware = (
        Settings("ranpac", "test_vit", 32, ridge_width=200, epochs=1),
        Hardware("cuda:1", compile=False),
    )
    with torch.cuda.device(0):
        learner = Learner.create(settings, hardware=hardware, weights=weights_of(small_flags))
    torch.cuda.reset_peak_memory_stats(0)
    before = torch.cuda.memory_allocated(0)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(learner.learn, shards, progress=False).result()["test_images"] == 24
        assert len(thread.submit(learner.predict, photos / "test" / "cat").result()) == 4
    assert torch.cuda.max_memory_allocated(0) == before


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["pearl", "pectp"])
@pytest.mark.parametrize("flags", [("--fast",), ("--kernels", "library", "--no-compile")], ids=" ".join)
def test_a_run_on_the_gpu_follows_the_cpu(train, method, flags):
    flags = ("--method", method, "--tasks", 2, "--epochs", 3, "--precision", "fp32", *flags)
    cpu, gpu = (read_results(train(*flags, "--device", device, out=device)) for device in ("cpu", "cuda"))
    assert "CUDA graphs" in gpu["path"].split(", ")
    for actual, expected in zip(gpu["tasks"], cpu["tasks"], strict=True):  # the crops differ by a grey level or two
        assert actual["trace"]["loss"] == pytest.approx(expected["trace"]["loss"], rel=0.02)
