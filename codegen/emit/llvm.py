"""Compiles kernels with TVM's LLVM back end."""

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from qcompile.codegen.targets import Target
from qcompile.codegen.tir import Expr, cast, dtype_of, fence, lanes_of


def compile_functions(functions: Sequence[Any], names: Sequence[str], target: Target) -> Any:
    """A TVM module of plain C functions, which need nothing of TVM's runtime."""
    if target.isa.has("mve.fp"):
        functions = [tvm_ffi.structural_map(f, (tirx.Cast, _fenced)) for f in functions]
    llvm = tvm.target.Target(target.llvm)
    named = {n: f.with_attr("global_symbol", n) for n, f in zip(names, functions, strict=True)}
    lower = tvm.transform.Sequential([tirx.transform.BindTarget(llvm), tirx.transform.UnrollLoop()])
    return tvm.get_global_func("target.build.llvm")(lower(tvm.IRModule(named)), llvm)


def _fenced(conversion: Expr) -> Expr:
    """For Helium, LLVM merges a conversion with a product by a power of two, and miscounts it."""
    source, result = conversion.value, dtype_of(conversion)
    if lanes_of(source) == 1 or "float32" not in (dtype_of(source), result):
        return conversion
    return fence(conversion) if result == "float32" else cast(fence(source), result)
