"""Unpack a zip or tar archive of image folders."""

import lzma
import os
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from data_shards._sources.folders import find_images
from data_shards._sources.listing import TEST_NAMES, TRAIN_NAMES
from data_shards.errors import ShardError
from data_shards.files import leaves_folder
from data_shards.tars import members

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tbz", ".tar.xz", ".txz")

_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError)
# A password or an unknown compression; a damaged name; a hard link to nothing.
_UNREADABLE = (RuntimeError, ValueError, KeyError)
_UTF8_FLAG, _WINDOWS = 0x800, 0  # a zip member's flag bit, and its `create_system`


def unpack(archive: Path, folder: Path) -> Path:
    """Unpack into `folder`, and give the folder in it that holds the splits or classes."""
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                infos = [info for info in map(_as_unzipped, zipped.infolist()) if info.filename != "/"]
                _check_names(archive, [(info.filename, info.is_dir()) for info in infos])
                zipped.extractall(folder, infos)
        else:
            with tarfile.open(archive) as tar:
                listed = [member for member, _ in members(tar)]
                _check_names(archive, [(member.name, member.isdir()) for member in listed])
                for member in listed:
                    if not (member.isreg() or member.isdir() or member.islnk()) or leaves_folder(member.linkname):
                        raise ShardError(f"{archive}: {member.name!r} is a link or a device; only files are unpacked")
                tar.extractall(folder, listed, filter="data")
    except (*_DAMAGE, *_UNREADABLE) as error:
        raise ShardError(f"{archive} cannot be unpacked ({' '.join(str(error).split())})") from error

    paths = [path.relative_to(folder).parts for path in find_images(folder)]
    # Step into wrapping folders: those that hold every image, in subfolders, and are no split.
    while len({parts[0] for parts in paths}) == 1 and max(map(len, paths)) > 2:
        if paths[0][0].lower() in TRAIN_NAMES + TEST_NAMES:
            break
        folder, paths = folder / paths[0][0], [parts[1:] for parts in paths]
    return folder


def _as_unzipped(info: zipfile.ZipInfo) -> zipfile.ZipInfo:
    """A name of no stated encoding keeps its bytes, and is then judged like any folder's."""
    if not info.flag_bits & _UTF8_FLAG:
        info.filename = os.fsdecode(info.orig_filename.encode("cp437"))
    if info.create_system == _WINDOWS:
        info.filename = info.filename.replace("\\", "/")
    return info


def _check_names(archive: Path, listed: Sequence[tuple[str, bool]]) -> None:
    """Takes each member's name, and whether it is a folder."""
    for name, _ in listed:
        if leaves_folder(name):
            raise ShardError(f"{archive}: the member {name!r} leaves the folder; nothing was unpacked")
    for name, count in Counter(os.path.normpath(name) for name, is_folder in listed if not is_folder).items():
        if count > 1:
            raise ShardError(f"{archive} holds {name!r} twice; unpack it yourself and give the folder")
