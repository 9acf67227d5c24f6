"""Turns float convolutions of quantized values into integer ones."""

from dataclasses import dataclass, replace

import numpy as np

from qcompile.ir import F32, Array, Codebook, Graph, IRError, Node, Shared, ops, rewrite
from qcompile.passes.lowering.cleanup import ShareDuplicates
from qcompile.passes.lowering.recognition.activations import Coded, Coder
from qcompile.passes.lowering.recognition.grids import as_codebook
from qcompile.passes.lowering.recognition.sums import cancel_terms
from qcompile.passes.manager import LoweringPass

LEAST_FAN_IN = 8
"""For weights on real inputs. Any very short filter is a multiple of some step."""


@dataclass(frozen=True)
class RecogniseQuantizers(LoweringPass):
    """conv(staircase(x)) -> affine(conv(decode(codes))), if each filter is a scale times integers

    Weights are known by their values and activations by what they compute, however either was
    written. Codes are followed through pads, joins, pools and reshapes.
    """

    def __call__(self, graph: Graph) -> Graph:
        coder, made = Coder(), set[Node]()

        def rule(node: Node, shared: Shared) -> Node | None:
            if isinstance(node.op, ops.Affine) and node.input in made and not shared(node.input):
                return _with_bias(node.op, node.input)
            if isinstance(node.op, ops.Conv) and node.input.type.element == F32:
                result = _quantized(node, node.op, coder)
                made.update([result] if result else [])
                return result
            return None

        recognised = rewrite(cancel_terms(ShareDuplicates()(graph)), rule)
        return recognised if made else graph


def _quantized(node: Node, conv: ops.Conv, coder: Coder) -> Node | None:
    weight = conv.weight
    found = (weight, np.ones(1)) if isinstance(weight, Codebook) else as_codebook(weight)
    if found is None:
        return None
    codebook, scale = found
    x, padded = _with_padding_absorbed(node.input, replace(conv, weight=codebook))
    if coded := coder.codes_of(x):
        try:
            return _on_codes(padded, coded, scale, node.name)
        except IRError:
            pass  # its sums would not fit 32 bits
    if codebook is weight or conv.fan_in < LEAST_FAN_IN:
        return None
    return ops.Affine(scale)(padded(x, name=node.name))


def _with_padding_absorbed(x: Node, conv: ops.Conv) -> tuple[Node, ops.Conv]:
    """Zeros round the rows and columns join the window's, so that they need no level."""
    while isinstance(x.op, ops.Pad) and x.op.value == 0 and x.op.padding[2] == (0, 0):
        rows, columns = map(tuple, np.add(conv.window.padding, x.op.padding[:2]).tolist())
        x, conv = x.input, replace(conv, window=replace(conv.window, padding=(rows, columns)))
    return x, conv


def _on_codes(conv: ops.Conv, x: Coded, scale: Array, name: str) -> Node:
    sums = conv(ops.Decode()(x.codes), name=name)
    if not x.offset:
        return ops.Affine(scale * x.scale)(sums)
    # The offset's share of each sum is smaller where the window hangs over the padding.
    ones = np.ones((1, *x.codes.type.shape), np.int32)
    shares = (conv.evaluate(sums, ones)[0] * (scale * x.offset)).astype(np.float32)
    if (shares == shares[:1, :1]).all():
        return ops.Affine(scale * x.scale, shares[0, 0])(sums)
    return ops.Add()(ops.Affine(scale * x.scale)(sums), ops.Constant(shares)())


def _with_bias(bias: ops.Affine, layer: Node) -> Node | None:
    """One affine for a layer's scale and its bias, which rounds as the two did."""
    if not isinstance(layer.op, ops.Affine) or layer.op.shift.any() or (bias.scale != 1).any():
        return None
    return ops.Affine(layer.op.scale, bias.shift)(layer.input)
