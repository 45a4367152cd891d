"""Input past a limit is refused, and large input stays within bounds, in a process that is capped."""

import gzip
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

from data_shards.decode import decode
from data_shards.index import ShardSet, write_index
from data_shards.pack import pack
from tests.data_shards.helpers import encode, put

CAPPED = """
import resource, sys
from pathlib import Path
from data_shards._sources.source import checked
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**8, 10**8))
resource.setrlimit(resource.RLIMIT_DATA, (12 * 10**8, 12 * 10**8))
source = Path(sys.argv[1])
with checked(source, source, holdout=0, seed=0, skip_bad=False, workers=8, progress=False) as found:
    print(len(found[0]))
"""


def capped(source):
    done = subprocess.run([sys.executable, "-c", CAPPED, source], capture_output=True, text=True, timeout=300)
    return done.stdout + done.stderr


def test_large_pictures_are_decoded_in_turn(tmp_path):
    """Each takes 330 MB while it is decoded."""
    data = encode(Image.new("RGBA", (6400, 6400), "red"), compress_level=1)
    for n in range(6):
        put(tmp_path, f"a/{n}.png", data)
    assert capped(tmp_path) == "6\n"


@pytest.mark.parametrize(("size", "message"), [(9 * 10**8, "not an image"), (10**11, "more than 1,000,000,000 bytes")])
def test_a_huge_file_is_not_read(tmp_path, size, message):
    for name in ("a/1.png", "a/2.png", "a/3.png"):
        put(tmp_path, name, b"")
        with (tmp_path / name).open("r+b") as file:
            file.truncate(size)
    assert capped(tmp_path).count(message) == 3


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_an_archive_that_expands_without_bound_is_not_unpacked(tmp_path, name):
    if name == "a.zip":
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("a/1.png", b"")
            archive.filelist[0].file_size = 10**12
    else:
        (member := tarfile.TarInfo("a/1.png")).size = 10**12
        (tmp_path / name).write_bytes(gzip.compress(member.tobuf() + bytes(10**6)))
    assert "more than 100 times its size" in capped(tmp_path / name)
    assert list(tmp_path.iterdir()) == [tmp_path / name]


def test_a_long_thin_picture_is_scaled_down_also_in_an_index_that_lists_its_full_length(tmp_path):
    assert decode(put(tmp_path, "in/train/a/1.png", encode(Image.new("L", (200_000, 50))))).shape == (4, 16_384, 3)
    shards = pack(tmp_path / "in", tmp_path / "out", progress=False)
    table = np.array(shards.train)
    table[["height", "width"]] = (50, 200_000)
    write_index(shards.folder, shards.classes, shards.shards, table)
    assert ShardSet.open(shards.folder).train[["height", "width"]].tolist() == [(4, 16_384)]
