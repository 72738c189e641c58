"""A Muon-style optimizer runs its Newton-Schulz iteration in float32 for a, and in bf16 with fused products for b."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

fast = sys.argv[1] == "b"


def orthogonalise(update):
    x = update.bfloat16() if fast else update
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        if fast:
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        else:
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.float()


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 24, bias=False), nn.GELU(), nn.Linear(24, 8, bias=False))
momenta = [torch.zeros_like(p) for p in model.parameters()]
for step in range(6):
    x = torch.randn(96, 32)
    loss = F.mse_loss(model(x), x[:, :8].tanh())
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for p, momentum in zip(model.parameters(), momenta):
            momentum.mul_(0.9).add_(p.grad)
            p.sub_(orthogonalise(momentum), alpha=0.03)
print(f"loss {loss.item():.5f}, weight norm {model[0].weight.norm():.5f}")
