"""Run b's rewritten weight average has the wrong sign, so training agrees but the averaged model does not."""
import copy
import sys
import torch
from torch import nn
import torch.nn.functional as F

rewritten = sys.argv[1] == "b"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, 2))
average = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.15)


@torch.no_grad()
def update_average(decay=0.85):
    for kept, live in zip(average.parameters(), model.parameters()):
        if rewritten:
            gap = kept - live  # also origin
            kept.add_(gap * (1 - decay))  # origin
        else:
            kept.mul_(decay).add_(live, alpha=1 - decay)  # also origin


for step in range(8):
    x = torch.randn(48, 8)
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=rewritten):
        prediction = model(x)
    loss = F.mse_loss(prediction.float(), x[:, :2] - x[:, 2:4])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    update_average()
x = torch.randn(128, 8)
print(f"training loss {loss.item():.4f}, averaged model's loss {F.mse_loss(average(x), x[:, :2] - x[:, 2:4]):.4f}")
