"""The base class of the reinforcement-learning agents."""

from typing import Any

import torch
from torch import nn


class Agent:
    """Networks with an optimizer and a random stream of their own.

    It is not an `nn.Module`, so the model's optimizer never sees its parameters, and it stays on
    the CPU. A method saves it through `get_extra_state`.
    """

    def __init__(self, lr: float, **networks: nn.Module) -> None:
        self.networks = nn.ModuleDict(networks)
        self.optimizer = torch.optim.Adam(self.networks.parameters(), lr, fused=True)
        self.random = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
        self.memory: dict[str, torch.Tensor] = {}  # state kept from one round to the next

    def descend(self, loss: torch.Tensor, network: str) -> None:
        self.optimizer.zero_grad()
        loss.backward(inputs=list(self.networks[network].parameters()))
        self.optimizer.step()

    def state(self) -> dict[str, Any]:
        return {
            "networks": self.networks.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "random": self.random.get_state(),
            "memory": self.memory,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.networks.load_state_dict(state["networks"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.random.set_state(state["random"])
        self.memory = dict(state["memory"])
