"""Writes the C that ties a program's kernels to the runtime, and the constants that it embeds."""

import hashlib
from collections.abc import Iterable
from math import prod

import numpy as np

from qcompile.codegen.interface import PyramidLevel
from qcompile.codegen.layout import round_up
from qcompile.codegen.memory import ALIGNMENT
from qcompile.codegen.operands import Buffer, Operand, Port, Table, Weights
from qcompile.codegen.program import Call, Program
from qcompile.ir import Codebook

CONSTANTS_FILE = "constants.bin"


def kernel_symbol(name: str, function: int) -> str:
    return f"qc_{name}_kernel{function}"


class Driver:
    """`source` includes the file of `constants`."""

    def __init__(self, program: Program, name: str) -> None:
        self._program, self._name = program, name
        self.constants = bytearray()
        self._places: dict[bytes, int] = {}
        self._layers: list[str] = []
        self._unpacked_bytes = 0
        self._calls = [*program.calls, *filter(None, [program.pixel_call])]
        steps = [self._step(number, call) for number, call in enumerate(self._calls)]
        self.source = "\n".join([*self._prologue(), *steps, *self._model()]) + "\n"

    def _prologue(self) -> Iterable[str]:
        symbol = f"qc_{self._name}_constants"
        yield '#include "program.h"\n'
        yield "/* Compilers cache by the source alone, so it states what it includes:"
        yield f"   {hashlib.sha256(self.constants).hexdigest()} */"
        yield f'__asm__(".pushsection .rodata\\n.balign {ALIGNMENT}\\n{symbol}:\\n"'
        yield f'        ".incbin \\"{CONSTANTS_FILE}\\"\\n.popsection");'
        yield f'extern const uint8_t constants[] __asm__("{symbol}")'
        yield '    __attribute__((visibility("hidden")));\n'
        arities = {call.function: len(call.operands) for call in self._calls}
        for function, arity in arities.items():
            parameters = ", ".join(["const void *"] * arity + ["int32_t"] * 2)
            yield f"void {kernel_symbol(self._name, function)}({parameters});"

    def _step(self, number: int, call: Call) -> str:
        own = call.scratch[0]
        pointers = (f"scratch + {own[x]}" if x in own else self._pointer(x) for x in call.operands)
        arguments = ", ".join([*pointers, "begin", "end"])
        buffers = ", ".join(map(self._buffer, call.step.buffers_written)) or "{0}"
        return (
            f"\nstatic void step{number}(QC_KERNEL_PARAMETERS) {{\n"
            f"  {kernel_symbol(self._name, call.function)}({arguments});\n}}\n"
            f"static const qc_buffer buffers{number}[] = {{{buffers}}};"
        )

    def _pointer(self, operand: Operand) -> str:
        match operand:
            case Buffer():
                return f"frame->arena + {self._program.offsets[operand]}"
            case Port():
                return f"frame->{operand.side}[{operand.index}]"
            case Table():
                return self._constant(operand.data)
            case Weights():
                return f"frame->weights + {self._layer(operand)}"
        raise TypeError(operand)

    def _constant(self, data: bytes) -> str:
        if data not in self._places:
            alignment = ALIGNMENT if len(data) % ALIGNMENT == 0 else 4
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

    def _layer(self, weights: Weights) -> int:
        """Describe the weights to the runtime, and return where they will be once unpacked."""
        stored, table, starts, mix = weights.stored, weights.table, weights.starts, weights.mix
        if isinstance(stored, Codebook):
            stream = stored.stream
            data = stream.data.tobytes() + bytes(3)
            coding = {"bits": stream.bits, "gap_bits": stream.gap_bits, "common": stream.common}
        else:
            data, coding = stored.astype(np.float32).tobytes(), {}
        offset = self._unpacked_bytes
        self._unpacked_bytes += round_up(weights.unpacked_bytes, ALIGNMENT)
        layer = _initializer(
            stored=self._constant(data),
            table=0 if table is None else self._constant(table.astype(np.int16).tobytes()),
            starts=0 if starts is None else self._constant(starts.astype(np.int32).tobytes()),
            mix=0 if mix is None else self._constant(mix.astype(np.float32).tobytes()),
            offset=offset,
            form=f"QC_{weights.form.upper()}",
            **coding,
            table_stride=table.shape[1] if table is not None and len(table) > 1 else 0,
            outputs=stored.shape[0],
            outputs_per_group=stored.shape[0] // weights.groups,
            taps=weights.taps,
            rows=stored.shape[1],
            stored_columns=stored.shape[2],
            inputs=stored.shape[3],
            width=weights.width,
            unit=weights.unit,
            steps=weights.steps,
            planes=weights.planes,
            listed_step_bytes=weights.step_bytes if weights.listed else 0,
        )
        self._layers.append(layer)
        return offset

    def _model(self) -> Iterable[str]:
        program = self._program
        graph, target = program.graph, program.target
        steps = (
            _initializer(
                kernel=f"step{n}",
                tasks=call.tasks,
                tasks_per_turn=call.tasks_per_turn,
                most_threads=call.most_threads,
                buffer_count=len(call.step.buffers_written),
                buffers=f"buffers{n}",
            )
            for n, call in enumerate(self._calls)
        )
        yield _array("qc_step steps", steps)
        yield _array("qc_layer layers", self._layers or ["{0}"])
        yield _array("qc_tensor inputs", map(_tensor, graph.input_shapes))
        yield _array("qc_tensor outputs", map(_tensor, graph.output_shapes))
        yield _array("char *const features", [*map(_string, target.features), "NULL"])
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
            layer_count=len(self._layers),
            inputs="inputs",
            outputs="outputs",
            steps="steps",
            pixel_step=f"&steps[{len(program.calls)}]" if program.pixel_call else "NULL",
            layers="layers",
            samples_at_once=program.samples_at_once,
            scratch_bytes=program.scratch_bytes,
            arena_bytes=program.arena_bytes,
            unpacked_bytes=self._unpacked_bytes,
            class_count=len(classes),
            level_count=len(levels),
            class_names="class_names",
            levels="levels",
        )
        yield f"\nstatic const qc_model model = {model};"
        yield f"\nQC_API const qc_model *qc_get_{self._name}(void) {{ return &model; }}"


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
