"""A small builder for TVM's tensor IR, in which the insides of kernels are written."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from tvm import ir, tirx

from qcompile.codegen.storage.operands import Operand, Table
from qcompile.ir import Array

Expr: TypeAlias = Any
"""A TVM expression, or a Python number."""

_UNBOUNDED = (2**31 - 1,)


def dtype_of(x: Expr) -> str:
    return str(x.ty).partition("x")[0]


def lanes_of(x: Expr) -> int:
    return int(str(x.ty).partition("x")[2] or 1)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def splat(value: Expr, lanes: int, dtype: str | None = None) -> Expr:
    """`value` in every lane. A Python number needs a `dtype`."""
    scalar = tirx.const(value, dtype) if dtype else value
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)


def like(x: Expr, value: float) -> Expr:
    return splat(value, lanes_of(x), dtype_of(x))


def ramp(start: Expr, lanes: int) -> Expr:
    return start if lanes == 1 else tirx.Ramp(tirx.convert(start), 1, lanes)


def cast(x: Expr, dtype: str) -> Expr:
    if isinstance(x, int):
        return tirx.const(x, dtype)
    return x if dtype_of(x) == dtype else tirx.Cast(vector_type(dtype, lanes_of(x)), x)


def reinterpret(x: Expr, dtype: str) -> Expr:
    """The same bits as lanes of another type. A vector of booleans is one bit a lane."""
    bits = 1 if dtype_of(x) == "bool" else np.dtype(dtype_of(x)).itemsize * 8
    lanes = lanes_of(x) * bits // (np.dtype(dtype).itemsize * 8)
    return tirx.call_intrin(vector_type(dtype, lanes), "tirx.reinterpret", x)


def select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    return tirx.Select(condition, yes, no)


def minimum(a: Expr, b: Expr) -> Expr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.min(a, b)


def maximum(a: Expr, b: Expr) -> Expr:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.max(a, b)


def divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient, rounded towards zero, and the remainder. A Python `a` may not be negative."""
    return divmod(a, b) if isinstance(a, int) else (tirx.truncdiv(a, b), tirx.truncmod(a, b))


def intrinsic(name: str, result: str, *arguments: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(result, f"llvm.{name}", *arguments)


def multiply_add(a: Expr, b: Expr, c: Expr) -> Expr:
    """Fused where the CPU can."""
    return intrinsic("fmuladd", str(a.ty), a, b, c)


def wrapping_add(a: Expr, b: Expr) -> Expr:
    """A sum of int32 lanes that may overflow. With signed types, LLVM would assume it cannot."""
    return reinterpret(reinterpret(a, "uint32") + reinterpret(b, "uint32"), "int32")


def tile_start(index: Expr, size: int, total: int) -> Expr:
    """Where a tile starts. The last one overlaps its neighbour, and so never runs past the end."""
    if size == total:
        return 0
    return minimum(index * size, total - size) if total % size else index * size


def fence(x: Expr) -> Expr:
    """The same vector, which LLVM will not merge with the instructions that use it."""
    floats = x if dtype_of(x) == "float32" else reinterpret(x, "float32")
    fenced = intrinsic("arithmetic.fence", str(floats.ty), floats)
    return fenced if floats is x else reinterpret(fenced, dtype_of(x))


def popcount(x: Expr) -> Expr:
    return intrinsic("ctpop", str(x.ty), x)


def join(parts: Sequence[Expr]) -> Expr:
    lanes = sum(map(lanes_of, parts))
    return parts[0] if len(parts) == 1 else tirx.Shuffle(list(parts), list(range(lanes)))


def interleave(parts: Sequence[Expr]) -> Expr:
    """The first lane of each part, then the second of each, and so on."""
    order = np.arange(sum(map(lanes_of, parts))).reshape(len(parts), -1).T
    return tirx.Shuffle(list(parts), order.ravel().tolist())


def shuffle(vectors: Sequence[Expr], lanes: Iterable[int]) -> Expr:
    """The listed lanes, counted through all the vectors."""
    return tirx.Shuffle(list(vectors), [int(lane) for lane in lanes])


def take(vector: Expr, first: int, lanes: int) -> Expr:
    return vector if lanes == lanes_of(vector) else shuffle([vector], range(first, first + lanes))


def by_register(registers: int, function: Callable[..., Expr], *vectors: Expr) -> Expr:
    """Apply an instruction that takes single registers to vectors that fill several each."""

    def part(vector: Expr, index: int) -> Expr:
        size = lanes_of(vector) // registers
        return take(vector, index * size, size)

    return join([function(*(part(vector, i) for vector in vectors)) for i in range(registers)])


def _long(value: int) -> Expr:
    return tirx.IntImm("int64", value)


def _add_terms(index: Expr, factor: int, terms: dict[Any, int]) -> int:
    """Add `factor * index` to `terms`, a factor for each variable part; returns the constant."""
    if isinstance(index, int | np.integer | tirx.IntImm):
        return factor * int(index)
    if isinstance(index, tirx.Add | tirx.Sub):
        sign = 1 if isinstance(index, tirx.Add) else -1
        return _add_terms(index.a, factor, terms) + _add_terms(index.b, sign * factor, terms)
    if isinstance(index, tirx.Mul) and isinstance(index.b, tirx.IntImm):
        return _add_terms(index.a, factor * int(index.b), terms)
    terms[index] = terms.get(index, 0) + factor
    return 0


def is_next(a: Expr, b: Expr, distance: int) -> bool:
    """True if `b` is plainly `a + distance`."""
    terms: dict[Any, int] = {}
    return _add_terms(b, 1, terms) + _add_terms(a, -1, terms) == distance and not any(
        terms.values()
    )


class Memory:
    """An array of one type, addressed in elements."""

    def __init__(self, builder: "Builder", buffer: Any) -> None:
        self._builder, self._buffer = builder, buffer
        # Its start is kept as a sum of terms, since TVM's expressions are slow to build and walk.
        self._terms: dict[Any, int] = {}
        self._constant = 0

    def at(self, offset: Expr) -> "Memory":
        """The same array from `offset` on."""
        moved = Memory(self._builder, self._buffer)
        moved._terms = dict(self._terms)
        moved._constant = self._constant + _add_terms(offset, 1, moved._terms)
        return moved

    def load(self, index: Expr, lanes: int = 1) -> Expr:
        return tirx.BufferLoad(self._buffer, [self._place(index, lanes)])

    def store(self, index: Expr, value: Expr) -> None:
        place = self._place(index, lanes_of(value))
        self._builder.emit(tirx.BufferStore(self._buffer, value, [place]))

    def _place(self, index: Expr, lanes: int) -> Expr:
        """In 64 bits and with its constant last, so that neighbours share one address register."""
        terms = dict(self._terms)
        constant = self._constant + _add_terms(index, 1, terms)
        key = tuple((hash(part), factor) for part, factor in terms.items())
        if key not in self._builder.addresses:
            parts = (cast(part, "int64") * factor for part, factor in terms.items())
            self._builder.addresses[key] = sum(parts, _long(0)), terms
        place = self._builder.addresses[key][0] + _long(constant)
        return place if lanes == 1 else tirx.Ramp(place, _long(1), lanes)

    def address(self, index: Expr) -> Expr:
        return tirx.address_of(self.load(index))

    def prefetch(self, index: Expr) -> None:
        """Ask for a line in the second-level cache; the address need not be valid."""
        read, level_two, data = (tirx.const(n, "int32") for n in (0, 2, 1))
        address = self.address(index)
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", address, read, level_two, data)
        self._builder.emit(tirx.Evaluate(call))


class Variable:
    """A value that changes, which LLVM keeps in registers."""

    def __init__(self, builder: "Builder", initial: Expr) -> None:
        self._builder = builder
        self._cell = builder.allocate(1, str(initial.ty))
        self.value = initial

    @property
    def value(self) -> Expr:
        return tirx.BufferLoad(self._cell, [0])

    @value.setter
    def value(self, value: Expr) -> None:
        self._builder.emit(tirx.BufferStore(self._cell, value, [0]))


class Builder:
    """Collects one kernel: `void kernel(pointers..., int32 begin, int32 end)`."""

    def __init__(self) -> None:
        self.pointers: dict[Operand, Any] = {}
        self.declarations: list[Any] = []
        self.addresses: dict[object, tuple[Expr, object]] = {}  # so that each is built once
        self.task_count = self.tasks_per_turn = 0
        self._views: dict[tuple[Operand, str], Memory] = {}
        self._range = tirx.Var("begin", "int32"), tirx.Var("end", "int32")
        self._scopes: list[list[Any]] = [[]]

    def emit(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    def memory(self, operand: Operand, dtype: str) -> Memory:
        if operand not in self.pointers:
            pointer_type = ir.PointerType(ir.PrimType("uint8"), "global")
            self.pointers[operand] = tirx.Var(f"operand{len(self.pointers)}", pointer_type)
        if (operand, dtype) not in self._views:
            pointer = self.pointers[operand]
            buffer = tirx.decl_buffer(_UNBOUNDED, dtype, "view", data=pointer, layout=None)
            self.declarations.append(tirx.DeclBuffer(buffer, data=pointer))
            self._views[operand, dtype] = Memory(self, buffer)
        return self._views[operand, dtype]

    def table(self, values: Array) -> Memory:
        return self.memory(Table(values.tobytes()), values.dtype.name)

    def look_up(self, values: Sequence[int] | Array, index: Expr) -> Expr:
        """`values[index]`: by arithmetic if they are evenly spaced, or else from a table."""
        numbers = np.asarray(values)
        if len(numbers) == 1:
            return int(numbers[0])
        if not np.diff(numbers, 2).any():
            return index * int(numbers[1] - numbers[0]) + int(numbers[0])
        return self.let(cast(self.table(narrowest(numbers)).load(index), "int32"))

    def hidden(self, count: Expr) -> Expr:
        """A loop's length in a form that LLVM cannot see, so that it leaves the loop rolled."""
        is_known = isinstance(count, int) and count > 1
        return self.let(self.table(np.array([count], np.int32)).load(0)) if is_known else count

    def let(self, value: Expr) -> Expr:
        """`value`, computed once and here."""
        if isinstance(value, int):
            return value
        if lanes_of(value) > 1 or dtype_of(value) == "float32":
            # TVM substitutes a bound value into its uses, which in a chain takes exponential time.
            return self.variable(value).value
        name = tirx.Var("v", value.ty)
        self.emit(tirx.Bind(name, value))
        return name

    def allocate(self, length: int, dtype: str) -> Any:
        buffer = tirx.decl_buffer((length,), dtype, "cell", scope="local", layout=None)
        self.declarations.append(tirx.AllocBuffer(buffer))
        return buffer

    def on_stack(self, length: int, dtype: str) -> Memory:
        """A short array, for values that a loop's index picks."""
        # TVM aligns any other length as a vector, and aligning the stack takes a register.
        return Memory(self, self.allocate(length | 1, dtype))

    def variable(self, initial: Expr) -> Variable:
        return Variable(self, initial)

    @contextmanager
    def loop(self, count: Expr, start: Expr = 0, unroll: bool = False) -> Iterator[Expr]:
        if isinstance(count, int) and count == 1:
            yield start
            return
        index = tirx.Var("i", "int32")
        self._scopes.append([])
        yield index + start
        body = tirx.stmt_seq(*self._scopes.pop())
        kind = tirx.ForKind.UNROLLED if unroll else tirx.ForKind.SERIAL
        self.emit(tirx.For(index, 0, count, kind, body))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._scopes.append([])
        yield
        self.emit(tirx.IfThenElse(condition, tirx.stmt_seq(*self._scopes.pop()), None))

    @contextmanager
    def tasks(self, count: int, per_turn: int | None = None) -> Iterator[Expr]:
        """The outermost loop, whose range the runtime divides among threads.

        Samples that run together take turns of `per_turn` tasks, which share their weights.
        """
        self.task_count, self.tasks_per_turn = count, per_turn or count
        begin, end = self._range
        with self.loop(end - begin, begin) as task:
            yield task

    def finish(self) -> Any:
        body = tirx.stmt_seq(*self.declarations, *self._scopes[0])
        function = tirx.PrimFunc([*self.pointers.values(), *self._range], body)
        return function.with_attr("tirx.noalias", True)


def narrowest(integers: Array) -> Array:
    """As the smallest signed type that holds them."""
    for dtype in (np.int8, np.int16):
        if np.array_equal(integers.astype(dtype), integers):
            return integers.astype(dtype)
    return integers.astype(np.int32)
