"""Helpers that tests share."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import qcompile
from qcompile import ir
from qcompile.codegen.targets import TARGETS, Target, find_target, runs_here
from qcompile.execution import open_build
from qcompile.runtime.loader import host_architecture
from qcompile.training import Recipe
from qcompile.verification import verify

ALL_TARGETS = list(TARGETS)


class Lambda(nn.Module):
    """A model from a function of itself and its inputs, and named children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def require(available, what):
    """Skip without `what`; in CI, which installs everything, fail."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def require_target(target):
    target = target if isinstance(target, Target) else find_target(target)
    if target.architecture != host_architecture():
        require(shutil.which(f"qemu-{target.architecture}"), "QEMU")
    elif target.is_x86 and not runs_here(target.architecture, target.features):
        pytest.skip(f"this CPU cannot run {target.name}, and QEMU has no AVX-512")


@torch.no_grad()
def unsettle(net, *inputs):
    """Give BatchNorm real statistics, scales of both signs and shifts; end in eval mode."""
    for module in net.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.momentum = 1.0
            if module.affine:
                module.weight.uniform_(0.5, 1.5).mul_(torch.randn_like(module.weight).add(1).sign())
                module.bias.normal_(0, 0.3)
    net.train()(*inputs)
    return net.eval()


def as_arrays(outputs):
    parts = outputs.values() if isinstance(outputs, dict) else outputs
    parts = parts if isinstance(outputs, tuple | list | dict) else [outputs]
    return [part.detach().numpy() if torch.is_tensor(part) else part for part in parts]


def assert_agree(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(as_arrays(actual), as_arrays(expected), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def frozen(net, *inputs):
    """The network's graph, checked against the network."""
    graph = qcompile.freeze(net)
    assert_agree(graph(*as_arrays(inputs)), net.eval()(*inputs))
    return graph


@dataclass
class Built:
    folder: Path
    module: object

    @property
    def kernels(self):
        return [layer["kernel"] for layer in self.module.manifest["layers"]]

    @property
    def inner_loops(self):
        return [layer["inner_loop"] for layer in self.module.manifest["layers"]]

    @property
    def ops(self):
        return op_names(ir.load(self.folder))


def built(graph, *inputs, target="host", **options):
    """A build whose every tensor has been verified against the interpreter."""
    require_target(target)
    folder = qcompile.build(graph, target, Path(tempfile.mkdtemp(dir=".")) / "build", **options)
    result = verify(folder, *as_arrays(inputs))
    assert result.passed, [check for check in result.tensors if check.wrong]
    return Built(folder, open_build(folder))


def compiled(net, *inputs, target="host"):
    """A build on which the network, the interpreter and the compiled module all agree."""
    build = built(frozen(net, *inputs), *inputs, target=target)
    assert_agree(build.module(*as_arrays(inputs)), net(*inputs))
    return build


def prepared(model, x, method="xnor", skip=()):
    """With every layer quantized, unless `skip` says otherwise."""
    return unsettle(qcompile.prepare(model, x, method, skip), x)


def op_names(graph):
    return [node.op.name for node in graph.nodes]


def tiny_recipe(method, **settings):
    """A few seconds of training on the digits."""
    return Recipe.of(
        {"model": "cnn:width=8", "method": method, "batch_size": 32, "lr": 0.01}, settings
    )
