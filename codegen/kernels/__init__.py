"""The kernels of all ops. A file here registers its own with the decorators of `registry`."""

from qcompile.codegen.kernels.epilogue import finish
from qcompile.codegen.kernels.lanes import Lanes
from qcompile.codegen.kernels.registry import (
    elementwise_kernel,
    row_kernel,
    tensor_kernel,
    tiled_kernel,
)
from qcompile.common.plugins import import_modules_of

__all__ = ["Lanes", "elementwise_kernel", "finish", "row_kernel", "tensor_kernel", "tiled_kernel"]

import_modules_of(__name__)
