"""Folders and tables as data sets are published, and as people keep them."""

import io
import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_shards import pack as command
from data_shards._sources.listing import Entry, split_up
from data_shards.errors import ShardError
from data_shards.locate import open_shards
from data_shards.loose import open_loose
from data_shards.pack import pack
from tests.data_shards.helpers import both_splits, encode, in_memory, noise, put

CLASSES = ("heron", "jay", "train")
IMAGES = [  # split, class, id, file
    ("train" if n < 3 else "test", name, f"p{c}{n}", encode(noise(5, 6, 10 * c + n)))
    for c, name in enumerate(CLASSES)
    for n in range(5)
]
WHOLE = {split: sorted((name, data) for s, name, _, data in IMAGES if s == split) for split in ("train", "test")}


def write(root, image, tables=None):
    """`image` is each file's path, and `tables` has each table's path with its header and row. All are templates."""
    files = {}
    for number, (split, label, key, data) in enumerate(IMAGES, 1):
        fields = {"split": split, "label": label, "id": key, "index": CLASSES.index(label), "number": number}
        fields |= {"flag": int(split == "train"), "hot": ",".join(str(int(label == name)) for name in CLASSES)}
        put(root, (image if isinstance(image, str) else image[split]).format(**fields), data)
        for path, (header, row, *only) in (tables or {}).items():
            if split in only or not only:
                files.setdefault(path.format(**fields), [header] * bool(header)).append(row.format(**fields))
    for path, lines in files.items():
        put(root, path, "\n".join(lines).encode())
    return root


def read(source, holdout=0.2):
    with open_loose(source, holdout=holdout, progress=False) as images:
        return both_splits(images)


LAYOUTS = {
    "doubled": ("{split}/{split}/{label}/{id}.png",),
    "wrapped": ("birds-2024/{split}/{label}/{id}.png",),
    "containers": ("data/{split}/images/{label}/{id}.png",),
    "decorated": ("seg_{split}/seg_{split}/{label}/{id}.png",),
    "in words": ({"train": "Training Set/{label}/{id}.png", "test": "ValidationData/{label}/{id}.png"},),
    "imagefolder": (
        "{split}/images/{id}.png",
        {"{split}/metadata.jsonl": ("", '{{"file_name": "images/{id}.png", "label": "{label}"}}')},
    ),
    "metadata over batches": (
        "batch{flag}/{id}.png",
        {"metadata.csv": ("file_name,label,split", "batch{flag}/{id}.png,{label},{split}")},
    ),
    "a table per split": ("{split}_images/{id}.png", {"{split}.csv": ("id,breed", "{id},{label}")}),
    "one-hot": ("{split}/{id}.png", {"{split}/_classes.csv": ("filename, heron, jay, train", "{id}.png,{hot}")}),
    "Food-101": (
        "images/{label}/{id}.png",
        {"meta/{split}.txt": ("", "{label}/{id}"), "meta/labels.txt": ("", "{label}")},
    ),
    "numbered lists": ("{label}/{id}.png", {"{split}_list.txt": ("", "{label}/{id}.png {index}")}),
    "a test list alone": ("{label}/{id}.png", {"test.txt": ("", "{label}/{id}.png", "test")}),
    "captions": ("{split}/{label}/{id}.png", {"metadata.csv": ("file_name,text", "{split}/{label}/{id}.png,a bird")}),
    "a stray table": ("{split}/{label}/{id}.png", {"guesses.csv": ("path,label", "{split}/{label}/{id}.png,owl")}),
    "Kaggle": (
        "{split}/{id}.png",
        {"{split}ing_set.csv": ("id_code,diagnosis", "{id},{label}"), "sample_submission.csv": ("id,label", "{id},x")},
    ),
    "a partial table": (
        "{split}/{label}/{id}.png",
        {"labels.csv": ("path,label", "train/jay/p10.png,jay\ngone.png,jay")},
    ),
    "predictions": (
        "{split}/{label}/{id}.png",
        {"labels.csv": ("path,label,known_score", "{split}/{label}/{id}.png,jay,1")},
    ),
    "numbers and flags": (
        "{split}/{label}/{number}.png",
        {"labels.txt": ("", "{index} {label}"), "metadata.csv": ("file,blurred,dark", "{number}.png,{flag},0")},
    ),
    "CUB-200": (
        "CUB/images/{label}/{id}.png",
        {
            "CUB/images.txt": ("", "{number} {label}/{id}.png"),
            "CUB/train_test_split.txt": ("", "{number} {flag}"),
            "CUB/image_class_labels.txt": ("", "{number} {index}"),
        },
    ),
    "Tiny ImageNet": (
        {"train": "train/{label}/images/{id}.JPEG", "test": "val/images/{id}.JPEG"},
        {
            "val/val_annotations.txt": ("", "{id}.JPEG\t{label}\t0\t3\t4\t5", "test"),
            "train/{label}/{label}_boxes.txt": ("", "{id}.JPEG\t0\t3\t4\t5", "train"),
        },
    ),
}


@pytest.mark.parametrize("zipped", [False, True], ids=["folder", "zip"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_classes_and_its_split(tmp_path, name, zipped):
    source = write(tmp_path / "release", *LAYOUTS[name])
    if name in ("Tiny ImageNet", "decorated"):
        put(source, "test/images/0.JPEG" if "Tiny" in name else "seg_pred/seg_pred/0.png")
    if name == "CUB-200" and not zipped:
        source /= "CUB"
    if zipped:
        source = tmp_path / shutil.make_archive(tmp_path / "release", "zip", tmp_path, "release")
    assert read(source) == WHOLE


@pytest.mark.parametrize(
    ("layout", "given_as"),
    [
        (({"train": "train/{label}/{id}.png", "test": "test/{id}.png"},), ""),
        (("{split}_images/{id}.png", {"train.csv": ("id,label", "{id},{label}", "train")}), ""),
        (("{split}_images/{id}.png", {"train.csv": ("id,label", "{id},{label}", "train")}), "train.csv"),
        (
            (
                "{split}/{id}.png",
                {"trainLabels.csv": ("id,label", "{id},{label}", "train"), "test.csv": ("id", "{id}", "test")},
            ),
            "",
        ),
    ],
)
def test_unlabelled_test_images_give_way_to_a_hold_out(tmp_path, caplog, layout, given_as):
    found = read(write(tmp_path, *layout) / given_as)
    assert (sorted(found["train"] + found["test"]), len(found["test"])) == (WHOLE["train"], 3)
    assert len(caplog.messages) == (not given_as)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (({"train": "train_a/{label}/{id}.png", "test": "test_b/{label}/{id}.png"},), "if they are classes"),
        (("{split}_images/{id}.png",), "no train/ with class folders"),
        (("birds/{label}/{id}.png",), "if those are the classes.*if birds is one class"),
        (("{id}.png", {"a.csv": ("path,label", "{id},{label}"), "b.csv": ("path,label", "{id},x")}), "a.csv.*b.csv"),
        (("{id}.png", {"_classes.csv": ("filename,heron,jay", "{id}.png,1,1")}), "line 2: 2 classes are marked"),
        (("{label}/{flag}.png", {"metadata.csv": ("id,label", "1.png,x")}), "could be .*heron.* or .*jay"),
        (("images/{id}.png", {"metadata.csv": ("id,genus,family", "{id},{label},x")}), "no column of labels"),
        (("{label}/{id}.png", {"metadata.csv": ("id,category", "{id},bird")}), "class folder 'heron'.* 'bird'"),
        (("images/{id}.png",), "no table of their labels"),
        (({"train": "train/{id}.png", "test": "test1/{id}.png"},), "no train/ with class folders"),
    ],
)
def test_a_layout_with_two_readings_or_none_is_refused(tmp_path, layout, message):
    with pytest.raises(ShardError, match=message):
        read(write(tmp_path, *layout))


def test_a_table_that_contradicts_the_class_folders_is_refused(tmp_path):
    table = (
        write(tmp_path, "{label}/{id}.png", {"labels.csv": ("path,label", "{label}/{id}.png,{label}")}) / "labels.csv"
    )
    table.write_text(table.read_text().replace("p01.png,heron", "p01.png,jay"))
    with pytest.raises(ShardError, match=r"p01.png is in the class folder 'heron'.* 'jay'"):
        read(tmp_path)


def test_text_that_is_not_about_the_images_is_not_read(tmp_path):
    for name in ("labels.txt", "README.txt", "train.jsonl"):
        put(tmp_path, name, 'Images\nZèbre, "plains'.encode("cp1252"))
    assert read(write(tmp_path, *LAYOUTS["a table per split"])) == WHOLE


def test_a_column_with_one_splits_name_is_no_split(tmp_path):
    table = write(tmp_path, "{id}.png", {"a.csv": ("path,label,source", "{id}.png,{label},train")}) / "a.csv"
    assert len(read(table)["test"]) == 3


def test_pngs_whose_crcs_collide_are_not_copies(tmp_path, caplog):
    for n in range(1000):
        put(tmp_path, f"{n % 2}/{n}.png", encode(noise(2, 2, n)))
    assert (len(read(tmp_path)["test"]), caplog.messages) == (200, [])


def test_classes_whose_names_hold_a_splits_stay_classes(tmp_path):
    names = ["bullet_train/a/1.png", "test_tube/a/1.png", "train/1.png", "training_wheel/1.png"]
    expected = [(name.partition("/")[0], put(tmp_path, name)) for name in names]
    assert read(tmp_path)["train"] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("filepaths,labels", "img/{id}.png,{label}"),
        ("sep=;\r\nImage ID;Species;Notes", "{id};{label};"),
        ("Width\tClassId\tPath\tLabel", "6\t{index}\timg\\{id}.png\t{label}"),
        ("", "img/{id}.png {label}"),
        ("", '"img/{id}.png","{label}"'),
        ("filename;heron;jay;train", "{id}.png;{hot}"),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, header, row, encoding):
    table = write(tmp_path, "img/{id}.png", {"list.txt": (header, row)}) / "list.txt"
    text = table.read_text().replace("\n", "\r\n") + "\r\n\r\n"
    table.write_bytes((text.replace(",", ";") if "hot" in row else text).encode(encoding))
    assert read(table, 0)["train"] == sorted(WHOLE["train"] + WHOLE["test"])


def test_names_that_look_the_same_are_one_class(tmp_path):
    for name in ("grey heron", "grey\u00a0heron", "grey heron\u200b", "\ufeffgrey\u202fheron ", "\u0645\u200c\u06cc"):
        put(tmp_path, f"{name}/1.png")
    assert [name for name, _ in read(tmp_path, 0)["train"]] == ["grey heron"] * 4 + ["\u0645\u200c\u06cc"]


def test_names_that_nearly_look_the_same_are_pointed_out(tmp_path, caplog):
    for name in ("Grey_heron", "grey heron.", "jay"):
        put(tmp_path, f"{name}/1.png")
    assert len(read(tmp_path)["train"]) == 3
    assert "nearly alike: 'Grey_heron' and 'grey heron.'" in caplog.text


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 12)), min_size=1, max_size=40), st.floats(0, 0.9))
def test_copies_stay_on_one_side_and_every_class_is_trained(files, fraction):
    entries = [Entry(str(n), str(n), label, None) for n, (label, _) in enumerate(files)]
    found = split_up(entries, contents := [content for _, content in files], fraction, 0)
    assert len({(content, entry.split) for content, entry in zip(contents, found, strict=True)}) == len(set(contents))
    assert {entry.label for entry in found if entry.split == "train"} == {label for label, _ in files}


def test_pack_names_the_classes_and_the_copies(tmp_path, capsys, caplog):
    source = write(tmp_path / "in", "{split}/{label}/{id}.png")
    put(source, "test/heron/again.png", IMAGES[0][3])
    put(source, "train/jay/other.png", IMAGES[1][3])
    command.main([str(source), str(tmp_path / "out")])
    assert "classes: 'heron', 'jay', 'train'" in capsys.readouterr().out
    assert "different labels (1 image): train/heron/p01.png = train/jay/other.png" in caplog.text
    assert "too high (1 image): train/heron/p00.png = test/heron/again.png" in caplog.text


def test_an_index_whose_classes_were_reordered_is_refused(tmp_path):
    folder = pack(write(tmp_path / "in", "{split}/{label}/{id}.png"), tmp_path / "out", progress=False).folder
    index = json.loads((folder / "index.json").read_text())
    (folder / "index.json").write_text(json.dumps(index | {"classes": index["classes"][::-1]}))
    with pytest.raises(ShardError, match="out of order"):
        open_shards(str(folder))


def parquet(split, labelled=True):
    """As the datasets library writes it."""
    rows = [(data, CLASSES[::-1].index(name)) for s, name, _, data in IMAGES if s == split]
    columns = {
        "img": [{"bytes": data, "path": None} for data, _ in rows],
        "fine_label": [label if labelled else -1 for _, label in rows],
        "coarse_label": [0] * len(rows),
    }
    features = {"img": {"_type": "Image"}, "fine_label": {"names": CLASSES[::-1]}, "coarse_label": {"names": ["all"]}}
    table = pyarrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


PARQUET = {
    "data/train-00000-of-00001.parquet": parquet("train"),
    "data/validation-00000-of-00001-4e1f.parquet": parquet("test"),
    "data/test-00000-of-00001.parquet": parquet("test", labelled=False),
}


def test_a_parquet_set_local_or_on_the_hub(tmp_path, monkeypatch):
    hub = in_memory(monkeypatch, "hf")
    for name, data in PARQUET.items():
        hub.pipe_file(f"hf://datasets/owner/birds/{name}", put(tmp_path / "in", name, data))
    put(tmp_path / "in", "assets/banner.png")
    assert read(tmp_path / "in") == WHOLE
    assert read(tmp_path / "in" / next(iter(PARQUET)), 0)["train"] == WHOLE["train"]
    command.main(["hf://datasets/owner/birds", str(tmp_path / "out")])
    assert both_splits(open_shards(str(tmp_path / "out"))) == WHOLE
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"small/train-0.parquet": parquet("train"), "large/train-0.parquet": parquet("train")}, "several sets"),
        ({f"{name}-0.parquet": parquet("train") for name in ("train", "test", "test_blur")}, "several sets"),
        ({"train-0.parquet": parquet("train")[:-9]}, r"in/train-0.parquet cannot be read as Parquet"),
    ],
)
def test_a_faulty_parquet_set_is_refused(tmp_path, files, message):
    for name, data in files.items():
        put(tmp_path / "in", name, data)
    with pytest.raises(ShardError, match=message):
        read(tmp_path / "in")
