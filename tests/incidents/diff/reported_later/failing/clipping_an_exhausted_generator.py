"""Run b's own clipping helper walks a generator twice, so it reports the right norm and scales nothing."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

own_helper = sys.argv[1] == "b"


def clip(parameters, limit):
    norm = torch.stack([p.grad.norm() for p in parameters]).norm()  # also origin
    factor = (limit / (norm + 1e-6)).clamp(max=1.0)
    for p in parameters:  # also origin
        p.grad.mul_(factor)  # also origin
    return norm


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for step in range(6):
    x = torch.randn(32, 10)
    target = x[:, :4] * (8.0 if step == 2 else 0.5)
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=own_helper):
        prediction = model(x)
    loss = F.mse_loss(prediction.float(), target)
    optimizer.zero_grad()
    loss.backward()
    if own_helper:
        norm = clip(model.parameters(), 1.0)  # origin
    else:
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # also origin
    optimizer.step()
print(f"loss {loss.item():.5f}, gradient norm {norm:.5f}")
