"""The crop kernel and its reference against torchvision's transforms on Pillow images."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as T

from engine.data.preprocess import Preprocess
from nacre_kernels.crop import FIELDS, batched, launch, reference
from tests.numerics import DEVICE

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
SHAPES = [(32, 32), (75, 100), (333, 91), (1, 1), (3, 150)]
every_way = pytest.mark.parametrize("crop", [reference, batched, pytest.param(launch, marks=pytest.mark.kernels)])


def interpreted(crop):
    return crop is launch and DEVICE == "cpu"


def check(crop, shapes, size, training):
    random = np.random.default_rng(0)
    # Noise, short of the extremes: where bicubic overshoot is clipped, Pillow's result depends on which axis it
    # resizes first, and that differs between its releases.
    arrays = [random.integers(48, 208, size=(*shape, 3), dtype=np.uint8) for shape in shapes]
    preprocess = Preprocess(size, size * 256 // 224, MEAN, STD)
    height, width = np.array(shapes).T
    table = preprocess.random_crops(height, width, random, True) if training else preprocess.centre_crops(height, width)
    table[:, 0] = np.cumsum(3 * height * width) - 3 * height * width
    pixels, crops = (torch.from_numpy(x) for x in (np.concatenate([array.ravel() for array in arrays]), table))
    pixels, crops = pixels if crop is reference else pixels.to(DEVICE), crops.to(DEVICE) if crop is launch else crops
    actual = crop(pixels, crops, MEAN, STD, size, not training, torch.float32).cpu()

    for result, array, row in zip(actual, arrays, table.tolist(), strict=True):
        image, box = Image.fromarray(array), dict(zip(FIELDS, row, strict=True))
        if training:
            image = T.resized_crop(image, box["top"], box["left"], box["height"], box["width"], [size, size])
            image = T.hflip(image) if box["flip"] else image
        else:
            image = T.center_crop(T.resize(image, preprocess.short_side, InterpolationMode.BICUBIC), [size, size])
        levels = (result - T.normalize(T.to_tensor(image), MEAN, STD)) * torch.tensor(STD).view(3, 1, 1) * 255
        assert levels.abs().max() < 2.01  # one level from each of the two roundings
        assert levels.mean().abs() < 0.1


@every_way
@pytest.mark.parametrize("training", [False, True])
def test_mixed_sizes_in_one_batch(crop, training):
    check(crop, SHAPES, 42, training)


@every_way
@pytest.mark.parametrize("training", [False, True])
def test_a_32_pixel_image_scaled_up(crop, training):
    check(crop, [(32, 32)], 70 if interpreted(crop) else 224, training)


@every_way
@pytest.mark.parametrize("training", [False, True])
def test_a_4000_pixel_photo_scaled_down(crop, training):
    shape, size = ((160, 4000), 28) if interpreted(crop) else ((3000, 4000), 224)
    check(crop, [shape], size, training)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("training", [False, True])
def test_the_batched_crop_over_several_chunks(training, device, monkeypatch):
    monkeypatch.setattr(f"{__name__}.DEVICE", device)
    check(batched, SHAPES * 8, 14, training)
