"""One actor and one critic serve every codeword; each codeword has its own LSTM state."""

import torch
from torch import Tensor, nn

from qcompile.methods.agents import Agent

STATE, ACTOR_UNITS, CRITIC_UNITS, LSTM_LAYERS = 6, 20, 10, 2
PULL_TO_ZERO = 0.01  # or an untrained critic could drive the actor into tanh's flat ends for good


class Actor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(STATE, ACTOR_UNITS, LSTM_LAYERS)
        self.last = nn.Linear(ACTOR_UNITS, 1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)  # so it starts with no preference

    def forward(self, states: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Each agent's action before it is squashed into [-1, 1], and the LSTM's next state."""
        output, after = self.lstm(states[None], tuple(hidden))
        return self.last(output[0])[:, 0], torch.stack(after)


class ActorCritic(Agent):
    """Call `act`, then `reward`. The next `act` learns from them, once it has the new states."""

    def __init__(self, agents: int, lr: float, discount: float) -> None:
        critic = nn.Sequential(
            nn.Linear(STATE + 1, CRITIC_UNITS), nn.Tanh(), nn.Linear(CRITIC_UNITS, 1)
        )
        super().__init__(lr, actor=Actor(), critic=critic)
        self.discount = discount
        self.memory["hidden"] = torch.zeros(2, LSTM_LAYERS, agents, ACTOR_UNITS)

    def explore(self, alive: Tensor, deviation: float) -> Tensor:
        """A random action for each agent."""
        return deviation * torch.randn(len(alive), generator=self.random) * alive

    def act(self, states: Tensor, alive: Tensor, deviation: float) -> Tensor:
        """The actor's choice for each agent, in [-1, 1], plus a random action."""
        if "rewards" in self.memory:
            self._learn(states, alive)
        with torch.no_grad():
            actions, hidden = self.networks["actor"](states, self.memory["hidden"])
        actions = actions.tanh() * alive + self.explore(alive, deviation)
        self.memory = {
            "hidden": hidden * alive[:, None],
            "states": states,
            "actions": actions,
            "acted": alive,
        }
        return actions

    def reward(self, rewards: Tensor) -> None:
        self.memory["rewards"] = rewards

    def _learn(self, states: Tensor, alive: Tensor) -> None:
        memory = self.memory
        wishes = self.networks["actor"](states, memory["hidden"])[0]
        with torch.no_grad():
            target = memory["rewards"] + self.discount * self._value(states, wishes.tanh())
        error = self._value(memory["states"], memory["actions"]) - target
        self.descend(error[memory["acted"] & alive].square().mean(), "critic")
        cost = PULL_TO_ZERO * wishes.square() - self._value(states, wishes.tanh())
        self.descend(cost[alive].mean(), "actor")

    def _value(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.networks["critic"](torch.cat([states, actions[:, None]], 1))[:, 0]
