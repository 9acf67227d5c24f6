"""Writes the C that ties a program's kernels to the runtime, and the constants that it embeds."""

import hashlib
from collections.abc import Iterable
from math import prod

import numpy as np

from qcompile.codegen.emit.compression import compress
from qcompile.codegen.interface import PyramidLevel
from qcompile.codegen.plan.memory import ALIGNMENT
from qcompile.codegen.program import Call, Program
from qcompile.codegen.storage.operands import (
    BadInputFlag,
    Buffer,
    Operand,
    PackedWeights,
    Port,
    Table,
    Weights,
)
from qcompile.common.integers import round_up
from qcompile.ir import Array

CONSTANTS_FILE = "constants.bin"
LEAD_IN = b"qcompile"
"""Starts that file, since Clang refuses one whose first bytes look like a byte order mark."""
# At most, for the instance itself and its alignment; and for each sample's pointer and flag.
HOSTED_BOOKKEEPING_BYTES, BARE_BOOKKEEPING_BYTES, BYTES_PER_TENSOR = 2048, 144, 12


def kernel_symbol(name: str, function: int) -> str:
    return f"qc_{name}_kernel{function}"


class Driver:
    """`source` is the C, which embeds `constants` from a file beside it."""

    def __init__(self, program: Program, name: str) -> None:
        self._program, self._name = program, name
        self.constants = bytearray()
        self._alignment = ALIGNMENT if program.target.platform.is_hosted else 16
        self._places: dict[bytes, int] = {}
        self._setups: list[str] = []
        self._setup_functions: list[str] = []
        self._made_bytes = self._setup_bytes = 0
        self._calls = [*program.calls, *filter(None, [program.pixel_call])]
        steps = [self._step(number, call) for number, call in enumerate(self._calls)]
        self.source = (
            "\n".join([*self._prologue(), *self._setup_functions, *steps, *self._model()]) + "\n"
        )

    @property
    def ram_bytes(self) -> int:
        """The memory of an instance with one thread, as the runtime lays it out."""
        program = self._program
        arenas = max(program.samples_at_once * program.arena_bytes, self._setup_bytes)
        is_hosted = program.target.platform.is_hosted
        bookkeeping = HOSTED_BOOKKEEPING_BYTES if is_hosted else BARE_BOOKKEEPING_BYTES
        tensors = program.samples_at_once * (len(program.graph.inputs) + len(program.graph.outputs))
        bookkeeping += tensors * BYTES_PER_TENSOR
        return self._made_bytes + program.scratch_bytes + round_up(arenas, ALIGNMENT) + bookkeeping

    def _prologue(self) -> Iterable[str]:
        yield '#include "program.h"\n'
        yield "/* Compilers cache by the source alone, so it states what it includes:"
        yield f"   {hashlib.sha256(self.constants).hexdigest()} */"
        yield f"static const _Alignas({self._alignment}) uint8_t constants[] = {{"
        yield f'#embed "{CONSTANTS_FILE}" clang::offset({len(LEAD_IN)}) if_empty(0)\n}};\n'
        arities = {
            call.function: len(call.operands)
            for call in [*self._calls, *self._program.setups.values()]
        }
        for function, arity in arities.items():
            parameters = ", ".join(["const void *"] * arity + ["int32_t"] * 2)
            yield f"void {kernel_symbol(self._name, function)}({parameters});"

    def _function(self, name: str, call: Call, pointers: Iterable[str]) -> str:
        arguments = ", ".join([*pointers, "begin", "end"])
        return (
            f"\nstatic void {name}(QC_KERNEL_PARAMETERS) {{\n"
            f"  {kernel_symbol(self._name, call.function)}({arguments});\n}}"
        )

    def _step(self, number: int, call: Call) -> str:
        own = call.scratch[0]
        pointers = (f"scratch + {own[x]}" if x in own else self._pointer(x) for x in call.operands)
        buffers = ", ".join(map(self._buffer, call.step.writes)) or "{0}"
        function = self._function(f"step{number}", call, pointers)
        return f"{function}\nstatic const qc_buffer buffers{number}[] = {{{buffers}}};"

    def _pointer(self, operand: Operand) -> str:
        match operand:
            case Buffer():
                return f"frame->arena + {self._program.offsets[operand]}"
            case Port():
                return f"frame->{operand.side}[{operand.index}]"
            case Table():
                return self._constant(operand.data)
            case Weights():
                return self._weights(operand)
            case BadInputFlag():
                return f"frame->bad_inputs + {operand.index}"
        raise TypeError(operand)

    def _constant(self, data: bytes) -> str:
        if data not in self._places:
            alignment = self._alignment if len(data) % self._alignment == 0 else 4
            self.constants += bytes(-len(self.constants) % alignment)
            self._places[data] = len(self.constants)
            self.constants += data
        return f"(const void *)(constants + {self._places[data]})"

    def _buffer(self, buffer: Buffer) -> str:
        layout = buffer.layout
        (top, bottom), (left, right) = layout.halo
        if buffer.has_unwritten_bits:
            top, bottom = layout.rows, 0
        pixel = layout.pixel_stride * layout.itemsize
        return _initializer(
            offset=self._program.offsets[buffer],
            rows=layout.rows,
            row_bytes=layout.row_stride * layout.itemsize,
            top=top,
            bottom=bottom,
            left=left * pixel,
            right=right * pixel,
            fill=layout.encoding.zero % 256,
        )

    def _weights(self, weights: Weights) -> str:
        """Where the kernel finds them: in the constants, or else where a setup has put them."""
        compressed = None if self._program.target.isa.for_size else compress(weights.packed)
        setup = self._program.setups.get(weights)
        if not (compressed or setup):
            return self._constant(_aligned(weights.packed))
        offset, fields = self._made_bytes, {}
        self._made_bytes += round_up(weights.nbytes, ALIGNMENT)
        made = f"frame->weights + {offset}"
        if compressed:
            stream, lengths = compressed.stream, compressed.lengths
            fields["stored"] = _initializer(
                stream=self._constant(stream.data.tobytes() + bytes(3)),
                palette=self._constant(compressed.palette.tobytes()),
                lengths=0 if lengths is None else self._constant(lengths.tobytes()),
                count=compressed.count,
                element_bytes=compressed.palette.itemsize,
                bits=stream.bits,
                gap_bits=stream.gap_bits,
                common=stream.common,
            )
        if setup:
            if compressed:
                self._setup_bytes = max(self._setup_bytes, weights.packed.nbytes)
            packed = "frame->arena" if compressed else self._constant(_aligned(weights.packed))
            own: dict[Operand, str] = {weights: made, PackedWeights(weights): packed}
            pointers = (own.get(x) or self._pointer(x) for x in setup.operands)
            fields["kernel"] = f"setup{len(self._setups)}"
            self._setup_functions.append(self._function(fields["kernel"], setup, pointers))
        self._setups.append(_initializer(offset=offset, **fields))
        return made

    def _model(self) -> Iterable[str]:
        program = self._program
        graph, target = program.graph, program.target
        steps = (
            _initializer(
                kernel=f"step{n}",
                tasks=call.tasks,
                tasks_per_turn=call.tasks_per_turn,
                most_threads=call.most_threads,
                buffer_count=len(call.step.writes),
                buffers=f"buffers{n}",
            )
            for n, call in enumerate(self._calls)
        )
        yield _array("qc_step steps", steps)
        yield _array("qc_setup setups", self._setups or ["{0}"])
        yield _array("qc_tensor inputs", map(_tensor, graph.input_shapes))
        yield _array("qc_tensor outputs", map(_tensor, graph.output_shapes))
        checked = target.isa.architecture.features
        probes = {name: checked[name].probe for name in target.isa.features if name in checked}
        yield _array("qc_feature features", [*map(_feature, probes, probes.values()), "{0}"])
        classes, levels = program.interface.classes, list(map(_level, program.interface.pyramid))
        yield _array("char *const class_names", [*map(_string, classes), "NULL"])
        yield _array("qc_level levels", levels or ["{0}"])
        model = _initializer(
            version="QC_PROGRAM_VERSION",
            target=_string(target.name),
            features="features",
            input_count=len(graph.inputs),
            output_count=len(graph.outputs),
            step_count=len(program.calls),
            setup_count=len(self._setups),
            inputs="inputs",
            outputs="outputs",
            steps="steps",
            pixel_step=f"&steps[{len(program.calls)}]" if program.pixel_call else "NULL",
            fit=f"QC_{program.interface.fit.upper()}",
            centre=float(program.interface.centre).hex(),
            setups="setups",
            samples_at_once=program.samples_at_once,
            scratch_bytes=program.scratch_bytes,
            arena_bytes=program.arena_bytes,
            made_weight_bytes=self._made_bytes,
            setup_bytes=self._setup_bytes,
            class_count=len(classes),
            level_count=len(levels),
            class_names="class_names",
            levels="levels",
        )
        yield f"\nstatic const qc_model model = {model};"
        yield f"\nQC_API const qc_model *qc_get_{self._name}(void) {{ return &model; }}"


def _aligned(array: Array) -> bytes:
    """Its bytes, padded so that they are placed at the start of a cache line."""
    return array.tobytes() + bytes(-array.nbytes % ALIGNMENT)


def _feature(name: str, probe: tuple[int, ...]) -> str:
    return _initializer(name=_string(name), probe=f"{{{', '.join(map(str, probe))}}}")


def _level(level: PyramidLevel) -> str:
    sizes = level.anchor_sizes
    return _initializer(stride=int(level.stride), anchors=len(sizes), sizes=_floats(sizes.ravel()))


def _string(text: object) -> str:
    """Every byte is escaped, so no text can end the literal."""
    return '"' + "".join(f"\\{byte:03o}" for byte in str(text).encode(errors="replace")) + '"'


def _floats(values: Iterable[float]) -> str:
    return f"(const float[]){{{', '.join(float(np.float32(x)).hex() for x in values)}}}"


def _initializer(**fields: object) -> str:
    return "{" + ", ".join(f".{name} = {value}" for name, value in fields.items()) + "}"


def _array(declaration: str, items: Iterable[str]) -> str:
    return f"\nstatic const {declaration}[] = {{\n" + "".join(f"  {i},\n" for i in items) + "};"


def _tensor(shape: tuple[int, ...]) -> str:
    sizes = ", ".join(str(int(size)) for size in shape) or "0"
    return f"{{{len(shape)}, (const int[]){{{sizes}}}, {prod(shape)}}}"
