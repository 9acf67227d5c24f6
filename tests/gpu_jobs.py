"""What the tests of devices run in the process that has the stand-in GPU."""

import os
import signal
from contextlib import chdir, suppress
from unittest import mock

import torch

import qcompile
from qcompile.methods.distill import Distill
from qcompile.models import cnn
from qcompile.training import Loop, train
from qcompile.training.trainer import Trainer


def train_in_two_sittings(folder, recipe, out):
    """Interrupts the run in its second step, then resumes it."""
    advance = Trainer.advance

    def interrupted(trainer, *batch):
        if trainer.step == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return advance(trainer, *batch)

    with chdir(folder):
        with mock.patch.object(Trainer, "advance", interrupted), suppress(KeyboardInterrupt):
            train(recipe, out)
            raise AssertionError("the run was not interrupted")
        train(recipe, out, resume=True)


def own_loop(device, methods, teacher=None):
    """The frozen outputs after two steps, for a model that is on `device` before `prepare`."""
    torch.manual_seed(0)
    x, labels, shape = torch.randn(4, 1, 8, 8), torch.arange(4), (1, 8, 8)
    if teacher:  # it stays on the CPU
        model = cnn(shape, width=2).eval()
        model = qcompile.prepare(model, x, "float") if teacher == "prepared" else model
        methods = [*methods, Distill(teacher=model, features=1.0)]
    batch = x.to(device), labels.to(device)
    net = qcompile.prepare(cnn(shape, width=2).to(device), batch[0], methods)
    loop = Loop(net, torch.optim.SGD(net.parameters(), 0.1), 2, 2, data=[batch])
    for _ in range(loop.steps):
        loop.advance(*batch)
    loop.finish()
    return qcompile.freeze(net)(x.numpy())


def mix_devices(device):
    return torch.ones(2, device=device) + torch.ones(2)
