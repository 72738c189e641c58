import torch
from torch import nn

import finitely


def compared(program, folder, **options):
    """Record `program(False)` and `program(True)` from the same seed, and compare them."""
    for name, is_b in (("a", False), ("b", True)):
        torch.manual_seed(0)
        with finitely.record(folder / name, **options) as guard:
            kept = program(is_b)  # a result that nothing reads counts while it is alive
        assert not guard.checked.faults, guard.checked.faults[0]
        del kept
    return finitely.diff(folder / "a", folder / "b")


def finding_of(program, folder, **options):
    result = compared(program, folder, **options)
    assert result.verdict == "differs", str(result)
    return result.findings[0]


def mlp(norm=nn.LayerNorm):
    return nn.Sequential(nn.Linear(16, 32), norm(32), nn.GELU(), nn.Linear(32, 4))


def train(model, optimizer, steps=3, before=lambda step: None):
    for step in range(steps):
        before(step)
        loss = model(torch.randn(24, 16)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
