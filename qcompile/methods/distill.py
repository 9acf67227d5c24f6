"""Learning from a trained network."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from qcompile.errors import QCompileError
from qcompile.frontend.torch.nested import leaves
from qcompile.frontend.torch.network import Network
from qcompile.frontend.torch.trace import trace
from qcompile.methods.auxiliary import insert_taps
from qcompile.methods.base import Claims, Method, Training
from qcompile.passes.training.taps import Tap, last_of_each_size, trunk_outputs


class Distill(Method):
    """Matches a teacher's probabilities and, with `features`, its feature maps of each size."""

    needs_loop = True

    # A run's folder, or from Python the module itself. By default, the run given with --init.
    teacher: str | nn.Module | None = None
    temperature: Annotated[float, Field(gt=0)] = 2.0
    weight: Annotated[float, Field(ge=0)] = 1.0
    features: Annotated[float, Field(ge=0)] = 0.0

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "teacher":  # as a child, it would be trained and saved
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def attach(self, net: Network, claims: Claims) -> None:
        self.tapped = self._tap(net)
        self.loaded: tuple[nn.Module, list[Tap]] | None = None

    def loss(self, training: Training, inputs: Tensor, outputs: Any, targets: Any) -> Tensor:
        teacher, taps = self.loaded = self.loaded or self._load(training, inputs)
        with torch.no_grad():
            expected = leaves(teacher(inputs))
        ours = leaves(outputs)
        if [x.shape for x in ours] != [x.shape for x in expected]:
            raise QCompileError(
                f"method {self.name}: the teacher's outputs differ from the model's in shape"
            )
        terms = [self.weight * self._divergence(*pair) for pair in zip(ours, expected, strict=True)]
        terms += [
            self.features * functional.mse_loss(own.take(), other.take())
            for own, other in zip(self.tapped, taps, strict=True)
        ]
        return torch.stack(terms).sum()

    def _divergence(self, ours: Tensor, expected: Tensor) -> Tensor:
        if ours[0].numel() > ours.shape[1]:  # a map of predictions, not one distribution
            return functional.mse_loss(ours, expected)
        logs = [(x.flatten(1).float() / self.temperature).log_softmax(1) for x in (ours, expected)]
        return self.temperature**2 * functional.kl_div(
            logs[0], logs[1], reduction="batchmean", log_target=True
        )

    def _tap(self, net: Network) -> list[Tap]:
        return insert_taps(net, last_of_each_size(trunk_outputs(net, ()))) if self.features else []

    def _load(self, training: Training, inputs: Tensor) -> tuple[nn.Module, list[Tap]]:
        given = self.teacher
        teacher = given if isinstance(given, nn.Module) else training.load_network(given)
        teacher = teacher.to(inputs.device).eval()
        if not self.features:
            return teacher, []
        net = teacher if isinstance(teacher, Network) else trace(teacher, [inputs])
        taps = self._tap(net)
        if [tap.shape for tap in taps] != [tap.shape for tap in self.tapped]:
            raise QCompileError(
                f"method {self.name}: features need a teacher of the model's widths"
            )
        for tap in taps:
            tap.listens_in_eval = True
        return net.eval(), taps
