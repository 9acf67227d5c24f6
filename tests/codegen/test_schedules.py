"""Users' schedules: sound ones change no result, and unsound ones are refused."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from tvm import tirx

import qcompile
from qcompile import ir
from qcompile.codegen.schedules import ScheduleError
from qcompile.codegen.schedules.standard import STANDARD_SCHEDULES
from qcompile.runtime import load
from support import REPOSITORY, built, prepared


@pytest.fixture(scope="module")
def graph():
    """Its layers have input stages, and some run inside the next."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(4, 100, 1), nn.ReLU(), nn.Conv2d(100, 100, 3, 2, 1, groups=100), nn.ReLU()),
        *(nn.Conv2d(100, 72, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2)),
    )
    return qcompile.freeze(prepared(model, torch.randn(2, 4, 83, 70), "int8"))


@pytest.fixture(scope="module")
def example(graph, tmp_path_factory):
    x = np.random.default_rng(0).standard_normal((1, 4, 83, 70), np.float32)
    return x, load(qcompile.build(graph, out=tmp_path_factory.mktemp("default")))(x)


def loops_of(schedule):
    return schedule.get_loops(schedule.get_sblock("tile"))


def columns_outermost(schedule, layer):
    rows, columns, channels = loops_of(schedule)
    schedule.reorder(columns, channels, rows)


def rows_interleaved(schedule, layer):
    rows, columns, channels = loops_of(schedule)
    outer, inner = schedule.split(rows, [None, 3])
    schedule.reorder(inner, channels, outer, columns)


def ragged_after_fusing(schedule, layer):
    outer, inner = schedule.split(schedule.fuse(*loops_of(schedule)), [None, 2])
    schedule.unroll(inner)
    schedule.parallel(outer)


@pytest.mark.parametrize(
    "function", [STANDARD_SCHEDULES[-1], columns_outermost, rows_interleaved, ragged_after_fusing]
)
def test_any_order_of_tiles_gives_the_same_bytes(graph, example, function):
    folder, (x, expected) = qcompile.build(graph, schedule=function), example
    for threads in (1, 3):
        assert (load(folder, threads)(x) == expected).all()


def test_the_example_schedule_is_used_and_shown(cli, graph, example):
    ir.save(graph, "run")
    spec = f"{REPOSITORY}/examples/schedule.py:in_strips"
    cli("build", "run", "--schedule", spec, "--dump-kernels", "kernels", "--out", "build")
    cli("verify", "build")
    assert (load("build")(example[0]) == example[1]).all()
    dumps = {path.name: path.read_text() for path in Path("kernels").iterdir()}
    assert "sch.split" in dumps["001-conv.layer1.trace.py"]
    assert "T.parallel" in dumps["001-conv.layer1.after.tir"]
    assert "T.parallel" not in dumps["001-conv.layer1.before.tir"]
    assert "prim_func" in dumps["001-conv.kernel.tir"] and "ret" in dumps["001-conv.s"]


def one_row_short(schedule, layer):
    rows = schedule.get_sref(loops_of(schedule)[0])
    loop = rows.stmt
    schedule.state.replace(rows, tirx.For(loop.loop_var, 0, loop.extent - 1, loop.kind, loop.body))


def past_the_end(schedule, layer):
    schedule.split(loops_of(schedule)[0], [None, 4], disable_predication=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (one_row_short, "leaves out"),
        (past_the_end, "runs past the last tile"),
        (lambda s, _: s.vectorize(loops_of(s)[2]), "does its own vectors"),
        (lambda s, _: s.parallel(loops_of(s)[1]), "outermost loop alone"),
        (lambda s, _: s.cache_write(s.get_sblock("tile"), 0, "local"), "unchanged block"),
        (lambda s, _: s.blockize(loops_of(s)[1]), "unchanged block"),
        (lambda s, _: s.split(loops_of(s)[0], [None, 10**6]), "far larger"),
        (lambda s, _: s.get_sblock("missing"), "is refused"),
        (lambda s, _: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_an_unsound_schedule_is_refused(function, message):
    x = torch.randn(1, 8, 9, 40)
    graph = qcompile.freeze(prepared(nn.Sequential(nn.Conv2d(8, 64, 1)), x, "float"))
    with pytest.raises(ScheduleError, match=f"(?s)(?=.*the schedule of 0 is refused).*{message}"):
        built(graph, x, schedule=function)
    assert not list(Path().glob("*/build"))


def test_stored_tunings_of_version_2_keep_their_kernel_tile_and_trace():
    x = torch.randn(1, 8, 9, 40)
    graph = qcompile.freeze(prepared(nn.Sequential(nn.Conv2d(8, 64, 3)), x, "int8"))
    tunings = Path(__file__).with_name("stored") / "tunings-version2.json"
    build = built(graph, x, target="x86-sse4", tunings=tunings, dump_kernels="kernels")
    (layer,) = build.module.manifest["layers"]
    assert layer["inner_loop"] == "winograd-2x2/pmaddwd"
    assert layer["tile"] == {"rows": 1, "columns": 3, "blocks": 1}
    assert "sch.split" in Path("kernels/001-conv.trace.py").read_text()
