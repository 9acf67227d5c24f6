import json
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import qcompile
from qcompile import QCompileError, ir
from qcompile.api.runs import Run
from qcompile.ir import ops
from qcompile.passes import LoweringPass, PassError
from support import REPOSITORY, op_names, prepared

EXAMPLES = REPOSITORY / "examples"
MERGE = f"{EXAMPLES}/lowering_pass.py:MergeClips"


@pytest.fixture
def clipped():
    """A graph with two clips in a row, saved in the folder `run`."""
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Hardtanh(-1, 0.5), nn.Linear(4, 2))
    graph = qcompile.freeze(prepared(model, torch.randn(2, 4), "float"))
    ir.save(graph, "run")
    return graph


def test_the_example_lowering_pass_runs_where_it_is_placed(cli, clipped):
    spec = f"{MERGE}:even_if_shared=true,after=fold-batch-norm"
    cli("build", "run", "--pass", spec, "--check-passes", "--dump-ir", "ir", "--out", "build")
    dumps = sorted(Path("ir").iterdir())
    assert [f.name for f in dumps[2:4]] == ["02-fold-batch-norm.ir", "03-merge-clips.ir"]
    assert [f.read_text().count("clip") for f in dumps[2:4]] == [2, 1]
    x = np.random.default_rng(0).standard_normal((9, 4), np.float32)
    np.testing.assert_allclose(qcompile.runtime.load("build")(x), clipped(x), atol=1e-6)
    cli("build", "run", "--pass", f"{MERGE}:before=pack-bit", fails="did you mean 'pack-bits'")
    cli("build", "run", "--pass", f"{MERGE}:shared=1", fails="did you mean 'even_if_shared'")


def test_the_example_training_pass_and_method(cli):
    Path("r.toml").write_text(
        f'passes = ["{EXAMPLES}/training_pass.py:InsertDropout:rate=0.3", "{MERGE}"]\n'
        f'method = "{EXAMPLES}/method.py:Shifts:most=1"\nmodel = "cnn:width=8"\nsteps = 80\n'
    )
    cli("train", "r.toml", "--out", "run")
    cli("build", "run", "--out", "build")
    assert json.loads(cli("eval", "build", "--data", "digits", "--json"))["top1"] > 0.85
    layer = [node.op for node in Run(Path("run")).graph().nodes if isinstance(node.op, ops.Conv)][1]
    assert np.unique(layer.values).tolist() == [-2, -1, 0, 1, 2]

    step = runpy.run_path(EXAMPLES / "training_pass.py")["InsertDropout"](0.3)
    x = torch.ones(2, 50)
    net = qcompile.prepare(nn.Sequential(nn.Linear(50, 3)), x, "float", passes=[step])
    assert not torch.equal(net(x), net(x)) and torch.equal(net.eval()(x), net(x))


def test_the_example_loop(capsys):
    runpy.run_path(str(EXAMPLES / "own_loop.py"))
    assert float(capsys.readouterr().out.split()[-1]) > 0.9


def test_entry_points_of_an_installed_package(cli, clipped, monkeypatch):
    Path("site/plugin-1.dist-info").mkdir(parents=True)
    Path("site/plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    Path("site/plugin-1.dist-info/entry_points.txt").write_text(
        "[qcompile.passes]\nmerge-clips = lowering_pass:MergeClips\n"
        "[qcompile.methods]\nshifts = method:Shifts\n"
    )
    monkeypatch.syspath_prepend(Path("site").resolve())
    monkeypatch.syspath_prepend(EXAMPLES)
    assert "even_if_shared=False" in cli("passes") and "most=2" in cli("methods")
    cli("build", "run", "--pass", "merge-clips", "--out", "build")
    assert op_names(ir.load("build")).count("clip") == 1
    graph = qcompile.freeze(prepared(nn.Sequential(nn.Linear(9, 9)), torch.ones(2, 9), "shifts"))
    assert ir.summarize(graph)["layers"][0]["weight_bits"] == 3


@dataclass(frozen=True)
class Faulty(LoweringPass):
    fault: str

    def rule(self, node, shared):
        if not isinstance(node.op, ops.Clip) or node.op.hi != 0.5:
            return None
        return {
            "raises": lambda: 1 / 0,
            "mistypes": lambda: ops.Decode()(node.input),
            "changes": lambda: ops.Affine(3.0)(node.input),
        }[self.fault]()


@pytest.mark.parametrize(
    ("fault", "cause"), [("raises", "ZeroDivisionError"), ("mistypes", "expected a code tensor")]
)
def test_a_failing_pass_is_named_and_its_op_marked(clipped, fault, cause):
    with pytest.raises(PassError, match=f"(?s)pass faulty failed.*{cause}") as raised:
        qcompile.build(clipped, out="build", passes=[Faulty(fault)])
    lines = str(raised.value).splitlines()
    marker = next(n for n, line in enumerate(lines) if "^^^" in line)
    assert "clip" in lines[marker - 1] and "0.5" in lines[marker - 1]
    assert not Path("build").exists()


def test_checking_names_the_first_pass_that_changes_the_result(clipped):
    with pytest.raises(PassError, match="pass faulty failed: it changes output 0"):
        qcompile.build(clipped, passes=[Faulty("changes", before="pack-bits")], check_passes=True)


def test_a_pass_of_the_other_stage_is_refused():
    with pytest.raises(QCompileError, match="faulty is not a training pass"):
        qcompile.prepare(nn.Linear(2, 2), torch.ones(1, 2), "float", passes=[Faulty("raises")])
