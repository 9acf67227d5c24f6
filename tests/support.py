"""Helpers that tests share."""

import os
import tempfile
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import qcompile
from qcompile import ir
from qcompile.api.emulators import MissingEmulator, launcher
from qcompile.api.execution import open_build
from qcompile.api.verification import verify
from qcompile.codegen.emit.manifest import describe_target
from qcompile.codegen.targets import find_target, runs_here, target_names
from qcompile.runtime.loader import host_architecture
from qcompile.training import Recipe, train

EVERY_TARGET = target_names()
# One for each set of kernels. The cores that are left out share another's.
ALL_TARGETS = [name for name in EVERY_TARGET if name not in ("cortex-m7", "cortex-m33")]
REPOSITORY = Path(__file__).parents[1]


class Lambda(nn.Module):
    """A model from a function of itself and its inputs, and named children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def require(available, what):
    """Skip without `what`; in CI, which installs everything, fail."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"not installed: {what}")


def require_target(target, **options):
    found = find_target(target, **options)
    isa, architecture = found.isa, found.isa.architecture.name
    if architecture == host_architecture() == "x86_64" and not runs_here("x86_64", isa.features):
        pytest.skip(f"this CPU lacks one of {', '.join(isa.features)}")
    try:
        launcher(describe_target(found), Path())
    except MissingEmulator as error:
        require(False, error)


@torch.no_grad()
def unsettle(net, *inputs):
    """Give BatchNorm real statistics, scales of both signs and shifts; end in eval mode."""
    for module in net.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.momentum = 1.0
            if module.affine:
                module.weight.uniform_(0.5, 1.5).mul_(torch.randn_like(module.weight).add(1).sign())
                module.bias.normal_(0, 0.3)
    net.train()(*inputs)
    return net.eval()


def as_arrays(outputs):
    parts = outputs.values() if isinstance(outputs, dict) else outputs
    parts = parts if isinstance(outputs, tuple | list | dict) else [outputs]
    return [part.detach().numpy() if torch.is_tensor(part) else part for part in parts]


def assert_agree(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(as_arrays(actual), as_arrays(expected), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def frozen(net, *inputs):
    """The network's graph, checked against the network."""
    graph = qcompile.freeze(net)
    assert_agree(graph(*as_arrays(inputs)), net.eval()(*inputs))
    return graph


@dataclass
class Built:
    folder: Path
    module: object

    @property
    def kernels(self):
        return [layer["kernel"] for layer in self.module.manifest["layers"]]

    @property
    def inner_loops(self):
        return [layer["inner_loop"] for layer in self.module.manifest["layers"]]

    @property
    def ops(self):
        return op_names(ir.load(self.folder))


def built(graph, *inputs, target="host", **options):
    """A build whose every tensor has been verified against the interpreter."""
    require_target(target, os=options.get("os"))
    folder = qcompile.build(graph, target, Path(tempfile.mkdtemp(dir=".")) / "build", **options)
    result = verify(folder, *as_arrays(inputs))
    assert result.passed, [check for check in result.tensors if check.wrong]
    return Built(folder, open_build(folder))


def compiled(net, *inputs, target="host"):
    """A build on which the network, the interpreter and the compiled module all agree."""
    build = built(frozen(net, *inputs), *inputs, target=target)
    assert_agree(build.module(*as_arrays(inputs)), net(*inputs))
    return build


def prepared(model, x, method="xnor", skip=()):
    """With every layer quantized, unless `skip` says otherwise."""
    return unsettle(qcompile.prepare(model, x, method, skip), x)


def op_names(graph):
    return [node.op.name for node in graph.nodes]


def tiny_recipe(method, **settings):
    """A few seconds of training on the digits."""
    return Recipe.of(
        {"model": "cnn:width=8", "method": method, "batch_size": 32, "lr": 0.01}, settings
    )


def method_spec(name):
    """A method's spec for `tiny_recipe`, with agents that act within a short run."""
    if name == "distill" and not Path("teacher").exists():
        train(tiny_recipe("float", steps=40), "teacher")
    options = {
        "distill": ":teacher=teacher",
        "cibcnn": ":every=5,episodes=2,batches=2",
        "admm": ":every=7",
    }
    return name + options.get(name, "")


def same_weights(first, second):
    """Whether two runs froze to the same bytes."""
    files = ("graph.json", "graph.safetensors", "weights.safetensors")
    return all((Path(first) / f).read_bytes() == (Path(second) / f).read_bytes() for f in files)


def save_image(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)


def image_folders(
    root, classes=("cat", "dog"), side=12, count=6, splits=("train", "test"), suffix=".png"
):
    """Classes that differ in brightness."""
    random = np.random.default_rng(0)
    for split, (label, name), number in product(splits, enumerate(classes), range(count)):
        pixels = random.integers(0, 60, (side, side, 3)) + 190 * label // max(1, len(classes) - 1)
        save_image(Path(root) / split / name / f"{number}{suffix}", pixels.astype(np.uint8))
    return str(root)


COLOURS = np.array([[20, 20, 20], [250, 0, 0], [0, 0, 250], [0, 250, 0]], np.uint8)
UNLABELLED = 3


def scene(number):
    """A red and a blue block on a dark ground, under an unlabelled green stripe."""
    mask = np.zeros((18, 26), np.uint8)
    mask[4:12, number : number + 8], mask[12:, 20 - number :], mask[:2] = 1, 2, UNLABELLED
    return COLOURS[mask], mask


def mask_folders(root, images="{}/{}.png", masks="{}annot/{}.png", splits=("train", "test")):
    for split in splits:
        for number in range(5):
            for pattern, pixels in zip((images, masks), scene(number), strict=True):
                save_image(Path(root, pattern.format(split, number)), pixels)
    return str(root)


def voc_folder(root, count=8, size=(96, 64)):
    """Pictures of a red and a blue square; returns each picture's boxes, counted from 0."""
    root, random, truth = Path(root), np.random.default_rng(0), {}
    for name in ("Annotations", "ImageSets/Main"):
        (root / name).mkdir(parents=True)
    for stem in (f"image{number}" for number in range(count)):
        pixels, objects, truth[stem] = np.full((size[1], size[0], 3), 120, np.uint8), "", {}
        for half, (name, colour) in enumerate({"blue": (0, 0, 255), "red": (255, 0, 0)}.items()):
            x, y = half * size[0] // 2 + random.integers(20), random.integers(size[1] - 28)
            pixels[y : y + 26, x : x + 26], truth[stem][name] = colour, [x, y, x + 26, y + 26]
            objects += voc_object(name, x + 1, y + 1, x + 26, y + 26)
        save_image(root / "JPEGImages" / f"{stem}.png", pixels)
        (root / "Annotations" / f"{stem}.xml").write_text(voc_annotation(size, objects))
    for split in ("train", "test"):
        (root / "ImageSets" / "Main" / f"{split}.txt").write_text("\n".join(truth))
    return truth


def voc_object(name, *corners, difficult=0):
    keys = ("xmin", "ymin", "xmax", "ymax")
    box = "".join(f"<{key}>{x}</{key}>" for key, x in zip(keys, corners, strict=True))
    return f"<object><name>{name}</name><difficult>{difficult}</difficult><bndbox>{box}</bndbox></object>"  # noqa: E501


def voc_annotation(size, objects):
    stated = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{stated}{objects}</annotation>"
