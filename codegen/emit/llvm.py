"""Compiles kernels with TVM's LLVM back end."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import tirx

from qcompile.codegen.targets import Target


def compile_functions(functions: Sequence[Any], names: Sequence[str], target: Target) -> Any:
    """A TVM module of plain C functions, which need nothing of TVM's runtime."""
    llvm = tvm.target.Target(target.llvm)
    named = {n: f.with_attr("global_symbol", n) for n, f in zip(names, functions, strict=True)}
    lower = tvm.transform.Sequential([tirx.transform.BindTarget(llvm), tirx.transform.UnrollLoop()])
    return tvm.get_global_func("target.build.llvm")(lower(tvm.IRModule(named)), llvm)
