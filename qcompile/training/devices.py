"""Which device trains, and in what precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from qcompile.errors import QCompileError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise QCompileError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from None


@contextmanager
def as_current(device: torch.device) -> Iterator[None]:
    """CUDA seeds and queries its current GPU, which is the first unless it is told otherwise."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device):
        yield


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the CPU, and `device`, which must be the current one of its kind."""
    torch.default_generator.manual_seed(seed)
    if seed_accelerator := getattr(torch.get_device_module(device), "manual_seed", None):
        seed_accelerator(seed)


def autocast_type(precision: str, device: torch.device) -> torch.dtype | None:
    """GPUs before Ampere only emulate bfloat16, which is slower there than float32."""
    is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    is_mixed = precision == "bfloat16" or (precision == "auto" and is_native)
    return torch.bfloat16 if is_mixed else None
