"""The command line runs a build for any platform that this machine can emulate."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import qcompile
from qcompile.api import emulators
from qcompile.api.execution import open_build
from qcompile.errors import QCompileError
from support import assert_agree, built, prepared, require_target

PLACES = [
    *(("cortex-m" + core, None) for core in ("0", "4", "7", "33", "55")),
    ("wasm", None),
    ("riscv64", None),
    ("x86-sse4", "windows"),
    ("arm", "android"),
]


@pytest.mark.parametrize(("target", "system"), PLACES)
@pytest.mark.sweep
def test_a_run_verifies_and_scores_the_same(cli, digits_run, target, system):
    require_target(target, os=system)
    cli(
        "build",
        digits_run.folder,
        "--target",
        target,
        *(["--os", system] if system else []),
        "--out=b",
    )
    cli("verify", "b")
    scores = [
        json.loads(cli("eval", x, "--data", "digits", "--json")) for x in ("b", digits_run.folder)
    ]
    assert scores[0]["top1"] == scores[1]["top1"] > 0.9


def test_windows_shares_work_between_threads():
    x = torch.randn(3, 8, 40, 40)
    net = prepared(nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 8, 3)), x, "int8")
    build = built(qcompile.freeze(net), x, target="x86-sse4", os="windows")
    assert np.array_equal(open_build(build.folder, threads=3)(x.numpy()), build.module(x.numpy()))


@pytest.mark.parametrize(
    ("target", "system", "package"),
    [("cortex-m4", None, "qemu-system-arm"), ("wasm", None, "nodejs")],
)
def test_a_missing_emulator_is_named(digits_graph, monkeypatch, target, system, package):
    folder = qcompile.build(digits_graph, target, "build", os=system)
    monkeypatch.setattr(emulators.shutil, "which", lambda *_, **__: None)
    with pytest.raises(QCompileError, match=f"apt install {package}"):
        open_build(folder)


def test_the_python_loader_refuses_another_platforms_build(digits_graph):
    with pytest.raises(Exception, match="cortex-m4"):
        qcompile.runtime.load(qcompile.build(digits_graph, "cortex-m4", "build"))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"target": "wasm", "os": "windows"}, "builds for web"),
        ({"target": "cortex-m0", "float_abi": "hard"}, "no FPU"),
        ({"target": "arm", "float_abi": "soft"}, "for the Cortex-M"),
        ({"optimize": "tiny"}, "size"),
    ],
)
def test_options_that_do_not_suit_the_target_are_refused(digits_graph, options, reason):
    with pytest.raises(QCompileError, match=reason):
        qcompile.build(digits_graph, **options)


def test_optimizing_for_size_takes_less_memory_and_gives_the_same():
    x = torch.randn(2, 3, 64, 64)
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1, groups=32)]
    layers += [nn.ReLU(), nn.Conv2d(32, 16, 3, 2)]
    graph = qcompile.freeze(prepared(nn.Sequential(*layers), x, "int8"))
    fast, small = (built(graph, x, optimize=goal).module for goal in ("speed", "size"))
    assert_agree(small(x.numpy()), fast(x.numpy()))
    for key in ("ram_bytes", "flash_bytes"):
        assert small.manifest[key] < fast.manifest[key]
    assert small.manifest["ram_bytes"] < 32 * 64 * 64 / 2  # no whole first activation
