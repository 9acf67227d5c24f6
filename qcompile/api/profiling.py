"""Where a build's time goes."""

from pathlib import Path
from typing import Any

from qcompile.api.execution import Runner
from qcompile.codegen.peaks import measure_peaks
from qcompile.codegen.targets import Target


def profile(build: Path, threads: int = 1, seconds: float = 2) -> dict[str, Any]:
    """The whole time and each step's; for a layer, also its share of its arithmetic's peak."""
    runner = Runner(build, threads)
    manifest, timing = runner.manifest, runner.time(seconds, profile=True)
    target = Target(manifest["target"], manifest["architecture"], tuple(manifest["features"]))
    peaks = measure_peaks(target)
    steps = [
        {"ops": "+".join(step["ops"]), "min_ms": ms}
        for step, ms in zip(manifest["steps"], timing["step_ms"], strict=True)
    ]
    for layer in manifest["layers"]:
        step = steps[layer["step"]]
        gmacs = layer["macs"] / step["min_ms"] / 1e6
        share = gmacs * layer["plane_pairs"] / peaks[layer["kernel"]] / threads
        step |= {"name": layer["name"], "kernel": layer["kernel"], "gmacs": gmacs, "of_peak": share}
    return {
        "min_ms": timing["min_ms"],
        "median_ms": timing["median_ms"],
        "peak_gmacs": peaks,
        "steps": steps,
    }
