"""WebAssembly builds beside onnxruntime-web, in Node on one thread. Needs node and npm."""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from cache import Files, add_cache_option
from cases import CASES
from records import cpu_name, update_record

import qcompile
from qcompile.api.verification import verify

PEER = "onnxruntime-web@1.31.1"
PEER_MODELS = ("onnxruntime-float", "onnxruntime-int8")
# Each case, and the builds that race its peers.
RACES = {
    "resnet18-224x224": {
        "int8": "resnet18-224x224",
        "bireal": "bireal18-224x224",
        "bireal-int8": "bireal18-224x224",
    },
    "mobilenet2-224x224": {"int8": "mobilenet2-224x224"},
}


def race(case: str, cache: Path, scratch: Path) -> dict[str, Any]:
    files = Files(cache, CASES[case])
    engines = {peer: str(files.peer(peer)) for peer in PEER_MODELS}
    extra_bytes = {}
    for precision, source in RACES[case].items():
        graph = Files(cache, CASES[source]).graph(precision)
        build = qcompile.build(graph, "wasm", scratch / case / precision)
        if not verify(build, files.samples[:1]).passed:
            raise RuntimeError(f"{source} in {precision} disagrees with the interpreter")
        manifest = qcompile.runtime.read_manifest(build)
        module_bytes = manifest["flash_bytes"] + (build / "model.mjs").stat().st_size
        engines[precision] = str(build / "model.mjs")
        extra_bytes[precision] = module_bytes - manifest["weight_bytes"]

    sample = files.samples[:1]
    job = {"engines": engines, "shape": sample.shape, "input": sample.ravel().tolist()}
    printed = subprocess.check_output(
        ["node", "web_race.mjs"], cwd=scratch, input=json.dumps(job), text=True
    )
    results = json.loads(printed)
    for peer in PEER_MODELS:
        files.check(peer, np.array([results[peer]["output"]]))
    return {
        "min_ms": {k: round(v["ms"], 2) for k, v in results.items()},
        "extra_bytes": extra_bytes,
        "cpu": cpu_name(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_cache_option(parser)
    cache = parser.parse_args().cache.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(Path(__file__).with_name("web_race.mjs"), scratch)
        subprocess.run(["npm", "install", "--silent", "--prefix", scratch, PEER], check=True)
        for case in RACES:
            figures = race(case, cache, Path(scratch))
            print(case, figures, flush=True)
            update_record("web", case, figures)


if __name__ == "__main__":
    main()
