"""Causal attention with one softmax for a, and with an online softmax over blocks of keys for b."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
qkv, out = nn.Linear(32, 96), nn.Linear(32, 32)
x, target = 2 * torch.randn(2, 24, 32), torch.randn(2, 24, 32)
q, k, v = qkv(x).view(2, 24, 3, 4, 8).permute(2, 0, 3, 1, 4)
future = torch.ones(24, 24, dtype=torch.bool).triu(1)

if sys.argv[1] == "a":
    mixed = (q @ k.mT / 8 ** 0.5).masked_fill(future, float("-inf")).softmax(dim=-1) @ v
else:
    q = q * 8 ** -0.5
    peak, mass, mixed = torch.full((2, 4, 24, 1), float("-inf")), 0.0, 0.0
    for keys, values, hidden in zip(k.split(8, dim=2), v.split(8, dim=2), future.split(8, dim=1)):
        scores = (q @ keys.mT).masked_fill(hidden, float("-inf"))
        new_peak = torch.maximum(peak, scores.detach().amax(dim=-1, keepdim=True))
        weights, shrink = (scores - new_peak).exp(), (peak - new_peak).exp()
        mass = mass * shrink + weights.sum(dim=-1, keepdim=True)
        mixed = mixed * shrink + weights @ values
        peak = new_peak
    mixed = mixed / mass
loss = F.mse_loss(out(mixed.transpose(1, 2).flatten(2)), target)
loss.backward()
print(f"loss {loss.item():.7f}, gradient norm {qkv.weight.grad.norm():.7f}")
