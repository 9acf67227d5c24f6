"""The kernels that combine the channels of each pixel: sums, norms, softmax and top-k."""

from collections.abc import Callable
from math import inf

from qcompile.codegen.kernels.epilogue import finish
from qcompile.codegen.kernels.functions import exponential, larger, logarithm
from qcompile.codegen.kernels.pixelwise import each_block
from qcompile.codegen.kernels.registry import row_kernel, tiled_kernel
from qcompile.codegen.kernels.shuffles import power_of_two_within
from qcompile.codegen.microkernels import Result
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.tir import (
    Builder,
    Expr,
    cast,
    divide,
    intrinsic,
    lanes_of,
    like,
    minimum,
    ramp,
    select,
    splat,
    take,
    tile_start,
)
from qcompile.common.integers import ceil_div
from qcompile.ir import ops

Combine = Callable[[Expr, Expr], Expr]
STANDARDIZED_TOGETHER = 16  # pixels, at most


def _add(a: Expr, b: Expr) -> Expr:
    return a + b


class _Pixel:
    """One pixel of a step's input."""

    def __init__(self, k: Builder, step: Step, y: Expr, x: Expr) -> None:
        source = step.reads[step.head.input]
        self.k, self.channels = k, source.node.type.channels
        self.memory = k.memory(source, "float32").at(k.let(source.layout.offset(y, x)))
        self.lanes = power_of_two_within(min(step.isa.block_width, self.channels))

    def reduce(self, term: Callable[[Expr, Expr], Expr], combine: Combine, identity: Expr) -> Expr:
        """Combine `term(values, channel numbers)` over all channels, into a scalar."""
        k, lanes = self.k, self.lanes
        whole, spare = divmod(self.channels, lanes)
        partial = k.variable(splat(identity, lanes))
        with k.loop(whole) as block:
            terms = term(k.let(self.memory.load(block * lanes, lanes)), ramp(block * lanes, lanes))
            partial.value = combine(partial.value, k.let(terms))
        if spare:  # the last vector overlaps the one before
            numbers = ramp(self.channels - lanes, lanes)
            terms = term(k.let(self.memory.load(self.channels - lanes, lanes)), numbers)
            fresh = select(numbers >= whole * lanes, terms, splat(identity, lanes))
            partial.value = combine(partial.value, k.let(fresh))
        result = partial.value
        while (half := lanes_of(result) // 2) > 0:
            result = k.let(combine(take(result, 0, half), take(result, half, half)))
        return result


def _float(value: float) -> Expr:
    return splat(value, 1, "float32")


def _spread(scalar: Expr, vector: Expr) -> Expr:
    return splat(scalar, lanes_of(vector))


@row_kernel(ops.SumChannels)
def sum_channels(k: Builder, step: Step, op: ops.SumChannels, y: Expr) -> None:
    with k.loop(step.head.type.shape[1]) as x:
        total = _Pixel(k, step, y, x).reduce(lambda values, _: values, _add, _float(0))
        finish(k, step, [Result(y, x, 0, total)])


@tiled_kernel(ops.Standardize)
def standardize(k: Builder, step: Step, op: ops.Standardize) -> None:
    """Each pass goes over several pixels, so that one's sums need not wait for another's."""
    height, width, channels = step.head.type.shape
    runs = ceil_div(width, STANDARDIZED_TOGETHER)
    count = ceil_div(width, runs)
    means, factors = k.on_stack(count, "float32"), k.on_stack(count, "float32")
    with k.tasks(height * runs) as task:
        y, run = map(k.let, divide(task, runs))
        left = k.let(tile_start(run, count, width))
        with k.loop(k.hidden(count)) as n:
            total = _Pixel(k, step, y, left + n).reduce(lambda values, _: values, _add, _float(0))
            means.store(n, total * _float(1 / channels))
        with k.loop(k.hidden(count)) as n:
            mean = k.let(means.load(n))

            def square(values: Expr, _: Expr) -> Expr:
                centred = k.let(values - _spread(mean, values))
                return centred * centred

            total = _Pixel(k, step, y, left + n).reduce(square, _add, _float(0))
            factors.store(n, total * _float(1 / channels) + _float(op.epsilon))
        with k.loop(count) as n:
            factors.store(n, _float(1) / intrinsic("sqrt", "float32", factors.load(n)))

        def values(x: Expr, blocks: list[Expr]) -> list[Expr]:
            mean, factor = (k.let(splat(m.load(x - left), step.width)) for m in (means, factors))
            pixel = _Pixel(k, step, y, x).memory
            return [(pixel.load(b * step.width, step.width) - mean) * factor for b in blocks]

        each_block(k, step, y, values, (left, count))


@row_kernel(ops.Softmax)
def softmax(k: Builder, step: Step, op: ops.Softmax, y: Expr) -> None:
    with k.loop(step.head.type.shape[1]) as x:
        pixel = _Pixel(k, step, y, x)
        largest = pixel.reduce(lambda values, _: values, larger, _float(-inf))

        def power(values: Expr, _: Expr = None) -> Expr:
            return exponential(k, values - _spread(largest, values), saturates=True)

        total = pixel.reduce(power, _add, _float(0))
        norm = splat(k.let(logarithm(k, total) if op.log else _float(1) / total), step.width)
        with k.loop(step.blocks) as block:
            values = k.let(pixel.memory.load(block * step.width, step.width))
            result = (
                k.let(values - _spread(largest, values)) - norm if op.log else power(values) * norm
            )
            finish(k, step, [Result(y, x, block, result)])


@row_kernel(ops.TopK)
def top_k(k: Builder, step: Step, op: ops.TopK, y: Expr) -> None:
    """Finds each result in turn: the largest that ranks after the last one, and then its place."""
    with k.loop(step.head.type.shape[1]) as x:
        pixel = _Pixel(k, step, y, x)
        last_value, last_index = k.variable(_float(inf)), k.variable(splat(-1, 1, "int32"))
        nowhere = splat(pixel.channels - 1, 1, "int32")

        def key(values: Expr) -> Expr:
            return k.let(larger(like(values, -inf), values))

        def if_unranked(keys: Expr, numbers: Expr, yes: Expr, no: Expr) -> Expr:
            if op.count == 1:
                return yes
            last = _spread(last_value.value, keys)
            is_later = (keys < last) | (
                (keys <= last) & (numbers > _spread(last_index.value, keys))
            )
            return select(is_later, yes, no)

        def candidate(values: Expr, numbers: Expr) -> Expr:
            keys = key(values)
            return if_unranked(keys, numbers, keys, like(keys, -inf))

        with k.loop(step.blocks) as block:
            results = k.variable(splat(0, step.width, "float32"))
            with k.loop(minimum(step.width, op.count - block * step.width)) as lane:
                best = pixel.reduce(candidate, larger, _float(-inf))

                def place(values: Expr, numbers: Expr) -> Expr:
                    keys, none = key(values), _spread(nowhere, values)
                    found = select(keys >= _spread(best, keys), numbers, none)
                    return if_unranked(keys, numbers, found, none)

                index = pixel.reduce(place, minimum, nowhere)
                last_value.value, last_index.value = best, index
                result = cast(index, "float32") if op.indices else pixel.memory.load(index)
                is_here = ramp(0, step.width) >= splat(splat(0, 1, "int32") + lane, step.width)
                results.value = select(is_here, splat(result, step.width), results.value)
            finish(k, step, [Result(y, x, block, results.value)])
