"""Six steps of the built-in AdamW for a against a hand-written one with its bias corrections rearranged for b."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 2))
lr, decay, beta1, beta2, eps = 0.01, 0.05, 0.9, 0.99, 1e-8
if sys.argv[1] == "a":
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=decay)
else:
    moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in model.parameters()]

for step in range(1, 7):
    x = torch.randn(32, 10)
    loss = F.mse_loss(model(x), x[:, :2] * x[:, 2:4] + x[:, 4:6])
    model.zero_grad()
    loss.backward()
    if sys.argv[1] == "a":
        optimizer.step()
        continue
    with torch.no_grad():
        for p, (first, second) in zip(model.parameters(), moments):
            first.copy_(beta1 * first + (1 - beta1) * p.grad)
            second.copy_(beta2 * second + (1 - beta2) * p.grad ** 2)
            direction = first / (1 - beta1 ** step) / ((second / (1 - beta2 ** step)).sqrt() + eps)
            p -= lr * (direction + decay * p)
print(f"loss {loss.item():.7f}, weight norm {model[0].weight.norm():.7f}")
