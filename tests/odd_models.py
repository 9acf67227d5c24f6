"""Odd but legal modules, and the check that a prepared network behaves as one does.

Each part maps `CHANNELS` channels, with any number of further axes up to two, to the same shape.
"""

import random
import types
from collections import namedtuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import qcompile
from qcompile.frontend.torch.nested import tensors_in
from support import Lambda, assert_agree

CHANNELS = 4
Pair = namedtuple("Pair", ["main", "extra"])


def layer(rank, kind=None):
    """A weighted layer for tensors of `rank` dimensions, or a subclass that `kind` makes of one."""
    base = {2: nn.Linear, 3: nn.Conv1d, 4: nn.Conv2d}[rank]
    window = {} if rank == 2 else {"kernel_size": 3, "padding": 1}
    return (kind(base) if kind else base)(CHANNELS, CHANNELS, **window)


def norm(rank, **options):
    return (nn.BatchNorm2d if rank == 4 else nn.BatchNorm1d)(CHANNELS, **options)


def apply_weights(x, weight, bias=None):
    if x.dim() == 2:
        return F.linear(x, weight, bias)
    return (F.conv1d if x.dim() == 3 else F.conv2d)(x, weight, bias=bias, padding=1)


def per_channel(values, x):
    return values.view(-1, *[1] * (x.dim() - 2))


def after_layer(function, **children):
    """A part that applies `function(module, y, x)` to a layer's output and input."""
    return lambda rank: Lambda(
        lambda m, x: function(m, m.layer(x), x),
        layer=layer(rank),
        **{name: make(rank) for name, make in children.items()},
    )


def edited(edit, make=layer):
    def part(rank):
        module = make(rank)
        edit(module)
        return module

    return part


def block(rank):
    return nn.Sequential(layer(rank), norm(rank), nn.ReLU(inplace=True))


def with_buffer(function):
    def part(rank):
        module = after_layer(function)(rank)
        module.register_buffer("held", torch.rand(CHANNELS) + 0.5)
        return module

    return part


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


class Through(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient


binarize = Through.apply  # bound early, as published networks do


def standardised(base):
    class Standardised(base):
        def forward(self, x):
            return apply_weights(
                x, (self.weight - self.weight.mean()) / self.weight.std(), self.bias
            )

    return Standardised


def overrides_conv_forward(base):
    class Doubled(base):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, 2 * weight, bias)

    return Doubled


def binary_weights(base):
    class Binary(base):
        def forward(self, x):
            return apply_weights(x, binarize(self.weight) / 4, self.bias)

    return Binary


def assigns_weight_data(base):
    class Assigning(base):
        def forward(self, x):
            if not hasattr(self.weight, "original"):
                self.weight.original = self.weight.data.clone()
            self.weight.data = self.weight.original.sign() / 4
            return super().forward(x)

    return Assigning


def clamps_its_weights(base):
    class Clamping(base):
        def forward(self, x):
            self.weight.data.clamp_(-0.1, 0.1)
            return super().forward(x)

    return Clamping


class KeepsNormInEval(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        self[0].requires_grad_(False)
        return self


class ClassicDropout(nn.Dropout):
    def forward(self, x):
        return F.dropout(x, self.p, self.training) * (1 - self.p)


class StopsTraining(nn.Sequential):
    def freeze(self):
        raise AssertionError("this is not the method that gives IR")


def drop_path(x, rate, training):
    if not training:
        return x
    noise = torch.empty([x.shape[0]] + [1] * (x.ndim - 1), dtype=x.dtype, device=x.device)
    return x * noise.bernoulli_(1 - rate).div_(1 - rate)


def without_gradients(m, y, x):
    with torch.no_grad():
        gate = m.other(x).sigmoid()
    return y * gate


def clamps_without_gradients(m, y, x):
    with torch.no_grad():
        y.clamp_(-0.5, 0.5)
    return y


def clamps_data(m, y, x):
    y.data.clamp_(-6, 6)
    return y


def assigns_data(m, y, x):
    y.data = y.data.clamp(-6, 6)
    return y


def adds_through_another_name(m, y, x):
    alias = y
    y += x
    return alias


def scales_its_gradient(m, y, x):
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient * 0.5)
    return y


def keeps_an_average(m, y, x):
    if m.training:
        m.held.mul_(0.9).add_(y.detach().abs().transpose(0, 1).flatten(1).mean(1), alpha=0.1)
    return y / per_channel(m.held, y)


def assigns_an_average(m, y, x):
    if m.training:
        m.held = 0.9 * m.held + 0.1 * y.detach().abs().mean()
    return y / per_channel(m.held, y)


def starts_from_data(m, y, x):
    if m.training and m.held.min() > 0.4:
        m.held.fill_(0.3)
    return y * per_channel(m.held, y)


def counts_calls(m, y, x):
    m.calls = getattr(m, "calls", 0) + m.training
    return y * (1 + 0.1 * m.calls)


def stashes_features(m, y, x):
    m.features = y
    return y.tanh()


def functional_norm(rank):
    module = Lambda(lambda m, x: F.batch_norm(x, m.mean, m.variance, training=m.training))
    module.register_buffer("mean", torch.randn(CHANNELS))
    module.register_buffer("variance", torch.rand(CHANNELS) + 0.5)
    return module


def shared_weights(rank):
    first, second = layer(rank), layer(rank)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def reads_what_a_hook_kept(rank):
    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(layer(rank), nn.Tanh())
            self.body[0].register_forward_hook(self.keep)

        def keep(self, module, inputs, output):
            self.kept = output * 2

        def forward(self, x):
            return self.body(x) + self.kept

    return Tapped()


def widen(module):
    if not isinstance(module, nn.Linear):
        module.padding = module.dilation = (2,) * len(module.kernel_size)


def patch_forward(module):
    module.forward = types.MethodType(lambda m, x: type(m).forward(m, x).relu(), module)


def doubles(module, inputs, output):
    return output * 2


def halves_gradients(module, incoming, outgoing):
    return tuple(None if gradient is None else gradient / 2 for gradient in incoming)


def lazy(rank):
    if rank == 2:
        return nn.LazyLinear(CHANNELS)
    return (nn.LazyConv1d if rank == 3 else nn.LazyConv2d)(CHANNELS, 1)


FAITHFUL = {
    "layer": layer,
    "block": block,
    "norm without affine": lambda rank: norm(rank, affine=False, momentum=None),
    "own backward": after_layer(lambda m, y, x: Reverse.apply(y, 0.5)),
    "own backward for weights": lambda rank: layer(rank, binary_weights),
    "gradient hook on a tensor": after_layer(scales_its_gradient),
    "gradient hook on a weight": edited(lambda m: m.weight.register_hook(lambda g: g * (g > 0))),
    "backward hook on a layer": edited(lambda m: m.register_full_backward_hook(halves_gradients)),
    "checkpoint": after_layer(
        lambda m, y, x: checkpoint(m.other, y, use_reentrant=False), other=layer
    ),
    "frozen weights": edited(lambda m: m.requires_grad_(False), block),
    "frozen by detach": after_layer(lambda m, y, x: y.detach() + x),
    "frozen by no_grad": after_layer(without_gradients, other=layer),
    "frozen by train()": lambda rank: KeepsNormInEval(*block(rank)).train(),
    "freeze method of another kind": lambda rank: StopsTraining(layer(rank)),
    "edited padding": edited(widen),
    "edited forward": edited(patch_forward),
    "_conv_forward": lambda rank: layer(rank, overrides_conv_forward),
    "standardised weights": lambda rank: layer(rank, standardised),
    "clamped weights": lambda rank: layer(rank, clamps_its_weights),
    "pruned": edited(lambda m: prune.l1_unstructured(m, "weight", 0.5)),
    "weight norm": edited(parametrizations.weight_norm),
    "spectral norm": edited(nn.utils.spectral_norm),
    "shared weights": shared_weights,
    "shared module": lambda rank: nn.Sequential(*[block(rank)] * 2),
    "unused layer": after_layer(lambda m, y, x: y, unused=layer),
    "keyword input": lambda rank: Lambda(lambda m, x: m.layer(input=x), layer=layer(rank)),
    "dropout": lambda rank: nn.Dropout(0.3),
    "dropout in place": lambda rank: nn.Sequential(layer(rank), nn.Dropout(0.3, inplace=True)),
    "dropout subclass": lambda rank: ClassicDropout(0.3),
    "dropout beside its input": after_layer(lambda m, y, x: F.dropout(y, 0.3, m.training) + y),
    "mode as a positional argument": after_layer(lambda m, y, x: drop_path(y, 0.3, m.training) + x),
    "noise in training": after_layer(lambda m, y, x: y + torch.randn_like(y) if m.training else y),
    "other op in eval": after_layer(lambda m, y, x: y * 2 if m.training else y.tanh()),
    "layer in training only": after_layer(
        lambda m, y, x: m.other(y) if m.training else y, other=block
    ),
    "functional norm": functional_norm,
    "running average": with_buffer(keeps_an_average),
    "assigned average": with_buffer(assigns_an_average),
    "stashed features": after_layer(stashes_features),
    "hook on a layer": edited(lambda m: m.register_forward_hook(doubles)),
    "hook on a block": edited(lambda m: m.register_forward_hook(doubles), block),
    "hook on dropout": edited(lambda m: m.register_forward_hook(doubles), lambda _: nn.Dropout()),
    "pre-hook": edited(lambda m: m.register_forward_pre_hook(lambda _, x: x[0] / 3), block),
    "hook that only looks": edited(lambda m: m.register_forward_hook(lambda *_: None), block),
    "hook with keywords": edited(
        lambda m: m.register_forward_hook(lambda _, x, k, y: y + x[0], with_kwargs=True), block
    ),
    "in place through another name": after_layer(adds_through_another_name),
    "in place on data": after_layer(clamps_data),
    "in place without gradients": after_layer(clamps_without_gradients),
    "in place on zeros": after_layer(lambda m, y, x: torch.zeros(y.shape).add_(y).sub_(x)),
    "out=": after_layer(lambda m, y, x: y + torch.mul(x.detach(), 2, out=torch.empty_like(x))),
    "assigned data": after_layer(assigns_data),
    "isinstance": after_layer(lambda m, y, x: y.clamp(-6, 6) if torch.is_tensor(y) else y),
    "len": after_layer(lambda m, y, x: y.view(len(y), -1).tanh().view(x.shape)),
    "numel": after_layer(lambda m, y, x: y.reshape(int(y.numel() / y[0].numel()), *x.shape[1:])),
    "through the batch axis": after_layer(
        lambda m, y, x: y.reshape(len(y) * 2, 2, -1).flip(1).relu().reshape(x.shape)
    ),
    "five dimensions": after_layer(
        lambda m, y, x: y.view(len(y), 2, 2, 1, -1).transpose(1, 2).reshape(x.shape)
    ),
    "keywords": after_layer(lambda m, y, x: torch.add(input=y, other=x, alpha=np.float64(2))),
    "numpy constant": after_layer(
        lambda m, y, x: y * per_channel(torch.from_numpy(np.arange(CHANNELS, dtype="f")), y)
    ),
}
"""These can be quantized too."""

KEPT_WHOLE = {
    "backward hook on a block": edited(
        lambda m: m.register_full_backward_hook(halves_gradients),
        lambda rank: nn.Sequential(layer(rank), nn.Tanh()),
    ),
    "assigned weights": lambda rank: layer(rank, assigns_weight_data),
    "branch on a buffer": with_buffer(starts_from_data),
    "counter": after_layer(counts_calls),
    "Python's random numbers": after_layer(
        lambda m, y, x: x + y * 0 if m.training and random.random() < 0.5 else y
    ),
    "mixes samples in training": after_layer(
        lambda m, y, x: torch.cat([y[len(y) // 2 :], y[: len(y) // 2]]) if m.training else y
    ),
    "reads what a hook kept": reads_what_a_hook_kept,
}
"""No graph can hold these, so they run as they are, and the layers inside stay in float."""

REFUSED = {
    "branch on values": after_layer(lambda m, y, x: y if y.sum() > 0 else -y),
    "NumPy": after_layer(lambda m, y, x: y + torch.from_numpy(x.detach().numpy() * 2)),
    "noise in eval": after_layer(lambda m, y, x: y + torch.randn_like(y)),
    "over the batch size": after_layer(lambda m, y, x: y / len(y)),
    "special batch of one": after_layer(lambda m, y, x: y * 2 if len(y) == 1 else y),
    "batch statistics": lambda rank: norm(rank, track_running_stats=False),
    "batch in pieces": after_layer(lambda m, y, x: torch.cat([z - z[:1] for z in y.split(32)])),
}


def seed(number):
    torch.manual_seed(number)
    random.seed(number)


def take_step(module, x):
    """The outputs and gradients of one step of SGD."""
    x = x.clone().requires_grad_()
    module.zero_grad()
    outputs = tensors_in(module(x.clone()))
    loss = sum((y * torch.linspace(-1, 2, y.numel()).view(y.shape)).mean() for y in outputs)
    if loss.requires_grad:
        loss.backward()
    gradients = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    with torch.no_grad():
        for name, gradient in gradients.items():
            module.get_parameter(name).sub_(0.01 * gradient)
    return outputs, x.grad, gradients


def assert_behaves_alike(model, net, shape):
    """The two train alike from here on, and so changes both; then the graph matches the model."""
    for number, batch in enumerate((6, 2)):
        x, steps = torch.randn(batch, *shape) * 2, []
        for module in (net, model):
            seed(number)
            steps.append(take_step(module.train(), x))
        torch.testing.assert_close(*steps, rtol=1e-3, atol=1e-4)
    x = torch.randn(7, *shape) * torch.logspace(-1, 1.5, 7).view(-1, *[1] * len(shape))
    graph = qcompile.freeze(net)
    with torch.no_grad():
        expected = tensors_in(model.eval()(x.clone()))
        assert_agree(tensors_in(net.eval()(x.clone())), expected)
    assert_agree(graph(x.numpy()) if len(expected) > 1 else [graph(x.numpy())], expected, 1e-3)


def draw_model(number):
    """A model of one or two random parts, and the shape of its samples."""
    draw = random.Random(number)
    torch.manual_seed(number)
    shape = (CHANNELS, 3, 2)[: draw.randint(1, 3)]
    kinds = draw.choices([FAITHFUL, KEPT_WHOLE, REFUSED], [30, 4, 1], k=draw.choice((1, 1, 2)))
    names = [draw.choice(list(kind)) for kind in kinds]
    parts = [kind[name](len(shape) + 1) for kind, name in zip(kinds, names, strict=True)]
    joins = [
        lambda m, x: m.parts(x),
        lambda m, x: m.parts(x * 1) + x,
        lambda m, x: Pair(m.parts(x * 1), x.tanh()),
        lambda m, x: {"each": [part(x * 1) for part in m.parts], "input": x},
    ]
    model = Lambda(draw.choice(joins), parts=nn.Sequential(*parts))
    return model.train(draw.random() < 0.5), shape, names


def outcome_of(number):
    """ "matched" or "refused"; anything else raises."""
    model, shape, names = draw_model(number)
    try:
        net = qcompile.prepare(model, torch.randn(number % 3 + 1, *shape), "float")
        assert_behaves_alike(model, net, shape)
    except qcompile.QCompileError:
        if not set(names) & set(REFUSED):
            raise
        return "refused"
    return "matched"
