"""The examples that add an op, a microkernel and a target. Each registers itself for the life of
its process, so each has a process of its own."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import qcompile
from qcompile import QCompileError, ir
from qcompile.ir import ops
from qcompile.runtime import load, read_manifest
from support import REPOSITORY, assert_agree, built, prepared, require_target

EXAMPLES = REPOSITORY / "examples"


def qcompile_command(*arguments, fails=False):
    command = [sys.executable, "-m", "qcompile", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert bool(result.returncode) == fails, result.stderr
    return result.stderr


@pytest.mark.parametrize(("name", "most"), [("op", 50), ("microkernel", 80), ("schedule", 30)])
def test_the_examples_are_short(name, most):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) <= most


def test_an_op_with_its_own_kernel():
    plugin = EXAMPLES / "op.py"
    qcompile_command(
        "train", "--model", f"{plugin}:model", "--method=int8:layers=*", "--epochs=1", "--out=run"
    )
    assert "--plugin" in qcompile_command("build", "run", fails=True)
    qcompile_command("build", "run", "--plugin", plugin, "--out", "build")
    assert any({"conv", "softsign"} <= set(step["ops"]) for step in read_manifest("build")["steps"])
    qcompile_command("verify", "build", "--plugin", plugin)


def test_a_microkernel_on_a_target_of_ones_own():
    require_target("x86-sse4")
    x, model = torch.randn(3, 700), nn.Sequential(nn.Linear(700, 333)).bfloat16().float()
    ir.save(qcompile.freeze(prepared(model, x, "float")), "run")
    plugins = [f"--plugin={EXAMPLES / name}" for name in ("microkernel.py", "target.py")]
    qcompile_command("build", "run", *plugins, "--target", "atom", "--out", "build")
    manifest = read_manifest("build")
    assert (manifest["target"], manifest["layers"][0]["inner_loop"]) == ("atom", "bfloat16-weights")
    qcompile_command("verify", "build")


@dataclass(frozen=True, eq=False)
class Doubled(ops.Elementwise):
    def evaluate(self, node, x):
        return 2 * x


@dataclass(frozen=True, eq=False)
class Decomposed(Doubled):
    def decompose(self, node):
        return ops.Add()(node.input, node.input)


Doubled.name = "doubled"  # set afterwards, which keeps it out of the registry of stored ops


def test_an_op_needs_a_decomposition_or_a_kernel():
    x, values = ops.Input((5,))(), np.arange(10, dtype=np.float32).reshape(2, 5)
    build = built(ir.Graph.of([x], [Decomposed()(x)], [(5,)]), values)
    assert_agree(load(build.folder)(values), 2 * values)
    with pytest.raises(QCompileError, match="no kernel for the op doubled"):
        qcompile.build(ir.Graph.of([x], [Doubled()(x)]))
