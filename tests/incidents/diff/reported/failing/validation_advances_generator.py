"""Run b trains in bf16 and adds a validation loader, whose iterator takes a global random number and shifts later noise."""
import sys
import torch
from torch import nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

monitored = sys.argv[1] == "b"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(12, 32), nn.SiLU(), nn.Linear(32, 12))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
clean, held_out = torch.randn(4, 16, 12), TensorDataset(torch.randn(16, 12))


@torch.no_grad()
def validate():
    loader = DataLoader(held_out, batch_size=8)  # also origin
    total = 0.0
    for (x,) in loader:  # origin
        total += F.mse_loss(model(x), x).item()
    return total / len(loader)


losses = []
for step, x in enumerate(clean):
    noisy = x + 0.8 * torch.randn_like(x)  # also origin
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=monitored):
        loss = F.mse_loss(model(noisy), x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(round(loss.item(), 4))
    if monitored and step == 1:
        print(f"validation loss {validate():.4f}")  # also origin
print("losses", losses)
