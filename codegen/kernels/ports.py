"""The kernels that read the caller's inputs, which are channels first."""

from qcompile.codegen.kernels.epilogue import finish
from qcompile.codegen.microkernels import Result
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.storage.operands import BadInputFlag
from qcompile.codegen.tir import (
    Builder,
    Expr,
    Memory,
    cast,
    interleave,
    intrinsic,
    join,
    lanes_of,
    like,
    maximum,
    minimum,
    reinterpret,
    splat,
    tile_start,
)
from qcompile.common.integers import ceil_div
from qcompile.ir import Array, Bits

RUN, MOST_RUN_PITCH = 16, 4
_EXPONENT_MASK = 0x7F800000  # a NaN or an infinity has all these bits


class _FiniteCheck:
    """Watches the floats that a kernel loads. Create it before the loops, and report after them."""

    def __init__(self, k: Builder, lanes: int) -> None:
        self._k, self._largest = k, k.variable(splat(0, lanes, "int32"))

    def watch(self, value: Expr) -> Expr:
        value = self._k.let(value)
        bits = reinterpret(value, "int32")
        self._largest.value = maximum(self._largest.value, bits & like(bits, _EXPONENT_MASK))
        return value

    def report(self, flag: BadInputFlag) -> None:
        largest = self._largest.value
        if lanes_of(largest) > 1:
            largest = intrinsic("vector.reduce.smax", "int32", largest)
        with self._k.when(largest >= _EXPONENT_MASK):
            self._k.memory(flag, "int32").store(0, splat(1, 1, "int32"))


def ingest(k: Builder, step: Step) -> None:
    """Reads one of the caller's inputs, and never past its end."""
    assert step.port
    takes_runs = _takes_runs(step)
    check = _FiniteCheck(k, RUN if takes_runs else step.width)
    with k.tasks(step.head.type.shape[0]) as y:
        (_ingest_runs if takes_runs else _ingest_blocks)(
            k, step, k.memory(step.port, "float32"), y, check
        )
    check.report(BadInputFlag(step.port.index))


def _ingest_blocks(k: Builder, step: Step, source: Memory, y: Expr, check: _FiniteCheck) -> None:
    tensor, width = step.head.type, step.head.type.shape[1]
    with k.loop(width) as x, k.loop(step.blocks) as block:
        first = block * step.width
        if tensor.pixels == 1 and tensor.channels % step.width == 0:
            value = source.load(first, step.width)
        else:
            channels = (minimum(first + lane, tensor.channels - 1) for lane in range(step.width))
            value = join([source.load(c * tensor.pixels + y * width + x) for c in channels])
        finish(k, step, [Result(y, x, block, check.watch(value))])


def _takes_runs(step: Step) -> bool:
    if step.reads or len(step.writes) > 1 or isinstance(step.writes[0].node.type.element, Bits):
        return False
    return step.writes[0].layout.pitch <= MOST_RUN_PITCH and step.head.type.shape[1] >= RUN


def _ingest_runs(k: Builder, step: Step, source: Memory, y: Expr, check: _FiniteCheck) -> None:
    """An image's few channels would leave a vector mostly empty, so it holds a run of pixels."""
    (height, width, channels), pitch = step.head.type.shape, step.writes[0].layout.pitch
    with k.loop(ceil_div(width, RUN)) as run:
        x = k.let(tile_start(run, RUN, width))
        planes = [
            check.watch(source.load((c * height + y) * width + x, RUN)) for c in range(channels)
        ]
        finish(
            k, step, [Result(y, x, 0, interleave(planes + planes[-1:] * (pitch - channels)))], RUN
        )


def ingest_pixels(k: Builder, step: Step, values: Array) -> None:
    """Reads rows of pixels in bytes instead. A byte stands for `values[channel, byte]`."""
    assert step.port
    (height, width, channels), source = step.head.type.shape, k.memory(step.port, "uint8")
    with k.tasks(height) as y, k.loop(width) as x:
        pixel = (y * width + x) * channels
        lanes = [
            k.let(k.table(values).load(cast(source.load(pixel + c), "int32") + 256 * c))
            for c in range(channels)
        ]
        finish(k, step, [Result(y, x, 0, join(lanes + lanes[-1:] * (step.width - channels)))])
