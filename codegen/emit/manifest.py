"""What a build says of itself."""

from dataclasses import asdict
from typing import Any

from qcompile.codegen.emit.driver import Driver
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.planning import estimated_ms
from qcompile.codegen.program import Program
from qcompile.ir.summary import describe_layer
from qcompile.runtime.loader import FORMAT_VERSION


def describe(program: Program, driver: Driver, name: str) -> dict[str, Any]:
    graph, isa = program.graph, program.target.isa
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    steps = [call.step for call in program.calls]
    return {
        "version": FORMAT_VERSION,
        "name": name,
        "target": isa.name,
        "architecture": isa.architecture.name,
        "features": isa.features,
        "inputs": graph.input_shapes,
        "outputs": graph.output_shapes,
        "takes_pixels": program.pixel_call is not None,
        "metadata": dict(graph.metadata),
        "weight_bytes": len(driver.constants),
        "arena_bytes": program.arena_bytes,
        "ram_bytes": driver.ram_bytes,
        "estimated_ms": round(estimated_ms([link for step in steps for link in step.chain]), 6),
        "layers": [
            _layer(link, number)
            for number, step in enumerate(steps)
            for link in step.chain
            if link.choice
        ],
        "steps": [
            {
                "ops": [node.op.name for link in step.chain for node in link.nodes] or ["output"],
                "writes": [
                    {"node": numbers[b.node], "layout": asdict(b.layout)} for b in step.writes
                ],
            }
            for step in steps
        ],
    }


def _layer(step: Step, number: int) -> dict[str, Any]:
    assert step.choice
    kernel = step.choice.kernel
    layer = describe_layer(step.head) | {
        "kernel": kernel.arithmetic,
        "inner_loop": kernel.name,
        "tile": asdict(step.choice.tile),
        "plane_pairs": kernel.plane_pairs,
        "estimated_ms": round(estimated_ms([step]), 6),
        "step": number,
    }
    return layer | ({"reason": step.head.note} if step.head.note else {})
