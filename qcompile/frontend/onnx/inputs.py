"""Settles the shapes of a model's inputs, from the file and from the user."""

import re
from collections.abc import Sequence
from math import prod
from numbers import Integral
from typing import Any

import onnx

from qcompile.errors import QCompileError
from qcompile.frontend.onnx.dtypes import is_held_in_floats
from qcompile.frontend.torch.value import supported
from qcompile.ir.types import MOST_VALUES

OneShape = str | Sequence[int]
InputShape = OneShape | Sequence[OneShape]
"""One sample's shape, as `(3, 320, 320)` or `"3x320x320"`; or a list with one for each input."""


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old files list their weights among their inputs."""
    stored = {tensor.name for tensor in graph.initializer}
    return [x for x in graph.input if x.name not in stored]


def sizes_of(info: onnx.ValueInfoProto) -> list[int | None]:
    """With None for a size that the file leaves open."""
    return [d.dim_value if d.dim_value > 0 else None for d in info.type.tensor_type.shape.dim]


def fix_sample_shapes(graph: onnx.GraphProto, input_shape: InputShape | None) -> None:
    """Write every size but the batch's into the graph's inputs."""
    inputs = fed_inputs(graph)
    if not inputs:
        raise QCompileError("it has no input")
    given = _as_shapes(input_shape) or [None] * len(inputs)
    if len(given) != len(inputs):
        names = ", ".join(repr(x.name) for x in inputs)
        raise QCompileError(f"give one input shape for each of its inputs, in order: {names}")
    for info, shape in zip(inputs, given, strict=True):
        if not is_held_in_floats(info.type.tensor_type.elem_type):
            raise QCompileError(f"the input {info.name!r} is not a tensor of floats or integers")
        if shape:
            _fill_in(info, shape)
        batch, *sample = sizes_of(info) or [None, None]
        if None in sample:
            raise QCompileError(
                f"the input {info.name!r} has open sizes, {_show(sample)}; give one sample's with "
                "--input-shape, or input_shape= in Python, as in 3x320x320"
            )
        supported(sample, f"the input {info.name!r}, which has no axis after the batch's,")
        size = prod(filter(None, [batch, *sample]))
        supported(size <= MOST_VALUES, f"an input of over {MOST_VALUES:,} values")


def fixed_batch(graph: onnx.GraphProto) -> int | None:
    """The size of the batch, unless the file leaves it open."""
    sizes = {sizes_of(info)[0] for info in fed_inputs(graph)} - {None}
    supported(len(sizes) <= 1, "a model whose inputs differ in the size of the batch")
    return next(iter(sizes), None)


def _fill_in(info: onnx.ValueInfoProto, shape: tuple[int, ...]) -> None:
    dimensions = info.type.tensor_type.shape.dim
    if not dimensions:  # the file does not even give the rank
        dimensions.extend(onnx.TensorShapeProto.Dimension() for _ in range(1 + len(shape)))
    stated = sizes_of(info)[1:]
    agree = all(old in (None, new) for old, new in zip(stated, shape, strict=False))
    if len(stated) != len(shape) or not agree:
        raise QCompileError(
            f"one sample of the input {info.name!r} is {_show(stated)}, not {_show(shape)}"
        )
    for dimension, size in zip(dimensions[1:], shape, strict=True):
        dimension.dim_value = size


def _as_shapes(given: Any) -> list[tuple[int, ...] | None]:
    if given is None or len(given) == 0:
        return []
    is_one = isinstance(given, str) or isinstance(given[0], Integral)
    return list(map(parse_shape, [given] if is_one else given))


def parse_shape(given: OneShape) -> tuple[int, ...]:
    """From sizes, or from text such as `3x320x320`."""
    text = given if isinstance(given, str) else "x".join(map(str, given))
    if not re.fullmatch(r"[1-9][0-9]{0,8}([x,][1-9][0-9]{0,8})*", text, re.IGNORECASE):
        raise QCompileError(f"an input shape is positive sizes, as in 3x320x320, not {given!r}")
    return tuple(map(int, re.findall("[0-9]+", text)))


def _show(sizes: Sequence[int | None]) -> str:
    return "x".join(str(size or "?") for size in sizes)
