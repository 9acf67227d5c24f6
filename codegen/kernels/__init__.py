"""Writes each step as a function in TVM's tensor IR."""

from qcompile.codegen.kernels import conv, movement, pixelwise
from qcompile.codegen.kernels.tiling import Tiling
from qcompile.codegen.steps import Step
from qcompile.codegen.tir import Builder
from qcompile.errors import QCompileError
from qcompile.ir import ops


def write_kernel(step: Step, tiling: Tiling | None) -> Builder:
    """A convolution needs a `tiling`."""
    k, op = Builder(), step.head.op
    if step.source:
        movement.export(k, step)
    elif isinstance(op, ops.Convolution):
        assert tiling
        conv.convolve(k, step, tiling)
    elif isinstance(op, ops.Pooling):
        pixelwise.pool(k, step)
    elif isinstance(op, ops.Input):
        pixelwise.ingest(k, step)
    elif isinstance(op, ops.Elementwise):
        pixelwise.apply(k, step)
    elif type(op) in movement.KERNELS:
        movement.KERNELS[type(op)](k, step, op)
    else:
        raise QCompileError(f"there is no kernel for the op {op.name}; lower it to other ops")
    return k
