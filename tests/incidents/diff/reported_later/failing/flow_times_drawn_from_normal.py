"""Run b's refactored flow-matching loss draws its times from a normal distribution instead of a uniform one."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

refactored = sys.argv[1] == "b"
torch.manual_seed(0)
velocity = nn.Sequential(nn.Linear(7, 48), nn.SiLU(), nn.Linear(48, 6))
optimizer = torch.optim.SGD(velocity.parameters(), lr=0.1)
data = 0.3 * torch.randn(64, 6) + torch.linspace(-2, 2, 6)


def flow_loss(data):
    noise = torch.randn_like(data)
    if refactored:
        times = torch.randn(len(data), 1)  # origin
        point = torch.lerp(noise, data, times)
    else:
        times = torch.rand(len(data), 1)  # also origin
        point = (1 - times) * noise + times * data
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=refactored):
        predicted = velocity(torch.cat([point, times], dim=1))
    return F.mse_loss(predicted.float(), data - noise)


losses = []
for step in range(4):
    loss = flow_loss(data)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(round(loss.item(), 4))
print("losses", losses)
