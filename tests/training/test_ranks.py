import json
import subprocess
import sys
from pathlib import Path

import pytest

from qcompile.methods import METHODS
from qcompile.training import train
from support import method_spec, tiny_recipe

# One launch serves every method. Each rank saves the graph that it froze itself.
PROGRAM = """
import json, os, sys
from qcompile import ir
from qcompile.training import Recipe, job, ranks

freeze = job.freeze
def freeze_and_save(net):
    graph = freeze(net)
    ir.save(graph, f"rank{os.environ['RANK']}/{name}")
    return graph

job.freeze = freeze_and_save
with ranks.join_ranks("cpu"):
    for name, recipe in json.loads(sys.argv[1]).items():
        job.train(Recipe.of(recipe), f"together/{name}")
"""

THREADS_LEFT = """
from pathlib import Path
from qcompile.training import Recipe, train

train(Recipe.of({"model": "lenet300", "steps": 3, "test": False}))
print(*(path.read_text() for path in Path("/proc/self/task").glob("*/comm")))
"""


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run([*launcher, *rendezvous, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_two_ranks_freeze_one_graph_that_scores_as_one_process_does():
    recipes = {name: tiny_recipe(method_spec(name), steps=80, batch_size=64) for name in METHODS}
    Path("program.py").write_text(PROGRAM)
    torchrun("program.py", json.dumps({n: recipe.model_dump() for n, recipe in recipes.items()}))
    for name, recipe in recipes.items():
        first, second = (
            [f.read_bytes() for f in sorted(Path(r, name).iterdir())] for r in ("rank0", "rank1")
        )
        assert first == second, name
        together = json.loads(Path("together", name, "run.json").read_text())["results"]["test"]
        alone = train(recipe, f"alone/{name}").record()["results"]["test"]
        assert together["top1"] == pytest.approx(alone["top1"], abs=0.06), name


def test_the_command_line_under_torchrun_writes_one_run():
    output = torchrun("-m", "qcompile", "train", "--set", "steps=3")
    assert len(output.splitlines()) == 1 and output.startswith("runs/cnn-xnor ")
    assert sorted(path.name for path in Path("runs").iterdir()) == ["cnn-xnor", "latest"]


def test_no_thread_of_the_group_is_left_to_abort_the_exit():
    Path("program.py").write_text(THREADS_LEFT)
    threads = torchrun("program.py").split()
    assert len(threads) >= 2 and not [name for name in threads if "gloo" in name]
