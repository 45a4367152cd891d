"""Crop, antialiased resize, flip and normalise a batch of images of any sizes, as Pillow would.

    pixels  uint8 [bytes]       RGB images, each [height, width, 3], laid end to end
    crops   int64 [batch, 11]   one row of FIELDS per output image
    result  [batch, 3, size, size]

The box (top, left, height, width) is cut out and resized to (resized_height, resized_width); the result is the square
at (out_top, out_left) of that. Training crops resize to the square itself, and evaluation crops take the whole image.
"""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nacre_kernels.dispatch import options
from nacre_kernels.language import tl, triton

FIELDS = (
    "offset", "image_width", "top", "left", "height", "width",
    "resized_height", "resized_width", "out_top", "out_left", "flip",
)  # fmt: skip
CHUNK = 32  # images that `batched` holds in fp32 at a time


def reference(
    pixels: Tensor, crops: Tensor, mean: list[float], std: list[float], size: int, bicubic: bool, dtype: torch.dtype
) -> Tensor:
    images = np.empty((len(crops), size, size, 3), np.uint8)
    for image, crop in zip(images, crops.tolist(), strict=True):
        offset, stride, top, left, height, width, resized_height, resized_width, out_top, out_left, flip = crop
        rows = pixels[offset + top * stride * 3 : offset + (top + height) * stride * 3].numpy()
        # Resizing only the part that is kept gives the same pixels, and bounds the memory for a very thin image.
        x, y = width / resized_width, height / resized_height
        kept = (out_left * x, out_top * y, min((out_left + size) * x, width), min((out_top + size) * y, height))
        box = Image.fromarray(rows.reshape(height, stride, 3)[:, left : left + width])
        resized = box.resize((size, size), Image.Resampling.BICUBIC if bicubic else Image.Resampling.BILINEAR, kept)
        image[:] = np.asarray(resized)[:, :: -1 if flip else 1]
    result = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous().float().div_(255)
    return result.sub_(torch.tensor(mean).view(3, 1, 1)).div_(torch.tensor(std).view(3, 1, 1)).to(dtype)


class Plan(NamedTuple):
    """What `resized` needs of some crops. The sizes are known on the host, so that nothing waits for the device."""

    places: Tensor  # [3, batch]: the box's first pixel, the image's width, and the flip
    axes: (
        Tensor  # [2, batch, 5]: the first output's centre, the scale, the filter's stretch, and what is read of the box
    )
    longest: list[int]  # the most rows and columns that are read of any box

    @staticmethod
    def of(crops: Tensor, size: int, bicubic: bool, device: torch.device) -> "Plan":
        """`crops` is on the host."""
        offset, stride, top, left, *_, flip = crops.T
        length, scaled, first = crops.T[4:10].double().unflatten(0, (3, 2))
        scale = length / scaled
        stretch = scale.clamp(min=1)
        support = stretch * (2 if bicubic else 1)
        start = (first * scale - support).floor().clamp(min=0)
        span = torch.minimum(((first + size) * scale + support).ceil(), length) - start
        axes = torch.stack([(first + 0.5) * scale - 0.5 - start, scale, stretch, start, span], dim=2).float()
        places = torch.stack([offset // 3 + top * stride + left, stride, flip])
        return Plan(
            places.to(device, non_blocking=True), axes.to(device, non_blocking=True), span.amax(1).long().tolist()
        )


def _weights(axis: Tensor, longest: int, size: int, bicubic: bool) -> tuple[Tensor, Tensor]:
    """The places in each box that are read, [batch, longest], and their weights, [batch, size, longest]."""
    centre, scale, stretch, start, span = axis[..., None, None].unbind(1)
    source, target = torch.arange(longest, device=axis.device), torch.arange(size, device=axis.device)[:, None]
    x = ((source - (centre + target * scale)) / stretch).abs()
    if bicubic:
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2))
    else:
        weights = (1 - x).clamp(min=0)
    weights = weights * (source < span)
    return (start + torch.minimum(source, span - 1))[:, 0].long(), weights / weights.sum(2, keepdim=True)


def resized(pixels: Tensor, plan: Plan, size: int, bicubic: bool) -> Tensor:
    """The crops in grey levels, as two batched products."""
    (ys, down), (xs, across) = (_weights(plan.axes[n], plan.longest[n], size, bicubic) for n in range(2))
    corner, stride, flip = plan.places[..., None, None]
    boxes = pixels.view(-1, 3)[corner + ys[:, :, None] * stride + xs[:, None]].float()
    lines = torch.einsum("bhwc,bxw->bchx", boxes, torch.where(flip > 0, across.flip(1), across))
    return (
        torch.einsum("byh,bchx->bcyx", down, lines.add_(0.5).floor_().clamp_(0, 255)).add_(0.5).floor_().clamp_(0, 255)
    )


def batched(
    pixels: Tensor, crops: Tensor, mean: list[float], std: list[float], size: int, bicubic: bool, dtype: torch.dtype
) -> Tensor:
    """`reference` on the library's ops, for pixels on a GPU. `crops` stays on the host."""
    shift, spread = torch.tensor([mean, std]).view(2, 3, 1, 1).to(pixels.device, non_blocking=True)
    parts = (
        resized(pixels, Plan.of(chunk, size, bicubic, pixels.device), size, bicubic) for chunk in crops.split(CHUNK)
    )
    return torch.cat([((part / 255 - shift) / spread).to(dtype) for part in parts]).contiguous()


@triton.jit
def _filter(x, BICUBIC: tl.constexpr):
    x = tl.abs(x)
    if BICUBIC:
        far = tl.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0.0)
        return tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far)
    else:
        return tl.maximum(1 - x, 0.0)


@triton.jit
def _taps(positions, length, resized, BICUBIC: tl.constexpr):
    """For output `positions` on one axis: the first tap, the filter's argument there, its step, the tap count."""
    scale = length.to(tl.float64) / resized.to(tl.float64)
    stretch = tl.maximum(scale, 1.0)
    support = stretch * (2 if BICUBIC else 1)
    centre = (positions + 0.5).to(tl.float64) * scale
    first = tl.maximum((centre - support + 0.5).to(tl.int32), 0)
    argument = (first.to(tl.float64) + 0.5 - centre).to(tl.float32)
    step = 1 / stretch.to(tl.float32)
    return first, argument * step, step, tl.ceil(2 * support).to(tl.int32)


@triton.jit
def _to_byte(total, mass):
    return tl.clamp(tl.floor(total / mass + 0.5), 0.0, 255.0)


@triton.jit
def _crop(
    pixels, crops, out, stride, scales, shifts,
    SIZE: tl.constexpr, BICUBIC: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(0).to(tl.int64)
    crop = crops + image * stride
    image_width = tl.load(crop + 1).to(tl.int32)
    height, width = tl.load(crop + 4).to(tl.int32), tl.load(crop + 5).to(tl.int32)
    pixels += tl.load(crop) + (tl.load(crop + 2) * image_width + tl.load(crop + 3)) * 3
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(2) * COLS + tl.arange(0, COLS)[None, :]
    ys, xs = tl.minimum(rows, SIZE - 1), tl.minimum(cols, SIZE - 1)
    xs = tl.where(tl.load(crop + 10) != 0, SIZE - 1 - xs, xs)
    top, y_argument, y_step, y_count = _taps(ys + tl.load(crop + 8).to(tl.int32), height, tl.load(crop + 6), BICUBIC)
    left, x_argument, x_step, x_count = _taps(xs + tl.load(crop + 9).to(tl.int32), width, tl.load(crop + 7), BICUBIC)

    # Like Pillow: along the rows first, rounded to bytes, then down the columns.
    zero = tl.zeros([ROWS, COLS], tl.float32)
    red, green, blue, y_mass = zero, zero, zero, tl.zeros([ROWS, 1], tl.float32)
    for j in range(y_count):
        line = tl.minimum(top + j, height - 1) * image_width
        line_red, line_green, line_blue, x_mass = zero, zero, zero, tl.zeros([1, COLS], tl.float32)
        for i in range(x_count):
            x_weight = tl.where(left + i < width, _filter(x_argument + i * x_step, BICUBIC), 0.0)
            at = pixels + (line + tl.minimum(left + i, width - 1)) * 3
            line_red += x_weight * tl.load(at)
            line_green += x_weight * tl.load(at + 1)
            line_blue += x_weight * tl.load(at + 2)
            x_mass += x_weight
        y_weight = tl.where(top + j < height, _filter(y_argument + j * y_step, BICUBIC), 0.0)
        red += y_weight * _to_byte(line_red, x_mass)
        green += y_weight * _to_byte(line_green, x_mass)
        blue += y_weight * _to_byte(line_blue, x_mass)
        y_mass += y_weight
    channels = (red, green, blue)
    for c in tl.static_range(3):
        value = _to_byte(channels[c], y_mass) * scales[c] + shifts[c]
        tl.store(out + ((image * 3 + c) * SIZE + rows) * SIZE + cols, value, (rows < SIZE) & (cols < SIZE))


def launch(
    pixels: Tensor, crops: Tensor, mean: list[float], std: list[float], size: int, bicubic: bool, dtype: torch.dtype
) -> Tensor:
    out = pixels.new_empty(len(crops), 3, size, size, dtype=dtype)
    scales = tuple(1 / (255 * s) for s in std)
    shifts = tuple(-m / s for m, s in zip(mean, std, strict=True))
    grid = (len(crops), triton.cdiv(size, 4), triton.cdiv(size, 32))
    _crop[grid](
        pixels, crops, out, crops.stride(0), scales, shifts, SIZE=size, BICUBIC=bicubic, ROWS=4, COLS=32, **options(1)
    )
    return out
