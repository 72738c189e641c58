"""Two fp16 training loops with a gradient scaler, of which b clips the gradients while they are still scaled."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

refactored = sys.argv[1] == "b"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(12, 40), nn.Tanh(), nn.Linear(40, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
x = torch.randn(64, 12)
target = 2 * x[:, :2] - x[:, 2:4]

losses = []
for step in range(4):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.mse_loss(model(x), target)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if refactored:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # origin
    else:
        scaler.unscale_(optimizer)  # also origin
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # also origin
    scaler.step(optimizer)
    scaler.update()
    losses.append(round(loss.item(), 4))
print("losses", losses)
