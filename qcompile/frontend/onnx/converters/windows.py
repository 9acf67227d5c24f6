"""The geometry of convolutions and pools, from a node's attributes."""

from dataclasses import replace

from qcompile.frontend.onnx.call import Call
from qcompile.frontend.onnx.tensors import Operand
from qcompile.frontend.torch.geometry import per_axis
from qcompile.frontend.torch.value import supported
from qcompile.ir import Window


def stated_window(call: Call, x: Operand, kernel: tuple[int, ...]) -> Window:
    """With the padding in `pads`, whatever `auto_pad` says."""
    dimensions = len(kernel)
    supported(
        dimensions in (1, 2) and len(x.shape) == dimensions + 1,
        f"a window of {dimensions} dimensions on a tensor of {len(x.shape) + 1}",
    )
    size, stride, dilation = (
        per_axis(v, dimensions) for v in (kernel, call.get("strides", 1), call.get("dilations", 1))
    )
    is_stated = call.get("auto_pad", "NOTSET") == "NOTSET" and call.get("pads")
    pads = call.get("pads") if is_stated else [0] * 2 * dimensions
    before, after = (
        per_axis(side, dimensions, 0) for side in (pads[:dimensions], pads[dimensions:])
    )
    return Window(size, stride, ((before[0], after[0]), (before[1], after[1])), dilation)


def sliding_window(call: Call, x: Operand, kernel: tuple[int, ...]) -> Window:
    window, mode = stated_window(call, x, kernel), call.get("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return window
    totals = [
        max(0, (length - 1) // window.stride[a] * window.stride[a] + window.extent(a) - length)
        for a, length in enumerate(per_axis(x.shape[1:], len(kernel)))
    ]
    return with_total_padding(window, totals, more_before=mode == "SAME_LOWER")


def with_total_padding(window: Window, totals: list[int], more_before: bool) -> Window:
    """Halves each axis's padding. An odd pixel goes before or after."""
    rows, columns = (
        ((total + more_before) // 2, (total + (not more_before)) // 2) for total in totals
    )
    return replace(window, padding=(rows, columns))
