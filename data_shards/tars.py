"""List a tar's members strictly: `tarfile` takes a cut or a damaged header for the end of the archive."""

import tarfile
from collections.abc import Iterator

END = bytes(2 * tarfile.BLOCKSIZE)


def members(tar: tarfile.TarFile) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Each member of a newly opened tar, with the offset at which its records end. Raises a TarError on damage."""
    for member in tar:
        yield member, tar.offset
    assert tar.fileobj is not None
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(len(END)) != END:
        raise tarfile.ReadError(f"no valid header or end marker at byte {tar.offset:,}")
    while rest := tar.fileobj.read(1 << 20):
        if any(rest):
            raise tarfile.ReadError(f"data follows the end marker at byte {tar.offset:,}")
