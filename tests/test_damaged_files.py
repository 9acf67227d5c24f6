"""Whatever byte of a stored file is changed, the result is the same or there is a message."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import qcompile
from qcompile import QCompileError, ir
from qcompile.models import cnn
from qcompile.runtime import ModuleError, load
from support import prepared


def damaged(path, count=60):
    whole, random = path.read_bytes(), np.random.default_rng(0)
    for number, place in enumerate(random.integers(len(whole), size=count)):
        rest = bytes([whole[place] ^ 1 << number % 8]) + whole[place + 1 :]
        path.write_bytes(whole[:place] + (rest if number % 5 else b""))
        yield
    path.write_bytes(whole)


@pytest.fixture
def graph():
    return qcompile.freeze(prepared(cnn((1, 8, 8), width=2), torch.randn(4, 1, 8, 8), skip=None))


def test_graphs_and_builds(graph):
    folder, x = qcompile.build(graph, out="build"), torch.randn(2, 1, 8, 8).numpy()
    readers = {
        "graph.json": ir.load,
        "graph.safetensors": ir.load,
        "manifest.json": load,
        "libmodel.so": load,
    }
    for name, read in readers.items():
        expected = read(folder)(x)
        for _ in damaged(folder / name):
            with suppress(QCompileError, ModuleError):
                assert (read(folder)(x) == expected).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_onnx_files(graph):
    """They have no checksum, so another model is a fair result."""
    refused = 0
    for _ in damaged(qcompile.export(graph, Path("model.onnx"), "qonnx"), count=300):
        try:
            ir.verify(qcompile.import_onnx("model.onnx"))
        except QCompileError:
            refused += 1
    assert refused > 60
