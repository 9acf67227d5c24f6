"""One training step, with every method's hooks in their places."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor, nn, optim
from torch.nn import functional

from qcompile.errors import QCompileError
from qcompile.frontend.torch.network import Network
from qcompile.methods.base import Closure, Method
from qcompile.training.ranks import Ranks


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
    ranks: Ranks = field(default_factory=lambda: Ranks(torch.device("cpu")))

    def __post_init__(self) -> None:
        self.net.has_loop = True
        self._objective = self.ranks.averaging_gradients(_Objective(self))

    @property
    def samples(self) -> int:
        """How many samples an epoch has, over all ranks."""
        return self.steps_per_epoch * self._batch_size * self.ranks.count

    @property
    def methods(self) -> list[Method]:
        return cast(list[Method], list(self.net.methods))

    def advance(self, inputs: Tensor, targets: Any) -> float:
        """Take one step, and return the task's loss before it."""
        self.net.train()
        self._batch_size = len(inputs)
        for method in self.methods:
            method.before_step(self)
        rule = next(filter(None, (method.update_rule() for method in self.methods)), plain_update)
        loss = float(rule(self.optimizer, lambda: self._backpropagate(inputs, targets)))
        self.step += 1
        self.ranks.share_buffers(self.net)  # so that every rank's hooks decide alike
        for method in self.methods:
            method.after_step(self)
        if self.ends_epoch:
            for method in self.methods:
                method.after_epoch(self)
        return loss

    @property
    def ends_epoch(self) -> bool:
        return self.step % self.steps_per_epoch == 0 or self.step == self.steps

    @property
    def stage(self) -> range:
        """The steps of the stage under way. Each stage should get a whole schedule of rates."""
        starts = [step for method in self.methods for step in method.stage_starts(self.steps)]
        first = max((step for step in starts if step <= self.step), default=0)
        return range(first, min((step for step in starts if step > self.step), default=self.steps))

    def finish(self) -> None:
        """Let each method settle its weights, and leave the network in eval mode."""
        for method in self.methods:
            method.finalize(self)
        self.net.eval()

    def metrics(self) -> dict[str, float]:
        return {f"{m.name}/{k}": v for m in self.methods for k, v in m.metrics().items()}

    def task_loss(self, outputs: Any, targets: Any) -> Tensor:
        return self.criterion(outputs, targets)

    def sample(self, count: int) -> Iterator[tuple[Tensor, Any]]:
        """Up to `count` training batches, for a method's own use."""
        if count and not self.data:
            raise QCompileError("a method needs training batches; give the Loop its data")
        return islice(self.data, count)

    def load_network(self, run: str | None) -> nn.Module:
        raise QCompileError(
            f"cannot load {run or 'a run'} in a loop of your own; pass the module itself"
        )

    def _backpropagate(self, inputs: Tensor, targets: Any) -> Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(inputs.device.type, self.autocast, enabled=self.autocast is not None):
            loss, total = self._objective(inputs, targets)
        if not total.isfinite():
            raise QCompileError(
                f"the loss is {total.item()} at step {self.step + 1}; try a lower lr"
            )
        total.backward()
        return loss


class _Objective(nn.Module):
    """The task's loss and the whole loss, as one module so that DDP sees every parameter used."""

    def __init__(self, loop: Loop) -> None:
        super().__init__()
        self.net, self.loop = loop.net, loop

    def forward(self, inputs: Tensor, targets: Any) -> tuple[Tensor, Tensor]:
        loop, outputs = self.loop, self.net(inputs)
        loss = loop.task_loss(outputs, targets)
        return loss.detach(), loss + sum(
            m.loss(loop, inputs, outputs, targets) for m in loop.methods
        )
