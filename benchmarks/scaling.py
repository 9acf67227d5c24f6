"""How time and memory grow, what a build keeps resident, and what quantizers add to a step."""

import json
import re
import resource
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
from networks import built, frozen
from records import cpu_name, update_record
from timing import interleaved
from torch import nn

import qcompile
from qcompile.models import birealnet18, cnn, lenet300
from qcompile.training import Loop


def build_chain(layers: int) -> None:
    """Prints the cost of everything from the model to the build, beyond that of importing."""

    def build(count: int) -> None:
        stages = (
            m for _ in range(count) for m in (nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32))
        )
        built(frozen(nn.Sequential(*stages), torch.randn(2, 32, 8, 8), "xnor"))

    def megabytes() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    build(3)
    start, before = time.perf_counter(), megabytes()
    build(layers)
    print(json.dumps({"seconds": time.perf_counter() - start, "megabytes": megabytes() - before}))


def chains() -> dict[str, float]:
    short, long = (
        json.loads(subprocess.check_output([sys.executable, __file__, str(n)])) for n in (100, 1000)
    )
    return {f"1,000 layers over 100: build {key}": long[key] / short[key] for key in short}


def resident_megabytes(build: Path) -> float:
    with subprocess.Popen([build / "run", "--time", "2"], stdout=subprocess.DEVNULL) as program:
        time.sleep(1.5)
        status = Path(f"/proc/{program.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) / 1024


def inference() -> dict[str, float]:
    small, large = torch.randn(10, 3, 224, 224), torch.randn(1, 3, 704, 704)  # 9.9 times the pixels
    graph = frozen(birealnet18(), small, "bireal")
    start = time.perf_counter()
    build = built(graph)
    seconds = time.perf_counter() - start
    digits = torch.randn(64, 1, 28, 28)
    bireal, wide, dense = (
        qcompile.runtime.load(folder)
        for folder in (
            build,
            built(frozen(birealnet18(), large, "bireal")),
            built(frozen(lenet300(), digits, "float")),
        )
    )
    calls = {
        "one": (bireal, small[:1]),
        "batch": (bireal, small),
        "pixels": (wide, large),
        "digit": (dense, digits[:1]),
        "digits": (dense, digits),
    }
    times = interleaved({name: partial(module, x.numpy()) for name, (module, x) in calls.items()})
    ms = {name: figures["min_ms"] for name, figures in times.items()}
    return {
        "Bi-Real-18: seconds to import TVM and build": seconds,
        "Bi-Real-18: megabytes of weights": bireal.manifest["weight_bytes"] / 1e6,
        "Bi-Real-18: megabytes resident in `run`": resident_megabytes(build),
        "Bi-Real-18: time at 10 times the batch": ms["batch"] / ms["one"],
        "Bi-Real-18: time at 9.9 times the pixels": ms["pixels"] / ms["one"],
        "float 784-300-100-10: time at 64 times the batch": ms["digits"] / ms["digit"],
    }


def training_step() -> dict[str, float]:
    x = torch.randn(128, 1, 28, 28).contiguous(memory_format=torch.channels_last)
    steps = {}
    for method in ("float", "xnor"):
        net = qcompile.prepare(cnn(), x, method)
        loop = Loop(net, torch.optim.Adam(net.parameters()), steps=10**6, steps_per_epoch=10**6)
        steps[method] = partial(loop.advance, x, torch.arange(128) % 10)
    ms = interleaved(steps, rounds=20)
    return {
        "`cnn`: an `xnor` training step over a float one": ms["xnor"]["min_ms"]
        / ms["float"]["min_ms"]
    }


def main() -> None:
    for row, value in (chains() | inference() | training_step()).items():
        update_record("scaling", row, {"value": round(value, 2), "cpu": cpu_name()})
        print(f"{row}: {value:.2f}")


if __name__ == "__main__":
    build_chain(int(sys.argv[1])) if sys.argv[1:] else main()
