"""Instructions, flash and RAM of builds for Cortex-M, counted under qemu-system-arm."""

import argparse
import subprocess
import tempfile
from collections.abc import Callable
from math import prod
from pathlib import Path

import architectures
import numpy as np
import torch
from arm_meter import counter_plugin
from networks import frozen, settled
from records import update_record

import qcompile
from qcompile import ir, models
from qcompile.api.emulators import launcher
from qcompile.api.verification import verify
from qcompile.codegen.targets.cortex_m import PROCESSORS


def _graph(model: torch.nn.Module, shape: tuple[int, ...], method: str) -> ir.Graph:
    x = torch.randn(4, *shape)
    return frozen(settled(model, x), x, [method])


DIGIT, PERSON, INT8 = (1, 8, 8), (3, 96, 96), "int8:layers=*"
NETWORKS: dict[str, Callable[[], ir.Graph]] = {
    "demo": lambda: _graph(models.cnn(DIGIT), DIGIT, "xnor"),
    "demo-int8": lambda: _graph(models.cnn(DIGIT), DIGIT, INT8),
    "mobilenet1": lambda: _graph(architectures.mobilenet_v1(PERSON, 0.25), PERSON, INT8),
}


def count_instructions(build: Path, x: ir.Array) -> int:
    """Of a whole run over these samples."""
    manifest = qcompile.runtime.read_manifest(build)
    x.tofile(build / "input")
    command = launcher(manifest, build / manifest["program"])(["input", "output"])
    plugin = f"{counter_plugin(build)},log=log"
    subprocess.run([*command, "-plugin", plugin], cwd=build, check=True, stdout=subprocess.DEVNULL)
    blocks = (line.split() for line in (build / "log").read_text().splitlines() if line != "mark")
    return sum(int(runs) * int(instructions) for _, runs, instructions, *_ in blocks)


def measure(graph: ir.Graph, core: str) -> dict[str, int]:
    x = np.random.default_rng(0).standard_normal((2, *graph.input_shapes[0]), np.float32)
    with tempfile.TemporaryDirectory() as scratch:
        build = qcompile.build(graph, core, Path(scratch, "build"), mean=0.5, std=0.25)
        if not verify(build, x).passed:
            raise RuntimeError(f"the build for {core} disagrees with the interpreter")
        instructions = count_instructions(build, x) - count_instructions(build, x[:1])
        manifest = qcompile.runtime.read_manifest(build)
    layers = (node for node in graph.nodes if isinstance(node.op, ir.ops.Convolution))
    return {
        "instructions": instructions,
        "macs": sum(prod(node.type.shape) * node.op.fan_in for node in layers),
        **{key: manifest[key] for key in ("weight_bytes", "flash_bytes", "ram_bytes")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--cores", nargs="+", choices=PROCESSORS, default=list(PROCESSORS))
    options = parser.parse_args()
    for network in options.networks:
        torch.manual_seed(0)
        graph = NETWORKS[network]()
        for core in options.cores:
            figures = measure(graph, core)
            print(network, core, figures, flush=True)
            update_record("microcontrollers", f"{network}/{core}", figures)


if __name__ == "__main__":
    main()
