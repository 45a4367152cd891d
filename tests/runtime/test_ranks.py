"""The number of ranks, the launcher, accumulation and ZeRO's stage do not change the result."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from data_shards.pack import pack
from engine.methods.registry import METHODS
from nacre_kernels.measure import error
from tests.commands import fitted, read_results, write_photos
from tests.runtime.launchers import deepspeed, finish, free_port, torchrun
from tests.runtime.recorder import record_alone

RECORDER = "tests.runtime.recorder"
PROMPTS = {"pearl": "memory", "pectp": "prompts"}
OTHERS = [name for name in METHODS if name not in PROMPTS]
# Each layout's extra flags, and its ZeRO stage.
LAYOUTS = {
    "1 rank, deepspeed": ([], 0),
    "2 ranks, torchrun, accumulating, ZeRO 2": (["--accumulate", 2], 2),
    "3 ranks, deepspeed, accumulating": (["--accumulate", 2], 0),
    "2 nodes of 2 and 1 ranks, torchrun, ZeRO 1": ([], 1),
}


@pytest.fixture(scope="module")
def jobs(shards, small_flags, tmp_path_factory):
    """Two tasks of 24 images in one shard. Batches of 5 do not divide among the ranks, and the last is ragged."""

    def job(method, *flags):
        flags = [] if method == "simplecil" else ["--batch-size", 5, *flags]
        return ["--shards", shards, *fitted(small_flags, method), "--method", method, "--tasks", 2, *flags]

    common = job("pearl")
    few = write_photos(tmp_path_factory.mktemp("few"), "abcd", train=1, test=1)
    return {
        "pearl": common,
        "pectp": job("pectp", "--loss.opg-divisor", 50, "--pectp.prompt-range", 0.02),
        "fp16": [*common, "--precision", "fp16", "--epochs", 1],
        "fast": [*common, "--fast", "--first-epochs", 1, "--epochs", 3],
        "encoded pool": job("l2p", "--pool.encoder", "--epochs", 1, "--batch-size", 13),
        "fewer samples than ranks": [
            *common,
            "--shards",
            pack(few, few.with_name("few-shards"), progress=False).folder,
        ],
        "streamed": job("pectp", "--cache-gb", 0, "--epochs", 1),
        **{name: job(name, "--epochs", 1, "--batch-size", 13) for name in OTHERS},
    }


@pytest.fixture(scope="module")
def alone(jobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    record_alone([[*flags, "--out", folder / name] for name, flags in jobs.items()])
    return folder


@pytest.fixture(scope="module", params=LAYOUTS)
def launched(request, jobs, alone, tmp_path_factory):
    """The folder with every job's run, and the launcher's output."""
    folder, (extra, stage) = tmp_path_factory.mktemp("launched"), LAYOUTS[request.param]
    if stage:
        (folder / "zero.json").write_text(
            json.dumps({"zero_optimization": {"stage": stage}, "train_batch_size": "auto"})
        )
        extra = [*extra, "--deepspeed-config", folder / "zero.json"]
    # Runs that one process began, and that these ranks resume in the middle of their first task.
    resumed = {f"{method} resumed": jobs[method] for method in PROMPTS}
    for method, name in zip(PROMPTS, resumed, strict=True):
        (folder / name).mkdir()
        shutil.copy(alone / method / "step-0-3.safetensors", folder / name / "progress.safetensors")
    # The other methods take the same path through the ranks, so two layouts are enough for them.
    chosen = {name: flags for name, flags in jobs.items() if "accumulating" in request.param or name not in OTHERS}
    everything = [[*flags, *extra, "--out", folder / name] for name, flags in (chosen | resumed).items()]
    (folder / "jobs.json").write_text(json.dumps(everything, default=str))
    ranks = int(request.param[0])
    if "nodes" in request.param:
        port = free_port()
        nodes = [torchrun(2 - node, RECORDER, folder / "jobs.json", nodes=2, node=node, port=port) for node in (0, 1)]
        return folder, "".join(map(finish, nodes))
    return folder, finish(
        (deepspeed if "deepspeed" in request.param else torchrun)(ranks, RECORDER, folder / "jobs.json")
    )


@pytest.mark.parametrize("method", PROMPTS)
def test_gradients_and_prompts(alone, launched, method):
    one, many = alone / method, launched[0] / method
    for task in (0, 1):  # after a task's first step, the momentum is the gradient
        expected, actual = (load_file(run / f"step-{task}-1.safetensors") for run in (one, many))
        assert error(actual["optimizer.momentum_buffer"], expected["optimizer.momentum_buffer"]) < 1e-5
    expected, actual = (load_file(run / "model.safetensors") for run in (one, many))  # ten steps on each task
    assert error(actual[PROMPTS[method]], expected[PROMPTS[method]]) < 1e-3
    assert error(actual["head.rows"], expected["head.rows"]) < 1e-3


def test_no_gradient_is_clipped(alone):
    assert load_file(alone / "pectp" / "step-0-1.safetensors")["optimizer.momentum_buffer"].norm() > 1


def test_alpha_follows_the_global_batch(alone, launched):
    expected, actual = (read_results(root / "pearl")["tasks"][1]["trace"] for root in (alone, launched[0]))
    assert actual["alpha"] == pytest.approx(expected["alpha"], abs=1e-5)
    assert actual["mae"] == pytest.approx(expected["mae"], abs=1e-3, rel=1e-2)
    assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-4)


def test_every_job_counts_each_sample_once(jobs, alone, launched):
    for name in (name for name in jobs if name not in OTHERS or (launched[0] / name).exists()):
        expected, actual = (load_file(root / name / "model.safetensors") for root in (alone, launched[0]))
        for key, tensor in expected.items():
            if key.startswith("classifier.") and tensor.is_floating_point():
                assert error(actual[key], tensor) < (1e-2 if name == "fp16" else 1e-3), (name, key)
        expected, actual = (read_results(root / name) for root in (alone, launched[0]))
        assert [task["test_images"] for task in actual["tasks"]] == [task["test_images"] for task in expected["tasks"]]
        assert name == "fp16" or actual["matrix"] == expected["matrix"], name


@pytest.mark.parametrize("method", PROMPTS)
def test_resuming_on_another_number_of_ranks(alone, launched, method):
    runs = launched[0] / f"{method} resumed", alone / method
    assert not (runs[0] / "step-0-3.safetensors").exists()
    assert error(*(load_file(run / "step-0-4.safetensors")["optimizer.momentum_buffer"] for run in runs)) < 1e-5
    assert error(*(load_file(run / "model.safetensors")[PROMPTS[method]] for run in runs)) < 1e-3


@pytest.mark.parametrize(
    ("name", "step", "limit"), [("pearl", "1-9", 1e-3), ("fp16", "1-1", 2e-2), ("encoded pool", "1-1", 1e-3)]
)
def test_a_generator_gets_the_whole_batchs_gradient(alone, launched, name, step, limit):
    """Compared apart, as PEARL's encoder has a small part of the gradient's norm."""
    actual, expected = (load_file(root / name / f"step-{step}.safetensors") for root in (launched[0], alone))
    moment = "optimizer.exp_avg" if "pool" in name else "optimizer.momentum_buffer"
    inside = slice(len(actual[moment]) // 2, -20_000)  # well within the encoder's blocks
    assert len(actual[moment][inside]) > 1000
    assert error(actual[moment][inside], expected[moment][inside]) < limit


def test_pearls_encoder_is_not_exchanged(launched):
    """A later step sends the head's 3 × 200 rows and scale, the prefixes' 2 × 4 × 128 values, and four scalars."""
    sent = json.loads((launched[0] / "pearl" / "sent-1-2.json").read_text())
    assert 601 + 1024 < sent < 2 * 601 + 1024 + 20  # ZeRO 2 reduces each of two parts. The encoder has 62,000


def test_only_rank_0_prints(launched):
    jobs = json.loads((launched[0] / "jobs.json").read_text())
    assert launched[1].count("the model and results.json are in") == len(jobs)


def test_one_ranks_failure_ends_all_with_its_message(shards, small_flags, tmp_path):
    flags, port = [*small_flags, "--out", tmp_path / "run"], free_port()
    folders = [shards, tmp_path / "missing"]
    nodes = [torchrun(1, "engine.train", "--shards", folders[n], *flags, nodes=2, node=n, port=port) for n in (0, 1)]
    for node in nodes:
        assert f"error: rank 1: {tmp_path / 'missing'} does not exist" in finish(node, status=None, timeout=120)


@pytest.mark.gpu
@pytest.mark.parametrize(("method", "stage"), [("pearl", 0), ("pectp", 2)])
def test_graphs_and_16_bits_under_deepspeed(train, shards, small_flags, tmp_path, method, stage):
    flags = ["--method", method, "--tasks", 2, "--device", "cuda"]
    (tmp_path / "zero.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
    extra = ["--out", tmp_path / "launched", "--deepspeed-config", tmp_path / "zero.json"]
    process = deepspeed(1, "engine.train", "--shards", shards, *fitted(small_flags, method), *flags, *extra, gpu=True)
    expected = load_file(train(*flags) / "model.safetensors")
    assert "torch.compile, CUDA graphs, DeepSpeed on 1 rank" in finish(process)
    actual = load_file(tmp_path / "launched" / "model.safetensors")
    assert error(actual[PROMPTS[method]], expected[PROMPTS[method]]) < 4 * torch.finfo(torch.bfloat16).eps
