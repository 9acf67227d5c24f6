"""Writes quantizers as QONNX's ops, which have only evenly spaced levels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from qcompile.errors import QCompileError
from qcompile.exporters.onnx_writer import Writer, by_channel
from qcompile.ir import Codebook, Node, ops
from qcompile.ir.types import index_bits

DOMAIN = "qonnx.custom_op.general"
BIPOLAR = (-1, 1)


class QonnxWriter(Writer):
    batch = 1  # its tools need every shape fixed

    def weight(self, node: Node, op: ops.Conv) -> str:
        if not isinstance(op.weight, Codebook):
            return super().weight(node, op)
        levels, values = op.weight.levels, op.values.transpose(0, 3, 1, 2).astype(np.float32)
        _check_even(levels, f"the weights of {node.name}")
        return self._quant(values, values.shape, levels[0].tolist())

    def threshold(self, node: Node, op: ops.Threshold, x: str) -> str:
        _check_even(np.array([op.levels]), "an activation")
        x = self.add("Mul", x, by_channel(op.sign)) if (op.sign < 0).any() else x
        if op.levels == BIPOLAR:
            x = self.add("Sub", x, by_channel(op.cuts)) if op.cuts.any() else x
            return self._quant(x, _shape(node), BIPOLAR)
        kind = f"INT{index_bits(max(map(abs, op.levels)) + 1) + 1}"
        rise, lowest = float(op.levels[1] - op.levels[0]), float(op.levels[0])
        return self._custom(
            "MultiThreshold",
            _shape(node),
            x,
            op.cuts.astype(np.float32),
            out_dtype=kind,
            out_scale=rise,
            out_bias=lowest,
            data_layout="NCHW",
        )

    def round(self, node: Node, op: ops.Round, x: str) -> str:
        levels = node.type.levels
        if len(levels) & (len(levels) - 1) or (op.lo % 2 and op.lo != -len(levels) // 2):
            x = super().round(node, op, x)  # Quant's own range or ties would differ
        return self._quant(x, _shape(node), levels)

    def _quant(self, x: Any, shape: Sequence[int], levels: Sequence[int]) -> str:
        if tuple(levels) == BIPOLAR:
            return self._custom("BipolarQuant", shape, x, 1.0)
        step, bits = levels[1] - levels[0], index_bits(len(levels))
        half = 2 ** (bits - 1)
        signed = bits > 1 and step == 1 and levels[0] in (-half, 1 - half) and levels[-1] < half
        zero, narrow = (0.0, levels[0] != -half) if signed else (-levels[0] / step, False)
        return self._custom(
            "Quant",
            shape,
            x,
            float(step),
            zero,
            float(bits),
            signed=int(signed),
            narrow=int(narrow),
            rounding_mode="ROUND",
        )

    def _custom(self, op_type: str, shape: Sequence[int], *inputs: Any, **attributes: Any) -> str:
        name = self.add(op_type, *inputs, domain=DOMAIN, **attributes)
        self.shapes.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name


def _shape(node: Node) -> tuple[int, ...]:
    return 1, node.type.channels, *node.type.shape[:2]


def _check_even(levels: Any, what: str) -> None:
    if (levels != levels[0]).any() or np.diff(levels, 2).any():
        raise QCompileError(
            f"QONNX has evenly spaced levels only, unlike {what}; use --format onnx"
        )
