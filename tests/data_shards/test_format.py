import hashlib
import json
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from data_shards.errors import ShardError
from data_shards.index import ShardSet
from data_shards.pack import pack
from data_shards.read import read_images
from data_shards.verify import verify
from tests.data_shards.helpers import put

NAMES = [
    f"{split}/{label}/{n}.png" for split, count in (("train", 9), ("test", 2)) for label in "abc" for n in range(count)
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for name in NAMES:
        put(root, name)
    return root


@pytest.fixture(scope="module")
def images(source):
    return [(source / name).read_bytes() for name in NAMES]


@pytest.fixture(scope="module")
def shards(source, tmp_path_factory):
    return pack(source, tmp_path_factory.mktemp("shards"), shard_mb=0.015, progress=False)


@pytest.fixture
def copy(shards, tmp_path):
    return shutil.copytree(shards.folder, tmp_path / "copy")


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index)
    (folder / "index.json").write_text(json.dumps(index))


def test_stock_webdataset_reads_the_original_bytes(shards, images):
    samples = list(webdataset.WebDataset([str(shards.folder / s.name) for s in shards.shards], shardshuffle=False))
    assert [sample["png"] for sample in samples] == images
    assert [shards.classes[int(sample["cls"])] for sample in samples] == [name.split("/")[1] for name in NAMES]
    assert len({sample["__key__"] for sample in samples}) == len(NAMES)


def test_the_index_describes_plain_ustar_files(shards):
    index = json.loads((shards.folder / "index.json").read_text())
    assert (index["format_version"], index["counts"]) == (1, {"train": [9, 9, 9], "test": [2, 2, 2]})
    assert len(index["shards"]) > 3
    for entry in index["shards"]:
        data = (shards.folder / entry["name"]).read_bytes()
        assert (entry["bytes"], entry["sha256"]) == (len(data), hashlib.sha256(data).hexdigest())
        with tarfile.open(shards.folder / entry["name"]) as tar:
            assert len(tar.getmembers()) == 2 * entry["samples"]
            for member in tar:
                assert member.mtime == 0
                assert data[member.offset : member.offset_data] == member.tobuf(tarfile.USTAR_FORMAT)


def test_packing_is_deterministic_and_the_digest_follows_the_data(source, shards, tmp_path):
    again = pack(source, tmp_path / "again", shard_mb=0.015, progress=False)
    assert {p.name: p.read_bytes() for p in again.folder.iterdir()} == {
        p.name: p.read_bytes() for p in shards.folder.iterdir()
    }
    assert again.digest == shards.digest
    changed = shutil.copytree(source, tmp_path / "changed")
    shutil.copy(changed / NAMES[0], changed / NAMES[1])
    assert pack(changed, tmp_path / "other", shard_mb=0.015, progress=False).digest != shards.digest


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(0, len(NAMES) - 1), max_size=40), max_size=4))
def test_any_rows_are_read_in_order_from_several_threads(shards, images, batches):
    rows = np.concatenate([shards.train, shards.test])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda batch: read_images(shards, rows[batch]), batches))
    assert found == [[images[row] for row in batch] for batch in batches]


@pytest.mark.parametrize("within", [0, 124, 512, 1024, 1600], ids=["name", "size", "label", "header", "image"])
def test_a_changed_byte_is_named_and_spares_other_samples(copy, images, within):
    shards = ShardSet.open(copy)
    path = copy / "train-000000.tar"
    data = bytearray(path.read_bytes())
    data[shards.train["offset"][1] + within] ^= 1
    path.write_bytes(data)
    with pytest.raises(ShardError, match=path.name):
        verify(shards)
    with pytest.raises(ShardError, match=path.name):
        read_images(shards, shards.train)
    assert read_images(shards, shards.train[[2, 0]]) == [images[2], images[0]]


@pytest.mark.parametrize("missing", [False, True])
def test_a_cut_or_missing_shard_never_gives_fewer_samples(copy, missing):
    shards = ShardSet.open(copy)
    path = copy / "train-000000.tar"
    path.write_bytes(path.read_bytes()[: shards.train["offset"][2]])
    if missing:
        path.unlink()
    for action in (lambda: ShardSet.open(copy), lambda: verify(shards), lambda: read_images(shards, shards.train)):
        with pytest.raises(ShardError, match=path.name):
            action()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.update(format_version=2), "format version 2.*upgrade"),
        (lambda index: index["shards"][0].update(name="../copy/train-000000.tar"), "leaves the folder"),
        (lambda index: index["shards"][0].update(name="/train-000000.tar"), "leaves the folder"),
        (lambda index: index["shards"][0].update(name="pipe:true"), "pipe:true is missing"),
        (lambda index: index["shards"].pop(), "disagree"),
        (lambda index: index["classes"].pop(), "disagree"),
        (lambda index: index.update(classes=["a", "a", "c"]), "distinct"),
        (lambda index: index.update(samples_sha256="0"), "samples.npy"),
        (lambda index: index.clear(), "index.json is damaged"),
    ],
)
def test_a_faulty_index_is_refused(copy, change, message):
    edit_index(copy, change)
    with pytest.raises(ShardError, match=message):
        ShardSet.open(copy)


def test_a_pickled_table_is_not_loaded(copy):
    np.save(copy / "samples.npy", np.array([{}], dtype=object))
    checksum = hashlib.sha256((copy / "samples.npy").read_bytes()).hexdigest()
    edit_index(copy, lambda index: index.update(samples_sha256=checksum))
    with pytest.raises(ShardError, match="allow_pickle=False"):
        ShardSet.open(copy)


def test_a_folder_with_no_index_gets_the_pack_command(source, tmp_path):
    with pytest.raises(ShardError, match=f"python -m data_shards.pack IMAGE_FOLDER {tmp_path}/none"):
        ShardSet.open(tmp_path / "none")
    with pytest.raises(ShardError, match=f"python -m data_shards.pack {source} SHARD_FOLDER"):
        ShardSet.open(source)
