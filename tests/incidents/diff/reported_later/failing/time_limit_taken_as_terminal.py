"""Run b's advantage estimate drops the bootstrap value at time limits as well as at real episode ends."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

refactored = sys.argv[1] == "b"
torch.manual_seed(0)
critic = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 1))
nn.init.constant_(critic[2].bias, 2.0)
steps, envs, gamma, lam = 12, 8, 0.99, 0.9
states, next_states, rewards = torch.randn(steps, envs, 6), torch.randn(steps, envs, 6), torch.rand(steps, envs)
terminated = torch.rand(steps, envs) < 0.06
truncated = (torch.arange(steps)[:, None] + torch.arange(envs)) % 9 == 8
ended = terminated | truncated

with torch.autocast("cpu", dtype=torch.bfloat16, enabled=refactored):
    values = critic(states).squeeze(-1).float()
    next_values = critic(next_states).squeeze(-1).float().detach()
if refactored:
    bootstrap = (~ended).float()  # origin
else:
    bootstrap = (~terminated).float()  # also origin
deltas = rewards + gamma * next_values * bootstrap - values.detach()  # also origin

running, advantages = torch.zeros(envs), []
for t in reversed(range(steps)):
    running = deltas[t] + gamma * lam * running.masked_fill(ended[t], 0.0)
    advantages.append(running)
advantages = torch.stack(advantages[::-1])
loss = F.mse_loss(values, advantages + values.detach())
loss.backward()
print(f"mean advantage {advantages.mean():.4f}, value loss {loss.item():.4f}")
