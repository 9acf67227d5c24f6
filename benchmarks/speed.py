"""Times qcompile beside its peers at batch 1, after checking what each of them computes."""

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import peers
import torch
from networks import SCRATCH, built, frozen, settled
from records import cpu_name, update_record
from timing import interleaved

import qcompile
from qcompile.api.verification import verify
from qcompile.codegen.peaks import measure_peaks
from qcompile.codegen.targets import find_target
from qcompile.ir import Array
from qcompile.models import birealnet18, lenet300, resnet18

HAS_AVX512 = find_target("host").has("avx512vpopcntdq")
# Threads, and our target. oneDNN reads its limit once, so each has a process of its own.
SETTINGS = {
    f"{vectors}, {label}": (threads, target)
    for vectors, target in (("AVX-512", "host"), ("AVX2", "x86"))
    for threads, label in ((1, "1 thread"), (2, "2 threads"))
    if HAS_AVX512 or target == "x86"
}
EXACT, QUANTIZED = 1e-3, 0.1  # the relative errors that a peer may have


def measure(setting: str, larq: Path | None) -> None:
    threads, target = SETTINGS[setting]
    torch.manual_seed(0)
    images, digits = torch.randn(8, 3, 224, 224), torch.randn(8, 1, 28, 28)
    image, digit = images[:1].numpy(), digits[:1].numpy()
    engines = {}

    def enter(name: str, engine: peers.Engine, x: Array, expected: Array, most: float) -> None:
        error = np.linalg.norm(engine(x) - expected) / np.linalg.norm(expected)
        if not error <= most:
            sys.exit(f"{name} is off by {error:.3f}")
        engines[name] = partial(engine, x)

    def enter_ours(name: str, graph: qcompile.ir.Graph, x: Array) -> None:
        folder = built(graph, target)
        if not verify(folder, x).passed:
            sys.exit(f"{name} disagrees with the interpreter")
        engines[f"{name}/qcompile"] = partial(qcompile.runtime.load(folder, threads), x)

    model = birealnet18()
    for unit in model.units:  # or one sign that rounds the other way would flip all that follow
        torch.nn.init.constant_(unit.bn.weight, 0.1)
    bireal = frozen(model, images, "bireal")
    enter_ours("Bi-Real-18", bireal, image)
    enter(
        "Bi-Real-18/OpenVINO",
        peers.openvino_binary(bireal, threads),
        image,
        bireal(image),
        QUANTIZED,
    )
    if larq:
        engines["Bi-Real-18/Larq"] = peers.larq(larq, threads)
    outer = ["bireal", "int8:layers=@outer"]
    enter_ours("Bi-Real-18, int8 outer layers", frozen(model, images, outer), image)

    resnet = settled(resnet18(), images)
    file, logits = (
        peers.to_onnx(resnet, image, Path(SCRATCH.name, "r.onnx")),
        resnet(images[:1]).detach().numpy(),
    )
    enter_ours("ResNet-18, w1a2", frozen(resnet, images, ["dorefa:w=1,a=2", outer[1]]), image)
    enter_ours("ResNet-18, int8", frozen(resnet, images, "int8:layers=*"), image)
    engine = peers.openvino_int8(file, images.numpy(), threads)
    enter("ResNet-18, int8/OpenVINO", engine, image, logits, QUANTIZED)
    enter_ours("ResNet-18, float", frozen(resnet, images, "float"), image)
    perceptron = settled(lenet300(), digits)
    enter_ours("784-300-100-10, binary", frozen(perceptron, digits, "bnn", skip=()), digit)
    if (
        target == "host" or find_target("host").vector_bits == 256
    ):  # ONNX Runtime cannot be held to AVX2
        engine = peers.onnx_runtime_int8(file, images.numpy(), threads)
        enter("ResNet-18, int8/ONNX Runtime", engine, image, logits, QUANTIZED)
        enter(
            "ResNet-18, float/ONNX Runtime", peers.onnx_runtime(file, threads), image, logits, EXACT
        )
        engine = peers.onnx_runtime(peers.to_onnx(perceptron, digit, file.with_stem("p")), threads)
        expected = perceptron(digits[:1]).detach().numpy()
        enter("784-300-100-10, float/ONNX Runtime", engine, digit, expected, EXACT)

    times = interleaved(engines)
    peaks = {kind: round(gmacs) for kind, gmacs in measure_peaks(find_target(target)).items()}
    update_record("speed", setting, {"times": times, "peaks": peaks, "cpu": cpu_name()})
    for name, figures in times.items():
        print(f"{setting:18} {name:42} {figures['min_ms']:9.4f} {figures['median_ms']:9.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--larq", type=Path, metavar="PYTHON", help="of an environment with Larq")
    parser.add_argument("--setting", choices=SETTINGS, help="by default each in turn")
    options = parser.parse_args()
    if options.setting and ("AVX2" in options.setting) == ("ONEDNN_MAX_CPU_ISA" in os.environ):
        measure(options.setting, options.larq)
        return
    for setting in [options.setting] if options.setting else SETTINGS:
        environment = {k: v for k, v in os.environ.items() if k != "ONEDNN_MAX_CPU_ISA"}
        environment |= {"ONEDNN_MAX_CPU_ISA": "AVX2"} if "AVX2" in setting else {}
        command = [sys.executable, *sys.argv, "--setting", setting]
        subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
