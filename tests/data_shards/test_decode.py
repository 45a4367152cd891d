import io
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from data_shards.decode import decode, to_picture
from data_shards.errors import ShardError
from data_shards.pack import pack
from data_shards.read import read_images
from tests.data_shards.helpers import contents, encode, noise, put

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)

COLOURS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 0]]], dtype=np.uint8)
GREYS = np.array([[0, 64], [128, 255]], dtype=np.uint8)


def blocks(values: np.ndarray, height: int = 32, width: int = 48) -> Image.Image:
    return Image.fromarray(values.repeat(height // 2, 0).repeat(width // 2, 1))


def quadrants(pixels: np.ndarray) -> np.ndarray:
    height, width, _ = pixels.shape
    return pixels[np.ix_([height // 4, 3 * height // 4], [width // 4, 3 * width // 4])].astype(int)


def oriented(tag: int) -> Image.Exif:
    exif = Image.Exif()
    exif[0x0112] = tag
    return exif


def pillow(data: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def test_every_kind_of_image_packs_and_decodes_to_the_right_picture(tmp_path):
    colour, grey = blocks(COLOURS), GREYS[..., None].repeat(3, 2)
    deep = GREYS.astype(np.uint16) * 257
    alpha = np.array([[255, 0], [128, 255]], dtype=np.uint8)
    over_white = [[[255, 0, 0], [255, 255, 255]], [[127, 127, 255], [255, 255, 0]]]
    red_is_clear = np.where((COLOURS[0, 0] == COLOURS).all(2, keepdims=True), 255, COLOURS)
    palette = colour.quantize(4)
    kinds = {  # the file and the colours of its quadrants
        "grey.jpg": (encode(blocks(GREYS), "JPEG"), grey),
        "bilevel.png": (encode(blocks(GREYS > 100)), (grey > 100) * 255),
        "cmyk.jpg": (encode(colour.convert("CMYK"), "JPEG", quality=95), COLOURS),
        "cmyk.tif": (encode(colour.convert("CMYK"), "TIFF"), COLOURS),
        "palette.gif": (encode(palette, "GIF"), COLOURS),
        "clear-palette.png": (encode(palette, transparency=palette.getpixel((0, 0))), red_is_clear),
        "clear-colour.png": (encode(colour, transparency=(255, 0, 0)), red_is_clear),
        "alpha.png": (encode(blocks(np.dstack([COLOURS, alpha]))), over_white),
        "grey-alpha.png": (encode(blocks(np.dstack([GREYS, alpha]))), np.array([[0, 255], [191, 255]])[..., None]),
        "deep.png": (encode(blocks(deep)), grey),
        "deep-clear.png": (encode(blocks(deep), transparency=64 * 257), np.where(grey == 64, 255, grey)),
        "deep.tiff": (encode(blocks(deep.astype(">u2")), "TIFF"), grey),
        "deep.pgm": (encode(blocks(deep), "PPM"), grey),
        "float.tif": (encode(blocks(GREYS / np.float32(255)), "TIFF"), grey),
        "really-png.jpg": (encode(colour), COLOURS),
        "no-extension": (encode(colour, "JPEG", quality=95), COLOURS),
        "two-views.jpg": (encode(colour, "MPO", save_all=True, append_images=[noise(32, 48)], quality=95), COLOURS),
        "broken-exif.png": (encode(colour, exif=b"Exif\0\0nonsense"), COLOURS),
        "a.webp": (encode(colour, "WEBP", lossless=True), COLOURS),
        "a.bmp": (encode(colour, "BMP"), COLOURS),
        "a.tif": (encode(colour, "TIFF", compression="tiff_lzw"), COLOURS),
    }
    for name, (data, _) in kinds.items():
        put(tmp_path, f"in/train/{name}/{name}", data)
    shards = pack(tmp_path / "in", tmp_path / "out", progress=False)
    assert shards.classes == tuple(sorted(kinds))
    assert set(shards.train[["height", "width"]].tolist()) == {(32, 48)}
    for name, data in contents(shards, "train"):
        pixels = decode(data)
        assert data == kinds[name][0]
        assert (pixels.shape, pixels.dtype) == ((32, 48, 3), np.uint8), name
        assert np.abs(quadrants(pixels) - kinds[name][1]).max() <= 3, name


def test_the_index_has_the_decoded_size_of_extreme_images(tmp_path):
    files = {
        (1, 1): encode(noise(1, 1)),
        (10, 10_000): encode(noise(10, 10_000)),
        (512, 513): encode(noise(512, 513)),
        (768, 512): encode(Image.new("L", (8700, 5800), 90), "JPEG", exif=oriented(6)),  # 50 megapixels
    }
    for number, data in enumerate(files.values()):
        put(tmp_path, f"in/train/a/{number}.jpg", data)
    shards = pack(tmp_path / "in", tmp_path / "out", progress=False)
    assert shards.train[["height", "width"]].tolist() == list(files)
    assert [decode(data).shape[:2] for data in read_images(shards, shards.train)] == list(files)


@pytest.mark.parametrize("tag", range(1, 9))
@pytest.mark.parametrize(
    ("format", "scale"), [("JPEG", 1), ("JPEG", 36), ("PNG", 1), ("WEBP", 1), ("TIFF", 1), ("TIFF", 18)]
)
def test_exif_orientation(tag, format, scale):
    stored = blocks(COLOURS, 32 * scale, 48 * scale)
    stored.getexif()[0x0112] = tag
    upright = np.asarray(ImageOps.exif_transpose(stored))
    data = (
        encode(stored, format, exif=oriented(tag), quality=95)
        if format != "TIFF"
        else encode(stored, format, exif=oriented(tag))
    )
    pixels = decode(data)
    short, long = (32, 48) if scale == 1 else (512, 768)
    assert pixels.shape[:2] == ((short, long) if tag < 5 else (long, short))
    assert np.abs(quadrants(pixels) - quadrants(upright)).max() <= 4
    assert np.abs(np.asarray(to_picture(Image.open(io.BytesIO(data)))).astype(int) - pixels).mean() < 2


def test_heic_is_upright(tmp_path):
    pytest.importorskip("pillow_heif")
    put(
        tmp_path,
        "in/train/a/IMG_1.HEIC",
        encode(blocks(COLOURS, 64, 96), "HEIF", exif=oriented(6).tobytes(), quality=95),
    )
    [(_, data)] = contents(pack(tmp_path / "in", tmp_path / "out", progress=False), "train")
    assert decode(data).shape == (96, 64, 3)
    assert np.abs(quadrants(decode(data)) - np.rot90(COLOURS, -1)).max() <= 6


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_shrinking_is_antialiased(format):
    stripes = np.tile(np.array([0, 255], dtype=np.uint8), (1537, 800))
    assert np.abs(decode(encode(Image.fromarray(stripes), format))[:, 4:-4].astype(int) - 128).max() <= 12


@quick
@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from(["PNG", "JPEG", "WEBP", "BMP"]), st.booleans())
def test_ordinary_images_equal_pillow(height, width, format, smooth):
    image = noise(3, 3).resize((width, height)) if smooth else noise(height, width)
    data = encode(image, format)
    np.testing.assert_array_equal(decode(data), pillow(data))


@quick
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "BMP"]), st.floats(0, 0.95))
def test_a_truncated_image_is_refused(format, share):
    data = encode(noise(40, 40), format)
    with pytest.raises(ShardError):
        decode(data[: int(share * len(data))])


def test_a_png_with_any_byte_changed_is_refused_or_equals_pillow():
    data = encode(noise(3, 3))
    for position in range(len(data)):
        changed = data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]
        try:
            pixels = decode(changed)
        except ShardError:
            continue
        np.testing.assert_array_equal(pixels, pillow(changed))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_the_pixel_limit_applies_before_decoding(side):
    data = encode(noise(1, 1))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(ShardError, match="more than 160,000,000 pixels"):
        decode(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("values", [np.full((4, 4), 200, np.int32), np.full((4, 4), 200, np.float32)])
def test_pixels_with_no_known_white_are_refused(values):
    with pytest.raises(ShardError, match="white level"):
        decode(encode(Image.fromarray(values), "TIFF"))


@pytest.mark.skipif("NACRE_TEST_DATA" not in os.environ, reason="needs real photos in NACRE_TEST_DATA")
def test_real_photos_match_pillow():
    paths = sorted((Path(os.environ["NACRE_TEST_DATA"]) / "photos").glob("*.JPEG"))
    assert paths
    for path in paths:
        pixels, full = decode(path.read_bytes()), ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        if min(full.size) <= 512:
            np.testing.assert_array_equal(pixels, full)
        else:
            assert min(pixels.shape[:2]) == 512
            reference = np.asarray(full.resize(pixels.shape[1::-1], Image.Resampling.BICUBIC))
            assert np.abs(pixels.astype(int) - reference).mean() < 3, path.name
