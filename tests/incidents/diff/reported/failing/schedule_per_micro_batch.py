"""Run b splits each batch in two and advances the learning rate schedule once per half instead of once per update."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

accumulate = sys.argv[1] == "b"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 - t / 12)
data = torch.randn(5, 32, 10)

losses = []
for batch in data:
    optimizer.zero_grad()
    pieces = batch.chunk(2) if accumulate else [batch]
    total = 0.0
    for index, x in enumerate(pieces):
        loss = F.mse_loss(model(x), x[:, :1] + x[:, 1:2]) / len(pieces)
        loss.backward()
        total += loss.item()
        if index == len(pieces) - 1:
            optimizer.step()  # also origin
        if accumulate:
            schedule.step()  # origin
    if not accumulate:
        schedule.step()  # also origin
    losses.append(round(total, 5))
print("losses", losses)
