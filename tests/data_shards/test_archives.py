import hashlib
import pickle
import re
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from torchvision.datasets import CIFAR100

from data_shards.decode import decode
from data_shards.errors import ShardError
from data_shards.index import ShardSet
from data_shards.pack import pack
from tests.data_shards.helpers import both_splits, command, contents, encode, noise, write_tar

PNG = encode(noise(5, 7))


def write_archive(path, members):
    if path.suffix != ".zip":
        return write_tar(path, members, "w" if path.suffix == ".tar" else f"w:{path.suffix[1:]}")
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def test_a_zip_of_300_numbered_classes_under_one_top_folder(tmp_path):
    expected = {
        split: sorted((str(n), encode(noise(4, 4, n + first))) for n in range(300))
        for split, first in (("train", 0), ("test", 300))
    }
    members = {f"omnibenchmark/{split}/{name}/0.png": data for split in expected for name, data in expected[split]}
    write_archive(tmp_path / "omnibenchmark.zip", members | {"__MACOSX/omnibenchmark/._train": b"", "README": b"hi"})
    done = command("pack", tmp_path / "omnibenchmark.zip", tmp_path / "omni")
    assert done.returncode == 0, done.stderr
    shards = ShardSet.open(tmp_path / "omni")
    assert shards.classes[:5] == ("0", "1", "10", "100", "101")
    assert both_splits(shards) == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["omni", "omnibenchmark.zip"]


@pytest.mark.parametrize(
    ("name", "top", "classes", "tested"),
    [
        ("a.tar", "./", ("Zèbre", "cat"), 2),
        ("a.tar.gz", "release/images/", ("Zèbre", "cat"), 2),
        ("a.tar.xz", "train/", ("Zèbre", "cat"), 0),
        ("a.zip", "top/", ("Zèbre",), 1),
    ],
)
def test_wrapping_folders_are_passed_through(tmp_path, name, top, classes, tested):
    write_archive(
        tmp_path / name,
        {f"{top}{label}/{n}.png": encode(noise(len(label), 4, n)) for label in classes for n in range(3)},
    )
    shards = pack(tmp_path / name, tmp_path / "new/out", progress=False)
    assert (shards.classes, len(shards.train), len(shards.test)) == (classes, 3 * len(classes) - tested, tested)


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
@pytest.mark.parametrize(
    ("member", "message"),
    [
        ("../../out.png", "leaves the folder"),
        ("{folder}/out.png", "leaves the folder"),
        ("./cat/0.png", "twice"),
        ("cat/1.png", "{folder}/a.(zip|tar)/cat/1.png: empty file"),
    ],
)
def test_a_bad_member_is_named_and_nothing_is_left(tmp_path, name, member, message):
    write_archive(tmp_path / name, {"cat/0.png": PNG, member.format(folder=tmp_path): b""})
    with pytest.raises(ShardError, match=message.format(folder=tmp_path)):
        pack(tmp_path / name, tmp_path / "out", progress=False)
    assert list(tmp_path.iterdir()) == [tmp_path / name]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_link_out_of_a_tar_is_refused(tmp_path, kind):
    link = tarfile.TarInfo("cat/0.png")
    link.type, link.linkname = kind, str(tmp_path / "private.png")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(link)
    with pytest.raises(ShardError, match="is a link"):
        pack(tmp_path / "a.tar", tmp_path / "out", progress=False)


@pytest.mark.parametrize(("name", "keep"), [("a.zip", -30), ("a.tar.gz", -4), ("a.tar", 2048)])
def test_a_cut_archive_is_refused(tmp_path, name, keep):
    path = tmp_path / name
    write_archive(path, {f"cat/{n}.png": PNG for n in range(3)})
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ShardError, match=f"{name} cannot be unpacked"):
        pack(path, tmp_path / "out", progress=False)


def test_cifar100_from_a_stand_in_for_its_download(server, tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 2, 3, 32, 32), dtype=np.uint8)
    files = {
        "train": pickle.dumps({"data": pixels[0].reshape(2, -1), "fine_labels": [1, 0]}),
        "test": pickle.dumps({"data": pixels[1].reshape(2, -1), "fine_labels": [1, 0]}),
        "meta": pickle.dumps({"fine_label_names": ["apple", "bear"]}),
    }
    md5 = {name: hashlib.md5(data).hexdigest() for name, data in files.items()}
    path = server.root / "pets/stand-in.tar.gz"
    monkeypatch.setattr(CIFAR100, "url", f"{server.url}/{path.name}")
    monkeypatch.setattr(CIFAR100, "train_list", [["train", md5["train"]]])
    monkeypatch.setattr(CIFAR100, "test_list", [["test", md5["test"]]])
    monkeypatch.setitem(CIFAR100.meta, "md5", md5["meta"])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ShardError, match=r"stand-in.* is missing; .* put that file in"):
        pack(Path("cifar100"), Path("out"), progress=False)

    write_archive(path, {f"cifar-100-python/{name}": data for name, data in files.items()})
    monkeypatch.setattr(CIFAR100, "tgz_md5", hashlib.md5(path.read_bytes()).hexdigest())
    shards = pack(Path("cifar100"), Path("out"), progress=False)
    for split, images in zip(("train", "test"), pixels, strict=True):
        names, found = zip(*contents(shards, split), strict=True)
        assert names == ("apple", "bear")
        np.testing.assert_array_equal([decode(data) for data in found], images[::-1].transpose(0, 2, 3, 1))


def zip_as_windows_does(path, names):
    """`names` are bytes. They go in as they are, with no flag that states their encoding."""
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            info = zipfile.ZipInfo(re.sub(rb"[\x80-\xff]", b"~", name).decode())
            info.create_system = 0
            archive.writestr(info, PNG if name.endswith(b".png") else b"")
    data = path.read_bytes()
    for name in names:
        data = data.replace(re.sub(rb"[\x80-\xff]", b"~", name), name)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    "names",
    [
        [b"top\\", b"top\\ant\\0.png", "top\\Zèbre\\0.png".encode()],
        [b"ant/0.png", "Zèbre/0.png".encode("cp437")],
        [b"/", b"ant/0.png", "Zèbre/0.png".encode()],
        [b"ant/", b"ant/f\x81r.png", b"./ant/", "Zèbre/0.png".encode(), b"Lies mich f\x81r dich.txt"],
    ],
    ids=["backslashes", "CP437", "a root entry", "a code page, and a folder twice"],
)
def test_zips_as_other_tools_write_them(tmp_path, names):
    shards = pack(zip_as_windows_does(tmp_path / "a.zip", names), tmp_path / "out", progress=False)
    assert contents(shards, "train") == [("Zèbre", PNG), ("ant", PNG)]


def test_a_tar_that_was_added_to(tmp_path):
    (tmp_path / "top").mkdir()
    with tarfile.open(tmp_path / "a.tbz2", "w:bz2") as tar:
        for name in ("ant", "bee"):
            (tmp_path / f"{name}.png").write_bytes(PNG)
            tar.add(tmp_path / "top", "top")
            tar.add(tmp_path / f"{name}.png", f"top/{name}/0.png")
    assert pack(tmp_path / "a.tbz2", tmp_path / "out", progress=False).classes == ("ant", "bee")


def test_an_unpacked_wrapping_folder_is_not_taken_for_one_class(tmp_path):
    for name in ("ant", "bee"):
        (tmp_path / "release/insects" / name).mkdir(parents=True)
        (tmp_path / "release/insects" / name / "0.png").write_bytes(PNG)
    with pytest.raises(ShardError, match=f"give {tmp_path}/release/insects;"):
        pack(tmp_path / "release", tmp_path / "out", progress=False)
    (tmp_path / "release/insects/0.png").write_bytes(PNG)
    assert pack(tmp_path / "release", tmp_path / "out", progress=False).classes == ("insects",)
