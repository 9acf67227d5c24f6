"""A graph's layers and size, as `inspect` reports them."""

from math import prod
from typing import Any

import numpy as np

from qcompile.ir.codebook import Codebook
from qcompile.ir.graph import Graph, Node
from qcompile.ir.ops import Affine, Convolution, Decode
from qcompile.ir.types import Bits, index_bits


def describe_layer(node: Node) -> dict[str, Any]:
    assert isinstance(node.op, Convolution)
    weight = node.op.weight
    return {
        "name": node.name,
        "weight_bits": node.op.weight_bits,
        "activation_bits": _activation_bits(node.input),
        "macs": node.type.pixels * node.type.channels * node.op.fan_in,
        "weight_bytes": weight.nbytes,
        "weights": prod(weight.shape),
        "nonzero_weights": int(np.count_nonzero(node.op.values)),
    }


def summarize(graph: Graph) -> dict[str, Any]:
    """Every layer, and the bytes of all constants with weights at their real width."""
    constants = {
        id(value): value.nbytes
        for node in graph.nodes
        for value in vars(node.op).values()
        if isinstance(value, np.ndarray | Codebook)
    }
    layers = [describe_layer(node) for node in graph.nodes if isinstance(node.op, Convolution)]
    return {"weight_bytes": sum(constants.values()), "layers": layers}


def _activation_bits(node: Node) -> int:
    while isinstance(node.op, Affine):
        node = node.input
    if isinstance(node.type.element, Bits):
        return index_bits(len(node.type.levels))
    return index_bits(len(node.input.type.levels)) if isinstance(node.op, Decode) else 32
