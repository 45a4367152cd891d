"""Deep pixels, and files that are a little wrong but hold every pixel."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data_shards.decode import decode
from data_shards.errors import ShardError
from tests.data_shards.helpers import encode, noise

RAMP = np.linspace(0, 1, 32)[None].repeat(2, 0)


def chunk(kind, body, damage=0):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body) ^ damage)


def deep_png(values):
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2 * (values.ndim == 3), 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def deep_tiff(values, bits=16, photometric=1):
    colour = values.ndim == 3
    packed = np.packbits(values.reshape(-1, 1) >> np.arange(bits)[::-1] & 1)
    data = (values.astype("<u2") if bits == 16 else packed).tobytes()
    tags = {256: 32, 257: 2, 258: bits, 259: 1, 262: 2 if colour else photometric, 273: 8, 277: 1 + 2 * colour}
    entries = [struct.pack("<HHII", tag, 3, 1, value) for tag, value in (tags | {278: 2, 279: len(data)}).items()]
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + b"\x09\0" + b"".join(entries) + bytes(4)


def levels(shares, bits):
    return np.rint(shares * (2**bits - 1)).astype(int)


@pytest.mark.parametrize("write", [deep_png, deep_tiff])
@pytest.mark.parametrize("colour", [False, True], ids=["grey", "colour"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_cameras_range_in_a_16_bit_file(write, colour, bits):
    shares = np.dstack([RAMP, RAMP[:, ::-1], RAMP / 2] if colour else [RAMP] * 3)
    assert np.abs(decode(write(levels(shares if colour else RAMP, bits))) - 255 * shares).max() <= 1


@pytest.mark.parametrize(
    ("data", "shares"),
    [
        (deep_tiff(levels(RAMP / 8, 12), bits=12), RAMP / 8),
        (deep_tiff(levels(1 - RAMP, 16), photometric=0), RAMP),
        (deep_tiff(levels(RAMP / 8, 16), photometric=0), 1 - RAMP / 8),
    ],
    ids=["dark, with its depth stated", "white is zero", "bright, and white is zero"],
)
def test_what_a_tiff_states_is_followed(data, shares):
    assert np.abs(decode(data)[..., 0] - 255 * shares).max() <= 1


@given(st.integers(8, 60), st.integers(0, 99), st.booleans())
def test_a_jpeg_with_no_end_marker_is_whole_and_one_with_less_is_not(side, seed, progressive):
    data = encode(noise(side, side, seed), "JPEG", progressive=progressive)
    np.testing.assert_array_equal(decode(data[:-2]), decode(data))
    for end in (-12, data.rindex(b"\xff\xda")):
        with pytest.raises(ShardError):
            decode(data[:end])


@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"iCCP", b"icc\0\0" + zlib.compress(bytes(99)), damage=1),
        chunk(b"zTXt", b"notes\0\0" + zlib.compress(bytes(3_000_000))),
    ],
    ids=["a wrong checksum", "much text"],
)
def test_a_pngs_metadata_cannot_spoil_its_pixels(extra):
    data = encode(Image.new("RGB", (4, 4), "red"), transparency=(255, 0, 0))
    assert (decode(data[:33] + extra + data[33:]) == 255).all()
