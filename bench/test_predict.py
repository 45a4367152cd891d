"""Prediction from files, against plain timm with a DataLoader. The method is SimpleCIL, which timm alone can run."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from bench import timm_predict
from bench.checks import check
from bench.conftest import Measure
from bench.machine import GPU, KERNELS
from bench.scenario import random_backbone
from engine import Hardware, Learner, Settings

BACKBONE = "vit_base_patch16_224"
CLASSES = 4
FOLDER = 1024 if GPU else 16
DTYPE = torch.float16 if GPU else torch.float32

contenders = pytest.mark.parametrize("contender", ["nacre", "eager"])


@dataclass(frozen=True)
class Scene:
    run: Path
    folder: Path  # photo n shows class n % CLASSES

    def check(self, answers: list[tuple[str, float]]) -> None:
        """Each photo is its class's only training image, so its cosine to the prototype is 1."""
        labels, scores = zip(*answers, strict=True)
        assert labels == tuple(str(n % CLASSES) for n in range(len(answers)))
        check([torch.tensor(scores)], [torch.ones(len(scores))], DTYPE)


@pytest.fixture(scope="module")
def scene(tmp_path_factory: pytest.TempPathFactory) -> Scene:
    """JPEGs of 500 × 375 pixels and about 100 KB, like ImageNet's, and a model that has learnt one of each."""
    root, random = tmp_path_factory.mktemp("predict"), np.random.default_rng(0)
    for label in range(CLASSES):
        pixels = random.integers(256, size=3) + random.normal(0, 30, (375, 500, 3))
        (root / "train" / str(label)).mkdir(parents=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / "train" / str(label) / "0.jpg", quality=90)
    (root / "photos").mkdir()
    for n in range(FOLDER):
        shutil.copy(root / "train" / str(n % CLASSES) / "0.jpg", root / "photos" / f"{n:05}.jpg")
    save_file(random_backbone(BACKBONE).model.state_dict(), root / "weights.safetensors")
    settings = Settings(method="simplecil", backbone=BACKBONE)
    learner = Learner.create(settings, hardware=Hardware(device="cpu"), weights=root / "weights.safetensors")
    learner.learn(root / "train", progress=False)
    learner.save(root / "run")
    return Scene(root / "run", root / "photos")


@contenders
def test_folder(scene: Scene, contender: str, measure: Measure) -> None:
    if contender == "nacre":
        learner = Learner.load(scene.run, hardware=Hardware(compile=False, kernels=KERNELS))

        def predict(source: Path) -> list[tuple[str, float]]:
            return [(prediction.label, prediction.top[0].score) for prediction in learner.predict(source, top=1)]
    else:
        classifier = timm_predict.Classifier(scene.run)

        def predict(source: Path) -> list[tuple[str, float]]:
            return [(result["label"], result["top"][0]["score"]) for result in classifier(source)]

    scene.check(predict(scene.folder))
    row = f"Predict a folder of {FOLDER:,} JPEGs, model loaded, ViT-B"
    measure(row, contender, lambda: predict(scene.folder), images=FOLDER, once=True)


@contenders
def test_from_process_start(scene: Scene, contender: str, measure: Measure) -> None:
    program = (
        ["-m", "engine.predict", "--json", "--kernels", KERNELS]
        if contender == "nacre"
        else ["-P", timm_predict.__file__]
    )
    command = [sys.executable, *program, str(scene.run), str(scene.folder / "00000.jpg")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}

    def predict() -> None:
        """Checks its own result, as a process takes too long to be run twice."""
        result = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
        scene.check([(result["label"], result["top"][0]["score"])])

    measure("Predict one JPEG from process start, ViT-B", contender, predict, images=1, once=True)
