"""Converts one call, whose tensors that depend on the input are `Value`s, into the IR."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qcompile import ir
from qcompile.errors import QCompileError, describe
from qcompile.frontend.torch import converters
from qcompile.frontend.torch.converters.movement import stack
from qcompile.frontend.torch.converters.products import additive
from qcompile.frontend.torch.geometry import Geometry
from qcompile.frontend.torch.hoisting import COMPUTED
from qcompile.frontend.torch.nested import leaves, map_leaves
from qcompile.frontend.torch.network import LAYER_FUNCTIONS
from qcompile.frontend.torch.rearranging import (
    MIXING,
    REARRANGEMENTS,
    Mixed,
    narrowed,
    rearrange,
)
from qcompile.frontend.torch.value import CONVERTERS, Value, supported
from qcompile.frontend.torch.watcher import Call
from qcompile.ir.graph import ancestors

BATCH = 2
"""The batch on which a network is converted: more than one, so that mixing samples shows."""
MOST_ROWS = 64
"""An op on a batch with more rows than samples is repeated for each of a sample's rows."""

_NUMBERS = (
    torch.float32,
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.long,
)
"""The IR holds each of these as float32."""


_AUGMENTED = {"iand": "and", "ior": "or", "ixor": "xor", "ipow": "pow", "idiv": "div"}


def op_of(call: Call) -> str:
    """The name under which the call's converter is registered, in place or not."""
    return _AUGMENTED.get(call.name, call.name.removesuffix("_"))


def check_known(call: Call) -> None:
    if not isinstance(call.target, nn.Module):
        is_known = op_of(call) in CONVERTERS or op_of(call) in REARRANGEMENTS
        supported(is_known and _is_torch(call), f"the op {op_of(call)}")


def convert(call: Call, args: Any, kwargs: Any, results: list[Tensor], path: str) -> list[Any]:
    """A `Value` or a `Mixed` for each of the call's `results`."""
    check_known(call)
    for result in results:
        supported(result.dtype in _NUMBERS, f"a {result.dtype} tensor")
    if call.target is getattr:
        args = args[:1]
    if not isinstance(call.target, nn.Module) and op_of(call) in REARRANGEMENTS:
        return leaves(_rearrange(call, args, kwargs))
    operands = [x for x in leaves((args, kwargs)) if isinstance(x, Value | Mixed)]
    if any(isinstance(x, Mixed) for x in operands):
        return _convert_folded(call, args, kwargs, results, path)
    shapes = [tuple(result.shape[1:]) for result in results]
    values = _convert(call, args, kwargs, results, shapes, path)
    batch_first = all(result.shape[:1] == (BATCH,) for result in results)
    supported(batch_first, "moving the batch out of the first dimension")
    return values


def _convert(
    call: Call, args: Any, kwargs: Any, results: list[Tensor], shapes: list[Any], path: str
) -> list[Value]:
    if op_of(call) == "scaled_dot_product_attention":
        args, kwargs = _with_additive_mask(call, args, kwargs)
    if isinstance(call.target, nn.Module):
        produced = _call_freeze(call.target, args, kwargs)
    elif op_of(call) in converters.CASTS:
        produced = converters.cast(args[0], call.tensors[0].dtype, results[0].dtype)
    elif call.target == "where":  # the method takes its condition second
        produced = _call_converter("where", (args[1], args[0], *args[2:]), kwargs)
    else:
        produced = _call_converter(op_of(call), args, kwargs)
    operands = [x for x in leaves((args, kwargs)) if isinstance(x, Value)]
    parts = leaves(produced)
    if len(parts) != len(results) or not all(isinstance(x, Value | ir.Node) for x in parts):
        raise QCompileError("its freeze method must return an IR node for each of its outputs")
    values = [x if isinstance(x, Value) else Value(x, ()) for x in parts]
    if isinstance(call.target, nn.Module) or op_of(call) in (*LAYER_FUNCTIONS, "matmul", "mm"):
        name = path.removesuffix(f".{COMPUTED}") or op_of(call)
        values = [_with_layer_names(x, operands, name) for x in values]
    return [x.reshaped(shape) for x, shape in zip(values, shapes, strict=True)]


def _with_additive_mask(call: Call, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A `Value` does not know whether it holds truth values, but the call does."""
    given = dict(enumerate(call.args)).get(3, call.kwargs.get("attn_mask"))
    if given is None or given.dtype != torch.bool:
        return args, kwargs
    if len(args) > 3:
        return (*args[:3], additive(args[3]), *args[4:]), kwargs
    return args, kwargs | {"attn_mask": additive(kwargs["attn_mask"])}


def _call_converter(name: str, args: Any, kwargs: Any) -> Any:
    kwargs = {key: value for key, value in kwargs.items() if key != "out"}
    try:
        inspect.signature(CONVERTERS[name]).bind(*args, **kwargs)
    except TypeError as error:
        raise QCompileError(f"this form of {name} is not supported: {error}") from None
    try:
        return CONVERTERS[name](*args, **kwargs)
    except (TypeError, AttributeError) as error:  # a `Value` where only a constant will do
        raise QCompileError(f"{name} with these arguments is not supported") from error


def _call_freeze(module: Any, args: Any, kwargs: Any) -> Any:
    try:
        return module.freeze(*args, **kwargs)
    except QCompileError:
        raise
    except Exception as error:
        raise QCompileError(f"its freeze method fails with {describe(error)}") from error


def _rearrange(call: Call, args: Any, kwargs: Any) -> Any:
    x, *rest = args or [kwargs["input"]]
    if not call.name.endswith("_as"):  # which only reads its second tensor's shape
        others = leaves((rest, [value for value in kwargs.values() if value is not x]))
        is_fixed = not any(isinstance(other, Value | Mixed) for other in others)
        supported(is_fixed, "indexing by a computed tensor")
    rest, options = map_leaves(
        lambda a: a.cpu() if isinstance(a, Tensor) else a,
        (call.args[1:], {key: value for key, value in call.kwargs.items() if key != "input"}),
    )
    function = getattr(Tensor, op_of(call)) if call.name.endswith("_") else call.function
    return rearrange(op_of(call), x, BATCH, lambda numbers: function(numbers, *rest, **options))


def _convert_folded(
    call: Call, args: Any, kwargs: Any, results: list[Tensor], path: str
) -> list[Mixed]:
    """For tensors such as `x.reshape(-1, channels)`, whose first axis is not simply the batch."""
    supported(not any(isinstance(x, Value) for x in leaves((args, kwargs))), MIXING)
    first = next(x for x in leaves((args, kwargs)) if isinstance(x, Mixed))
    fold, rank = first.fold(BATCH), results[0].dim()
    is_module = isinstance(call.target, nn.Module)
    keeps_axes = not is_module and rank == first.numbers.dim()
    trailing = converters.trailing_axes(op_of(call), args, kwargs) if keeps_axes else None

    def unfolded(x: Any) -> Any:
        if isinstance(x, Mixed):
            return x.unfolded(fold)
        # Such as a mask for each window of each sample.
        may_repeat = trailing is not None and isinstance(x, Tensor) and x.dim() == rank > 2
        return fold.undone(x) if may_repeat and x.shape[fold.axis] > 1 else x

    args, kwargs = map_leaves(unfolded, (args, kwargs))

    def convert_as(view: Callable[[Value], Value], wanted: list[Any]) -> list[Value]:
        viewed = map_leaves(lambda x: view(x) if isinstance(x, Value) else x, (args, kwargs))
        return _convert(call, viewed[0], viewed[1], results, wanted, path)

    def shapes() -> list[tuple[int, ...]]:
        return [tuple(fold.undone(x).shape[1:]) for x in results]

    is_pixelwise = _is_dense(call.target) or (
        rank == 2 and (is_module or op_of(call) == "batch_norm")
    )
    if trailing is not None:
        supported(-fold.axis > trailing, "working across the batch")
        return [fold.redone(x) for x in convert_as(lambda x: x, shapes())]
    if is_pixelwise and rank + fold.axis != 1:  # the other axes are all pixels
        turned = [(channels, rows, *rest) for rows, channels, *rest in shapes()]
        return [fold.redone(x.moved(1, 2)) for x in convert_as(lambda x: x.moved(1, 2), turned)]

    supported(fold.axis == -first.numbers.dim(), MIXING)
    supported(all(x.dim() and len(x) % BATCH == 0 for x in results), "working across the batch")
    rows, row_shapes = len(results[0]) // BATCH, [tuple(x.shape[1:]) for x in results]
    supported(rows <= MOST_ROWS, f"{op_of(call)} on over {MOST_ROWS} rows for each sample")

    def row(number: int, x: Value) -> Value:
        supported(x.shape[0] == rows, MIXING)
        return narrowed(x, 1, number, 1).reshaped(x.shape[1:])

    by_row = [convert_as(partial(row, number), row_shapes) for number in range(rows)]
    stacks = (stack(parts, 1) for parts in zip(*by_row, strict=True))
    return [replace(fold, axis=-len(x.shape)).redone(x) for x in stacks]


def _is_dense(module: object) -> bool:
    geometry = getattr(module, "geometry", None)
    return isinstance(geometry, Geometry) and not geometry.dimensions


def _is_torch(call: Call) -> bool:
    """A user's custom op may share a name with one of PyTorch's."""
    package = getattr(call.target, "__module__", None) or "torch"
    return package.partition(".")[0] in ("torch", "_operator", "builtins") and "_ops" not in package


def _with_layer_names(result: Value, operands: list[Value], path: str) -> Value:
    """`result`, with `path` on each unnamed convolution that stands between it and `operands`."""
    renamed = {x.stored: x.stored for x in operands}
    for node in ancestors([result.stored], known=renamed.copy()):
        name = node.name or (path if isinstance(node.op, ir.ops.Conv) else "")
        inputs = tuple(renamed[source] for source in node.inputs)
        renamed[node] = node.on(*inputs) if name == node.name else node.op(*inputs, name=name)
    return Value(renamed[result.stored], result.shape, result.order)
