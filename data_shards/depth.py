"""Pixels of more than 8 bits as 8-bit ones. Pillow would clip greys, and keep only the high byte of colours."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFile

from data_shards.errors import ShardError

CAMERA_BITS = (8, 10, 12, 14, 16)  # cameras leave the high bits of a 16-bit file empty, and seldom say so
BITS_TAG, PHOTOMETRIC_TAG, WHITE_IS_ZERO = 258, 262, 0  # of a TIFF
ROWS = 256  # scaled at a time


def _white(brightest: int) -> int:
    return next(2**bits - 1 for bits in CAMERA_BITS if brightest < 2**bits)


def _scaled(values: np.ndarray, white: int) -> np.ndarray:
    factor, result = np.float32(255 / white), np.empty(values.shape, np.uint8)
    for start in range(0, len(values), ROWS):
        result[start : start + ROWS] = np.rint(values[start : start + ROWS] * factor)
    return result


def shallow_grey(image: Image.Image) -> Image.Image:
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    white, inverted = 1 if image.mode == "F" else 65535, tags.get(PHOTOMETRIC_TAG) == WHITE_IS_ZERO
    if (image.mode == "I" and image.format == "TIFF") or not 0 <= values.min() <= values.max() <= white:
        raise ShardError("signed or 32-bit pixels with no fixed white level; save it with 8 or 16 unsigned bits")
    if image.mode != "F":
        bits = tags.get(BITS_TAG, (16,))[0]
        white = 2**bits - 1 if bits < 16 or inverted else _white(values.max())
    grey = 255 - _scaled(values, white) if inverted else _scaled(values, white)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def shallow_colour(image: ImageFile.ImageFile, reopen: Callable[[], ImageFile.ImageFile]) -> Image.Image:
    """`image`, which is not loaded yet, unless it has 16-bit colours whose high bits are empty."""
    if image.mode != "RGB" or not image.tile or not _layout(image.tile[0].args).startswith("RGB;16"):
        return image
    if (high := np.asarray(image)).max() >= 2 ** (CAMERA_BITS[-2] - 8):
        return image
    low = reopen()  # with the bytes swapped, Pillow keeps the low one
    swapped = "RGB;16L" if _layout(low.tile[0].args) == "RGB;16B" else "RGB;16B"
    low.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped) for tile in low.tile
    ]
    values = high.astype(np.uint16) << 8 | np.asarray(low)
    image.paste(Image.fromarray(_scaled(values, _white(values.max()))))
    return image


def _layout(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)
