"""Builds many of torchvision's models and of timm's, and compares each with PyTorch.

It needs an environment that has torchvision and timm beside qcompile, and carries on where it
stopped. Weights are random, so nothing is downloaded.
"""

import argparse
import tempfile
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import peers
import timm
import torch
from networks import settled
from records import read_record, update_record
from torchvision import models

import qcompile
from qcompile.api.execution import open_build
from qcompile.errors import QCompileError
from qcompile.ir import Array

SIDE = 128
MOST_PARAMETERS = 70e6  # larger ones only repeat the layers of their smaller relatives
MOST_ERROR = 1e-3  # relative to the largest output
MOST_ROUNDING = 5  # times PyTorch's own, since deep random networks magnify every rounding error
WITH_ATTENTION = ("vit", "swin", "maxvit")
TRANSFORMERS = {
    "timm/deit_tiny_patch16_224": 224,
    "timm/vit_small_patch32_224": 224,
    "timm/convnext_atto": 224,
    "timm/mobilevit_xxs": 256,
    "torchvision/vit_b_32": 224,
    "torchvision/convnext_tiny": SIDE,
}
"""With the side of each one's input. They are built in all the `WAYS`."""
WAYS = {"": ("host", False), " from ONNX": ("host", True), " under QEMU": ("arm", False)}
TIMM = """
    cs3darknet_focus_s cspresnet50 darknet17 densenetblur121d dla34 dpn68 ecaresnet26t
    efficientnet_lite0 ese_vovnet19b_dw fbnetc_100 gernet_s ghostnet_100 hardcorenas_a hgnetv2_b0
    hrnet_w18_small inception_v4 lcnet_050 legacy_seresnet18 mixnet_s mnasnet_small
    mobilenetv1_100 mobilenetv3_small_100 mobilenetv4_conv_small mobileone_s0 nf_resnet26
    regnetx_002 regnetz_005 repghostnet_050 repvgg_a0 res2net50_26w_4s resnest14d resnetblur18
    resnetv2_50 rexnet_100 selecsls42b skresnet18 spnasnet_100 tf_efficientnetv2_b0 tinynet_e
    xception41
""".split()  # noqa: SIM905


def makers() -> dict[str, Callable[[], torch.nn.Module]]:
    classifiers = [x for x in models.list_models(models) if not x.startswith(WITH_ATTENTION)]
    found = {name: partial(models.get_model, name) for name in classifiers}
    for name in models.list_models(models.segmentation):
        found[name] = partial(models.get_model, name, weights_backbone=None)
    found = {f"torchvision/{name}": make for name, make in found.items() if is_small(name)}
    return found | {f"timm/{name}": partial(timm.create_model, name) for name in TIMM}


def is_small(name: str) -> bool:
    weights = next(iter(models.get_model_weights(name)))
    return weights.meta["num_params"] <= MOST_PARAMETERS


@torch.no_grad()
def output_of(model: torch.nn.Module, x: torch.Tensor) -> Array:
    y = model(x)
    return (y["out"] if isinstance(y, dict) else y).numpy()


@torch.no_grad()
def transformer(name: str) -> torch.nn.Module:
    library, _, name = name.partition("/")
    model = timm.create_model(name) if library == "timm" else models.get_model(name)
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-4:  # a head or a layer scale of zero would hide any fault
            parameter.normal_(0, 0.1)
    return model


def outcome(
    make: Callable[[], torch.nn.Module], side: int, target: str = "host", through_onnx: bool = False
) -> dict[str, str]:
    torch.manual_seed(0)
    x = torch.randn(4, 3, side, side)
    model = settled(make(), x).eval()
    expected = output_of(model, x[:1])
    try:
        with tempfile.TemporaryDirectory() as scratch:
            if through_onnx:
                peers.write_onnx(model, x.numpy(), file := Path(scratch, "model.onnx"))
                graph = qcompile.import_onnx(file)
            else:
                graph = qcompile.freeze(qcompile.prepare(model, x[:1], "float").eval())
            actual = open_build(qcompile.build(graph, target, Path(scratch, "build")))(
                x[:1].numpy()
            )
    except Exception as error:
        kind = "refused" if isinstance(error, QCompileError) else "raw exception"
        return {"outcome": kind, "reason": str(error).partition("\n")[0]}
    if np.abs(actual - expected).max() <= MOST_ERROR * np.abs(expected).max():
        return {"outcome": "matches"}
    exact = output_of(model.double(), x[:1].double())
    ratio = np.abs(actual - exact).max() / np.abs(expected - exact).max()
    kind = "within rounding" if ratio <= MOST_ROUNDING else "wrong"
    return {"outcome": kind, "reason": f"{ratio:.1f} times as far from float64 as PyTorch is"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--again", default="", help="a pattern of the names to run once more")
    again = parser.parse_args().again
    trials = {
        name: partial(outcome, make, 299 if "inception" in name else SIDE)
        for name, make in makers().items()
    }
    for (name, side), (way, options) in product(TRANSFORMERS.items(), WAYS.items()):
        trials[f"transformers{way}/{name}"] = partial(
            outcome, partial(transformer, name), side, *options
        )
    for name, trial in trials.items():
        if name not in read_record("sweep") or fnmatch(name, again):
            result = trial()
            print(name, result, flush=True)
            update_record("sweep", name, result)


if __name__ == "__main__":
    main()
