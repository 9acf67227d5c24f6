"""Frozen graphs and the peers' models, each made on first use and kept for later runs."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peers
from cases import METHODS, Case
from networks import frozen

from qcompile import ir
from qcompile.common.files import staged
from qcompile.ir import Array

DEFAULT_FOLDER = Path.home() / ".cache" / "qcompile" / "benchmarks"
# Relative to the network that was converted. Rounding grows quickly through random weights.
MOST_PEER_ERROR = {"float": 1e-3, "binary": 0.1, "int8": 0.5}


def add_cache_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache",
        type=Path,
        default=DEFAULT_FOLDER,
        help="keeps graphs and peers' models; empty it when a network or a quantizer changes",
    )


@dataclass(frozen=True)
class Files:
    """One case's files in the cache."""

    cache: Path
    case: Case

    @property
    def samples(self) -> Array:
        return self.case.inputs().numpy()

    def graph(self, precision: str) -> ir.Graph:
        return ir.load(self.graph_folder(precision))

    def graph_folder(self, precision: str) -> Path:
        def write(out: Path) -> None:
            ir.save(frozen(self.case.model(), self.case.inputs(), METHODS[precision]), out)

        return self.kept(precision, write)

    def peer(self, name: str) -> Path:
        """The file that `peers.load` takes."""
        file = "model.onnx" if name.startswith("onnxruntime") else "model.xml"

        def write(folder: Path) -> None:
            folder.mkdir()
            self._convert(name, folder / file)

        return self.kept(name, write) / file

    def check(self, peer: str, output: Array) -> None:
        """Compare a peer's output for the first sample with its source network's."""
        kind = peer.partition("-")[2]

        def write(out: Path) -> None:
            x = self.case.inputs()[:1]
            y = self.graph("bireal")(x.numpy()) if kind == "binary" else self.case.model()(x).data
            np.save(out, y)

        expected = np.load(self.kept("bireal.npy" if kind == "binary" else "float.npy", write))
        error = np.linalg.norm(output - expected) / np.linalg.norm(expected)
        if not error <= MOST_PEER_ERROR[kind]:
            raise RuntimeError(f"{self.case.name} in {peer} is off by {error:.3f}")

    def kept(self, name: str, write: Callable[[Path], None]) -> Path:
        path = self.cache / self.case.name / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with staged(path) as draft:
                write(draft)
        return path

    def _convert(self, peer: str, out: Path) -> None:
        match peer:
            case "onnxruntime-float":
                peers.write_onnx(self.case.model(), self.samples, out)
            case "onnxruntime-int8":
                peers.write_onnx_int8(self.peer("onnxruntime-float"), self.samples, out)
            case "openvino-int8":
                peers.write_openvino_int8(self.peer("onnxruntime-float"), self.samples, out)
            case "openvino-binary":
                peers.write_openvino_binary(self.graph("bireal"), out)
            case _:
                raise ValueError(f"no peer is called {peer}")
