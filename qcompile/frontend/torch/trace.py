"""Traces an ordinary model into a `Network`."""

import copy
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_leaves

from qcompile.errors import QCompileError
from qcompile.frontend.torch.hoisting import hoist_modules
from qcompile.frontend.torch.network import Network, located
from qcompile.frontend.torch.precision import full_precision
from qcompile.frontend.torch.tracer import ModeFlag, Tracer, user_line


@torch.no_grad()
@full_precision()
def trace(model: nn.Module, examples: Sequence[Tensor]) -> Network:
    """A copy of `model` as a graph with no in-place ops, for samples shaped like `examples`."""
    root = copy.deepcopy(model).eval()
    tracer = Tracer(examples)
    for path, module in root.named_modules():
        if isinstance(module, _DropoutNd):
            module.inplace = False
        if not tracer.is_leaf_module(module, path):
            vars(module)["training"] = ModeFlag()
    try:
        graph = tracer.trace(root)
    except Exception as error:
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        shapes = " and ".join(str(tuple(example.shape)) for example in examples)
        cause = error if isinstance(error, QCompileError) else f"input {shapes} fails: {error}"
        raise located(cause, tracer.paths[-1], user_line(frames)) from error

    root.eval()
    expected = root(*(example.clone() for example in examples))
    net = Network(root, graph, type(model).__name__)
    net.meta["input_shapes"] = [tuple(example.shape[1:]) for example in examples]
    net.meta["metadata"] = dict(getattr(model, "graph_metadata", {}))
    net.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    hoist_modules(net, root)
    net.recompile()
    _check_agreement(net.eval()(*examples), expected)
    return net


def _check_agreement(traced: Any, expected: Any) -> None:
    try:
        ours, theirs = (
            [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
            for outputs in (traced, expected)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4, equal_nan=True)
    except AssertionError as error:
        raise QCompileError(
            "the traced graph disagrees with the model in eval mode: its forward is random, "
            "keeps state between calls, or tests its arguments' Python types"
        ) from error
