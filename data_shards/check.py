"""Decode every image of a source before anything is written."""

import logging
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from data_shards.decode import probe
from data_shards.errors import ShardError
from data_shards.folders import UNSUPPORTED_SUFFIXES
from data_shards.listing import Entry
from data_shards.threads import thread_pool

log = logging.getLogger(__name__)

_BATCH = 16  # images to a job


class Facts(NamedTuple):
    """What decoding showed about a file."""

    extension: str
    height: int
    width: int
    crc32: int


def check_images(entries: Sequence[Entry], *, skip_bad: bool, workers: int | None, progress: bool) -> dict[str, Facts]:
    """The facts of each good file, by path. Bad files are all listed: in a warning with `skip_bad`, else an error."""
    batches = [entries[start : start + _BATCH] for start in range(0, len(entries), _BATCH)]
    good, bad = {}, []
    with (
        thread_pool(workers) as pool,
        tqdm(desc="checking", total=len(entries), unit="image", disable=None if progress else True) as bar,
    ):
        for batch, results in zip(
            batches, pool.map(lambda batch: [_check(entry) for entry in batch], batches), strict=True
        ):
            for entry, result in zip(batch, results, strict=True):
                if isinstance(result, Facts):
                    good[entry.path] = result
                else:
                    bad.append(f"\n  {entry.path}: {result}")
            bar.update(len(batch))
    if bad:
        count, listed = f"{len(bad):,} of {len(entries):,} files", "".join(bad)
        if not good:
            raise ShardError(f"no file can be packed:{listed}")
        if not skip_bad:
            raise ShardError(f"{count} cannot be packed; fix them, or leave them out with --skip-bad:{listed}")
        log.warning("skipped %s:%s", count, listed)
    return good


def _check(entry: Entry) -> Facts | str:
    """The file's facts, or why it cannot be packed."""
    if entry.label is None:
        return "not in a class folder"
    if entry.path.lower().endswith(UNSUPPORTED_SUFFIXES):  # a raw photo would open as a TIFF of its thumbnail
        return "unsupported format; convert it to JPEG or PNG"
    path = Path(entry.path)
    try:
        if not path.is_file():
            return "no such file"
        data = path.read_bytes()
        return Facts(*probe(data), zlib.crc32(data))
    except OSError as error:
        return str(error.strerror)
    except ShardError as error:
        return str(error)
