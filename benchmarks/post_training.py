"""Accuracy, size and time of `qcompile quantize`, beside ONNX Runtime's and NNCF's int8.

PHOTOS holds one photo of each ImageNet class, in folders whose order is the classes'. Every tenth
photo calibrates, without its label, and the rest are scored. Whatever is made is kept in the
cache, so timm is needed only once for each model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import peers
from cache import add_cache_option
from records import cpu_name, update_record
from timing import interleaved

import qcompile
from qcompile.api.runs import Run
from qcompile.common.files import staged
from qcompile.data import Preprocess
from qcompile.data.images import read_image
from qcompile.data.listing import list_images
from qcompile.ir import Array

RECORD = "post-training"
CALIBRATING_EVERY = 10
PEERS = {"ONNX Runtime int8": "onnxruntime-int8.onnx", "NNCF int8": "openvino-int8.xml"}
UNIFORM, SEARCH = ("--bits 8/8", "--bits 4/8"), "--max-drop 1"
SETTINGS = {
    "resnet18.a1_in1k": (*UNIFORM, "--bits 4/4 --effort thorough", SEARCH),
    "resnet50.a1_in1k": UNIFORM,
    "mobilenetv2_100.ra_in1k": (*UNIFORM, SEARCH),
    "mobilenetv3_small_100.lamb_in1k": (UNIFORM[0], SEARCH),
    "deit_tiny_patch16_224.fb_in1k": UNIFORM,
    "convnext_atto.d2_in1k": UNIFORM,
}


class Model:
    """One timm model's files in the cache."""

    def __init__(self, name: str, cache: Path, photos: Path) -> None:
        self.name, self.folder, self.photos = name, cache / RECORD / name, list_images(photos)
        numbers = np.arange(len(self.photos))
        self.calibrating = numbers[numbers % CALIBRATING_EVERY == 0]
        self.labels = numbers[numbers % CALIBRATING_EVERY != 0]

    def kept(self, name: str, write: Callable[[Path], object]) -> Path:
        if not (path := self.folder / name).exists():
            with staged(path) as draft:
                write(draft)
        return path

    @cached_property
    def source(self) -> Path:
        def write(folder: Path) -> None:
            import timm

            model = timm.create_model(self.name, pretrained=True).eval()
            folder.mkdir()
            (folder / "config.json").write_text(json.dumps(model.pretrained_cfg))
            example = np.zeros((1, *model.pretrained_cfg["input_size"]), np.float32)
            peers.write_onnx(model, example, folder / "model.onnx")

        return self.kept("float", write) / "model.onnx"

    def inputs(self, numbers: Array) -> Iterator[Array]:
        config = json.loads(self.source.with_name("config.json").read_text())

        def write(out: Path) -> None:
            shape, centre = tuple(config["input_size"]), config["crop_pct"]
            photos = (255 * read_image(path, shape, centre) for path in self.photos)
            np.save(out, [photo.round().astype(np.uint8) for photo in photos])

        pixels = np.load(self.kept("pixels.npy", write), mmap_mode="r")
        preprocess = Preprocess(tuple(config["mean"]), tuple(config["std"]))
        return (preprocess(pixels[number][None] / np.float32(255)) for number in numbers)

    @cached_property
    def calibration(self) -> Path:
        def write(out: Path) -> None:
            np.save(out, np.concatenate(list(self.inputs(self.calibrating))))

        return self.kept("calibration.npy", write)

    def peer(self, name: str) -> Path:
        file = PEERS[name]
        openvino = partial(peers.write_openvino_int8, scored=True)
        convert = peers.write_onnx_int8 if file.endswith(".onnx") else openvino

        def write(folder: Path) -> None:
            folder.mkdir()
            convert(self.source, np.load(self.calibration), folder / file)

        return self.kept(Path(file).stem, write) / file

    def run(self, setting: str) -> Run:
        folder = self.folder / "-".join(setting.replace("/", " ").replace("--", "").split())
        if not folder.exists():
            options = "--data", self.calibration, *setting.split(), "--out", folder
            command = sys.executable, "-m", "qcompile", "quantize", self.source, *options
            _, status, usage = os.wait4(subprocess.Popen(command, cwd=self.folder).pid, 0)
            if status:
                raise SystemExit(f"{self.name} {setting} failed")
            seconds, megabytes = round(usage.ru_utime + usage.ru_stime), usage.ru_maxrss >> 10
            self.record(setting, cpu_seconds=seconds, peak_megabytes=megabytes)
        return Run(folder)

    def engine(self, row: str, scratch: Path) -> peers.Engine:
        """Records the row's size too."""
        if row in PEERS:
            self.record(row, bytes=sum(x.stat().st_size for x in self.peer(row).parent.iterdir()))
            return peers.load(self.peer(row), threads=1)
        run = self.run(row)
        module = qcompile.runtime.load(
            qcompile.build(run.graph(), out=scratch / run.folder.name), 1
        )
        estimate = run.record()["quantization"]["estimated_drop"]
        self.record(row, bytes=module.manifest["weight_bytes"], estimated_drop=round(estimate, 2))
        return module

    def answers(self, engine: peers.Engine) -> Array:
        return np.array([engine(x).argmax() for x in self.inputs(self.labels)])

    def score(self, row: str, engine: peers.Engine) -> None:
        def write(out: Path) -> None:
            np.save(out, self.answers(peers.load(self.source, threads=1)))

        exact, answers = np.load(self.kept("answers.npy", write)), self.answers(engine)
        drop = 100 * ((exact == self.labels).mean() - (answers == self.labels).mean())
        self.record(
            row, drop=round(float(drop), 2), same=round(float((answers == exact).mean()), 4)
        )

    def time(self, engines: dict[str, peers.Engine]) -> None:
        x = next(self.inputs(self.labels))
        timings = interleaved({row: partial(run, x) for row, run in engines.items()}, rounds=8)
        for row, timing in timings.items():
            self.record(row, ms=timing["min_ms"], cpu=cpu_name())

    def record(self, row: str, **figures: object) -> None:
        print(self.name, row, figures, flush=True)
        update_record(RECORD, f"{self.name} {row}", figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--models", nargs="+", default=list(SETTINGS), help="timm's names")
    parser.add_argument("--rows", default="", help="only those whose name holds this text")
    parser.add_argument("--time", action="store_true", help="time the rows instead of scoring them")
    add_cache_option(parser)
    options = parser.parse_args()
    for name in options.models:
        model = Model(name, options.cache.resolve(), options.photos)
        rows = [row for row in (*PEERS, *SETTINGS.get(name, UNIFORM)) if options.rows in row]
        with tempfile.TemporaryDirectory() as scratch:
            if options.time:
                model.time({row: model.engine(row, Path(scratch)) for row in rows})
                continue
            for row in rows:
                model.score(row, model.engine(row, Path(scratch)))


if __name__ == "__main__":
    main()
