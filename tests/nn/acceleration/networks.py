"""A hand-written U-Net, and comparing a network with its accelerated copy."""

import copy

import torch
from torch import nn

import hpkern
from hpkern.check.case import error


class Block(nn.Module):
    def __init__(self, inputs, outputs, activation):
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, 3, padding=1, bias=False)
        self.norm = nn.InstanceNorm3d(outputs, affine=True)
        self.act = activation()
        nn.init.uniform_(self.norm.weight, -1, 1)
        nn.init.uniform_(self.norm.bias, -1, 1)

    def forward(self, x):
        return self.act(self.norm(self.conv(x)))


class UNet(nn.Module):
    """It calls its layers one by one, and flattens a tensor with `.view`."""

    def __init__(self, activation=lambda: nn.LeakyReLU(inplace=True), channels=1):
        super().__init__()
        self.first, self.second = Block(channels, 4, activation), Block(4, 4, activation)
        self.pool, self.bottom = nn.MaxPool3d(2), Block(4, 8, activation)
        self.up, self.last = nn.ConvTranspose3d(8, 4, 2, 2), Block(8, 4, activation)
        self.head = nn.Conv3d(4, 3, 1)

    def forward(self, x):
        skip = self.second(self.first(x))
        x = self.up(self.bottom(self.pool(skip)))
        return self.head(self.last(torch.cat([x, skip], 1))).view(len(x), -1)


def volume(channels=1):
    return torch.randn(2, channels, 6, 8, 10)


def with_accelerated_copy(model):
    fast = copy.deepcopy(model)
    assert hpkern.accelerate(fast)
    return model, fast


def output_and_gradients(model, x):
    model.zero_grad()
    y = model(x)
    y.float().sin().sum().backward()
    return y, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_alike(actual, expected, tolerance=2e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert error(ours, theirs) <= tolerance


def assert_same_step(models, step, tolerance=2e-5):
    expected, actual = (step(model) for model in models)
    assert_alike(actual, expected, tolerance)
