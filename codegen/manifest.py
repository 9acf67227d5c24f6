"""What a build says of itself."""

from dataclasses import asdict
from typing import Any

from qcompile.codegen.program import Program
from qcompile.codegen.steps import Step
from qcompile.ir.summary import describe_layer
from qcompile.runtime.loader import FORMAT_VERSION


def describe(program: Program, name: str, weight_bytes: int) -> dict[str, Any]:
    graph, target = program.graph, program.target
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    steps = [call.step for call in program.calls]
    return {
        "version": FORMAT_VERSION,
        "name": name,
        "target": target.name,
        "architecture": target.architecture,
        "features": target.features,
        "inputs": graph.input_shapes,
        "outputs": graph.output_shapes,
        "takes_pixels": program.pixel_call is not None,
        "metadata": dict(graph.metadata),
        "weight_bytes": weight_bytes,
        "arena_bytes": program.arena_bytes,
        "layers": [_layer(step, number) for number, step in enumerate(steps) if step.microkernel],
        "steps": [
            {
                "ops": [node.op.name for node in step.all_nodes] or ["output"],
                "writes": [
                    {"node": numbers[b.node], "layout": asdict(b.layout)}
                    for b in step.buffers_written
                ],
            }
            for step in steps
        ],
    }


def _layer(step: Step, number: int) -> dict[str, Any]:
    assert step.microkernel
    layer = describe_layer(step.head) | {
        "kernel": step.microkernel.kind,
        "inner_loop": type(step.microkernel).__name__,
        "plane_pairs": step.microkernel.passes,
        "step": number,
    }
    return layer | ({"reason": step.head.note} if step.head.note else {})
