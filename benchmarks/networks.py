"""The networks that the speed benchmarks run. Their weights are random, which costs no time."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import qcompile
from qcompile import ir

SCRATCH = tempfile.TemporaryDirectory()


@torch.no_grad()
def settled(model: nn.Module, x: Tensor) -> nn.Module:
    """In eval mode, with BatchNorm's statistics and quantizers' ranges measured on `x`."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(x)
    return model.eval()


def frozen(
    model: nn.Module,
    x: Tensor,
    method: str | Sequence[str | qcompile.Method],
    skip: Sequence[str] | None = None,
) -> ir.Graph:
    return qcompile.freeze(settled(qcompile.prepare(model, x, method, skip), x))


def built(graph: ir.Graph, target: str = "host") -> Path:
    return qcompile.build(graph, target, Path(tempfile.mkdtemp(dir=SCRATCH.name)) / "build")
