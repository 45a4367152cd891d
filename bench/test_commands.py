"""Whole runs of `engine.train`. They have no baseline in the same run: a stock one would take most of an hour."""

import functools
import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import pytest
from safetensors.torch import save_file

from bench.conftest import Measure
from bench.datasets import noise_pngs, real_jpegs, write_cifar100, write_folder
from bench.machine import DEVICE, GPU, KERNELS, synchronize
from bench.scenario import RandomBatch, random_backbone
from bench.test_steps import BACKBONES, HARDWARE, Case
from data_shards.pack import pack
from engine.model.step import Stepper
from engine.train import main

BACKBONE = "ViT-B" if GPU else "ViT-Ti"
FAST_MAY_COST = 0.5  # points of accuracy


def results_in(out: Path) -> dict[str, Any]:
    results = json.loads((out / "results.json").read_text())
    assert results["finished"]
    return results


def command(*flags: object, **environment: str) -> None:
    arguments = [sys.executable, "-m", "engine.train", "--kernels", KERNELS, *map(str, flags)]
    done = subprocess.run(arguments, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory: pytest.TempPathFactory) -> list[object]:
    weights = tmp_path_factory.mktemp("weights") / "random.safetensors"
    save_file(random_backbone(BACKBONES[BACKBONE], 224).model.state_dict(), weights)
    return ["--backbone", BACKBONES[BACKBONE], "--weights", weights]


@pytest.fixture(scope="module")
def small(backbone: list[object], tmp_path_factory: pytest.TempPathFactory) -> tuple[list[object], dict[str, str]]:
    """A run that is nearly all start-up, and compiler caches that only the first such run finds empty."""
    root = tmp_path_factory.mktemp("small")
    shards = pack(write_folder(root / "folder", noise_pngs(), 6, 8, 4), root / "shards", progress=False)
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(root / "inductor"), "TRITON_CACHE_DIR": str(root / "triton")}
    return [
        "--shards",
        shards.folder,
        *backbone,
        "--tasks",
        3,
        "--epochs",
        2,
        "--ridge-width",
        10_000 if GPU else 1000,
    ], caches


@pytest.mark.parametrize("caches", [pytest.param("cold", marks=pytest.mark.gpu), "warm"])
def test_start_up(small: tuple[list[object], dict[str, str]], caches: str, measure: Measure, tmp_path: Path) -> None:
    flags, environment = small
    if caches == "warm" and GPU and not Path(environment["TRITON_CACHE_DIR"]).exists():
        command(*flags, "--out", tmp_path / "warm-up", **environment)
    call = functools.partial(command, *flags, "--out", tmp_path / "run", **environment)
    measure(f"Command: PEARL, {BACKBONE}, 3 tasks of 16 images, {caches} caches", "nacre", call, once=True)
    results_in(tmp_path / "run")


@pytest.fixture(scope="module")
def cifar100(real_data: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    if "NACRE_BENCH_CIFAR100" in os.environ:
        return Path(os.environ["NACRE_BENCH_CIFAR100"])
    root = tmp_path_factory.mktemp("cifar100")
    return pack(write_cifar100(real_data, root / "folder"), root / "shards", progress=False).folder


def test_a_whole_small_run(backbone: list[object], measure: Measure, tmp_path: Path) -> None:
    shards = pack(write_folder(tmp_path / "folder", noise_pngs(), 12, 24, 8), tmp_path / "shards", progress=False)
    flags = ["--shards", shards.folder, *backbone, "--method", "nacre", "--tasks", 3, "--image-size", 112]
    call = functools.partial(command, *flags, "--out", tmp_path / "run")
    measure(f"Command: Nacre, {BACKBONE} at 112 pixels, 3 tasks of 96 images", "nacre", call, once=True)
    results_in(tmp_path / "run")


def weights_flag() -> list[str]:
    return ["--weights", os.environ["NACRE_BENCH_WEIGHTS"]] if "NACRE_BENCH_WEIGHTS" in os.environ else []


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["Nacre", "RanPAC"])
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_cifar100_with_the_defaults(cifar100: Path, method: str, seed: int, measure: Measure, tmp_path: Path) -> None:
    def call() -> None:
        command("--shards", cifar100, "--method", method.lower(), "--seed", seed, *weights_flag(), "--out", tmp_path)
        results = results_in(tmp_path)
        print(f"{method}: {results['average_accuracy']:.2f} / {results['final_accuracy']:.2f}, {results['seconds']}")

    measure(f"Command: {method}, all of CIFAR-100, 10 tasks, seed {seed}", "nacre", call, once=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("method", "tasks", "floor"), [("pearl", 20, (93.3, 88.7)), ("pectp", 10, (92.2, 87.4))])
@pytest.mark.parametrize("fast", [False, True], ids=["exact", "fast"])
def test_cifar100(
    cifar100: Path, method: str, tasks: int, floor: tuple[float, float], fast: bool, measure: Measure, tmp_path: Path
) -> None:
    """With the compiler caches as earlier runs have left them. The result is checked afterwards, by its accuracy."""
    flags = ["--shards", cifar100, "--method", method, "--tasks", tasks, "--preprocess", "pilot", "--as-published"]
    flags += [*weights_flag(), *["--fast"] * fast]

    def call() -> None:
        command(*flags, "--out", tmp_path / "run")
        results = results_in(tmp_path / "run")
        print(f"{method}: {results['average_accuracy']:.2f} / {results['final_accuracy']:.2f}, {results['seconds']}")
        assert results["average_accuracy"] >= floor[0] - FAST_MAY_COST * fast
        assert results["final_accuracy"] >= floor[1] - FAST_MAY_COST * fast

    measure(
        f"Command: {method.upper()}{' with --fast' * fast}, all of CIFAR-100, {tasks} tasks", "nacre", call, once=True
    )


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["100 KB JPEGs", "resident images"])
def test_training_rate(backbone: list[object], real_data: Path, source: str, measure: Measure, tmp_path: Path) -> None:
    """PEARL's third task of four: waiting for its photos, then training while the next task's are decoded."""
    row, images = f"Task: PEARL, 10 epochs of 2,500 {source}", 25_000
    if source == "resident images":
        model, batch = Case("PEARL", BACKBONE, 32).model(HARDWARE), RandomBatch.draw(32, 224, DEVICE)
        schedule = model.schedule()
        assert schedule
        with closing(Stepper(model.method, schedule)) as stepper:
            parts = batch.parts(stepper)

            def steps(count: int = 790) -> None:
                logged = [stepper.step(parts, schedule.lr) for _ in range(count)]
                synchronize()
                assert logged[-1][0].isfinite()

            steps(2)
            measure(row, "nacre", steps, images=images, once=True)
        return
    shards = pack(
        write_folder(tmp_path / "folder", real_jpegs(real_data), 20, 500, 1), tmp_path / "shards", progress=False
    )
    flags = ["--shards", shards.folder, *backbone, "--tasks", 4, "--first-epochs", 0, "--out", tmp_path / "run"]
    flags += ["--kernels", KERNELS]

    def third_task() -> float:
        seconds = results_in(tmp_path / "run")["tasks"][2]["seconds"]
        return seconds["decode"] + seconds["train"]

    measure(row, "nacre", lambda: main(list(map(str, flags))), images=images, once=True, part=third_task)
