import os
import shutil
import subprocess
import sys

import lief
import numpy as np
import pytest
import torch
from binaries import instructions, members
from torch import nn

import qcompile
from qcompile import ir
from support import REPOSITORY, Lambda, built, prepared, require, require_target


@pytest.mark.parametrize("target", ["cortex-m0", "cortex-m4", "cortex-m55"])
def test_the_reported_ram_covers_the_stack(digits_graph, target):
    build = built(digits_graph, target=target)
    build.module(np.zeros((1, 1, 8, 8), np.float32))
    stack = int(build.module.remarks.partition("stack bytes:")[2])
    header = (build.folder / "model.h").read_text()
    arena = int(header.partition("#define QC_MODEL_MEMORY_BYTES")[2])
    assert 0 < build.module.manifest["ram_bytes"] - arena - stack < 1024


@pytest.mark.parametrize("abi", ["hard", "softfp", "soft"])
def test_each_float_abi_runs_and_needs_only_the_compilers_own_routines(digits_graph, abi):
    objects = members(built(digits_graph, target="cortex-m4", float_abi=abi).folder / "libmodel.a")
    symbols = [symbol for binary in objects for symbol in binary.symbols if symbol.name]
    needed = {s.name for s in symbols if not s.shndx} - {s.name for s in symbols if s.shndx}
    assert {name for name in needed if not name.startswith("__aeabi_")} == set()
    uses_fpu = any(text.startswith("v") for binary in objects for text in instructions(binary))
    assert uses_fpu == (abi != "soft")


def test_without_an_fpu_only_the_ends_of_an_int8_network_are_floats():
    def residual(self, x):
        x = self.first(x).relu()
        return self.last((x + self.inner(x)).relu().mean((2, 3)))

    x = torch.randn(8, 3, 9, 9)
    layers = {"first": nn.Conv2d(3, 8, 3), "inner": nn.Conv2d(8, 8, 3, padding=1)}
    net = prepared(Lambda(residual, **layers, last=nn.Linear(8, 5)), x, "int8")
    build = built(qcompile.freeze(net), x, target="cortex-m0")
    nodes = ir.load(build.folder).nodes
    integers = [n for n, node in enumerate(nodes) if node.type.element != ir.F32]
    assert integers == list(range(integers[0], integers[-1] + 1))
    expected = net(x).detach().numpy()
    assert np.abs(build.module(x.numpy()) - expected).max() < 0.01 * np.abs(expected).max()


def test_the_example_firmware_reads_its_digit(digits_graph):
    require(shutil.which("cmake"), "CMake")
    require_target("cortex-m4")
    folder = qcompile.build(digits_graph, "cortex-m4", "build").resolve()
    zig = f"{sys.executable} -m ziglang cc -target thumb-freestanding-eabihf"
    environment = os.environ | {"CC": f"{zig} -mcpu=cortex_m4+vfp4d16sp"}
    source = REPOSITORY / "examples" / "firmware"
    subprocess.run(
        ["cmake", "-S", source, "-B", "out", f"-Dmodel_DIR={folder}"], env=environment, check=True
    )
    subprocess.run(["cmake", "--build", "out"], check=True)
    board = ["qemu-system-arm", "-M", "mps2-an386", "-nographic", "-nic", "none", "-semihosting"]
    result = subprocess.run(
        [*board, "-kernel", "out/firmware.elf"],
        input="",
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (result.returncode, result.stderr.splitlines()[-1]) == (0, "0")

    flash = lief.parse("out/firmware.elf").get_section(".text").size
    assert abs(flash - qcompile.runtime.read_manifest(folder)["flash_bytes"]) < 1024
