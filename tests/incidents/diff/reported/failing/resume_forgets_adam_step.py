"""Run b resumes after three steps with Adam's moments restored but its step count at zero, where a never stops."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

interrupted = sys.argv[1] == "b"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
data = torch.randn(7, 32, 8)


def resume(old):
    new = torch.optim.AdamW(model.parameters(), lr=0.02)
    for p in model.parameters():
        saved = old.state[p]
        new.state[p]["exp_avg"] = saved["exp_avg"].clone()
        new.state[p]["exp_avg_sq"] = saved["exp_avg_sq"].clone()
        new.state[p]["step"] = torch.tensor(0.0)  # origin
    return new


losses = []
for step, x in enumerate(data):
    if interrupted and step == 3:
        optimizer = resume(optimizer)  # also origin
    loss = F.mse_loss(model(x), x[:, :1] - 2 * x[:, 1:2])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # also origin
    losses.append(round(loss.item(), 5))
print("losses", losses)
