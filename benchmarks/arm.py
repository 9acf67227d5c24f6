"""Estimates the cycles of whole networks on ARM cores, beside LiteRT and ONNX Runtime.

No board is involved: QEMU counts each engine's instructions, and llvm-mca weighs them. It needs
Debian's qemu-user and llvm-19, and on first use downloads an AArch64 Python and the peers.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import litert
import numpy as np
import peers
from arm_meter import Block, disassemble, estimate_cycles, instructions, trace
from cache import Files, add_cache_option
from cases import ARM_PEERS, CASES, matching
from records import update_record

import qcompile
from qcompile.api.verification import verify

HERE = Path(__file__).parent
ENGINES = {
    "resnet18-224x224": (*ARM_PEERS, "int8", "w4a4"),
    "mobilenet2-224x224": (*ARM_PEERS, "int8", "w4a4"),
    "bireal18-224x224": ("bireal", "bireal-int8"),
    "resnet18-160x192-w0.75": (*ARM_PEERS, "int8", "w4a4"),
    "mobilenet2-160x160-w1.4": (*ARM_PEERS, "int8", "w4a4"),
}


@dataclass(frozen=True)
class Core:
    target: str
    qemu_cpu: str
    llvm_cpu: str
    part: int | None = None  # its number in /proc/cpuinfo; without one, the peers do not run
    features: str = ""  # what that file lists beyond ARMv8.0

    @property
    def cpuinfo(self) -> str:
        return (
            f"processor\t: 0\nFeatures\t: fp asimd crc32 cpuid {self.features}\n"
            "CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n"
            f"CPU part\t: {self.part:#x}\nCPU revision\t: 3\n\n"
        )


ARMV8_2 = "atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
CORES = {
    "A53": Core("arm", "cortex-a53", "cortex-a53", 0xD03),
    "A72": Core("arm", "cortex-a72", "cortex-a72", 0xD08),
    # LLVM 19 schedules cortex-a76 as a Cortex-A57; Neoverse N1 is the A76's own pipeline.
    "A76": Core("arm-dotprod", "cortex-a76", "neoverse-n1", 0xD0B, ARMV8_2),
    # LLVM's models of later cores overcharge loads that advance a pointer, on which the peers rely.
    "V1": Core("arm-i8mm", "max", "neoverse-v1"),
}


def aarch64_system(cache: Path) -> Path:
    system = cache.resolve() / "aarch64"
    if not (system / "site").exists():
        environment = os.environ | {"PYTHON": sys.executable}
        subprocess.run([HERE / "arm_setup.sh", system], env=environment, check=True)
    return system


def trace_ours(files: Files, precision: str, target: str, check: bool) -> Counter[Block]:
    """A run over one image, less a run over none."""
    sysroot, image = aarch64_system(files.cache) / "sysroot", files.samples[:1]
    with tempfile.TemporaryDirectory() as scratch:
        build = qcompile.build(files.graph(precision), target, Path(scratch, "build"))
        if check and not verify(build, image).passed:
            raise RuntimeError(f"{files.case.name}, {precision} disagrees with the interpreter")
        runs = []
        for batch in (image, image[:0]):
            batch.tofile(build / "input")
            runs += trace([build / "run", build / "input", build / "output"], "max", sysroot)
    return runs[0] - runs[1]


def peer_model(files: Files, peer: str) -> Path:
    source = files.peer("onnxruntime-float")
    if peer == "onnxruntime-int8":
        write = partial(peers.write_onnx_int8, source, files.samples, for_arm=True)
        return files.kept("arm-int8.onnx", write)
    schema = aarch64_system(files.cache) / "site" / "ai_edge_litert" / "schema_py_generated.py"
    return files.kept("int8.tflite", partial(litert.write_int8, source, files.samples, schema))


def trace_peer(files: Files, peer: str, core: Core) -> Counter[Block]:
    system = aarch64_system(files.cache)
    with tempfile.TemporaryDirectory() as scratch:
        # The peers choose kernels by /proc/cpuinfo, and QEMU shows the sysroot's if it has one.
        sysroot, x, y = (Path(scratch, name) for name in ("sysroot", "x.npy", "y.npy"))
        (sysroot / "proc").mkdir(parents=True)
        (sysroot / "proc" / "cpuinfo").write_text(core.cpuinfo)
        for libraries in ("lib", "usr"):
            (sysroot / libraries).symlink_to(system / "sysroot" / libraries)
        np.save(x, files.samples[:1])
        environment = {
            "PYTHONHOME": str(system / "sysroot" / "usr"),
            "PYTHONPATH": str(system / "site"),
            "PYTHONHASHSEED": "0",
            "OPENBLAS_NUM_THREADS": "1",
            "OPENBLAS_CORETYPE": "ARMV8",
        }
        python = system / "sysroot" / "usr" / "bin" / "python3.11"
        command = [python, "-P", HERE / "arm_peer.py", peer_model(files, peer), x, y]
        *_, inference, _ = trace(command, core.qemu_cpu, sysroot, environment)
        files.check(peer, np.load(y))
    return inference


def show_hottest(runs: Counter[Block], cycles: dict[Block, float], count: int) -> None:
    hottest = sorted(cycles, key=cycles.__getitem__, reverse=True)[:count]
    for block, lines in zip(hottest, disassemble(hottest), strict=True):
        mix = Counter(line.split()[0] for line in lines).most_common(8)
        print(
            f"  {cycles[block] / 1e6:6.2f} M in {block.symbol}: {len(lines)} instructions in "
            f"{cycles[block] / runs[block]:.1f} cycles;",
            *(f"{times} {name}" for name, times in mix),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"globs; by default all of {', '.join(ENGINES)}")
    parser.add_argument("--engines", nargs="+", help="globs of peers and of our precisions")
    parser.add_argument("--cores", nargs="+", choices=CORES, default=list(CORES))
    parser.add_argument("--hottest", type=int, default=0, help="how many basic blocks to describe")
    parser.add_argument("--no-record", action="store_true", help="neither verify nor record")
    add_cache_option(parser)
    options = parser.parse_args()

    for case in matching(ENGINES, options.cases):
        files = Files(options.cache, CASES[case])
        for engine in matching(ENGINES[case], options.engines):
            by_target: dict[str, Counter[Block]] = {}
            for name in options.cores:
                core = CORES[name]
                if engine in ARM_PEERS and not core.part:
                    continue
                if engine in ARM_PEERS:
                    by_target[core.target] = trace_peer(files, engine, core)
                elif core.target not in by_target:
                    check = not options.no_record
                    by_target[core.target] = trace_ours(files, engine, core.target, check)
                runs = by_target[core.target]
                cycles = estimate_cycles(runs, core.llvm_cpu)
                total = round(sum(cycles.values()))
                print(
                    f"{case} {engine} {name}: {instructions(runs) / 1e6:.1f} M instructions, "
                    f"an estimated {total / 1e6:.1f} M cycles",
                    flush=True,
                )
                show_hottest(runs, cycles, options.hottest)
                if not options.no_record:
                    update_record("arm", f"{case}/{engine}", {name: total})


if __name__ == "__main__":
    main()
