"""No kernel is trusted unseen: one that is wrong, slow or does not compile gives way to the library's ops."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from engine.errors import NacreError
from engine.runtime.device import Runtime
from engine.runtime.world import World
from engine.settings import Hardware
from nacre_kernels import add_norm, crop, mlp, opg, prefix_attention, probes
from nacre_kernels.dispatch import LIBRARY, Kernels
from nacre_kernels.measure import error
from tests.commands import ROOT, fitted, read_results, run_module
from tests.numerics import DEVICE, DTYPES

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def choose(kernels="auto", world=None):
    return Runtime.choose(Hardware(device=DEVICE, precision="fp16", kernels=kernels), "fp16", world)


@pytest.fixture
def verdicts(monkeypatch):
    """Stands in for the probes: `faults` by op, an exception to raise, and the ops that were `checked`."""
    faults, checked = {}, []

    def fault(op, *_):
        checked.append(op)
        if isinstance(faults.get(op), Exception):
            raise faults[op]
        return faults.get(op)

    monkeypatch.setattr(probes, "fault", fault)
    monkeypatch.setattr(probes, "slowness", lambda *_: 0.5)
    return faults, checked


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", Kernels._fields)
def test_the_kernels_pass(op, dtype):
    with torch.inference_mode():  # as a caller of `Learner.load` may be
        assert probes.fault(op, torch.device(DEVICE), dtype) is None


@pytest.mark.parametrize("factor", [1.02, torch.nan])
@pytest.mark.parametrize(
    ("module", "name"),
    [
        (crop, "launch"),
        *((m, name) for m in (add_norm, mlp, opg, prefix_attention) for name in ("forward_op", "backward_op")),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_small_error_in_either_direction_is_found(monkeypatch, module, name, factor):
    right = getattr(module, name)

    def wrong(*args):
        first = result = right(*args)
        while not isinstance(first, torch.Tensor):
            first = first[0]
        first *= factor
        return result

    monkeypatch.setattr(module, name, wrong)
    assert "wrong results" in probes.fault(module.__name__.partition(".")[2], torch.device(DEVICE), torch.float16)


def test_a_run_replaces_a_wrong_kernel_and_one_that_does_not_compile(train, shards, small_flags, tmp_path):
    package = shutil.copytree(ROOT / "kernels" / "nacre_kernels", tmp_path / "broken" / "nacre_kernels")
    for name, right, wrong in [
        ("prefix_attention.py", "grad_k *= D**-0.5", "grad_k *= -(D**-0.5)"),
        ("crop.py", "tl.arange(0, ROWS)", "tl.arange(0, ROWS + 1)"),
    ]:
        source = (package / name).read_text(encoding="utf-8")
        assert right in source
        (package / name).write_text(source.replace(right, wrong), encoding="utf-8")
    (plan := tmp_path / "plan.json").write_text('[["ant", "bee"]]')
    flags = ["--task-classes", plan, "--method", "pectp", "--epochs", 1, "--batch-size", 1, "--validation", 0.75]
    flags += ["--device", DEVICE, "--precision", "fp32", "--no-compile", "--pectp.no-fusion", "--pectp.tokens", 1]
    flags += ["--image-size", 16]
    command = ["engine.train", "--shards", shards, *fitted(small_flags, "pectp"), *flags, "--out", tmp_path / "run"]

    done = run_module(*command, cwd=package.parent)
    assert done.returncode == 0, done.stderr
    notes = [line for line in done.stderr.splitlines() if "the library's ops replace" in line]
    assert sum("prefix_attention (wrong results" in line for line in notes) == 1
    assert sum("crop (does not compile" in line for line in notes) == 1
    record = read_results(tmp_path / "run")["kernels"]
    assert record["prefix_attention"].startswith("library: wrong results")
    assert record["add_norm"] == "triton"
    expected = train(*flags, "--kernels", "library", out="library")
    assert error(*(load_file(run / "model.safetensors")["prompts"] for run in (tmp_path / "run", expected))) < 1e-3


def test_triton_never_falls_back_and_library_checks_nothing(verdicts):
    faults, checked = verdicts
    faults["mlp"] = "wrong"
    assert choose("library").kernels == LIBRARY
    assert not checked
    with pytest.raises(NacreError, match=r"--kernels triton cannot run mlp \(wrong\)"):
        choose("triton")


@pytest.mark.parametrize("change", ["source_digest", "triton.__version__"])
def test_a_verdict_lasts_until_its_subject_changes(verdicts, monkeypatch, change):
    faults, checked = verdicts
    faults["opg"] = "wrong"
    assert choose().kernels == choose().kernels == Kernels(opg=False)
    assert checked == list(Kernels._fields)
    faults.clear()
    monkeypatch.setattr(f"engine.runtime.kernels.{change}", (lambda: "new") if change == "source_digest" else "99")
    assert choose().kernels == Kernels()


def test_bad_luck_is_not_remembered_and_a_cache_is_not_needed(verdicts, tmp_path):
    faults, _ = verdicts
    faults["mlp"] = torch.OutOfMemoryError("busy")
    assert choose().kernels == Kernels(mlp=False)
    faults.clear()
    for path in (tmp_path / "cache").rglob("verdict.json"):
        path.write_text('{"verd')
    assert choose().kernels == Kernels()
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()  # so that nothing can be written below it
    assert choose().kernels == Kernels()


def test_all_ranks_replace_what_one_must(verdicts):
    class WithAnother(World):
        def collect(self, value):
            return [value, {"add_norm": "wrong"} if isinstance(value, dict) else value]

    assert choose(world=WithAnother()).kernels == Kernels(add_norm=False)


def test_where_nobody_has_timed_a_kernel_the_slower_way_loses(verdicts, monkeypatch):
    monkeypatch.setattr("engine.runtime.kernels.architecture", lambda: 86)
    monkeypatch.setattr(probes, "slowness", lambda op, *_: 1.5 if op == "mlp" else 0.7)
    assert choose().choice.replaced == {"mlp": "1.50 times the library's time here"}
    assert choose("triton").kernels == Kernels()


@pytest.mark.parametrize("op", probes.TILED)
def test_the_timing_takes_the_kernel_and_then_the_library(op, monkeypatch):
    calls, module, seconds = [], getattr(probes, op).__module__, probes.seconds
    launch = (mlp if op == "mlp" else prefix_attention).backward_op
    monkeypatch.setattr(f"{module}.backward_op", lambda *args: calls.append(1) or launch(*args))

    def counted(call, device):
        calls.clear()
        assert seconds(call, device) > 0
        return 3.0 if calls else 2.0

    monkeypatch.setattr(probes, "seconds", counted)
    assert probes.slowness(op, torch.device(DEVICE), torch.float16) == 1.5


def test_a_t4_takes_the_library_in_one_line(verdicts, monkeypatch, capsys):
    monkeypatch.setattr("engine.runtime.kernels.architecture", lambda: 75)
    assert choose().kernels == LIBRARY
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_with_no_c_compiler_nothing_is_compiled(monkeypatch, capsys):
    def fail(_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(probes, "launch_anything", fail)
    runtime = choose()
    assert (runtime.kernels, runtime.choice.triton_works, runtime.compiled) == (LIBRARY, False, False)
    (line,) = capsys.readouterr().err.splitlines()
    assert "C compiler" in line
