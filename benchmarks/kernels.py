"""Binary 3x3 layers against this machine's peak, and what channel interactions cost."""

from functools import partial

import torch
from networks import built, frozen
from records import cpu_name, update_record
from timing import interleaved
from torch import nn

import qcompile
from qcompile.api.profiling import profile
from qcompile.methods.cibcnn import CIBCNN
from qcompile.models import birealnet18

SHAPES = [(56, 56, 64), (28, 28, 128), (14, 14, 256), (7, 7, 512), (15, 15, 96), (30, 40, 200)]


def share_of_peak(height: int, width: int, channels: int) -> dict[str, float]:
    """Of a layer between two others, so that it reads and writes packed bits."""
    layers = [
        module
        for size in (1, 3, 1)
        for module in (
            nn.Conv2d(channels, channels, size, padding="same"),
            nn.BatchNorm2d(channels),
        )
    ]
    graph = frozen(nn.Sequential(*layers), torch.randn(2, channels, height, width), "xnor", ())
    measured = profile(built(graph), seconds=2)
    (step,) = (step for step in measured["steps"] if step.get("name") == "2")
    return {"gmacs": round(step["gmacs"]), "peak": round(measured["peak_gmacs"]["popcount"])}


def interaction_costs() -> dict[str, dict[str, float]]:
    model, images = birealnet18(), torch.randn(2, 3, 224, 224)

    def one_teacher(influence: int) -> list[CIBCNN]:
        return [
            CIBCNN(
                graph="random",
                density=1 / (unit.conv.out_channels - 1),
                influence=influence,
                layers=(f"units.{n}.conv",),
            )
            for n, unit in enumerate(model.units)
        ]

    everywhere = "bireal:layers=units.?.conv/units.??.conv"
    graphs = {
        "no graph": frozen(model, images, everywhere),
        "one teacher a channel, `influence=1`": frozen(
            model, images, [everywhere, *one_teacher(1)]
        ),
        "one teacher a channel": frozen(model, images, [everywhere, *one_teacher(2)]),
        "density 0.1": frozen(model, images, ["bireal", "cibcnn:graph=random"]),
    }
    modules = {name: qcompile.runtime.load(built(graph)) for name, graph in graphs.items()}
    return interleaved(
        {name: partial(module, images[:1].numpy()) for name, module in modules.items()}
    )


def main() -> None:
    torch.manual_seed(0)
    for shape in SHAPES:
        row, figures = "x".join(map(str, shape)), share_of_peak(*shape)
        update_record("kernels", f"{row}/{cpu_name()}", figures)
        print(row, figures)
    for row, figures in interaction_costs().items():
        update_record("interactions", f"{row}/{cpu_name()}", figures)
        print(row, figures)


if __name__ == "__main__":
    main()
