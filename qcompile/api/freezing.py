"""`freeze`: from a prepared network to a graph that needs no PyTorch."""

from torch import nn

from qcompile import ir
from qcompile.errors import QCompileError
from qcompile.frontend.torch.freezer import to_graph
from qcompile.quantizers.calibration import uncalibrated_layers


def freeze(net: nn.Module) -> ir.Graph:
    """What a prepared network computes in eval mode, as a graph that no longer needs PyTorch.

    A network whose activation ranges have seen no data is refused, and so is one that the graph
    does not match on random inputs.
    """
    if layers := uncalibrated_layers(net):
        others = f" and {len(layers) - 1} more" if len(layers) > 1 else ""
        raise QCompileError(
            f"the input range of layer {layers[0]!r}{others} has seen no data; train the network, "
            "or call qcompile.calibrate(net, batches) with real inputs"
        )
    return to_graph(net, check=True)
