import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import qcompile
from qcompile import QCompileError, ir
from qcompile.api.building import lower
from qcompile.api.execution import Runner
from qcompile.api.verification import verify
from qcompile.codegen.emit import files
from qcompile.codegen.plan.memory import plan_arena
from qcompile.codegen.planning import plan_steps
from qcompile.codegen.targets import INSTRUCTION_SETS, LINUX, default_target, find_target
from qcompile.ir import ops
from qcompile.models import birealnet18, cnn, resnet20
from qcompile.runtime import ModuleError, load, read_manifest
from qcompile.runtime.loader import host_architecture
from support import ALL_TARGETS, Lambda, built, compiled, prepared, require_target


@pytest.fixture(scope="module")
def small():
    return qcompile.freeze(prepared(cnn((1, 8, 8)), torch.randn(4, 1, 8, 8), skip=None))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("target", ["host", "arm"])
def test_building_twice_gives_the_same_bytes(small, target):
    first, second = (contents(qcompile.build(small, target, out)) for out in ("a", "other/b"))
    assert first == second
    assert {"libmodel.so", "model.h", "run", "manifest.json", "model.py"} <= set(first)


@pytest.mark.parametrize("target", [x for x in ALL_TARGETS if find_target(x).platform == LINUX])
def test_a_build_needs_only_an_old_libc(small, target):
    library = (qcompile.build(small, target, "build") / "libmodel.so").read_bytes()
    assert set(re.findall(rb"lib\w+\.so\.\d", library)) <= {b"libc.so.6", b"libpthread.so.0"}
    newest = max(int(minor) for minor in re.findall(rb"GLIBC_2\.(\d+)", library))
    assert newest <= (27 if target.startswith("riscv") else 17)  # RISC-V's first
    assert b"TVM" not in library


@pytest.mark.parametrize(
    ("target", "cpu", "lacks"),
    [
        ("arm-dotprod", "cortex-a53", "dotprod"),
        ("armv7", "cortex-a9,neon=off", "neon"),
        ("x86", "Nehalem", "avx2"),
    ],
)
def test_an_older_cpu_is_refused_at_load(small, target, cpu, lacks):
    require_target("arm" if host_architecture() == "x86_64" else "x86")
    known = INSTRUCTION_SETS[target].architecture
    architecture = known.name
    libraries = (
        []
        if architecture == host_architecture()
        else ["-L", f"/usr/{architecture}-linux-gnu{known.abi}"]
    )
    program = qcompile.build(small, target, "build") / "run"
    command = [f"qemu-{architecture}", "-cpu", cpu, *libraries, program, "--time", "0.01"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"this CPU lacks {lacks}, which a build for {target} needs" in result.stderr


def test_loading_another_architecture_says_so(small):
    other = "arm" if host_architecture() == "x86_64" else "x86"
    with pytest.raises(ModuleError, match=f"was built for {other}"):
        load(qcompile.build(small, other, "build"))


def test_a_build_replaces_only_its_own_files(small):
    Path("mine").mkdir()
    Path("mine/run").write_text("precious")
    with pytest.raises(QCompileError, match="would overwrite run"):
        qcompile.build(small, out="mine")
    assert contents("mine") == {"run": b"precious"}

    (qcompile.build(small, out="build") / "notes.txt").write_text("kept")
    assert contents(qcompile.build(small, out="build"))["notes.txt"] == b"kept"


def test_a_failed_build_leaves_nothing(small, monkeypatch):
    monkeypatch.setattr("qcompile.codegen.targets.linux.OLDEST_GLIBC", "nonsense")
    with pytest.raises(QCompileError, match="linking for host failed"):
        qcompile.build(small, out="deep/build")
    assert not list(Path().iterdir())


def test_users_names_stay_out_of_the_c():
    model = nn.Sequential()
    model.add_module("*/ #error é", nn.Linear(4, 2))
    x = torch.randn(2, 4)
    build = compiled(prepared(model, x), x)
    assert build.module.manifest["layers"][0]["name"] == "*/ #error é"
    with pytest.raises(QCompileError, match="letters, digits and _ only"):
        qcompile.build(qcompile.freeze(prepared(model, x)), name="a(void);")


@pytest.mark.parametrize("mark", [b"\xfe\xff", b"\xff\xfe", b"\xef\xbb\xbf", b"+/v"])
def test_weights_may_start_like_a_byte_order_mark(small, monkeypatch, mark):
    class Marked(files.Driver):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.constants[: len(mark)] = mark
            expected.append(bytes(self.constants))

    expected = []
    monkeypatch.setattr(files, "Driver", Marked)
    assert (qcompile.build(small, "x86") / "libmodel.so").read_bytes().count(expected[0]) == 1


def test_a_model_past_the_memory_limit_is_refused():
    x = ops.Input((1, 20_000, 20_000))()
    with pytest.raises(QCompileError, match="the limit is 2"):
        qcompile.build(ir.Graph.of([x], [x, ops.Clip()(x)]))


@pytest.mark.parametrize("kind", ["integer", "float"])
def test_verify_finds_a_wrong_tensor(small, kind):
    folder = built(small, torch.randn(2, 1, 8, 8)).folder

    def tamper(node, shared):
        if (
            kind == "integer"
            and isinstance(node.op, ops.Threshold)
            and node.op.cuts.dtype == np.int32
        ):
            return replace(node.op, cuts=node.op.cuts + 2)(node.input)
        if kind == "float" and isinstance(node.op, ops.Affine) and node.type.channels == 10:
            return ops.Affine(shift=node.op.shift + 0.01)(node.input)
        return None

    ir.save(ir.rewrite(ir.load(folder), tamper), folder)
    wrong = [check for check in verify(folder).tensors if check.wrong]
    assert [check.integer for check in wrong] == [kind == "integer"]


def test_buffers_that_are_alive_together_never_overlap():
    target = find_target("x86")
    graph = qcompile.freeze(prepared(resnet20(), torch.randn(2, 3, 32, 32), "bireal", None))
    steps = plan_steps(lower(graph, target), target)
    offsets, size = plan_arena(steps)
    owners = np.full(size, None)
    for step in steps:
        for buffer in step.writes:
            owners[offsets[buffer] :][: buffer.layout.nbytes] = buffer
        for buffer in (*step.buffers_read, *step.writes):
            assert (owners[offsets[buffer] :][: buffer.layout.nbytes] == buffer).all()
    assert size < sum(buffer.layout.nbytes for buffer in offsets) / 2


def test_birealnet18_is_binary_small_and_fused():
    x = torch.randn(2, 3, 224, 224)
    graph = qcompile.freeze(prepared(birealnet18(), x, "bireal", None))
    manifest = built(graph, x[:1]).module.manifest
    kernels = {layer["name"]: layer["kernel"] for layer in manifest["layers"]}
    assert [kernels.pop(f"units.{n}.conv") for n in range(16)] == ["popcount"] * 16
    assert set(kernels.values()) == {"float"} and len(kernels) == 5
    assert manifest["weight_bytes"] <= 4_300_000
    fused = ["bitconv", "affine", "add", "threshold", "pack"]
    assert [step["ops"] for step in manifest["steps"]].count(fused) == 15


@pytest.mark.parametrize(
    ("method", "bits"),
    [("bwn", 1), ("twn", 2), ("dorefa:w=3,a=8", 3), ("qil:w=4,a=4", 4), ("int8", 8)],
)
def test_weights_are_stored_at_their_real_width(method, bits):
    net = prepared(nn.Sequential(nn.Linear(1024, 320)), torch.randn(2, 1024), method)
    folder = qcompile.build(qcompile.freeze(net), out="build")
    manifest = read_manifest(folder)
    stored, least = manifest["weight_bytes"], 1024 * 320 * bits / 8
    has_lookup = manifest["layers"][0]["inner_loop"] == "lookup"
    unused = least * 2 / 30 if has_lookup and bits == 1 else 0  # AVX2's fills 30 bits of a word
    assert 0 <= stored - least < 5000 + unused
    assert (folder / "libmodel.so").stat().st_size < stored + 30_000


@pytest.mark.parametrize("bits", [5, 6, 7])
def test_odd_widths_are_stored_near_their_entropy(bits):
    levels = np.arange(-(2 ** (bits - 1)), 2 ** (bits - 1))
    draws = np.random.default_rng(0).laplace(0, len(levels) / 20, (320, 1, 1, 1024))
    weights = draws.round().clip(levels[0], levels[-1]).astype(np.int32)
    x = ops.Input((1024,))()
    sums = ops.Conv(ir.Codebook.of(weights, levels))(ops.Decode()(ops.Round(-3, 3)(x)))
    build = built(ir.Graph.of([x], [ops.Affine(0.5)(sums)]), torch.randn(2, 1024))
    shares = np.unique(weights, return_counts=True)[1] / weights.size
    entropy = -(shares * np.log2(shares)).sum()
    assert 8 * build.module.manifest["weight_bytes"] / weights.size < entropy + 0.3 < bits - 0.5


@pytest.mark.parametrize("target", ["x86", "x86-avx512", "arm"])
@pytest.mark.parametrize("classes", [2, 10])
def test_a_classifiers_weights_are_not_padded_to_a_vector(target, classes):
    net = prepared(nn.Sequential(nn.Linear(2048, classes)), torch.randn(2, 2048), "float")
    folder = qcompile.build(qcompile.freeze(net), target, "build")
    assert 0 <= read_manifest(folder)["weight_bytes"] - 2048 * classes * 4 < 1000


@pytest.mark.parametrize(
    ("method", "target", "expected"),
    [
        ("xnor", "x86-avx512", "popcount-words"),
        ("xnor", "x86", "popcount-nibble-pairs"),
        ("xnor", "armv7", "popcount-bytes"),
        ("dorefa:w=1,a=2", "x86-avx512", "popcount-words"),
        ("dorefa:w=1,a=2", "arm-dotprod", "popcount-pairs"),
        ("int8:w=4,a=4", "x86-avx512", "direct/vpdpbusd"),
        ("int8:w=4,a=4", "x86", "direct/pmaddubsw16"),
        ("int8", "x86-avx512", "direct/vpdpbusd"),
        ("int8", "x86", "crossed/pmaddwd"),
        ("int8", "x86-sse4", "direct/pmaddwd"),
        ("bwn", "x86", "lookup"),
    ],
)
def test_the_cost_model_picks_by_layer_and_target(method, target, expected):
    net = prepared(nn.Sequential(nn.Conv2d(512, 64, 1)), torch.randn(1, 512, 6, 6), method)
    target = find_target(target)
    (step,) = [s for s in plan_steps(lower(qcompile.freeze(net), target), target) if s.choice]
    assert bool(step.head.note) == (step.choice.kernel.arithmetic != "popcount")
    assert step.choice.kernel.name == expected


def test_every_slower_layer_has_its_reason():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(5)))
    methods = ["xnor", "float:layers=1", "bwn:layers=2", "dorefa:w=32,layers=3", "int8:layers=4"]
    graph = qcompile.freeze(prepared(model, torch.randn(2, 64), methods))
    layers = read_manifest(qcompile.build(graph, out="build"))["layers"]
    assert [
        (x["kernel"], x["weight_bits"], x["activation_bits"], x.get("reason")) for x in layers
    ] == [
        ("popcount", 1, 1, None),
        ("float", 32, 32, "it is not quantized"),
        ("float", 1, 32, "its activations are not quantized"),
        ("float", 32, 2, "its weights are not quantized"),
        ("int8", 8, 8, "it has too many bit planes for popcounts"),
    ]


@pytest.mark.parametrize("name", ["x86-alder-lake", "x86-skylake"])
def test_hosts_between_the_named_targets(name):
    target = default_target(INSTRUCTION_SETS[name])
    model = nn.Sequential(
        nn.Conv2d(8, 70, 3), nn.BatchNorm2d(70), nn.Conv2d(70, 9, 2), nn.Conv2d(9, 20, 1)
    )
    x = torch.randn(2, 8, 6, 6)
    graph = qcompile.freeze(prepared(model, x, ["xnor", "int8:layers=3"]))
    assert built(graph, x, target=target).kernels == ["popcount", "popcount", "int8"]


@pytest.mark.parametrize("size", [1, 3])
def test_an_infinity_in_a_padding_channel_reaches_no_sum(size):
    require_target("arm")  # which reads floats in pairs
    layers = {"first": nn.Conv2d(3, 33, 1), "second": nn.Conv2d(33, 64, size)}
    gains = torch.linspace(1, 2, 33).view(-1, 1, 1)  # zero in the padding, whose log is infinite
    model = Lambda(lambda self, x: self.second((self.first(x).square() * gains).log()), **layers)
    x = torch.randn(2, 3, 12, 12)
    folder = qcompile.build(qcompile.freeze(prepared(model, x, "float")), "arm", "build")
    np.testing.assert_allclose(Runner(folder)(x.numpy()), model(x).detach(), atol=0.01)
