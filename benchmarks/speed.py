"""Times qcompile beside its peers at batch 1, after checking what each of them computes."""

import argparse
import hashlib
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import peers
from cache import Files, add_cache_option
from cases import CASES, METHODS, matching
from records import cpu_name, update_record
from timing import interleaved

import qcompile
from qcompile.api.execution import Runner
from qcompile.api.verification import verify
from qcompile.codegen.peaks import measure_peaks
from qcompile.codegen.targets import find_target

HAS_AVX512 = find_target("host").isa.has("avx512vpopcntdq")
TARGETS = {"AVX-512": "host", "AVX2": "x86"} if HAS_AVX512 else {"AVX2": "x86"}
PROFILE_SECONDS = 0.03


@dataclass(frozen=True)
class Race:
    """One case on one instruction set."""

    files: Files
    vectors: str  # a key of TARGETS
    precisions: Sequence[str]
    builds: Path

    def folder(self, precision: str) -> Path:
        return self.builds / self.vectors / self.files.case.name / precision

    @property
    def peers(self) -> list[str]:
        """ONNX Runtime cannot be held to AVX2, so it sits out where the CPU has more."""
        is_held = self.vectors == "AVX2" and find_target("host").isa.vector_bits > 256
        return [p for p in self.files.case.peers if not (is_held and p.startswith("onnxruntime"))]


def source_digest() -> str:
    """Of the compiler's and the runtime's source, so that no stale build is ever reused."""
    digest = hashlib.sha256()
    for folder, subfolders, names in os.walk(Path(qcompile.__file__).parent, followlinks=True):
        subfolders.sort()
        for name in sorted(name for name in names if name.endswith((".py", ".c", ".h"))):
            digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()[:16]


def build_and_verify(race: Race, precision: str) -> float:
    """Returns the seconds that building took. A build that has passed before is kept."""
    passed = race.folder(precision).with_name(f"{precision}.seconds")
    if not passed.exists():
        graph, start = race.files.graph(precision), time.perf_counter()
        folder = qcompile.build(graph, TARGETS[race.vectors], race.folder(precision))
        seconds = time.perf_counter() - start
        if not verify(folder, race.files.samples[:1]).passed:
            raise RuntimeError(f"{folder} disagrees with the interpreter")
        passed.write_text(str(seconds))
    return float(passed.read_text())


def checked_peer(files: Files, name: str, threads: int) -> Callable[[], object]:
    run = partial(peers.load(files.peer(name), threads), files.samples[:1])
    files.check(name, run())
    return run


def time_race(race: Race, threads: int, larq: Path | None) -> dict[str, Any]:
    x = race.files.samples[:1]
    engines = {name: checked_peer(race.files, name, threads) for name in race.peers}
    for precision in race.precisions:
        engines[precision] = partial(qcompile.runtime.load(race.folder(precision), threads), x)
    if larq and race.files.case.network == "bireal18":
        engines["larq-binary"] = peers.larq(larq, threads)
    return interleaved(engines, rounds=5, turn_seconds=0.03, threads=threads)


def describe_build(folder: Path) -> dict[str, Any]:
    """Its size, and what the cost model expected of it on one thread."""
    runner = Runner(folder)
    manifest = runner.manifest
    step_ms = runner.time(PROFILE_SECONDS, profile=True)["step_ms"]
    estimates: Counter[int] = Counter()  # layers that are fused share a step
    for layer in manifest["layers"]:
        estimates[layer["step"]] += layer["estimated_ms"]
    errors = sum(abs(estimate - step_ms[step]) for step, estimate in estimates.items())
    return {
        **{key: manifest[key] for key in ("weight_bytes", "ram_bytes", "estimated_ms")},
        "layer_error": round(errors / sum(step_ms[step] for step in estimates), 3),
    }


def process_held_to(vectors: str) -> ProcessPoolExecutor:
    """oneDNN reads its limit once, so each instruction set is timed in a process of its own."""
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2" if vectors == "AVX2" else "ALL"
    return ProcessPoolExecutor(1, get_context("spawn"))


def run_races(races: list[Race], options: argparse.Namespace) -> None:
    jobs = [(race, precision) for race in races for precision in race.precisions]
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        seconds = list(pool.map(build_and_verify, *zip(*jobs, strict=True)))
    if options.build_only:
        return
    record = print if options.no_record else update_record
    for (race, precision), spent in zip(jobs, seconds, strict=True):
        figures = describe_build(race.folder(precision)) | {"build_seconds": round(spent, 1)}
        record("builds", f"{race.vectors}/{race.files.case.name}/{precision}", figures)

    for vectors in options.vectors:
        with process_held_to(vectors) as process:
            for race in (race for race in races if race.vectors == vectors):
                for threads in options.threads:
                    times = process.submit(time_race, race, threads, options.larq).result()
                    row = f"{vectors}/{threads}/{race.files.case.name}"
                    print(row, *(f"{k} {x['min_ms']:.4g}" for k, x in times.items()), sep="  ")
                    if not options.no_record:
                        update_record("speed", row, {"times": times})
        peaks = measure_peaks(find_target(TARGETS[vectors]))
        gmacs = {kind: round(rate) for kind, rate in peaks.items()}
        record("peaks", vectors, {"gmacs": gmacs, "cpu": cpu_name()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"globs; by default all of {', '.join(CASES)}")
    parser.add_argument("--precisions", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--vectors", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--no-held-out", action="store_true", help="for use while tuning")
    parser.add_argument("--no-record", action="store_true", help="only print the figures")
    parser.add_argument("--jobs", type=int, help="builds made at once; by default one a core")
    parser.add_argument("--larq", type=Path, metavar="PYTHON", help="of an environment with Larq")
    parser.add_argument("--builds", type=Path, help="keeps builds until the compiler changes")
    parser.add_argument("--build-only", action="store_true", help="fill --builds for a later run")
    add_cache_option(parser)
    options = parser.parse_args()

    cases = [CASES[name] for name in matching(CASES, options.cases)]
    with tempfile.TemporaryDirectory() as scratch:
        builds = (options.builds or Path(scratch)) / source_digest()
        races = [
            Race(Files(options.cache, case), vectors, precisions, builds)
            for vectors in options.vectors
            for case in cases
            if (precisions := [p for p in case.precisions if p in options.precisions])
            and not (case.held_out and options.no_held_out)
        ]
        if not races:
            parser.error("no case has one of those names and one of those precisions")
        run_races(races, options)


if __name__ == "__main__":
    main()
