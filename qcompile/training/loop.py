"""One training step, with every method's hooks in their places."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor, nn, optim
from torch.nn import functional

from qcompile.errors import QCompileError
from qcompile.frontend.network import Network
from qcompile.methods.base import Closure, Method


def plain_update(optimizer: optim.Optimizer, closure: Closure) -> Tensor:
    loss = closure()
    optimizer.step()
    return loss


@dataclass
class Loop:
    """Drives a prepared network's methods. Call `advance` for each batch, then `finish`."""

    net: Network
    optimizer: optim.Optimizer
    steps: int
    steps_per_epoch: int
    data: Iterable[tuple[Tensor, Any]] = ()  # training batches, for methods that draw their own
    criterion: Callable[[Any, Any], Tensor] = functional.cross_entropy
    autocast: torch.dtype | None = None
    step: int = 0

    @property
    def methods(self) -> list[Method]:
        return cast(list[Method], list(self.net.methods))

    def advance(self, inputs: Tensor, targets: Any) -> float:
        """Take one step, and return the task's loss before it."""
        self.net.train()
        for method in self.methods:
            method.before_step(self)
        rule = next(filter(None, (method.update_rule() for method in self.methods)), plain_update)
        loss = float(rule(self.optimizer, lambda: self._backpropagate(inputs, targets)))
        self.step += 1
        for method in self.methods:
            method.after_step(self)
        if self.ends_epoch:
            for method in self.methods:
                method.after_epoch(self)
        return loss

    @property
    def ends_epoch(self) -> bool:
        return self.step % self.steps_per_epoch == 0 or self.step == self.steps

    def finish(self) -> None:
        for method in self.methods:
            method.finalize(self)
        self.net.eval()

    def metrics(self) -> dict[str, float]:
        return {f"{m.name}/{k}": v for m in self.methods for k, v in m.metrics().items()}

    def task_loss(self, outputs: Any, targets: Any) -> Tensor:
        return self.criterion(outputs, targets)

    def sample(self, count: int) -> Iterator[tuple[Tensor, Any]]:
        if count and not self.data:
            raise QCompileError("a method needs training batches; give the Loop its data")
        return islice(self.data, count)

    def load_network(self, run: str) -> nn.Module:
        raise QCompileError(f"cannot load {run} in a loop of your own; pass the module itself")

    def _backpropagate(self, inputs: Tensor, targets: Any) -> Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(inputs.device.type, self.autocast, enabled=self.autocast is not None):
            outputs = self.net(inputs)
            loss = self.task_loss(outputs, targets)
            total = loss + sum(m.loss(self, inputs, outputs, targets) for m in self.methods)
        if not total.isfinite():
            raise QCompileError(
                f"the loss is {total.item()} at step {self.step + 1}; try a lower lr"
            )
        total.backward()
        return loss.detach()
