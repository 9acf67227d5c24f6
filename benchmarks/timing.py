"""Times several engines in turns, so that a busy moment slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

REST_SECONDS = 0.03  # for the last engine's threads to stop spinning


def interleaved(
    engines: Mapping[str, Callable[[], object]],
    rounds: int = 12,
    turn_seconds: float = 0.1,
    threads: int = 1,
) -> dict[str, dict[str, float]]:
    times: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, run in engines.items():
            time.sleep(REST_SECONDS if threads > 1 else 0)
            run()
            deadline = time.perf_counter() + turn_seconds
            while (start := time.perf_counter()) < deadline:
                run()
                times[name].append(1e3 * (time.perf_counter() - start))
    return {
        name: {"min_ms": round(min(ms), 5), "median_ms": round(statistics.median(ms), 5)}
        for name, ms in times.items()
    }
