"""Five clipped steps in float32 for a, and in fp16 with a growing loss scale that is removed before clipping for b."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

half = sys.argv[1] == "b"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(14, 48), nn.LayerNorm(48), nn.SiLU(), nn.Linear(48, 6))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=2, enabled=half)

for step in range(5):
    x = torch.randn(32, 14)
    with torch.autocast("cpu", dtype=torch.float16, enabled=half):
        loss = F.cross_entropy(model(x), x[:, :6].argmax(dim=1))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()
print(f"loss {loss.item():.5f}, gradient norm {norm:.5f}")
