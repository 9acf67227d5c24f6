"""How fast this machine can do each kind of arithmetic, with nothing else to do."""

import ctypes
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from qcompile import ir
from qcompile.codegen.emit.linker import Toolchain
from qcompile.codegen.emit.llvm import compile_functions
from qcompile.codegen.microkernels import Microkernel
from qcompile.codegen.microkernels.choice import applicable_kernels
from qcompile.codegen.microkernels.direct import Direct
from qcompile.codegen.microkernels.popcounts import PopcountKernel
from qcompile.codegen.storage.operands import Port
from qcompile.codegen.targets import Target
from qcompile.codegen.tir import Builder, Expr, lanes_of
from qcompile.ir import ops

STEPS, REPEATS = 100_000, 100


def measure_peaks(target: Target) -> dict[str, float]:
    """GMAC/s of one core, by kind of kernel. The target must run here."""
    kernels = _plainest_kernels(target)
    loops = {kind: _register_loop(kernel) for kind, kernel in kernels.items()}
    with tempfile.TemporaryDirectory() as scratch:
        module = compile_functions([loop for loop, _ in loops.values()], list(loops), target)
        module.write_to_file(str(Path(scratch) / "peaks.o"))
        file = Toolchain(target, Path(scratch), "peaks").shared_library(["peaks.o"], loops)
        library = ctypes.CDLL(str(Path(scratch) / file))
    memory = np.zeros(1 << 16, np.uint8)
    aligned = ctypes.c_void_p(memory.ctypes.data + -memory.ctypes.data % 64)

    def seconds(function: Callable[..., object]) -> float:
        return min(timeit.repeat(partial(function, aligned, 0, STEPS), number=1, repeat=REPEATS))

    return {kind: STEPS * macs / seconds(library[kind]) / 1e9 for kind, (_, macs) in loops.items()}


def _plainest_kernels(target: Target) -> dict[str, Microkernel]:
    """For each kind, the cheapest of those that make one sum by one run of instructions."""
    x = ops.Input((1024,))()
    weights = ir.Codebook.of(np.ones((64, 1, 1, 1024)), np.array([-1, 1]))
    codes = ops.Threshold(np.zeros((1, 1), np.float32), (-1, 1))(x)
    layers = (
        ops.Conv(weights)(x),
        ops.Conv(weights)(ops.Decode()(codes)),
        ops.BitConv(weights)(ops.Pack()(codes)),
    )
    kernels = [kernel for layer in layers for kernel in applicable_kernels(layer, target.isa)]
    # Those that come later take the place of earlier ones of their kind.
    return {
        kernel.arithmetic: kernel
        for kernel in sorted(filter(_is_plain, kernels), key=_cycles_per_channel, reverse=True)
    }


def _is_plain(kernel: Microkernel) -> bool:
    if type(kernel) is Direct:
        return not kernel.instruction.narrow_dtype and kernel.instruction.parts_per_slice == 1
    return isinstance(kernel, PopcountKernel) and not kernel.input_stage


def _cycles_per_channel(kernel: Microkernel) -> float:
    return kernel.inner_loop.least_cycles(kernel.isa, 1) / kernel.width


def _register_loop(kernel: Microkernel) -> tuple[Expr, int]:
    """A function that sums into as many registers as there are, and its MACs in each step."""
    k, port = Builder(), Port("inputs", 0)
    rows, columns = (4, 5) if kernel.isa.registers > 16 else (2, 5)
    registers = kernel.inner_loop.registers_per_block
    columns //= registers
    if isinstance(kernel, PopcountKernel):
        lanes = registers * kernel.isa.vector_bits // (8 * np.dtype(kernel.register_dtype).itemsize)
        types = [(kernel.register_dtype, lanes)] * 3
        multiply_add, depth = kernel.multiply_add, kernel.lane_bits
    else:
        assert isinstance(kernel, Direct)
        instruction = kernel.instruction
        multiply_add, depth = instruction.multiply_add, instruction.inputs_per_lane
        types = [
            (dtype, kernel.width * depth)
            for dtype in (instruction.input_dtype, instruction.weight_dtype)
        ]
        types.append((instruction.sum_dtype, kernel.width))

    def load(side: int, index: Expr) -> Expr:
        dtype, lanes = types[side]
        return k.let(k.memory(port, dtype).load(index * lanes, lanes))

    weights = [load(1, row) for row in range(rows)]
    sums = [[k.variable(load(2, c * rows + r)) for r in range(rows)] for c in range(columns)]
    with k.tasks(STEPS) as step:
        for column, totals in enumerate(sums):
            x = load(0, (step & 7) * columns + column)  # a new one, or the work would be hoisted
            for total, weight in zip(totals, weights, strict=True):
                total.value = multiply_add(total.value, x, weight)
    for index, total in enumerate(total for totals in sums for total in totals):
        k.memory(port, types[2][0]).store(index * lanes_of(total.value), total.value)
    return k.finish(), rows * columns * kernel.width * depth
