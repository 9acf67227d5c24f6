"""The kernels of the elementwise functions of floats, each on one vector in registers."""

from qcompile.codegen.kernels import functions
from qcompile.codegen.kernels.lanes import Lanes
from qcompile.codegen.kernels.registry import elementwise_kernel
from qcompile.codegen.tir import Expr, intrinsic, like, select
from qcompile.ir import Node, ops


@elementwise_kernel(ops.Exp)
def exponential(lanes: Lanes, op: ops.Exp, node: Node, x: Expr) -> Expr:
    return functions.exponential(lanes.k, x)


@elementwise_kernel(ops.Log)
def logarithm(lanes: Lanes, op: ops.Log, node: Node, x: Expr) -> Expr:
    return functions.logarithm(lanes.k, x)


@elementwise_kernel(ops.Erf)
def error_function(lanes: Lanes, op: ops.Erf, node: Node, x: Expr) -> Expr:
    return functions.error_function(lanes.k, x)


@elementwise_kernel(ops.Sqrt)
def square_root(lanes: Lanes, op: ops.Sqrt, node: Node, x: Expr) -> Expr:
    return intrinsic("sqrt", str(x.ty), x)


@elementwise_kernel(ops.Nearest)
def nearest(lanes: Lanes, op: ops.Nearest, node: Node, x: Expr) -> Expr:
    return functions.nearest_whole(lanes.k, x)


@elementwise_kernel(ops.Floor)
def floor(lanes: Lanes, op: ops.Floor, node: Node, x: Expr) -> Expr:
    whole = lanes.k.let(functions.nearest_whole(lanes.k, x))
    return select(whole > x, whole - like(x, 1), whole)


@elementwise_kernel(ops.Divide)
def divide(lanes: Lanes, op: ops.Divide, node: Node, a: Expr, b: Expr) -> Expr:
    return a / b


@elementwise_kernel(ops.DivideBy)
def divide_by(lanes: Lanes, op: ops.DivideBy, node: Node, x: Expr) -> Expr:
    return x / lanes.parameter(op.divisor)


@elementwise_kernel(ops.Maximum)
def maximum(lanes: Lanes, op: ops.Maximum, node: Node, a: Expr, b: Expr) -> Expr:
    """NaN in either gives NaN."""
    return select(a >= b, a, select(a < b, b, a + b))


@elementwise_kernel(ops.Select)
def choose(lanes: Lanes, op: ops.Select, node: Node, condition: Expr, yes: Expr, no: Expr) -> Expr:
    return select(intrinsic("fabs", str(condition.ty), condition) <= like(condition, 0), no, yes)
