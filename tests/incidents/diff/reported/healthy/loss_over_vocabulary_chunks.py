"""Cross-entropy over the whole vocabulary for a, and through a running log-sum-exp over slices of it for b."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
trunk, head = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.LayerNorm(32)), nn.Linear(32, 250, bias=False)
x, labels = torch.randn(48, 12), torch.randint(0, 250, (48,))
hidden = 4 * trunk(x)

if sys.argv[1] == "a":
    loss = F.cross_entropy(head(hidden), labels)
else:
    normaliser = torch.full((48,), float("-inf"))
    for rows in head.weight.split(64):
        normaliser = torch.logaddexp(normaliser, (hidden @ rows.T).logsumexp(dim=-1))
    loss = (normaliser - (hidden * head.weight[labels]).sum(dim=-1)).mean()
loss.backward()
print(f"loss {loss.item():.7f}, gradient norms {head.weight.grad.norm():.7f} and {trunk[0].weight.grad.norm():.7f}")
