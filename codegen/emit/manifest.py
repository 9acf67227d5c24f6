"""What a build says of itself."""

from dataclasses import asdict
from typing import Any

from qcompile.codegen.emit.driver import Driver
from qcompile.codegen.emit.packages import Package
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.planning import estimated_ms
from qcompile.codegen.program import Program
from qcompile.codegen.targets import Target
from qcompile.ir import F32, Graph, ops
from qcompile.ir.summary import describe_layer
from qcompile.runtime.loader import FORMAT_VERSION


def describe_target(target: Target) -> dict[str, Any]:
    isa = target.isa
    return {
        "target": isa.name,
        "architecture": isa.architecture.name,
        "cpu": target.llvm["mcpu"],
        "features": isa.features,
        "os": target.platform.name,
        "optimize": "size" if isa.for_size else "speed",
        "float_abi": isa.float_abi,
    }


def describe(program: Program, driver: Driver, package: Package, name: str) -> dict[str, Any]:
    graph, isa = program.graph, program.target.isa
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    steps = [call.step for call in program.calls]
    return {
        "version": FORMAT_VERSION,
        "name": name,
        **describe_target(program.target),
        "library": package.library,
        "program": package.program,
        "inputs": graph.input_shapes,
        "outputs": graph.output_shapes,
        "takes_pixels": program.pixel_call is not None,
        "metadata": dict(graph.metadata),
        "weight_bytes": len(driver.constants),
        "arena_bytes": program.arena_bytes,
        "flash_bytes": package.flash_bytes,
        "ram_bytes": driver.ram_bytes + package.extra_ram_bytes,
        "estimated_ms": round(estimated_ms([link for step in steps for link in step.chain]), 6),
        "software_floats": [] if isa.has_fpu else _float_ops(graph),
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
                **({"reason": step.head.note} if step.head.note and not step.choice else {}),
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


def _float_ops(graph: Graph) -> list[str]:
    """The layers and ops that work on floats, apart from the conversions at the graph's ends."""
    users, at_ends = graph.users(), set(graph.inputs)
    for node in graph.nodes:
        if isinstance(node.op, ops.Affine | ops.Reshape) and node.input in at_ends:
            at_ends.add(node)
    at_ends |= {n for n in graph.outputs if isinstance(n.op, ops.Affine) and not users[n]}
    inner = (node for node in graph.nodes if node.type.element == F32 and node not in at_ends)
    return list(dict.fromkeys(n.name if isinstance(n.op, ops.Conv) else n.op.name for n in inner))
