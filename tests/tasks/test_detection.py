import ctypes
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import qcompile
from qcompile import ir
from qcompile.data.boxes import COUNTED, CROWD, DIFFICULT
from qcompile.models.retinanet import retinanet18
from qcompile.tasks.detection import Detector
from qcompile.tasks.detection.focal import DetectionLoss
from qcompile.tasks.detection.precision import average_precision
from qcompile.training import Recipe, train
from support import require_target, voc_annotation, voc_folder

MODEL = "retinanet18:width=16,backbone_width=8,levels=3,depth=1,anchor=2"
ONE_ANCHOR = Detector(2, [8], [[[10, 10]]])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A 4-bit detector of squares, its data, and their true boxes."""
    folder = tmp_path_factory.mktemp("detector")
    truth = voc_folder(folder / "voc")
    settings = {"model": MODEL, "data": str(folder / "voc"), "batch_size": 8, "augment": []}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train(Recipe.of(settings, {"method": "float", "steps": 90, "lr": 0.01}), "float")
        methods = ["qil:w=4,a=4", "int8:layers=@outer", "aux"]
        train(
            Recipe.of(settings, {"method": methods, "steps": 30, "lr": 0.001, "init": "float"}),
            "run",
        )
    return folder / "run", folder / "voc", truth


def test_decoding_and_suppression_by_hand():
    scores, offsets = np.full((2, 1, 3), -9, np.float32), np.zeros((4, 1, 3), np.float32)
    scores[0, 0], scores[1, 0, 1] = [0, 2, 1], 1.5
    offsets[0, 0, 0] = 0.7  # moves the first anchor almost onto the second
    offsets[2, 0, 2] = np.log(2)
    boxes = ONE_ANCHOR.boxes([scores, offsets], frame=(24, 8))
    np.testing.assert_allclose(
        boxes[:, :5], [[7, 0, 17, 8, 0], [7, 0, 17, 8, 1], [10, 0, 24, 8, 0]]
    )


@pytest.mark.parametrize(("kind", "expected"), [(COUNTED, 51 / 101), (CROWD, 1), (DIFFICULT, 1)])
def test_only_counted_objects_can_be_missed(kind, expected):
    truth = np.array([[0, 0, 10, 10, 0, COUNTED], [20, 20, 40, 40, 0, kind]], float)
    found = np.array([[0, 0, 10, 10, 0, 0.9]])
    assert average_precision([found], [truth])["ap50"] == pytest.approx(expected)
    also = np.array([[20, 20, 40, 40, 0, 0.95]])
    assert average_precision([np.vstack([also, found])], [truth])["ap"] == pytest.approx(1)


def test_every_box_on_a_difficult_object_is_ignored():
    truth = np.array([[0, 0, 10, 10, 0, COUNTED], [20, 20, 40, 40, 0, DIFFICULT]], float)
    found = np.array([[20, 20, 40, 40, 0, 0.9], [20, 20, 40, 39.9, 0, 0.8], [0, 0, 10, 10, 0, 0.7]])
    assert average_precision([found], [truth])["ap"] == pytest.approx(1)
    found[1, :4] = 20, 20, 25, 25  # within it, but too small to be a box of it
    assert average_precision([found], [truth])["ap"] == pytest.approx(0.5)


def test_the_loss_is_least_at_the_truth():
    loss = DetectionLoss(ONE_ANCHOR, [(2, 1, 3), (4, 1, 3)])
    objects = torch.tensor([[[8.0, -1, 18, 9, 1, COUNTED]]])
    scores, offsets = torch.full((1, 2, 1, 3), -20.0), torch.zeros(1, 4, 1, 3)
    assert loss([scores, offsets], objects[:, :0]) < 1e-6 < 1 < loss([scores, offsets], objects)
    scores[0, 1, 0, 1], offsets[0, 0, 0, 1] = 20, 0.1
    assert loss([scores, offsets], objects) < 1e-6


@pytest.mark.parametrize("target", ["host", "arm"])
def test_a_compiled_detector_finds_boxes_in_the_photos_coordinates(cli, trained, target):
    require_target(target)
    run, data, truth = trained
    cli("build", run, "--target", target, "--out", "build")
    cli("verify", "build")
    scores = [json.loads(cli("eval", x, "--data", data, "--json")) for x in (run, "build")]
    assert scores[1] == pytest.approx(scores[0], abs=0.02) and scores[1]["ap50"] > 0.9

    Image.open(data / "JPEGImages" / "image0.png").resize((288, 192)).save("photo.png")
    output = cli("run", "build", "photo.png", "--draw", "drawn.png", "--min-score", 0.3)
    found = dict(re.findall(r"photo.png: (\w+) \(.*\) at (.*)", output)[::-1])
    for name, corners in truth["image0"].items():
        np.testing.assert_allclose(np.array(found[name].split(), int) / 3, corners, atol=4)
    assert (np.array(Image.open("drawn.png")) != np.array(Image.open("photo.png"))).any()


def test_c_finds_the_same_boxes(trained):
    graph = ir.load(trained[0])
    library = ctypes.CDLL(str(qcompile.build(graph, out="build").resolve() / "libmodel.so"))
    library.qc_get_model.restype = ctypes.c_void_p
    random = np.random.default_rng(0)
    outputs = [random.standard_normal(shape, np.float32) for shape in graph.output_shapes]
    boxes = np.zeros(100, [("corners", "4f4"), ("score", "f4"), ("label", "i4")])
    count = ctypes.c_size_t(len(boxes))
    assert not library.qc_find_boxes(
        ctypes.c_void_p(library.qc_get_model()),
        (ctypes.c_void_p * len(outputs))(*(x.ctypes.data for x in outputs)),
        ctypes.c_float(0.85),
        ctypes.c_float(0.3),
        ctypes.c_void_p(boxes.ctypes.data),
        ctypes.byref(count),
    )
    expected = Detector.stored_in(graph.metadata).boxes(outputs, (96, 64), 0.85, 0.3)
    actual = np.column_stack([boxes[key] for key in ("corners", "label", "score")])[: count.value]
    assert 20 < len(expected) < 100
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("method", ["admm", "xnor"])
def test_other_methods_train_a_detector_even_on_empty_images(method):
    voc_folder("voc", count=4)
    for stem in ("image0", "image1", "image2"):
        Path(f"voc/Annotations/{stem}.xml").write_text(voc_annotation((96, 64), ""))
    run = train(Recipe(model=MODEL, data="voc", method=[method], steps=4, batch_size=2), "run")
    assert ir.summarize(run.graph())["layers"][1]["weight_bits"] <= 2


def test_heads_are_unshared_but_for_their_last_layers():
    def convolutions(**options):
        head = retinanet18(width=8, backbone_width=4, depth=2, **options).scores
        return sum(isinstance(module, torch.nn.Conv2d) for module in head.modules())

    assert (convolutions(), convolutions(shared=True)) == (5 * 2 + 1, 2 + 1)


def test_a_task_and_a_model_that_do_not_suit_are_refused(cli, trained):
    cli("train", "--data", trained[1], fails="need a detector such as retinanet18")
    cli("eval", trained[0], "--data", "digits", fails="the model takes samples of shape")
