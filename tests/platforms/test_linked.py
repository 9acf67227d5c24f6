"""Builds that nothing here can run are read instead."""

import re

import lief
import pytest
import torch
from binaries import instructions, members
from torch import nn

import qcompile
from qcompile.codegen.emit.linker import RUNTIME_SYMBOLS
from support import prepared

API = {*RUNTIME_SYMBOLS, "qc_get_model"}


@pytest.fixture(scope="module")
def graph():
    """Its kernels are short of registers."""
    layers = nn.Conv2d(3, 48, 7, 2, 3), nn.ReLU(), nn.Conv2d(48, 48, 5, padding=2, groups=48)
    layers += nn.ReLU(), nn.Conv2d(48, 64, 3, padding=1)
    return qcompile.freeze(prepared(nn.Sequential(*layers), torch.randn(2, 3, 40, 40), "int8"))


def uses_x18(folder):
    texts = (text for binary in members(folder / "libmodel.a") for text in instructions(binary))
    return any(re.search(r"\b[xw]18\b", text) for text in texts)


def test_only_linux_builds_touch_the_register_that_other_systems_reserve(graph):
    systems = "linux", "macos", "android"
    found = [uses_x18(qcompile.build(graph, "arm-dotprod", name, os=name)) for name in systems]
    assert found == [True, False, False]


@pytest.mark.parametrize(("target", "cpu"), [("arm-dotprod", "ARM64"), ("x86", "X86_64")])
def test_a_macos_library_exports_the_api_and_needs_only_the_system(graph, target, cpu):
    folder = qcompile.build(graph, target, "build", os="macos")
    library, program = (lief.parse(folder / name) for name in ("libmodel.dylib", "run"))
    assert library.header.file_type == lief.MachO.Header.FILE_TYPE.DYLIB
    assert library.header.cpu_type == program.header.cpu_type
    assert library.header.cpu_type.name == cpu
    exported = {entry.symbol.name[1:] for entry in library.dyld_info.exports}
    kernels = {name for name in exported if name.startswith("qc_model_kernel")}
    assert exported - kernels - {"_mh_dylib_header", "__dso_handle"} == API
    needed = {x.name for x in library.libraries}
    assert needed == {"@rpath/libmodel.dylib", "/usr/lib/libSystem.B.dylib"}
    assert [path.path for path in program.rpaths] == ["@loader_path"]
    if cpu == "ARM64":  # which runs nothing unsigned
        assert library.has_code_signature and program.has_code_signature


def test_an_android_library_exports_the_api_and_suits_a_shared_object(graph):
    objects = members(qcompile.build(graph, "arm", "build", os="android") / "libmodel.a")
    assert {binary.header.machine_type for binary in objects} == {lief.ELF.ARCH.AARCH64}
    visible = lief.ELF.Symbol.VISIBILITY.DEFAULT
    symbols = [
        s for binary in objects for s in binary.symbols if s.shndx and s.visibility == visible
    ]
    exported = {s.name for s in symbols if s.binding == lief.ELF.Symbol.BINDING.GLOBAL}
    assert exported >= API
    assert {name for name in exported if not name.startswith("qc_")} == set()
    in_code = [r for x in objects for r in x.relocations if r.section.name.startswith(".text")]
    assert in_code and not [r for r in in_code if "UABS" in r.type.name or "TLSLE" in r.type.name]


@pytest.mark.sweep
def test_a_windows_library_for_arm_exports_the_api(graph):
    library = lief.parse(qcompile.build(graph, "arm", "build", os="windows") / "model.dll")
    assert library.header.machine.name == "ARM64"
    assert {entry.name for entry in library.get_export().entries} >= API
