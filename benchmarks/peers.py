"""Other engines: how a model is converted for each, and how the result is run."""

import os

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}

import copy
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import onnx
import onnxruntime
import openvino
import torch
from onnxruntime import quantization
from openvino import opset13 as ov

from qcompile import ir
from qcompile.ir import Array, ops
from qcompile.passes import run_passes
from qcompile.passes.lowering import FoldBatchNorm, FoldScales, MergeAffines

Engine = Callable[[Array], Any]
SATURATES = "vnni" not in Path("/proc/cpuinfo").read_text()
"""Without VNNI the peers' int8 sums saturate, unless the weights have seven bits."""


def load(file: Path, threads: int) -> Engine:
    """An .onnx file runs in ONNX Runtime, and an .xml file in OpenVINO."""
    if file.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(file, options)
        return lambda x: session.run(None, {"x": x})[0]
    # Left alone OpenVINO runs float layers in bfloat16 where it can, which is another network.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.compile_model(file, "CPU", settings).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True)[0]


def every_tensor(model: onnx.ModelProto, x: Array) -> dict[str, Array]:
    """What each node of a float model gives for `x`."""
    names, probed = [node.output[0] for node in model.graph.node], copy.deepcopy(model)
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names[:-1])
    session = onnxruntime.InferenceSession(probed.SerializeToString())
    return dict(zip(names, session.run(names, {"x": x}), strict=True))


def write_onnx(model: torch.nn.Module, samples: Array, out: Path) -> None:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.tensor(samples[:1]),), out, input_names=["x"], dynamo=False)


def has_attention(source: Path) -> bool:
    return {"Softmax", "MatMul"} <= {node.op_type for node in onnx.load(source).graph.node}


def write_onnx_int8(source: Path, samples: Array, out: Path, for_arm: bool = False) -> None:
    """ONNX Runtime is fastest with signed activations on ARM, and with unsigned ones on x86.

    For a transformer it is fastest when it finds the activations' ranges as it runs.
    """
    feeds = iter({"x": sample} for sample in samples[:, None])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    saturates = SATURATES and not for_arm
    kind = quantization.QuantType.QInt8 if for_arm else quantization.QuantType.QUInt8
    quantization.quant_pre_process(source, out, skip_symbolic_shape=True)
    if has_attention(source):
        dense = ["MatMul", "Gemm"]
        quantization.quantize_dynamic(out, out, dense, per_channel=True, reduce_range=saturates)
        return
    quantization.quantize_static(
        out, out, Reader(), per_channel=True, reduce_range=saturates, activation_type=kind
    )


def write_openvino_int8(source: Path, samples: Array, out: Path, scored: bool = False) -> None:
    """Correcting biases takes most of NNCF's time and changes no kernel, so only a model whose
    accuracy is `scored` gets it."""
    model, data = openvino.Core().read_model(source), nncf.Dataset(list(samples[:, None]))
    with redirect_stdout(sys.stderr):
        settings = nncf.AdvancedQuantizationParameters(
            disable_bias_correction=not scored,
            overflow_fix=nncf.OverflowFix.ENABLE if SATURATES else None,
        )
        kind = nncf.ModelType.TRANSFORMER if has_attention(source) else None
        model = nncf.quantize(
            model, data, subset_size=len(samples), model_type=kind, advanced_parameters=settings
        )
    openvino.save_model(model, out, compress_to_fp16=False)


def write_openvino_binary(graph: ir.Graph, out: Path) -> None:
    """No converter reaches OpenVINO's binary convolution, so the graph is put to it op by op."""
    graph = run_passes(graph, [FoldBatchNorm(), MergeAffines(), FoldScales()])
    image = ov.parameter([1, *graph.input_shapes[0]], np.float32)
    values = {graph.inputs[0]: image}
    for node in graph.nodes[1:]:
        values[node] = _in_openvino(node, *(values[source] for source in node.inputs))
    logits = ov.reshape(values[graph.outputs[0]], [1, -1], False)
    openvino.save_model(openvino.Model([logits], [image]), out, compress_to_fp16=False)


def _in_openvino(node: ir.Node, x: Any, other: Any = None) -> Any:
    def by_channel(values: Any) -> Any:
        return ov.constant(np.float32(values).reshape(1, -1, 1, 1))

    match op := node.op:
        case ops.Conv(window=window, weight=ir.Codebook()):
            bits = op.values.transpose(0, 3, 1, 2) > 0
            packed = openvino.Tensor(openvino.Type.u1, openvino.Shape(bits.shape))
            packed.data[:] = np.packbits(bits, bitorder="little").view(packed.data.dtype)
            geometry = window.stride, *zip(*window.padding, strict=True), window.dilation
            weights = openvino.op.Constant(packed)
            return ov.binary_convolution(x, weights, *geometry, "xnor-popcount", 0.0)
        case ops.Conv(window=window):
            weights = ov.constant(np.ascontiguousarray(op.values.transpose(0, 3, 1, 2)))
            sides = zip(*window.padding, strict=True)
            return ov.convolution(x, weights, window.stride, *sides, window.dilation)
        case ops.Threshold():
            return ov.fake_quantize(x, *map(by_channel, (op.cuts, op.cuts, 0, 1)), 2)
        case ops.Decode() | ops.Reshape():
            return x
        case ops.Affine():
            x = x if (op.scale == 1).all() else ov.multiply(x, by_channel(op.scale))
            return ov.add(x, by_channel(op.shift))
        case ops.Add():
            return ov.add(x, other)
        case ops.MaxPool(window=window):
            sides = zip(*window.padding, strict=True)
            return ov.max_pool(x, window.stride, [1, 1], *sides, window.size).output(0)
        case ops.AvgPool(window=window):
            return ov.avg_pool(x, window.stride, [0, 0], [0, 0], window.size, True)
        case ops.AdaptivePool():
            return ov.reduce_mean(x, [2, 3], True)
    raise NotImplementedError(op.name)


def larq(python: Path, threads: int) -> Callable[[], object]:
    """Larq's own Bi-Real-18, run once for each line that its process reads."""
    command = [python, Path(__file__).with_name("larq_worker.py"), str(threads)]
    worker: Any = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def run() -> None:
        worker.stdin.write(b"\n")
        while (line := worker.stdout.readline()) != b"done\n":
            if not line:
                raise RuntimeError("Larq's process has ended")

    run()
    return run
