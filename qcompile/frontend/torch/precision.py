"""Keeps reduced precision out of the runs that decide what a graph computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """Turns off a caller's autocast, and the TF32 that GPUs use by default."""
    cudnn: Any = torch.backends.cudnn
    settings = {kind: kind.fp32_precision for kind in (cudnn.conv, torch.backends.cuda.matmul)}
    try:
        for kind in settings:
            kind.fp32_precision = "ieee"
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        for kind, precision in settings.items():
            kind.fp32_precision = precision
