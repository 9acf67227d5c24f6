"""What a schedule is told about its layer, and the schedules that qcompile has itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from qcompile.codegen.microkernels import Choice, TileShape
from qcompile.codegen.microkernels.choice import input_bytes
from qcompile.codegen.schedules.nest import BLOCK, Nest, ScheduleError, unscheduled
from qcompile.common.integers import ceil_div
from qcompile.errors import describe
from qcompile.ir import Node

Schedule: TypeAlias = Any
"""A `tvm.s_tir.Schedule`."""


@dataclass(frozen=True)
class Layer:
    """The convolution that is being scheduled."""

    name: str
    node: Node
    kernel: str  # its microkernel's name
    tile: TileShape
    counts: tuple[int, int, int]
    """The extents of the three loops. A layer that runs inside the next one has a single row."""
    weight_bytes: int
    input_bytes: int  # as the microkernel reads it
    cache_bytes: int  # of the target's second level
    streams_weights: bool
    """True if the weights are too large to go through again for every row."""
    shares_inputs: bool
    """True if all output channels read the same inputs."""
    makes_inputs: bool
    """True if each row of tiles first makes its inputs, by a transform or by the layer before."""


ScheduleFunction = Callable[[Schedule, Layer], None]


def streams_weights(choice: Choice) -> bool:
    core = choice.kernel.isa.core
    small = max(core.first_cache_bytes // 2, 16 * input_bytes(choice.kernel))
    return choice.weight_bytes > min(core.second_cache_bytes * 3 // 8, small)


def schedule_layer(
    choice: Choice, function: ScheduleFunction, is_producer: bool, has_producer: bool
) -> Nest:
    """The loops that `function` gives the layer. Raises `ScheduleError` if they are unsound."""
    kernel, (rows, columns, groups) = choice.kernel, choice.counts
    layer = Layer(
        kernel.node.name,
        kernel.node,
        kernel.name,
        choice.tile,
        (1 if is_producer else rows, columns, groups),
        choice.weight_bytes,
        input_bytes(choice.kernel),
        kernel.isa.core.second_cache_bytes,
        streams_weights(choice),
        shares_inputs=kernel.conv.groups == 1,
        makes_inputs=has_producer or kernel.input_stage is not None,
    )
    schedule = unscheduled(layer.counts)
    try:
        function(schedule, layer)
        return Nest.of(schedule, layer.counts)
    except Exception as error:  # whatever a user's function or one of TVM's primitives raises
        raise ScheduleError(
            f"the schedule of {layer.name or 'a layer'} is refused: {describe(error)}"
        ) from error


def default_schedule(schedule: Schedule, layer: Layer) -> None:
    if layer.streams_weights:
        weights_first(schedule, layer)
    elif layer.shares_inputs:
        rows_first(schedule, layer)
    else:
        pixels_first(schedule, layer)


def rows_first(schedule: Schedule, layer: Layer) -> None:
    """One group's weights stay in the first cache along a row, whose inputs all groups reuse."""
    rows, columns, channels = schedule.get_loops(schedule.get_sblock(BLOCK))
    schedule.reorder(rows, channels, columns)
    # Two threads in one row would both make its inputs.
    by_row = layer.makes_inputs and layer.counts[0] > 1
    schedule.parallel(rows if by_row else schedule.fuse(rows, channels))


def pixels_first(schedule: Schedule, layer: Layer) -> None:
    """All channels of a few pixels together, which uses up each cache line of input at once."""
    rows, columns, channels = schedule.get_loops(schedule.get_sblock(BLOCK))
    by_row = layer.makes_inputs or layer.counts[0] >= 16
    schedule.parallel(rows if by_row else schedule.fuse(rows, columns, channels))


def weights_first(schedule: Schedule, layer: Layer) -> None:
    """Each group's weights go over as many rows as the second cache can hold the inputs of."""
    rows, columns, channels = schedule.get_loops(schedule.get_sblock(BLOCK))
    parts = min(layer.counts[0], ceil_div(2 * layer.input_bytes, layer.cache_bytes))
    part, rows = schedule.split(rows, [None, ceil_div(layer.counts[0], parts)])
    schedule.reorder(part, channels, rows, columns)
    schedule.parallel(schedule.fuse(part, channels, rows))


STANDARD_SCHEDULES = (rows_first, pixels_first, weights_first)
