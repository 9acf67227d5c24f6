"""One actor and one critic serve every codeword; each codeword has its own LSTM state."""

import torch
from torch import Tensor, nn

from qcompile.methods.agents import Agent

STATE, ACTOR_UNITS, CRITIC_UNITS, LSTM_LAYERS = 6, 20, 10, 2
IDLE = -1  # the group of an agent that has no codeword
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
    """Call `act`, then `reward`. The next `act` learns from them, once it has the new states.

    Agents act in numbered groups, within which only their differences count.
    """

    def __init__(self, agents: int, lr: float, discount: float) -> None:
        critic = nn.Sequential(
            nn.Linear(STATE + 1, CRITIC_UNITS), nn.Tanh(), nn.Linear(CRITIC_UNITS, 1)
        )
        super().__init__(lr, actor=Actor(), critic=critic)
        self.discount = discount
        self.memory["hidden"] = torch.zeros(2, LSTM_LAYERS, agents, ACTOR_UNITS)

    def explore(self, groups: Tensor, deviation: float) -> Tensor:
        """A random action for each agent."""
        return _balanced(deviation * torch.randn(len(groups), generator=self.random), groups)

    def act(self, states: Tensor, groups: Tensor, deviation: float) -> Tensor:
        """The actor's choice for each agent, plus a random action."""
        if "rewards" in self.memory:
            self._learn(states, groups)
        with torch.no_grad():
            wishes, hidden = self.networks["actor"](states, self.memory["hidden"])
        actions = _balanced(wishes.tanh(), groups) + self.explore(groups, deviation)
        alive = groups != IDLE
        self.memory = {
            "hidden": hidden * alive[:, None],
            "states": states,
            "actions": actions,
            "acted": alive,
        }
        return actions

    def reward(self, rewards: Tensor) -> None:
        self.memory["rewards"] = rewards

    def _learn(self, states: Tensor, groups: Tensor) -> None:
        memory, alive = self.memory, groups != IDLE
        wishes = self.networks["actor"](states, memory["hidden"])[0]
        actions = _balanced(wishes.tanh(), groups)
        with torch.no_grad():
            target = memory["rewards"] + self.discount * self._value(states, actions)
        error = self._value(memory["states"], memory["actions"]) - target
        self.descend(error[memory["acted"] & alive].square().mean(), "critic")
        cost = PULL_TO_ZERO * wishes.square() - self._value(states, actions)
        self.descend(cost[alive].mean(), "actor")

    def _value(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.networks["critic"](torch.cat([states, actions[:, None]], 1))[:, 0]


def _balanced(actions: Tensor, groups: Tensor) -> Tensor:
    """Less each group's mean, which changes nothing and so would drift without bound."""
    together = (groups[:, None] == groups).float()
    return (actions - together @ actions / together.sum(1)) * (groups != IDLE)
