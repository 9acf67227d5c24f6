"""Writes a float ONNX model as a per-channel int8 .tflite, straight to the schema.

LiteRT's own converters need TensorFlow or JAX. This one knows the ops of ResNets and MobileNetV2.
"""

import runpy
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import flatbuffers
import numpy as np
import onnx
import peers

from qcompile.ir import Array

SAME, VALID = 0, 1
FUSED_ACTIVATIONS = {"Relu": 1, "Clip": 3}  # the only Clip is ReLU6


@dataclass(frozen=True)
class Activation:
    index: int
    shape: tuple[int, ...]  # channels last
    scale: float
    zero: int


def write_int8(source: Path, samples: Array, schema_file: Path, out: Path) -> None:
    model = onnx.load(source)
    writer = Writer(SimpleNamespace(**runpy.run_path(str(schema_file))), model, samples)
    out.write_bytes(writer.convert())


class Writer:
    def __init__(self, schema: Any, model: onnx.ModelProto, samples: Array) -> None:
        self.schema, self.source = schema, model.graph
        self.values = peers.every_tensor(model, samples[:1]) | {"x": samples[:1]}
        self.values |= {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators = [], []

    def convert(self) -> bytes:
        image = self.activation("x")
        self.graph.inputs = [self.tensor(image.shape, "FLOAT32")]
        self.operator("QUANTIZE", self.graph.inputs, image.index)
        made, readers = (
            {"x": image},
            {node.input[0]: node for node in self.source.node if node.input},
        )
        for node in self.source.node:
            if node.op_type in ("Constant", "Identity", *FUSED_ACTIVATIONS):
                continue
            reader = readers.get(node.output[0], node)
            fused = FUSED_ACTIVATIONS.get(reader.op_type, 0)
            name = (reader if fused else node).output[0]
            made[name] = self.layer(node, [made[x] for x in node.input if x in made], name, fused)
        logits = made[self.source.output[0].name]
        self.graph.outputs = [self.tensor(logits.shape, "FLOAT32")]
        self.operator("DEQUANTIZE", [logits.index], self.graph.outputs[0])
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def layer(self, node: Any, inputs: list[Activation], name: str, fused: int) -> Activation:
        given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        x, options = inputs[0], {"fusedActivationFunction": fused}
        if node.op_type == "Flatten":
            return x
        y = self.activation(name, like=x if node.op_type == "MaxPool" else None)
        if node.op_type in ("Conv", "MaxPool"):
            stride, padding = given["strides"][0], given["pads"][0]
            options |= {"strideH": stride, "strideW": stride, "padding": SAME}
            if stride > 1 and padding:  # SAME would then pad one side less than PyTorch does
                x, options["padding"] = self.padded(x, padding), VALID
        match node.op_type:
            case "Conv" if given["group"] > 1:
                operands = self.weighted(x, node, axes=(1, 2, 3, 0))
                options["depthMultiplier"] = 1
                self.operator("DEPTHWISE_CONV_2D", operands, y.index, "DepthwiseConv2D", options)
            case "Conv":
                operands = self.weighted(x, node, axes=(0, 2, 3, 1))
                self.operator("CONV_2D", operands, y.index, "Conv2D", options)
            case "Gemm":
                operands = self.weighted(x, node, axes=(0, 1))
                self.operator("FULLY_CONNECTED", operands, y.index, "FullyConnected", options)
            case "MaxPool":
                options["filterHeight"], options["filterWidth"] = given["kernel_shape"]
                self.operator("MAX_POOL_2D", [x.index], y.index, "Pool2D", options)
            case "Add":
                self.operator("ADD", [x.index, inputs[1].index], y.index, "Add", options)
            case "GlobalAveragePool" | "ReduceMean":
                axes = self.tensor([2], "INT32", data=np.int32([1, 2]))
                options = {"keepDims": len(y.shape) == 4}
                self.operator("MEAN", [x.index, axes], y.index, "Reducer", options)
            case other:
                raise NotImplementedError(other)
        return y

    def activation(self, name: str, like: Activation | None = None) -> Activation:
        value = self.values[name]
        low, high = min(value.min(), 0), max(value.max(), 0)
        scale = like.scale if like else float(high - low) / 255
        zero = like.zero if like else round(-128 - low / scale)
        shape = np.moveaxis(value, 1, -1).shape
        return Activation(self.tensor(shape, "INT8", scale, zero), shape, scale, zero)

    def padded(self, x: Activation, padding: int) -> Activation:
        sides = np.int32([[0, 0], [padding] * 2, [padding] * 2, [0, 0]])
        shape = tuple((x.shape + sides.sum(1)).tolist())
        index = self.tensor(shape, "INT8", x.scale, x.zero)
        self.operator("PAD", [x.index, self.tensor([4, 2], "INT32", data=sides)], index, "Pad")
        return Activation(index, shape, x.scale, x.zero)

    def weighted(self, x: Activation, node: Any, axes: tuple[int, ...]) -> list[int]:
        """The input, weights and bias of a layer. `axes` reorders ONNX's weights for LiteRT."""
        weights, bias = (self.values[name] for name in node.input[1:])
        scales = np.abs(weights).max(tuple(range(1, weights.ndim)), keepdims=True) / 127
        codes = np.int8(np.round(weights / scales)).transpose(axes)
        sum_scales = scales.ravel() * x.scale
        return [
            x.index,
            self.tensor(codes.shape, "INT8", scales, data=codes, axis=axes.index(0)),
            self.tensor(
                bias.shape, "INT32", sum_scales, data=np.int32((bias / sum_scales).round())
            ),
        ]

    def tensor(
        self,
        shape: Any,
        kind: str,
        scale: Any = None,
        zero: int = 0,
        data: Any = None,
        axis: int = 0,
    ) -> int:
        tensor = self.schema.TensorT()
        tensor.shape, tensor.type = list(shape), getattr(self.schema.TensorType, kind)
        tensor.name = f"tensor{len(self.graph.tensors)}"
        if scale is not None:
            grid = tensor.quantization = self.schema.QuantizationParametersT()
            grid.scale, grid.quantizedDimension = np.ravel(scale).tolist(), axis
            grid.zeroPoint = [zero] * len(grid.scale)
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(self.schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(data.tobytes(), np.uint8)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def operator(
        self, name: str, inputs: list[int], output: int, kind: str = "", options: Any = ()
    ) -> None:
        code, operator = self.schema.OperatorCodeT(), self.schema.OperatorT()
        code.builtinCode = code.deprecatedBuiltinCode = getattr(self.schema.BuiltinOperator, name)
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs, operator.outputs = inputs, [output]
        if kind:
            operator.builtinOptionsType = getattr(self.schema.BuiltinOptions, f"{kind}Options")
            operator.builtinOptions = getattr(self.schema, f"{kind}OptionsT")()
            vars(operator.builtinOptions).update(options)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
