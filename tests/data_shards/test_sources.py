import pytest

from data_shards._sources.walk import find_images
from data_shards.errors import ShardError
from data_shards.pack import pack
from tests.data_shards.helpers import contents, put


@pytest.fixture
def source(tmp_path):
    return tmp_path / "photos"


def packed(source, name="out", **options):
    return pack(source, source.parent / name, progress=False, **options)


def fill(root, *names):
    return [put(root, name) for name in names]


def test_awkward_names_are_kept_and_clutter_is_not(source):
    names = ["001.Bird/IMG_2024.05.01.JPG", "001.Bird/a.jpg", "001.Bird/a.png", "10/a.jpg", "9/x/y/a.jpg", "9/a.jpg"]
    expected = [(name.split("/")[0], put(source, f"train/{name}")) for name in [*names, "Zèbre/a b.png"]]
    decomposed = put(source, "test/Ze\u0300bre/z.png")
    for folder in ("", "train/", "train/10/", "test/"):
        fill(source, f"{folder}__MACOSX/10/a.jpg", f"{folder}.ipynb_checkpoints/a.png")
        for name in (".DS_Store", "._x.jpg", "Thumbs.db", "notes.txt", "docs/README"):
            put(source, folder + name, b"BMW photos, P1 first")
    shards = packed(source)
    assert shards.classes == ("001.Bird", "10", "9", "Zèbre")
    assert contents(shards, "train") == sorted(expected)
    assert contents(shards, "test") == [("Zèbre", decomposed)]


@pytest.mark.parametrize("name", ["test", "val", "validation", "Valid"])
def test_classes_match_across_splits_by_name(source, name):
    *_, image = fill(source, "train/a/1.png", "train/b/1.png", f"{name}/b/2.png")
    assert contents(packed(source), "test") == [("b", image)]


def test_folders_left_out_are_named(source, caplog):
    image, *_ = fill(source, "test/a/1.png", "train/a/1.png", "val/a/1.png")
    (source / "train/empty").mkdir()
    assert contents(packed(source), "test") == [("a", image)]
    assert "the split 'val' is left out" in caplog.text
    assert f"{source / 'train/empty'} holds no images" in caplog.text


def test_a_labelled_val_wins_over_an_unlabelled_test(source):
    image, *_ = fill(source, "val/a/1.png", "train/a/1.png", "test/1.png")
    assert contents(packed(source), "test") == [("a", image)]


def test_train_alone_has_no_test_images(source):
    fill(source, "train/a/1.png", "train/a/2.png")
    shards = packed(source)
    assert (len(shards.train), len(shards.test)) == (2, 0)


def test_a_class_may_be_called_train(source):
    fill(source, "car/1.png", "train/1.png")
    assert packed(source).classes == ("car", "train")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/cat/1.png", "test/Cat/1.png"], "no usable training image: 'Cat'"),
        (["1.png"], "no class folders"),
        (["train/1.png", "test/1.png"], "no train/ with class folders"),
        (["data/train/a/1.png", "data/test/a/1.png", "logo/1.png"], "data holds split folders"),
        (["train/a/1.png", "eval/a/1.png"], "both train/ and eval/"),
        (["train/a/1.png", "train/2.png"], "2.png: not in a class folder"),
        (["a/1.png", "a/2.NEF"], "2.NEF: unsupported format"),
    ],
)
def test_a_folder_that_could_be_misread_is_refused(source, names, message):
    fill(source, *names)
    with pytest.raises(ShardError, match=message):
        packed(source)


def test_links_are_followed_once_and_broken_ones_reported(source, tmp_path):
    image = put(tmp_path, "elsewhere/1.png")
    source.mkdir()
    (source / "a").symlink_to(tmp_path / "elsewhere")
    (source / "a/loop").symlink_to(source)
    assert contents(packed(source), "train") == [("a", image)]
    (source / "b").symlink_to(tmp_path / "gone")
    with pytest.raises(ShardError, match="photos/b: no such file"):
        packed(source, "again")


def test_the_hold_out_is_stratified_seeded_and_independent_of_the_location(source):
    sizes = {"a": 1, "b": 2, "c": 10, "d": 40}
    images = sorted((name, put(source, f"{name}/{n}.png")) for name, size in sizes.items() for n in range(size))
    shards = packed(source)
    test = contents(shards, "test")
    assert [name for name, _ in test] == ["b"] + ["c"] * 2 + ["d"] * 8
    assert sorted(contents(shards, "train") + test) == images
    assert contents(packed(source, "seeded", seed=1), "test") != test
    assert len(packed(source, "none", holdout=0).test) == 0
    assert len(packed(source, "most", holdout=0.99).train) == 4
    assert packed(source.rename(source.with_name("moved")), "same", workers=1).digest == shards.digest


def test_skipping_bad_files_never_loses_a_class_silently(source, caplog):
    put(source, "train/a/1.png")
    put(source, "train/b/1.png", b"")
    assert packed(source, skip_bad=True).classes == ("a",)
    assert "no good image: 'b'" in caplog.text
    put(source, "test/b/1.png")
    with pytest.raises(ShardError, match="no usable training image: 'b'"):
        packed(source, "again", skip_bad=True)


@pytest.mark.parametrize(
    "text",
    [
        'path,label,split\nx/1.png,"Zèbre, plains",train\nx/2.png,007,train\n3.png,007,test\n',
        "\ufeffPath;Label;Split\r\nx\\1.png;Zèbre, plains;Train\r\n;;\r\nx\\2.png;007 ;TRAIN\r\n3.png;007;val",
        "My photos\r\rid\tSet\tFile name\tClass\r1\ttrain\tx/1.png\tZèbre, plains\r"
        "2\ttrain\tx/2.png\t007\r3\ttest\t3.png\t007",
        '"path", "label", "split",\n"x/1.png", "Zèbre, plains", train,\nx/2.png, 007, train,\n{root}/3.png, 007, test,',
    ],
)
def test_csv_as_spreadsheets_save_it(source, text):
    one, two, three = fill(source, "x/1.png", "x/2.png", "3.png")
    put(source, "list.csv", text.format(root=source).encode())
    shards = packed(source / "list.csv")
    assert contents(shards, "train") == [("007", two), ("Zèbre, plains", one)]
    assert contents(shards, "test") == [("007", three)]


def test_csv_with_no_split_column_is_held_out_like_class_folders(source):
    names = [f"{label}/{n}.png" for label in "ab" for n in range(10)]
    fill(source, *names)
    put(source, "list.csv", "\n".join(["path,label", *(f"{name},{name[0]}" for name in reversed(names))]).encode())
    assert packed(source / "list.csv").digest == packed(source, "folders").digest


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"where,what\n1.png,a\n", "no header"),
        (b"path,label\n", "lists no images"),
        (b"path,label\n1.png,\n", "line 2: the label is empty"),
        (b"path,label\n1.png,fox, red\n", "line 2: more cells"),
        (b"path,label,split\n1.png,a,dev\n", "line 2: unknown split 'dev'"),
        (b"path,label,split\n1.png,a,train\n./1.png,a,test\n", "line 3: ./1.png is already on line 2"),
        (b'path,label,note\n1.png,a,"open\n2.png,a,\n', "check its quotes"),
        (b"path,label\n1.png,a\n2.png,a\n", "2.png: no such file"),
        (b"path,label\n1.png,Z\xe8bre\n", "CSV UTF-8"),
    ],
)
def test_a_faulty_csv_is_refused(source, data, message):
    put(source, "1.png")
    put(source, "list.csv", data)
    with pytest.raises(ShardError, match=message):
        packed(source / "list.csv")


def test_find_images_gives_every_picture_in_order_and_nothing_else(tmp_path):
    pictures = ["B.JPG", "a/deep/1.png", "a/no extension", "c.webp"]
    for name in [*reversed(pictures), ".hidden/1.png", "a/._1.png", "__MACOSX/1.png"]:
        put(tmp_path, name)
    put(tmp_path, "a/notes.txt", b"text")
    put(tmp_path, "empty.jpg", b"")  # found, so that it can be reported
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / name for name in [*pictures, "empty.jpg"]]
