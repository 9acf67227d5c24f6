"""Turns the tensors that version 1 of runs and checkpoints stored into today's."""

from typing import Any

import torch

State = dict[str, Any]


def upgraded_layers(state: State) -> State:
    """A learned codebook used to find each kept weight's codeword only when it was asked."""
    state = dict(state)
    for name in _owners(state, "weight_quantizer.tethers"):
        prefix = f"{name}weight_quantizer."
        is_kept = state.pop(f"{prefix}tethers")[2]
        del state[f"{prefix}importances"]
        weight = state[f"{name}weight"] * is_kept / state[f"{prefix}unit"]
        distances = (weight[..., None] - state[f"{prefix}centres"]).abs()
        distances[..., ~state[f"{prefix}alive"]] = torch.inf
        state[f"{prefix}members"] = distances.argmin(-1)
    return state


def upgraded_checkpoint(checkpoint: State, fresh: State) -> State:
    """`fresh` is the state of the same network before any step. What is new comes from there."""

    def upgraded(state: State) -> State:
        # The agents of a learned codebook had other actions then, so they start again.
        agents = tuple(_owners(state, "wanted_spreads"))
        new = {
            key: value
            for key, value in fresh.items()
            if key.startswith(agents) or key.endswith(".accumulator.unit")
        }
        return new | {k: v for k, v in upgraded_layers(state).items() if not k.startswith(agents)}

    best = checkpoint["history"]["best_state"]
    history = {**checkpoint["history"], "best_state": best and upgraded(best)}
    return {**checkpoint, "net": upgraded(checkpoint["net"]), "history": history}


def _owners(state: State, ending: str) -> list[str]:
    return [key.removesuffix(ending) for key in state if key.endswith(f".{ending}")]
