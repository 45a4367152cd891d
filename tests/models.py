"""What the tests of saved models share."""

import json

import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision import transforms

from engine import Hardware, Learner, Settings, predict
from engine.settings import flag
from tests.commands import fitted

CPU = Hardware(device="cpu")


def weights_of(small_flags):
    return small_flags[small_flags.index("--weights") + 1]


def small_learner(small_flags, planned_tasks=2, **settings):
    """What `small_flags` say, from Python."""
    kept = fitted(small_flags, settings.get("method", "pearl"))
    sizes = {
        name: value for name, value in {"ridge_width": 200, "epochs": 2, "batch_size": 6}.items() if flag(name) in kept
    }
    settings = Settings(backbone="test_vit", image_size=32, **sizes | settings)
    return Learner.create(settings, hardware=CPU, weights=weights_of(small_flags), planned_tasks=planned_tasks)


def predictions(capsys, run, *args):
    capsys.readouterr()
    predict.main([str(run), *map(str, args), "--json"])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def score_table(lines, classes):
    """[images, classes], from the lines of `predict --json` with every class in `top`."""
    return torch.tensor([[{s["label"]: s["score"] for s in line["top"]}[name] for name in classes] for line in lines])


def scores_of(learner, photos, classes):
    """[test images, classes]"""
    found = [{score.label: score.score for score in each.top} for each in learner.predict(photos / "test", top=99)]
    return torch.tensor([[scores[name] for name in classes] for scores in found])


def torchvision_batch(paths, preprocess):
    transform = transforms.Compose(
        [
            transforms.Resize(preprocess["short_side"], transforms.InterpolationMode.BICUBIC),
            transforms.CenterCrop(preprocess["size"]),
            transforms.ToTensor(),
            transforms.Normalize(preprocess["mean"], preprocess["std"]),
        ]
    )
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def assert_same_tensors(one, other):
    torch.testing.assert_close(*(load_file(run / "model.safetensors") for run in (one, other)), rtol=0, atol=0)
