import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import qcompile
from qcompile.runtime.loader import host_architecture
from qcompile.training import train
from support import REPOSITORY, prepared, require, require_target, save_image, tiny_recipe


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("target", ["host", "arm"])
def test_the_c_example_classifies_an_image(target):
    require(shutil.which("cmake"), "CMake")
    require_target(target)
    graph = train(tiny_recipe("xnor", steps=80), "run").graph()
    names = [f'"{n}" \\ %s é' for n in range(10)]
    graph = replace(graph, metadata={**graph.metadata, "classes": names})
    folder = qcompile.build(graph, target, "a build").resolve()

    cross, environment, emulator = [], os.environ, []
    if target == "arm" and host_architecture() != "aarch64":
        cross = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
        environment = os.environ | {
            "CC": f"{sys.executable} -m ziglang cc -target aarch64-linux-gnu.2.17"
        }
        emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    source = REPOSITORY / "examples" / "c"
    output("cmake", "-S", source, "-B", "c", f"-Dmodel_DIR={folder}", *cross, env=environment)
    output("cmake", "--build", "c")

    samples, labels = qcompile.data.load_data("digits").test.load(np.arange(3))
    for sample, label in zip(samples, labels, strict=True):
        save_image("digit.pgm", (sample[0] * 255).round().astype(np.uint8))
        assert output(*emulator, "c/classify", "digit.pgm") == f"{names[label]}\n"


TWO_MODELS = """
#include <cstdio>
#include <thread>
#include "first.h"
#include "second.h"

static void infer(const qc_model *model, float *y) {
  const float x[] = {1, 2}, *inputs[] = {x};
  qc_instance *instance;
  if (qc_create(model, 2, &instance) == QC_OK) qc_run(instance, inputs, &y, 1);
  qc_destroy(instance);
}

int main() {
  float y[2] = {};
  std::thread other(infer, qc_get_first(), y);
  infer(qc_get_second(), y + 1);
  other.join();
  std::printf("%g %g", y[0], y[1]);
}
"""


def test_two_models_link_into_one_cpp_program():
    require(shutil.which("c++"), "a C++ compiler")
    for weight, name in enumerate(("first", "second"), 1):
        layer = nn.Linear(2, 1, bias=False)
        nn.init.constant_(layer.weight, weight)
        graph = qcompile.freeze(qcompile.prepare(layer, torch.ones(1, 2), "float"))
        qcompile.build(graph, out=name, name=name)
    Path("main.cpp").write_text(TWO_MODELS)
    libraries = ["first/libfirst.a", "second/libsecond.a", "-pthread"]
    output("c++", "-Wall", "-Werror", "-Ifirst", "-Isecond", "main.cpp", *libraries, "-o", "main")
    assert output("./main") == "3 6"


def test_a_static_run_program_stands_alone():
    x = torch.randn(2, 40)
    graph = qcompile.freeze(prepared(nn.Sequential(nn.Linear(40, 3)), x))
    shutil.copy(qcompile.build(graph, out="build", static=True) / "run", "alone")
    assert b"libc.so" not in Path("alone").read_bytes()
    x.numpy().tofile("x")
    output("./alone", "x", "y")
    np.testing.assert_allclose(np.fromfile("y", np.float32), graph(x.numpy()).ravel(), atol=1e-5)
