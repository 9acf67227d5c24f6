import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from qcompile import QCompileError
from qcompile.data import load_data
from qcompile.data.boxes import COUNTED, CROWD, DIFFICULT
from qcompile.data.downloads import unpack
from support import save_image, voc_annotation, voc_folder, voc_object


@pytest.fixture
def warnings(monkeypatch):
    logged = []
    monkeypatch.setattr("qcompile.data.boxes.log.warning", lambda text, *a: logged.append(text % a))
    return logged


def coco_folder(**changes):
    document = {
        "images": [
            {"id": 40 + n, "file_name": f"{n}.png", "width": 96, "height": 64} for n in (0, 1)
        ],
        "categories": [{"id": 90, "name": "toothbrush"}, {"id": 3, "name": "car"}],
        "annotations": [
            {"id": 1, "image_id": 40, "category_id": 90, "bbox": [10, 20, 30, 5], "iscrowd": 0},
            {"id": 2, "image_id": 40, "category_id": 3, "bbox": [0, 0, 50, 50], "iscrowd": 1},
        ],
    }
    Path("coco/annotations").mkdir(parents=True)
    for split in ("train2017", "val2017"):
        Path(f"coco/annotations/instances_{split}.json").write_text(json.dumps(document | changes))
        Path(f"coco/annotations/captions_{split}.json").write_text("{}")
        for number in (0, 1):
            save_image(f"coco/{split}/{number}.png", np.zeros((64, 96, 3), np.uint8))
    return "coco"


def test_coco_closes_gaps_in_ids_and_marks_crowds():
    data = load_data(coco_folder())
    assert data.classes == ("car", "toothbrush")
    full, empty = data.train.load([0, 1])[1].tolist()
    assert full == [[10, 20, 40, 25, 1, COUNTED], [0, 0, 50, 50, 0, CROWD]]
    assert empty == [[-1] * 6] * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"annotations": [{"id": 7, "image_id": 1, "category_id": 3}]}, "annotation 7 names an"),
        ({"annotations": [{"image_id": 40, "category_id": 3}]}, "lacks the key 'bbox'"),
        ({"categories": [{"id": 3, "name": None}]}, "category 3 has no name"),
        ({"images": [{"id": 40, "file_name": "z.png", "width": 9, "height": 9}]}, "z.png is miss"),
    ],
)
def test_bad_coco_is_explained(changes, message):
    with pytest.raises(QCompileError, match=message):
        load_data(coco_folder(**changes))


def test_voc_counts_from_one_and_repairs_boxes(warnings):
    voc_folder("voc", count=1)
    objects = [
        voc_object("red", 1, 1, 10, 10),
        voc_object("blue", 5, 5, 20, 20, difficult=1),
        voc_object("red", 7, 7, 7, 7),
        voc_object("red", 90, 60, 120, 70),
        voc_object("red", 200, 1, 220, 10),
    ]
    Path("voc/Annotations/image0.xml").write_text(voc_annotation((96, 64), "".join(objects)))
    assert load_data("voc").train.load([0])[1][0].tolist() == [
        [0, 0, 10, 10, 1, COUNTED],
        [4, 4, 20, 20, 0, DIFFICULT],
        [89, 59, 96, 64, 1, COUNTED],
    ]
    assert warnings == ["boxes: 4 dropped for having no area, 2 clipped to their image"]


def test_a_missing_image_or_broken_annotation_is_named():
    voc_folder("voc", count=3)
    Path("voc/JPEGImages/image1.png").unlink()
    with pytest.raises(QCompileError, match=r"image1\.jpg is missing"):
        load_data("voc")
    Path("voc/Annotations/image2.xml").write_text("<annotation>")
    with pytest.raises(QCompileError, match=r"cannot read .*image2\.xml"):
        load_data("voc")


def test_boxes_follow_their_pixels_through_augmentation():
    voc_folder("voc")
    split = load_data("voc", (3, 96, 128)).train
    samples, labels = split.load(np.arange(8), np.random.default_rng(0))
    split.flip(samples, labels, np.arange(8) % 2 == 0)
    for pixels, objects in zip(samples, labels, strict=True):
        for *corners, label, _ in objects:
            rows, columns = np.nonzero(pixels[2 - 2 * int(label)] > 0.75)
            found = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            np.testing.assert_allclose(corners, found, atol=1)


def test_bccd(real_data, warnings):
    unpack(real_data / "bccd.tar.gz", Path())
    data = load_data("BCCD")
    assert data.classes == ("Platelets", "RBC", "WBC")
    assert len(data.train) + len(data.validation) + len(data.test) == 364
    assert "2 dropped" in warnings[0]


def test_annotations_with_upper_case_suffixes_are_found():
    voc_folder("voc", count=1)
    folders = ["voc", coco_folder()]
    before = [load_data(folder).train.load([0])[1].tolist() for folder in folders]
    for file in [*Path().glob("**/*.xml"), *Path().glob("**/*.json")]:
        file.rename(file.with_suffix(file.suffix.upper()))
    assert [load_data(folder).train.load([0])[1].tolist() for folder in folders] == before


def test_coco_names_lose_their_spaces():
    categories = [{"id": 3, "name": " car "}, {"id": 90, "name": "cafe\u0301"}]
    assert load_data(coco_folder(categories=categories)).classes == ("car", "caf\xe9")


def objects_of(split):
    return split.load(np.arange(len(split)))[1].tolist()


def edit_json(path, change):
    document = json.loads(Path(path).read_text())
    change(document)
    Path(path).write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("table", "key", "respell"),
    [
        ("annotations", "iscrowd", str),
        ("annotations", "iscrowd", bool),
        ("annotations", "image_id", str),
        ("categories", "id", str),
        ("images", "file_name", lambda name: f"train2017\\{name}"),
        ("images", "file_name", lambda name: f"C:\\My data\\images\\{name}"),
        ("images", "file_name", lambda name: f"/home/someone/export/{name}"),
    ],
)
def test_coco_as_tools_write_it(table, key, respell):
    clean = objects_of(load_data(coco_folder()).train)
    edit_json(
        "coco/annotations/instances_train2017.json",
        lambda document: [row.update({key: respell(row[key])}) for row in document[table]],
    )
    assert objects_of(load_data("coco").train) == clean


def test_coco_trainval_and_a_lone_file():
    folder = Path(coco_folder()) / "annotations"
    (folder / "instances_train2017.json").rename(folder / "instances_trainval.json")
    (folder / "instances_val2017.json").rename(folder / "instances_test.json")
    data = load_data("coco")
    assert (len(data.train), len(data.test)) == (2, 2)
    edit_json(folder / "instances_test.json", lambda document: document.pop("annotations"))
    data = load_data("coco")
    assert (len(data.train), len(data.test)) == (1, 1)
    (folder / "instances_test.json").unlink()
    (folder / "instances_trainval.json").rename(folder / "instances_default.json")
    assert load_data("coco").test.paths == data.test.paths


def test_two_coco_categories_of_one_name_stay_apart():
    names = {0: "cars", 1: "cars", 3: "crane", 90: "crane"}
    data = load_data(coco_folder(categories=[{"id": k, "name": v} for k, v in names.items()]))
    assert data.classes == ("cars", "crane (3)", "crane (90)")


@pytest.mark.parametrize("line", ["{}.png", "JPEGImages/{}.png", "D:\\voc\\{}.JPG", " {} "])
def test_voc_lists_as_tools_write_them(line):
    stems = list(voc_folder("voc", count=2))
    clean = objects_of(load_data("voc").train)
    Path("voc/ImageSets/Main/train.txt").write_text("\r\n".join(map(line.format, stems)))
    assert objects_of(load_data("voc").train) == clean


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "utf-16"])
def test_voc_in_the_encoding_that_it_declares(encoding):
    voc_folder("voc", count=1)
    text = voc_annotation((96, 64), voc_object("\u732b", 1, 1, 9, 9))
    declaration = f'<?xml version="1.0" encoding="{encoding}"?>'
    Path("voc/Annotations/image0.xml").write_text(declaration + text, encoding)
    assert load_data("voc").classes == ("\u732b",)


def test_voc_without_a_labelled_test_split_gets_one():
    voc_folder("voc", count=5)
    Path("voc/ImageSets/Main/test.txt").write_text("secret0\nsecret1\n")
    data = load_data("voc")
    assert (len(data.train), len(data.test)) == (4, 1)
    shutil.rmtree("voc/ImageSets")
    assert load_data("voc").test.paths == data.test.paths


def test_a_size_that_is_left_out_is_read_and_a_nonsensical_one_refused():
    clean, path = (
        objects_of(load_data(coco_folder()).train),
        "coco/annotations/instances_train2017.json",
    )
    edit_json(path, lambda document: document["images"][0].update(width=0, height=None))
    assert objects_of(load_data("coco").train) == clean
    edit_json(path, lambda document: document["images"][0].update(width=float("nan")))
    with pytest.raises(QCompileError, match=r"the size of 0\.png is nan"):
        load_data("coco")


def test_voc_merges_spellings_and_refuses_an_empty_list():
    voc_folder("voc", count=3)
    path = Path("voc/Annotations/image0.xml")
    path.write_text(path.read_text().replace(">red<", ">Red<"))
    assert load_data("voc").classes == ("blue", "red")
    Path("voc/ImageSets/Main/train.txt").write_text("")
    with pytest.raises(QCompileError, match=r"train\.txt lists no images"):
        load_data("voc")
