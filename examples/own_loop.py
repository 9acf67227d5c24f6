"""Trains a binary CNN in a plain PyTorch loop, compiles it and runs it."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import qcompile

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
labels = torch.tensor(digits.target)
train, test = torch.randperm(len(images)).split(1500)

model = nn.Sequential(
    *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
    *(nn.Conv2d(32, 64, 3), nn.MaxPool2d(2), nn.BatchNorm2d(64), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(64 * 3 * 3, 10)),
)
net = qcompile.prepare(model, images[:2], method="bireal")

optimizer = torch.optim.Adam(net.parameters(), 0.003)
for _ in range(6):
    for batch in train[torch.randperm(len(train))].split(50):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images[batch]), labels[batch]).backward()
        optimizer.step()

qcompile.build(qcompile.freeze(net), target="host", out="build/own-loop")
module = qcompile.runtime.load("build/own-loop")
correct = module(images[test].numpy()).argmax(1) == labels[test].numpy()
print(f"compiled accuracy: {correct.mean():.3f}")
