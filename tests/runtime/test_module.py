import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import qcompile
from qcompile.models import cnn
from qcompile.runtime import ModuleError, load
from support import prepared


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    x = torch.randn(5, 1, 28, 28)
    folder = tmp_path_factory.mktemp("module") / "build"
    qcompile.build(qcompile.freeze(prepared(cnn(), x, skip=None)), out=folder)
    return folder, x.numpy(), load(folder)(x.numpy())


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_threads_give_the_same_bits(example, threads):
    folder, x, expected = example
    module = load(folder, threads)
    for _ in range(30):
        assert (module(x) == expected).all()


def test_any_batch_size_and_any_array(example):
    folder, x, expected = example
    module = load(folder)
    read_only = x.copy()
    read_only.flags.writeable = False
    assert module(x[:0]).shape == (0, 10)
    assert (module(x[3:4]) == expected[3:4]).all()
    assert (module(x[::-1]) == expected[::-1]).all()
    for same in (
        x.astype(np.float64),
        np.asfortranarray(x),
        read_only,
        x.tolist(),
        torch.tensor(x),
    ):
        assert (module(same) == expected).all()


def test_modules_shared_and_separate_across_python_threads(example):
    folder, x, expected = example
    modules = [load(folder, 2), load(folder, 1)]

    def agrees(number):
        return (modules[number % 2](x[number % 5 :]) == expected[number % 5 :]).all()

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(agrees, range(200)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_module_survives_fork(example):
    folder, x, expected = example
    module = load(folder, 3)
    module(x)
    if (child := os.fork()) == 0:
        os._exit(0 if (module(x) == expected).all() else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert (module(x) == expected).all()


def test_wrong_input_is_named(example):
    folder, x, _ = example
    with pytest.raises(ModuleError, match=r"expected .* \(N, 1, 28, 28\), got \(1, 28, 28\)"):
        load(folder)(x[0])
    with pytest.raises(ModuleError, match="threads must be 1 to 256"):
        load(folder, 0)
    with pytest.raises(ModuleError, match="nowhere is not a qcompile build"):
        load("nowhere")


def test_a_newer_format_is_refused(example, tmp_path):
    manifest = shutil.copytree(example[0], tmp_path / "copy") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(ModuleError, match="format version 99"):
        load(manifest.parent)


def test_rebuilding_a_folder_loads_the_new_library():
    x = torch.ones(1, 2)
    modules = []
    for weight in (1, 2):
        layer = nn.Linear(2, 1, bias=False)
        nn.init.constant_(layer.weight, weight)
        qcompile.build(qcompile.freeze(qcompile.prepare(layer, x, "float")), out="build")
        modules.append(load("build"))
    assert [module(x).item() for module in modules] == [2, 4]


def test_a_copied_build_needs_only_numpy(example, tmp_path):
    folder, x, expected = example
    shutil.copytree(folder, "moved here")
    np.save("x.npy", x)
    site = tmp_path / "site"
    site.mkdir()
    for package in filter(os.path.exists, (np.__path__[0], np.__path__[0] + ".libs")):
        (site / os.path.basename(package)).symlink_to(package)  # noqa: PTH119
    program = "import model, numpy; numpy.save('y.npy', model.load()(numpy.load('x.npy')))"
    environment = {"PYTHONPATH": f"{site}:moved here"}
    subprocess.run([sys.executable, "-S", "-c", program], env=environment, check=True)
    assert (np.load("y.npy") == expected).all()


def test_the_run_program_checks_its_files(example):
    folder, x, expected = example
    x.tofile("x.bin")
    subprocess.run([folder / "run", "x.bin", "y.bin"], check=True)
    assert (np.fromfile("y.bin", np.float32) == expected.ravel()).all()
    x.ravel()[:100].tofile("short.bin")
    result = subprocess.run([folder / "run", "short.bin", "z.bin"], capture_output=True, text=True)
    assert result.returncode == 1 and "short.bin does not hold whole samples" in result.stderr


def test_the_runtime_and_help_load_neither_torch_nor_tvm():
    program = (
        "import sys, qcompile.runtime, qcompile.cli\n"
        "try: qcompile.cli.main(['--help'])\n"
        "except SystemExit: print({'torch', 'tvm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("set()\n")


@pytest.mark.parametrize("shape", [(3, 5, 37), (70,), (6, 3, 3)])
@pytest.mark.parametrize("method", ["float", "xnor"])
def test_an_input_that_is_not_finite_is_refused(shape, method):
    x = torch.randn(3, *shape)
    layer = nn.Conv2d(shape[0], 4, 1) if shape[1:] else nn.Linear(shape[0], 4)
    graph = qcompile.freeze(prepared(nn.Sequential(layer), x, method))
    module = load(qcompile.build(graph))
    for place, value in [(0, np.nan), (-1, np.inf), (41, -np.inf)]:
        bad = x.numpy().copy()
        bad[2].reshape(-1)[place] = value
        with pytest.raises(
            ModuleError, match="input 0 holds a value that is not finite, in sample 2"
        ):
            module(bad)
        with pytest.raises(qcompile.QCompileError, match="not finite"):
            graph(bad)
    module(np.full_like(bad, np.finfo(np.float32).max))


def test_the_run_program_replaces_only_earlier_outputs():
    graph = qcompile.freeze(prepared(nn.Sequential(nn.Linear(20, 10)), torch.randn(2, 20), "float"))
    program = qcompile.build(graph) / "run"
    for name, samples in (("a.bin", 2), ("b.bin", 3)):
        np.ones((samples, 20), np.float32).tofile(name)

    def run(*arguments):
        return subprocess.run([program, *arguments], capture_output=True, text=True)

    assert "--overwrite" in run("a.bin", "b.bin").stderr
    assert run("a.bin", "a.bin").returncode and np.fromfile("b.bin", np.float32).size == 60
    assert [run("a.bin", "out.bin").returncode for _ in range(2)] == [0, 0]
    assert run("--overwrite", "a.bin", "b.bin").returncode == 0
