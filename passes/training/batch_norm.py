"""Makes BatchNorm in eval mode round as the frozen graph does."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from qcompile.frontend.torch.network import Network
from qcompile.passes.training.base import TrainingPass
from qcompile.quantizers.base import per_channel


class _PinnedRounding(_BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        if self.training or self.running_mean is None or self.running_var is None:
            return super().forward(input)
        deviation = (self.running_var + self.eps).double().sqrt().float()
        scale = (self.weight if self.affine else deviation.new_ones(())) / deviation
        shift = (0 if self.bias is None else self.bias) - self.running_mean * scale
        return input * per_channel(scale, input) + per_channel(shift, input)


class BatchNorm1d(_PinnedRounding, nn.BatchNorm1d):
    pass


class BatchNorm2d(_PinnedRounding, nn.BatchNorm2d):
    pass


@dataclass(frozen=True)
class PinBatchNormRounding(TrainingPass):
    """Evaluate BatchNorm as one multiplication and one addition.

    PyTorch's own kernel fuses the two on some CPUs and not on others. An integer sum that lands
    exactly on a sign's threshold would then fall on either side, by machine.
    """

    def edit(self, net: Network) -> None:
        for module in net.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.__class__ = (
                    BatchNorm1d if isinstance(module, nn.BatchNorm1d) else BatchNorm2d
                )
