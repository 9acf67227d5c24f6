import pytest
import torch

import qcompile
from qcompile.models import resnet20
from qcompile.training.layout import image_layout


@pytest.mark.parametrize("method", ["float", "bwn"])
@pytest.mark.parametrize(
    ("width", "layout"), [(4, torch.contiguous_format), (16, torch.channels_last)]
)
def test_narrow_strided_shortcuts_keep_channels_first(method, width, layout):
    net = qcompile.prepare(resnet20(width=width), torch.randn(2, 3, 32, 32), method, skip=())
    assert image_layout(net) == layout
