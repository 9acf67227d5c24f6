"""Measures BatchNorm's statistics again after training, if validation shows that to help.

Quantized weights jump between levels until the last step, so running averages describe networks
that no longer exist.
"""

import logging
from collections.abc import Callable

from qcompile.methods.base import Training
from qcompile.quantizers.batch_norm import batch_norms, estimate_batch_norm

log = logging.getLogger(__name__)

BATCHES = 50


def refresh_batch_norm(training: Training, validate: Callable[[], float]) -> None:
    """`validate` scores the network as it stands; higher is better."""
    buffers = [buffer for norm in batch_norms(training.net) for buffer in norm.buffers()]
    if not buffers:
        return
    saved, before = [buffer.clone() for buffer in buffers], validate()
    estimate_batch_norm(training.net, training.sample(BATCHES))
    if (after := validate()) > before:
        log.info("measuring BatchNorm again raised validation from %.4f to %.4f", before, after)
        return
    for buffer, value in zip(buffers, saved, strict=True):
        buffer.copy_(value)
