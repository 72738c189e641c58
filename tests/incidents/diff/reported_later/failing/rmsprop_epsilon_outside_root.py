"""Run b replaces a ported RMSprop with the stock one, which adds its large epsilon after the square root."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

stock = sys.argv[1] == "b"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 4))
lr, decay, eps = 2e-3, 0.99, 0.01
if stock:
    optimizer = torch.optim.RMSprop(model.parameters(), lr=lr, alpha=decay, eps=eps)  # also origin
squares = {}


@torch.no_grad()
def ported_step():
    for name, p in model.named_parameters():
        if name not in squares:
            squares[name] = torch.zeros_like(p)
        squares[name].mul_(decay).addcmul_(p.grad, p.grad, value=1 - decay)
        denominator = (squares[name] + eps).sqrt()  # also origin
        p.addcdiv_(p.grad, denominator, value=-lr)  # also origin


states = torch.randn(64, 12)
actions = states[:, :4].argmax(dim=1)
for step in range(6):
    loss = F.cross_entropy(model(states), actions)
    model.zero_grad()
    loss.backward()
    if stock:
        logged = torch.stack([p.grad.norm() for p in model.parameters()]).norm().item()
        optimizer.step()  # origin
    else:
        ported_step()  # also origin
print(f"loss {loss.item():.6f}")
