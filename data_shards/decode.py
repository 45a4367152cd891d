"""Encoded bytes to an upright RGB array: the one decoder behind packing, training and prediction."""

import contextlib
import io
import re
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from data_shards.depth import shallow_colour, shallow_grey
from data_shards.errors import ShardError
from data_shards.limits import Allowance, shortened
from data_shards.mending import mended

MAX_SHORT_SIDE = 512
MAX_PIXELS = 160_000_000
_DECODING = Allowance(64_000_000)  # the pixels that all threads hold at full size

with contextlib.suppress(ImportError):  # the `heic` extra
    import pillow_heif

    pillow_heif.register_heif_opener()

# The formats that are read, each with its extension in a shard. Pillow knows more, but some (EPS) run a program.
EXTENSIONS = {
    "JPEG": "jpg",
    "MPO": "jpg",
    "PNG": "png",
    "WEBP": "webp",
    "TIFF": "tif",
    "BMP": "bmp",
    "GIF": "gif",
    "AVIF": "avif",
    "HEIF": "heic",
    "JPEG2000": "jp2",
    "PPM": "ppm",
}
Image.init()
_FORMATS = tuple(name for name in EXTENSIONS if name in Image.OPEN)

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Signature, header (width, height, 8-bit RGB, not interlaced, CRC), then at once a data chunk (length).
_PLAIN_PNG = re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR(.{8})\x08\x02\0\0\0(.{8})IDAT", re.DOTALL)
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_TOO_LARGE = f"more than {MAX_PIXELS:,} pixels; scale it down"


def decode(data: bytes) -> np.ndarray:
    """The picture as upright RGB uint8 [height, width, 3], read-only, with a short side of at most 512 pixels.

    Raises a ShardError that gives the reason; the caller knows the file's name.
    """
    return np.asarray(_load(data)[0])


def probe(data: bytes) -> tuple[str, int, int]:
    """Check that `decode` succeeds, and give the format's extension and the decoded height and width."""
    picture, extension = _load(data)
    return extension, picture.height, picture.width


def has_image_header(path: Path) -> bool:
    """Whether a file starts like an image, whatever its name."""
    with path.open("rb") as file:
        try:
            Image.open(file, formats=_FORMATS)
        except Exception as error:
            return isinstance(error, Image.DecompressionBombError)
    return True


def to_picture(image: Image.Image) -> Image.Image:
    """Any PIL image as upright 8-bit RGB with its short side capped. The pixels of `image` are left as they are."""
    return _finish(image, _capped(image.size), None)


def _load(data: bytes) -> tuple[Image.Image, str]:
    try:
        return _load_strictly(data)
    except ShardError:
        with contextlib.suppress(ShardError):
            readings = [_load_strictly(other) for other in mended(data)]
            if len({picture.tobytes() for picture, _ in readings}) == 1:
                return readings[0]
        raise


def _load_strictly(data: bytes) -> tuple[Image.Image, str]:
    def opened() -> ImageFile.ImageFile:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        image.decodermaxblock = len(data)  # one call into the codec, so the GIL changes hands once
        return image

    try:
        if (plain := _plain_png(data)) is not None:
            return plain, "png"
        image = opened()
        size, pixels = _capped(image.size), image.width * image.height
        if pixels > MAX_PIXELS:
            raise ShardError(_TOO_LARGE)
        # A large JPEG is decoded at 1/2, 1/4 or 1/8 scale; the box is the picture's exact extent at that scale.
        draft = image.draft(None, size) if size != image.size and image.format in ("JPEG", "MPO") else None
        with _DECODING.borrowed(pixels if image.info.get("progressive") else image.width * image.height):
            picture = _finish(shallow_colour(image, opened), size, draft[1] if draft else None)
            extension = EXTENSIONS[str(image.format)]
            del image  # before another thread takes its place
        return picture, extension
    except (ShardError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise ShardError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        if data[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1") and "HEIF" not in _FORMATS:
            raise ShardError("HEIC needs the heic extra: pip install 'nacre-cil[heic]'") from None
        raise ShardError("not an image in a supported format" if data else "empty file") from None
    except Exception as error:  # Pillow's parsers raise a dozen types on damaged input
        raise ShardError(f"damaged image ({' '.join(str(error).split())})") from error


def _plain_png(data: bytes) -> Image.Image | None:
    """A small RGB PNG of one data chunk and no metadata, straight from Pillow's codec; None for any other file.

    At 32 pixels, `Image.open` spends longer in Python, holding the GIL, than the codec spends on the pixels.
    """
    if not (match := _PLAIN_PNG.match(data)):
        return None
    width, height, header_crc, length = struct.unpack(">4I", b"".join(match.groups()))
    end = match.end() + length
    small = 0 < width <= MAX_SHORT_SIDE and 0 < height <= MAX_SHORT_SIDE
    if not small or data[end + 4 :] != _PNG_END or zlib.crc32(data[12:29]) != header_crc:
        return None
    image = Image.new("RGB", (width, height), None)
    image.frombytes(data[match.end() : end], "zip", "RGB")
    return image


def _capped(size: tuple[int, int]) -> tuple[int, int]:
    scale = min(1.0, MAX_SHORT_SIDE / min(size))
    return shortened(round(size[0] * scale), round(size[1] * scale))


def _finish(image: Image.Image, size: tuple[int, int], box: tuple[float, float, float, float] | None) -> Image.Image:
    image.load()
    turn = _orientation(image)  # after loading: Pillow turns a TIFF itself, and then drops the tag
    image = _to_rgb(image)
    if image.size != size:
        image = image.resize(size, Image.Resampling.BICUBIC, box, reducing_gap=3.0)
    return image if turn is None else image.transpose(turn)


def _orientation(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # viewers show a picture with broken EXIF as it is stored
        return None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = shallow_grey(image)
    if image.has_transparency_data:
        over = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", over.size, "white")
        image.paste(over, mask=over)
    return image if image.mode == "RGB" else image.convert("RGB")
