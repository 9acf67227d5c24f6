"""Passes that edit the torch.fx graph, where autograd lives."""

from qcompile.frontend.torch.network import Network, called_module, op_name, sample_shape
from qcompile.passes.training.activations import BypassRectifiers, InsertShiftedPReLU
from qcompile.passes.training.base import TrainingPass, insert_module
from qcompile.passes.training.batch_norm import PinBatchNormRounding
from qcompile.passes.training.blocks import find_blocks, is_layer
from qcompile.passes.training.branches import ReplicateBlocks
from qcompile.passes.training.quantize import InsertAccumulators, InsertQuantizers

__all__ = [
    "BypassRectifiers",
    "InsertAccumulators",
    "InsertQuantizers",
    "InsertShiftedPReLU",
    "Network",
    "PinBatchNormRounding",
    "ReplicateBlocks",
    "TrainingPass",
    "called_module",
    "find_blocks",
    "insert_module",
    "is_layer",
    "op_name",
    "sample_shape",
]
