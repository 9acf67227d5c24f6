"""Compares a traced network with the model that it came from."""

import io
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qcompile.errors import describe
from qcompile.frontend.torch.nested import leaves, tensors_in
from qcompile.frontend.torch.network import Network, all_modules
from qcompile.frontend.torch.probes import noise
from qcompile.frontend.torch.state import preserved, same_random_numbers

RELATIVE_TOLERANCE = 1e-4


class Probe(NamedTuple):
    inputs: list[Tensor]
    training: bool = False
    backward: bool = False

    def __str__(self) -> str:
        mode = "training" if self.training else "eval"
        return f"on a batch of {len(self.inputs[0])} in {mode} mode"


class Difference(NamedTuple):
    probe: Probe
    what: str
    path: str = ""  # the module in which it shows


@dataclass
class _Behaviour:
    """What a module did with one probe. Gradients and buffers are by name."""

    outputs: list[Any] = field(default_factory=list)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    error: Exception | None = None


class TraceCheck:
    """Runs the model once on each probe, and then holds any number of traces against that."""

    def __init__(self, model: nn.Module, examples: Sequence[Tensor]) -> None:
        shapes, self.device = [tuple(x.shape[1:]) for x in examples], examples[0].device
        mixed = noise(shapes, (0.01, 10, 1000), self.device)
        self.probes = [
            Probe([torch.cat([x[:1], y]) for x, y in zip(examples, mixed, strict=True)]),
            Probe(noise(shapes, (100,), self.device)),
            Probe(noise(shapes, (1, 5, 0.2), self.device), training=True),
            Probe(noise(shapes, (1, 2), self.device), training=True, backward=True),
        ]
        self.expected = self._observe(model)

    def first_difference(self, net: Network) -> Difference | None:
        """Where the model itself fails, the network may do anything."""
        for probe, ours, theirs in zip(self.probes, self._observe(net), self.expected, strict=True):
            if ours.error and not theirs.error:
                return Difference(probe, f"it fails with {describe(ours.error)}")
            if theirs.outputs and not _all_close(ours.outputs, theirs.outputs):
                return Difference(probe, "its output differs")
            for name, buffer in theirs.buffers.items():
                if not _is_close(ours.buffers.get(name), buffer):
                    return Difference(probe, f"{name} differs", name.rpartition(".")[0])
            # A gradient that should be zero, as of a bias before BatchNorm, is all rounding.
            largest = max(map(_magnitude, tensors_in(theirs.gradients)), default=0.0)
            for name, gradient in reversed(theirs.gradients.items()):
                if not _is_close(ours.gradients.get(name), gradient, largest):
                    what = f"the gradient of {name} differs"
                    return Difference(probe, what, name.rpartition(".")[0])
        return None

    def _observe(self, module: nn.Module) -> list[_Behaviour]:
        """State carries over from probe to probe, so that a model which keeps some shows it."""
        behaviours = [_Behaviour() for _ in self.probes]
        # fx prints a traceback when its code fails, which here is an expected finding.
        with preserved(all_modules(module), self.device), redirect_stderr(io.StringIO()):
            for probe, behaviour in zip(self.probes, behaviours, strict=True):
                try:
                    module.train() if probe.training else module.eval()
                    with same_random_numbers(self.device), torch.set_grad_enabled(probe.backward):
                        _run(module, probe, behaviour)
                except Exception as error:
                    behaviour.error = error
        return behaviours


def _run(module: nn.Module, probe: Probe, behaviour: _Behaviour) -> None:
    inputs = [x.detach().requires_grad_(probe.backward) for x in probe.inputs]
    outputs = leaves(module(*(x.clone() for x in inputs)))
    behaviour.outputs = [x.detach().clone() if isinstance(x, Tensor) else x for x in outputs]
    if not probe.backward:
        return
    saved = module.state_dict(keep_vars=True)
    behaviour.buffers = {k: x.detach().clone() for k, x in module.named_buffers() if k in saved}
    sources = {f"input {number}": x for number, x in enumerate(inputs)}
    sources |= {name: x for name, x in module.named_parameters() if x.requires_grad}
    gradients: Sequence[Tensor | None] = [None] * len(sources)
    if results := [x for x in tensors_in(outputs) if x.requires_grad]:
        weights = [noise([tuple(x.shape)], (1,), x.device)[0][0].to(x.dtype) for x in results]
        gradients = torch.autograd.grad(results, list(sources.values()), weights, allow_unused=True)
    behaviour.gradients = dict(zip(sources, gradients, strict=True))


def _all_close(ours: list[Any], theirs: list[Any]) -> bool:
    return len(ours) == len(theirs) and all(map(_is_close, ours, theirs))


def _is_close(ours: Any, theirs: Any, scale: float = 0.0) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return type(ours) is type(theirs)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if torch.equal(ours, theirs):
        return True
    floor = 1e-6 * (scale or _magnitude(theirs))
    return torch.allclose(ours, theirs, RELATIVE_TOLERANCE, floor, equal_nan=True)


def _magnitude(x: Tensor) -> float:
    return float(x.float().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0
