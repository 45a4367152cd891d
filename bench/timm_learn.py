"""The peer of `nacre learn`: timm's features and scikit-learn's logistic regression.

python bench/timm_learn.py BACKBONE FOLDER STORE.npz

It adds the folder's features to those in the store, which Nacre may not keep, and fits on them all.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

BATCH = 16


@torch.inference_mode()
def features_of(backbone: str, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Of each image, in sorted order and cropped as Nacre crops it, with its class's name."""
    vit = timm.create_model(backbone, pretrained=True, num_classes=0).eval()
    images = ImageFolder(
        folder, timm.data.create_transform(**timm.data.resolve_model_data_config(vit) | {"crop_pct": 1})
    )
    features = torch.cat([vit(batch) for batch, _ in DataLoader(images, BATCH)])
    return features.numpy(), np.array(images.classes)[images.targets]


def fitted(features: np.ndarray, names: np.ndarray, alpha: float = 1.0) -> Any:
    regression = LogisticRegression(alpha=alpha, class_weight="balanced", max_iter=1000)
    return make_pipeline(StandardScaler(), regression).fit(features, names)


if __name__ == "__main__":
    parts, store = [features_of(sys.argv[1], Path(sys.argv[2]))], Path(sys.argv[3])
    if store.exists():
        parts.append(tuple(np.load(store).values()))
    features, names = map(np.concatenate, zip(*parts, strict=True))
    np.savez(store, features, names)
    fitted(features, names)
