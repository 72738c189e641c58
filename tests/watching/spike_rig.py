"""A small regression with dropout and a buffer, in which one sample's target can be far off."""

import torch
from torch import nn

from tests.watching.rig import Job


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))
        self.head = nn.Linear(8, 2)

    def forward(self, x, y, steep):
        out = self.head(self.body(x)).float()
        # The second term is zero, and its gradient is `steep`.
        return (out - y).square().mean() + (steep * (out - out.detach()).sum(1)).mean()


def batch(seed, off=0.0, steep=0.0, device="cpu"):
    """Sample 5 is the one that is `off` or `steep`."""
    x, y = torch.randn(16, 6, generator=torch.Generator().manual_seed(seed)).split([4, 2], 1)
    fifth = (torch.arange(16) == 5).float()
    values = {"x": x.clone(), "y": y + off * fifth[:, None], "steep": steep * fifth}
    return {name: tensor.to(device) for name, tensor in values.items()}


def job(wrap=lambda model: model, **options):
    return Job(wrap=lambda _: wrap(Regression()), **options)


def warmed_up(calls=1, device="cpu", **options):
    warm = job(**options)
    for step in range(10):
        warm.step(*(batch(step * calls + n, device=device) for n in range(calls)))
    assert not warm.watched.findings
    return warm
