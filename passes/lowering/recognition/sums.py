"""Removes the terms that a straight-through estimator adds and takes away again."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from qcompile.ir import F32, Array, Graph, Node, Shared, ops, rewrite

MOST_EXPANSIONS = 6


def cancel_terms(graph: Graph) -> Graph:
    """hard - soft + soft -> hard, however it is bracketed"""
    order: dict[Node, int] = {}

    def rule(node: Node, shared: Shared) -> Node | None:
        result = _without_cancelled_terms(node, order) if isinstance(node.op, ops.Add) else None
        order.setdefault(result or node, len(order))
        return result

    return rewrite(graph, rule)


@dataclass
class _Sum:
    """`shift` plus each term times its factor. Both may differ from channel to channel."""

    factors: dict[Node, Array]
    shift: Array

    def expand(self, term: Node) -> None:
        """Replace an addition or an affine by its own terms."""
        factor = self.factors.pop(term)
        if isinstance(term.op, ops.Affine):
            self.shift, factor = self.shift + factor * term.op.shift, factor * term.op.scale
        for source in term.inputs:
            self.factors[source] = self.factors.get(source, 0) + factor

    def node(self) -> Node | None:
        terms = [
            term if (factor == 1).all() else ops.Affine(factor)(term)
            for term, factor in self.factors.items()
            if factor.any()
        ]
        total = reduce(ops.Add(), terms) if terms else None
        return ops.Affine(shift=self.shift)(total) if total and self.shift.any() else total


def _without_cancelled_terms(node: Node, order: dict[Node, int]) -> Node | None:
    total = _Sum({node: np.ones(1)}, np.zeros(1))
    for _ in range(MOST_EXPANSIONS):
        linear = [term for term in total.factors if _is_linear(term)]
        if not linear:
            break
        # The latest first, so that a term is met from both sides before it is taken apart.
        total.expand(max(linear, key=lambda term: order.get(term, len(order))))
        if not all(factor.any() for factor in total.factors.values()):
            simpler = total.node()
            return simpler if simpler and simpler.type == node.type else None
    return None


def _is_linear(node: Node) -> bool:
    alike = all(source.type == node.type for source in node.inputs)
    return isinstance(node.op, ops.Add | ops.Affine) and node.type.element == F32 and alike
