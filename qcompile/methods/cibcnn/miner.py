"""Episodes of changes to the graphs, and learning from them by REINFORCE."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qcompile.methods.agents import Agent
from qcompile.methods.cibcnn import graphs
from qcompile.methods.cibcnn.judge import Graphs
from qcompile.methods.cibcnn.policy import Action, Policy, Proposal

MOST_ACTIONS = 8  # in an episode
DISCOUNT, BASELINE_MOMENTUM = 0.5, 0.1
ACTION_WEIGHT = 0.2  # low, as an action's single reward is noisier than the mean of its edges'
ACTION_PRIOR, PULL_TO_PRIOR = torch.tensor([2.5, 0.5, -1, -1, -1]), 0.05
"""A bias towards creating edges. An untrained policy creates bad ones, and would otherwise learn
to stop before it learned to create good ones."""
CHANNELS_PER_MOVE = 16  # in a wide layer one edge moves the loss too little to measure


class LayerView(NamedTuple):
    """Statistics of one layer's channels, measured on one batch."""

    advantage: Tensor  # [teacher, student]: the mean of sign(|teacher| - |student|)
    evidence: Tensor  # how well a teacher predicts a student's real sign, without and with edges
    agreement: Tensor  # for each student, how often its sign is the real convolution's


Environment = Callable[[Graphs], tuple[float, list[LayerView]]]
"""Given a graph for each layer, returns the loss and each layer's statistics."""


class Move(NamedTuple):
    action: Action
    action_log_probability: Tensor
    places: Tensor
    log_probabilities: Tensor  # of each place and its K


@dataclass(frozen=True)
class Rules:
    density: float
    most_influence: int
    margin: float  # the least change of the loss that earns a reward or a penalty
    agreement_weight: float


class Miner(Agent):
    def __init__(self, rules: Rules, lr: float) -> None:
        self.rules, self.influences = rules, graphs.influences(rules.most_influence)
        super().__init__(lr, policy=Policy(len(self.influences)))
        self.memory["baselines"] = torch.zeros(len(Action))

    def episode(
        self, start: Graphs, environment: Environment, accepts: Callable[[Graphs], bool]
    ) -> list[Tensor]:
        """Try a move in one layer at a time, learn from them all, and return the graphs.

        A move is undone unless `accepts` approves of the graphs that result.
        """
        edges, (loss, views) = list(start), environment(start)
        played: list[list[tuple[Move, Tensor]]] = [[] for _ in edges]
        playing, drift = list(range(len(edges))), torch.zeros(())
        for _ in range(MOST_ACTIONS):
            layer = playing[int(torch.randint(len(playing), (), generator=self.random))]
            proposal = self.networks["policy"](list(map(self._state, edges, views)))[layer]
            drift = drift + proposal.actions.square().sum()
            tried = [graph.clone() for graph in edges]
            move = self._move(tried[layer], proposal)
            new_loss, new_views = environment(tried) if len(move.places) else (loss, views)
            progress = (loss - new_loss > self.rules.margin) - (new_loss - loss > self.rules.margin)
            rewards = self._rewards(move, progress, views[layer], new_views[layer])
            played[layer].append((move, rewards))
            if len(move.places) and progress >= 0 and accepts(tried):
                edges, loss, views = tried, new_loss, new_views
            if move.action == Action.STOP:
                playing.remove(layer)
            if not playing:
                break
        self.descend(PULL_TO_PRIOR * drift - sum(map(self._objective, played)), "policy")
        return edges

    def _state(self, edges: Tensor, view: LayerView) -> Tensor:
        measured = [x / (x.square().mean().sqrt() + 1e-6) for x in (view.advantage, *view.evidence)]
        suited = [edges.sign() * evidence for evidence in measured[1:]]
        return torch.stack(
            [(edges != 0).float(), edges / self.influences.max(), *measured, *suited]
        )

    def _move(self, edges: Tensor, proposal: Proposal) -> Move:
        """Draw an action, and apply it to `edges`."""
        flat = edges.view(-1)
        room = graphs.most_edges(len(edges), self.rules.density) - int(flat.count_nonzero())
        is_barred = torch.tensor([action == Action.CREATE and room <= 0 for action in Action])
        choices = (
            (proposal.actions + ACTION_PRIOR).masked_fill(is_barred, -torch.inf).log_softmax(0)
        )
        action = Action(int(torch.multinomial(choices.exp(), 1, generator=self.random)))
        count, candidates = max(1, len(edges) // CHANNELS_PER_MOVE), flat != 0
        scores = torch.zeros_like(proposal.edges)
        if action == Action.CREATE:
            count = min(count, room)
            candidates, scores = (
                graphs.open_places(edges).flatten(),
                functional.logsigmoid(proposal.edges),
            )
        elif action == Action.DELETE:
            scores = (functional.softplus(-proposal.edges) + 1e-9).log()  # in proportion to -log P
        count = min(count, int(candidates.sum()))
        if count <= 0 or action in (Action.UNCHANGED, Action.STOP):
            return Move(action, choices[action], torch.zeros(0, dtype=torch.long), torch.zeros(0))

        by_place = scores.masked_fill(~candidates, -torch.inf).log_softmax(0)
        places = torch.multinomial(
            by_place.exp() + 1e-20 * candidates, count, generator=self.random
        )
        if action == Action.DELETE:
            flat[places] = 0
            return Move(action, choices[action], places, by_place[places])
        if action == Action.CREATE:
            places = graphs.without_cycles(edges, places)
        by_influence = proposal.influences[places].log_softmax(1)
        drawn = torch.multinomial(by_influence.exp(), 1, generator=self.random)
        flat[places] = self.influences[drawn[:, 0]]
        return Move(
            action, choices[action], places, by_place[places] + by_influence.gather(1, drawn)[:, 0]
        )

    def _rewards(self, move: Move, progress: int, before: LayerView, after: LayerView) -> Tensor:
        """The reward for each edge that the move changed."""
        students = move.places % len(before.agreement)
        gained = {Action.CREATE: 1, Action.DELETE: -1}.get(move.action, 0)
        agreement = (after.agreement - before.agreement)[students]
        return (
            progress
            + gained * before.advantage.flatten()[move.places]
            + self.rules.agreement_weight * agreement
        )

    def _objective(self, played: list[tuple[Move, Tensor]]) -> Tensor:
        """REINFORCE's objective: each choice's log-probability times its later rewards."""
        baselines, total, future = self.memory["baselines"], torch.zeros(()), 0.0
        for move, rewards in reversed(played):
            reward = float(rewards.mean()) if len(rewards) else 0.0
            future = reward + DISCOUNT * future
            total = total + move.action_log_probability * future * ACTION_WEIGHT
            if len(rewards):
                total = (
                    total
                    + (move.log_probabilities * (rewards - float(baselines[move.action]))).mean()
                )
                baselines[move.action] += BASELINE_MOMENTUM * (reward - baselines[move.action])
        return total
