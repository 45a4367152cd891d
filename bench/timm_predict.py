"""What `engine.predict --json` does for a SimpleCIL run, written plainly on timm and a DataLoader.

python bench/timm_predict.py RUN IMAGE_OR_FOLDER
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

BATCH = 64


class Photos(Dataset):
    def __init__(self, paths: list[Path], transform: Any) -> None:
        self.paths, self.transform = paths, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[str, torch.Tensor]:
        return str(self.paths[index]), self.transform(Image.open(self.paths[index]).convert("RGB"))


class Classifier:
    def __init__(self, run: Path) -> None:
        saved = json.loads((run / "model.json").read_text())
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.classes = [name for task in saved["tasks"] for name in task]
        weights = run / "backbone.safetensors"
        self.vit = timm.create_model(saved["settings"]["backbone"], num_classes=0, checkpoint_path=weights)
        self.vit.to(self.device).eval()
        self.rows = F.normalize(load_file(run / "model.safetensors")["classifier.means"]).to(self.device)
        preprocess = saved["preprocess"]
        self.transform = transforms.Compose(
            [
                transforms.Resize(preprocess["short_side"], transforms.InterpolationMode.BICUBIC),
                transforms.CenterCrop(preprocess["size"]),
                transforms.ToTensor(),
                transforms.Normalize(preprocess["mean"], preprocess["std"]),
            ]
        )

    @torch.inference_mode()
    def __call__(self, source: Path) -> Iterator[dict[str, Any]]:
        paths = sorted(source.iterdir()) if source.is_dir() else [source]
        workers = min(len(os.sched_getaffinity(0)), len(paths) // BATCH)
        loader = DataLoader(Photos(paths, self.transform), BATCH, num_workers=workers, pin_memory=self.device == "cuda")
        for names, images in loader:
            scores, labels = (F.normalize(self.vit(images.to(self.device, non_blocking=True))) @ self.rows.T).max(1)
            for name, score, label in zip(names, scores.tolist(), labels.tolist(), strict=True):
                yield {
                    "path": name,
                    "label": self.classes[label],
                    "top": [{"label": self.classes[label], "score": score}],
                }


if __name__ == "__main__":
    for result in Classifier(Path(sys.argv[1]))(Path(sys.argv[2])):
        print(json.dumps(result))
