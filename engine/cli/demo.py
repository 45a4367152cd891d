"""What `engine.train` does without --shards: scikit-learn's handwritten digits on a ViT-Tiny.

The digits are the test part of UCI's Optical Recognition of Handwritten Digits (Alpaydin and Kaynak, 1998).
"""

import tempfile
from pathlib import Path
from typing import Any

from engine.settings import Settings

SHARDS = Path("runs", "digits")
IMAGES = {"train": slice(0, 80), "test": slice(80, 120)}  # of each digit

TASKS = 5
SETTINGS: dict[str, Any] = {
    "backbone": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "image_size": 96,
    "epochs": 6,
    "ridge_width": 4000,
}
# A task has 160 images, so PEARL's loss falls visibly only with many small steps at a high rate.
FOR_PEARL: dict[str, Any] = {"batch_size": 16, "lr": 0.2}


def settings_for(method: str | None) -> Settings:
    return Settings(**SETTINGS | (FOR_PEARL if method in (None, "pearl") else {}))


def pack_digits() -> None:
    if SHARDS.exists():
        return
    from PIL import Image
    from sklearn.datasets import load_digits

    from data_shards.pack import pack

    digits = load_digits()
    with tempfile.TemporaryDirectory() as root:
        for digit in digits.target_names:
            for split, chosen in IMAGES.items():
                folder = Path(root, split, str(digit))
                folder.mkdir(parents=True)
                for n, image in enumerate(digits.images[digits.target == digit][chosen]):
                    Image.fromarray((255 - image * 255 / 16).astype("uint8")).save(folder / f"{n:03}.png")
        pack(Path(root), SHARDS, progress=False)
