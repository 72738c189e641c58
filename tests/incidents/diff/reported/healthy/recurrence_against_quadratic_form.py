"""Decaying linear attention as one masked matrix product for a, and as a token-by-token state update for b."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
project, forget, out = nn.Linear(20, 48), nn.Linear(20, 1), nn.Linear(16, 4)
x, labels = torch.randn(3, 14, 20), torch.randint(0, 4, (3, 14))
q, k, v = project(x).chunk(3, dim=-1)
log_decay = F.logsigmoid(forget(x) + 2)

if sys.argv[1] == "a":
    total = log_decay.cumsum(dim=1)
    future = torch.ones(14, 14, dtype=torch.bool).triu(1)
    mixed = (q @ k.mT * (total - total.mT).masked_fill(future, float("-inf")).exp()) @ v
else:
    state, outputs = torch.zeros(3, 16, 16), []
    for t in range(14):
        state = state * log_decay[:, t, :, None].exp() + k[:, t, :, None] * v[:, t, None, :]
        outputs.append(q[:, t, None] @ state)
    mixed = torch.cat(outputs, dim=1)
loss = F.cross_entropy(out(F.rms_norm(mixed, (16,), eps=1e-5)).flatten(0, 1), labels.flatten())
loss.backward()
print(f"loss {loss.item():.7f}, gate gradient norm {forget.weight.grad.norm():.7f}")
