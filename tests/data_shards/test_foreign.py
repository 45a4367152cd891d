import gzip
import json
import os
import pickle
import tarfile

import numpy as np
import pytest

from data_shards._foreign.indexing import Choices
from data_shards.errors import ShardError
from data_shards.locate import open_shards
from data_shards.pack import pack
from data_shards.read import read_images
from data_shards.verify import verify
from tests.data_shards.helpers import (
    at_once,
    both_splits,
    command,
    contents,
    encode,
    noise,
    put,
    write_samples,
    write_tar,
    write_timm,
)

pytestmark = pytest.mark.usefixtures("cache")

PNG = encode(noise(5, 7))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "pets"


def files_of(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def edit_info(folder, **changes):
    info = json.loads((folder / "_info.json").read_text())
    info["splits"]["train"].update(changes)
    (folder / "_info.json").write_text(json.dumps(info))


def test_timm_layout_is_indexed_once_by_processes_that_start_together(folder):
    expected = write_timm(folder)
    before = files_of(folder)
    printed = at_once(folder)
    indexed = files_of(folder)
    shards = open_shards(str(folder))
    assert printed == [shards.digest, shards.digest, f"indexed\n{shards.digest}"]
    assert both_splits(shards) == expected
    assert (shards.name, shards.classes) == ("pets", ("0", "10", "2"))
    assert shards.test[["height", "width"]].tolist() == [(9, 12), (10, 12), (11, 12), (12, 12)]
    assert before.items() < indexed.items() == files_of(folder).items()


def test_clip_benchmark_layout(folder):
    put(folder, "classnames.txt", "crane\r\nZèbre\r\ncrane\r\n".encode())
    expected = {}
    for split in ("train", "test"):
        images = write_samples(folder / split / "0.tar", [0, 1]) + write_samples(folder / split / "1.tar", [2])
        put(folder, f"{split}/nshards.txt", b"2\n")
        expected[split] = sorted(zip(["crane (0)", "Zèbre", "crane (2)"], images, strict=True))
    (folder / "test/1.tar").rename(folder / "aside")
    with pytest.raises(ShardError, match=r"test/1\.tar is missing"):
        open_shards(str(folder))
    (folder / "aside").rename(folder / "test/1.tar")
    assert both_splits(open_shards(str(folder))) == expected


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_members_in_any_order_with_long_names(folder, format):
    keys = [f"./v1.0/{'é' * 80}/{n}" for n in range(6)]
    images = [encode(noise(6, 6, n), "JPEG") for n in range(6)]
    members = [(f"{key}.JPEG", image) for key, image in zip(keys, images, strict=True)]
    members += [(f"{key}.cls", b"%d\n" % (n % 2)) for n, key in enumerate(keys)]
    members += [(f"{keys[0]}.mask.png", PNG), (f"{keys[1]}.pyd", b"no pickle"), ("README.txt", b""), ("._0.jpg", b"")]
    shuffled = dict(members[n] for n in np.random.default_rng(0).permutation(len(members)))
    write_tar(folder / "train.tar", shuffled, format=format, pax_headers={"comment": "a global header"})
    put(folder, "index.json", b'{"written by": "another tool"}')
    assert both_splits(open_shards(str(folder))) == {"train": sorted(zip("010101", images, strict=True)), "test": []}


@pytest.mark.parametrize(("part", "wrap"), [("txt", str), ("json", lambda name: {"id": 1, "label": name})])
def test_bare_tars_get_a_stratified_hold_out(folder, part, wrap):
    names = ["cat", "sea lion"] * 5
    images = write_samples(folder / "00000.tar", [wrap(name) for name in names], part)
    found = both_splits(open_shards(str(folder)))
    assert [name for name, _ in found["test"]] == ["cat", "sea lion"]
    assert sorted(found["train"] + found["test"]) == sorted(zip(names, images, strict=True))


def test_the_command_makes_choices_that_later_runs_keep(folder):
    records = [{"label": 0, "class": 1, "taxon": {"name": name}} for name in ("jay", "owl")]
    first, second = (write_samples(folder / f"part-{n}.tar", records, "json") for n in range(2))
    with pytest.raises(ShardError, match=f"python -m data_shards.adopt {folder} --label"):
        open_shards(str(folder))
    done = command("adopt", folder, "--label", "json.taxon.name", "--test", "*-1.tar")
    assert done.returncode == 0, done.stderr
    assert both_splits(open_shards(str(folder))) == {
        "train": [("jay", first[0]), ("owl", first[1])],
        "test": [("jay", second[0]), ("owl", second[1])],
    }


def test_timm_alt_label_wins(folder):
    write_tar(folder / "a.tar", {"0.png": PNG, "0.cls": b"1", "0.json": b'{"real": 7}'})
    split = {"filenames": ["a.tar"], "shard_lengths": [1], "alt_label": "real"}
    put(folder, "_info.json", json.dumps({"splits": {"train": split}}).encode())
    assert open_shards(str(folder)).classes == ("7",)


def test_a_set_with_only_a_test_split_needs_a_choice(folder):
    write_samples(folder / "test/0.tar", [0] * 4)
    with pytest.raises(ShardError, match=r"splits are test.*--train"):
        open_shards(str(folder))
    with pytest.raises(ShardError, match="chosen twice"):
        open_shards(str(folder), Choices(train="test", test="*.tar"))
    shards = open_shards(str(folder), Choices(train="test", holdout=0.5))
    assert (len(shards.train), len(shards.test)) == (2, 2)


def test_captions_are_not_taken_for_labels(folder):
    write_samples(folder / "0.tar", ["a cat", "a cat asleep", "two dogs"], "txt")
    with pytest.raises(ShardError, match=r"captions.*--label txt"):
        open_shards(str(folder))
    assert len(open_shards(str(folder), Choices(label="txt")).classes) == 3


def test_a_read_only_folder_is_indexed_in_the_cache(folder, cache, monkeypatch):
    expected = write_timm(folder)
    before = files_of(folder)
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)  # permissions would not stop root
        assert both_splits(open_shards(str(folder))) == expected
    assert both_splits(open_shards(str(folder))) == expected
    assert files_of(folder) == before
    assert len(list(cache.rglob("index.json"))) == 1


DAMAGE = {
    "cut at a header": lambda data, at: data[:at],
    "cut in a member": lambda data, at: data[: at - 700],
    "empty": lambda data, at: b"",
    "header altered": lambda data, at: data[:at] + b"?" + data[at + 1 :],
    "blocks zeroed": lambda data, at: data[:at] + bytes(1024) + data[at + 1024 :],
}


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_tar_is_named(folder, damage, indexed):
    path = folder / "train-1.tar"
    for name in ("train-0.tar", path.name):
        write_samples(folder / name, [0, 1, 0, 1])
    if indexed:
        open_shards(str(folder))
    with tarfile.open(path) as tar:
        third_sample = tar.getmembers()[4].offset
    path.write_bytes(DAMAGE[damage](path.read_bytes(), third_sample))
    with pytest.raises(ShardError, match=path.name):
        verify(open_shards(str(folder), None if indexed else Choices(skip_bad=True)))


def test_an_image_altered_after_indexing_is_named_when_read_and_verified(folder):
    expected = write_timm(folder)
    shards = open_shards(str(folder))
    path, image = folder / "pets-validation-0000.tar", expected["test"][0][1]
    path.write_bytes(path.read_bytes().replace(image, image[::-1]))
    with pytest.raises(ShardError, match=path.name):
        read_images(shards, shards.test)
    done = command("verify", folder)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert str(path) in line


def test_added_and_removed_tars_are_noticed(folder):
    write_samples(folder / "train-0.tar", [0, 1])
    open_shards(str(folder))
    write_samples(folder / "train-1.tar", [0, 1])
    with pytest.raises(ShardError, match="changed since it was indexed"):
        open_shards(str(folder))
    assert len(open_shards(str(folder), Choices()).train) == 4
    (folder / "train-0.tar").unlink()
    with pytest.raises(ShardError, match=r"train-0\.tar is missing"):
        open_shards(str(folder))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shard_lengths": [4, 5]}, "pets-train-0001.tar holds 4 samples, but its dataset lists 5"),
        ({"shard_lengths": [4]}, "_info.json is not in timm's format"),
        ({"filenames": ["../pets/pets-train-0000.tar", "b.tar"]}, "leaves the folder"),
        ({"filenames": ["/pets-train-0000.tar", "b.tar"]}, "leaves the folder"),
        ({"filenames": ["pipe:touch ran", "b.tar"]}, "pipe:touch ran is missing"),
    ],
)
def test_faulty_metadata_is_refused(folder, monkeypatch, changes, message):
    write_timm(folder)
    edit_info(folder, **changes)
    monkeypatch.chdir(folder)
    with pytest.raises(ShardError, match=message):
        open_shards(".")
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"1.png": PNG[:60], "1.cls": b"0"}, "damaged image"),
        ({"1.png": PNG, "1.pyd": pickle.dumps(0)}, "no .cls label"),
        ({"1.cls": b"0"}, "0 images"),
        ({"1.png": PNG, "1.cls": b"-1"}, "unlabelled"),
        ({"1.png": PNG, "1.cls": b"1"}, "only 1 classes are named"),
        ({"1.png": PNG, "1.cls": b"0\n1"}, "not one name"),
    ],
)
def test_a_bad_sample_is_left_out_only_on_request(folder, caplog, members, message):
    write_tar(folder / "train.tar", {"0.png": PNG, "0.cls": b"0"} | members)
    put(folder, "classnames.txt", b"cat\n")
    with pytest.raises(ShardError, match=f"train.tar, sample '1': .*{message}.*--skip-bad"):
        open_shards(str(folder))
    assert contents(open_shards(str(folder), Choices(skip_bad=True)), "train") == [("cat", PNG)]
    assert message in caplog.text


@pytest.mark.parametrize("name", ["0.tar.gz", "0.tar"])
def test_a_compressed_tar_is_refused(folder, tmp_path, name):
    write_samples(tmp_path / "plain.tar", [0, 1])
    put(folder, name, gzip.compress((tmp_path / "plain.tar").read_bytes()))
    with pytest.raises(ShardError, match=f"{name} is compressed"):
        open_shards(str(folder))


@pytest.mark.parametrize("lost", ["index.json", "samples.npy"])
def test_a_packed_set_is_never_indexed_anew(folder, tmp_path, lost):
    put(tmp_path, "photos/cat/0.png")
    pack(tmp_path / "photos", folder, progress=False)
    with pytest.raises(ShardError, match="its own index"):
        open_shards(str(folder), Choices())
    (folder / lost).unlink()
    with pytest.raises(ShardError, match=lost):
        open_shards(str(folder))
