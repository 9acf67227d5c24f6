"""Makes BatchNorm in eval mode round as the frozen graph does."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from qcompile.frontend.torch.converters.norms import batch_norm
from qcompile.frontend.torch.network import Network, is_standard
from qcompile.frontend.torch.value import Value
from qcompile.passes.training.base import TrainingPass
from qcompile.quantizers.base import per_channel


class _PinnedRounding(_BatchNorm):
    """In eval mode, a multiplication and an addition that each round to float32."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training or self.running_mean is None or self.running_var is None:
            return super().forward(input)
        deviation = (self.running_var + self.eps).double().sqrt().float()
        scale = (self.weight if self.affine else deviation.new_ones(())) / deviation
        shift = (0 if self.bias is None else self.bias) - self.running_mean * scale
        return input * per_channel(scale, input) + per_channel(shift, input)

    def freeze(self, x: Value) -> Value:
        statistics = self.running_mean, self.running_var
        return batch_norm(x, *statistics, self.weight, self.bias, self.training, eps=self.eps)


class BatchNorm1d(_PinnedRounding, nn.BatchNorm1d):
    pass


class BatchNorm2d(_PinnedRounding, nn.BatchNorm2d):
    pass


_PINNED: dict[type, type] = {nn.BatchNorm1d: BatchNorm1d, nn.BatchNorm2d: BatchNorm2d}


@dataclass(frozen=True)
class PinBatchNormRounding(TrainingPass):
    """Evaluate BatchNorm as one multiplication and one addition.

    PyTorch's own kernel fuses the two on some CPUs and not on others. An integer sum that lands
    exactly on a sign's threshold would then fall on either side, by machine.
    """

    def edit(self, net: Network) -> None:
        for module in net.modules():
            if type(module) in _PINNED and is_standard(module):
                module.__class__ = _PINNED[type(module)]
