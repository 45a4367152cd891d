"""Files that Pillow refuses although every pixel is there, so that viewers show them."""

import re
import struct
import zlib

PNG, JPEG, JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"\xff\xd9"
_SHOWN = (b"tRNS", b"eXIf")  # the optional chunks that change the picture


def mended(data: bytes) -> list[bytes]:
    """Other files that hold the same picture, provided that they all decode to the same pixels."""
    if data.startswith(JPEG) and not data.endswith(JPEG_END) and _has_all_scans(data):
        # A decoder makes up what is missing from the bytes that follow, so two fillings agree only if nothing is.
        return [data + filling * 64 + JPEG_END for filling in (b"\x00", b"\xaa")]
    if data.startswith(PNG) and (bare := _without_metadata(data)) != data:
        return [bare]
    return []


def _has_all_scans(data: bytes) -> bool:
    """A progressive JPEG that is cut between two scans decodes, but blurred."""
    if not (frames := list(re.finditer(rb"\xff([\xc0-\xc2])\0.\x08.{4}(.)", data, re.DOTALL))):
        return False
    kind, components = frames[-1].groups()  # an earlier one is a thumbnail's
    finished = 0  # coefficients whose last bit has come
    for scan in re.finditer(rb"\xff\xda\0.(.)(?=(.{5,11}))", data[frames[-1].end() :], re.DOTALL):
        first, last, bits = scan[2][2 * scan[1][0] :].ljust(3, b"\1")[:3]
        finished += scan[1][0] * (last + 1 - first) * (bits & 15 == 0)
    return kind != b"\xc2" or finished >= 64 * components[0]


def _without_metadata(data: bytes) -> bytes:
    chunks, start = [PNG], len(PNG)
    while start + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        chunk, start = data[start : start + length + 12], start + length + 12
        if kind[:1].isupper() or (kind in _SHOWN and zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]):
            chunks.append(chunk)
    return b"".join(chunks)
