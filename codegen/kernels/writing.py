"""Writes a step, with the steps that are chained into it, as one function in TVM's tensor IR."""

from functools import partial

from qcompile.codegen.kernels.conv import Convolution
from qcompile.codegen.kernels.outputs import export
from qcompile.codegen.kernels.registry import row_kernel, tensor_kernel, tiled_kernel
from qcompile.codegen.kernels.rings import BandMaker, feed
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.tir import Builder, Expr
from qcompile.ir import Op, ops


def takes_epilogue(op: Op) -> bool:
    return isinstance(op, ops.Convolution) or row_kernel.covers(op) or tiled_kernel.covers(op)


def makes_rows(step: Step) -> bool:
    return not step.source and takes_epilogue(op := step.head.op) and not tiled_kernel.covers(op)


def write_kernel(step: Step) -> Builder:
    k = Builder()
    if step.source:
        export(k, step)
    elif step.choice:
        Convolution(k, step, _feeders(k, step)).write_all()
    elif makes_rows(step):
        make_row = _band_maker(k, step)
        with k.tasks(step.band_count) as y:
            make_row(y)
    else:
        op = step.head.op
        (tiled_kernel if tiled_kernel.covers(op) else tensor_kernel).function_for(op)(k, step, op)
    return k


def _feeders(k: Builder, step: Step) -> list[BandMaker]:
    return [feed(k, step, _band_maker(k, step.producer))] if step.producer else []


def _band_maker(k: Builder, step: Step) -> BandMaker:
    feeders = _feeders(k, step)
    if step.choice:
        return Convolution(k, step, feeders).write_band
    makers: list[BandMaker] = [
        *feeders,
        partial(row_kernel.function_for(step.head.op), k, step, step.head.op),
    ]

    def make_row(y: Expr) -> None:
        for make in makers:
            make(y)

    return make_row
