"""One actor and one critic serve every codeword; each codeword has its own LSTM state."""

import torch
from torch import Tensor, nn

from qcompile.methods.agents import Agent

STATE, ACTION, ACTOR_UNITS, CRITIC_UNITS, LSTM_LAYERS = 5, 3, 20, 10, 2
EXPLORATION = 0.3


class Actor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(STATE, ACTOR_UNITS, LSTM_LAYERS)
        self.last = nn.Linear(ACTOR_UNITS, ACTION)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)  # so it starts as plain expectation-maximisation

    def forward(self, states: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        output, after = self.lstm(states[None], tuple(hidden))
        return self.last(output[0]).tanh(), torch.stack(after)


class ActorCritic(Agent):
    def __init__(self, agents: int, lr: float, discount: float) -> None:
        critic = nn.Sequential(
            nn.Linear(STATE + ACTION, CRITIC_UNITS), nn.Tanh(), nn.Linear(CRITIC_UNITS, 1)
        )
        super().__init__(lr, actor=Actor(), critic=critic)
        self.discount = discount
        self.memory["hidden"] = torch.zeros(2, LSTM_LAYERS, agents, ACTOR_UNITS)

    @torch.no_grad()
    def act(self, states: Tensor, alive: Tensor) -> Tensor:
        """Each agent's action: how to move, widen and weigh its codeword, each in [-1, 1]."""
        actions, hidden = self.networks["actor"](states, self.memory["hidden"])
        noise = EXPLORATION * torch.randn(actions.shape, generator=self.random)
        actions = (actions + noise).clamp(-1, 1)
        self.memory |= {
            "hidden": hidden * alive[:, None],
            "states": states,
            "actions": actions,
            "acted": alive,
        }
        return actions

    def learn(self, rewards: Tensor, states: Tensor, other_states: Tensor, alive: Tensor) -> None:
        """Update both networks from the last actions' rewards and two batches' new states."""
        if "acted" not in self.memory:
            return
        judged = self.memory["acted"] & alive
        with torch.no_grad():
            target = rewards + self.discount * self._value_of_policy(states)
        error = self._value(self.memory["states"], self.memory["actions"]) - target
        self.descend(error[judged].square().mean(), "critic")
        self.descend(-self._value_of_policy(other_states)[alive].mean(), "actor")

    def _value(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.networks["critic"](torch.cat([states, actions], 1))[:, 0]

    def _value_of_policy(self, states: Tensor) -> Tensor:
        return self._value(states, self.networks["actor"](states, self.memory["hidden"])[0])
