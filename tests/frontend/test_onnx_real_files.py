"""Published ONNX files, on photos. benchmarks/onnx_models.py builds and times them all."""

import io
import tarfile
from itertools import islice

import numpy as np
import pytest
from onnx_files import runtime_results
from PIL import Image
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.util.cleanup import cleanup_model

import qcompile
from support import as_arrays, built


def photo(real_data, shape):
    with tarfile.open(real_data / "imagenet-sample.tar.gz") as archive:
        (member,) = islice((m for m in archive if m.name.endswith(".jpg")), 1)
        jpeg = io.BytesIO(archive.extractfile(member).read())  # Pillow cannot size a tar's member
    image = Image.open(jpeg).convert("RGB" if shape[0] == 3 else "L")
    pixels = np.atleast_3d(image.resize(shape[:0:-1])).transpose(2, 0, 1)
    return pixels[None].astype(np.float32) / 255


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("mnist-conv", None),
        ("nanodet_m_320", None),
        ("version-RFB-320", None),
        ("ppocr_det", (3, 96, 128)),
        ("yunet_n_dynamic", (3, 96, 128)),
    ],
)
def test_float_files_match_onnx_runtime(real_data, name, shape):
    path = real_data / "onnx" / f"{name}.onnx"
    graph = qcompile.import_onnx(path, shape)
    x = photo(real_data, graph.input_shapes[0])
    for ours, theirs in zip(as_arrays(graph(x)), runtime_results(path, x), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4)


@pytest.mark.filterwarnings("ignore")
def test_espcn_matches_qonnx_and_needs_no_table(real_data):
    path = real_data / "onnx" / "espcn_subpixel_quant.onnx"
    model, x = cleanup_model(ModelWrapper(str(path))), photo(real_data, (3, 128, 128))
    (expected,) = execute_onnx(model, {model.graph.input[0].name: x}).values()
    build = built(qcompile.import_onnx(path), x)
    # A float within rounding of a threshold may fall on its other side.
    assert np.isclose(build.module(x), expected, atol=1e-6).mean() > 0.99
    assert sum(file.stat().st_size for file in build.folder.glob("*.so")) < 120_000
