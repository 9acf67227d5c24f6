"""A training pass: qcompile train --pass examples/training_pass.py:InsertDropout:rate=0.3"""

from dataclasses import dataclass

from torch import nn

from qcompile.passes.training import Network, TrainingPass, insert_module, is_layer


@dataclass(frozen=True)
class InsertDropout(TrainingPass):
    """Dropout on the input of the last weighted layer."""

    rate: float = 0.2

    def edit(self, net: Network) -> None:
        *_, last = filter(is_layer, net.graph.nodes)
        insert_module(net, last.all_input_nodes[0], nn.Dropout(self.rate), "dropout")
