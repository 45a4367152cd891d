"""Unpack a zip or tar archive of image folders."""

import lzma
import os
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from data_shards.errors import ShardError
from data_shards.files import leaves_folder
from data_shards.limits import Expansion
from data_shards.tars import members

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tbz", ".tar.xz", ".txz")

_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError)
# A password or an unknown compression; a damaged name; a hard link to nothing.
_UNREADABLE = (RuntimeError, ValueError, KeyError)
_UTF8_FLAG, _WINDOWS = 0x800, 0  # a zip member's flag bit, and its `create_system`


def unpack(archive: Path, folder: Path) -> None:
    expansion = Expansion(archive, archive.stat().st_size, folder)
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                infos = [info for info in map(_as_unzipped, zipped.infolist()) if info.filename != "/"]
                for info in infos:
                    expansion.add(info.file_size)
                _check_names(archive, [(info.filename, info.is_dir()) for info in infos])
                zipped.extractall(folder, infos)
        else:
            with tarfile.open(archive) as tar:
                listed = []
                for member, _ in members(tar):  # each header is read before its data
                    expansion.add(member.size)
                    listed.append(member)
                _check_names(archive, [(member.name, member.isdir()) for member in listed])
                for member in listed:
                    if not (member.isreg() or member.isdir() or member.islnk()) or leaves_folder(member.linkname):
                        raise ShardError(f"{archive}: {member.name!r} is a link or a device; only files are unpacked")
                tar.extractall(folder, listed, filter="data")
    except (*_DAMAGE, *_UNREADABLE) as error:
        raise ShardError(f"{archive} cannot be unpacked ({' '.join(str(error).split())})") from error


def _as_unzipped(info: zipfile.ZipInfo) -> zipfile.ZipInfo:
    """A name of no stated encoding is CP437, as the format says. But macOS and Linux write UTF-8 there."""
    if not info.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeDecodeError):
            info.filename = info.orig_filename.encode("cp437").decode()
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
