"""The element types of tensors that depend on the input.

The IR holds them all as float32, so an op on integers is refused if floats would differ.
"""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from qcompile.frontend.onnx.call import Call
from qcompile.frontend.torch.value import supported

FLOAT, BOOL, INDEX = np.dtype(np.float32), np.dtype(bool), np.dtype(np.int64)
_RESULTS = {
    **dict.fromkeys(["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"], BOOL),
    "IsNaN": BOOL,
    **dict.fromkeys(["ArgMax", "ArgMin"], INDEX),
    **dict.fromkeys(["ConvInteger", "MatMulInteger"], np.dtype(np.int32)),
    "DequantizeLinear": FLOAT,
}
_TRUNCATING = {"Div", "Pow", "ReduceMean", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "Erf"}
_WRAPPING = {"Add", "Sub", "Mul", "Neg", "Abs"}


def dtype_of(element_type: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))


def is_held_in_floats(element_type: int) -> bool:
    """True for the types of NumPy that are real numbers."""
    names = "FLOAT FLOAT16 DOUBLE BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
    return element_type in map(TensorProto.DataType.Value, names.split())


def result_dtype(call: Call, output: int) -> np.dtype[Any]:
    match call.kind:
        case "Cast":
            return dtype_of(call.get("to"))
        case "CastLike" | "Where":
            return call.input_dtype(1)
        case "TopK" if output:
            return INDEX
        case "QuantizeLinear" if call.get("output_dtype"):
            return dtype_of(call.get("output_dtype"))
        case "QuantizeLinear":
            return call.input_dtype(2) if any(call.proto.input[2:]) else np.dtype(np.uint8)
        case "QLinearConv" | "QLinearMatMul":
            return call.input_dtype(7)
        case "QLinearConcat":
            return call.input_dtype(1)
        case "QGemm":
            return call.input_dtype(8) if any(call.proto.input[8:]) else FLOAT
    return _RESULTS[call.kind] if call.kind in _RESULTS else call.input_dtype()


def check_integer_arithmetic(call: Call) -> None:
    if call.kind in _TRUNCATING | _WRAPPING and (dtype := call.input_dtype()).kind in "iu":
        may_wrap = dtype.kind == "u" or dtype.itemsize < 4
        supported(call.kind in _WRAPPING and not may_wrap, f"{call.kind} of {dtype} tensors")
