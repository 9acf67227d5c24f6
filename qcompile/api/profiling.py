"""Where a build's time goes."""

from pathlib import Path
from typing import Any

from qcompile.api.execution import Runner
from qcompile.codegen.peaks import measure_peaks
from qcompile.codegen.targets import target_with


def profile(build: Path, threads: int = 1, seconds: float = 2) -> dict[str, Any]:
    """The whole time and each step's; for a layer, also its share of its arithmetic's peak."""
    runner = Runner(build, threads)
    manifest, timing = runner.manifest, runner.time(seconds, profile=True)
    target = target_with(manifest["architecture"], manifest["features"])
    peaks = measure_peaks(target)
    steps = [
        {"ops": "+".join(step["ops"]), "min_ms": ms}
        for step, ms in zip(manifest["steps"], timing["step_ms"], strict=True)
    ]
    for number, step in enumerate(steps):
        if not (layers := [layer for layer in manifest["layers"] if layer["step"] == number]):
            continue
        ms_at_peak = sum(x["macs"] * x["plane_pairs"] / peaks[x["kernel"]] for x in layers) / 1e6
        step |= {
            "name": ", ".join(layer["name"] for layer in layers),
            "kernel": ", ".join(dict.fromkeys(layer["kernel"] for layer in layers)),
            "gmacs": sum(layer["macs"] for layer in layers) / step["min_ms"] / 1e6,
            "of_peak": ms_at_peak / threads / step["min_ms"],
        }
    return {
        "min_ms": timing["min_ms"],
        "median_ms": timing["median_ms"],
        "peak_gmacs": peaks,
        "steps": steps,
    }
